"""A softmax that is taken in pieces. One under way is a tuple of each row's peak, its mass, and its sum of values.

Peaks are in powers of two. Every attention kernel uses these steps, in one order, and so all give the same bits.
"""

import triton
import triton.language as tl

from batonserve.kernels import batch
from batonserve.kernels.gpu.launch import await_inputs

_DECODE_COUNT = tl.constexpr(batch.DECODE_COUNT)
NO_PEAK = tl.constexpr(-1e30)  # finite, so that a row with no key yet rescales by 1 and not by NaN


@triton.jit
def row_sums(weights: tl.tensor) -> tl.tensor:
    """Each row's sum, by pairs. The order of one `tl.sum` would depend on how the tile lies in the warps.

    These pairs cost a prefill tile nothing more, since all but the last two are within a thread.
    """
    rows: tl.constexpr = weights.shape[0]
    for _ in tl.static_range(4):
        if weights.shape[1] > 8:
            weights = tl.sum(weights.reshape(rows, 2, weights.shape[1] // 2), 1)
    for _ in tl.static_range(2):
        weights = tl.sum(weights.reshape(rows, weights.shape[1] // 2, 2), 2)
    return tl.sum(weights, 1)


@triton.jit
def new_softmax(ROWS: tl.constexpr, SIZE: tl.constexpr) -> tl.tuple:
    return tl.full((ROWS,), NO_PEAK, tl.float32), tl.zeros((ROWS,), tl.float32), tl.zeros((ROWS, SIZE), tl.float32)


@triton.jit
def fold_weights(left: tl.tuple, right: tl.tuple) -> tl.tuple:
    """The peak and the mass of the two together, and what each one's sums are multiplied by."""
    peak = tl.maximum(left[0], right[0])
    old, new = tl.exp2(left[0] - peak), tl.exp2(right[0] - peak)
    return peak, tl.fma(right[1], new, left[1] * old), old, new


@triton.jit
def fold(left: tl.tuple, right: tl.tuple) -> tl.tuple:
    peak, mass, old, new = fold_weights(left, right)
    return peak, mass, tl.fma(right[2], new[:, None], left[2] * old[:, None])


@triton.jit
def with_sinks(softmax: tl.tuple, sinks: tl.tensor, head: tl.tensor, HEADS: tl.constexpr) -> tl.tuple:
    """A sink is one more segment, after the last, with one score and no value."""
    if sinks is None:
        return softmax
    else:
        peak = tl.load(sinks + tl.minimum(head, HEADS - 1)) * 1.4426950408889634
        return fold(softmax, (peak, tl.full(peak.shape, 1.0, tl.float32), tl.zeros_like(softmax[2])))


@triton.jit
def finish(mass: tl.tensor, sums: tl.tensor) -> tl.tensor:
    return sums * tl.div_rn(tl.full(mass.shape, 1.0, tl.float32), mass)[:, None]


@triton.jit
def _fold_some(
    folded: tl.tuple,
    partial_sums: tl.tensor,
    partial_scales: tl.tensor,
    first: tl.tensor,
    stop: tl.tensor,
    head: tl.tensor,
    HEADS: tl.constexpr,
    COUNT: tl.constexpr,
) -> tl.tuple:
    """Fold up to `COUNT` partial results, loading them all before the first is needed."""
    size: tl.constexpr = folded[2].shape[1]
    parts = ()  # type: tuple[tl.tuple, ...]
    for step in tl.static_range(COUNT):
        present, slot = head < tl.where(first + step < stop, HEADS, 0), (first + step).to(tl.int64) * HEADS + head
        peak = tl.load(partial_scales + 2 * slot, present, other=NO_PEAK)
        mass = tl.load(partial_scales + 2 * slot + 1, present, other=0.0)
        sums = tl.load(partial_sums + slot[:, None] * size + tl.arange(0, size)[None, :], present[:, None], other=0.0)
        parts += ((peak, mass, sums),)
    for step in tl.static_range(COUNT):
        folded = fold(folded, parts[step])
    return folded


@triton.jit
def fold_segments(
    words: tl.tensor,
    positions: tl.tensor,
    partials: tl.tensor,
    partial_sums: tl.tensor,
    partial_scales: tl.tensor,
    out: tl.tensor,
    sinks: tl.tensor,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    SEGMENT: tl.constexpr,
    WINDOW: tl.constexpr,
    CAPACITY: tl.constexpr,
    ROWS: tl.constexpr,
    STRIDE: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """A long row's segments are taken `STRIDE` at a time, and the last few four at a time.

    With a `CAPACITY`, only so many partial results were kept, and a row with others is not this kernel's.
    """
    row = tl.program_id(0)
    head, element = tl.program_id(1) * ROWS + tl.arange(0, ROWS), tl.arange(0, SIZE)[None, :]
    decoding = row < tl.load(words + _DECODE_COUNT)
    first = tl.load(partials + row)
    position = tl.load(positions + row)
    stop = first + position // SEGMENT + 1
    if CAPACITY:
        decoding &= stop <= CAPACITY
    if WINDOW:
        first += tl.maximum(position + 1 - WINDOW, 0) // SEGMENT
    await_inputs(CHAINED)
    if decoding and position >= SEGMENT:
        folded = new_softmax(ROWS, SIZE)
        if STRIDE > 4:
            while stop - first > 8:
                folded = _fold_some(folded, partial_sums, partial_scales, first, stop, head, HEADS, STRIDE)
                first += STRIDE
        while first < stop:
            folded = _fold_some(folded, partial_sums, partial_scales, first, stop, head, HEADS, 4)
            first += 4
        folded = with_sinks(folded, sinks, head, HEADS)
        result = finish(tl.where(head < HEADS, folded[1], 1.0), folded[2])
        tl.store(out + (row * HEADS + head)[:, None] * SIZE + element, result, head[:, None] < HEADS)
