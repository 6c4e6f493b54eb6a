"""Joins a drafter and its pacing to the engine's loop."""

import time
from collections import Counter
from collections.abc import Callable
from typing import TypeGuard

from batonserve.engine.model_runner import Flight
from batonserve.engine.scheduler import Scheduler
from batonserve.engine.sequence import GeneratingSequence, Sequence, State
from batonserve.engine.speculation.drafter import Drafter, Drafts, Lengths
from batonserve.engine.speculation.pacing import Pacing
from batonserve.engine.step import Step
from batonserve.messages import Output


class Speculator:
    def __init__(
        self,
        scheduler: Scheduler,
        drafter: Drafter,
        pacing: Pacing,
        clock: Callable[[], float] = time.perf_counter,
        forced: int = 0,
    ) -> None:
        """So many tokens of each draft are `forced` on the model, which makes its answers meaningless."""
        self.forced = forced
        self.drafter = drafter
        self.pacing = pacing
        self._scheduler = scheduler
        self._clock = clock
        self._since = clock()  # the last step's end
        self._turn = 0

    def draft_lengths(self, rested: bool) -> Lengths:
        """What is worth drafting for the next step: nothing while a prompt is under way, or without a free seat."""
        if rested:
            self._since = self._clock()
        seats = self._scheduler.free_seats
        decoding = [sequence for sequence in self._scheduler.running if _is_decoding(sequence)]
        if not seats or len(decoding) < len(self._scheduler.running):
            return {}
        wanted = self._lengths([sequence for sequence in decoding if not sequence.sampling.mirostat], seats)
        ready = {sequence: self.drafter.ready(sequence) for sequence in wanted}
        if all(ready.values()):
            return wanted
        # The gain is less, and may no longer pay.
        wanted = self._lengths([sequence for sequence in ready if ready[sequence]], seats)
        self._prepare([sequence for sequence in ready if not ready[sequence]])
        return wanted

    def _lengths(self, sequences: list[GeneratingSequence], seats: int) -> Lengths:
        if not sequences:
            return {}
        wanted = {}
        share = max(seats // len(sequences), 1)
        for sequence, best in zip(sequences, self.pacing.lengths(sequences, len(self._scheduler.running)), strict=True):
            length = min(best, share, seats, sequence.limit - len(sequence.tokens) - min(sequence.awaited, 1) - 1)
            if length > 0:
                wanted[sequence] = length
                seats -= length
        return wanted

    def _prepare(self, sequences: list[GeneratingSequence]) -> None:
        started = self._clock()
        if self.drafter.prepare(sequences, self.pacing.adopting):
            spent = self._clock() - started
            self.pacing.prepared(spent)
            self._since += spent

    def draft(self, wanted: Lengths) -> Drafts:
        """Once no step is in flight."""
        room = ((s, self._scheduler.make_room(s, length)) for s, length in wanted.items() if s.state is State.RUNNING)
        drafts = self.drafter.propose({sequence: length for sequence, length in room if length})
        return {sequence: tokens for sequence, tokens in drafts.items() if tokens}

    def force_acceptance(self, step: Step) -> None:
        for place in step.guesses if self.forced else ():
            row = step.drawing[place]
            if row.position - len(row.sequence.tokens) < self.forced:
                step.forced.append(place - 1)

    def collect(self, step: Step | None) -> bool:
        """Wait for drafts that the device is making, and tell the `step` that verifies them. False without any."""
        return False

    def follow(self, flight: Flight) -> None:
        """Queue work behind a step's draws. The step before it has been read."""

    def landed(self, step: Step, outputs: list[Output | None]) -> None:
        now = self._clock()
        seconds = now - self._since
        self._since = now
        self.pacing.worked(seconds)
        drafted = Counter(step.drawing[place].sequence for place in step.guesses)
        accepted = Counter(step.drawing[place].sequence for place in step.guesses if outputs[place])
        for sequence, count in drafted.items():
            if sequence.state is State.RUNNING:
                self.pacing.judge(sequence, count, accepted[sequence])
        if len(step.tokens) == len(step.drawing):  # and else its time is a prompt's
            sequences = len(step.drawing) - len(step.guesses)
            if step.guesses:
                self.pacing.verified(sequences, max(drafted.values()), accepted.total(), seconds)
            else:
                self.pacing.decoded(sequences, seconds)
                self._look_back(step)

    def _look_back(self, step: Step) -> None:
        """Probes are too rare to notice an answer that starts to quote. One sequence a step keeps this cheap."""
        self._turn += 1
        sequence = step.drawing[self._turn % len(step.drawing)].sequence
        if self._scheduler.free_seats and (right := self.drafter.would_have_guessed(sequence)) is not None:
            self.pacing.judge(sequence, 1, int(right))


def _is_decoding(sequence: Sequence) -> TypeGuard[GeneratingSequence]:
    caught_up = len(sequence.tokens) - sequence.computed <= 1
    return caught_up and isinstance(sequence, GeneratingSequence) and sequence.is_under_way
