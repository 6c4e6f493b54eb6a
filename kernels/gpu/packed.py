"""The Triton products of quantised matrices, dense and grouped. Codes are unpacked in registers.

The weight is the left operand, which Hopper's tensor cores can take from registers. K is walked upward a span at a
time whatever the tile, so tiles change no bits. Scales and zeros are [groups, all the matrix's rows].
"""

import triton
import triton.language as tl

from batonserve.kernels import packing
from batonserve.kernels.gpu.experts import find_members
from batonserve.kernels.gpu.launch import await_inputs
from batonserve.kernels.gpu.matmul import corner
from batonserve.kernels.gpu.rowwise import gated

_SPAN, _HALF = tl.constexpr(packing.SPAN), tl.constexpr(packing.SPAN // 2)
_QUAD_MASK, _QUAD_ZERO = tl.constexpr(packing.QUAD_MASK), tl.constexpr(packing.QUAD_ZERO)


@triton.jit
def _of_group(at: tl.tensor, k: tl.tensor, ROWS: tl.constexpr, GROUP: tl.constexpr, DEPTH: tl.constexpr) -> tl.tensor:
    """The scales or zeros of `DEPTH` inputs from `k` on."""
    if GROUP >= DEPTH:
        return tl.load(at + k // GROUP * ROWS)[:, None]
    else:
        return tl.load(at[:, None] + ((k + tl.arange(0, DEPTH)) // GROUP * ROWS)[None, :])


@triton.jit
def _real(codes: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    """Nibbles are set into a float's mantissa, since the conversion unit is several times too slow."""
    if codes.dtype == tl.uint8 and TYPE.primitive_bitwidth == 16:
        bits: tl.constexpr = 0x4300 if tl.bfloat16 == TYPE else 0x6400
        return (codes.to(tl.uint16) | bits).to(TYPE, bitcast=True), tl.full(
            (), 128 if tl.bfloat16 == TYPE else 1024, TYPE
        )
    else:
        return codes.to(TYPE), tl.zeros((), TYPE)


@triton.jit
def _add(
    sums: tl.tensor,
    codes: tl.tensor,
    k: tl.tensor,
    x_at: tl.tensor,
    present: tl.tensor,
    token_scales: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    GROUP: tl.constexpr,
) -> tl.tensor:
    """Add the product of some codes and the inputs from `k` on."""
    depth: tl.constexpr = codes.shape[1]
    column, inside = k + tl.arange(0, depth), present[:, None]
    if WIDTH // _SPAN * _SPAN != WIDTH:
        inside &= column[None, :] < WIDTH
    values = tl.load(x_at[:, None] + column[None, :], inside, other=0.0).T
    if values.dtype.primitive_bitwidth > 8:
        weights, excess = _real(codes, values.dtype)
        if zeros is not None:
            # A GGUF zero has a fraction, which adding the excess to it would round away.
            weights = weights - excess - _of_group(zeros, k, ROWS, GROUP, depth)
        if GROUP:
            weights *= _of_group(scales, k, ROWS, GROUP, depth)
        return tl.dot(weights, values, sums, input_precision="ieee")
    elif GROUP:
        scale = _of_group(scales, k, ROWS, GROUP, depth)
        if zeros is not None:
            codes = codes.to(tl.int8) - _of_group(zeros, k, ROWS, GROUP, depth).to(tl.int8)
        if token_scales is not None:
            scale *= token_scales[None, :]
        return tl.fma(tl.dot(codes, values).to(tl.float32), tl.broadcast_to(scale, sums.shape), sums)
    else:
        return tl.dot(codes, values, sums, out_dtype=tl.int32)


@triton.jit
def _tile(
    x: tl.tensor,
    x_scales: tl.tensor,
    x_rows: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    lines: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    source: tl.tensor,
    target: tl.tensor,
    present: tl.tensor,
    expert: tl.tensor,
    first: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
    GATED: tl.constexpr,
    TILE_N: tl.constexpr,
    TILE_K: tl.constexpr,
) -> None:
    """`TILE_N` outputs from `first` on, for the rows `source` of `x`. Gate and up take turns in a gated tile's rows."""
    halves: tl.constexpr = 2 if GATED else 1
    inputs: tl.constexpr = (WIDTH + _SPAN - 1) // _SPAN * _SPAN
    kind: tl.constexpr = x.dtype.element_ty
    index = tl.arange(0, halves * TILE_N)
    row = (expert * halves + index % halves) * OUTPUTS + tl.minimum(first + index // halves, OUTPUTS - 1)
    codes_at, x_at = codes + row.to(tl.int64)[:, None] * (inputs * BITS // 8), x + source.to(tl.int64) * WIDTH
    scales_at, zeros_at = scales + row, None if zeros is None else zeros + row
    if BITS == 2:
        slope, offset = tl.load(lines + row)[:, None], tl.load(lines + ROWS + row)[:, None]
    sums = tl.zeros((halves * TILE_N, source.shape[0]), tl.int32 if kind == tl.int8 and not GROUP else tl.float32)
    for start in range(0, inputs, TILE_K):
        for step in tl.static_range(0, TILE_K, _SPAN):
            k = start + step
            if BITS == 8:
                whole = tl.load(codes_at + (k + tl.arange(0, _SPAN))[None, :])
                tokens = tl.load(x_scales + k // _SPAN * x_rows + source, present) if kind == tl.float8e4nv else None
                sums = _add(sums, whole, k, x_at, present, tokens, scales_at, zeros_at, WIDTH, ROWS, GROUP)
            elif BITS == 4:
                pairs = tl.load(codes_at + (tl.multiple_of(k // 2, _HALF) + tl.arange(0, _HALF))[None, :])
                sums = _add(sums, pairs & 15, k, x_at, present, None, scales_at, zeros_at, WIDTH, ROWS, GROUP)
                sums = _add(sums, pairs >> 4, k + _HALF, x_at, present, None, scales_at, zeros_at, WIDTH, ROWS, GROUP)
            else:
                for half in tl.static_range(0, _SPAN, _HALF):
                    quads = tl.load(codes_at + (tl.multiple_of((k + half) // 4, 16) + tl.arange(0, 16))[None, :])
                    word = tl.floor(tl.fma(quads.to(tl.float32), slope, offset) + 0.5).to(tl.int32)
                    fields = (word[:, :, None] >> (9 - 3 * tl.arange(0, 4))[None, None, :] & _QUAD_MASK) - _QUAD_ZERO
                    fields = fields.to(tl.int8).reshape(halves * TILE_N, _HALF)
                    sums = _add(sums, fields, k + half, x_at, present, None, scales_at, None, WIDTH, ROWS, GROUP)
    result = sums.to(tl.float32)
    if not GROUP:
        result *= tl.load(scales_at)[:, None]
    if kind == tl.int8:
        result *= tl.load(x_scales + source, present)[None, :]
    if bias is not None:
        result += tl.load(bias + row)[:, None]
    result = result.to(out.dtype.element_ty).T
    if GATED:
        gate, up = result.reshape(source.shape[0], TILE_N, 2).split()
        result = gated(gate, up).to(out.dtype.element_ty)
    column = first + tl.arange(0, TILE_N)[None, :]
    tl.store(out + target.to(tl.int64)[:, None] * OUTPUTS + column, result, present[:, None] & (column < OUTPUTS))


@triton.jit(do_not_specialize=["x_rows"])
def packed_linear(
    x: tl.tensor,
    x_scales: tl.tensor,
    x_rows: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    lines: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    counts: tl.tensor,
    order: tl.tensor,
    EXPERTS: tl.constexpr,
    MOST: tl.constexpr,
    SLOTS_A_ROW: tl.constexpr,
    EXPERT_TILE: tl.constexpr,
    WIDTH: tl.constexpr,
    OUTPUTS: tl.constexpr,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
    GATED: tl.constexpr,
    TILE_M: tl.constexpr,
    TILE_N: tl.constexpr,
    TILE_K: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """With `counts`, it is grouped as `experts.grouped_linear` is."""
    await_inputs(CHAINED)
    if counts is None:
        first_row, first = corner(tl.program_id(0), x_rows, OUTPUTS, TILE_M, TILE_N)
        expert, slot = 0, first_row + tl.arange(0, TILE_M)
        present = slot < x_rows
    else:
        across: tl.constexpr = (OUTPUTS + TILE_N - 1) // TILE_N
        first = tl.program_id(0) % across * TILE_N
        expert, member, present = find_members(counts, tl.program_id(0) // across, EXPERTS, EXPERT_TILE, TILE_M)
        slot = tl.load(order + expert * MOST + member, present, other=0)
    if expert < EXPERTS:
        _tile(
            x, x_scales, x_rows, codes, scales, zeros, lines, bias, out,
            slot // SLOTS_A_ROW, slot, present, expert, first,
            WIDTH, EXPERTS * OUTPUTS * (2 if GATED else 1), OUTPUTS, BITS, GROUP, GATED, TILE_N, TILE_K,
        )  # fmt: skip
