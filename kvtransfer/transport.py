"""What every transport does, and the copy shared by those that can map a peer's pool."""

from abc import ABC, abstractmethod
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Protocol

import numpy as np

from batonserve.kernels.interface import Kernels
from batonserve.kernels.tensor import Tensor
from batonserve.messages import PoolDescriptor, PoolLayout


class TransferError(Exception):
    """A read is refused. After this or any other failure, the blocks that it was aimed at hold anything."""


class Transport(Protocol):
    descriptor: PoolDescriptor

    def allocate(self, layout: PoolLayout) -> Tensor:
        """Make this worker's pool, in memory that peers can read, and set `descriptor`."""

    def read(self, peer: PoolDescriptor, pairs: list[tuple[int, int]]) -> Future[int]:
        """Copy blocks, given as (ours, theirs). Once the future is done nothing writes to ours. It gives the bytes."""

    def close(self) -> None: ...


class MappedTransport(ABC):
    """Maps each peer's pool once, and copies from it on a thread and a stream of its own."""

    name: str
    descriptor: PoolDescriptor

    def __init__(self, kernels: Kernels) -> None:
        self._kernels = kernels
        self._peers: dict[PoolDescriptor, Tensor] = {}
        self._reader = ThreadPoolExecutor(1, thread_name_prefix="kv-read")

    @abstractmethod
    def _create(self, size: int) -> tuple[Tensor, bytes]:
        """Memory that another process can map, and the handle by which it does."""

    @abstractmethod
    def _map(self, handle: bytes, size: int) -> Tensor: ...

    def allocate(self, layout: PoolLayout) -> Tensor:
        memory, handle = self._create(layout.nbytes)
        self.descriptor = PoolDescriptor(self.name, handle, layout)
        self._pool = _as_blocks(memory, layout)
        self._pairs = self._kernels.backend.empty((layout.blocks, 2), "int32")
        self._kernels.backend.record().synchronize()
        self._reader.submit(self._copy, self._pool, [(0, 0)]).result()  # compiles the kernel
        return memory

    def read(self, peer: PoolDescriptor, pairs: list[tuple[int, int]]) -> Future[int]:
        return self._reader.submit(self._read, peer, pairs)

    def close(self) -> None:
        self._reader.shutdown()
        self._peers.clear()

    def _read(self, peer: PoolDescriptor, pairs: list[tuple[int, int]]) -> int:
        ours, theirs = self.descriptor.layout, peer.layout
        if (peer.transport, theirs.layers, theirs.block_bytes) != (self.name, ours.layers, ours.block_bytes):
            raise TransferError(f"the peer has {theirs} over {peer.transport}, and we have {ours} over {self.name}")
        if not all(0 <= to < ours.blocks and 0 <= origin < theirs.blocks for to, origin in pairs):
            raise TransferError("a block is outside its pool")
        if peer not in self._peers:
            self._peers[peer] = _as_blocks(self._map(peer.handle, theirs.nbytes), theirs)
        if pairs:
            self._copy(self._peers[peer], pairs)
        return len(pairs) * ours.layers * ours.block_bytes

    def _copy(self, source: Tensor, pairs: list[tuple[int, int]]) -> None:
        backend = self._kernels.backend
        with backend.aside():
            listed = self._pairs[: len(pairs)]
            backend.copy(listed, Tensor.over(np.array(pairs, np.int32)))
            self._kernels.copy_blocks(self._pool, source, listed)
            backend.record().synchronize()


def _as_blocks(memory: Tensor, layout: PoolLayout) -> Tensor:
    return memory.view((layout.layers, layout.blocks, layout.block_bytes // 4), "int32")
