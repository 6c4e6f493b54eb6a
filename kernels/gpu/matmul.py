"""The Triton matrix products. K is walked upward into one float32 sum, so every tile shape gives the same bits.

With `GATED`, the weight has twice as many rows as there are outputs, and SwiGLU joins the two halves of the product,
or with `GELU` its counterpart.
"""

import triton
import triton.language as tl

from batonserve.kernels.gpu.launch import await_inputs, prefetch_rows
from batonserve.kernels.gpu.rowwise import gated_sums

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
        prefetch_rows(weight + row * inputs, inputs, AHEAD)
        if GATED:
            prefetch_rows(weight + (outputs + row) * inputs, inputs, AHEAD)


@triton.jit
def _epilogue(
    sums: tl.tensor,
    up_sums: tl.tensor,
    bias: tl.tensor,
    column: tl.tensor,
    outputs: tl.tensor,
    TYPE: tl.constexpr,
    GELU: tl.constexpr,
) -> tl.tensor:
    if bias is not None:
        sums += tl.load(bias + column, column < outputs).to(tl.float32)[None, :]
        if up_sums is not None:
            up_sums += tl.load(bias + outputs + column, column < outputs).to(tl.float32)[None, :]
    if up_sums is not None:
        sums = gated_sums(sums, up_sums, TYPE, GELU)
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
    GELU: tl.constexpr,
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
    result = _epilogue(sums, up_sums, bias, column, outputs, out.dtype.element_ty, GELU)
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
    GELU: tl.constexpr = False,
) -> None:
    """Its columns are in the order of `load_weights`."""
    breadth: tl.constexpr = out_tiles.block_shape[1]
    columns = column + tl.arange(0, breadth)
    if GATED:
        gate, up = product.reshape(product.shape[0], 2, breadth).permute(0, 2, 1).split()
        out_tiles.store([row, column], _epilogue(gate, up, bias, columns, outputs, out_tiles.dtype, GELU))
    else:
        out_tiles.store([row, column], _epilogue(product, None, bias, columns, outputs, out_tiles.dtype, GELU))


@triton.jit
def _tma_tile(
    x_tiles: tl.tensor,
    strips: tl.tuple,
    bias: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    outputs: tl.tensor,
    inputs: tl.tensor,
    GATED: tl.constexpr,
    GELU: tl.constexpr,
    SWAPPED: tl.constexpr,
) -> None:
    """`strips` has the weight's and the output's descriptors for one strip of columns, or for two side by side."""
    height: tl.constexpr = x_tiles.block_shape[0]
    depth: tl.constexpr = x_tiles.block_shape[1]
    breadth: tl.constexpr = strips[0][1].block_shape[1]
    sums = ()  # type: tuple[tl.tensor, ...]
    for strip in tl.static_range(len(strips)):
        sums += (_blank(height, strips[strip][1].block_shape[1] * (2 if GATED else 1), SWAPPED),)
    for step in range(tl.cdiv(inputs, depth)):
        values, added = x_tiles.load([row, step * depth]), ()  # type: tl.tensor, tuple[tl.tensor, ...]
        for strip in tl.static_range(len(strips)):
            weights = load_weights(strips[strip][0], column + strip * breadth, step * depth, GATED)
            added += (tl.dot(weights, values.T, sums[strip]) if SWAPPED else tl.dot(values, weights.T, sums[strip]),)
        sums = added
    for strip in tl.static_range(len(strips)):
        product = sums[strip].T if SWAPPED else sums[strip]
        store_product(strips[strip][1], product, bias, row, column + strip * breadth, outputs, GATED, GELU)


@triton.jit
def _blank(HEIGHT: tl.constexpr, WIDTH: tl.constexpr, SWAPPED: tl.constexpr) -> tl.tensor:
    return tl.zeros((WIDTH, HEIGHT) if SWAPPED else (HEIGHT, WIDTH), tl.float32)


@triton.jit(do_not_specialize=["rows"])
def linear_tma(
    x_tiles: tl.tensor,
    weight_tiles: tl.tensor,
    out_tiles: tl.tensor,
    more_weight_tiles: tl.tensor,
    more_out_tiles: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    rows: tl.tensor,
    outputs: tl.tensor,
    inputs: tl.tensor,
    GATED: tl.constexpr,
    GELU: tl.constexpr,
    TILE_M: tl.constexpr,
    TILE_N: tl.constexpr,
    TILE_K: tl.constexpr,
    AHEAD: tl.constexpr,
    SWAPPED: tl.constexpr,
    PERSISTENT: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """For Hopper's copy engine. `SWAPPED` makes the weight the left operand, whose 64 rows few tokens cannot fill.

    A tile may have one more strip of columns. A width such as 96 can give each processor just one tile.
    """
    strips = ((weight_tiles, out_tiles),)  # type: tuple[tl.tuple, ...]
    if more_out_tiles is not None:
        strips += ((more_weight_tiles, more_out_tiles),)
    row, column = corner(tl.program_id(0), rows, outputs, TILE_M, TILE_N)
    _prefetch_weights(weight, column, outputs, inputs, GATED, triton.next_power_of_2(TILE_N), AHEAD)
    await_inputs(CHAINED)
    if PERSISTENT:
        tiles = tl.cdiv(rows, TILE_M) * tl.cdiv(outputs, TILE_N)
        for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), flatten=True):
            top, left = corner(tile, rows, outputs, TILE_M, TILE_N)
            _tma_tile(x_tiles, strips, bias, top, left, outputs, inputs, GATED, GELU, SWAPPED)
    else:
        _tma_tile(x_tiles, strips, bias, row, column, outputs, inputs, GATED, GELU, SWAPPED)
