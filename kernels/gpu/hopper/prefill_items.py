"""What prefill attention's programs work on. An item is one of the batch's tiles, for one KV head.

Its rows are pairs of a token and a query head, token by token. Each of two warp groups has one part: `RUN` of the rows.
"""

from dataclasses import dataclass

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from batonserve.kernels import batch
from batonserve.kernels.gpu.hopper.copies import RUN

PARTS = gl.constexpr(2)
LINES = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))
"""A part as it goes to and from memory: eight threads have one cache line."""
_TILE_COUNT, _TILES_AT = gl.constexpr(batch.TILE_COUNT), gl.constexpr(batch.TILES_AT)


@dataclass(frozen=True)
class Shape:
    qkv_heads: int
    heads: int
    kv_heads: int
    size: int
    segment: int
    window: int
    cap: float
    stages: int
    wide: bool
    """Whether one softmax takes most of a thread's registers, and two stages most of the shared memory."""


@gluon.jit
def find_item(turn: gl.tensor, words: gl.tensor, SHAPE: gl.constexpr) -> gl.tuple:
    """The program's item in this turn: its KV head, its first row and its count of tokens, which is 0 past the last."""
    programs = gl.num_programs(0)
    # The longest come first, so dealing them back and forth evens out the work.
    item = turn * programs + gl.where(turn % 2 == 0, gl.program_id(0), programs - 1 - gl.program_id(0))
    real = item < gl.load(words + _TILE_COUNT) * SHAPE.kv_heads
    tile = words + gl.load(words + _TILES_AT) + 2 * (item // SHAPE.kv_heads)
    return item % SHAPE.kv_heads, gl.load(tile, real, other=0), gl.load(tile + 1, real, other=0)


@gluon.jit
def keys_seen(item: gl.tuple, start: gl.tensor, horizons: gl.tensor, SHAPE: gl.constexpr) -> gl.tuple:
    """The first run that an item sees, and where its keys end. `start` is its first token's position."""
    _, row, count = item
    first = gl.maximum(start + 1 - SHAPE.window, 0) // RUN if SHAPE.window else 0
    length = start + count
    if horizons is not None:  # no row sees further than the tile's last
        length = gl.maximum(length, gl.load(horizons + row + count - 1) + 1)
    return first, length


@gluon.jit
def pairs_of(PART: gl.constexpr, LAYOUT: gl.constexpr, SHAPE: gl.constexpr) -> gl.tuple:
    """Each row's token within the tile, and its head among those that share the KV head."""
    group: gl.constexpr = SHAPE.heads // SHAPE.kv_heads
    pair = PART * RUN + gl.arange(0, RUN, gl.SliceLayout(1, LAYOUT))
    return pair // group, pair % group


@gluon.jit
def part_of(
    matrix: gl.tensor, HEADS: gl.constexpr, item: gl.tuple, PART: gl.constexpr, SHAPE: gl.constexpr
) -> gl.tuple:
    """Its addresses in a matrix with so many heads in a row, and which of them are the item's."""
    kv_head, row, count = item
    token, head = pairs_of(PART, LINES, SHAPE)
    first = matrix + (row * HEADS + kv_head * (SHAPE.heads // SHAPE.kv_heads)).to(gl.int64) * SHAPE.size
    element = gl.arange(0, SHAPE.size, gl.SliceLayout(0, LINES))[None, :]
    return first + ((token * HEADS + head) * SHAPE.size)[:, None] + element, (token < count)[:, None]
