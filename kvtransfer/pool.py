"""The memory that an endpoint serves and reads into."""

from abc import ABC, abstractmethod

import numpy as np

from batonserve.kernels.blocks import Pairs, copy_host_blocks
from batonserve.kernels.tensor import Tensor
from batonserve.kvtransfer.errors import TransferError
from batonserve.messages import PoolLayout


class Pool:
    """Host memory."""

    on_host = True
    is_fixed = True
    """Whether its addresses keep their pages, so that a NIC may be told of them."""

    def __init__(self, memory: Tensor, layout: PoolLayout) -> None:
        self.layout = layout
        self.blocks = as_blocks(memory, layout)

    @staticmethod
    def over(array: np.ndarray) -> "Pool":
        """Register an array of the shape [layers, blocks, ...]."""
        if array.ndim < 2 or not (array.size and array.flags.c_contiguous and array.flags.writeable):
            raise TransferError("A pool is a writable, contiguous array of the shape [layers, blocks, ...].")
        layout = PoolLayout(array.shape[0], array.shape[1], array[0, 0].nbytes)
        return Pool(Tensor.over(array.reshape(-1).view(np.uint8)), layout)

    def host_memory(self, size: int) -> Tensor:
        """For `copy` to use."""
        return Tensor.over(np.empty(size, np.uint8))

    def copy(self, target: Tensor, source: Tensor, pairs: Pairs) -> None:
        """Between layers of this pool and host memory. It has ended when it returns."""
        copy_host_blocks(target.array, source.array, pairs)


class MappablePool(Pool, ABC):
    """Memory that another process of this machine can map, given `handle`."""

    transport: str
    handle: bytes

    @abstractmethod
    def map(self, handle: bytes, size: int) -> Tensor:
        """A peer's pool of this kind. It is unmapped with its last view."""

    @abstractmethod
    def copy_mapped(self, target: Tensor, source: Tensor, pairs: np.ndarray) -> None:
        """Into layers of this pool, from those of a mapped one. It has ended when it returns."""


def as_blocks(memory: Tensor, layout: PoolLayout) -> Tensor:
    return memory.view((layout.layers, layout.blocks, layout.block_bytes), "uint8")


def check_range(layout: PoolLayout, layers: range, blocks: list[int] | np.ndarray) -> None:
    if not (layers.step == 1 and 0 <= layers.start < layers.stop <= layout.layers):
        raise TransferError(f"layers {layers.start} to {layers.stop} are outside a pool of {layout.layers}")
    if len(blocks) and not 0 <= np.min(blocks) <= np.max(blocks) < layout.blocks:
        raise TransferError(f"a block is outside a pool of {layout.blocks}")
