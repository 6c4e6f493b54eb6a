"""Joins a drafter and its pacing to the engine's loop."""

import time
from collections import Counter
from collections.abc import Callable

from batonserve.engine.scheduler import Scheduler, Step
from batonserve.engine.sequence import Sequence, State
from batonserve.engine.speculation.drafter import Drafter, Drafts, Lengths
from batonserve.engine.speculation.pacing import Pacing
from batonserve.messages import Output


class Speculator:
    def __init__(
        self, scheduler: Scheduler, drafter: Drafter, pacing: Pacing, clock: Callable[[], float] = time.perf_counter
    ) -> None:
        self.drafter, self.pacing = drafter, pacing
        self._scheduler, self._clock = scheduler, clock
        self._since = clock()  # the last step's end
        self._turn = 0

    def plan(self, rested: bool) -> Lengths:
        """What is worth drafting for the next step: nothing while a prompt is under way, or without a free seat."""
        if rested:
            self._since = self._clock()
        running, seats = self._scheduler.running, self._scheduler.free_seats
        if not (running and seats) or any(s.opens or not s.draw or len(s.tokens) - s.computed > 1 for s in running):
            return {}
        draftable = [sequence for sequence in running if not sequence.mirostat]
        wanted = self._lengths(draftable, seats) if draftable else {}
        ready, unready = list[Sequence](), list[Sequence]()
        for sequence in wanted:
            (ready if self.drafter.ready(sequence) else unready).append(sequence)
        if unready:  # the gain is less, and may no longer pay
            wanted = self._lengths(ready, seats) if ready else {}
        started = self._clock()
        if unready and self.drafter.prepare(unready, self.pacing.adopting):
            self.pacing.prepared(spent := self._clock() - started)
            self._since += spent
        return wanted

    def _lengths(self, sequences: list[Sequence], seats: int) -> Lengths:
        wanted, each = {}, max(seats // len(sequences), 1)
        for sequence, best in zip(sequences, self.pacing.lengths(sequences, len(self._scheduler.running)), strict=True):
            if (length := min(best, each, seats, sequence.limit - len(sequence.tokens) - sequence.awaited - 1)) > 0:
                wanted[sequence], seats = length, seats - length
        return wanted

    def draft(self, wanted: Lengths) -> Drafts:
        """Once no step is in flight."""
        room = ((s, self._scheduler.make_room(s, length)) for s, length in wanted.items() if s.state is State.RUNNING)
        drafts = self.drafter.propose({sequence: length for sequence, length in room if length})
        return {sequence: tokens for sequence, tokens in drafts.items() if tokens}

    def landed(self, step: Step, outputs: list[Output | None]) -> None:
        before, self._since = self._since, self._clock()
        self.pacing.worked(seconds := self._since - before)
        drafted = Counter(step.sequences[step.drawing[row]] for row in step.guesses)
        accepted = Counter(step.sequences[step.drawing[row]] for row in step.guesses if outputs[row])
        for sequence, count in drafted.items():
            if sequence.state is State.RUNNING:
                self.pacing.judge(sequence, count, accepted[sequence])
        if len(step.tokens) == len(step.drawing):  # and else its time is a prompt's
            sequences = len(step.drawing) - len(step.guesses)
            if step.guesses:
                self.pacing.verified(sequences, max(drafted.values()), accepted.total(), seconds)
            else:
                self.pacing.decoded(sequences, seconds)
                self._look_back(step.sequences)

    def _look_back(self, sequences: list[Sequence]) -> None:
        """Probes are too rare to notice an answer that starts to quote. One sequence a step keeps this cheap."""
        self._turn += 1
        sequence = sequences[self._turn % len(sequences)]
        if self._scheduler.free_seats and (right := self.drafter.would_have_guessed(sequence)) is not None:
            self.pacing.judge(sequence, 1, int(right))
