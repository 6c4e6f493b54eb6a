"""The real scheduler and pacing, on a clock that a model of a device's costs moves."""

import numpy as np
import pytest
from sequences import generating, scheduler_of

from batonserve.engine.speculation.drafter import Drafter, Ngrams
from batonserve.engine.speculation.pacing import Fixed, Pacing
from batonserve.engine.speculation.speculator import Speculator


class Device(Drafter):
    """The right token is always 0. A step takes 5 ms for up to 16 rows, and in proportion beyond."""

    def __init__(self, accuracy):
        self.now, self.accuracy, self.prepared = 0.0, accuracy, set()
        self.random = np.random.default_rng(0)

    def ready(self, sequence):
        return sequence in self.prepared

    def prepare(self, sequences, adopting):
        if adopting:
            self.prepared.add(sequences[0])
            self.now += 0.02
        return adopting

    def propose(self, wanted):
        self.now += 3e-4 + 6e-4 * max(wanted.values(), default=0)
        return {s: (self.random.random(count) > self.accuracy(s)).astype(int).tolist() for s, count in wanted.items()}


def seconds(pacing, accuracy, sequences, waves=6, seats=128):
    scheduler, device = scheduler_of(10**4, 16, 256, seats), Device(accuracy)
    speculator = Speculator(scheduler, device, pacing, lambda: device.now)
    for wave in range(waves):
        for index in range(sequences):
            scheduler.add(generating(str(wave * sequences + index), [0], 300))
        while scheduler.running or scheduler.waiting:
            wanted = speculator.draft_lengths(False) if pacing.most else {}
            step = scheduler.schedule(speculator.draft(wanted) if wanted else None)
            device.now += 5e-3 * max(len(step.tokens) / 16, 1)
            speculator.landed(step, scheduler.complete(step, [0] * len(step.drawing)))
    return device.now


@pytest.mark.parametrize(("accuracy", "sequences", "seats"), [(0, 1, 128), (0, 8, 128), (0.8, 48, 128), (0.8, 48, 48)])
def test_a_useless_drafter_or_a_full_batch_costs_under_three_percent(accuracy, sequences, seats):
    plain, paced = (seconds(Pacing(most), lambda _: accuracy, sequences, seats=seats) for most in (0, 5))
    assert paced < 1.03 * plain


@pytest.mark.parametrize(("accuracy", "sequences"), [(0.9, 1), (0.6, 1), (0.8, 4), (0.8, 8)])
def test_a_good_drafter_gains_nearly_what_the_best_fixed_length_does(accuracy, sequences):
    best = min(seconds(Fixed(most), lambda _: accuracy, sequences) for most in range(1, 6))
    assert seconds(Pacing(5), lambda _: accuracy, sequences) < 1.15 * best


def test_a_drafter_that_becomes_useful_is_noticed():
    plain, paced = (seconds(Pacing(most), lambda s: 0.95 * (int(s.id) >= 2), 1, waves=10) for most in (0, 5))
    assert paced < 0.6 * plain


@pytest.mark.parametrize("seed", range(4))
def test_ngrams_resume_once_an_answer_starts_to_quote(seed):
    """Drafts double a step's time, so they stop during 100 random tokens. The next 150 repeat the prompt."""
    quoted = list(range(10, 160))
    text = quoted + np.random.default_rng(seed).integers(5, size=100).tolist() + quoted
    scheduler, sequence, now = scheduler_of(100, 16, 256, 8), generating("", quoted[:], 400), 0.0
    speculator, quoting_steps = Speculator(scheduler, Ngrams(2, 8), Pacing(4), lambda: now), 0
    scheduler.add(sequence)
    while (known := len(sequence.tokens)) < len(text):
        step = scheduler.schedule(speculator.draft(speculator.draft_lengths(False)))
        now, quoting_steps = now + (0.1 if step.guesses else 0.05), quoting_steps + (known >= 250)
        speculator.landed(step, scheduler.complete(step, text[known : known + len(step.drawing)]))
    assert sequence.tokens == text
    assert quoting_steps < 50
