"""Owns the requests that this worker generates for, and returns their tokens."""

from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial

from batonserve.decode.handoff import Link, Phase
from batonserve.decode.imports import Imports
from batonserve.engine.core import Engine
from batonserve.engine.sequence import Sequence, State
from batonserve.errors import BatonError
from batonserve.messages import Output, Outputs, Recall, Recalled, Refused, Resume


class DecodeRole:
    def __init__(self, engine: Engine, link: Link, imports: Imports) -> None:
        self._engine = engine
        self._link = link
        self._imports = imports
        self._requests: dict[str, tuple[str, Sequence]] = {}  # attempt: (ingress, sequence)
        self._compiling: dict[str, tuple[str, Resume, Future[Sequence]]] = {}  # attempt: (ingress, message, result)
        self._compilers = ThreadPoolExecutor(4, thread_name_prefix="grammar")

    @property
    def requests(self) -> int:
        return len(self._requests) + len(self._compiling)

    def resume(self, ingress: str, message: Resume, now: float) -> None:
        attempt, prepare = message.attempt, partial(self._engine.prepare, message.attempt, message.record)
        if attempt in self._requests or attempt in self._compiling:
            return
        if message.record.grammar is None:
            self._start(ingress, message, prepare, now)
        else:
            compiled = self._compilers.submit(prepare)
            compiled.add_done_callback(lambda _: self._link.wake())
            self._compiling[attempt] = ingress, message, compiled

    def cancel(self, attempt: str) -> None:
        if compiling := self._compiling.pop(attempt, None):
            compiling[2].cancel()
        if request := self._requests.pop(attempt, None):
            self._engine.scheduler.remove(request[1])

    def recall(self, message: Recall) -> None:
        """Give a request back, if it is still in the queue that the ingress means."""
        request, handoff = self._requests.get(message.attempt), self._imports.handoffs.get(message.attempt)
        at_prefill = bool(handoff and handoff.phase is Phase.ASKED and not handoff.loan)
        if request and request[1].state is State.WAITING and at_prefill == (message.queue == "prefill"):
            self.cancel(message.attempt)
            self._link.post(request[0], Recalled(message.attempt))

    def abandon(self, ingress: str) -> None:
        for attempt, request in (self._requests | self._compiling).items():
            if request[0] == ingress:
                self.cancel(attempt)

    def advance(self, now: float) -> bool:
        """True if a grammar's compilation ended."""
        compiled = [attempt for attempt, (_, _, future) in self._compiling.items() if future.done()]
        for ingress, message, future in map(self._compiling.pop, compiled):
            self._start(ingress, message, future.result, now)
        return bool(compiled)

    def deliver(self, outputs: list[Output]) -> None:
        by_ingress: dict[str, list[Output]] = defaultdict(list)
        for output in outputs:
            ingress, _ = self._requests.pop(output.attempt) if output.finish else self._requests[output.attempt]
            by_ingress[ingress].append(output)
        for ingress, batch in by_ingress.items():
            self._link.post(ingress, Outputs(batch))

    def _start(self, ingress: str, message: Resume, prepare: Callable[[], Sequence], now: float) -> None:
        try:
            sequence = prepare()
        except BatonError as error:
            self._link.post(ingress, Refused(message.attempt, str(error)))
            return
        self._requests[message.attempt] = ingress, sequence
        self._imports.admit(sequence, now, message.donor, message.prefill)
