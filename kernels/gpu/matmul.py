"""The Triton matrix products. K is walked upward into one float32 sum, so every tile shape gives the same bits.

With `GATED`, the weight has twice as many rows as there are outputs, and SwiGLU joins the two halves of the product.
"""

import triton
import triton.language as tl

from batonserve.kernels.gpu.launch import await_inputs, prefetch
from batonserve.kernels.gpu.rowwise import gated

_BAND_ROWS = tl.constexpr(2048)


@triton.jit
def corner(
    tile: tl.tensor, rows: tl.tensor, outputs: tl.tensor, TILE_M: tl.constexpr, TILE_N: tl.constexpr
) -> tl.tensor:
    """Tiles run down a band of rows and then across it, so that what programs share is in L2 when they need it."""
    band: tl.constexpr = _BAND_ROWS // TILE_M
    per_band = band * tl.cdiv(outputs, TILE_N)
    first = tile // per_band * band
    height = tl.minimum(tl.cdiv(rows, TILE_M) - first, band)
    return (first + tile % per_band % height) * TILE_M, tile % per_band // height * TILE_N


@triton.jit
def _prefetch_weights(
    weight: tl.tensor,
    first: tl.tensor,
    outputs: tl.tensor,
    inputs: tl.tensor,
    GATED: tl.constexpr,
    TILE_N: tl.constexpr,
    AHEAD: tl.constexpr,
) -> None:
    """Weights do not depend on the kernel before, so their first columns can travel while it ends."""
    if AHEAD:
        row = tl.minimum(first + tl.arange(0, TILE_N), outputs - 1).to(tl.int64)
        lines = weight + row[:, None] * inputs + tl.minimum(tl.arange(0, AHEAD // 64) * 64, inputs - 1)[None, :]
        prefetch(lines)
        if GATED:
            prefetch(lines + outputs.to(tl.int64) * inputs)


@triton.jit
def _epilogue(
    sums: tl.tensor, up_sums: tl.tensor, bias: tl.tensor, column: tl.tensor, outputs: tl.tensor, TYPE: tl.constexpr
) -> tl.tensor:
    if bias is not None:
        sums += tl.load(bias + column, column < outputs).to(tl.float32)[None, :]
        if up_sums is not None:
            up_sums += tl.load(bias + outputs + column, column < outputs).to(tl.float32)[None, :]
    if up_sums is not None:
        sums = gated(sums.to(TYPE), up_sums.to(TYPE))
    return sums.to(TYPE)


@triton.jit(do_not_specialize=["rows"])
def linear(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    outputs: tl.tensor,
    inputs: tl.tensor,
    GATED: tl.constexpr,
    TILE_M: tl.constexpr,
    TILE_N: tl.constexpr,
    TILE_K: tl.constexpr,
    AHEAD: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    first_row, first_column = corner(tl.program_id(0), rows, outputs, TILE_M, TILE_N)
    row, column, depth = first_row + tl.arange(0, TILE_M), first_column + tl.arange(0, TILE_N), tl.arange(0, TILE_K)
    x_at = x + row.to(tl.int64)[:, None] * inputs + depth[None, :]
    weight_at = weight + tl.minimum(column, outputs - 1).to(tl.int64)[None, :] * inputs + depth[:, None]
    sums = tl.zeros((TILE_M, TILE_N), tl.float32)
    up_sums = tl.zeros((TILE_M, TILE_N), tl.float32) if GATED else None
    _prefetch_weights(weight, first_column, outputs, inputs, GATED, TILE_N, AHEAD)
    await_inputs(CHAINED)
    for k in range(0, inputs, TILE_K):
        values = tl.load(x_at + k, (row[:, None] < rows) & (depth[None, :] < inputs - k), other=0.0)
        weights = tl.load(weight_at + k, depth[:, None] < inputs - k, other=0.0)
        sums = tl.dot(values, weights, sums, input_precision="ieee")
        if GATED:
            weights = tl.load(weight_at + (outputs.to(tl.int64) * inputs + k), depth[:, None] < inputs - k, other=0.0)
            up_sums = tl.dot(values, weights, up_sums, input_precision="ieee")
    result = _epilogue(sums, up_sums, bias, column, outputs, out.dtype.element_ty)
    inside = (row[:, None] < rows) & (column[None, :] < outputs)
    tl.store(out + row.to(tl.int64)[:, None] * outputs + column[None, :], result, inside)


@triton.jit
def load_weights(weight_tiles: tl.tensor, column: tl.tensor, k: tl.tensor, GATED: tl.constexpr) -> tl.tensor:
    """Through the copy engine. A gated tile has the gate's rows, and then as many of the other half's."""
    if GATED:
        both = weight_tiles.load([0, column, k])
        return both.reshape(2 * both.shape[1], both.shape[2])
    else:
        return weight_tiles.load([column, k])


@triton.jit
def store_product(
    out_tiles: tl.tensor,
    product: tl.tensor,
    bias: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    outputs: tl.tensor,
    GATED: tl.constexpr,
) -> None:
    """Its columns are in the order of `load_weights`."""
    breadth: tl.constexpr = out_tiles.block_shape[1]
    columns = column + tl.arange(0, breadth)
    if GATED:
        gate, up = product.reshape(product.shape[0], 2, breadth).permute(0, 2, 1).split()
        out_tiles.store([row, column], _epilogue(gate, up, bias, columns, outputs, out_tiles.dtype))
    else:
        out_tiles.store([row, column], _epilogue(product, None, bias, columns, outputs, out_tiles.dtype))


@triton.jit
def _tma_tile(
    x_tiles: tl.tensor,
    weight_tiles: tl.tensor,
    out_tiles: tl.tensor,
    bias: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    outputs: tl.tensor,
    inputs: tl.tensor,
    GATED: tl.constexpr,
    SWAPPED: tl.constexpr,
) -> None:
    height: tl.constexpr = out_tiles.block_shape[0]
    breadth: tl.constexpr = out_tiles.block_shape[1]
    depth: tl.constexpr = x_tiles.block_shape[1]
    width: tl.constexpr = 2 * breadth if GATED else breadth
    sums = tl.zeros((width, height) if SWAPPED else (height, width), tl.float32)
    for step in range(tl.cdiv(inputs, depth)):
        values = x_tiles.load([row, step * depth])
        weights = load_weights(weight_tiles, column, step * depth, GATED)
        sums = tl.dot(weights, values.T, sums) if SWAPPED else tl.dot(values, weights.T, sums)
    store_product(out_tiles, sums.T if SWAPPED else sums, bias, row, column, outputs, GATED)


@triton.jit(do_not_specialize=["rows"])
def linear_tma(
    x_tiles: tl.tensor,
    weight_tiles: tl.tensor,
    out_tiles: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    rows: tl.tensor,
    outputs: tl.tensor,
    inputs: tl.tensor,
    GATED: tl.constexpr,
    TILE_M: tl.constexpr,
    TILE_N: tl.constexpr,
    TILE_K: tl.constexpr,
    AHEAD: tl.constexpr,
    SWAPPED: tl.constexpr,
    PERSISTENT: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """For Hopper's copy engine. `SWAPPED` makes the weight the left operand, whose 64 rows few tokens cannot fill."""
    row, column = corner(tl.program_id(0), rows, outputs, TILE_M, TILE_N)
    _prefetch_weights(weight, column, outputs, inputs, GATED, TILE_N, AHEAD)
    await_inputs(CHAINED)
    if PERSISTENT:
        tiles = tl.cdiv(rows, TILE_M) * tl.cdiv(outputs, TILE_N)
        for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), flatten=True):
            top, left = corner(tile, rows, outputs, TILE_M, TILE_N)
            _tma_tile(x_tiles, weight_tiles, out_tiles, bias, top, left, outputs, inputs, GATED, SWAPPED)
    else:
        _tma_tile(x_tiles, weight_tiles, out_tiles, bias, row, column, outputs, inputs, GATED, SWAPPED)
