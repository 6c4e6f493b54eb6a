"""An ingress's dealings with one worker: the attempts that it has there, and whether the worker still answers.

Pings renew the attempts' leases. Their answers come from the engine's own loop, and name the attempts that the worker
does not have, so that no lost message leaves a request hanging.
"""

import asyncio
import math
from typing import Protocol

from batonserve.jitter import Jitter
from batonserve.messages import (
    Ahead,
    Cancel,
    Inspected,
    Message,
    Output,
    Outputs,
    Paused,
    Ping,
    Pong,
    Recalled,
    Refused,
    Resume,
    Shed,
    WorkerReport,
)
from batonserve.router.dispatch.attempt import Attempt, Ending
from batonserve.router.dispatch.connections import Dial

TICK_SECONDS = 0.25


class Listener(Protocol):
    def on_pong(self, client: "WorkerClient", pong: Pong) -> None: ...

    def on_shed(self, client: "WorkerClient", attempt: Attempt) -> None: ...

    def on_lost(self, client: "WorkerClient", cause: str) -> None: ...


class WorkerClient:
    def __init__(self, report: WorkerReport, dial: Dial, listener: Listener) -> None:
        self.report = report
        self.attempts: dict[str, Attempt] = {}
        """Those that have not ended."""
        self.inspections: dict[str, str | None] = {}
        """For each folder that it has inspected, why it cannot be loaded."""
        self._listener = listener
        self._messages_received = 0
        self._jitter = Jitter()
        self._last_delay = math.inf  # with the difference between the two clocks
        self._silent_ticks = 0  # counted, not timed, so that an ingress does not blame a worker for its own stall
        self._connection = dial(report.address, self._receive, self._on_disconnect)
        self.probe()

    def send(self, message: Message) -> None:
        """Never blocks. A message may be lost."""
        self._connection.send(message)

    def probe(self) -> None:
        """Ask for its report, now and at each tick until it answers."""
        self._silent_ticks = max(self._silent_ticks, 1)
        self.send(Ping([]))

    def start(self, attempt: Attempt, resume: Resume) -> None:
        if attempt.request_state.deaths:  # a further death counts only if this worker is shown to have been alive
            attempt.begin(self._messages_received)
            self.probe()
        else:
            attempt.begin(0)
        self.attempts[attempt.id] = attempt
        self.send(resume)

    def end(self, attempt: Attempt, ending: Ending) -> None:
        attempt.end(ending)
        was_running = self.attempts.pop(attempt.id, None) is not None
        if was_running and attempt.ending is Ending.DROPPED:
            self.send(Cancel(attempt.id))

    def tick(self, needs_report: bool) -> None:
        """Ping the worker, or give it up. An idle one is left in peace, unless the ingress needs its report."""
        if not (self.attempts or needs_report or self._silent_ticks):
            return
        self._silent_ticks += 1
        if self._silent_ticks * TICK_SECONDS >= self.report.patience_seconds:
            self._listener.on_lost(self, f"its engine was silent for {self.report.patience_seconds:.3g} s")
        else:
            self.send(Ping(list(self.attempts), self._jitter.seconds))

    def close(self) -> None:
        """A worker that said it was leaving was killed by no attempt, nor was one that was dead when it came."""
        self._connection.close()
        was_staying = self.report.state == "ready"
        for attempt in self.attempts.values():
            was_alive = self._messages_received > attempt.messages_before
            attempt.end(Ending.DIED if was_staying and was_alive else Ending.DROPPED)
        self.attempts.clear()

    def _on_disconnect(self) -> None:
        self._listener.on_lost(self, "its connection ended")

    def _receive(self, message: Message) -> None:
        match message:
            case Outputs():
                for output in message.outputs:
                    self._receive_output(output)
                if message.sent is not None:
                    loop = asyncio.get_running_loop()
                    loop.call_soon(loop.call_soon, self._delivered, message.sent)
            case Pong():
                self._receive_pong(message)
            case Inspected():
                self.inspections[message.folder] = message.error
            case Ahead() | Shed() | Recalled() | Paused() | Refused() if message.attempt in self.attempts:
                self._receive_about(self.attempts[message.attempt], message)
        self._messages_received += 1
        self._silent_ticks = 0

    def _receive_output(self, output: Output) -> None:
        attempt = self.attempts.get(output.attempt)
        if not attempt:
            return
        attempt.put(output)
        if attempt.ending:
            self.end(attempt, attempt.ending)

    def _delivered(self, sent: float) -> None:
        """The loop has given a step's readers their turn, and has read its clock again."""
        delay = asyncio.get_running_loop().time() - sent
        self._jitter.add(delay - self._last_delay)
        self._last_delay = delay

    def _receive_pong(self, pong: Pong) -> None:
        for attempt_id in pong.unknown:
            if attempt_id in self.attempts:
                self.end(self.attempts[attempt_id], Ending.DROPPED)
        self.report = pong.report
        self._listener.on_pong(self, pong)

    def _receive_about(self, attempt: Attempt, message: Ahead | Shed | Recalled | Paused | Refused) -> None:
        match message:
            case Ahead():
                attempt.put_ahead(message)
            case Shed():
                self._listener.on_shed(self, attempt)
            case Recalled():
                self.end(attempt, Ending.RECALLED)
            case Paused():
                self.end(attempt, Ending.MIGRATED)
            case Refused():
                attempt.refusal = message.reason
                self.end(attempt, Ending.REFUSED)
