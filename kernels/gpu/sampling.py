"""Keyed sampling in Triton, without a sort, and the seeded normal values of dummy weights.

`scan` summarises each chunk of a row's logits. That settles a greedy or unfiltered draw. `choose` then applies the
filters: if they drop the winner they drop all that are no likelier, so the race is run again above it, with the same
noise. Chunks whose best logit is too low are not read again. `score` goes on from the same summaries.
"""

import triton
import triton.language as tl

from batonserve.kernels import draws, scores
from batonserve.kernels.gpu.launch import Launcher, await_inputs
from batonserve.kernels.tensor import Tensor

CHUNK = 4096
SUMMARY_WORDS = 8

_CHUNK, _SUMMARY_WORDS = tl.constexpr(CHUNK), tl.constexpr(SUMMARY_WORDS)
# A chunk's summary, in float32. Token ids are below 2^24, so they fit.
_TOP, _TOP_TOKEN, _RAW_MASS, _MASS, _SCORE, _SCORE_TOKEN, _ANY_NOT_FINITE = (tl.constexpr(word) for word in range(7))
_KEY_LOW, _KEY_HIGH = tl.constexpr(draws.KEY_LOW), tl.constexpr(draws.KEY_HIGH)
_TEMPERATURE, _TOP_K = tl.constexpr(draws.TEMPERATURE), tl.constexpr(draws.TOP_K)
_TOP_P, _MIN_P, _LOGPROBS = tl.constexpr(draws.TOP_P), tl.constexpr(draws.MIN_P), tl.constexpr(draws.LOGPROBS)
_DRAW_WORDS, _RESULT_WORDS = tl.constexpr(draws.DRAW_WORDS), tl.constexpr(draws.RESULT_WORDS)
_TOKEN, _LOGPROB = tl.constexpr(draws.TOKEN), tl.constexpr(draws.LOGPROB)
_GIVEN, _RANK = tl.constexpr(draws.GIVEN), tl.constexpr(draws.RANK)
_NOT_FINITE = tl.constexpr(draws.NOT_FINITE)
_TOP_TOKENS, _TOP_LOGPROBS = tl.constexpr(draws.TOP_TOKENS), tl.constexpr(draws.TOP_LOGPROBS)
_MIX_FIRST, _MIX_SECOND = tl.constexpr(draws.MIX_FIRST), tl.constexpr(draws.MIX_SECOND)
_ROW, _ALTERNATIVES = tl.constexpr(scores.ROW), tl.constexpr(scores.ALTERNATIVES)
_PROCESSED, _NORMALIZED = tl.constexpr(scores.PROCESSED), tl.constexpr(scores.NORMALIZED)
_SCORE_WORDS, _BANNED_GAP = tl.constexpr(scores.SCORE_WORDS), tl.constexpr(scores.BANNED_GAP)
_ABSENT = tl.constexpr(-1e30)  # stands for NaN, -inf and what is past the vocabulary; finite at any temperature


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
    x = x.to(tl.uint32)
    x = (x ^ (x >> 16)) * _MIX_FIRST
    x = (x ^ (x >> 13)) * _MIX_SECOND
    return x ^ (x >> 16)


