"""The reader's side of an endpoint: one peer's reads, in order, on a thread of their own."""

import contextlib
import logging
import queue
import socket
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass

import numpy as np

from batonserve.kvtransfer.connection import Connection
from batonserve.kvtransfer.errors import TransferError
from batonserve.kvtransfer.server import Open, Opened
from batonserve.kvtransfer.transport import Link, Options, Transport
from batonserve.messages import PoolDescriptor

_WATCH_SECONDS = 0.5
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Receipt:
    nbytes: int
    seconds: float
    """Without the wait for earlier reads, and without connecting."""
    transport: str


class Throttle:
    """Makes reads take as long as they would on one link of this many bytes a second."""

    def __init__(self, rate: float | None) -> None:
        self._rate = rate
        self._free_at = 0.0
        self._lock = threading.Lock()

    def pace(self, started: float, nbytes: int) -> None:
        if self._rate:
            with self._lock:
                end = self._free_at = max(self._free_at, started) + nbytes / self._rate
            time.sleep(max(end - time.monotonic(), 0))


@dataclass(frozen=True)
class Means:
    """What all of an endpoint's peers share."""

    secret: bytes
    transports: Mapping[str, Transport]
    options: Options
    throttle: Throttle
    retire: Callable[["Peer"], bool]
    """Drops a peer, unless a read for it has just come."""


class Peer:
    """It connects for its first read, and again after a failure. With no link and nothing to read, it retires.

    Only a real read shows that a transport works. Whenever one fails in a transport, the next takes the read over.
    """

    def __init__(self, descriptor: PoolDescriptor, means: Means) -> None:
        self.descriptor = descriptor
        self.transport: str | None = None
        self.reads: queue.SimpleQueue[tuple[np.ndarray, range, Future[Receipt]] | None] = queue.SimpleQueue()
        self._means = means
        self._connection: Connection | None = None
        self._link: Link | None = None
        self._closing = False
        self._thread = threading.Thread(target=self._run, name="kv-read", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closing = True
        self.reads.put(None)
        if connection := self._connection:
            connection.interrupt()
        self._thread.join()

    def _run(self) -> None:
        while not self._closing:
            read = None
            with contextlib.suppress(queue.Empty):
                read = self.reads.get(timeout=_WATCH_SECONDS)
            if self._connection and self._connection.stirs(wait=False):  # an owner says nothing unasked, so it has left
                self._disconnect()
            if read:
                self._read(*read)
            elif not self._link and self._means.retire(self):
                return
        self._disconnect()
        self._fail_waiting("the endpoint is closed")

    def _read(self, pairs: np.ndarray, layers: range, future: Future[Receipt]) -> None:
        nbytes = len(pairs) * len(layers) * self.descriptor.layout.block_bytes
        try:
            started = self._copy(pairs, layers) if len(pairs) else time.monotonic()
        except Exception as error:  # noqa: BLE001 - whatever it is, the caller must hear of it
            self._disconnect()
            reason = f"cannot read {self.descriptor.name}: {error}"
            self._fail_waiting(reason)  # or each would wait out a frozen peer in turn
            future.set_exception(TransferError(reason))
        else:
            self._means.throttle.pace(started, nbytes)
            future.set_result(Receipt(nbytes, time.monotonic() - started, self.transport or ""))

    def _copy(self, pairs: np.ndarray, layers: range) -> float:
        """Gives the time at which the copy that worked began. A peer that is silent or gone raises OSError at once."""
        names = list(self._means.transports)
        objections: list[str] = []
        level = logging.INFO
        for name in names[names.index(self.transport) if self.transport else 0 :]:
            connection = self._connection or self._dial()
            try:
                link = self._link or self._connect(connection, name)
                started = time.monotonic()
                link.read(pairs, layers)
            except TransferError as error:
                if self._link:  # it connected, so it ought to have worked
                    level = logging.WARNING
                objections.append(f"{name}: {error}")
                self._disconnect()  # which ends its writes to our pool
                continue
            if name != self.transport:
                passed_over = "".join(f"; not {each}" for each in objections)
                cargo = self._means.options.cargo
                _log.log(level, "Reading %s from %s by %s%s", cargo, self.descriptor.name, name, passed_over)
                self.transport = name
            return started
        raise TransferError("; ".join(objections))

    def _dial(self) -> Connection:
        means = self._means
        peer = self.descriptor
        sock = socket.create_connection((peer.host, peer.port), means.options.timeout)
        connection = self._connection = Connection(sock, means.options.timeout)
        connection.prove(means.secret, peer.name)
        return connection

    def _connect(self, connection: Connection, name: str) -> Link:
        layout = self.descriptor.layout
        connection.send(Open(name))
        if connection.receive(Opened).layout != layout:
            raise TransferError("the pool's layout is not the descriptor's")
        self._link = self._means.transports[name].connect(connection, layout)
        return self._link

    def _disconnect(self) -> None:
        for part in (self._link, self._connection):
            if part:
                part.close()
        self._link = self._connection = self.transport = None

    def _fail_waiting(self, reason: str) -> None:
        while not self.reads.empty():
            if read := self.reads.get():
                read[2].set_exception(TransferError(reason))
