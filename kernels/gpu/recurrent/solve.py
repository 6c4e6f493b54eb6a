"""Each chunk's triangular matrices and factors, from its Q, its K and its gates."""

import triton
import triton.language as tl

from batonserve.kernels import recurrence
from batonserve.kernels.gpu.launch import await_inputs
from batonserve.kernels.gpu.recurrent.common import (
    CHUNK,
    CHUNK_COUNT,
    FACTORS,
    FADE,
    FIRST_ROW,
    GREATEST,
    REACH,
    RECALL,
    START,
    STOP,
    WEIGHT,
    listed_chunk,
    product,
    rounded,
    slot_of,
    table_of,
)
from batonserve.kernels.gpu.recurrent.state import SOURCE, locate_inputs, open_state

_LENGTH_EPSILON = tl.constexpr(recurrence.LENGTH_EPSILON)
_LOG2_E = tl.constexpr(1.4426950408889634)
_WHOLE_DECAY = tl.constexpr(150.0)
"""It leaves nothing of a state: 2 to the minus this is 0 in float32."""


@triton.jit
def _softplus(x: tl.tensor) -> tl.tensor:
    """The quotient makes up for what the sum rounds away."""
    small = tl.exp2(tl.abs(x) * -_LOG2_E)
    total = 1.0 + small
    return tl.maximum(x, 0.0) + tl.where(total == 1.0, small, tl.log(total) * small / (total - 1.0))


@triton.jit
def _running_sums(decays: tl.tensor) -> tl.tensor:
    """In fixed point, where the order of a sum does not matter."""
    return tl.cumsum((tl.minimum(decays, _WHOLE_DECAY) * 2.0**40).to(tl.int64), 0).to(tl.float32) * 2.0**-40


@triton.jit
def _inverse_lengths(products: tl.tensor) -> tl.tensor:
    token = tl.arange(0, CHUNK)
    return tl.rsqrt(tl.sum(tl.where(token[:, None] == token[None, :], products, 0.0), 1) + _LENGTH_EPSILON)


@triton.jit
def _products(
    queries: tl.tensor, KEYS_AT: tl.constexpr, new: tl.tensor, present: tl.tensor, DELTA: tl.constexpr, L: tl.constexpr
) -> tl.tuple:
    """Q @ K.T, and for the delta rule K @ K.T and the scales of Q and K."""
    width: tl.constexpr = min(L.key_size, 64)
    queries += tl.arange(0, CHUNK)[:, None] * L.key_size + tl.arange(0, width)[None, :]
    matches = tl.zeros((CHUNK, CHUNK), tl.float32)
    overlaps = matches
    squares = matches
    for first in tl.static_range(0, L.key_size, width):
        query = tl.load(queries + first, (new & present)[:, None], other=0.0)
        key = tl.load(queries + KEYS_AT + first, present[:, None], other=0.0)
        matches = product(query, key.T, matches)
        if DELTA:
            overlaps = product(key, key.T, overlaps)
            squares = product(query, query.T, squares)
    return matches, overlaps, _inverse_lengths(squares) * L.key_size**-0.5, _inverse_lengths(overlaps)


@triton.jit
def _gate(
    new: tl.tensor, tokens: tl.tuple, head: tl.tensor, RING: tl.constexpr, WIDTH: tl.constexpr, L: tl.constexpr
) -> tl.tensor:
    state, positions, present, start = tokens
    ring = L.gates_at + (RING * L.heads + head % L.heads) * L.depth
    inputs = locate_inputs(new + head, state, ring, positions, start, WIDTH, L.depth, 1, L)
    return tl.load(inputs, present, other=0.0).to(tl.float32)


