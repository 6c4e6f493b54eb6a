"""A head's drafts in Triton. One program serves one sequence."""

import triton
import triton.language as tl

from batonserve.kernels import batch, drafting, draws
from batonserve.kernels.backend import Backend
from batonserve.kernels.drafting import DraftingKernels, Pass
from batonserve.kernels.gpu.launch import Launcher, await_inputs, card_of
from batonserve.kernels.tensor import Tensor

_PLAN_WORDS, _PLACE, _ROW = tl.constexpr(drafting.PLAN_WORDS), tl.constexpr(drafting.PLACE), tl.constexpr(drafting.ROW)
_POSITION, _SEGMENTS = tl.constexpr(drafting.POSITION), tl.constexpr(drafting.SEGMENTS)
_NEXT_DRAFT, _SEGMENTS_AT = tl.constexpr(drafting.NEXT_DRAFT), tl.constexpr(batch.SEGMENTS_AT)
_RESULT_WORDS, _TOKEN = tl.constexpr(draws.RESULT_WORDS), tl.constexpr(draws.TOKEN)
_SPREAD_TILE = 2048


@triton.jit
def _set_row(
    token: tl.tensor, position: tl.tensor, picked: tl.tensor, segments: tl.tensor, rows: tl.tuple, SEGMENT: tl.constexpr
) -> None:
    words, tokens, positions, partials, picked_rows, drawn_positions = rows
    row = tl.program_id(0)
    tl.store(tokens + row, token)
    tl.store(positions + row, position)
    tl.store(picked_rows + row, picked)
    tl.store(drawn_positions + row, position + 2)
    items = words + tl.load(words + _SEGMENTS_AT) + 2 * tl.load(partials + row)
    for first in range(0, segments, 32):
        index = first + tl.arange(0, 32)
        tl.store(items + 2 * index, row, index < segments)
        tl.store(items + 2 * index + 1, tl.minimum(index, position // SEGMENT), index < segments)


@triton.jit
def accept(
    results: tl.tensor,
    guesses: tl.tensor,
    plans: tl.tensor,
    words: tl.tensor,
    tokens: tl.tensor,
    positions: tl.tensor,
    partials: tl.tensor,
    picked_rows: tl.tensor,
    drawn_positions: tl.tensor,
    SEGMENT: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    plan = plans + tl.program_id(0) * _PLAN_WORDS
    segments = tl.load(plan + _SEGMENTS)
    if segments > 0:
        first = tl.load(plan + _PLACE)
        place = first
        token = tl.load(results + place * _RESULT_WORDS + _TOKEN)
        guess = tl.load(guesses + place + 1)
        while token == guess:
            place += 1
            token = tl.load(results + place * _RESULT_WORDS + _TOKEN)
            guess = tl.load(guesses + place + 1)
        position = tl.load(plan + _POSITION) + place - first
        picked = tl.load(plan + _ROW) + place - first
        rows = words, tokens, positions, partials, picked_rows, drawn_positions
        _set_row(token, position, picked, segments, rows, SEGMENT)


@triton.jit
def advance(
    drawn: tl.tensor,
    drafts: tl.tensor,
    plans: tl.tensor,
    words: tl.tensor,
    tokens: tl.tensor,
    positions: tl.tensor,
    partials: tl.tensor,
    picked_rows: tl.tensor,
    drawn_positions: tl.tensor,
    SEGMENT: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    plan = plans + row * _PLAN_WORDS
    segments = tl.load(plan + _SEGMENTS)
    if segments > 0:
        token = tl.load(drawn + row * _RESULT_WORDS + _TOKEN)
        draft = tl.load(plan + _NEXT_DRAFT)
        position = tl.load(positions + row)
        tl.debug_barrier()  # every thread has read what one is about to overwrite
        tl.store(drafts + draft * _RESULT_WORDS + _TOKEN, token)
        tl.store(plan + _NEXT_DRAFT, draft + 1)
        rows = words, tokens, positions, partials, picked_rows, drawn_positions
        _set_row(token, position + 1, row, segments, rows, SEGMENT)


@triton.jit
def fence(CHAINED: tl.constexpr) -> None:
    """Chained kernels read their batch before they wait for the kernel before, so that must not be its writer."""
    await_inputs(CHAINED)


@triton.jit
def spread(
    logits: tl.tensor,
    columns: tl.tensor,
    out: tl.tensor,
    NARROW: tl.constexpr,
    WIDE: tl.constexpr,
    TILE: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    token = tl.program_id(1) * TILE + tl.arange(0, TILE)
    column = tl.load(columns + token, token < WIDE, other=-1)
    await_inputs(CHAINED)
    values = tl.load(logits + row * NARROW + column, column >= 0, other=0.0).to(tl.float32)
    tl.store(out + row * WIDE + token, tl.where(column >= 0, values, float("-inf")), token < WIDE)


class TritonDrafting(DraftingKernels):
    def __init__(self, backend: Backend, segment: int) -> None:
        self._launch = Launcher(backend, card_of(backend))
        self._segment = segment

    def accept(self, results: Tensor, guesses: Tensor, first: Pass) -> None:
        self._rewrite(accept, (results, guesses), first)

    def advance(self, drawn: Tensor, drafts: Tensor, ended: Pass) -> None:
        self._rewrite(advance, (drawn, drafts), ended)

    def spread(self, logits: Tensor, columns: Tensor, out: Tensor) -> None:
        rows, wide = out.shape
        grid = rows, triton.cdiv(wide, _SPREAD_TILE)
        self._launch.for_rows(rows)(spread, grid, logits, columns, out, logits.shape[1], wide, _SPREAD_TILE)

    def _rewrite(self, kernel: object, given: tuple[Tensor, Tensor], of: Pass) -> None:
        """Neither launch is chained, so each starts when all before it is in memory."""
        rows = of.batch.words, of.batch.tokens, of.batch.positions, of.batch.partials, of.draws.rows, of.draws.positions
        self._launch(kernel, (len(of.plans),), *given, of.plans, *rows, self._segment, num_warps=1)
        self._launch(fence, (1,), num_warps=1)
