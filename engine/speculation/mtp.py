"""Drafts with the model's own head for the token after next.

The head's KV needs the model's hidden states, which are not kept, so every step stores it. It lies in the same blocks
as the model's, and is handed over, cached and swapped with them. A slot also depends on the token after it. Where
that was unknown or has turned out otherwise, drafts are a little worse, and nothing else changes.
"""

from dataclasses import replace

import numpy as np

from batonserve.engine.rank import Rank
from batonserve.engine.scheduler import Step
from batonserve.engine.sequence import Sequence
from batonserve.engine.speculation.draft_model import draw_ahead
from batonserve.engine.speculation.drafter import Drafter, Drafts, Lengths
from batonserve.kernels.batch import Batch, LayerCache
from batonserve.kernels.interface import Kernels
from batonserve.kernels.tensor import Tensor
from batonserve.models.predictor import Predictor


class PredictingHead(Drafter):
    def __init__(self, rank: Rank, kernels: Kernels) -> None:
        assert rank.predictor and isinstance(rank.predictor.model, Predictor)
        self._runner, self._model, self._backend = rank.predictor, rank.predictor.model, kernels.backend
        self._cache = LayerCache(rank.cache[rank.runner.model.config.layers])
        self._words = self._backend.zeros((kernels.dimensions.max_rows,), "int32")
        self._staging = [self._backend.pinned(self._words.shape, "int32") for _ in "ab"]
        self._step = Step()
        rank.runner.on_drawn = self._extend

    def ready(self, sequence: Sequence) -> bool:
        return True

    def propose(self, wanted: Lengths) -> Drafts:
        """The longest drafts come first, so that each keeps its row from step to step."""
        step = self._step
        last_rows = zip(step.sequences, step.starts, step.counts, np.cumsum(step.counts) - 1, strict=True)
        rows = {s: row for s, start, count, row in last_rows if s in wanted and start + count == len(s.tokens) - 1}
        owners = {Sequence("", [], 0, s.draw, blocks=s.blocks): s for s in sorted(rows, key=lambda s: -wanted[s])}
        if owners:
            self._model.start_from(self._upload(np.array([rows[sequence] for sequence in owners.values()])))
        chunks = [(shadow, len(s.tokens) - 2, s.tokens[-1:]) for shadow, s in owners.items()]
        drafts = draw_ahead(self._runner, chunks, {shadow: wanted[s] for shadow, s in owners.items()})
        return {owners[shadow]: tokens for shadow, tokens in drafts.items()}

    def _extend(self, step: Step, batch: Batch, results: Tensor) -> None:
        self._step, following, ends = step, np.zeros(len(batch.tokens), np.int32), np.cumsum(step.counts) - 1
        following[: len(step.tokens) - 1] = step.tokens[1:]
        for index in set(range(len(ends))).difference(step.drawing):
            known = step.sequences[index].tokens
            following[ends[index]] = known[min(step.starts[index] + step.counts[index], len(known) - 1)]
        following[ends[step.drawing]] = -1 - np.arange(len(step.drawing))
        self._model.extend(replace(batch, tokens=self._upload(following)), results, self._cache)

    def _upload(self, words: np.ndarray) -> Tensor:
        self._staging.reverse()
        (staged := self._staging[0][: len(words)]).array[:] = words
        self._backend.copy(self._words[: len(words)], staged)
        return self._words[: len(words)]
