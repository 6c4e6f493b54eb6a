"""How much to draft, from what steps have been seen to cost and how often drafts have been right.

A drafted token is worth its chance of counting, times what a token costs in a plain step. It is drafted while that
exceeds what a drafted token has added to a step at this load. What is not known to pay has a budget: probes, which
refresh the estimates, and a draft model's work on prompts, until its gains have made up for that.
"""

import math

from batonserve.engine.sequence import Sequence

SHARE = 0.01
"""Of the engine's time, for each of the two budgets."""
_MEMORY, _LONG_MEMORY, _PRIOR_TRIALS = 0.85, 0.97, 4
_ROUNDS_BETWEEN_PLAIN = 64
_MOST_SAVED_SECONDS = 0.25


class Pacing:
    def __init__(self, most: int) -> None:
        self.most = most
        self._hits, self._trials = 5.6, 8.0  # of all sequences
        self._plain: dict[int, float] = {}  # load: seconds of a step
        self._price: dict[int, float] = {}  # load: seconds that a drafted token adds
        self._rounds = 0  # since a plain step
        self._probing = False
        self._probe_budget, self._savings = 0.0, _MOST_SAVED_SECONDS

    @property
    def adopting(self) -> bool:
        return self._savings >= 0

    def lengths(self, sequences: list[Sequence]) -> list[int]:
        """For all the sequences that decode."""
        load = _load(len(sequences))
        if load not in self._plain or self._rounds >= _ROUNDS_BETWEEN_PLAIN:
            return [0] * len(sequences)
        least_chance = max(self._price.get(load, 0) * len(sequences) / self._plain[load], 1e-3)
        prior = _PRIOR_TRIALS * self._hits / self._trials

        def length(sequence: Sequence) -> int:
            chance = min(max((sequence.hits + prior) / (sequence.trials + _PRIOR_TRIALS), 1e-6), 0.999)
            return min(math.floor(math.log(least_chance, chance)), self.most)

        lengths = list(map(length, sequences))
        self._probing = min(lengths) < 1 and (self._probing or self._probe_budget > 0)
        return [max(length, min(self.most, 2) * self._probing) for length in lengths]

    def judge(self, sequence: Sequence, drafted: int, accepted: int) -> None:
        """Tokens after the first wrong one were not put to the test."""
        trials = min(accepted + 1, drafted)
        sequence.hits, sequence.trials = sequence.hits * _MEMORY + accepted, sequence.trials * _MEMORY + trials
        self._hits, self._trials = self._hits * _LONG_MEMORY + accepted, self._trials * _LONG_MEMORY + trials

    def worked(self, seconds: float) -> None:
        self._probe_budget = min(self._probe_budget + SHARE * seconds, SHARE)
        self._savings = min(self._savings + SHARE * seconds, _MOST_SAVED_SECONDS)

    def prepared(self, seconds: float) -> None:
        self._savings -= seconds
        self._probe_budget -= seconds * self._probing

    def decoded(self, sequences: int, seconds: float) -> None:
        _blend(self._plain, _load(sequences), seconds)
        self._rounds = 0

    def verified(self, sequences: int, drafted: int, accepted: int, seconds: float) -> None:
        if (plain := self._plain.get(load := _load(sequences))) is None:
            return
        added = max(seconds - plain, 0)
        _blend(self._price, load, added / drafted)
        self._savings += accepted * plain / sequences - added
        self._probe_budget -= added * self._probing
        self._probing, self._rounds = False, self._rounds + 1


class Fixed(Pacing):
    """Always the longest draft."""

    @property
    def adopting(self) -> bool:
        return True

    def lengths(self, sequences: list[Sequence]) -> list[int]:
        return [self.most] * len(sequences)


def _load(sequences: int) -> int:
    """Counts within a fifth of each other share their estimates."""
    return round(4 * math.log2(sequences))


def _blend(estimates: dict[int, float], load: int, sample: float) -> None:
    estimates[load] = _MEMORY * estimates.get(load, sample) + (1 - _MEMORY) * sample