@triton.jit
def _invert(lower: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    """The inverse of `1 + lower`, which is zero from its diagonal up, from those of ever larger blocks.

    The series of powers would be shorter, but its terms grow a thousandfold where keys repeat. Here all stays small
    enough for float16.
    """
    token = tl.arange(0, CHUNK)
    apart = token[:, None] ^ token[None, :]
    inverse = tl.where(apart == 0, 1.0, tl.where(apart == 1, -lower, 0.0))
    for level in tl.static_range(1, 4):
        corners = product(inverse.to(TYPE), tl.where(apart >> level == 1, -lower, 0.0).to(TYPE))
        inverse = product(corners.to(TYPE), inverse.to(TYPE), inverse)
    return inverse


@triton.jit
def _solve_head(
    products: tl.tuple,
    decays: tl.tensor,
    strengths: tl.tensor,
    first_spoiled: tl.tensor,
    skip: tl.tensor,
    triangles: tl.tensor,
    factors: tl.tensor,
) -> None:
    """Only Mamba has a `skip`."""
    matches, overlaps, query_scales, key_scales = products
    kind: tl.constexpr = triangles.dtype.element_ty
    token = tl.arange(0, CHUNK)
    row, column = token[:, None], token[None, :]
    triangles += row * CHUNK + column
    factors += token

    usable = decays + strengths < GREATEST
    decays = tl.where(usable, decays * _LOG2_E, 0.0)
    strengths = tl.where(strengths < GREATEST, strengths, 0.0)
    # NaN comes back as a factor, which reaches only later rows.
    first_spoiled = tl.minimum(first_spoiled, tl.min(tl.where(usable, CHUNK, token)))
    spoilage = tl.where(token < first_spoiled, 1.0, float("nan"))

    decayed = _running_sums(decays)
    fades = tl.where(row >= column, tl.exp2(decayed[None, :] - decayed[:, None]), 0.0)
    reach = tl.exp2(-decayed)
    weight = tl.exp2(decayed - tl.sum(tl.where(token == CHUNK - 1, decayed, 0.0)))
    tl.store(factors + FADE, reach * spoilage)  # of which the last token's is the chunk's
    if skip is None:
        lower = overlaps * fades * (key_scales * strengths)[:, None] * key_scales[None, :]
        inverse = _invert(tl.where(row > column, lower, 0.0), kind if kind == tl.float32 else tl.float16)
        solver = key_scales[:, None] * inverse * strengths[None, :]
        tl.store(factors + RECALL, reach * key_scales)
        reach *= query_scales
        scores = matches * fades * query_scales[:, None]
    else:
        solver = tl.where(row == column, 1.0, 0.0)
        weight *= strengths
        scores = matches * fades * strengths[None, :] + tl.where(row == column, skip, 0.0)
    tl.store(triangles, rounded(scores, kind))
    tl.store(triangles + CHUNK * CHUNK, rounded(solver, kind))
    tl.store(factors + REACH, reach * spoilage)
    tl.store(factors + WEIGHT, weight)


@triton.jit
def solve(
    gates: tl.tensor,
    rates: tl.tensor,
    step_bias: tl.tensor,
    least_step: tl.tensor,
    most_step: tl.tensor,
    skip: tl.tensor,
    words: tl.tensor,
    tables: tl.tensor,
    pool: tl.tensor,
    checkpoints: tl.tensor,
    convolved: tl.tensor,
    spoiled: tl.tensor,
    triangles: tl.tensor,
    factors: tl.tensor,
    GATES_WIDTH: tl.constexpr,
    SLICES: tl.constexpr,
    L: tl.constexpr,
    TOGETHER: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """A program has one chunk, for so many heads `TOGETHER` of one key head."""
    heads: tl.constexpr = SLICES * L.heads
    key_heads: tl.constexpr = SLICES * L.key_heads
    channels: tl.constexpr = 2 * key_heads * L.key_size + heads * L.value_size
    head_pieces: tl.constexpr = L.value_size // L.piece
    first_head = tl.program_id(0) * TOGETHER
    key_head = first_head // (L.heads // L.key_heads)
    token = tl.arange(0, CHUNK)
    count = tl.load(words + CHUNK_COUNT)
    if tl.program_id(1) >= count:
        await_inputs(CHAINED)

    for index in tl.range(tl.program_id(1), count, tl.num_programs(1), num_stages=1, disable_licm=True):
        number, run, last, is_first = listed_chunk(words, index)
        start = tl.load(run + START)
        stop = tl.load(run + STOP)
        state = open_state(pool, table_of(words, tables, run), SOURCE, first_head // L.heads, SLICES, L)
        gates_end = gates + (tl.load(run + FIRST_ROW).to(tl.int64) + 1) * GATES_WIDTH
        await_inputs(CHAINED)

        # The listed chunk comes first, so that its loads need not wait for the checkpoint's position.
        first = tl.where(is_first, tl.load(checkpoints + number), last)
        at = last
        unfinished = True
        while unfinished:
            slot = slot_of(run, number, at)
            positions = at + token
            present = positions < stop
            flags = spoiled + slot * (2 * key_heads + heads * head_pieces) + key_heads
            tokens = state, positions, present, start
            each = ()  # type: tuple[tl.tuple, ...]
            for offset in tl.static_range(TOGETHER):
                head = first_head + offset
                first_spoiled = tl.load(flags + key_head)
                for piece in tl.static_range(head_pieces):
                    first_spoiled = tl.minimum(first_spoiled, tl.load(flags + key_heads + head * head_pieces + piece))
                a = _gate(gates_end - heads, tokens, head, 0, GATES_WIDTH, L) + tl.load(step_bias + head)
                b = _gate(gates_end - 2 * heads, tokens, head, 1, GATES_WIDTH, L) if skip is None else a
                each += ((a, b, tl.load(rates + head), first_spoiled),)

            tile = convolved + (slot * channels + key_head * L.key_size) * CHUNK
            products = _products(tile, key_heads * L.key_size * CHUNK, positions >= start, present, skip is None, L)
            for offset in tl.static_range(TOGETHER):
                a, b, rate, first_spoiled = each[offset]
                steps = _softplus(a)
                steps = tl.where(steps < least_step, least_step, tl.where(steps > most_step, most_step, steps))
                item = slot * heads + first_head + offset
                out = triangles + item * (2 * CHUNK * CHUNK), factors + item * (FACTORS * CHUNK)
                if skip is None:
                    _solve_head(products, steps * rate, 1.0 / (1.0 + tl.exp2(b * -_LOG2_E)), first_spoiled, None, *out)
                else:
                    _solve_head(products, steps * rate, steps, first_spoiled, tl.load(skip + first_head + offset), *out)
            unfinished = at > first
            at -= CHUNK