@triton.jit
def _uniform(counter: tl.tensor, first: tl.tensor, second: tl.tensor) -> tl.tensor:
    bits = _mix(_mix(counter.to(tl.uint32) + first) ^ second)
    return tl.minimum((bits.to(tl.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24)


@triton.jit
def _noise_keys(draw: tl.tensor, position: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    first = _mix(tl.load(draw + _KEY_LOW).to(tl.uint32) + _mix(position))
    return first, _mix(tl.load(draw + _KEY_HIGH).to(tl.uint32) ^ first)


@triton.jit
def _score(x: tl.tensor, tokens: tl.tensor, cold: tl.tensor, first: tl.tensor, second: tl.tensor) -> tl.tensor:
    u = _uniform(tokens, first, second)
    # Winners have tiny `u`, where 1 - u loses its digits, so there -log(1 - u) is taken from its series.
    wait = tl.where(u < 0.03, u * tl.fma(u, tl.fma(u, tl.fma(u, 0.25, 1 / 3), 0.5), 1.0), -tl.log(1.0 - u))
    return x * cold - tl.log(wait)


@triton.jit
def _real(word: tl.tensor) -> tl.tensor:
    return tl.load(word).to(tl.float32, bitcast=True)


@triton.jit
def _load(logits: tl.tensor, tokens: tl.tensor, VOCABULARY: tl.constexpr) -> tl.tensor:
    return tl.load(logits + tokens, tokens < VOCABULARY, other=float("-inf")).to(tl.float32)


@triton.jit
def _bounded(x: tl.tensor) -> tl.tensor:
    return tl.where(x > _ABSENT, tl.minimum(x, -_ABSENT) + 0.0, _ABSENT)  # adding zero turns -0 into 0


@triton.jit
def _read(logits: tl.tensor, tokens: tl.tensor, VOCABULARY: tl.constexpr) -> tl.tensor:
    return _bounded(_load(logits, tokens, VOCABULARY))


@triton.jit
def _rank(x: tl.tensor) -> tl.tensor:
    """An unsigned integer that is ordered as the float is."""
    bits = x.to(tl.uint32, bitcast=True)
    return bits ^ ((x.to(tl.int32, bitcast=True) >> 31).to(tl.uint32) | 0x80000000)


@triton.jit
def _best(values: tl.tensor, tokens: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The greatest value, and the lowest token that has it."""
    best = tl.max(values)
    return best, tl.min(tl.where(values == best, tokens, 1 << 24))


@triton.jit
def scan(
    logits: tl.tensor,
    draw_words: tl.tensor,
    positions: tl.tensor,
    summaries: tl.tensor,
    VOCABULARY: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    row, chunk = tl.program_id(0).to(tl.int64), tl.program_id(1)
    draw, summary = draw_words + row * _DRAW_WORDS, summaries + (row * tl.num_programs(1) + chunk) * _SUMMARY_WORDS
    heat, tokens = _real(draw + _TEMPERATURE), chunk * _CHUNK + tl.arange(0, _CHUNK)
    await_inputs(CHAINED)
    raw = _load(logits + row * VOCABULARY, tokens, VOCABULARY)
    not_finite = tl.where(tl.abs(raw) < float("inf"), False, tokens < VOCABULARY)
    tl.store(summary + _ANY_NOT_FINITE, tl.max(not_finite.to(tl.int32)).to(tl.float32))
    x = _bounded(raw)
    top, token = _best(x, tokens)
    tl.store(summary + _TOP, top)
    tl.store(summary + _TOP_TOKEN, token.to(tl.float32))
    if tl.load(draw + _LOGPROBS) >= 0:
        tl.store(summary + _RAW_MASS, tl.sum(tl.exp(x - top)))
    if heat > 0:
        first, second = _noise_keys(draw, tl.load(positions + row))
        score, winner = _best(_score(x, tokens, 1.0 / heat, first, second), tokens)
        tl.store(summary + _MASS, tl.sum(tl.exp((x - top) * (1.0 / heat))))
        tl.store(summary + _SCORE, score)
        tl.store(summary + _SCORE_TOKEN, winner.to(tl.float32))


@triton.jit
def _mass(
    logits: tl.tensor, summaries: tl.tensor, floor: tl.tensor, top: tl.tensor, cold: tl.tensor, VOCABULARY: tl.constexpr
) -> tl.tensor:
    """The weight of the tokens ranked at or above `floor`. With `cold` 0, that is their number."""
    sums = tl.zeros((_CHUNK,), tl.float32)
    for chunk in range((VOCABULARY + _CHUNK - 1) // _CHUNK):
        if _rank(tl.load(summaries + chunk * _SUMMARY_WORDS + _TOP)) >= floor:
            x = _read(logits, chunk * _CHUNK + tl.arange(0, _CHUNK), VOCABULARY)
            sums += tl.where(_rank(x) >= floor, tl.exp((x - top) * cold), 0.0)
    return tl.sum(sums)


@triton.jit
def _likelier(logits: tl.tensor, summaries: tl.tensor, token: tl.tensor, VOCABULARY: tl.constexpr) -> tl.tensor:
    """How many tokens come before this one."""
    value, counts = _read(logits, token, VOCABULARY), tl.zeros((_CHUNK,), tl.int32)
    for chunk in range((VOCABULARY + _CHUNK - 1) // _CHUNK):
        if tl.load(summaries + chunk * _SUMMARY_WORDS + _TOP) >= value:
            tokens = chunk * _CHUNK + tl.arange(0, _CHUNK)
            x = _read(logits, tokens, VOCABULARY)
            counts += ((x > value) | ((x == value) & (tokens < token))).to(tl.int32)
    return tl.sum(counts)


@triton.jit
def _race(
    logits: tl.tensor,
    summaries: tl.tensor,
    floor: tl.tensor,
    cold: tl.tensor,
    first: tl.tensor,
    second: tl.tensor,
    VOCABULARY: tl.constexpr,
) -> tl.tensor:
    """The token ranked at or above `floor` with the best noisy score."""
    scores, winners = tl.full((_CHUNK,), float("-inf"), tl.float32), tl.zeros((_CHUNK,), tl.int32)
    for chunk in range((VOCABULARY + _CHUNK - 1) // _CHUNK):
        if _rank(tl.load(summaries + chunk * _SUMMARY_WORDS + _TOP)) >= floor:
            tokens = chunk * _CHUNK + tl.arange(0, _CHUNK)
            x = _read(logits, tokens, VOCABULARY)
            score = tl.where(_rank(x) >= floor, _score(x, tokens, cold, first, second), float("-inf"))
            winners = tl.where(score > scores, tokens, winners)
            scores = tl.maximum(scores, score)
    return _best(scores, winners)[1]


@triton.jit
def _filter(
    logits: tl.tensor,
    summaries: tl.tensor,
    draw: tl.tensor,
    position: tl.tensor,
    token: tl.tensor,
    top: tl.tensor,
    mass: tl.tensor,
    VOCABULARY: tl.constexpr,
) -> tl.tensor:
    """Given the winner among all tokens, and their total weight, find the winner among those the filters keep."""
    heat, top_k, top_p = _real(draw + _TEMPERATURE), tl.load(draw + _TOP_K), _real(draw + _TOP_P)
    cold = 1.0 / heat
    first, second = _noise_keys(draw, position)
    floor = tl.zeros((), tl.uint32)
    if (top_k > 0) & (top_k < VOCABULARY):
        # The k-th rank is found bit by bit. A 16-bit logit leaves the lower bits of its rank without meaning.
        bits: tl.constexpr = 1 + 8 + logits.dtype.element_ty.fp_mantissa_width
        bit = tl.full((), 0x80000000, tl.uint32)
        for _ in range(bits):
            if _mass(logits, summaries, floor | bit, top, 0.0, VOCABULARY) >= top_k:
                floor |= bit
            bit >>= 1
        mass = _mass(logits, summaries, floor, top, cold, VOCABULARY)
    if _real(draw + _MIN_P) > 0:
        floor = tl.maximum(floor, _rank(tl.minimum(top + heat * tl.log(_real(draw + _MIN_P)), top)))
    rank = _rank(_read(logits, token, VOCABULARY))
    settled = (rank >= floor) & (top_p >= 1)
    while settled == 0:
        if rank < floor:
            token = _race(logits, summaries, floor, cold, first, second, VOCABULARY)
            rank = _rank(_read(logits, token, VOCABULARY))
        settled = (top_p >= 1) | (rank >= _rank(top))
        if settled == 0:
            floor = rank + 1
            settled = _mass(logits, summaries, floor, top, cold, VOCABULARY) < top_p * mass
    return token


@triton.jit
def _after_best(
    logits: tl.tensor,
    tops: tl.tensor,
    top_tokens: tl.tensor,
    chunk: tl.tensor,
    value: tl.tensor,
    best: tl.tensor,
    VOCABULARY: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Each chunk's greatest logit and its token, once the chunk that gave `best` offers its next best."""
    tokens = best // _CHUNK * _CHUNK + tl.arange(0, _CHUNK)
    x = _read(logits, tokens, VOCABULARY)
    later = (x < value) | ((x == value) & (tokens > best))
    next_value, next_token = _best(tl.where(later, x, float("-inf")), tokens)
    tops = tl.where(chunk == best // _CHUNK, next_value, tops)
    return tops, tl.where(chunk == best // _CHUNK, next_token, top_tokens)


@triton.jit
def choose(
    logits: tl.tensor,
    draw_words: tl.tensor,
    positions: tl.tensor,
    summaries: tl.tensor,
    results: tl.tensor,
    VOCABULARY: tl.constexpr,
    TILE: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    chunks: tl.constexpr = (VOCABULARY + _CHUNK - 1) // _CHUNK
    row, chunk = tl.program_id(0).to(tl.int64), tl.arange(0, TILE)
    draw, result = draw_words + row * _DRAW_WORDS, results + row * _RESULT_WORDS
    logits += row * VOCABULARY
    summaries += row * chunks * _SUMMARY_WORDS
    summary, real = summaries + chunk * _SUMMARY_WORDS, chunk < chunks
    heat, logprobs, given = _real(draw + _TEMPERATURE), tl.load(draw + _LOGPROBS), tl.load(draw + _GIVEN)
    await_inputs(CHAINED)
    tops = tl.load(summary + _TOP, real, other=float("-inf"))
    top_tokens = tl.load(summary + _TOP_TOKEN, real, other=0.0).to(tl.int32)
    tl.store(result + _NOT_FINITE, tl.max(tl.load(summary + _ANY_NOT_FINITE, real, other=0.0)).to(tl.int32))
    top, token = _best(tops, top_tokens)
    if heat > 0:
        winners = tl.load(summary + _SCORE_TOKEN, real, other=0.0).to(tl.int32)
        token = _best(tl.load(summary + _SCORE, real, other=float("-inf")), winners)[1]
        mass = tl.sum(tl.load(summary + _MASS, real, other=0.0) * tl.exp((tops - top) * (1.0 / heat)))
        token = _filter(logits, summaries, draw, tl.load(positions + row), token, top, mass, VOCABULARY)
    if given > 0:
        token = given - 1
    if given < 0:
        token = tl.load(results + (-1 - given) * _RESULT_WORDS + _TOKEN)
    token = tl.minimum(token, VOCABULARY - 1)
    tl.store(result + _TOKEN, token)
    if logprobs >= 0:
        spread = tl.log(tl.sum(tl.load(summary + _RAW_MASS, real, other=0.0) * tl.exp(tops - top)))
        tl.store(result + _LOGPROB, (_read(logits, token, VOCABULARY) - top - spread).to(tl.int32, bitcast=True))
        tl.store(result + _RANK, 1 + _likelier(logits, summaries, token, VOCABULARY))
        for place in range(logprobs):
            value, best = _best(tops, top_tokens)
            tl.store(result + _TOP_TOKENS + place, best)
            tl.store(result + _TOP_LOGPROBS + place, (value - top - spread).to(tl.int32, bitcast=True))
            tops, top_tokens = _after_best(logits, tops, top_tokens, chunk, value, best, VOCABULARY)


@triton.jit
def _floor_with(
    logits: tl.tensor, summaries: tl.tensor, goal: tl.tensor, top: tl.tensor, cold: tl.tensor, VOCABULARY: tl.constexpr
) -> tl.tensor:
    """The highest floor whose `_mass` reaches `goal`."""
    bits: tl.constexpr = 1 + 8 + logits.dtype.element_ty.fp_mantissa_width
    floor = tl.zeros((), tl.uint32)
    bit = tl.full((), 0x80000000, tl.uint32)
    for _ in range(bits):
        if _mass(logits, summaries, floor | bit, top, cold, VOCABULARY) >= goal:
            floor |= bit
        bit >>= 1
    return floor


@triton.jit
def _least_kept(
    logits: tl.tensor, summaries: tl.tensor, draw: tl.tensor, top: tl.tensor, mass: tl.tensor, VOCABULARY: tl.constexpr
) -> tl.tensor:
    """The rank below which `_filter` lets no token win. Its sums are taken in the same order."""
    heat, top_k, top_p = _real(draw + _TEMPERATURE), tl.load(draw + _TOP_K), _real(draw + _TOP_P)
    cold = 1.0 / heat
    floor = tl.zeros((), tl.uint32)
    if (top_k > 0) & (top_k < VOCABULARY):
        floor = _floor_with(logits, summaries, top_k, top, 0.0, VOCABULARY)
        mass = _mass(logits, summaries, floor, top, cold, VOCABULARY)
    if top_p < 1:
        floor = tl.maximum(floor, _floor_with(logits, summaries, top_p * mass, top, cold, VOCABULARY))
    if _real(draw + _MIN_P) > 0:
        floor = tl.maximum(floor, _rank(top + heat * tl.log(_real(draw + _MIN_P))))
    return tl.minimum(floor, _rank(top))


@triton.jit
def _scaled(x: tl.tensor, floor: tl.tensor, centre: tl.tensor, cold: tl.tensor, spread: tl.tensor) -> tl.tensor:
    """As a word of the results."""
    return tl.where(_rank(x) >= floor, (x - centre) * cold - spread, float("-inf")).to(tl.int32, bitcast=True)


@triton.jit
def score(
    logits: tl.tensor,
    draw_words: tl.tensor,
    summaries: tl.tensor,
    results: tl.tensor,
    requests: tl.tensor,
    out: tl.tensor,
    VOCABULARY: tl.constexpr,
    TILE: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    await_inputs(CHAINED)
    chunks: tl.constexpr = (VOCABULARY + _CHUNK - 1) // _CHUNK
    request = requests + tl.program_id(0) * _SCORE_WORDS
    out += tl.program_id(0) * _RESULT_WORDS
    row, chunk = tl.load(request + _ROW).to(tl.int64), tl.arange(0, TILE)
    draw = draw_words + row * _DRAW_WORDS
    logits += row * VOCABULARY
    summaries += row * chunks * _SUMMARY_WORDS
    summary, real = summaries + chunk * _SUMMARY_WORDS, chunk < chunks
    tops = tl.load(summary + _TOP, real, other=float("-inf"))
    top_tokens = tl.load(summary + _TOP_TOKEN, real, other=0.0).to(tl.int32)
    top = tl.max(tops)
    token = tl.load(results + row * _RESULT_WORDS + _TOKEN)
    logit = _read(logits, token, VOCABULARY)

    floor = _rank(top - _BANNED_GAP)
    cold = tl.full((), 1.0, tl.float32)
    heat = _real(draw + _TEMPERATURE)
    if (tl.load(request + _PROCESSED) != 0) & (heat > 0):
        cold = 1.0 / heat
        mass = tl.sum(tl.load(summary + _MASS, real, other=0.0) * tl.exp((tops - top) * cold))
        floor = tl.maximum(floor, _least_kept(logits, summaries, draw, top, mass, VOCABULARY))
    if tl.load(draw + _GIVEN) == 0:  # no rounding may drop a token that was drawn
        floor = tl.minimum(floor, _rank(logit))
    centre, spread = tl.zeros((), tl.float32), tl.zeros((), tl.float32)
    if tl.load(request + _NORMALIZED) != 0:
        centre = top
        spread = tl.log(_mass(logits, summaries, floor, top, cold, VOCABULARY))

    tl.store(out + _TOKEN, token)
    tl.store(out + _LOGPROB, _scaled(logit, floor, centre, cold, spread))
    tl.store(out + _RANK, 1 + _likelier(logits, summaries, token, VOCABULARY))
    for place in range(tl.load(request + _ALTERNATIVES)):
        value, best = _best(tops, top_tokens)
        tl.store(out + _TOP_TOKENS + place, best)
        tl.store(out + _TOP_LOGPROBS + place, _scaled(value, floor, centre, cold, spread))
        tops, top_tokens = _after_best(logits, tops, top_tokens, chunk, value, best, VOCABULARY)


@triton.jit(do_not_specialize=["size", "key"])
def normal(
    out: tl.tensor, size: tl.int64, key: tl.int64, deviation: tl.tensor, TILE: tl.constexpr, CHAINED: tl.constexpr
) -> None:
    await_inputs(CHAINED)
    at = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)
    first, second = _mix(key), _mix(key.to(tl.int64) + 1)
    radius = tl.sqrt(-2.0 * tl.log(_uniform(at, first, second)))
    tl.store(out + at, deviation * radius * tl.cos(6.283185307179586 * _uniform(at, second, first)), at < size)


def fill_normal(launch: Launcher, out: Tensor, key: int, deviation: float) -> None:
    launch(normal, (triton.cdiv(out.size, 2048),), out, out.size, key, deviation, TILE=2048)
