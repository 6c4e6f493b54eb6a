"""The exact choice of each row's highest scores. It counts integers, so no tile and no order of work can change it.

A radix select finds the threshold, and a compaction lists what passes in the order of positions. A long row does that
twice, on few values each time: it chooses `TOP_K` groups of neighbouring keys by their greatest scores, and then among
the keys of those. No key elsewhere can belong, since each chosen group has one that is higher, or equal and earlier.
"""

import triton
import triton.language as tl

from batonserve.kernels.gpu.launch import await_inputs

GROUP = tl.constexpr(8)
NO_SCORE = tl.constexpr(-(2**31))
"""It is below every score."""


@triton.jit
def ordered(scores: tl.tensor) -> tl.tensor:
    """Integers that are ordered as the floats are. Both zeros give 0."""
    bits = scores.to(tl.int32, bitcast=True)
    return tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)


@triton.jit
def _load_tile(values: tl.tensor, start: tl.tensor, length: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    """A mask that ends at any value would forbid wide loads, so lists have room for a whole last tile."""
    index = tl.multiple_of(start, TILE) + tl.arange(0, TILE)
    return tl.where(index < length, tl.load(values + index), NO_SCORE)


@triton.jit
def _count_from(values: tl.tensor, length: tl.tensor, low: tl.tensor, step: tl.tensor, TILE: tl.constexpr) -> tl.tuple:
    """How many values reach each of the three bounds that are `step` apart above `low`."""
    first_bound = low + step
    second_bound = first_bound + step
    third_bound = second_bound + step
    first = tl.zeros((TILE,), tl.int32)
    second = tl.zeros((TILE,), tl.int32)
    third = tl.zeros((TILE,), tl.int32)
    for start in range(0, length, TILE):
        some = _load_tile(values, start, length, TILE)
        first += (some >= first_bound).to(tl.int32)
        second += (some >= second_bound).to(tl.int32)
        third += (some >= third_bound).to(tl.int32)
    return tl.sum(first), tl.sum(second), tl.sum(third)


@triton.jit
def _find_threshold(values: tl.tensor, length: tl.tensor, TOP_K: tl.constexpr, TILE: tl.constexpr) -> tl.tuple:
    """Gives a bound, and how many values that equal it are wanted beside all those above it.

    Each round fixes two more bits. Enough values reach `low`, and `beyond` of them lie above the range that is left.
    """
    low = tl.full((), NO_SCORE, tl.int32)
    step = tl.full((), 2**30, tl.int32)
    reaching = length
    beyond = tl.full((), 0, tl.int32)
    while (step > 0) & (reaching > TOP_K):
        counts = _count_from(values, length, low, step, TILE)
        for bound in tl.static_range(3):
            enough = counts[bound] >= TOP_K
            low += tl.where(enough, step, 0)
            reaching = tl.where(enough, counts[bound], reaching)
            beyond = tl.where(enough, beyond, tl.maximum(beyond, counts[bound]))
        step >>= 2
    return low, tl.where(reaching > TOP_K, TOP_K - beyond, TOP_K)


@triton.jit
def _list_best(values: tl.tensor, length: tl.tensor, out: tl.tensor, TOP_K: tl.constexpr, TILE: tl.constexpr) -> None:
    """The indices of the `TOP_K` greatest of more values, in order. All the program's threads can then read them."""
    threshold, ties_wanted = _find_threshold(values, length, TOP_K, TILE)
    listed = tl.full((), 0, tl.int32)
    for start in range(0, length, TILE):
        some = _load_tile(values, start, length, TILE)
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
    LENGTH: tl.constexpr,
    CANDIDATES: tl.constexpr,
    BLOCK: tl.constexpr,
    HEIGHT: tl.constexpr,
    TILE: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """One program has one row. The first four tensors are scratch memory, whose rows start with `first_row`'s."""
    scratch_row = tl.program_id(0).to(tl.int64)
    scores += scratch_row * LENGTH
    maxima += scratch_row * (LENGTH // GROUP)
    groups += scratch_row * TOP_K
    candidates += scratch_row * CANDIDATES
    row = first_row + scratch_row
    chosen += row * TOP_K
    length = tl.load(positions + row) + 1
    table = words + tl.load(tables + row)
    by_groups = length > 2 * GROUP * TOP_K
    await_inputs(CHAINED)
    if by_groups:
        _list_best(maxima, tl.cdiv(length, GROUP), groups, TOP_K, TILE)
        for start in range(0, TOP_K, TILE // GROUP):
            index = start + tl.arange(0, TILE // GROUP)[:, None]
            member = tl.arange(0, GROUP)[None, :]
            group = tl.load(groups + index, index < TOP_K, other=0)
            tl.store(candidates + index * GROUP + member, tl.load(scores + group * GROUP + member), index < TOP_K)
        tl.debug_barrier()
        _list_best(candidates, tl.full((), GROUP * TOP_K, tl.int32), chosen, TOP_K, TILE)
    elif length > TOP_K:
        _list_best(scores, length, chosen, TOP_K, TILE)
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
