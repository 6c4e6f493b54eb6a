"""A worker without its sockets: one engine, both roles, and the time as an argument.

Any worker can do either job. Its role is a label that placement reads.
"""

import itertools
import math
import os
import socket
from collections.abc import Callable

from batonserve.cluster.weights.copies import WeightCopies
from batonserve.cluster.worker.load import Load
from batonserve.cluster.worker.weight_reloader import WeightReloader
from batonserve.decode.handoff import Link
from batonserve.decode.imports import Imports
from batonserve.decode.role import DecodeRole
from batonserve.decode.spills import Spills
from batonserve.engine.config import EngineConfig
from batonserve.engine.core import Activity, Engine, StepContext, fingerprint_digest
from batonserve.engine.probe import Probe, probe
from batonserve.engine.sequence import KVSequence, State
from batonserve.engine.step_planner import StepPlanner
from batonserve.engine.step_predictor import StepPredictor
from batonserve.errors import BatonError
from batonserve.kvtransfer import Endpoint
from batonserve.kvtransfer.sharded import ShardedEndpoint
from batonserve.messages import (
    Assign,
    Cancel,
    CheckWeights,
    Drain,
    Inspect,
    Message,
    Offer,
    Pause,
    Ping,
    Pong,
    Prefill,
    Purge,
    Quarantine,
    Recall,
    ReceiveWeights,
    Refused,
    Release,
    Released,
    Reload,
    Resume,
    Role,
    Spill,
    Stay,
    WorkerReport,
    WorkerState,
)
from batonserve.prefill.role import PrefillRole

_SLOWEST_STEP = 20
"""A full step is allowed this many times what the probe suggests, for long contexts and shared processors."""


