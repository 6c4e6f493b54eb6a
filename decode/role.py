"""Owns the requests that this worker generates for: where each came from, and its handoff while it has one."""

from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial

from batonserve.decode.handoff import Handoff, Link, Phase
from batonserve.engine.core import Engine
from batonserve.engine.sequence import Sequence
from batonserve.errors import BatonError
from batonserve.messages import Offer, Output, Outputs, Prefill, Refused, Released, Resume


class DecodeRole:
    def __init__(self, engine: Engine, link: Link, min_remote_tokens: int) -> None:
        self.kv_bytes_received = 0
        self._engine = engine
        self._link = link
        self._min_remote_tokens = min_remote_tokens
        self._requests: dict[str, tuple[str, Sequence]] = {}  # attempt: (ingress, sequence)
        self._handoffs: dict[str, Handoff] = {}
        self._compiling: dict[str, tuple[str, Resume, Future[Sequence]]] = {}  # attempt: (ingress, message, result)
        self._compilers = ThreadPoolExecutor(4, thread_name_prefix="grammar")

    @property
    def requests(self) -> int:
        return len(self._requests) + len(self._compiling)

    @property
    def deadline(self) -> float | None:
        return min((h.deadline for h in self._handoffs.values() if h.deadline is not None), default=None)

    def unscheduled(self) -> list[Sequence]:
        """The sequences that wait for an offer, which the scheduler has not seen yet."""
        return [handoff.sequence for handoff in self._handoffs.values() if handoff.phase is Phase.ASKED]

    def resume(self, ingress: str, message: Resume, now: float) -> None:
        attempt, prepare = message.attempt, partial(self._engine.prepare, message.attempt, message.record)
        if attempt in self._requests or attempt in self._handoffs or attempt in self._compiling:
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

    def abandon(self, ingress: str) -> None:
        for attempt, request in (self._requests | self._compiling).items():
            if request[0] == ingress:
                self.cancel(attempt)

    def answer(self, message: Offer | Released | Refused) -> None:
        """Take in what a prefill worker said. It may be late, about a handoff that is over."""
        if not (handoff := self._handoffs.get(message.attempt)):
            return
        if isinstance(message, Refused):
            handoff.give_up(message.reason)
        elif isinstance(message, Released):
            handoff.released(message.held)
        elif message.attempt in self._requests:
            handoff.offered(message)

    def advance(self, now: float) -> bool:
        """True if a grammar's compilation or a handoff ended."""
        compiled = [attempt for attempt, (_, _, future) in self._compiling.items() if future.done()]
        for ingress, message, future in map(self._compiling.pop, compiled):
            self._start(ingress, message, future.result, now)
        handoffs = list(self._handoffs.items())
        for attempt, handoff in handoffs:
            handoff.advance(now)
            if handoff.phase is Phase.ENDED:
                self.kv_bytes_received += self._handoffs.pop(attempt).bytes_received
        return bool(compiled) or len(self._handoffs) < len(handoffs)

    def deliver(self, outputs: list[Output]) -> None:
        by_ingress: dict[str, list[Output]] = defaultdict(list)
        for output in outputs:
            ingress, _ = self._requests.pop(output.attempt) if output.finish else self._requests[output.attempt]
            by_ingress[ingress].append(output)
        for ingress, batch in by_ingress.items():
            self._link.post(ingress, Outputs(batch))

    def _start(self, ingress: str, message: Resume, prepare: Callable[[], Sequence], now: float) -> None:
        attempt, scheduler = message.attempt, self._engine.scheduler
        try:
            sequence = prepare()
        except BatonError as error:
            self._link.post(ingress, Refused(attempt, str(error)))
            return
        self._requests[attempt] = ingress, sequence
        uncached = len(sequence.tokens) - 1 - scheduler.cached_tokens(sequence) if message.prefill else 0
        if message.prefill and uncached >= self._min_remote_tokens and not sequence.to_score:
            self._handoffs[attempt] = Handoff(self._link, sequence, message.prefill, now)
            job = Prefill(
                attempt, sequence.tokens[:-1], self._engine.fingerprint, sequence.cache_salt, sequence.priority
            )
            self._link.post(message.prefill, job)
        else:
            scheduler.add(sequence)
