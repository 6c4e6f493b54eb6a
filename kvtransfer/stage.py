"""How blocks cross a network: in pieces, and through host memory where the network cannot reach the pool itself."""

from collections.abc import Iterator, Sequence
from typing import TypeVar

from batonserve.kernels.tensor import Tensor
from batonserve.kvtransfer.connection import Connection, Note
from batonserve.kvtransfer.errors import TransferError
from batonserve.kvtransfer.pool import Pool, check_range
from batonserve.messages import PoolLayout

PIECE_BYTES = 2**24
Item = TypeVar("Item")


class Wanted(Note):
    first_layer: int
    end_layer: int
    blocks: list[int]


def requests(connection: Connection, layout: PoolLayout) -> Iterator[tuple[range, list[int]]]:
    """What the reader asks for, once it is known to lie inside the pool."""
    while connection.stirs(wait=True):
        wanted = connection.receive(Wanted)
        layers = range(wanted.first_layer, wanted.end_layer)
        check_range(layout, layers, wanted.blocks)
        yield layers, wanted.blocks


def pieces(layout: PoolLayout, layers: range, blocks: Sequence[Item]) -> list[Sequence[Item]]:
    """Both sides cut a read alike. A piece travels layer by layer."""
    most = max(PIECE_BYTES // (len(layers) * layout.block_bytes), 1)
    return [blocks[start : start + most] for start in range(0, len(blocks), most)]


class Stage:
    """Host memory for one piece."""

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self.memory = pool.host_memory(max(PIECE_BYTES, pool.layout.layers * pool.layout.block_bytes))

    def view(self, layers: range, count: int) -> Tensor:
        if len(layers) * count * self._pool.layout.block_bytes > self.memory.nbytes:
            raise TransferError(f"{count} blocks are more than one piece")
        return self.memory.view((len(layers), count, self._pool.layout.block_bytes))

    def load(self, layers: range, blocks: Sequence[int]) -> Tensor:
        staged = self.view(layers, len(blocks))
        self._pool.copy(staged, self._pool.blocks[layers.start : layers.stop], list(enumerate(blocks)))
        return staged

    def unload(self, layers: range, blocks: Sequence[int]) -> None:
        pairs = [(block, index) for index, block in enumerate(blocks)]
        self._pool.copy(self._pool.blocks[layers.start : layers.stop], self.view(layers, len(blocks)), pairs)