class Worker:
    def __init__(
        self,
        engine_config: EngineConfig,
        role: Role,
        engine: Engine,
        found: Probe,
        endpoint: Endpoint | ShardedEndpoint,
        address: str,
        post: Callable[[str, Message], None],
        wake: Callable[[], None],
        start_seconds: float = 0.0,
    ) -> None:
        self.id = endpoint.descriptor.name
        self.role = self._home = role
        self.address = address
        self.engine = engine
        self.probe = found
        self._engine_config = engine_config
        settings = engine_config.settings
        slowest = _SLOWEST_STEP * engine_config.dimensions.max_rows * found.token_ms / 1e3
        self.patience = max(settings.worker_timeout_seconds, slowest)
        self._post = post
        self._ingresses: dict[str, None] = {}
        self._drain_seconds = settings.drain_timeout_seconds
        self._drain_deadline: float | None = None
        self._leaving = False
        self._fault = ""
        self._cache_epoch = 0
        self._now = 0.0  # at its last step
        self._busy_seconds = 0.0
        self._start_seconds = start_seconds
        predictor = StepPredictor(engine.scheduler.prompt_rows, found.step_seconds)
        self._planner = StepPlanner(predictor, engine.runner.mixed_sizes)
        link = Link(engine.scheduler, endpoint, post, wake, settings.handoff_timeout_seconds, address)
        self._endpoint = endpoint
        self._imports = imports = Imports(
            link, self._kv_fingerprint, engine_config.min_remote_tokens, self._prompt_seconds
        )
        self._spills = spills = Spills(link, imports)
        self._decode = decode = DecodeRole(engine, link, imports, spills, 2 * settings.worker_timeout_seconds)
        self._prefill = PrefillRole(
            engine,
            self._kv_fingerprint,
            endpoint.descriptor,
            post,
            imports.admit,
            decode.surrender,
            spills.hand_on_snapshot,
            settings.kv_lease_seconds,
            link.patience,
        )
        copies = WeightCopies(engine.rank, engine_config.ranks, lambda: settings.secret, endpoint.options)
        chosen = engine_config.chosen_weights
        self._reloader = WeightReloader(engine, post, wake, copies, chosen, engine_config.start_digest)
        self._arrivals: list[str] = []
        self._host = socket.gethostname()
        self._pid = os.getpid()
        self._model_fingerprint = fingerprint_digest(engine.fingerprint)
        self._open_disk_cache()

    @property
    def deadline(self) -> float | None:
        """When `step` must be called even if nothing has arrived. Ingresses' leases can wait for the next heartbeat."""
        times = [self._prefill.deadline, self._imports.deadline, self._decode.shedding.deadline]
        times.append(self._drain_deadline if self._decode.requests or self._prefill.requests else None)
        return min((time for time in times if time is not None), default=None)

    @property
    def state(self) -> WorkerState:
        if self._drain_deadline is None:
            return self._reloader.state
        return "draining" if self._occupied else "drained"

    @property
    def _occupied(self) -> bool:
        return bool(self._decode.requests or self._prefill.requests or self._imports.handoffs)

    def drain(self, now: float, for_good: bool = False) -> None:
        """The ingresses move its requests when they hear. What is left at the deadline is dropped, and resumes."""
        self._leaving |= for_good
        if self._drain_deadline is None:
            self._drain_deadline = now + self._drain_seconds
            self._announce()

    def receive(self, sender: str, message: Message, now: float) -> None:
        match message:
            case Resume() if not self._serves(message.weights):
                self._arrivals.append(message.attempt)
                self._pong(sender, [message.attempt])
            case Prefill() if self._reloader.state != "ready" and not (message.takes and self._occupied):
                self._arrivals.append(message.attempt)
                self._post(sender, Refused(message.attempt, f"it is {self._reloader.state}"))
            case Prefill() if self._fault:
                self._arrivals.append(message.attempt)
                self._post(sender, Refused(message.attempt, "an audit has found it faulty"))
            case Quarantine():
                self._fault = message.fault
                self._drop_all("an audit has found it faulty")
                self.drain(now)
            case Purge():
                self._purge(message)
            case Inspect():
                self._reloader.inspect(sender, message)
            case CheckWeights() | ReceiveWeights():
                self._reloader.check(message)
            case Reload():
                self._reloader.reload(message, now)
                self._announce()
            case Resume():
                self._arrivals.append(message.attempt)
                if message.objectives:
                    self._planner.gap = message.objectives.gap
                self._decode.resume(sender, message, now)
            case Cancel():
                self._decode.cancel(message.attempt)
            case Recall():
                self._decode.recall(message)
            case Pause():
                self._decode.pause(message.attempt)
            case Stay():
                self._decode.shedding.refused(message.attempt)
            case Ping():
                self._ingresses[sender] = None
                if message.attempts:
                    self._planner.delivery_jitter = message.jitter
                self._pong(sender, self._decode.renew(message.attempts, now))
            case Drain(draining=True):
                self.drain(now)
            case Drain() if not self._leaving:
                self._drain_deadline = None
                self._fault = ""
            case Assign():
                self.role = message.role
                self._announce()
            case Offer() | Released() | Refused():
                self._imports.answer(message, now)
            case Prefill():
                self._arrivals.append(message.attempt)
                self._prefill.start(sender, message, now)
            case Spill() if self.state == "ready":
                self._spills.proposed(message, now)
            case Release():
                self._prefill.release(sender, message)

    def abandon(self, peer: str) -> None:
        """Drop the work of an ingress or a reader that has gone, and wait no longer for a source that has."""
        self._ingresses.pop(peer, None)
        self._imports.abandon(peer)
        self._decode.abandon(peer)
        self._prefill.abandon(peer)

    def step(self, clock: Callable[[], float]) -> bool:
        """Run one engine step. False if nothing more can happen before a message, a read's end or the deadline."""
        self._now = now = clock()
        self._decode.expire(now)  # only here, when the pings that came during the last step have been read
        if self._drain_deadline is not None and self._drain_deadline <= now:
            self._decode.expire(math.inf)
            self._prefill.evict("it is being drained")
        self._advance(now)
        planner = self._planner
        shedding = self._decode.shedding
        context = StepContext(
            now, shedding.await_room, planner, self._prefill.stored, lambda step: planner.step_ended(step, clock())
        )
        outputs = self.engine.step(context)
        later = clock()
        self._decode.deliver(outputs, later)
        for sequence, cause in self.engine.take_failures().items():
            role = self._prefill if isinstance(sequence, KVSequence) else self._decode
            role.refuse(sequence.id, cause)
        if planner.streams_at_risk:
            shedding.shed()
        worked = self.engine.activity is not Activity.STALLED
        if worked:
            self._busy_seconds += later - now
        busy = self._advance(later) or worked
        if self._reloader.advance(later, idle=not (busy or self._occupied or self.engine.cache.swap_pool.held)):
            self._take_up_weights(later)
        return busy

    def close(self) -> None:
        self._reloader.copies.keep_only(())

    def take_arrivals(self) -> list[str]:
        """The attempts that came since the last call. Reports count them from now on, so their claims can go."""
        arrivals, self._arrivals = self._arrivals, []
        return arrivals

    def report(self) -> WorkerReport:
        scheduler = self.engine.scheduler
        cache = self.engine.cache
        swap = self.engine.swap
        disk = self.engine.disk
        waiting = [*scheduler.waiting, *disk.searching] if disk else scheduler.waiting
        scheduled = itertools.chain(scheduler.running, waiting, scheduler.filling, scheduler.restoring)
        unscheduled = self._imports.unscheduled()
        load = Load(self._planner, cache, scheduler.max_rows, scheduler.prompt_rows, self._now)
        load.add((s, max(s.computed, s.offered)) for s in scheduled if s.state is not State.DONE)
        load.add((h.sequence, h.hoped or h.sequence.reusable) for h in unscheduled)
        return WorkerReport(
            id=self.id,
            role=self.role,
            state=self.state,
            host=self._host,
            pid=self._pid,
            address=self.address,
            model_fingerprint=self._model_fingerprint,
            numerics_fingerprint=self.probe.numerics,
            exact=self.probe.exact,
            running=len(scheduler.running),
            waiting=self._decode.requests + self._prefill.requests - len(scheduler.running),
            prefill_tokens=scheduler.prefill_tokens,
            generated_tokens=scheduler.generated_tokens,
            kv_bytes_received=self._imports.bytes_received,
            kv_wait_seconds=self._imports.seconds_waited,
            kv_transports=self._endpoint.routes,
            swap_blocks=cache.swap_pool.total,
            swap_restored_tokens=swap.restored_tokens if swap else 0,
            disk_restored_tokens=disk.restored_tokens if disk else 0,
            disk_bytes_read=disk.bytes_read if disk else 0,
            disk_bytes_written=disk.writer.bytes_written if disk else 0,
            disk_failures=disk.failures if disk else 0,
            patience_seconds=self.patience,
            migrated_requests=self._imports.migrated,
            preemptions=scheduler.preemptions,
            drafted_tokens=scheduler.drafted_tokens,
            accepted_tokens=scheduler.accepted_tokens,
            home=self._home,
            seats=self._engine_config.dimensions.max_seqs,
            start_seconds=self._start_seconds,
            steps=self.engine.steps,
            busy_seconds=self._busy_seconds,
            weights_serial=self._reloader.followed.serial,
            weights_order=self._reloader.followed,
            can_sleep=self._engine_config.settings.enable_sleep_mode,
            weights_held=self._reloader.copies.senders,
            weights_error=self._reloader.error,
            weights_checks=self._reloader.checks,
            start_digest=self._reloader.start_digest,
            ranks=self._engine_config.ranks,
            rank=self._engine_config.rank,
            data_parallel=self._engine_config.settings.data_parallel_size > 1,
            cache_epoch=self._cache_epoch,
            fault=self._fault,
            **load.fields(),
        )

    def _serves(self, weights: str | None) -> bool:
        return self._reloader.state == "ready" and not self._fault and weights in (None, self._model_fingerprint)

    def _take_up_weights(self, now: float) -> None:
        """After an order, whether or not it has brought others."""
        fingerprint = fingerprint_digest(self.engine.fingerprint)
        try:
            if fingerprint != self._model_fingerprint and self._reloader.state == "ready":
                self.probe = probe(self.engine)
                self._model_fingerprint = fingerprint
        except BatonError as error:  # finite weights may still overflow, and a worker that died would lose its copies
            self._reloader.reject(str(error), now)
        if self._reloader.state == "ready":
            self._open_disk_cache()
        self._announce()

    def _purge(self, purge: Purge) -> None:
        if purge.epoch > self._cache_epoch:
            self._cache_epoch = purge.epoch
            self._drop_all("its cache is being dropped")
            self.engine.forget()
            self._open_disk_cache()
            self._announce()
        if purge.erases_disk and self.engine.disk:
            self.engine.disk.writer.erase()

    def _drop_all(self, reason: str) -> None:
        """Their ingresses hear of it at their next ping, and resume them by computing."""
        self._decode.expire(math.inf)
        self._prefill.evict(reason)
        self._imports.give_up_all(reason)

    def _kv_fingerprint(self) -> dict[str, str]:
        """What a peer must match to share KV. With other arithmetic, its KV would change this worker's answers."""
        purged = {"cache epoch": str(self._cache_epoch)} if self._cache_epoch else {}
        return self.engine.fingerprint | {"numerics": self.probe.numerics} | purged

    def _open_disk_cache(self) -> None:
        if self.engine.disk:
            self.engine.disk.open(self._kv_fingerprint(), self._prompt_seconds)

    def _prompt_seconds(self, start: int, end: int) -> float:
        return self._planner.predictor.costs.prompt_seconds(start, end, self.engine.scheduler.prompt_rows)

    def _announce(self) -> None:
        for ingress in self._ingresses:
            self._pong(ingress, [])

    def _pong(self, ingress: str, unknown: list[str]) -> None:
        self._post(ingress, Pong(unknown, self.report(), self.engine.fingerprint))

    def _advance(self, now: float) -> bool:
        """True if a lease or a handoff ended, which may give the engine work."""
        self._spills.advance(now)
        return self._decode.advance(now) | self._imports.advance(now) | self._prefill.advance(now)
