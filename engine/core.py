"""The engine's loop: schedule a step, launch it, and read the step before while the device works."""

import hashlib
import json
from collections.abc import Generator

import numpy as np

from batonserve.engine.runner import Flight, Runner
from batonserve.engine.scheduler import Scheduler
from batonserve.engine.sequence import Sequence
from batonserve.kernels import draws
from batonserve.kernels.interface import Kernels
from batonserve.kernels.tensor import Tensor
from batonserve.messages import Output


def fingerprint_digest(fingerprint: dict[str, str]) -> str:
    return hashlib.sha256(json.dumps(fingerprint, sort_keys=True).encode()).hexdigest()[:16]


class Engine:
    def __init__(
        self,
        scheduler: Scheduler,
        runner: Runner,
        kernels: Kernels,
        cache: Tensor,
        fingerprint: dict[str, str],
        overlap: bool,
    ) -> None:
        """`fingerprint` has all that must match for another engine's KV to be of use to this one."""
        self.scheduler = scheduler
        self.runner = runner
        self.kernels = kernels
        self.cache = cache
        self.fingerprint = fingerprint
        self.stalled = True
        """Whether the last call of `step` found nothing to do."""
        self._overlap = overlap
        self._flight: Flight | None = None

    def objection(self, sequence: Sequence) -> str | None:
        """Why this engine cannot take a sequence, if it cannot."""
        dimensions, tokens = self.kernels.dimensions, sequence.tokens
        if not 0 < len(tokens) < sequence.limit <= dimensions.max_length:
            return f"{len(tokens)} tokens cannot grow to {sequence.limit} in a context of {dimensions.max_length}"
        if not 0 <= min(tokens) <= max(tokens) < dimensions.vocabulary:
            return f"a token id is outside the vocabulary of {dimensions.vocabulary}"
        return None

    def step(self) -> list[Output]:
        step = self.scheduler.schedule()
        flight = self.runner.launch(step) if step else None
        if self._overlap:
            flight, self._flight = self._flight, flight
        self.stalled = not (step or flight)
        return self._land(flight) if flight else []

    def run(self, sequences: list[Sequence]) -> Generator[Output, None, None]:
        """Generate until nothing is left. Closing the iterator early ends the sequences."""
        for sequence in sequences:
            self.scheduler.add(sequence)
        try:
            self.stalled = False
            while not self.stalled:
                yield from self.step()
        finally:
            for sequence in sequences:
                self.scheduler.remove(sequence)

    def _land(self, flight: Flight) -> list[Output]:
        step, results = flight.step, flight.wait()
        outputs = self.scheduler.complete(step, results[:, draws.TOKEN].tolist())
        for row, output in enumerate(outputs):
            if output and (count := step.sequences[step.drawing[row]].logprobs) is not None:
                words, reals = results[row].tolist(), results[row].view(np.float32).tolist()
                output.logprob = reals[draws.LOGPROB]
                output.top = list(zip(words[draws.TOP_TOKENS :][:count], reals[draws.TOP_LOGPROBS :], strict=False))
        return [output for output in outputs if output]
