"""How much to draft, from what steps have been seen to cost and how often drafts have been right.

The depth that promises the most tokens a second is taken. Each depth is timed at each load, because rows are nearly
free until a device's arithmetic binds. What is not known to pay has a budget: probes, which refresh the timings, and a
draft model's work on prompts, until its gains have made up for that.
"""

import math

import numpy as np

from batonserve.engine.sequence import GeneratingSequence

SHARE = 0.01
"""Of the engine's time, for each of the two budgets."""
_MEMORY, _LONG_MEMORY, _PRIOR_TRIALS = 0.85, 0.97, 4
_LEAST_CHANCE = 0.1
"""Of counting, for a token to be drafted."""
_ROUNDS_BETWEEN_PLAIN = 64
_MOST_SAVED_SECONDS = 0.25


class Pacing:
    def __init__(self, most: int) -> None:
        self.most = most
        self._hits, self._trials = 5.6, 8.0  # of all sequences
        self._plain: dict[int, float] = {}  # load: seconds of a step
        self._added: dict[int, dict[int, float]] = {}  # load: depth: seconds that drafts add to it
        self._rounds = 0  # since a plain step
        self._probes, self._probing, self._paying = 0, False, False
        self._in_flight = False
        self._probe_budget, self._savings = 0.0, _MOST_SAVED_SECONDS

    @property
    def adopting(self) -> bool:
        return self._savings >= 0

    def lengths(self, sequences: list[GeneratingSequence], decoding: int) -> list[int]:
        """For some of the `decoding` sequences, if the others have no drafts."""
        if _load(decoding) not in self._plain or self._rounds >= _ROUNDS_BETWEEN_PLAIN:
            return [0] * len(sequences)
        best = self._best_lengths(sequences, decoding)
        self._paying = any(best)
        if self._probing and self._in_flight:  # that step is the probe
            return best
        self._probing = self._probing or self._probe_budget > 0
        return [1 + self._probes % self.most] * len(best) if self._probing else best

    def _best_lengths(self, sequences: list[GeneratingSequence], decoding: int) -> list[int]:
        """A depth that has not been tried is taken to cost what the one before it does. The first is tried first."""
        known = self._added.get(load := _load(decoding), {})
        added = [0.0, known.get(1, 0.0)]
        for depth in range(2, self.most + 1):
            added.append(known.get(depth, added[-1] if known else math.inf))
        prior = _PRIOR_TRIALS * self._hits / self._trials
        first = np.array([(s.drafts.hits + prior) / (s.drafts.trials + _PRIOR_TRIALS) for s in sequences])
        chances = first ** np.arange(1, self.most + 1)[:, None]
        likely = chances >= _LEAST_CHANCE
        tokens = np.cumsum([decoding, *(chances * likely).sum(1)])
        lengths: list[int] = likely[: np.argmax(tokens / np.add(added, self._plain[load]))].sum(0).tolist()
        return lengths

    def verifying(self, in_flight: bool) -> None:
        """For a drafter that asks for lengths a step ahead: whether a verification has yet to be timed."""
        self._in_flight = in_flight

    def judge(self, sequence: GeneratingSequence, drafted: int, accepted: int) -> None:
        """Tokens after the first wrong one were not put to the test."""
        trials = min(accepted + 1, drafted)
        history = sequence.drafts
        history.hits = history.hits * _MEMORY + accepted
        history.trials = history.trials * _MEMORY + trials
        self._hits = self._hits * _LONG_MEMORY + accepted
        self._trials = self._trials * _LONG_MEMORY + trials

    def worked(self, seconds: float) -> None:
        self._probe_budget = min(self._probe_budget + SHARE * seconds, SHARE)
        self._savings = min(self._savings + SHARE * seconds, _MOST_SAVED_SECONDS)

    def prepared(self, seconds: float) -> None:
        self._savings -= seconds
        self._probe_budget -= seconds * self._probing

    def decoded(self, sequences: int, seconds: float) -> None:
        _blend(self._plain, _load(sequences), seconds)
        self._rounds = 0

    def verified(self, sequences: int, depth: int, accepted: int, seconds: float) -> None:
        """`depth` is the longest draft's length."""
        if (plain := self._plain.get(load := _load(sequences))) is None:
            return
        added = max(seconds - plain, 0)
        _blend(self._added.setdefault(load, {}), depth, added)
        self._savings += accepted * plain / sequences - added
        self._probe_budget -= (seconds if self._paying else added) * self._probing
        self._probes, self._probing, self._rounds = self._probes + self._probing, False, self._rounds + 1


class Fixed(Pacing):
    """Always the longest draft."""

    @property
    def adopting(self) -> bool:
        return True

    def lengths(self, sequences: list[GeneratingSequence], decoding: int) -> list[int]:
        return [self.most] * len(sequences)


def _load(sequences: int) -> int:
    """Counts within a fifth of each other share their estimates."""
    return round(4 * math.log2(sequences))


def _blend(estimates: dict[int, float], key: int, sample: float) -> None:
    estimates[key] = _MEMORY * estimates.get(key, sample) + (1 - _MEMORY) * sample
