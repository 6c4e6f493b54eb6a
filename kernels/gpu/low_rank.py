"""LoRA in Triton. Rows are grouped by adapter, as they are by expert, so a tile reads one adapter's factors once.

Grids fit the worst case, and a row's bits do not depend on its slot or its tile.
"""

import triton
import triton.language as tl

from batonserve.kernels.experts import Groups
from batonserve.kernels.gpu.experts import find_members
from batonserve.kernels.gpu.launch import Launcher, await_inputs
from batonserve.kernels.low_rank import SPLIT, LowRank
from batonserve.kernels.tensor import Tensor, nbytes

_ROWS = tl.constexpr(32)
_STAGES, _STAGE_BYTES = 5, 2**14
"""So few programs read the first factors that each must have much of its split on the way at once."""


@triton.jit
def _members(counts: tl.tensor, order: tl.tensor, SLOTS: tl.constexpr, MOST: tl.constexpr) -> tl.tuple:
    """The program's slot, its rows, and which of those there are."""
    slot, row, present = find_members(counts, order, tl.program_id(0), SLOTS, MOST, _ROWS)
    return slot.to(tl.int64), row.to(tl.int64), present[:, None]


@triton.jit(do_not_specialize=["rows"])
def shrink(
    x: tl.tensor,
    down: tl.tensor,
    partials: tl.tensor,
    counts: tl.tensor,
    order: tl.tensor,
    rows: tl.tensor,
    SLOTS: tl.constexpr,
    MOST: tl.constexpr,
    STRIDE: tl.constexpr,
    RANK: tl.constexpr,
    PARTS: tl.constexpr,
    INPUTS: tl.constexpr,
    SPLIT: tl.constexpr,
    DEPTH: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """One program has one adapter's first factor of one part, over one split of the inputs."""
    await_inputs(CHAINED)
    split, part = tl.program_id(1), tl.program_id(2)
    slot, row, present = _members(counts, order, SLOTS, MOST)
    if slot < SLOTS:
        low, sums = part * RANK + tl.arange(0, RANK), tl.zeros((_ROWS, RANK), tl.float32)
        down += slot * STRIDE
        for start in range(split * SPLIT, tl.minimum(split * SPLIT + SPLIT, INPUTS), DEPTH):
            depth = start + tl.arange(0, DEPTH)
            values = tl.load(x + row[:, None] * INPUTS + depth[None, :], present & (depth < INPUTS)[None, :], 0.0)
            weights = tl.load(down + low[None, :] * INPUTS + depth[:, None], (depth < INPUTS)[:, None], 0.0)
            sums = tl.dot(values, weights, sums, input_precision="ieee")
        tl.store(partials + (split * rows + row)[:, None] * (PARTS * RANK) + low[None, :], sums, present)


@triton.jit(do_not_specialize=["rows"])
def expand(
    out: tl.tensor,
    up: tl.tensor,
    columns: tl.tensor,
    partials: tl.tensor,
    counts: tl.tensor,
    order: tl.tensor,
    rows: tl.tensor,
    SLOTS: tl.constexpr,
    MOST: tl.constexpr,
    STRIDE: tl.constexpr,
    RANK: tl.constexpr,
    PARTS: tl.constexpr,
    SPLITS: tl.constexpr,
    WIDTHS: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """The parts have these `WIDTHS`, which add up to `WIDTH`. No tile has columns of two parts."""
    part, start, stop = 0, 0, 0
    tiles_before, columns_before = 0, 0
    for index in tl.static_range(PARTS):
        reached = tl.program_id(1) >= tiles_before
        part = tl.where(reached, index, part)
        start = tl.where(reached, columns_before + (tl.program_id(1) - tiles_before) * TILE, start)
        tiles_before += (WIDTHS[index] + TILE - 1) // TILE
        columns_before += WIDTHS[index]
        stop = tl.where(reached, columns_before, stop)
    column, low = start + tl.arange(0, TILE), tl.arange(0, RANK)
    real = column < stop
    up += tl.load(columns + column, real, other=0)[None, :] * RANK + low[:, None]
    await_inputs(CHAINED)
    slot, row, present = _members(counts, order, SLOTS, MOST)
    if slot < SLOTS:
        target, inside = out + row[:, None] * WIDTH + column[None, :], present & real[None, :]
        weights, base = tl.load(up + slot * STRIDE), tl.load(target, inside, other=0.0)
        shrunk = tl.zeros((_ROWS, RANK), tl.float32)
        for split in tl.range(SPLITS, loop_unroll_factor=4):
            at = ((split * rows + row) * PARTS + part)[:, None] * RANK + low[None, :]
            shrunk += tl.load(partials + at, present, other=0.0)
        tl.store(target, base + tl.dot(shrunk.to(base.dtype), weights, input_precision="ieee"), inside)


def add_low_rank(launch: Launcher, x: Tensor, weights: LowRank, groups: Groups, out: Tensor) -> None:
    (rows, inputs), stride, rank, widths = x.shape, weights.store.shape[1], weights.rank, weights.widths
    down, up = weights.store[0][weights.down_at :], weights.store[0][weights.up_at :]
    common = weights.scratch, groups.counts, groups.order, rows, *groups.order.shape, stride, rank, len(widths)
    launch, tiles, splits = launch.for_rows(rows), groups.most_tiles(rows, _ROWS.value), triton.cdiv(inputs, SPLIT)
    depth = max(16, triton.next_power_of_2(_STAGE_BYTES // nbytes((_ROWS.value + rank,), x.dtype) + 1) // 2)
    launch(shrink, (tiles, splits, len(widths)), x, down, *common, inputs, SPLIT, depth, num_stages=_STAGES)
    tile = 128 if rank <= 64 else 64
    grid = tiles, sum(triton.cdiv(width, tile) for width in widths)
    launch(expand, grid, out, up, weights.columns, *common, splits, widths, sum(widths), tile)
