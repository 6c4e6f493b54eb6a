"""The Triton products of quantised matrices, dense and grouped. Codes are unpacked in registers.

The weight is the left operand, which Hopper's tensor cores can take from registers. K is walked upward a span at a
time whatever the tile, so tiles change no bits. `steps` has for each group, and in it for each band of rows that share
one, a scale and perhaps a zero. `ZEROS` is 0 for none, `WHOLE` or `FRACTIONAL`. Codes that are `WIDENED`
are floats, which become 16-bit ones. With four bits, their `steps` are words of four scales.

A few thousand outputs are too few warps to unpack at the memory's speed. So with a `CUT`, K is in four pieces, whose
sums are added in order. A tile takes them `IN_TURN`, or for a few tokens `SIDE_BY_SIDE`, as further rows and columns.
"""

import triton
import triton.language as tl

from batonserve.kernels import packing
from batonserve.kernels.gpu.experts import find_members
from batonserve.kernels.gpu.launch import await_inputs, prefetch_rows
from batonserve.kernels.gpu.matmul import corner
from batonserve.kernels.gpu.rowwise import gated
from batonserve.kernels.gpu.unpacking import (
    RUN,
    SCALES_A_WORD,
    byte,
    float4_scale,
    from_quads,
    halves,
    in_units,
    load_run,
    nibble,
    small_float,
    unit,
)

