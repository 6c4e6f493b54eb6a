"""Copies between the pool, where a block's levels lie far apart, and host buffers, where they lie as in its file."""

import threading

import numpy as np

from batonserve.kernels.backend import Backend
from batonserve.kernels.tensor import Tensor, nbytes


class HostStaging:
    """For a pool in host memory. A buffer is [blocks, levels, bytes], and a copy has ended when it returns."""

    def __init__(self, backend: Backend, pool: Tensor, capacity: int) -> None:
        """`capacity` is a buffer's, in blocks."""
        levels, blocks = pool.shape[:2]
        size = nbytes(pool.shape[2:], pool.dtype)
        self._backend = backend
        self._pool = pool.view((levels, blocks, size), "uint8")
        self._shape = capacity, levels, size

    def new_buffer(self) -> Tensor:
        return self._backend.host_memory(nbytes(self._shape, "uint8")).view(self._shape)

    def to_pool(self, buffer: Tensor, blocks: list[int]) -> None:
        for index, block in enumerate(blocks):
            self._pool.array[:, block] = buffer.array[index]

    def from_pool(self, buffer: Tensor, blocks: list[int]) -> None:
        for index, block in enumerate(blocks):
            buffer.array[index] = self._pool.array[:, block]


class GpuStaging(HostStaging):
    """A buffer crosses the bus in one piece, beside the steps, and a kernel sorts its rows on the card.

    A copy for each level of each block would keep the GIL from the engine's thread.
    """

    def __init__(self, backend: Backend, pool: Tensor, capacity: int) -> None:
        from batonserve.kernels.gpu.blocks import BlockCopier

        super().__init__(backend, pool, capacity)
        levels, blocks, size = self._pool.shape
        self._copier = BlockCopier(backend)
        self._on_card = backend.zeros(self._shape, "uint8")
        # To the kernel, both are pools of one level, with a block for each row.
        self._card_rows = self._on_card.view((1, capacity * levels, size))
        self._pool_rows = self._pool.view((1, levels * blocks, size))
        self._first_rows = np.arange(levels) * blocks
        self._pairs = backend.zeros((capacity * levels, 2), "int32")
        self._copying = threading.Lock()
        backend.record().synchronize()
        with backend.aside():  # which compiles the kernel, and makes the stream before any other thread could
            self._copier.copy(self._card_rows, self._pool_rows, self._pairs[:1])
            backend.record().synchronize()

    def to_pool(self, buffer: Tensor, blocks: list[int]) -> None:
        backend = self._backend
        with self._copying, backend.aside():
            pairs = self._upload(self._row_pairs(blocks))
            backend.copy(self._on_card[: len(blocks)], buffer[: len(blocks)])
            self._copier.copy(self._pool_rows, self._card_rows, pairs)
            backend.record().synchronize()

    def from_pool(self, buffer: Tensor, blocks: list[int]) -> None:
        backend = self._backend
        with self._copying, backend.aside():
            pairs = self._upload(self._row_pairs(blocks)[:, ::-1])
            self._copier.copy(self._card_rows, self._pool_rows, pairs)
            backend.copy(buffer[: len(blocks)], self._on_card[: len(blocks)])
            backend.record().synchronize()

    def _row_pairs(self, blocks: list[int]) -> np.ndarray:
        """Each row of the pool, with its row in the buffer."""
        in_pool = np.add.outer(blocks, self._first_rows).ravel()
        return np.stack([in_pool, np.arange(len(in_pool))], axis=1)

    def _upload(self, pairs: np.ndarray) -> Tensor:
        listed = self._pairs[: len(pairs)]
        self._backend.copy(listed, Tensor.over(pairs.astype(np.int32)))
        return listed
