"""Draws the tokens of sequences that have logits processors, from edited copies of their logits."""

import os
import struct

import llguidance
import numpy as np
from llguidance.numpy import fill_next_token_bitmask_par

from batonserve.engine.sampling.guide import Guide
from batonserve.engine.sampling.logits_processors import LogitsProcessors
from batonserve.engine.sampling.mode_scorer import Drawn
from batonserve.engine.sequence import GeneratingSequence, State
from batonserve.engine.step import Step
from batonserve.kernels.batch import Draws
from batonserve.kernels.draws import DRAW_WORDS, IDLE_DRAW
from batonserve.kernels.edits import EDIT_WORDS, ENTRY_WORDS, Edits
from batonserve.kernels.filters import FILTER_WORDS, IDLE_FILTERS
from batonserve.kernels.interface import Kernels
from batonserve.kernels.tensor import Tensor

_pack_edit = struct.Struct("<4i").pack
_NO_EDIT = _pack_edit(0, -1, 0, 0)


class LogitsEditor:
    """One set of host buffers is enough: a step's logits are edited only after the one before has been read."""

    def __init__(self, kernels: Kernels, results: Tensor) -> None:
        self._kernels = kernels
        self._backend = backend = kernels.backend
        self._results = results
        rows, vocabulary = len(results), kernels.dimensions.vocabulary
        self._edited = backend.empty((rows, vocabulary), "float32")
        self._masks = backend.empty((rows, -(-vocabulary // 32)), "int32")
        self._host_masks = backend.pinned(self._masks.shape, "int32")
        self._maskers = llguidance.LLExecutor(min(len(os.sched_getaffinity(0)), 16))
        # The words of a step: edits | draws | positions | entries | filters.
        aligned = -(-rows // 4) * 4
        self._draws_at = aligned * EDIT_WORDS
        self._positions_at = self._draws_at + aligned * DRAW_WORDS
        self._entries_at = self._positions_at + aligned
        self._allocate(self._entries_at + 1024 * ENTRY_WORDS * rows)

    def warm_up(self, logits: Tensor, rows: int) -> None:
        self._run(logits, [_NO_EDIT] * rows, [IDLE_DRAW] * rows, [0] * rows, [], 0, [IDLE_FILTERS])
        self._backend.record().synchronize()

    def draw(self, logits: Tensor, processed: list[tuple[int, GeneratingSequence]], step: Step) -> dict[int, str]:
        """`processed` has (row of `logits`, sequence). The `i`th one's token goes to row `i` of the results.

        Sequences with `SamplerFilters` come first, and each one's rows in the order of their positions. A row among the
        step's `guesses` is processed as if that token had followed the row before. Gives the rows that failed.
        """
        guides: dict[int, Guide] = {}
        table, entries, positions, first = [], [], [], 0
        tokens: list[int] = []
        processors: LogitsProcessors | None = None
        for row, sequence in processed:
            if row >= step.first_check:
                tokens, processors = _before_check(sequence, step.checking[row - step.first_check].position)
            elif processors and row in step.guesses:
                tokens, processors = [*tokens, step.guesses[row]], processors.fork()
            else:
                tokens, processors = sequence.tokens, sequence.sampling.processors
            positions.append(len(tokens))
            if sequence.state is State.DONE or not processors:
                table.append(_NO_EDIT)
                continue
            processors.follow(tokens)
            mask, shifts = -1, processors.penalties.entries
            if processors.guide.restricts:
                mask = len(guides)
                guides[row] = processors.guide
            table.append(_pack_edit(row, mask, first, len(shifts)))
            entries.append(shifts)
            first += len(shifts)

        masks = self._host_masks.array
        if matchers := [
            (matcher, mask) for mask, guide in enumerate(guides.values()) if (matcher := guide.active_matcher)
        ]:
            fill_next_token_bitmask_par(self._maskers, matchers, masks)
        for guide, bits in zip(guides.values(), masks.view(np.uint32), strict=False):
            guide.complete(bits)
        filters = [s.sampling.filters.words for _, s in processed if s.sampling.filters]
        options = [sequence.draw_at(position) for (_, sequence), position in zip(processed, positions, strict=True)]
        self._run(logits, table, options, positions, entries, len(guides), filters)
        return {row: guide.error for row, guide in guides.items() if guide.error}

    def drawn(self, rows: int) -> Drawn:
        """The edited logits of the latest `draw`, which had so many rows, with its options and results."""
        options = self._words[self._draws_at :].view((rows, DRAW_WORDS))
        positions = self._words[self._positions_at :][:rows]
        return Drawn(self._edited[:rows], Draws(options, positions, positions), self._results)

    def _run(
        self,
        logits: Tensor,
        table: list[bytes],
        options: list[bytes],
        positions: list[int],
        entries: list[np.ndarray],
        masks: int,
        filters: list[bytes],
    ) -> None:
        rows, entries_end = len(table), self._entries_at + ENTRY_WORDS * sum(map(len, entries))
        filters_at = -(-entries_end // 4) * 4  # Triton would compile again for another alignment
        used = filters_at + len(filters) * FILTER_WORDS
        if used > len(self._words):
            self._allocate(2 * used)
        host, words = self._host_words.array, self._words
        host[: rows * EDIT_WORDS] = np.frombuffer(b"".join(table), np.int32)
        host[self._draws_at :][: rows * DRAW_WORDS] = np.frombuffer(b"".join(options), np.int32)
        host[self._positions_at :][:rows] = positions
        if entries:
            np.concatenate(entries, out=host[self._entries_at : entries_end].reshape(-1, ENTRY_WORDS))
        if filters:
            host[filters_at:used] = np.frombuffer(b"".join(filters), np.int32)
        self._backend.copy(words[:used], self._host_words[:used])
        if masks:
            self._backend.copy(self._masks[:masks], self._host_masks[:masks])

        filtered = words[filters_at:].view((len(filters), FILTER_WORDS), "float32") if filters else None
        edits = Edits(words.view((rows, EDIT_WORDS)), self._masks, words[self._entries_at :], filtered)
        self._kernels.edit(logits, edits, self._edited[:rows])
        self._kernels.sample(*self.drawn(rows))

    def _allocate(self, words: int) -> None:
        self._words = self._backend.empty((words,), "int32")
        self._host_words = self._backend.pinned((words,), "int32")


def _before_check(sequence: GeneratingSequence, position: int) -> tuple[list[int], LogitsProcessors]:
    """The tokens up to this position, and processors that stay there while the sequence's own go on."""
    processors = sequence.sampling.processors
    assert sequence.prediction and processors
    context = sequence.prediction.context
    context += sequence.tokens[len(context) : position + 1]
    processors.follow(context)
    return context, processors.fork()
