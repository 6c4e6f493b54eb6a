"""An ingress's part in controlling the cluster. Each takes operators' edits, and keeps in step with the registry."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable, Sequence

import msgspec

from batonserve.errors import BatonError, RequestError
from batonserve.messages import Reload, Role, WorkerReport, encode
from batonserve.router.control import weight_rollout
from batonserve.router.control.desired_state import DesiredState, ReplicaTargets, agree
from batonserve.router.control.leader import Leader, Replicas
from batonserve.router.control.role_assignment import Capacity
from batonserve.router.control.tenants import Tenants
from batonserve.router.dispatch.aborts import Aborts
from batonserve.router.dispatch.dispatcher import Dispatcher
from batonserve.router.observability.latency import LatencyTracker, TimelineSink
from batonserve.router.registry.ingress_report import IngressReport
from batonserve.router.registry.interface import RegistryError
from batonserve.scaling import Scaling
from batonserve.settings import Settings

_SYNC_SECONDS = 0.4
_MIN_SYNC_SECONDS = 0.05
"""Between two syncs, even if another ingress waits for the second."""
_ROLE_SECONDS = 10
_ROLE_POLL_SECONDS = 0.05
_log = logging.getLogger(__name__)

Revise = Callable[[DesiredState], DesiredState]
"""Gives the desired state's next revision, or the same object to change nothing. It may be called more than once."""