WHOLE, FRACTIONAL = tl.constexpr(1), tl.constexpr(2)
PIECES, IN_TURN, SIDE_BY_SIDE = tl.constexpr(4), tl.constexpr(1), tl.constexpr(2)
_SPAN, _HALF = tl.constexpr(packing.SPAN), tl.constexpr(packing.SPAN // 2)


@triton.jit
def _steps(at: tl.tensor, k: tl.tensor, STRIDE: tl.constexpr, GROUP: tl.constexpr, ZEROS: tl.constexpr) -> tl.tuple:
    """The scales and zeros at input `k`. Two bytes are too few to be fetched ahead, so they are read as one word."""
    at += k // GROUP * STRIDE
    kind: tl.constexpr = at.dtype.element_ty
    if not ZEROS:
        return tl.load(at)[:, None], 0
    elif kind == tl.float32:
        return tl.load(at)[:, None], tl.load(at + 1)[:, None]
    else:
        both = tl.load(at.to(tl.pointer_type(tl.int32)))[:, None]
        return both.to(tl.int16).to(kind, bitcast=True), (both >> 16).to(tl.int16).to(kind, bitcast=True)


@triton.jit
def _inputs(x_at: tl.tensor, present: tl.tensor, k: tl.tensor, DEPTH: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    column, inside = k + tl.arange(0, DEPTH), present[:, None]
    if WIDTH // _SPAN * _SPAN != WIDTH:
        inside &= column[None, :] < WIDTH
    return tl.load(x_at[:, None] + column[None, :], inside, other=0.0).T


@triton.jit
def _add_runs(
    sums: tl.tensor,
    codes_at: tl.tensor,
    steps_at: tl.tensor,
    x_at: tl.tensor,
    present: tl.tensor,
    start: tl.tensor,
    WIDTH: tl.constexpr,
    STRIDE: tl.constexpr,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
    ZEROS: tl.constexpr,
) -> tl.tensor:
    """Add a span of weights that are in runs."""
    kind: tl.constexpr = x_at.dtype.element_ty
    depth: tl.constexpr = GROUP if GROUP and GROUP < RUN else RUN
    fields: tl.constexpr = 16 // BITS
    for offset in tl.static_range(0, _SPAN, depth):
        k = start + offset
        if offset // (RUN * fields) * RUN * fields == offset:
            words = load_run(codes_at + tl.multiple_of(k // 8 * BITS, 2 * RUN))
        part = halves(words)[offset // depth % 2] if depth < RUN else words
        if GROUP and offset % GROUP == 0:
            scale, zero = _steps(steps_at, k, STRIDE, GROUP, ZEROS)
        if BITS == 4:
            weights = nibble(part, offset // RUN % fields, scale, zero, ZEROS == WHOLE)
        else:
            weights = byte(part, offset // RUN % fields, tl.uint8, kind)
            if GROUP:
                weights = (weights - in_units(zero) if ZEROS else weights) * scale
        sums = tl.dot(weights, _inputs(x_at, present, k, depth, WIDTH), sums, input_precision="ieee")
    return sums


@triton.jit
def _add_float4(
    sums: tl.tensor,
    codes_at: tl.tensor,
    steps_at: tl.tensor,
    x_at: tl.tensor,
    present: tl.tensor,
    start: tl.tensor,
    WIDTH: tl.constexpr,
    STRIDE: tl.constexpr,
    GROUP: tl.constexpr,
) -> tl.tensor:
    """Add a span of MXFP4 or NVFP4 weights, which is one run. A 16-bit float holds a code times its scale exactly."""
    kind: tl.constexpr = x_at.dtype.element_ty
    words = load_run(codes_at + tl.multiple_of(start // 2, 2 * RUN))
    for field in tl.static_range(_SPAN // RUN):
        k = start + field * RUN
        if field * RUN // GROUP % SCALES_A_WORD == 0:
            scales = tl.load(steps_at + k // (GROUP * SCALES_A_WORD) * STRIDE)[:, None]
        scale = float4_scale(scales, field * RUN // GROUP % SCALES_A_WORD, GROUP, kind)
        if GROUP < RUN:
            second = float4_scale(scales, field * RUN // GROUP % SCALES_A_WORD + 1, GROUP, kind)
            scale = tl.where(tl.arange(0, RUN)[None, :] < GROUP, scale, second)
        weights = small_float(words, field, 4, scale, kind)
        sums = tl.dot(weights, _inputs(x_at, present, k, RUN, WIDTH), sums, input_precision="ieee")
    return sums


@triton.jit
def _add_float8(
    sums: tl.tensor,
    codes_at: tl.tensor,
    steps_at: tl.tensor,
    x_at: tl.tensor,
    present: tl.tensor,
    start: tl.tensor,
    WIDTH: tl.constexpr,
    STRIDE: tl.constexpr,
) -> tl.tensor:
    """Add a span of FP8 weights, on a card that cannot multiply them. Its scale is applied to its sums, in float32."""
    one = tl.full((1, 1), 1.0, tl.float32)
    unscaled = tl.zeros_like(sums)
    for field in tl.static_range(_SPAN // RUN):
        k = start + field * RUN
        if field % 2 == 0:
            words = load_run(codes_at + tl.multiple_of(k, 2 * RUN))
        weights = small_float(words, field % 2, 8, one, x_at.dtype.element_ty)
        unscaled = tl.dot(weights, _inputs(x_at, present, k, RUN, WIDTH), unscaled, input_precision="ieee")
    scale = _steps(steps_at, start, STRIDE, _SPAN, 0)[0]
    return tl.fma(unscaled, tl.broadcast_to(scale, sums.shape), sums)


@triton.jit
def _sum_piece(
    codes_at: tl.tensor,
    steps_at: tl.tensor,
    line: tl.tuple,
    x_at: tl.tensor,
    x_scales_at: tl.tensor,
    x_rows: tl.tensor,
    present: tl.tensor,
    first: tl.tensor,
    LENGTH: tl.constexpr,
    WIDTH: tl.constexpr,
    STRIDE: tl.constexpr,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
    ZEROS: tl.constexpr,
    WIDENED: tl.constexpr,
    TILE_K: tl.constexpr,
    STAGES: tl.constexpr,
) -> tl.tensor:
    """The product over `LENGTH` inputs from `first` on, with a row for each of the weight's."""
    kind: tl.constexpr = x_at.dtype.element_ty
    sums = tl.zeros((codes_at.shape[0], x_at.shape[0]), tl.int32 if kind == tl.int8 and not GROUP else tl.float32)
    for start in tl.range(0, LENGTH, TILE_K, num_stages=STAGES):
        for step in tl.static_range(0, TILE_K, _SPAN):
            k = first + start + step
            if BITS == 2:
                for half in tl.static_range(0, _SPAN, _HALF):
                    quads = tl.load(codes_at[:, None] + (tl.multiple_of((k + half) // 4, 16) + tl.arange(0, 16)))
                    weights = from_quads(quads, line[0], line[1], kind)
                    weights *= _steps(steps_at, k + half, STRIDE, GROUP, ZEROS)[0]
                    sums = tl.dot(weights, _inputs(x_at, present, k + half, _HALF, WIDTH), sums, input_precision="ieee")
            elif WIDENED and BITS == 4:
                sums = _add_float4(sums, codes_at, steps_at, x_at, present, k, WIDTH, STRIDE, GROUP)
            elif WIDENED:
                sums = _add_float8(sums, codes_at, steps_at, x_at, present, k, WIDTH, STRIDE)
            elif kind.primitive_bitwidth > 8:
                sums = _add_runs(sums, codes_at, steps_at, x_at, present, k, WIDTH, STRIDE, BITS, GROUP, ZEROS)
            elif BITS == 4:
                pairs = tl.load(codes_at[:, None] + (tl.multiple_of(k // 2, _HALF) + tl.arange(0, _HALF)))
                scale, zero = _steps(steps_at, k, STRIDE, GROUP, ZEROS)
                low, high = (pairs & 15).to(kind) - zero.to(kind), (pairs >> 4).to(kind) - zero.to(kind)
                whole = tl.dot(low, _inputs(x_at, present, k, _HALF, WIDTH))
                whole = tl.dot(high, _inputs(x_at, present, k + _HALF, _HALF, WIDTH), whole, out_dtype=tl.int32)
                sums = tl.fma(whole.to(tl.float32), tl.broadcast_to(scale, sums.shape), sums)
            else:
                weights = tl.load(codes_at[:, None] + (k + tl.arange(0, _SPAN)))
                values = _inputs(x_at, present, k, _SPAN, WIDTH)
                if GROUP:
                    tokens = tl.load(x_scales_at + k // _SPAN * x_rows, present)
                    scale = _steps(steps_at, k, STRIDE, GROUP, ZEROS)[0] * tokens[None, :]
                    sums = tl.fma(tl.dot(weights, values), scale, sums)
                else:
                    sums = tl.dot(weights, values, sums, out_dtype=tl.int32)
    return sums.to(tl.float32)


@triton.jit
def _for_each_piece(values: tl.tensor) -> tl.tensor:
    return tl.broadcast_to(values[None, :], (PIECES, values.shape[0])).reshape(PIECES * values.shape[0])


@triton.jit
def _add_pieces(sums: tl.tensor) -> tl.tensor:
    """From the product of each piece of the weight with each piece of the input, of which only like ones count."""
    rows: tl.constexpr = sums.shape[0] // PIECES
    tokens: tl.constexpr = sums.shape[1] // PIECES
    like = tl.arange(0, PIECES * rows)[:, None] // rows == tl.arange(0, PIECES * tokens)[None, :] // tokens
    pieces = tl.sum(tl.where(like, sums, 0.0).reshape(PIECES * rows, PIECES, tokens), 1)
    evens, odds = pieces.reshape(2, 2, rows, tokens).permute(2, 3, 0, 1).split()
    first, third = evens.split()
    second, fourth = odds.split()
    return 0.0 + first + second + third + fourth


@triton.jit
def _tile(
    x: tl.tensor,
    x_scales: tl.tensor,
    x_rows: tl.tensor,
    codes: tl.tensor,
    steps: tl.tensor,
    lines: tl.tensor,
    global_scales: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    source: tl.tensor,
    target: tl.tensor,
    present: tl.tensor,
    expert: tl.tensor,
    first: tl.tensor,
    WIDTH: tl.constexpr,
    EXPERTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
    BAND: tl.constexpr,
    ZEROS: tl.constexpr,
    WIDENED: tl.constexpr,
    GATED: tl.constexpr,
    GELU: tl.constexpr,
    LIMIT: tl.constexpr,
    ALPHA: tl.constexpr,
    CUT: tl.constexpr,
    TILE_N: tl.constexpr,
    TILE_K: tl.constexpr,
    STAGES: tl.constexpr,
    AHEAD: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """`TILE_N` outputs from `first` on, for the rows `source` of `x`. Gate and up take turns in a gated tile's rows."""
    sides: tl.constexpr = 2 if GATED else 1
    rows: tl.constexpr = EXPERTS * sides * OUTPUTS
    inputs: tl.constexpr = (WIDTH + _SPAN - 1) // _SPAN * _SPAN
    length: tl.constexpr = inputs // PIECES if CUT else inputs
    stride: tl.constexpr = rows // BAND * (2 if ZEROS else 1)
    lanes: tl.constexpr = PIECES if CUT == SIDE_BY_SIDE else 1
    step_inputs: tl.constexpr = GROUP * SCALES_A_WORD if WIDENED and BITS == 4 else GROUP
    index = tl.arange(0, lanes * sides * TILE_N)
    lane, row = index // (sides * TILE_N), _weight_rows(index % (sides * TILE_N), expert, first, OUTPUTS, sides)
    codes_at = codes + row.to(tl.int64) * (inputs * BITS // 8) + lane * (length * BITS // 8)
    steps_at = steps + row // BAND * (2 if ZEROS else 1) + lane * (length // step_inputs * stride if GROUP else 0)
    x_at, wanted = x + source.to(tl.int64) * WIDTH, present
    if lanes > 1:
        x_at = x + _for_each_piece(source).to(tl.int64) * WIDTH
        x_at += tl.arange(0, lanes * source.shape[0]) // source.shape[0] * length
        wanted = _for_each_piece(present)
    line = (tl.load(lines + row)[:, None], tl.load(lines + rows + row)[:, None]) if BITS == 2 else (0, 0)
    prefetch_rows(codes_at, length * BITS // 16, AHEAD)
    row = _weight_rows(tl.arange(0, sides * TILE_N), expert, first, OUTPUTS, sides)
    row_scales = None if GROUP else tl.load(steps + row)[:, None]
    await_inputs(CHAINED)
    operands = codes_at, steps_at, line, x_at, 0 if x_scales is None else x_scales + source, x_rows, wanted
    if CUT == IN_TURN:
        result = tl.zeros((sides * TILE_N, source.shape[0]), tl.float32)
        for start in range(0, inputs, length):
            result += _sum_piece(*operands, start, length, WIDTH, stride, BITS, GROUP, ZEROS, WIDENED, TILE_K, STAGES)
    else:
        result = _sum_piece(*operands, 0, length, WIDTH, stride, BITS, GROUP, ZEROS, WIDENED, TILE_K, STAGES)
    if lanes > 1:
        result = _add_pieces(result)
    if BITS != 2:
        result *= 1 / unit(x.dtype.element_ty)
    if not GROUP:
        result *= row_scales
    if global_scales is not None:
        result *= tl.load(global_scales + row)[:, None]
    if x.dtype.element_ty == tl.int8:
        result *= tl.load(x_scales + source, present)[None, :]
    if bias is not None:
        result += tl.load(bias + row)[:, None]
    result = result.to(out.dtype.element_ty).T
    if GATED:
        gate, up = result.reshape(source.shape[0], TILE_N, 2).split()
        result = gated(gate, up, GELU, LIMIT, ALPHA).to(out.dtype.element_ty)
    column = first + tl.arange(0, TILE_N)[None, :]
    tl.store(out + target.to(tl.int64)[:, None] * OUTPUTS + column, result, present[:, None] & (column < OUTPUTS))


@triton.jit
def _weight_rows(
    index: tl.tensor, expert: tl.tensor, first: tl.tensor, OUTPUTS: tl.constexpr, HALVES: tl.constexpr
) -> tl.tensor:
    return (expert * HALVES + index % HALVES) * OUTPUTS + tl.minimum(first + index // HALVES, OUTPUTS - 1)


@triton.jit(do_not_specialize=["x_rows"])
def packed_linear(
    x: tl.tensor,
    x_scales: tl.tensor,
    x_rows: tl.tensor,
    codes: tl.tensor,
    steps: tl.tensor,
    lines: tl.tensor,
    global_scales: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    counts: tl.tensor,
    order: tl.tensor,
    EXPERTS: tl.constexpr,
    MOST: tl.constexpr,
    SLOTS_A_ROW: tl.constexpr,
    WIDTH: tl.constexpr,
    OUTPUTS: tl.constexpr,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
    BAND: tl.constexpr,
    ZEROS: tl.constexpr,
    WIDENED: tl.constexpr,
    GATED: tl.constexpr,
    GELU: tl.constexpr,
    LIMIT: tl.constexpr,
    ALPHA: tl.constexpr,
    CUT: tl.constexpr,
    TILE_M: tl.constexpr,
    TILE_N: tl.constexpr,
    TILE_K: tl.constexpr,
    STAGES: tl.constexpr,
    AHEAD: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """With `counts`, it is grouped as `experts.grouped_linear` is."""
    if counts is None:
        first_row, first = corner(tl.program_id(0), x_rows, OUTPUTS, TILE_M, TILE_N)
        expert, slot = 0, first_row + tl.arange(0, TILE_M)
        present = slot < x_rows
    else:
        await_inputs(CHAINED)
        across: tl.constexpr = (OUTPUTS + TILE_N - 1) // TILE_N
        first = tl.program_id(0) % across * TILE_N
        expert, slot, present = find_members(counts, order, tl.program_id(0) // across, EXPERTS, MOST, TILE_M)
    if expert < EXPERTS:
        _tile(
            x, x_scales, x_rows, codes, steps, lines, global_scales, bias, out,
            slot // SLOTS_A_ROW, slot, present, expert, first,
            WIDTH, EXPERTS, OUTPUTS, BITS, GROUP, BAND, ZEROS, WIDENED, GATED, GELU, LIMIT, ALPHA,
            CUT, TILE_N, TILE_K, STAGES, AHEAD, CHAINED if counts is None else 0,
        )  # fmt: skip
