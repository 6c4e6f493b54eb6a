"""The exact choice of each row's highest scores. It counts integers, so no tile and no order of work can change it.

A search on the scores' bits finds the threshold, and a compaction lists what passes in the order of positions. A long
row does that twice, on few values each time: it takes at least `TOP_K` groups of neighbouring keys by their greatest
scores, and then chooses among the keys of those. No key elsewhere can belong, since each of these groups has one that
is higher, or equal and earlier.

Lists are read in whole tiles, without a mask, since counting is bound by the number of instructions.
"""

import triton
import triton.language as tl

from batonserve.kernels.gpu.launch import await_inputs

GROUP = tl.constexpr(8)
NO_SCORE = tl.constexpr(-(2**31))
"""It is below every score."""
_NAN = tl.constexpr(0x7F800001)
_OCTAVE = tl.constexpr(2**23)
"""From a float's bits to those of twice that float."""


@triton.jit
def ordered(scores: tl.tensor) -> tl.tensor:
    """Integers that are ordered as the floats are. Both zeros give 0, and there is room above the greatest."""
    bits = scores.to(tl.int32, bitcast=True)
    magnitude = tl.minimum(bits & 0x7FFFFFFF, _NAN)
    return tl.where(bits < 0, -magnitude, magnitude)


@triton.jit
def _tile(values: tl.tensor, start: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    return values + tl.multiple_of(start, TILE) + tl.arange(0, TILE)


@triton.jit
def _pad(values: tl.tensor, length: tl.tensor, TILE: tl.constexpr) -> None:
    """Up to the end of the last tile. All the program's threads can then read the whole list."""
    start = (length - 1) // TILE * TILE
    tl.store(_tile(values, start, TILE), NO_SCORE, start + tl.arange(0, TILE) >= length)
    tl.debug_barrier()


@triton.jit
def _greatest(values: tl.tensor, length: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    greatest = tl.full((TILE,), NO_SCORE, tl.int32)
    for start in range(0, length, TILE):
        greatest = tl.maximum(greatest, tl.load(_tile(values, start, TILE)))
    return tl.max(greatest)


@triton.jit
def _count_reaching(values: tl.tensor, length: tl.tensor, bounds: tl.tuple, TILE: tl.constexpr) -> tl.tuple:
    """For each of three bounds. Floats count exactly up to 2^24, and in another unit than the one that compares."""
    first = tl.zeros((TILE,), tl.float32)
    second = tl.zeros((TILE,), tl.float32)
    third = tl.zeros((TILE,), tl.float32)
    for start in range(0, length, TILE):
        some = tl.load(_tile(values, start, TILE))
        first = tl.where(some >= bounds[0], first + 1, first)
        second = tl.where(some >= bounds[1], second + 1, second)
        third = tl.where(some >= bounds[2], third + 1, third)
    return tl.sum(first).to(tl.int32), tl.sum(second).to(tl.int32), tl.sum(third).to(tl.int32)


@triton.jit
def _find_threshold(
    values: tl.tensor, length: tl.tensor, LEAST: tl.constexpr, MOST: tl.constexpr, TILE: tl.constexpr
) -> tl.tuple:
    """Gives a bound, and how many values that equal it are wanted beside all those above it.

    Enough values are `reaching` `low`, and too few are `beyond`: they reach `high`. The first round looks a few octaves
    below the greatest value, where the bound usually is, and each later one cuts what is left in four.
    """
    low = tl.full((), NO_SCORE, tl.int32)
    high = _greatest(values, length, TILE) + 1
    reaching = length
    beyond = tl.full((), 0, tl.int32)
    top = tl.maximum(high, NO_SCORE + 5 * _OCTAVE)
    bounds = top - 4 * _OCTAVE, top - 2 * _OCTAVE, top - _OCTAVE
    while (high > low + 1) & (reaching > MOST):
        counts = _count_reaching(values, length, bounds, TILE)
        for index in tl.static_range(3):
            if counts[index] >= LEAST:
                low = bounds[index]
                reaching = counts[index]
            elif bounds[index] < high:
                high = bounds[index]
                beyond = counts[index]
        step = tl.maximum((high >> 2) - (low >> 2), 1)
        bounds = low + step, low + step + step, low + step + step + step
    return low, tl.where(reaching > MOST, LEAST - beyond, MOST)


@triton.jit
def _list_best(
    values: tl.tensor, length: tl.tensor, out: tl.tensor, LEAST: tl.constexpr, MOST: tl.constexpr, TILE: tl.constexpr
) -> tl.tensor:
    """List the indices of the greatest of more than `MOST` values, in order, and give how many: `LEAST` to `MOST`.

    All the program's threads can then read them.
    """
    _pad(values, length, TILE)
    threshold, ties_wanted = _find_threshold(values, length, LEAST, MOST, TILE)
    listed = tl.full((), 0, tl.int32)
    for start in range(0, length, TILE):
        some = tl.load(_tile(values, start, TILE))
        above = some > threshold
        tied = some == threshold
        marks = above.to(tl.int32) + (tied.to(tl.int32) << 16)  # one scan counts both
        before = tl.cumsum(marks) - marks
        place = listed + (before & 0xFFFF) + tl.minimum(before >> 16, ties_wanted)
        tl.store(out + place, start + tl.arange(0, TILE), above | (tied & (before >> 16 < ties_wanted)))
        total = tl.sum(marks)
        ties_taken = tl.minimum(total >> 16, ties_wanted)
        listed += (total & 0xFFFF) + ties_taken
        ties_wanted -= ties_taken
    tl.debug_barrier()
    return listed


@triton.jit(do_not_specialize=["first_row"])
def choose_keys(
    scores: tl.tensor,
    maxima: tl.tensor,
    groups: tl.tensor,
    candidates: tl.tensor,
    words: tl.tensor,
    positions: tl.tensor,
    tables: tl.tensor,
    chosen: tl.tensor,
    first_row: tl.tensor,
    TOP_K: tl.constexpr,
    SCORES: tl.constexpr,
    MAXIMA: tl.constexpr,
    GROUPS: tl.constexpr,
    CANDIDATES: tl.constexpr,
    BLOCK: tl.constexpr,
    HEIGHT: tl.constexpr,
    TILE: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """One program has one row. The first four tensors are scratch memory, whose rows start with `first_row`'s.

    The constants of their names are their widths. `GROUPS` is a little more than `TOP_K`, which ends that search early.
    """
    scratch_row = tl.program_id(0).to(tl.int64)
    scores += scratch_row * SCORES
    maxima += scratch_row * MAXIMA
    groups += scratch_row * GROUPS
    candidates += scratch_row * CANDIDATES
    row = first_row + scratch_row
    chosen += row * TOP_K
    length = tl.load(positions + row) + 1
    table = words + tl.load(tables + row)
    by_groups = length > 2 * GROUP * GROUPS
    await_inputs(CHAINED)
    if by_groups:
        taken = _list_best(maxima, tl.cdiv(length, GROUP), groups, TOP_K, GROUPS, TILE)
        for start in range(0, taken, TILE // GROUP):
            index = start + tl.arange(0, TILE // GROUP)[:, None]
            member = tl.arange(0, GROUP)[None, :]
            group = tl.load(groups + index, index < taken, other=0)
            tl.store(candidates + index * GROUP + member, tl.load(scores + group * GROUP + member), index < taken)
        _list_best(candidates, taken * GROUP, chosen, TOP_K, TOP_K, TILE)
    elif length > TOP_K:
        _list_best(scores, length, chosen, TOP_K, TOP_K, TILE)
    count = tl.minimum(length, TOP_K)
    for start in range(0, count, TILE):
        index = start + tl.arange(0, TILE)
        present = index < count
        key = index
        if length > TOP_K:
            key = tl.load(chosen + index, present, other=0)
        if by_groups:
            key = tl.load(groups + key // GROUP, present, other=0) * GROUP + key % GROUP
        tl.store(chosen + index, tl.load(table + key // BLOCK, present, other=0) * HEIGHT + key % BLOCK, present)
