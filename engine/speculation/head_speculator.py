"""Speculates with a head, whose drafts are made behind one step and verified in the next.

The head's KV lies in the same blocks as the model's, and is handed over, cached and swapped with them. An entry also
depends on the token after it. So a prefix hit's last entry may be for another token than follows now, which makes
drafts a little worse, and changes nothing else.
"""

from batonserve.engine.model_runner import Flight
from batonserve.engine.scheduler import Scheduler
from batonserve.engine.sequence import GeneratingSequence, State
from batonserve.engine.speculation.drafter import Drafter, Drafts, Lengths
from batonserve.engine.speculation.head_runner import HeadRunner
from batonserve.engine.speculation.pacing import Pacing
from batonserve.engine.speculation.speculator import Speculator
from batonserve.engine.step import Step


class DeviceDrafts(Drafter):
    """The drafts of the round in flight, as references to where the device leaves them."""

    def __init__(self) -> None:
        self.references: Drafts = {}

    def ready(self, sequence: GeneratingSequence) -> bool:
        return sequence in self.references

    def propose(self, wanted: Lengths) -> Drafts:
        return {sequence: self.references[sequence][:length] for sequence, length in wanted.items()}


class HeadSpeculator(Speculator):
    def __init__(self, scheduler: Scheduler, runner: HeadRunner, pacing: Pacing, forced: int = 0) -> None:
        self._round = DeviceDrafts()
        self._runner = runner
        super().__init__(scheduler, self._round, pacing, forced=forced)

    def draft_lengths(self, rested: bool) -> Lengths:
        if rested:
            self._since = self._clock()
        return {sequence: len(references) for sequence, references in self._round.references.items()}

    def collect(self, step: Step | None) -> bool:
        if not self._round.references:
            return False
        self._runner.wait()
        if step:
            step.guesses = {place: self._runner.token(reference) for place, reference in step.guesses.items()}
        self._scheduler.release(self._round.references)
        self._round.references = {}
        return True

    def follow(self, flight: Flight) -> None:
        step = flight.step
        wanted = self._plan(step)
        depth = max(wanted.values(), default=0)
        # Every sequence takes every pass, and the last stores an entry so far beyond its last row.
        longest = self._runner.head.kernels.dimensions.max_length
        housed = {sequence for sequence in wanted if self._scheduler.try_house(sequence, depth - 1, longest)}
        rows = enumerate(step.drawing if housed else ())
        places = [place for place, row in rows if row.sequence in housed and place not in step.guesses]
        flight.done = self._runner.launch(step, flight.size, places, depth)
        for index, place in enumerate(places):
            sequence = step.drawing[place].sequence
            self._round.references[sequence] = [self._runner.reference(index, each) for each in range(wanted[sequence])]
        if places:
            self._scheduler.hold(self._round.references)

    def _plan(self, step: Step) -> Lengths:
        """For the step after this one: nothing while a prompt is under way, or without a free seat."""
        scheduler = self._scheduler
        if not scheduler.free_seats or any(each.computed < len(each.tokens) for each in scheduler.running):
            return {}
        drawing = dict.fromkeys(row.sequence for row in step.drawing)
        sequences = [each for each in drawing if each.state is State.RUNNING and not each.sampling.mirostat]
        self.pacing.verifying(bool(step.guesses))
        return self._lengths(sequences, scheduler.free_seats)
