"""LoRA in Triton. A tile of rows is multiplied with each adapter that any of them uses, and each row keeps its own.

So rows need no sorting, the grids do not depend on who uses what, and a row's bits do not depend on its slot.
"""

import triton
import triton.language as tl

from batonserve.kernels.gpu.launch import Launcher, await_inputs
from batonserve.kernels.low_rank import SPLIT, LowRank
from batonserve.kernels.tensor import Tensor

_ROWS, _DEPTH = 32, 64


@triton.jit(do_not_specialize=["rows"])
def shrink(
    x: tl.tensor,
    down: tl.tensor,
    slots: tl.tensor,
    partials: tl.tensor,
    rows: tl.tensor,
    STRIDE: tl.constexpr,
    RANK: tl.constexpr,
    PARTS: tl.constexpr,
    ROWS: tl.constexpr,
    INPUTS: tl.constexpr,
    SPLIT: tl.constexpr,
    DEPTH: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """One program has one adapter's first factor of one part, over one split of the inputs."""
    row, slot = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS), tl.program_id(1)
    split, part = tl.program_id(2) // PARTS, tl.program_id(2) % PARTS
    ours = tl.load(slots + row, row < rows, other=-1) == slot
    await_inputs(CHAINED)
    if tl.max(ours.to(tl.int32)) > 0:
        low, sums = part * RANK + tl.arange(0, RANK), tl.zeros((ROWS, RANK), tl.float32)
        down += slot.to(tl.int64) * STRIDE
        for start in range(split * SPLIT, tl.minimum(split * SPLIT + SPLIT, INPUTS), DEPTH):
            depth = start + tl.arange(0, DEPTH)
            values = tl.load(x + row[:, None] * INPUTS + depth[None, :], ours[:, None] & (depth < INPUTS)[None, :], 0.0)
            weights = tl.load(down + low[None, :] * INPUTS + depth[:, None], (depth < INPUTS)[:, None], 0.0)
            sums = tl.dot(values, weights, sums, input_precision="ieee")
        tl.store(partials + (split * rows + row)[:, None] * (PARTS * RANK) + low[None, :], sums, ours[:, None])


@triton.jit(do_not_specialize=["rows"])
def expand(
    partials: tl.tensor,
    up: tl.tensor,
    columns: tl.tensor,
    slots: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    STRIDE: tl.constexpr,
    RANK: tl.constexpr,
    PARTS: tl.constexpr,
    ROWS: tl.constexpr,
    SPLITS: tl.constexpr,
    FIRST: tl.constexpr,
    LATER: tl.constexpr,
    TILE: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """The first part has `FIRST` columns, and the others `LATER` each. No tile has columns of two parts."""
    first_tiles: tl.constexpr = (FIRST + TILE - 1) // TILE
    later_tiles: tl.constexpr = (LATER + TILE - 1) // TILE
    row, past = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS), tl.program_id(1) - first_tiles
    part = tl.where(past < 0, 0, 1 + past // later_tiles)
    start = tl.where(past < 0, tl.program_id(1) * TILE, FIRST + (part - 1) * LATER + past % later_tiles * TILE)
    column, low = start + tl.arange(0, TILE), tl.arange(0, RANK)
    real = column < FIRST + part * LATER
    slot = tl.load(slots + row, row < rows, other=-1)
    up += tl.load(columns + column, real, other=0)[None, :] * RANK + low[:, None]
    current = tl.max(slot)
    await_inputs(CHAINED)
    if current >= 0:
        shrunk, change = tl.zeros((ROWS, RANK), tl.float32), tl.zeros((ROWS, TILE), tl.float32)
        for split in tl.static_range(SPLITS):
            at = ((split * rows + row) * PARTS + part)[:, None] * RANK + low[None, :]
            shrunk += tl.load(partials + at, (slot >= 0)[:, None], other=0.0)
        values = shrunk.to(out.dtype.element_ty)
        while current >= 0:
            product = tl.dot(values, tl.load(up + current.to(tl.int64) * STRIDE), input_precision="ieee")
            change = tl.where((slot == current)[:, None], product, change)
            current = tl.max(tl.where(slot < current, slot, -1))
        target = out + row[:, None] * (FIRST + (PARTS - 1) * LATER) + column[None, :]
        inside = (slot >= 0)[:, None] & real[None, :]
        tl.store(target, tl.load(target, inside, other=0.0).to(tl.float32) + change, inside)


def add_low_rank(launch: Launcher, x: Tensor, weights: LowRank, slots: Tensor, out: Tensor) -> None:
    (rows, inputs), (count, stride), widths = x.shape, weights.store.shape, weights.widths
    tiles, splits, shape = triton.cdiv(rows, _ROWS), triton.cdiv(inputs, SPLIT), (weights.rank, len(widths), _ROWS)
    down, up = weights.store[0][weights.down_at :], weights.store[0][weights.up_at :]
    launch, tile = launch.for_rows(rows), 256 if weights.rank <= 32 else 64
    grid = tiles, count, splits * len(widths)
    launch(shrink, grid, x, down, slots, weights.scratch, rows, stride, *shape, inputs, SPLIT, _DEPTH, num_stages=2)
    arguments = weights.scratch, up, weights.columns, slots, out, rows, stride, *shape, splits, widths[0], widths[-1]
    launch(expand, (tiles, sum(triton.cdiv(width, tile) for width in widths)), *arguments, tile)
