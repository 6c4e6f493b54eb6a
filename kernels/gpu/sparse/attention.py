"""Latent attention over each row's chosen keys. They are taken `KEYS` at a time, in order, into one running softmax.

With many rows, one program does all that for some heads of a row. With few, the work is spread without changing any
sum: one kernel scores all the keys side by side, and another runs the softmax for a few columns of the values each.

A list's last run is filled with its last key again, whose weight is then 0. So no other key is ever read.
"""

import triton
import triton.language as tl

from batonserve.kernels.gpu.launch import COMPILED, await_inputs
from batonserve.kernels.gpu.softmax import NO_PEAK, finish, row_sums


@triton.jit
def _load_query(at: tl.tensor, SIZE: tl.constexpr, TAIL: tl.constexpr) -> tl.tuple:
    return tl.load(at[:, None] + tl.arange(0, SIZE)[None, :]), tl.load(at[:, None] + SIZE + tl.arange(0, TAIL)[None, :])


@triton.jit
def _load_slots(chosen: tl.tensor, run: tl.tensor, count: tl.tensor, KEYS: tl.constexpr) -> tl.tensor:
    return tl.load(chosen + tl.minimum(run * KEYS + tl.arange(0, KEYS), count - 1))


@triton.jit
def _load_widened(at: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    """The copy hides that these were 8-bit codes. If it knew, the compiler would take K in another order
    in its one-warp products than in its four-warp ones.
    """
    values = tl.load(at).to(KIND)
    if COMPILED and at.dtype.element_ty.primitive_bitwidth == 8 and KIND.primitive_bitwidth == 16:
        values = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [values], values.dtype, is_pure=False, pack=2)
    return values


@triton.jit
def _load_steps(
    cache: tl.tensor,
    slot: tl.tensor,
    PART: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    HEIGHT: tl.constexpr,
) -> tl.tensor:
    """The scales of quantised latents (part 0) or tails (part 1)."""
    offset = slot % HEIGHT
    lists_at = (cache + (slot - offset + BLOCK).to(tl.int64) * WIDTH).to(tl.pointer_type(tl.float32))
    return tl.load(lists_at + PART * BLOCK + offset)[None, :]


@triton.jit
def _score(query: tl.tuple, cache: tl.tensor, slot: tl.tensor, BLOCK: tl.constexpr, HEIGHT: tl.constexpr) -> tl.tuple:
    """Gives the scores, and the latents."""
    size: tl.constexpr = query[0].shape[1]
    tail: tl.constexpr = query[1].shape[1]
    keys_at = cache + slot.to(tl.int64)[:, None] * (size + tail)
    latents = _load_widened(keys_at + tl.arange(0, size)[None, :], query[0].dtype)
    tails = _load_widened(keys_at + size + tl.arange(0, tail)[None, :], query[0].dtype)
    scores = tl.dot(query[0], latents.T, input_precision="ieee")
    if cache.dtype.element_ty.primitive_bitwidth == 8:
        scores *= _load_steps(cache, slot, 0, size + tail, BLOCK, HEIGHT)
        tail_scores = tl.dot(query[1], tails.T, input_precision="ieee")
        scores += tail_scores * _load_steps(cache, slot, 1, size + tail, BLOCK, HEIGHT)
    else:
        scores = tl.dot(query[1], tails.T, scores, input_precision="ieee")
    return scores, latents


@triton.jit
def _new_softmax(ROWS: tl.constexpr, KEYS: tl.constexpr, SIZE: tl.constexpr) -> tl.tuple:
    """Its mass stays apart for each place in a run until the end, so that no run waits for a sum across threads."""
    peak = tl.full((ROWS,), NO_PEAK, tl.float32)
    return peak, tl.zeros((ROWS, KEYS), tl.float32), tl.zeros((ROWS, SIZE), tl.float32)


@triton.jit
def _add_run(
    softmax: tl.tuple,
    scores: tl.tensor,
    values: tl.tensor,
    present: tl.tensor,
    cache: tl.tensor,
    slot: tl.tensor,
    SCALE: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    HEIGHT: tl.constexpr,
) -> tl.tuple:
    """Add the first `present` of some keys to a running softmax."""
    scale: tl.constexpr = 1.4426950408889634 * SCALE
    peak, masses, sums = softmax
    scores = tl.where(tl.arange(0, scores.shape[1])[None, :] < present, scores, float("-inf"))
    new_peak = tl.maximum(peak, tl.max(scores, 1) * scale)
    weights = tl.exp2(tl.fma(scores, tl.full(scores.shape, scale, tl.float32), -new_peak[:, None]))
    shrink = tl.exp2(peak - new_peak)
    masses = tl.fma(masses, shrink[:, None], weights)
    if cache.dtype.element_ty.primitive_bitwidth == 8:
        weights *= _load_steps(cache, slot, 0, WIDTH, BLOCK, HEIGHT)
    return new_peak, masses, tl.dot(weights.to(values.dtype), values, sums * shrink[:, None], input_precision="ieee")


