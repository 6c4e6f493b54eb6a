"""Owns the requests that an ingress has given this worker, and returns their tokens, or what they have pooled."""

import itertools
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial

from batonserve.decode.handoff import Kind, Link, Phase
from batonserve.decode.imports import Imports
from batonserve.decode.shedding import Shedding
from batonserve.decode.spills import Spills
from batonserve.engine.core import Engine
from batonserve.engine.sequence import Sequence, State
from batonserve.errors import BatonError
from batonserve.messages import Ahead, Output, Outputs, Paused, PromptReport, Recall, Recalled, Refused, Resume


class DecodeRole:
    def __init__(self, engine: Engine, link: Link, imports: Imports, spills: Spills, lease_seconds: float) -> None:
        """A request is dropped once its ingress has not spoken for it for `lease_seconds`."""
        self._engine = engine
        self._link = link
        self._imports = imports
        self._spills = spills
        self._requests: dict[str, tuple[str, Sequence]] = {}  # attempt: (ingress, sequence)
        self._compiling: dict[str, tuple[str, Resume, Future[Sequence]]] = {}  # attempt: (ingress, message, result)
        self._compilers = ThreadPoolExecutor(4, thread_name_prefix="grammar")
        self._lease_seconds = lease_seconds
        self._leases: dict[str, float] = {}  # attempt: expiry, earliest first
        self._pausing: set[str] = set()  # attempts that a step in flight may still give a token
        self.shedding = Shedding(engine.scheduler, self._requests, link.post)

    @property
    def requests(self) -> int:
        return len(self._leases)

    def resume(self, ingress: str, message: Resume, now: float) -> None:
        attempt = message.attempt
        if attempt in self._leases:
            return
        make = self._engine.prepare_pooling if message.record.pooling else self._engine.prepare
        prepare: Callable[[], Sequence] = partial(make, attempt, message.record)
        self._leases[attempt] = now + self._lease_seconds
        if message.record.grammar is None:
            self._start(ingress, message, prepare, now)
        else:
            compiled = self._compilers.submit(prepare)
            compiled.add_done_callback(lambda _: self._link.wake())
            self._compiling[attempt] = ingress, message, compiled

    def renew(self, attempts: list[str], now: float) -> list[str]:
        """Gives those that are not here."""
        for attempt in attempts:
            if self._leases.pop(attempt, None) is not None:
                self._leases[attempt] = now + self._lease_seconds
        return [attempt for attempt in attempts if attempt not in self._leases]

    def expire(self, now: float) -> None:
        for attempt in list(itertools.takewhile(lambda attempt: self._leases[attempt] <= now, self._leases)):
            self.cancel(attempt)

    def cancel(self, attempt: str) -> None:
        if sequence := self.surrender(attempt):
            self._engine.scheduler.remove(sequence)

    def refuse(self, attempt: str, reason: str) -> None:
        if request := self._requests.get(attempt):
            self.cancel(attempt)
            self._link.post(request[0], Refused(attempt, reason))

    def surrender(self, attempt: str) -> Sequence | None:
        """Forget a request. Its sequence, if it has one yet, is the caller's to end."""
        self._leases.pop(attempt, None)
        self._pausing.discard(attempt)
        if compiling := self._compiling.pop(attempt, None):
            compiling[2].cancel()
        return self._requests.pop(attempt)[1] if attempt in self._requests else None

    def recall(self, message: Recall) -> None:
        """Give a request back, if it is still in the queue that the ingress means."""
        request, handoff = self._requests.get(message.attempt), self._imports.handoffs.get(message.attempt)
        at_prefill = bool(handoff and handoff.phase is Phase.ASKED and handoff.kind is Kind.PREFILL)
        if request and request[1].state is State.WAITING and at_prefill == (message.queue == "prefill"):
            self.cancel(message.attempt)
            self._link.post(request[0], Recalled(message.attempt))

    def pause(self, attempt: str) -> None:
        """For good: its next worker comes for it, or it is cancelled, or its lease runs out."""
        if attempt in self._requests:
            self._engine.scheduler.paused.add(self._requests[attempt][1])
            self._pausing.add(attempt)

    def abandon(self, ingress: str) -> None:
        for attempt, request in (self._requests | self._compiling).items():
            if request[0] == ingress:
                self.cancel(attempt)

    def advance(self, now: float) -> bool:
        """True if a grammar's compilation, or the wait for a move, ended."""
        compiled = [attempt for attempt, (_, _, future) in self._compiling.items() if future.done()]
        for ingress, message, future in map(self._compiling.pop, compiled):
            self._start(ingress, message, future.result, now)
        self._report_paused()
        return self.shedding.advance(now) or bool(compiled)

    def deliver(self, outputs: list[Output], now: float) -> None:
        by_ingress: dict[str, list[Output]] = defaultdict(list)
        for output in outputs:
            ingress, sequence = self._requests[output.attempt]
            if output.prompt_report:
                spent = output.prompt_report.spent = sequence.stats.spent
                spent.prefill = max(now - sequence.stats.arrived - spent.queue - spent.transfer, 0)
            if output.prompt_report and output.prompt_report.prompt:
                self._post_in_pieces(ingress, output, output.prompt_report)
            elif output.prompt_report and output.prompt_report.pooled:  # a step's vectors could outgrow one message
                self._link.post(ingress, Outputs([output]))
            else:
                by_ingress[ingress].append(output)
            if output.finish:
                self.surrender(output.attempt)
                self._spills.finished(sequence, now)
        for ingress, batch in by_ingress.items():
            self._link.post(ingress, Outputs(batch, now))

    def _report_paused(self) -> None:
        for attempt in sorted(self._pausing):
            ingress, sequence = self._requests[attempt]
            if sequence.state is not State.RUNNING or not sequence.writers:
                self._pausing.remove(attempt)
                self._link.post(ingress, Paused(attempt))

    def _post_in_pieces(self, ingress: str, output: Output, prompt_report: PromptReport) -> None:
        *ahead, last = prompt_report.prompt
        for index, piece in enumerate(ahead):
            self._link.post(ingress, Ahead(output.attempt, index, piece))
        prompt_report.prompt = [last]
        prompt_report.pieces_ahead = len(ahead)
        self._link.post(ingress, Outputs([output]))

    def _start(self, ingress: str, message: Resume, prepare: Callable[[], Sequence], now: float) -> None:
        try:
            sequence = prepare()
        except BatonError as error:
            self.surrender(message.attempt)
            self._link.post(ingress, Refused(message.attempt, str(error)))
            return
        sequence.shared = message.shared
        sequence.aim_for(message.objectives, now)
        self._requests[message.attempt] = ingress, sequence
        self._imports.admit(sequence, now, message.donor, message.prefill)
