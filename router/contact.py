"""An ingress's dealings with one worker: the attempts that it has there, and whether the worker still answers.

Pings renew the attempts' leases. Their answers come from the engine's own loop, and name the attempts that the worker
does not have, so that no lost message leaves a request hanging.
"""

from typing import Protocol

from batonserve.messages import (
    Ahead,
    Cancel,
    Inspected,
    Message,
    Outputs,
    Ping,
    Pong,
    Recalled,
    Refused,
    Resume,
    Shed,
    WorkerReport,
)
from batonserve.router.attempt import Attempt, Ending
from batonserve.router.lines import Dial

TICK_SECONDS = 0.25


class Listener(Protocol):
    def heard(self, contact: "Contact", pong: Pong) -> None: ...

    def shed(self, contact: "Contact", attempt: Attempt) -> None: ...

    def lost(self, contact: "Contact", cause: str) -> None: ...


class Contact:
    def __init__(self, report: WorkerReport, dial: Dial, listener: Listener) -> None:
        self.report = report
        self.attempts: dict[str, Attempt] = {}
        """Those that have not ended."""
        self.verdicts: dict[str, str | None] = {}
        """For each folder that it has inspected, why it cannot be loaded."""
        self._heard = 0  # messages
        self._listener = listener
        self._silent_ticks = 0  # counted, not timed, so that an ingress does not blame a worker for its own stall
        self._line = dial(report.address, self._receive, lambda: listener.lost(self, "its connection ended"))
        self.send = self._line.send
        self.probe()

    def probe(self) -> None:
        """Ask for its report, now and at each tick until it answers."""
        self._silent_ticks = self._silent_ticks or 1
        self.send(Ping([]))

    def start(self, attempt: Attempt, resume: Resume) -> None:
        attempt.begin(self._heard if attempt.journey.deaths else 0)
        if attempt.journey.deaths:
            self.probe()
        self.attempts[attempt.id] = attempt
        self.send(resume)

    def end(self, attempt: Attempt, ending: Ending) -> None:
        attempt.end(ending)
        if self.attempts.pop(attempt.id, None) and attempt.ending is Ending.DROPPED:
            self.send(Cancel(attempt.id))

    def tick(self, wanted: bool) -> None:
        """An idle worker is left in peace, unless its report is `wanted`."""
        if not (self.attempts or wanted or self._silent_ticks):
            return
        self._silent_ticks += 1
        if self._silent_ticks * TICK_SECONDS >= self.report.patience_seconds:
            self._listener.lost(self, f"its engine was silent for {self.report.patience_seconds:.3g} s")
        else:
            self.send(Ping(list(self.attempts)))

    def close(self) -> None:
        """A worker that said it was leaving was killed by no attempt, nor was one that was dead when it came."""
        self._line.close()
        for attempt in self.attempts.values():
            suspicious = self.report.state == "ready" and self._heard > attempt.heard_before
            attempt.end(Ending.DIED if suspicious else Ending.DROPPED)
        self.attempts.clear()

    def _receive(self, message: Message) -> None:
        match message:
            case Outputs():
                for output in message.outputs:
                    if attempt := self.attempts.get(output.attempt):
                        attempt.put(output)
                        if attempt.ending:
                            self.end(attempt, attempt.ending)
            case Pong():
                for attempt in filter(None, map(self.attempts.get, message.unknown)):
                    self.end(attempt, Ending.DROPPED)
                self.report = message.report
                self._listener.heard(self, message)
            case Ahead() if attempt := self.attempts.get(message.attempt):
                attempt.put_ahead(message)
            case Inspected():
                self.verdicts[message.folder] = message.error
            case Shed() if attempt := self.attempts.get(message.attempt):
                self._listener.shed(self, attempt)
            case Recalled() if attempt := self.attempts.get(message.attempt):
                self.end(attempt, Ending.RECALLED)
            case Refused() if attempt := self.attempts.get(message.attempt):
                attempt.refusal = message.reason
                self.end(attempt, Ending.REFUSED)
        self._heard, self._silent_ticks = self._heard + 1, 0
