"""A worker without its sockets: one engine, both roles, and the time as an argument.

Any worker can do either job. Its role is a label that placement reads.
"""

import itertools
import os
import socket
from collections.abc import Callable

from batonserve.decode.handoff import Link
from batonserve.decode.imports import Imports
from batonserve.decode.role import DecodeRole
from batonserve.engine.core import Engine, fingerprint_digest
from batonserve.engine.plan import Plan
from batonserve.engine.probe import probe
from batonserve.engine.sequence import Sequence, State
from batonserve.kvtransfer import Endpoint
from batonserve.messages import (
    Cancel,
    Message,
    Offer,
    Prefill,
    Recall,
    Refused,
    Release,
    Released,
    Resume,
    Role,
    WorkerReport,
)
from batonserve.prefill.role import PrefillRole
from batonserve.router.placement import load_score, tokens_ahead


class Worker:
    def __init__(
        self,
        plan: Plan,
        role: Role,
        engine: Engine,
        endpoint: Endpoint,
        address: str,
        post: Callable[[str, Message], None],
        wake: Callable[[], None],
    ) -> None:
        self.id = endpoint.descriptor.name
        self.role = role
        self.address = address
        self.engine = engine
        self.probe = probe(engine)
        settings = plan.settings
        link = Link(engine.scheduler, endpoint, post, wake, settings.handoff_timeout_seconds)
        self._endpoint = endpoint
        self._imports = imports = Imports(engine, link, plan.min_remote_tokens, self.probe.token_ms)
        self._prefill = PrefillRole(engine, endpoint.descriptor, post, imports.admit, settings.kv_lease_seconds)
        self._decode = DecodeRole(engine, link, imports)
        self._arrivals: list[str] = []
        self._tiers = [tier for tier in (engine.scheduler.pool, engine.scheduler.swapped) if tier]
        self._changed_keys: set[bytes] = set()
        for tier in self._tiers:
            tier.watchers.append(self._changed_keys.add)
        if engine.swap:
            engine.swap.wake = wake

    @property
    def deadline(self) -> float | None:
        """When `step` must be called even if nothing has arrived."""
        return min(
            (time for time in (self._prefill.deadline, self._imports.deadline) if time is not None), default=None
        )

    def receive(self, sender: str, message: Message, now: float) -> None:
        match message:
            case Resume():
                self._arrivals.append(message.attempt)
                self._decode.resume(sender, message, now)
            case Cancel():
                self._decode.cancel(message.attempt)
            case Recall():
                self._decode.recall(message)
            case Offer() | Released() | Refused():
                self._imports.answer(message, now)
            case Prefill():
                self._arrivals.append(message.attempt)
                self._prefill.start(sender, message, now)
            case Release():
                self._prefill.release(sender, message.attempt)

    def abandon(self, peer: str) -> None:
        """Drop the work of an ingress or a reader that has gone."""
        self._decode.abandon(peer)
        self._prefill.abandon(peer)

    def step(self, clock: Callable[[], float]) -> bool:
        """Run one engine step. False if nothing more can happen before a message, a read's end or the deadline."""
        self._advance(clock())
        self._decode.deliver(self.engine.step())
        return self._advance(clock()) or not self.engine.stalled

    def take_arrivals(self) -> list[str]:
        """The attempts that came since the last call. Reports count them from now on, so their claims can go."""
        arrivals, self._arrivals = self._arrivals, []
        return arrivals

    def take_cache_changes(self) -> dict[bytes, bool]:
        """For each key that has come or gone since the last call, whether any tier has it now."""
        changes = {key: any(tier.match([key]) for tier in self._tiers) for key in self._changed_keys}
        self._changed_keys.clear()
        return changes

    def report(self) -> WorkerReport:
        scheduler, swap = self.engine.scheduler, self.engine.swap
        scheduled = itertools.chain(scheduler.running, scheduler.waiting, scheduler.filling, scheduler.restoring)
        tokens = sum(_tokens_ahead(s, max(s.computed, s.offered)) for s in scheduled if s.state is not State.DONE)
        tokens += sum(_tokens_ahead(h.sequence, h.loan or h.sequence.reusable) for h in self._imports.unscheduled())
        return WorkerReport(
            id=self.id,
            role=self.role,
            host=socket.gethostname(),
            pid=os.getpid(),
            address=self.address,
            model_fingerprint=fingerprint_digest(self.engine.fingerprint),
            numerics_fingerprint=self.probe.numerics,
            exact=self.probe.exact,
            token_ms=self.probe.token_ms,
            load_score=load_score(tokens, self.probe.token_ms, scheduler.pool.held / scheduler.pool.total),
            running=len(scheduler.running),
            waiting=self._decode.requests + self._prefill.requests - len(scheduler.running),
            blocks_total=scheduler.pool.total,
            blocks_held=scheduler.pool.held,
            prefill_tokens=scheduler.prefill_tokens,
            generated_tokens=scheduler.generated_tokens,
            kv_bytes_received=self._imports.bytes_received,
            kv_wait_seconds=self._imports.seconds_waited,
            kv_transports=self._endpoint.routes,
            swap_blocks=scheduler.swapped.total if scheduler.swapped else 0,
            swap_restored_tokens=swap.restored_tokens if swap else 0,
        )

    def _advance(self, now: float) -> bool:
        """True if a lease or a handoff ended, which may give the engine work."""
        return self._decode.advance(now) | self._imports.advance(now) | self._prefill.advance(now)


def _tokens_ahead(sequence: Sequence, have: int) -> int:
    known = len(sequence.tokens)
    return tokens_ahead(max(known - have, 0), sequence.limit - known if sequence.draw else 0)
