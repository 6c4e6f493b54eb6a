"""The Triton matrix product. K is walked upward into one float32 sum, so every tile shape gives the same bits."""

import triton
import triton.language as tl

from batonserve.kernels.gpu.launch import await_inputs
from batonserve.kernels.gpu.rowwise import gated


@triton.jit
def _load(pointers: tl.tensor, depth: tl.tensor, INPUTS: tl.constexpr, TILE_K: tl.constexpr) -> tl.tensor:
    return tl.load(pointers) if INPUTS % TILE_K == 0 else tl.load(pointers, depth < INPUTS, other=0.0)


@triton.jit(do_not_specialize=["rows"])
def linear(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    GATED: tl.constexpr,
    TILE_M: tl.constexpr,
    TILE_N: tl.constexpr,
    TILE_K: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """With `GATED`, the weight has `2 * OUTPUTS` rows, and SwiGLU is applied to the two halves of the product."""
    # Row tiles vary fastest, so that the programs that share a strip of the weight run together.
    row_tiles = tl.cdiv(rows, TILE_M)
    row = tl.program_id(0) % row_tiles * TILE_M + tl.arange(0, TILE_M)
    column = tl.program_id(0) // row_tiles * TILE_N + tl.arange(0, TILE_N)
    depth = tl.arange(0, TILE_K)
    x_at = x + tl.minimum(row, rows - 1).to(tl.int64)[:, None] * INPUTS + depth[None, :]
    weight_row = tl.minimum(column, OUTPUTS - 1)
    weight_at = weight + weight_row.to(tl.int64)[None, :] * INPUTS + depth[:, None]
    sums = tl.zeros((TILE_M, TILE_N), tl.float32)
    up_sums = tl.zeros((TILE_M, TILE_N), tl.float32)
    await_inputs(CHAINED)
    for k in range(0, INPUTS, TILE_K):
        values = _load(x_at + k, k + depth[None, :], INPUTS, TILE_K)
        weights = _load(weight_at + k, k + depth[:, None], INPUTS, TILE_K)
        sums = tl.dot(values, weights, sums, input_precision="ieee")
        if GATED:
            weights = _load(weight_at + OUTPUTS * INPUTS + k, k + depth[:, None], INPUTS, TILE_K)
            up_sums = tl.dot(values, weights, up_sums, input_precision="ieee")
    if bias is not None:
        sums += tl.load(bias + weight_row).to(tl.float32)[None, :]
        if GATED:
            up_sums += tl.load(bias + OUTPUTS + weight_row).to(tl.float32)[None, :]
    if GATED:
        sums = gated(sums.to(out.dtype.element_ty), up_sums.to(out.dtype.element_ty))
    inside = (row[:, None] < rows) & (column[None, :] < OUTPUTS)
    tl.store(out + row.to(tl.int64)[:, None] * OUTPUTS + column[None, :], sums, inside)
