"""Holds all the answers of one reply to one set of weights, across their attempts and a change of the cluster's."""

from batonserve.messages import WorkerReport


class WeightsBinding:
    """The first attempt sets it. Until a token has come, it is free again whenever no attempt is under way."""

    def __init__(self) -> None:
        self.worker: WorkerReport | None = None
        """One that has the weights, as it reported itself then."""
        self.served = False
        self._attempts = 0

    def admits(self, worker: WorkerReport) -> bool:
        return self.worker is None or self.worker.model_fingerprint == worker.model_fingerprint

    def attempt_began(self, worker: WorkerReport) -> None:
        self._attempts += 1
        if not (self.worker and self.worker.weights_serial == worker.weights_serial):
            self.worker = worker

    def token_came(self, worker: WorkerReport) -> None:
        if not self.served:
            self.worker = worker
            self.served = True

    def attempt_ended(self) -> None:
        self._attempts -= 1
        if not (self._attempts or self.served):
            self.worker = None
