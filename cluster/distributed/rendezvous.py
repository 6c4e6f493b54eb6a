"""How a worker's ranks find each other. Each later rank connects to the first, and both prove a secret."""

import contextlib
import logging
import os
import secrets
import socket
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import msgspec

from batonserve.cluster.weights.transfer import WeightTransfer
from batonserve.cluster.worker.kv_pool import transfer_options
from batonserve.engine.config import EngineConfig
from batonserve.errors import BatonError
from batonserve.kernels import cuda_driver
from batonserve.kernels.backend import Backend, Group
from batonserve.kernels.staged_group import StagedGroup
from batonserve.kvtransfer import TransferError
from batonserve.kvtransfer.connection import Connection, Note

_RENDEZVOUS_SECONDS = 1800
"""A rank on another node may have the model to download."""
_CONNECTION_SECONDS = 30
"""Of silence, after which a rank is taken to be frozen. One that holds up a step is noticed sooner, as a hang."""
_log = logging.getLogger(__name__)


class Invitation(msgspec.Struct, frozen=True):
    rank: int
    host: str
    port: int
    secret: bytes


Spawn = Callable[[Invitation], Callable[[], str | None]]
"""Starts a rank. It gives a function that tells why the rank has ended, if it has."""


class _Here(Note):
    rank: int
    card: str


class _Meet(Note):
    port: int
    staged: bool


class _Beat(Note):
    pass


class Wire:
    """A connection that any thread may send on."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._sending = threading.Lock()

    def send(self, note: Note) -> None:
        with self._sending:
            self._connection.send(note)

    def receive(self, kinds: Any) -> Any:
        self._connection.stirs(wait=True)
        return self._connection.receive(kinds)

    def listen(self, kinds: Any, hear: Callable[[Any], None], lose: Callable[[str], None]) -> None:
        """From now on a thread takes in what comes, until the connection ends or falls silent."""

        def take() -> None:
            try:
                note = self.receive(kinds | _Beat)  # the other side begins once it has loaded its weights
                while True:
                    if not isinstance(note, _Beat):
                        hear(note)
                    note = self._connection.receive(kinds | _Beat)
            except (OSError, TransferError) as error:
                lose(str(error))

        def beat() -> None:
            with contextlib.suppress(OSError):
                while True:
                    self.send(_Beat())
                    time.sleep(self._connection.timeout / 10)

        for work in (take, beat):
            threading.Thread(target=work, name="ranks", daemon=True).start()

    def close(self) -> None:
        self._connection.interrupt()


@dataclass(frozen=True)
class Rendezvous:
    wires: list[Wire]
    """To the later ranks in their order, or to the first."""
    group: Group
    graphs: bool
    transfer: WeightTransfer
    """For a trainer's weights, from the first rank to the others."""


def gather(engine_config: EngineConfig, backend: Backend, host: str, spawn: Spawn) -> Rendezvous:
    """The first rank's side."""
    secret, deadline = secrets.token_bytes(32), time.monotonic() + _RENDEZVOUS_SECONDS
    wires, cards = dict[int, Wire](), {_card(backend)}
    with socket.create_server((host, 0)) as server:
        endings = [
            spawn(Invitation(rank, host, server.getsockname()[1], secret)) for rank in range(1, engine_config.ranks)
        ]
        server.settimeout(0.2)
        while len(wires) < len(endings):
            if cause := next(filter(None, (ending() for ending in endings)), None):
                raise BatonError(f"A rank did not start: {cause}")
            if time.monotonic() > deadline:
                raise BatonError(
                    f"Only {1 + len(wires)} of {engine_config.ranks} ranks started in {_RENDEZVOUS_SECONDS} s."
                )
            try:
                connection = Connection(server.accept()[0], _CONNECTION_SECONDS)
                connection.admit(secret, "ranks")
                here = connection.receive(_Here)
            except (OSError, TransferError):  # nobody has come, or a stranger has
                continue
            wires[here.rank] = Wire(connection)
            cards.add(here.card)
    with socket.socket() as held:  # bound and not listening, so the framework can have its port and nobody is given it
        held.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        held.bind((host, 0))
        meet = _Meet(held.getsockname()[1], staged=bool(engine_config.gpus) and len(cards) < engine_config.ranks)
        if meet.staged:
            _log.warning(
                "%d ranks of one worker are on %d GPU(s), which NCCL refuses. They exchange by Gloo through host "
                "memory, without CUDA graphs, which is far slower. Give each rank a GPU, or lower the parallel size.",
                engine_config.ranks,
                len(cards),
            )
        for wire in wires.values():
            wire.send(meet)
        return _join(engine_config, backend, host, host, secret, meet, [wires[rank] for rank in sorted(wires)])


def attend(engine_config: EngineConfig, backend: Backend, host: str, invitation: Invitation) -> Rendezvous:
    """A later rank's side."""
    connection = Connection(
        socket.create_connection((invitation.host, invitation.port), _CONNECTION_SECONDS), _CONNECTION_SECONDS
    )
    connection.prove(invitation.secret, "ranks")
    connection.send(_Here(invitation.rank, _card(backend)))
    wire = Wire(connection)
    return _join(engine_config, backend, invitation.host, host, invitation.secret, wire.receive(_Meet), [wire])


def _join(
    engine_config: EngineConfig,
    backend: Backend,
    first_host: str,
    host: str,
    secret: bytes,
    meet: _Meet,
    wires: list[Wire],
) -> Rendezvous:
    """NCCL refuses ranks that share a card, so those exchange through host memory."""
    group = (type(backend)("cpu") if meet.staged else backend).join(
        engine_config.rank, engine_config.ranks, first_host, meet.port, host
    )
    transfer = WeightTransfer(secret, replace(transfer_options(engine_config, host), timeout=_CONNECTION_SECONDS))
    return Rendezvous(wires, StagedGroup(backend, group) if meet.staged else group, not meet.staged, transfer)


def _card(backend: Backend) -> str:
    """Tells ranks apart as NCCL does. An index would not: containers of one host name may each have a card 0."""
    if backend.device != "cuda":
        return ""
    return f"{os.environ.get('NCCL_HOSTID') or socket.gethostname()} {cuda_driver.uuid()}"
