"""Computes what `logprobs_mode` reports in place of raw logprobs. A step without such a row pays nothing."""

from typing import NamedTuple

import numpy as np

from batonserve.engine.sequence import GeneratingSequence
from batonserve.engine.step import Step
from batonserve.kernels.batch import Draws
from batonserve.kernels.draws import RESULT_WORDS
from batonserve.kernels.interface import Kernels
from batonserve.kernels.scores import SCORE_WORDS, pack_score
from batonserve.kernels.tensor import Tensor
from batonserve.sampling_params import LogprobsMode


class Drawn(NamedTuple):
    """The arguments of a call of `Kernels.sample`."""

    logits: Tensor
    draws: Draws
    results: Tensor


class ModeScores(NamedTuple):
    """One step's."""

    places: list[int]
    """Among the step's results, for each of the `rows`."""
    edited: int
    """So many of them come first, and are scored from the logits editor's copies."""
    rows: Tensor
    """On the host, once the step has ended."""

    def by_place(self) -> dict[int, np.ndarray]:
        return dict(zip(self.places, self.rows.array, strict=True))


class ModeScorer:
    def __init__(self, kernels: Kernels) -> None:
        self._kernels = kernels
        self._backend = backend = kernels.backend
        rows = kernels.layout.max_seqs
        self._requests = backend.zeros((rows, SCORE_WORDS), "int32")
        self._scores = backend.zeros((rows, RESULT_WORDS), "int32")
        # Two steps can be in flight, and each has host buffers of its own.
        self._staging = [
            (backend.pinned(self._requests.shape, "int32"), backend.pinned(self._scores.shape, "int32"))
            for _ in range(2)
        ]

    def warm_up(self, drawn: Drawn) -> None:
        self._kernels.score(*drawn, self._requests[:1], self._scores[:1])

    def begin(self, step: Step, processed: list[tuple[int, GeneratingSequence]]) -> ModeScores | None:
        """Give the device the step's requests, if it has any. `processed` is as for the logits editor."""
        edited = {
            place: _request(row, sequence.sampling.logprobs, sequence.sampling.mode)
            for row, (place, sequence) in enumerate(processed)
            if sequence.sampling.mode.startswith("processed")
        }
        plain = {}
        for rows, first in ((step.drawing, 0), (step.checking, step.first_check)):
            for place, (sequence, _, _) in enumerate(rows, first):
                if sequence.sampling.mode != "raw_logprobs" and place not in edited:
                    plain[place] = _request(place, sequence.sampling.logprobs, sequence.sampling.mode)
        for place, (sequence, _, _) in enumerate(step.scoring, len(step.drawing)):
            if sequence.sampling.prompt_mode != "raw_logprobs":
                plain[place] = _request(place, sequence.scores.alternatives, sequence.sampling.prompt_mode)
        requests = edited | plain
        if not requests:
            return None
        self._staging.reverse()
        staged, scores = (buffer[: len(requests)] for buffer in self._staging[0])
        staged.array[:] = np.frombuffer(b"".join(requests.values()), np.int32).reshape(staged.shape)
        self._backend.copy(self._requests[: len(requests)], staged)
        return ModeScores(list(requests), len(edited), scores)

    def score_edited(self, scores: ModeScores, drawn: Drawn) -> None:
        """Right after the logits editor's draws."""
        self._score(drawn, 0, scores.edited)

    def finish(self, scores: ModeScores, drawn: Drawn) -> None:
        """Right after the step's own draws."""
        self._score(drawn, scores.edited, len(scores.places))
        self._backend.copy(scores.rows, self._scores[: len(scores.places)])

    def _score(self, drawn: Drawn, start: int, stop: int) -> None:
        if start < stop:
            self._kernels.score(*drawn, self._requests[start:stop], self._scores[start:stop])


def _request(row: int, alternatives: int | None, mode: LogprobsMode) -> bytes:
    return pack_score(row, alternatives or 0, mode.startswith("processed"), mode.endswith("logprobs"))