@triton.jit
def attend_chosen(
    queries: tl.tensor,
    cache: tl.tensor,
    chosen: tl.tensor,
    positions: tl.tensor,
    out: tl.tensor,
    SCALE: tl.constexpr,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    TAIL: tl.constexpr,
    BLOCK: tl.constexpr,
    HEIGHT: tl.constexpr,
    TOP_K: tl.constexpr,
    KEYS: tl.constexpr,
    ROWS: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """Each program has `ROWS` heads. Those of one row are neighbours, so that they find its keys in L2."""
    parts: tl.constexpr = (HEADS + ROWS - 1) // ROWS
    row = (tl.program_id(0) // parts).to(tl.int64)
    head = tl.program_id(0) % parts * ROWS + tl.arange(0, ROWS)
    count = tl.minimum(tl.load(positions + row) + 1, TOP_K)
    await_inputs(CHAINED)
    if count > 0:
        query = _load_query(queries + (row * HEADS + tl.minimum(head, HEADS - 1)) * (SIZE + TAIL), SIZE, TAIL)
        softmax = _new_softmax(ROWS, KEYS, SIZE)
        for run in range(tl.cdiv(count, KEYS)):
            slot = _load_slots(chosen + row * TOP_K, run, count, KEYS)
            scores, latents = _score(query, cache, slot, BLOCK, HEIGHT)
            present = count - run * KEYS
            softmax = _add_run(softmax, scores, latents, present, cache, slot, SCALE, SIZE + TAIL, BLOCK, HEIGHT)
        out_at = out + (row * HEADS + head)[:, None] * SIZE + tl.arange(0, SIZE)[None, :]
        tl.store(out_at, finish(row_sums(softmax[1]), softmax[2]), head[:, None] < HEADS)


@triton.jit
def score_chosen(
    queries: tl.tensor,
    cache: tl.tensor,
    chosen: tl.tensor,
    positions: tl.tensor,
    all_scores: tl.tensor,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    TAIL: tl.constexpr,
    BLOCK: tl.constexpr,
    HEIGHT: tl.constexpr,
    TOP_K: tl.constexpr,
    LISTED: tl.constexpr,
    KEYS: tl.constexpr,
    ROWS: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """The grid is (parts of the heads, shares of the keys, rows). `all_scores` is [rows, heads, `LISTED`]."""
    row = tl.program_id(2).to(tl.int64)
    head = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    count = tl.minimum(tl.load(positions + row) + 1, TOP_K)
    await_inputs(CHAINED)
    if tl.program_id(1) * KEYS < count:
        query = _load_query(queries + (row * HEADS + tl.minimum(head, HEADS - 1)) * (SIZE + TAIL), SIZE, TAIL)
        for run in range(tl.program_id(1), tl.cdiv(count, KEYS), tl.num_programs(1)):
            scores = _score(query, cache, _load_slots(chosen + row * TOP_K, run, count, KEYS), BLOCK, HEIGHT)[0]
            scores_at = all_scores + (row * HEADS + head)[:, None] * LISTED + run * KEYS + tl.arange(0, KEYS)[None, :]
            tl.store(scores_at, scores, head[:, None] < HEADS)


@triton.jit
def weigh_chosen(
    all_scores: tl.tensor,
    cache: tl.tensor,
    chosen: tl.tensor,
    positions: tl.tensor,
    out: tl.tensor,
    SCALE: tl.constexpr,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    TAIL: tl.constexpr,
    BLOCK: tl.constexpr,
    HEIGHT: tl.constexpr,
    TOP_K: tl.constexpr,
    LISTED: tl.constexpr,
    KEYS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """The grid is (parts of the heads, parts of the values, rows)."""
    row = tl.program_id(2).to(tl.int64)
    head = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    scores_at = all_scores + (row * HEADS + tl.minimum(head, HEADS - 1))[:, None] * LISTED
    count = tl.minimum(tl.load(positions + row) + 1, TOP_K)
    await_inputs(CHAINED)
    if count > 0:
        softmax = _new_softmax(ROWS, KEYS, COLUMNS)
        for run in range(tl.cdiv(count, KEYS)):
            slot = _load_slots(chosen + row * TOP_K, run, count, KEYS)
            scores = tl.load(scores_at + run * KEYS + tl.arange(0, KEYS)[None, :])
            values = _load_widened(cache + slot.to(tl.int64)[:, None] * (SIZE + TAIL) + column, out.dtype.element_ty)
            present = count - run * KEYS
            softmax = _add_run(softmax, scores, values, present, cache, slot, SCALE, SIZE + TAIL, BLOCK, HEIGHT)
        out_at = out + (row * HEADS + head)[:, None] * SIZE + column
        tl.store(out_at, finish(row_sums(softmax[1]), softmax[2]), head[:, None] < HEADS)
