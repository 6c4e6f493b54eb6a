"""An ingress's view of the workers, and placement. A request costs two calls to the registry, whatever their number."""

import asyncio
import contextlib
import dataclasses
import hashlib
import logging
from collections import Counter
from collections.abc import Awaitable, Callable

from batonserve.engine.cache.keys import extend_keys, root_key, salted_key
from batonserve.errors import RequestError
from batonserve.messages import Record, StartFailure, WorkerReport, differing_fields
from batonserve.router.dispatch.placement import Needs, Placement, Policy, place
from batonserve.router.registry.interface import Claim, Member, Registry, RegistryError
from batonserve.router.registry.prefix_index import KEY_BYTES

SHORTLISTED = 8
"""The least loaded workers of each kind among which a placement chooses."""
_CLAIM_TRIES = 3
_READ_SECONDS = 0.5
_GRACE_BEATS = 2
"""A worker has left once it is missing from the registry for longer than a restarted Redis needs to refill."""
_HASHED_AT_ONCE = 8192
"""Tokens, after which the event loop gets a turn."""
_OUTAGE_BEATS = 3
"""Requests wait so long for a failure to pass, or for a failed change of weights to be turned back."""
_ANY = Needs()
_AWAITED = "those that no worker has yet"
_log = logging.getLogger(__name__)


