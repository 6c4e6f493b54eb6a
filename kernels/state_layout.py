"""Where the parts of a recurrent state lie in its blocks.

A state is a *checkpoint*, which is every head's S before some position, and *rings* with the inputs of the last tokens.
A step starts at the checkpoint and goes through the tokens since then again. It never moves the checkpoint past a
drafted row, so a rejected draft is only an entry of the rings, which the next token overwrites.

One KV head's K, or its V, in one block is a *page*. The pages of a KV head, block after block, hold one slice:

    matrices | ring of K | ring of V | ring of Q | ring of gates | the checkpoint's position

The Triton set lays it out so. The CPU set needs less, and only takes the number of blocks from here.
"""

from dataclasses import dataclass

from batonserve.errors import BatonError
from batonserve.kernels.batch import CHUNK
from batonserve.kernels.interface import Dimensions
from batonserve.kernels.state_table import MOST_DRAFTED
from batonserve.kernels.tensor import nbytes


@dataclass(frozen=True)
class StateLayout:
    """Sizes and places are in values of the model's type. A token's ring entry is its position modulo the depth."""

    heads: int
    """Of one slice, as are the key heads."""
    key_heads: int
    key_size: int
    value_size: int
    taps: int
    page: int
    """What is used of one. It is a power of two, so that no row of a matrix or a ring lies in two pages."""
    page_stride: int
    depth: int
    """Of the rings of K, V and the gates."""
    query_depth: int
    """Less, since a token's Q is of no use once the convolution has passed it."""
    piece: int
    """V is kept in pieces of this width, a power of two. Each piece has a ring, as each key head has."""
    keys_at: int
    values_at: int
    queries_at: int
    gates_at: int
    position_at: int
    blocks: int

    @classmethod
    def of(
        cls, dimensions: Dimensions, heads: int, key_heads: int, key_size: int, value_size: int, taps: int
    ) -> "StateLayout":
        value_bytes = nbytes((1,), dimensions.dtype)
        page_stride = nbytes(dimensions.block_shape[2:], dimensions.kv_dtype) // value_bytes
        if dimensions.latent or not page_stride:
            raise BatonError("A recurrent state cannot share a pool with this model's attention.")
        page = 1 << (page_stride.bit_length() - 1)
        depth = _power_of_two(taps + CHUNK + MOST_DRAFTED)
        query_depth = _power_of_two(taps + MOST_DRAFTED)
        piece = value_size & -value_size
        word = 4 // value_bytes

        def after(end: int, unit: int) -> int:
            """A unit that fits in a page starts where it stays in one."""
            unit = min(unit, page)
            return -(-end // unit) * unit

        keys_at = after(heads * value_size * key_size * word, depth * key_size)
        values_at = after(keys_at + key_heads * depth * key_size, depth * piece)
        queries_at = after(values_at + heads * depth * value_size, query_depth * key_size)
        gates_at = after(queries_at + key_heads * query_depth * key_size, depth)
        position_at = gates_at + 2 * heads * depth
        blocks = -(-(position_at + word) // (2 * page))
        places = keys_at, values_at, queries_at, gates_at, position_at
        shape = heads, key_heads, key_size, value_size, taps
        return cls(*shape, page, page_stride, depth, query_depth, piece, *places, blocks)


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()
