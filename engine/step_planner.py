"""Fits a worker's steps to the latency objectives: which prompt goes first, and how much of it a step takes.

Prompts go by their deadlines, so a long one, which has more time, gives way to short ones. One that cannot be on time
is deferred: it gives way to those that can, but only for a while. Beside streams, a step has as many prompt tokens, and
begins as many new streams, as leave it within the gap objective.
"""

import bisect
import math
from collections.abc import Iterable
from operator import itemgetter

from batonserve.engine.cache.layout import CacheLayout
from batonserve.engine.sequence import Sequence
from batonserve.engine.step import Step
from batonserve.engine.step_predictor import StepPredictor
from batonserve.jitter import Jitter
from batonserve.messages import Objectives
from batonserve.step_costs import StepCosts, Work

GROWTH_TOKENS = 32
"""For which each stream is promised room. Streams end too, so this covers only the fluctuation."""
MOST_WASTE = 1 / 3
"""The share of a worker's time that the gap objective may cost, by keeping the steps of prompts short."""
_SLIGHT_WASTE = 0.1
"""The same for a worker with no streams, whose short steps only let new prompts in sooner."""
_STEPS_TO_FIRST_TOKEN = 5
"""A new prompt waits for two steps, takes one, and may then be handed over."""
_STARVED = 3
"""A prompt is starved if its short steps alone would take so many times its objective."""
_CLIENT_SHARE = 0.025
"""Of the gap objective, which is left for a token's way from the ingress to its client. Nothing measures that."""
_SPREADS = 3
"""A step is taken to overrun by at least so many mean errors of the prediction, also while the last were small."""
_LEAST_STEP_SHARE = 0.6


def step_limit(costs: StepCosts, gap: float, step_share: float) -> float:
    """The seconds that a step with streams is planned to take. An objective that one stream misses sets no limit."""
    limit = gap * step_share
    return limit if costs.seconds[0] <= limit else math.inf


class StepPlanner:
    def __init__(self, predictor: StepPredictor, padded_sizes: list[int]) -> None:
        self.predictor = predictor
        self.gap = math.inf
        """The objective of the latest stream. It is one setting for the whole cluster."""
        self.delivery_jitter = 0.0
        """Of the tokens' way through the network and an ingress, as that has measured it."""
        self.done = Work()
        """By all steps so far."""
        self.deferrals = 0
        self._padded_sizes = padded_sizes
        self._overruns = Jitter()
        self._last_end = -math.inf
        self._last_work = Work()
        self._last_seconds = 0.0

    @property
    def step_share(self) -> float:
        """Of the gap objective, which a step is planned to take at most."""
        overrun = max(self._overruns.seconds / self.gap, _SPREADS * self.predictor.spread)
        return max(1 - overrun - self.delivery_jitter / self.gap - _CLIENT_SHARE, _LEAST_STEP_SHARE)

    @property
    def limit(self) -> float:
        return step_limit(self.predictor.costs, self.gap, self.step_share)

    @property
    def decode_limit(self) -> float:
        """For the streams alone. It leaves half of the measured margin, since a held answer is surely late."""
        return (self.limit + self.gap * (1 - _CLIENT_SHARE)) / 2

    @property
    def streams_at_risk(self) -> bool:
        """Whether decoding alone has used up half of the margin that a step leaves."""
        work = self._last_work
        return not work.pairs and work.rows > 1 and self.predictor.costs.of(work) > (self.limit + self.gap) / 2

    def step_ended(self, step: Step, now: float) -> None:
        """A step that was launched early began when the one before it ended."""
        self.observe(step.work(), now - max(step.scheduled_at, self._last_end))
        self._last_end = now

    def observe(self, work: Work, seconds: float, count: int = 1) -> None:
        """Take in so many steps that were alike."""
        predicted = self.predictor.costs.of(work)
        if predicted <= self.gap:
            self._overruns.add(seconds - predicted, count)
        self.predictor.observe(work, seconds)
        rows, keys, pairs = self.done
        self.done = Work(rows + count * work.rows, keys + count * work.keys, pairs + count * work.pairs)
        self._last_work = work
        self._last_seconds = seconds

    def plan(self, now: float, streams: Work, step_rows: int, follows_one: bool) -> "StepPlan":
        """A step that is to decode `streams`. If it `follows_one` that is in flight, it begins after that."""
        return StepPlan(self, now + self._last_seconds * follows_one, streams, step_rows)

    def unpadded(self, rows: int) -> int:
        """The most rows up to these that need no padding."""
        place = bisect.bisect_right(self._padded_sizes, rows)
        return self._padded_sizes[place - 1] if place else rows


