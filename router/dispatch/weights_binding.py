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
        self._serials_left: set[int] = set()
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

    def interrupt(self, serial: int, mode: PauseMode) -> bool:
        """Let go of any weights but those of this `serial`, if `mode` asks for that. True if its attempts must end."""
        if not self.is_interruptible or (self.worker and self.worker.weights_serial == serial):
            return False
        if self.worker:
            # A token that was read late binds it again to weights that it has left, whatever the mode is by then.
            if mode == "wait" and self.worker.weights_serial not in self._serials_left:
                return False
            self._serials_left.add(self.worker.weights_serial)
        elif not (self.served and mode == "abort"):  # else it was kept, and is waiting
            return False
        self.worker = None
        if self.interruption != "abort":  # a reply without any token has nothing to end with
            self.interruption = "abort" if self.served and mode == "abort" else "keep"
        return True
