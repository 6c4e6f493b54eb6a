"""A head's drafts on the CPU, whose attention reads no list of segments."""

import numpy as np

from batonserve.kernels.drafting import NEXT_DRAFT, PLACE, POSITION, ROW, SEGMENTS, DraftingKernels, Pass
from batonserve.kernels.draws import TOKEN
from batonserve.kernels.tensor import Tensor, convert


class CpuDrafting(DraftingKernels):
    def accept(self, results: Tensor, guesses: Tensor, first: Pass) -> None:
        drawn = results.array[:, TOKEN]
        for index, plan in _live_plans(first):
            place = plan[PLACE]
            while drawn[place] == guesses.array[place + 1]:
                place += 1
            accepted = place - plan[PLACE]
            _set_row(first, index, drawn[place], plan[POSITION] + accepted, plan[ROW] + accepted)

    def advance(self, drawn: Tensor, drafts: Tensor, ended: Pass) -> None:
        for index, plan in _live_plans(ended):
            token = drawn.array[index, TOKEN]
            drafts.array[plan[NEXT_DRAFT], TOKEN] = token
            plan[NEXT_DRAFT] += 1
            _set_row(ended, index, token, ended.batch.positions.array[index] + 1, index)

    def spread(self, logits: Tensor, columns: Tensor, out: Tensor) -> None:
        absent = convert(np.array([-np.inf], np.float32), out.dtype)
        out.array[...] = np.where(columns.array < 0, absent, logits.array[:, columns.array])


def _live_plans(of: Pass) -> list[tuple[int, np.ndarray]]:
    return [(index, plan) for index, plan in enumerate(of.plans.array) if plan[SEGMENTS]]


def _set_row(of: Pass, index: int, token: int, position: int, picked: int) -> None:
    of.batch.tokens.array[index] = token
    of.batch.positions.array[index] = position
    of.draws.rows.array[index] = picked
    of.draws.positions.array[index] = position + 2