class StepPlan:
    """The time that one step has for prompts and for new streams."""

    def __init__(self, planner: StepPlanner, begins: float, streams: Work, step_rows: int) -> None:
        self._planner = planner
        self._costs = planner.predictor.costs
        self._begins = begins
        self._step_rows = step_rows
        self._limit = planner.limit
        self._decode_limit = planner.decode_limit
        self._streams = streams
        self._seated = streams  # with those that this step begins
        self._work = streams  # all that it has so far
        self._seconds: dict[tuple[int, int], float] = {}  # of the prompts, by their spans

    def defer_late(self, prompts: Iterable[tuple[Sequence, int]]) -> list[Sequence]:
        """Put off the fewest that let the rest be on time. They come in their order, each with its tokens that have KV.

        This is Moore and Hodgson's rule: whenever one would be late, the longest so far gives way.
        """
        late = []
        kept: list[tuple[float, Sequence]] = []
        ends = self._begins
        for sequence, start in prompts:
            seconds = self._seconds_for(sequence, start)
            if self._begins + seconds > sequence.deadline:
                late.append((seconds, sequence))
                continue
            kept.append((seconds, sequence))
            ends += seconds
            if ends > sequence.deadline:
                longest = max(kept, key=itemgetter(0))
                kept.remove(longest)
                late.append(longest)
                ends -= longest[0]
        for seconds, sequence in late:
            sequence.defer(seconds)
        self._planner.deferrals += len(late)
        return [sequence for _, sequence in late]

    def growth_blocks(self, layout: CacheLayout) -> int:
        """That a new prompt must leave for the streams, so that it does not soon have one of them preempted."""
        return int(self._streams.rows) * GROWTH_TOKENS * len(layout.groups) // layout.block_size

    def try_seat(self, sequence: Sequence) -> bool:
        """Whether its answer may begin. It waits while one more stream would make all miss the gap objective."""
        rows, keys, _ = self._seated
        with_it = Work(rows + 1, keys + len(sequence.tokens))
        fits = not rows or self._costs.of(with_it) <= self._decode_limit
        if fits or self._is_overdue(sequence) or self._gap_is_lost():
            self._seated = with_it
        return self._seated is with_it

    def add_row(self, sequence: Sequence) -> None:
        """The last token of its prompt, which is computed as a decoding row."""
        rows, keys, pairs = self._work
        self._work = Work(rows + 1, keys + sequence.computed, pairs)

    def take(self, sequence: Sequence, most: int) -> int:
        """How many of its next tokens the step has time for."""
        start = sequence.computed
        count = int(self._costs.chunk_within(self._limit_for(sequence), self._work, start, most))
        if count < most:
            rows = int(self._work.rows)
            unpadded = self._planner.unpadded(rows + count) - rows
            if 2 * unpadded > count:  # padding rows take time too, but a small chunk is not given up for them
                count = unpadded
        self._work = self._work.with_chunk(start, count)
        return count

    def _limit_for(self, sequence: Sequence) -> float:
        """The seconds that the step may take, if it has some of this prompt."""
        objectives = sequence.objectives
        if self._streams.rows:
            return math.inf if objectives and self._must_hurry(sequence, objectives) else self._limit
        if not objectives:
            return math.inf
        limit = objectives.least_first_token / _STEPS_TO_FIRST_TOKEN
        return math.inf if self._waste(sequence, limit) > _SLIGHT_WASTE else limit

    def _must_hurry(self, sequence: Sequence, objectives: Objectives) -> bool:
        """Whether the gap objective gives way to a prompt. That costs every stream, so it takes two of three causes."""
        if self._gap_is_lost():
            return True
        overdue = self._is_overdue(sequence)
        starved = self._seconds_for(sequence, sequence.computed) > _STARVED * objectives.first_token
        if overdue == starved:
            return overdue
        return self._waste(sequence, self._limit) > MOST_WASTE

    def _gap_is_lost(self) -> bool:
        return self._costs.of(self._streams) > self._planner.gap

    def _is_overdue(self, sequence: Sequence) -> bool:
        """Whether it has given way for as long as it may."""
        if not sequence.objectives or sequence.is_urgent:
            return True
        return self._begins > sequence.deadline + sequence.objectives.defer

    def _waste(self, sequence: Sequence, limit: float) -> float:
        return self._costs.waste(self._streams, sequence.computed, self._step_rows, limit)

    def _seconds_for(self, sequence: Sequence, start: int) -> float:
        """For the rest of its prompt, if it had all of the steps' room."""
        end = len(sequence.tokens)
        if start + 1 >= end:
            return 0.0
        if (start, end) not in self._seconds:
            limit = self._limit if self._streams.rows else math.inf
            seconds = self._costs.prompt_seconds_beside(self._streams, start, end, self._step_rows, limit)
            self._seconds[start, end] = seconds
        return self._seconds[start, end]