class Fleet:
    def __init__(self, registry: Registry, policy: Policy) -> None:
        self.registry = registry
        self.policy = policy
        self.known: dict[str, Member] = {}
        """The latest snapshot, with what workers have since said themselves."""
        self.lost: set[str] = set()
        """Those of them that have stopped answering this ingress."""
        self.members: list[Member] = []
        """The rest."""
        self.weights_serial = 0
        """New requests go only to weights that were loaded under it."""
        self.is_asleep = False
        self.start_failures: list[StartFailure] = []
        self._outage_beats = 0
        self._weights = ""  # the commonest model fingerprint, which new requests get
        self._kinds: list[str] = []
        self._fingerprints: dict[str, dict[str, str]] = {}  # model fingerprint: its fields
        self._absences: dict[str, int] = {}  # worker that the registry lacks: beats since it was last heard
        self._reachable = True
        self._placing = asyncio.Lock()

    def fingerprint(self, worker: WorkerReport | None = None) -> str:
        """Changes with whatever could change an answer: the weights, or the workers' arithmetic.

        It is that of new requests, or of a reply that `worker` has served.
        """
        kinds = self._kinds
        if worker and _kind(worker) not in kinds:
            kinds = [_kind(worker)]
        digest = hashlib.sha256("".join(kinds).encode()).hexdigest()
        return f"fp_{digest[:16]}"

    @property
    def reports(self) -> list[WorkerReport]:
        return [member.report for member in self.members]

    def ready_workers(self) -> set[str]:
        return {report.id for report in self.reports if report.state == "ready"}

    @property
    def problems(self) -> dict[str, str]:
        """Why a replica cannot start, a worker cannot load the weights that are wanted, or is faulty, by its name."""
        failed_starts = {failure.replica: failure.cause for failure in self.start_failures}
        faults = {report.id: report.fault for report in self.reports if report.fault}
        return failed_starts | self._load_errors() | faults

    @property
    def cache_epoch(self) -> int:
        """How often all cached KV has been dropped, after an audit or on request."""
        return max((report.cache_epoch for report in self.reports), default=0)

    @property
    def outage(self) -> str | None:
        """Why no worker serves, if that has lasted and waiting will not cure it."""
        return self._obstacle() if self._outage_beats > _OUTAGE_BEATS else None

    def want(self, weights_serial: int, is_asleep: bool = False) -> None:
        self.is_asleep = is_asleep
        if weights_serial != self.weights_serial:
            self.weights_serial = weights_serial
            self._weights = _AWAITED
            self._update_members()

    def is_listed(self, worker: str) -> bool:
        """Whether the registry brings its reports."""
        return self._reachable and worker not in self._absences

    def offers(self, needs: Needs) -> bool:
        """Whether some worker might do, without asking the registry. Also in an outage, for `place` to raise it."""
        if self.outage and not needs.avoid:
            return True
        return place(self.members, 1, 1, self.policy, self._with_default_weights(needs)) is not None

    async def refresh(self) -> None:
        """If the registry does not answer, the last snapshot stands."""
        try:
            snapshot = await self.registry.snapshot()
        except RegistryError as error:
            self._lost_registry(error)
            return
        listed = {member.report.id: member for member in snapshot}
        if not self._reachable:
            _log.info("The registry answers again")
        self._reachable = True
        self._absences = {worker: self._absences.get(worker, 0) for worker in self.known if worker not in listed}
        self.known |= listed
        self._update_members()

    async def refresh_start_failures(self) -> None:
        self.start_failures = await self.registry.failures()

    async def catch_up(self, work: Callable[[], Awaitable[None]]) -> None:
        """Read from the registry for somebody who waits for an answer. If it is slow or away, what is known stands."""
        if self._reachable:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_READ_SECONDS):
                    await work()

    def age(self) -> None:
        """Call this once a heartbeat."""
        if self._reachable:
            self._forget_departed()
        self.lost &= self.known.keys()
        self._update_members()
        self._outage_beats = self._outage_beats + 1 if self._obstacle() else 0

    def hear(self, report: WorkerReport, fingerprint: dict[str, str]) -> None:
        """Take in what a worker has said itself."""
        before = self.known.get(report.id)
        changed = not before or _standing(before.report) != _standing(report) or report.id in self.lost
        if not before:
            self.known[report.id] = Member(report)
            self._absences[report.id] = 0
        elif self.is_listed(report.id):
            before.report = report
        else:  # no registry will say that the claimed requests have arrived
            before.report = report
            before.forget_claims()
            self._absences[report.id] = 0
        if report.id in self.lost:
            _log.info("%s answers again", report.id)
            self.lost.remove(report.id)
        if report.model_fingerprint not in self._fingerprints:
            self._add_fingerprint(report, fingerprint)
        if changed:
            self._update_members()

    def lose(self, worker: str) -> None:
        self.lost.add(worker)
        self._update_members()

    async def place(self, attempt: str, record: Record, needs: Needs = _ANY) -> Placement | None:
        """Claim the best place, if there is one.

        Raises in an outage, but not for a request that only looks for a better worker than the one to `avoid`.
        """
        known = len(record.tokens)
        to_generate = 0 if record.pooling else record.prompt_length + (record.params.max_tokens or 0) - known
        if self._reachable and not self.members:
            await self.refresh()
        needs = self._with_default_weights(needs)
        keys = await self._keys(record, needs.weights or "")
        async with self._placing:
            for tried in range(1, _CLAIM_TRIES + 1):
                listed = await self._shortlist(keys, SHORTLISTED + len(needs.avoid) + len(self.lost))
                placement = place(listed, known, to_generate, self.policy, needs)
                if placement is None:  # the registry may have restarted empty
                    merged = {member.report.id: member for member in (*self.members, *listed)}
                    placement = place(merged.values(), known, to_generate, self.policy, needs)
                if placement is None and self.outage and not needs.avoid:
                    raise RequestError(f"No worker can serve. {self.outage}", status=503)
                if not placement:
                    return None
                if await self._claim(attempt, placement, insist=tried == _CLAIM_TRIES):
                    break
            return placement

    def _forget_departed(self) -> None:
        for worker in list(self._absences):
            self._absences[worker] += 1
            if self._absences[worker] > _GRACE_BEATS:
                del self._absences[worker]
                del self.known[worker]

    def _add_fingerprint(self, report: WorkerReport, fingerprint: dict[str, str]) -> None:
        """A second model is worth a warning, unless an operator has changed the weights."""
        usual = self._fingerprints.get(self._weights) or next(iter(self._fingerprints.values()), None)
        if usual and not (self.weights_serial or report.weights_serial):
            fields = differing_fields(usual, fingerprint)
            _log.warning("%s differs from other workers in %s, and shares nothing with them", report.id, fields)
        self._fingerprints[report.model_fingerprint] = fingerprint

    def _load_errors(self) -> dict[str, str]:
        errors = {}
        for report in self.reports:
            if report.weights_error:
                serial, cause = report.weights_error
                if serial == self.weights_serial:
                    errors[report.id] = cause
        return errors

    def _obstacle(self) -> str | None:
        """Why no worker serves or is about to."""
        errors = self._load_errors()
        if self.is_asleep:
            return None
        if any(report.state in ("ready", "loading") and report.id not in errors for report in self.reports):
            return None
        failed_starts = [failure.cause for failure in self.start_failures if failure.deployment != "ingress"]
        causes = [*errors.values(), *failed_starts]
        return causes[0] if causes else None

    def _with_default_weights(self, needs: Needs) -> Needs:
        if needs.weights:
            return needs
        return dataclasses.replace(needs, weights=self._weights, weights_serial=self.weights_serial)

    def _update_members(self) -> None:
        self.members = [member for worker, member in self.known.items() if worker not in self.lost]
        ready = [report for report in self.reports if _standing(report) == ("ready", self.weights_serial)]
        if not ready:
            return
        counts = Counter(report.model_fingerprint for report in ready)
        self._weights = max(counts, key=lambda weights: (counts[weights], weights == self._weights))
        self._kinds = sorted({_kind(report) for report in ready if report.model_fingerprint == self._weights})

    async def _keys(self, record: Record, weights: str) -> list[bytes]:
        keys: list[bytes] = []
        if record.params.prompt_logprobs is None or len(record.tokens) > record.prompt_length:  # else none is reused
            root = salted_key(root_key(weights), record.params.cache_salt, record.adapter)
            length = record.pooling.first if record.pooling else len(record.tokens) - 1
            for end in range(_HASHED_AT_ONCE, length, _HASHED_AT_ONCE):
                extend_keys(keys, root, record.tokens, end, self.policy.cache.block_size, record.images)
                await asyncio.sleep(0)
            extend_keys(keys, root, record.tokens, length, self.policy.cache.block_size, record.images)
        return [key[:KEY_BYTES] for key in keys]

    async def _shortlist(self, keys: list[bytes], each: int) -> list[Member]:
        try:
            if self._reachable:
                listed = await self.registry.shortlist(keys, each, self.policy.cache.state_groups > 0)
                return [member for member in listed if member.report.id not in self.lost]
        except RegistryError as error:
            self._lost_registry(error)
        return self.members

    async def _claim(self, attempt: str, placement: Placement, insist: bool) -> bool:
        claims = []
        for share in placement.shares:
            claims_seen = None if insist else share.member.claims_made
            claims.append(Claim(share.member.report.id, share.cost_ms, claims_seen, share.stream_tokens))
        try:
            if self._reachable and not await self.registry.claim(attempt, claims):
                return False
        except RegistryError as error:
            self._lost_registry(error)
        for share in placement.shares:
            share.member.add_claim(share.cost_ms, share.stream_tokens)
        return True

    def _lost_registry(self, error: RegistryError) -> None:
        if self._reachable:
            _log.warning("The registry does not answer, so placement goes by the workers' own reports: %s", error)
        self._reachable = False


def _kind(report: WorkerReport) -> str:
    return report.model_fingerprint + report.numerics_fingerprint


def _standing(report: WorkerReport) -> tuple[str, int]:
    return report.state, report.weights_serial
