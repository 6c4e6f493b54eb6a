"""Triton kernels that round activations to eight bits: a product's inputs, and the heads that go to the cache."""

import triton
import triton.language as tl

from batonserve.kernels import packing
from batonserve.kernels.gpu.launch import await_inputs

_SPAN = tl.constexpr(packing.SPAN)
_INT8, _FLOAT8 = tl.constexpr(packing.GREATEST["int8"]), tl.constexpr(packing.GREATEST["float8"])


@triton.jit
def magnitude(values: tl.tensor) -> tl.tensor:
    """As an integer, which is ordered as the float is, with NaN above all. The greatest of floats would drop NaN."""
    return values.to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def scale_for(greatest_magnitude: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    """Codes cannot hold NaN, so their scale does."""
    peak = greatest_magnitude.to(tl.float32, bitcast=True)
    return tl.where(peak < 1e-30, 1e-30, peak) * (1 / _INT8 if tl.int8 == TYPE else 1 / _FLOAT8)


@triton.jit
def rounded(values: tl.tensor, scale: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    values *= 1.0 / scale
    return (tl.floor(values + 0.5) if tl.int8 == TYPE else tl.clamp(values, -_FLOAT8, _FLOAT8)).to(TYPE)


@triton.jit
def _rotated(x: tl.tensor) -> tl.tensor:
    """Each round combines neighbours and moves that bit of the index to the top. Seven restore the order."""
    spans: tl.constexpr = x.shape[0]
    for _ in tl.static_range(7):
        even, odd = x.reshape(spans, _SPAN // 2, 2).split()
        x = tl.join(even + odd, even - odd).permute(0, 2, 1).reshape(spans, _SPAN)
    return x * _SPAN**-0.5


@triton.jit
def _read_spans(
    x: tl.tensor,
    order: tl.tensor,
    smoothing: tl.tensor,
    span: tl.tensor,
    INPUTS: tl.constexpr,
    ROTATED: tl.constexpr,
    CHAINED: tl.constexpr,
) -> tl.tensor:
    """Some of a row's spans, reordered, smoothed and rotated."""
    column = span * _SPAN + tl.arange(0, _SPAN)[None, :]
    inside = column < INPUTS
    source = column if order is None else tl.load(order + column, inside, other=0)
    await_inputs(CHAINED)
    values = tl.load(x + source, inside, other=0.0).to(tl.float32)
    if smoothing is not None:
        values -= tl.load(smoothing + column, inside, other=0.0)
        values *= tl.load(smoothing + INPUTS + column, inside, other=0.0)
    if ROTATED:
        values = _rotated(values)
    return values


@triton.jit
def prepare(
    x: tl.tensor,
    order: tl.tensor,
    smoothing: tl.tensor,
    out: tl.tensor,
    scales: tl.tensor,
    INPUTS: tl.constexpr,
    ROTATED: tl.constexpr,
    SPANS: tl.constexpr,
    TILE: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """`TILE` spans of one row, which comes out padded. `scales` is [spans, rows] for float8, and [rows] for int8."""
    kind: tl.constexpr = out.dtype.element_ty
    row, span = tl.program_id(0).to(tl.int64), tl.arange(0, TILE)[:, None]
    if TILE < SPANS:
        span += tl.program_id(1) * TILE
    x += row * INPUTS
    values = _read_spans(x, order, smoothing, span, INPUTS, ROTATED, CHAINED)
    if kind == tl.int8:
        greatest = tl.max(magnitude(values))
        if TILE < SPANS:  # the row has one scale, so each of its programs reads the others' spans too
            covered = tl.num_programs(1) * TILE
            for step in range(TILE, covered, TILE):
                others = _read_spans(x, order, smoothing, (span + step) % covered, INPUTS, ROTATED, 0)
                greatest = tl.maximum(greatest, tl.max(magnitude(others)))
        scale = scale_for(greatest, kind)
        tl.store(scales + row, scale)
        values = rounded(values, scale, kind)
    elif kind == tl.float8e4nv:
        scale = scale_for(tl.max(magnitude(values), 1, keep_dims=True), kind)
        tl.store(scales + span * tl.num_programs(0) + row, scale, span < SPANS)
        values = rounded(values, scale, kind)
    column = span * _SPAN + tl.arange(0, _SPAN)[None, :]
    tl.store(out + row * (SPANS * _SPAN) + column, values, span < SPANS)
