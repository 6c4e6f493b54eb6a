"""A registered pool: peers that know the secret can read it, and it can read theirs."""

import secrets
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from functools import partial
from typing import Self

import numpy as np

from batonserve.kvtransfer.errors import TransferError
from batonserve.kvtransfer.mapped import Mapped
from batonserve.kvtransfer.peer import Means, Peer, Receipt, Throttle
from batonserve.kvtransfer.pool import Pool, check_range
from batonserve.kvtransfer.rdma import Rdma
from batonserve.kvtransfer.server import Server
from batonserve.kvtransfer.tcp import Tcp
from batonserve.kvtransfer.transport import Options, Transport
from batonserve.messages import PoolDescriptor

TRANSPORTS: dict[str, Callable[[Pool, Options], Transport]] = {  # best first
    "cuda-ipc": partial(Mapped, "cuda-ipc"),
    "shm": partial(Mapped, "shm"),
    "rdma": Rdma,
    "tcp": Tcp,
}
MIN_SECRET_BYTES = 16


class Endpoint:
    def __init__(self, pool: Pool, secret: bytes, options: Options | None = None, label: str = "pool") -> None:
        """Its name is `label` and a random part, so that no later endpoint is taken for it."""
        options = options or Options()
        if len(secret) < MIN_SECRET_BYTES:
            raise TransferError(f"The secret must have at least {MIN_SECRET_BYTES} bytes.")
        self.pool, self.layout = pool, pool.layout
        self.options = options
        self.transports = _open_transports(pool, options)
        """Those that work here, best first."""
        self._means = Means(secret, self.transports, options, Throttle(options.max_rate), self._retire)
        self._peers: dict[PoolDescriptor, Peer] = {}
        self._lock = threading.Lock()
        self._closed = False
        self._server = Server(f"{label}-{secrets.token_hex(4)}", pool.layout, secret, self.transports, options)
        self.descriptor = self._server.descriptor

    @property
    def routes(self) -> dict[str, str]:
        """The transport in use for each peer that is connected, by its name."""
        with self._lock:
            return {peer.name: name for peer, reader in self._peers.items() if (name := reader.transport)}

    def read(
        self, peer: PoolDescriptor, pairs: Iterable[tuple[int, int]] | np.ndarray, layers: range | None = None
    ) -> Future[Receipt]:
        """Copy blocks, given as (ours, theirs), in all layers or some. Once the future is done nothing writes to ours.

        It cannot be cancelled, and fails with `TransferError`. Keeping the peer's blocks unchanged is up to the caller.
        """
        future: Future[Receipt] = Future()
        future.set_running_or_notify_cancel()
        ours, theirs = self.pool.layout, peer.layout
        listed = np.array(pairs if isinstance(pairs, np.ndarray) else list(pairs), np.int64).reshape(-1, 2)
        layers = range(ours.layers) if layers is None else layers
        try:
            if (theirs.layers, theirs.block_bytes) != (ours.layers, ours.block_bytes):
                raise TransferError(f"the peer has {theirs}, and we have {ours}")
            check_range(ours, layers, listed[:, 0])
            check_range(theirs, layers, listed[:, 1])
            if np.bincount(listed[:, 0]).max(initial=0) > 1:
                raise TransferError("two blocks are aimed at one")
            with self._lock:
                if self._closed:
                    raise TransferError("the endpoint is closed")
                if peer not in self._peers:
                    self._peers[peer] = Peer(peer, self._means)
                self._peers[peer].reads.put((listed, layers, future))
        except TransferError as error:
            future.set_exception(error)
        return future

    def close(self) -> None:
        """Reads that have not ended fail."""
        with self._lock:
            peers, self._closed = list(self._peers.values()), True
        for peer in peers:
            peer.close()
        self._server.close()
        self.transports.clear()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _retire(self, peer: Peer) -> bool:
        with self._lock:
            if idle := peer.reads.empty():
                del self._peers[peer.descriptor]
            return idle


def _open_transports(pool: Pool, options: Options) -> dict[str, Transport]:
    if options.transport not in ("auto", *TRANSPORTS):
        raise TransferError(f"There is no transport {options.transport!r}. Use auto, {', '.join(TRANSPORTS)}.")
    opened = {}
    for name in TRANSPORTS if options.transport == "auto" else [options.transport]:
        try:
            opened[name] = TRANSPORTS[name](pool, options)
        except TransferError as error:
            chosen = name == "rdma" and (options.rdma_device or options.rdma_gid_index is not None)
            if chosen or name == options.transport:
                raise TransferError(f"The transport {name} does not work here: {error}.") from None
    return opened
