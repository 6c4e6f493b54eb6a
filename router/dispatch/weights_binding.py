"""Holds all the answers of one reply to one set of weights, across their attempts and a change of the cluster's."""

from batonserve.messages import PauseMode, WorkerReport


class Aborted(Exception):
    """An answer ends with the tokens that it has, because a trainer would not wait for it."""


class WeightsBinding:
    """The first attempt sets it. Until a token has come, it is free again whenever no attempt is under way."""

    def __init__(self, is_interruptible: bool = False) -> None:
        """Only a reply that can tell of it `is_interruptible`. A change of weights waits for any other."""
        self.is_interruptible = is_interruptible
        self.worker: WorkerReport | None = None
        """One that has the weights, as it reported itself then."""
        self.served = False
        self.interruption: PauseMode | None = None
        """The last."""
        self._attempts = 0

    def admits(self, worker: WorkerReport) -> bool:
        return self.worker is None or self.worker.model_fingerprint == worker.model_fingerprint

    def attempt_began(self, worker: WorkerReport) -> None:
        self._attempts += 1
        if not (self.worker and self.worker.weights_serial == worker.weights_serial):
            self.worker = worker

    def token_came(self, worker: WorkerReport) -> None:
        if not (self.served and self.worker):
            self.worker = worker
            self.served = True

    def attempt_ended(self) -> None:
        self._attempts -= 1
        if not (self._attempts or self.served):
            self.worker = None

    def interrupt(self, mode: PauseMode) -> None:
        """Let go of the weights. A reply without any token has nothing to end with, so it is kept."""
        self.worker = None
        if self.interruption != "abort":
            self.interruption = mode if self.served else "keep"
