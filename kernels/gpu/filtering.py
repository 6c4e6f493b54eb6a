"""The samplers of `filters.py` in Triton.

`measure` gives each row one program, which packs the row's gaps to its front and lets each filter shorten that list. A
filter's boundary is found bit by bit, and only tail-free sorts. That needs no memory but the row, and ruins it: the row
is written again before `apply_filters` uses the bounds. Every sum's order depends on the row's own values alone.
"""

import triton
import triton.language as tl

from batonserve.kernels import filters
from batonserve.kernels.gpu.launch import await_inputs

TILE = 4096

_TILE, _FILTER_WORDS = tl.constexpr(TILE), tl.constexpr(filters.FILTER_WORDS)
_TEMPERATURE, _REACH, _MU = tl.constexpr(filters.TEMPERATURE), tl.constexpr(filters.REACH), tl.constexpr(filters.MU)
_TOP_K, _TOP_P, _TOP_A = tl.constexpr(filters.TOP_K), tl.constexpr(filters.TOP_P), tl.constexpr(filters.TOP_A)
_MIN_P, _TFS, _TYPICAL_P = tl.constexpr(filters.MIN_P), tl.constexpr(filters.TFS), tl.constexpr(filters.TYPICAL_P)
_LINEAR, _SQUARE, _CUBE = tl.constexpr(filters.LINEAR), tl.constexpr(filters.SQUARE), tl.constexpr(filters.CUBE)
_TOP, _LOW, _HIGH, _FLOOR = (tl.constexpr(word) for word in (filters.TOP, filters.LOW, filters.HIGH, filters.FLOOR))
_ABSENT = tl.constexpr(-1e30)
_FLAT = tl.constexpr(20.0)  # all the curvature below this gap is under 5e-9 of the best token's weight


@triton.jit
def _logits(row: tl.tensor, tokens: tl.tensor, VOCABULARY: tl.constexpr) -> tl.tensor:
    x = tl.load(row + tokens, tokens < VOCABULARY, other=_ABSENT)
    return tl.where(x > _ABSENT, tl.minimum(x, -_ABSENT), _ABSENT)


@triton.jit
def _smooth(gaps: tl.tensor, options: tl.tensor) -> tl.tensor:
    return gaps * (tl.load(options + _LINEAR) + gaps * (tl.load(options + _SQUARE) + gaps * tl.load(options + _CUBE)))


@triton.jit
def _distance(gaps: tl.tensor, centre: tl.tensor) -> tl.tensor:
    """As an integer, which is ordered as the float is."""
    return tl.abs(gaps - centre).to(tl.int32, bitcast=True)


@triton.jit
def _append(row: tl.tensor, count: tl.tensor, gaps: tl.tensor, kept: tl.tensor) -> tl.tensor:
    ones = kept.to(tl.int32)
    places = count + tl.cumsum(ones, 0) - 1
    tl.debug_barrier()  # they may land where another thread has yet to read
    tl.store(row + places, gaps, kept)
    tl.debug_barrier()
    return count + tl.sum(ones)


@triton.jit
def _keep(row: tl.tensor, count: tl.tensor, centre: tl.tensor, radius: tl.tensor) -> tl.tensor:
    """Shorten the list to the gaps within `radius` of `centre`."""
    left = tl.zeros((), tl.int32)
    for start in range(0, count, _TILE):
        at = start + tl.arange(0, _TILE)
        gaps = tl.load(row + at, at < count, other=0.0)
        left = _append(row, left, gaps, (at < count) & (_distance(gaps, centre) <= radius))
    return left


