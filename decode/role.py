"""Owns the requests that this worker generates for: where each came from, and its handoff while it has one."""

from collections import defaultdict

from batonserve.decode.handoff import Handoff, Link, Phase
from batonserve.engine.core import Engine
from batonserve.engine.sequence import Sequence
from batonserve.messages import Offer, Output, Outputs, Prefill, Refused, Released, Resume


class DecodeRole:
    def __init__(self, engine: Engine, link: Link, min_remote_tokens: int) -> None:
        self.kv_bytes_received = 0
        self._engine = engine
        self._link = link
        self._min_remote_tokens = min_remote_tokens
        self._requests: dict[str, tuple[str, Sequence]] = {}  # attempt: (ingress, sequence)
        self._handoffs: dict[str, Handoff] = {}

    @property
    def requests(self) -> int:
        return len(self._requests)

    @property
    def deadline(self) -> float | None:
        return min((h.deadline for h in self._handoffs.values() if h.deadline is not None), default=None)

    def unscheduled(self) -> list[Sequence]:
        """The sequences that wait for an offer, which the scheduler has not seen yet."""
        return [handoff.sequence for handoff in self._handoffs.values() if handoff.phase is Phase.ASKED]

    def resume(self, ingress: str, message: Resume, now: float) -> None:
        attempt, record, scheduler = message.attempt, message.record, self._engine.scheduler
        if attempt in self._requests or attempt in self._handoffs:
            return
        if record.params.seed is None or record.params.max_tokens is None:
            self._link.post(ingress, Refused(attempt, "the record lacks seed or max_tokens"))
            return
        sequence = Sequence.generating(attempt, record)
        if objection := self._engine.objection(sequence):
            self._link.post(ingress, Refused(attempt, objection))
            return
        self._requests[attempt] = ingress, sequence
        if message.prefill and len(record.tokens) - 1 - scheduler.cached_tokens(sequence) >= self._min_remote_tokens:
            self._handoffs[attempt] = Handoff(self._link, sequence, message.prefill, now)
            self._link.post(message.prefill, Prefill(attempt, record.tokens[:-1], self._engine.fingerprint))
        else:
            scheduler.add(sequence)

    def cancel(self, attempt: str) -> None:
        if request := self._requests.pop(attempt, None):
            self._engine.scheduler.remove(request[1])

    def abandon(self, ingress: str) -> None:
        for attempt in [attempt for attempt, request in self._requests.items() if request[0] == ingress]:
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
        """True if a handoff ended."""
        handoffs = list(self._handoffs.items())
        for attempt, handoff in handoffs:
            handoff.advance(now)
            if handoff.phase is Phase.ENDED:
                self.kv_bytes_received += self._handoffs.pop(attempt).bytes_received
        return len(self._handoffs) < len(handoffs)

    def deliver(self, outputs: list[Output]) -> None:
        by_ingress: dict[str, list[Output]] = defaultdict(list)
        for output in outputs:
            ingress, _ = self._requests.pop(output.attempt) if output.finish else self._requests[output.attempt]
            by_ingress[ingress].append(output)
        for ingress, batch in by_ingress.items():
            self._link.post(ingress, Outputs(batch))
