"""Fills one step with the sequences that the scheduler offers it, for as long as its rows, logits and time last."""

import functools
from collections.abc import Callable, Collection, Iterable, Mapping

from batonserve.engine.cache.manager import KVCacheManager
from batonserve.engine.fair_share import Holdings
from batonserve.engine.sequence import GeneratingSequence, Sequence
from batonserve.engine.step import LogitsRow, Step
from batonserve.engine.step_planner import StepPlan

Drafts = Mapping[GeneratingSequence, list[int]]
Reach = Callable[[Sequence], int]
"""Tells up to which position a running sequence that has images or an adapter can be computed now."""
Chunk = tuple[Sequence, int]
"""So many of a sequence's next tokens."""


def whole_reach(sequence: Sequence) -> int:
    return sequence.limit


class StepBuilder:
    def __init__(
        self,
        cache: KVCacheManager,
        reach: Reach,
        running: Collection[Sequence],
        decoding: list[Chunk],
        rows: int,
        logits: int,
        plan: StepPlan | None,
    ) -> None:
        """The `rows` and `logits` are those that are left beside the `decoding`. Without a `plan`, time is no limit."""
        self.plan = plan
        self._cache = cache
        self._reach = reach
        self._seats = functools.cache(lambda: Holdings(running, lambda _: 1))
        self._singles = decoding
        self._chunks: list[Chunk] = []
        self._rows = rows
        self._logits = logits
        self._drafts: Drafts = {}

    @property
    def is_empty(self) -> bool:
        return not (self._singles or self._chunks)

    @property
    def has_room(self) -> bool:
        return self._rows > 0 and bool(self._logits)

    def is_owed_a_seat(self, sequence: Sequence) -> bool:
        """Whether its owner has far fewer of the running sequences than another."""
        return self._seats().victim_for(sequence) is not None

    def begin_streams(self, ready: Iterable[Sequence], plan: StepPlan) -> None:
        """Each has only the last token of its prompt to compute."""
        for sequence in ready:
            if self._may_begin(sequence, plan):
                plan.add_row(sequence)
                self._singles.append((sequence, 1))
                self._rows -= 1
                self._logits -= 1

    def add_prompt(self, sequence: Sequence) -> None:
        """As many of its tokens as fit. To finish a bidirectional image, the step goes beyond its rows."""
        end = self._chunk_end(sequence)
        if end <= sequence.computed:
            return
        if isinstance(sequence, GeneratingSequence) and sequence.is_scoring:
            end = min(end, sequence.scores.launched + self._logits, sequence.scoring_end)
            self._logits -= max(end - sequence.scores.launched, 0)
        else:
            self._logits -= 1
        count = end - sequence.computed
        self._rows -= count
        if count == 1:
            self._singles.append((sequence, 1))
        elif count:
            self._chunks.append((sequence, count))

    def add_drafts(self, drafts: Drafts, make_room: Callable[[Sequence, int], int]) -> None:
        """They get the rows that are left. `make_room` tells for how many of so many tokens a sequence has blocks."""
        spare_rows = min(self._rows, self._logits)
        rows = []
        for sequence, _ in self._singles:
            drafted = 0
            if isinstance(sequence, GeneratingSequence) and sequence in drafts:
                drafted = make_room(sequence, min(len(drafts[sequence]), spare_rows))
            rows += [(sequence, 1)] * (1 + drafted)
            spare_rows -= drafted
        self._singles = rows
        self._drafts = drafts

    def build(self, now: float) -> Step:
        """From here on, its tokens count as computed, and it writes to its sequences' blocks."""
        step = Step(scheduled_at=now)
        for sequence, count in self._singles + self._chunks:
            if isinstance(sequence, GeneratingSequence):
                self._add_generating(step, sequence, count)
            else:
                start = sequence.computed
                step.add_chunk(sequence, start, sequence.tokens[start : start + count])
            sequence.computed += count
            sequence.writers += 1
        if self._cache.states:
            self._cache.states.begin_step(step)
        return step

    def _may_begin(self, sequence: Sequence, plan: StepPlan) -> bool:
        """Streams that fill the gap objective do not hold back one that is owed a seat."""
        return plan.try_seat(sequence) or self.is_owed_a_seat(sequence)

    def _chunk_end(self, sequence: Sequence) -> int:
        plan = self.plan
        end = min(len(sequence.tokens), sequence.allocation.capacity, sequence.computed + self._rows)
        if plan and end > sequence.computed + 1:
            in_time = plan.take(sequence, end - sequence.computed)
            if sequence.computed + in_time < end:
                end = sequence.computed + in_time
                self._rows = in_time
        if plan and end == len(sequence.tokens) and sequence.is_future_stream:
            end = end if self._may_begin(sequence, plan) else end - 1
        if self._cache.states:
            end = self._cache.states.chunk_end(sequence, end)
        if sequence.adapter or sequence.images:
            end = min(end, self._reach(sequence))
            if image := sequence.image_cut_at(end):
                end = image.stop if image.stop <= sequence.allocation.capacity else image.start
        return end

    def _add_generating(self, step: Step, sequence: GeneratingSequence, count: int) -> None:
        start = sequence.computed
        if not sequence.awaited:
            tokens = sequence.tokens[start : start + count]
        elif self._drafts:
            tokens = [self._drafts[sequence][sequence.awaited - 1]]
            step.guesses[len(step.drawing)] = tokens[0]
        else:
            tokens = [-1 - sequence.result_row]
        step.add_chunk(sequence, start, tokens)
        if sequence.is_scoring:
            positions = range(sequence.scores.launched, min(start + count, sequence.scores.wanted))
            for position in positions:
                checks = sequence.prediction and position >= sequence.prediction.first
                (step.checking if checks else step.scoring).append(LogitsRow(sequence, len(step.starts) - 1, position))
            sequence.scores.launched += len(positions)
        if start + count >= len(sequence.tokens):
            sequence.awaited += 1
            sequence.result_row = len(step.drawing)
            step.draw_after_chunk(sequence)