@triton.jit
def _moments(row: tl.tensor, count: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The list's weight, and its mean gap."""
    masses, moments = tl.zeros((_TILE,), tl.float32), tl.zeros((_TILE,), tl.float32)
    for start in range(0, count, _TILE):
        at = start + tl.arange(0, _TILE)
        gaps = tl.load(row + at, at < count, other=_ABSENT)
        masses += tl.exp(gaps)
        moments += tl.exp(gaps) * gaps
    mass = tl.sum(masses)
    return mass, tl.sum(moments) / mass


@triton.jit
def _within(row: tl.tensor, count: tl.tensor, centre: tl.tensor, radius: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    """The weight, or the number, of the gaps that are nearer than `radius`."""
    sums = tl.zeros((_TILE,), tl.float32)
    for start in range(0, count, _TILE):
        at = start + tl.arange(0, _TILE)
        gaps = tl.load(row + at, at < count, other=0.0)
        sums += tl.where((at < count) & (_distance(gaps, centre) < radius), 1.0 if COUNT else tl.exp(gaps), 0.0)
    return tl.sum(sums)


@triton.jit
def _radius(row: tl.tensor, count: tl.tensor, centre: tl.tensor, goal: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    """The distance of the gap with which the nearest reach `goal`."""
    radius, bit = tl.zeros((), tl.int32), tl.full((), 1 << 30, tl.int32)
    while bit > 0:
        mass = _within(row, count, centre, radius | bit, COUNT)
        radius = tl.where((mass < goal) | (mass == 0), radius | bit, radius)
        bit >>= 1
    return radius


@triton.jit
def _sort(row: tl.tensor, count: tl.tensor) -> None:
    """Descending. This bitonic network only ever moves the greater forward, so the list needs no padding."""
    half = tl.full((), 1, tl.int32)
    while half < count:
        stride = half
        while stride > 0:
            flip, start = tl.where(stride == half, 2 * half - 1, stride), tl.zeros((), tl.int32)
            while start + (start & -stride) < count:
                pairs = start + tl.arange(0, _TILE)
                first = pairs + (pairs & -stride)
                second = first ^ flip
                real = second < count
                a, b = tl.load(row + first, real, other=0.0), tl.load(row + second, real, other=0.0)
                tl.store(row + first, tl.maximum(a, b), real)
                tl.store(row + second, tl.minimum(a, b), real)
                start += _TILE
            tl.debug_barrier()
            stride >>= 1
        half *= 2


@triton.jit
def _bends(row: tl.tensor, count: tl.tensor, at: tl.tensor, VOCABULARY: tl.constexpr) -> tl.tensor:
    """The sizes of the sorted weights' second differences. Tokens that were dropped weigh nothing."""
    a = tl.exp(tl.load(row + at, at < count, other=_ABSENT))
    b = tl.exp(tl.load(row + at + 1, at + 1 < count, other=_ABSENT))
    c = tl.exp(tl.load(row + at + 2, at + 2 < count, other=_ABSENT))
    return tl.where(at + 2 < VOCABULARY, tl.abs((a - b) - (b - c)), 0.0)


@triton.jit
def _tail_free(row: tl.tensor, count: tl.tensor, share: tl.tensor, VOCABULARY: tl.constexpr) -> tl.tensor:
    count = _keep(row, count, 0.0, _distance(tl.zeros((), tl.float32), _FLAT))
    _sort(row, count)
    sums = tl.zeros((_TILE,), tl.float32)
    for start in range(0, count, _TILE):
        sums += _bends(row, count, start + tl.arange(0, _TILE), VOCABULARY)
    goal, before, last = share * tl.sum(sums), tl.zeros((), tl.float32), tl.zeros((), tl.int32)
    for start in range(0, count, _TILE):
        at = start + tl.arange(0, _TILE)
        bends = _bends(row, count, at, VOCABULARY)
        last += tl.sum(((before + tl.cumsum(bends, 0) <= goal) & (at + 1 < count)).to(tl.int32))
        before += tl.sum(bends)
    return _keep(row, count, 0.0, _distance(tl.load(row + last), 0.0))


@triton.jit
def _typical(row: tl.tensor, count: tl.tensor, share: tl.tensor) -> tl.tensor:
    """A surprise is as far from the entropy as its gap is from the mean gap."""
    mass, mean = _moments(row, count)
    radius = _radius(row, count, mean, share * mass, False)
    # The token that reaches the share goes, unless it is the first or ties with one that stays.
    nearer, edge = _within(row, count, mean, radius, False), tl.full((), _ABSENT, tl.float32)
    for start in range(0, count, _TILE):
        at = start + tl.arange(0, _TILE)
        gaps = tl.load(row + at, at < count, other=_ABSENT)
        edge = tl.maximum(edge, tl.max(tl.where(_distance(gaps, mean) == radius, gaps, _ABSENT)))
    stays = (nearer == 0) | (nearer + tl.exp(edge) < share * mass)
    return _keep(row, count, mean, tl.where(stays, radius, radius - 1))


@triton.jit
def _mirostat_floor(row: tl.tensor, count: tl.tensor, high: tl.tensor, options: tl.tensor) -> tl.tensor:
    best, mass = tl.full((), _ABSENT, tl.float32), tl.zeros((), tl.float32)
    for start in range(0, count, _TILE):
        at = start + tl.arange(0, _TILE)
        x = tl.where(at < count, _smooth(tl.load(row + at, at < count, other=0.0) - high, options), _ABSENT)
        better = tl.maximum(best, tl.max(x))
        mass = mass * tl.exp(best - better) + tl.sum(tl.exp(x - better))
        best = better
    return best + tl.minimum(tl.log(mass) - tl.load(options + _MU) * 0.6931471805599453, 0.0)


@triton.jit
def measure(rows: tl.tensor, table: tl.tensor, VOCABULARY: tl.constexpr, CHAINED: tl.constexpr) -> None:
    await_inputs(CHAINED)
    row, options = rows + tl.program_id(0).to(tl.int64) * VOCABULARY, table + tl.program_id(0) * _FILTER_WORDS
    tops = tl.full((_TILE,), _ABSENT, tl.float32)
    for start in range(0, VOCABULARY, _TILE):
        tops = tl.maximum(tops, _logits(row, start + tl.arange(0, _TILE), VOCABULARY))
    top, count = tl.max(tops), tl.zeros((), tl.int32)
    for start in range(0, VOCABULARY, _TILE):
        tokens = start + tl.arange(0, _TILE)
        gaps = tl.div_rn(_logits(row, tokens, VOCABULARY) - top, tl.load(options + _TEMPERATURE))
        count = _append(row, count, gaps, (tokens < VOCABULARY) & (gaps >= -tl.load(options + _REACH)))

    top_k, top_p, top_a = tl.load(options + _TOP_K), tl.load(options + _TOP_P), tl.load(options + _TOP_A)
    if (top_k > 0) & (top_k < count):
        count = _keep(row, count, 0.0, _radius(row, count, 0.0, top_k, True))
    if top_p < 1:
        count = _keep(row, count, 0.0, _radius(row, count, 0.0, top_p * _moments(row, count)[0], False))
    least = tl.load(options + _MIN_P)
    if top_a > 0:
        least = tl.maximum(least, top_a / _moments(row, count)[0])
    if least > 0:
        count = _keep(row, count, 0.0, _distance(tl.minimum(tl.log(least), 0.0), 0.0))
    if tl.load(options + _TFS) < 1:
        count = _tail_free(row, count, tl.load(options + _TFS), VOCABULARY)
    if tl.load(options + _TYPICAL_P) < 1:
        count = _typical(row, count, tl.load(options + _TYPICAL_P))

    low, high = tl.zeros((), tl.float32), tl.full((), _ABSENT, tl.float32)
    for start in range(0, count, _TILE):
        kept = tl.load(row + tl.minimum(start + tl.arange(0, _TILE), count - 1))
        low, high = tl.minimum(low, tl.min(kept)), tl.maximum(high, tl.max(kept))
    floor = tl.full((), _ABSENT, tl.float32)
    if tl.load(options + _MU) < -_ABSENT:
        floor = _mirostat_floor(row, count, high, options)
    tl.store(options + _TOP, top)
    tl.store(options + _LOW, low)
    tl.store(options + _HIGH, high)
    tl.store(options + _FLOOR, floor)


@triton.jit
def apply_filters(rows: tl.tensor, table: tl.tensor, VOCABULARY: tl.constexpr, CHAINED: tl.constexpr) -> None:
    await_inputs(CHAINED)
    row, options = rows + tl.program_id(0).to(tl.int64) * VOCABULARY, table + tl.program_id(0) * _FILTER_WORDS
    tokens, high = tl.program_id(1) * _TILE + tl.arange(0, _TILE), tl.load(options + _HIGH)
    gaps = tl.div_rn(_logits(row, tokens, VOCABULARY) - tl.load(options + _TOP), tl.load(options + _TEMPERATURE))
    kept = (gaps >= tl.load(options + _LOW)) & (gaps <= high)
    x = _smooth(tl.where(kept, gaps - high, 0.0), options)
    tl.store(row + tokens, tl.where(kept & (x >= tl.load(options + _FLOOR)), x, float("-inf")), tokens < VOCABULARY)
