"""What a trainer calls on a running cluster. Its methods have the names of `LLM`'s."""

import contextlib
import os
import queue
import secrets
import socket
import threading
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import Future
from typing import Any
from urllib.parse import urlsplit

import numpy as np

from batonserve.cluster.cli.client import Client
from batonserve.cluster.cli.credentials import find_key
from batonserve.cluster.weights.shared_weights import file_pieces
from batonserve.cluster.weights.transfer import BLOCK_BYTES, BUCKET_BYTES, MOST_BUCKET_BYTES, WeightTransfer
from batonserve.errors import BatonError
from batonserve.kvtransfer import Options, TransferError
from batonserve.kvtransfer.connection import Connection
from batonserve.messages import PauseMode, SleepTag
from batonserve.models.loading.host_weights import NamedTensors


class TrainerClient:
    def __init__(
        self,
        url: str = "http://127.0.0.1:8000",
        admin_key: str | None = None,
        *,
        host: str | None = None,
        timeout: float = 600,
        bucket_bytes: int = BUCKET_BYTES,
    ) -> None:
        """The key's default is $BATON_ADMIN_KEY, or the one that `baton serve` has stored.

        `host` is the address at which workers reach this process. Its default is the one that leads to `url`.
        """
        admin_key = admin_key or os.environ.get("BATON_ADMIN_KEY") or find_key(url)
        if not admin_key:
            raise BatonError(f"No admin key is stored for {url}. Give admin_key or $BATON_ADMIN_KEY.")
        if not BLOCK_BYTES <= bucket_bytes <= MOST_BUCKET_BYTES:
            raise BatonError(f"bucket_bytes must be from {BLOCK_BYTES} to {MOST_BUCKET_BYTES}.")
        self._client = Client(url, admin_key)
        self._host = host
        self._timeout = timeout
        self._bucket_bytes = bucket_bytes

    def update_weights(
        self,
        weights: NamedTensors | str | os.PathLike[str],
        weight_version: str | int | None = None,
        mode: PauseMode = "wait",
    ) -> str:
        """Send all the model's tensors, or name a folder that every node has. Gives the name of these weights.

        It returns once every worker has them. The tensors are taken on the calling thread, one after another.
        """
        options = {"weight_version": None if weight_version is None else str(weight_version), "mode": mode}
        if isinstance(weights, str | os.PathLike):
            reply = self._client.update_weights(os.path.abspath(weights), self._timeout, **options)
        else:
            reply = self._push(file_pieces(weights), options)
        return str(reply["weight_version"])

    def sleep(self, level: int = 1, mode: PauseMode = "wait") -> None:
        self._client.order("/sleep", self._timeout, level=level, mode=mode)

    def wake_up(self, tags: Collection[SleepTag] | None = None) -> None:
        self._client.order("/wake_up", self._timeout, tags=tags or [])

    def is_sleeping(self) -> bool:
        return self._client.is_sleeping()

    def reset_prefix_cache(self) -> bool:
        return bool(self._client.order("/reset_prefix_cache")["success"])

    def _push(self, pieces: Iterator[np.ndarray], options: dict[str, Any]) -> Any:
        """The cluster is told where this process listens, and has one worker connect."""
        secret = secrets.token_bytes(32)
        transfer = WeightTransfer(secret, Options(host=self._host or self._own_address(), timeout=self._timeout))
        arrivals: queue.SimpleQueue[Connection | None] = queue.SimpleQueue()
        has_sent = threading.Event()

        def hand_over(connection: Connection) -> None:
            arrivals.put(connection)
            has_sent.wait()

        with contextlib.closing(transfer.listen(hand_over)) as server:
            sender = server.sender
            fields = {"name": sender.name, "host": sender.host, "port": sender.port, "secret": secret.hex()}
            call = _in_background(lambda: self._client.push_weights(self._timeout, **fields, **options))
            call.add_done_callback(lambda _: arrivals.put(None))
            try:
                if connection := arrivals.get():
                    # If the link fails, the cluster's reply has the cause.
                    with contextlib.suppress(ConnectionError, TimeoutError, TransferError):
                        transfer.send(connection, pieces, self._bucket_bytes)
            finally:
                has_sent.set()
        return call.result()

    def _own_address(self) -> str:
        """Connecting a datagram socket sends nothing, and only chooses a route."""
        host = urlsplit(self._client.url).hostname
        try:
            family, kind, _, _, address = socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)[0]
            with socket.socket(family, kind) as probe:
                probe.connect(address)
                return str(probe.getsockname()[0])
        except OSError as error:
            raise BatonError(f"No cluster answers at {self._client.url}: {error}") from None


def _in_background(work: Callable[[], Any]) -> Future[Any]:
    """On a thread that does not keep an interrupted trainer from exiting."""
    result: Future[Any] = Future()

    def run() -> None:
        try:
            result.set_result(work())
        except Exception as error:  # noqa: BLE001 - the caller raises it
            result.set_exception(error)

    threading.Thread(target=run, name="push-weights", daemon=True).start()
    return result
