"""The norms that follow a recurrence."""

import triton
import triton.language as tl

from batonserve.kernels.gpu.launch import await_inputs
from batonserve.kernels.gpu.rowwise import gated, normalised


@triton.jit
def _pair_sums(values: tl.tensor) -> tl.tensor:
    """Each row's sum, by neighbours. The order of one `tl.sum` would depend on how the tile lies in the warps."""
    rows: tl.constexpr = values.shape[0]
    for _ in tl.static_range(8):
        if values.shape[1] > 2:
            values = tl.sum(values.reshape(rows, values.shape[1] // 2, 2), 2)
    return tl.sum(values, 1)


@triton.jit
def norm_and_gate(
    projected: tl.tensor,
    positions: tl.tensor,
    gain: tl.tensor,
    epsilon: tl.tensor,
    out: tl.tensor,
    WIDTH: tl.constexpr,
    Z_AT: tl.constexpr,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    TILE: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """The end of the delta rule, in place, for `TILE` heads of one row."""
    row = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * TILE + tl.arange(0, TILE)[:, None]
    columns = tl.arange(0, triton.next_power_of_2(SIZE))[None, :]
    inside = (head < tl.where(tl.load(positions + row) >= 0, HEADS, 0)) & (columns < SIZE)
    gains = tl.load(gain + columns, columns < SIZE, other=0.0)
    await_inputs(CHAINED)
    out += (row * HEADS + head) * SIZE + columns
    x = tl.load(out, inside, other=0.0).to(tl.float32)
    z = tl.load(projected + row * WIDTH + Z_AT + head * SIZE + columns, inside, other=0.0)
    tl.store(out, gated(z, x * tl.rsqrt(_pair_sums(x * x) / SIZE + epsilon)[:, None] * gains), inside)


@triton.jit
def norm_groups(
    x: tl.tensor,
    gains: tl.tensor,
    epsilon: tl.tensor,
    GROUPS: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    group = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, TILE)
    inside = columns < WIDTH
    gains = tl.load(gains + group % GROUPS * WIDTH + columns, inside, other=0.0)
    await_inputs(CHAINED)
    x += group * WIDTH + columns
    tl.store(x, normalised(tl.load(x, inside, other=0.0).to(tl.float32), gains, epsilon, inside, False, WIDTH), inside)