class Controller:
    def __init__(
        self,
        dispatcher: Dispatcher,
        replicas: Replicas,
        capacity: Capacity,
        settings: Settings,
        sinks: Sequence[TimelineSink] = (),
    ) -> None:
        self.dispatcher = dispatcher
        self.model = settings.model
        self.latency = LatencyTracker(dispatcher.state, sinks)
        self.aborts = Aborts(dispatcher.state.report, settings.secret if settings.cluster_secret else b"")
        self.tenants = Tenants(settings, dispatcher.state.report)
        self.desired = DesiredState(settings={}, declared={})
        self.targets = ReplicaTargets(wanted=settings.replicas)
        self.refusal: str | None = None
        """Why the Serve config's latest live settings were not taken."""
        self._ingress = dispatcher.state
        self._fleet = dispatcher.fleet
        self._registry = dispatcher.fleet.registry
        self._replicas = replicas
        self._capacity = capacity
        self._settings = settings
        self._other_ingresses: list[IngressReport] = []
        self._is_leader = False
        self._has_warned = False  # of the registry's present failure
        self._pending_config: Scaling | None = None  # declared, and not yet in the desired state
        self._sync_lock = asyncio.Lock()
        self._synced = asyncio.Event()
        self._tasks: list[asyncio.Task[None]] = []

    @property
    def workers(self) -> list[WorkerReport]:
        return sorted(self._fleet.reports, key=lambda report: report.id)

    @property
    def ingresses(self) -> list[IngressReport]:
        """This one is the first."""
        return [self._ingress.report, *self._other_ingresses]

    @property
    def problems(self) -> dict[str, str]:
        """By the replica's name."""
        of_ingresses = {report.id: f"{report.problem} {report.dispute}".strip() for report in self.ingresses}
        return self._fleet.problems | {name: problem for name, problem in of_ingresses.items() if problem}

    @property
    def weights(self) -> Reload:
        return self.desired.weights_of(self.model)

    @property
    def served_weights(self) -> Reload:
        """A choice that was made for another start is void."""
        meanings = [self.weights.for_start(worker.start_digest) for worker in self.workers]
        return meanings[0] if meanings and self.weights not in meanings else self.weights

    def declare(self, user_config: object) -> None:
        """Take in the Serve config's live settings. The first call starts the background loops."""
        try:
            self._pending_config = self._capacity.check(self._settings.live(user_config))
            self.refusal = None
        except BatonError as error:  # raising it would make Serve replace the ingress
            self.refusal = f"The Serve config's user_config was refused, and nothing has changed. {error}"
            _log.error("%s", self.refusal)
        if not self._tasks:
            self._start(self._pending_config or self._settings.live())

    def close(self) -> None:
        for task in self._tasks:
            task.cancel()

    def _start(self, scaling: Scaling) -> None:
        settings = scaling.flat()
        self.desired = DesiredState(settings=settings, declared=settings)
        self._tasks.append(self.dispatcher.tasks.start(self._keep_in_sync()))
        self._tasks.append(self.dispatcher.tasks.start(self._lead()))
        if path := self._settings.api_keys_file:
            self._tasks.append(self.dispatcher.tasks.start(self.tenants.follow_file(path)))

    # Operators' changes

    async def ask(self, revise: Revise) -> None:
        """Change the desired state for a client, to whom any failure is told."""
        try:
            await self._sync(revise)
        except RegistryError as error:
            raise RequestError(f"The registry cannot take the change: {error}.", status=503) from None
        except RequestError:
            raise
        except BatonError as error:
            raise RequestError(str(error)) from None

    async def edit(self, changes: object) -> None:
        def revise(desired: DesiredState) -> DesiredState:
            scaling = self._capacity.check(desired.scaling.edited(changes))
            return desired.with_scaling(scaling, "An operator")

        await self.ask(revise)

    async def move(self, name: str, role: Role) -> WorkerReport:
        """Give one worker a role, and wait until it has taken it."""
        worker = await self.dispatcher.workers.find(name)
        if worker.state != "ready":
            raise RequestError(f"{name} is {worker.state}.", status=409)
        if worker.rank:
            raise RequestError(f"{name} has the role of its parallel group's rank 0. Name that one.", status=409)
        if worker.role != role:
            await self.ask(lambda desired: desired.with_move(name, role, self.targets))
        return await self._wait_for_role(name, role)

    async def _wait_for_role(self, name: str, role: Role) -> WorkerReport:
        deadline = time.monotonic() + _ROLE_SECONDS
        while True:
            worker = await self.dispatcher.workers.find(name)
            if worker.role == role:
                return worker
            if time.monotonic() > deadline:
                raise RequestError(f"The ratio has changed, but {name} has not answered yet.", status=503)
            await asyncio.sleep(_ROLE_POLL_SECONDS)

    # Keeping in step with the registry

    async def sync(self) -> None:
        """Sync with the registry. If it does not answer, what was last heard stands."""
        try:
            await self._sync(lambda desired: desired)
            self._has_warned = False
        except (RegistryError, BatonError) as error:
            if not self._has_warned:
                _log.warning("Nothing is scaled while the registry cannot be used: %s", error)
            self._has_warned = True

    async def _keep_in_sync(self) -> None:
        while True:
            self.aborts.news.clear()
            await self.sync()
            await asyncio.sleep(_MIN_SYNC_SECONDS)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_SYNC_SECONDS - _MIN_SYNC_SECONDS):
                    await self.aborts.news.wait()

    async def _sync(self, revise: Revise) -> None:
        async with self._sync_lock:
            leader = await self._exchange_reports()
            self.aborts.hear(self._other_ingresses)
            self.tenants.hear(self._other_ingresses, time.monotonic())
            self.targets = await agree(self._registry, self.targets)
            await self._store_pending_config()
            await self._revise_desired_state(lambda desired: revise(self._recall_order(desired)))
            self._ingress.scaling = self.desired.scaling
            self._is_leader = leader == self._ingress.report.id
            self._fleet.want(self.weights.serial, is_asleep=bool(self.weights.sleep))
            self.dispatcher.interrupt_older_answers(self.weights.mode)
            await self._fleet.refresh_start_failures()
        self._synced.set()

    async def _exchange_reports(self) -> str:
        """Publish this ingress's report, and read the others'. Gives the ingress that leads."""
        own = self._ingress.report
        own.weights_serial = self._fleet.weights_serial
        own.older_answers = self.dispatcher.older_answers()
        own.desired_revision = self.desired.revision
        leader, encoded = await self._registry.attend(own.id, encode(own))
        reports = [msgspec.msgpack.decode(report, type=IngressReport) for report in encoded]
        self._other_ingresses = [report for report in reports if report.id != own.id]
        return leader

    def _recall_order(self, desired: DesiredState) -> DesiredState:
        return weight_rollout.recall_order(desired, self.model, self._fleet.reports)

    async def _store_pending_config(self) -> None:
        config = self._pending_config
        if not config:
            return
        await self._revise_desired_state(lambda desired: desired.redeclared(config))
        if self._pending_config is config:  # or a later one was declared meanwhile
            self._pending_config = None

    async def _revise_desired_state(self, revise: Revise) -> None:
        """Compare and swap: again and again, until no other ingress has got in between."""
        self.desired = await agree(self._registry, self.desired)
        while True:
            revised = revise(self.desired)
            if revised is self.desired:
                return
            self.desired = await agree(self._registry, revised)
            if self.desired == revised:
                return

    # Leading

    async def _lead(self) -> None:
        """A step after each sync. It is a loop of its own, because Serve may be slow to answer."""
        while True:
            leader = Leader(self.dispatcher.workers, self._replicas, self._capacity)
            while await self._leads_after_next_sync():
                try:
                    await self._reconcile(leader)
                except RegistryError as error:
                    _log.warning("The autoscaler's decisions have not gone through: %s", error)

    async def _leads_after_next_sync(self) -> bool:
        await self._synced.wait()
        self._synced.clear()
        return self._is_leader

    async def _reconcile(self, leader: Leader) -> None:
        """Decide what is wanted and store that. Then bring the weights, the roles and the replicas to it."""
        requested_roles = self.desired.moves_after(self.targets.desired_revision)
        targets = leader.decide(self.desired, self.targets, self._ingress.scaling, self.workers, self.ingresses)
        if targets:
            async with self._sync_lock:
                self.targets = await agree(self._registry, targets)
        if self._recall_order(self.desired) is self.desired:  # or the next sync does that first
            weight_rollout.reload_workers(self.dispatcher.workers, self.weights, self.workers, self.ingresses)
        first_ranks = [worker for worker in self.workers if not worker.rank]  # the other ranks follow them
        leader.assign_roles(first_ranks, self.targets.wanted, requested_roles)
        current = await leader.replica_counts()
        await leader.scale(current, first_ranks, self.targets.wanted)
