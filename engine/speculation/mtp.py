"""Drafts with the model's own head for the token after next.

The head's KV needs the model's hidden states, which are not kept, so every step stores it. It lies in the same blocks
as the model's, and is handed over, cached and swapped with them. A slot also depends on the token after it. Where
that was unknown or has turned out otherwise, drafts are a little worse, and nothing else changes.
"""

from dataclasses import replace

import numpy as np

from batonserve.engine.rank import Rank
from batonserve.engine.sequence import GeneratingSequence
from batonserve.engine.speculation.draft_model import Chunk, draw_ahead, shadow_of
from batonserve.engine.speculation.drafter import Drafter, Drafts, Lengths
from batonserve.engine.step import Step
from batonserve.kernels.batch import Batch
from batonserve.kernels.interface import Kernels
from batonserve.kernels.tensor import Tensor
from batonserve.models.mtp_head import MTPHead


class PredictingHead(Drafter):
    def __init__(self, rank: Rank, kernels: Kernels) -> None:
        assert rank.mtp_head and isinstance(rank.mtp_head.model, MTPHead)
        self._runner = rank.mtp_head
        self._model = rank.mtp_head.model
        self._backend = kernels.backend
        self._cache = rank.memory.layers[rank.runner.model.config.layers]
        self._words = self._backend.zeros((kernels.dimensions.max_rows,), "int32")
        self._staging = [self._backend.pinned(self._words.shape, "int32") for _ in range(2)]
        self._step = Step()

    def ready(self, sequence: GeneratingSequence) -> bool:
        return True

    def propose(self, wanted: Lengths) -> Drafts:
        """The longest drafts come first, so that each keeps its row from step to step."""
        step = self._step
        last_rows = np.cumsum(step.counts) - 1
        rows = {
            row.sequence: last_rows[row.chunk]
            for row in step.drawing
            if row.sequence in wanted and row.position == len(row.sequence.tokens) - 2
        }
        owners = {}
        for sequence in sorted(rows, key=lambda sequence: -wanted[sequence]):
            shadow = shadow_of(sequence)
            shadow.allocation = sequence.allocation
            owners[shadow] = sequence
        if owners:
            self._model.start_from(self._upload(np.array([rows[sequence] for sequence in owners.values()])))
        chunks = [Chunk(shadow, len(owner.tokens) - 2, owner.tokens[-1:]) for shadow, owner in owners.items()]
        drafts = draw_ahead(self._runner, chunks, {shadow: wanted[owner] for shadow, owner in owners.items()})
        return {owners[shadow]: tokens for shadow, tokens in drafts.items()}

    def follow(self, step: Step, batch: Batch, results: Tensor) -> None:
        """Store the head's KV for the step, for which each row needs the token after its own."""
        self._step = step
        last_rows = np.cumsum(step.counts) - 1
        drawing = [row.chunk for row in step.drawing]
        following = np.zeros(len(batch.tokens), np.int32)
        following[: len(step.tokens) - 1] = step.tokens[1:]
        for chunk in set(range(len(last_rows))).difference(drawing):
            known = step.sequences[chunk].tokens
            following[last_rows[chunk]] = known[min(step.starts[chunk] + step.counts[chunk], len(known) - 1)]
        following[last_rows[drawing]] = -1 - np.arange(len(drawing))
        self._model.extend(replace(batch, tokens=self._upload(following)), results, self._cache)

    def _upload(self, words: np.ndarray) -> Tensor:
        self._staging.reverse()
        staged = self._staging[0][: len(words)]
        staged.array[:] = words
        self._backend.copy(self._words[: len(words)], staged)
        return self._words[: len(words)]
