"""An ingress's part in steering the cluster. Each takes operators' edits; the one that leads also plans."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable
from typing import Protocol

import msgspec

from batonserve.errors import BatonError, RequestError
from batonserve.messages import Assign, Reload, Role, WorkerReport, encode
from batonserve.router import rollout
from batonserve.router.aborts import Aborts
from batonserve.router.dispatch import Dispatcher
from batonserve.router.goal import Decision, Goal, Orders, agree
from batonserve.router.meter import Meter
from batonserve.router.planner import Planner
from batonserve.router.readings import IngressReport
from batonserve.router.registry import RegistryError
from batonserve.router.roles import ROLES, Capacity, Counts, house, other, relabel
from batonserve.scaling import DEPLOYMENTS, Scaling
from batonserve.settings import Settings

_BEAT_SECONDS = 0.4
_HURRIED_BEAT_SECONDS = 0.05
_DECISIONS_KEPT = 50
_ROLE_SECONDS = 10
_log = logging.getLogger(__name__)


class Replicas(Protocol):
    """Each deployment's count, as Serve's policy is to give it."""

    async def read(self) -> Counts: ...

    async def write(self, counts: Counts) -> None: ...


class Steward:
    def __init__(self, dispatcher: Dispatcher, replicas: Replicas, capacity: Capacity, settings: Settings) -> None:
        self.dispatcher = dispatcher
        self.meter = Meter()
        self.aborts = Aborts(self.meter.report, settings.secret if settings.cluster_secret else b"")
        dispatcher.triage.report = self.meter.report
        self.goal = Goal(settings={}, declared={})
        self.orders = Orders(wanted=settings.replicas)
        self.refusal: str | None = None
        self._registry = dispatcher.fleet.registry
        self._replicas = replicas
        self._capacity = capacity
        self._settings = settings
        self._others: list[IngressReport] = []
        self._leading = False
        self._complaint = ""
        self._declared: Scaling | None = None
        self._conferring = asyncio.Lock()
        self._conferred = asyncio.Event()
        self._tasks: list[asyncio.Task[None]] = []

    @property
    def workers(self) -> list[WorkerReport]:
        return sorted((member.report for member in self.dispatcher.fleet.members), key=lambda report: report.id)

    @property
    def ingresses(self) -> list[IngressReport]:
        return [self.meter.report, *self._others]

    @property
    def weights(self) -> Reload:
        return self._weights(self.goal)

    @property
    def weights_folder(self) -> str | None:
        """The one that is served in place of the start's. A choice that was made for another start is void."""
        chosen = self.weights
        workers = self.workers
        is_void = workers and not any(chosen.for_start(worker.start_digest).folder for worker in workers)
        return None if is_void else chosen.folder

    def declare(self, user_config: object) -> None:
        """Take in the Serve config's live settings. The first call starts the steward."""
        try:
            self._declared, self.refusal = self._capacity.check(self._settings.live(user_config)), None
        except BatonError as error:  # raising it would make Serve replace the ingress
            self.refusal = f"The Serve config's user_config was refused, and nothing has changed. {error}"
            _log.error("%s", self.refusal)
        if not self._tasks:
            first = (self._declared or self._settings.live()).flat()
            self.goal = Goal(settings=first, declared=first)
            self._tasks = [self.dispatcher.tasks.start(loop) for loop in (self._attend(), self._lead())]

    def close(self) -> None:
        for task in self._tasks:
            task.cancel()

    async def confer(self) -> None:
        """If the registry does not answer, what was last heard stands."""
        try:
            await self._confer(lambda goal: goal)
            self._complaint = ""
        except (RegistryError, BatonError) as error:
            if not self._complaint:
                _log.warning("Nothing is scaled while the registry cannot be used: %s", error)
            self._complaint = str(error)

    async def edit(self, changes: object) -> None:
        await self.ask(lambda goal: goal.edited(self._capacity.check(goal.scaling.edited(changes)), "An operator"))

    async def update_weights(self, folder: str | None, seconds: float) -> None:
        """None stands for the weights of the start. After a failure, the cluster goes back to those that it had."""
        checked = await rollout.check_weights(self.dispatcher, folder, seconds)
        before = ours = Reload()

        def forward(goal: Goal) -> Goal:
            nonlocal before, ours
            before = self._weights(goal)
            ours = msgspec.structs.replace(checked, serial=goal.revision + 1)
            return self._with_weights(goal, ours, "An operator changed the weights")

        def back(goal: Goal) -> Goal:
            return (
                self._with_weights(goal, before, "A change of weights failed") if self._weights(goal) == ours else goal
            )

        await self.ask(forward)
        try:
            await rollout.await_loaded(self.dispatcher, ours.serial, seconds)
        except RequestError:
            await self.ask(back)
            raise

    async def move(self, name: str, role: Role) -> WorkerReport:
        """Relabel one worker. A pool of a fixed size gets the new size; one that autoscales must have room for it."""
        worker = await self.dispatcher.find(name)
        if worker.state != "ready":
            raise RequestError(f"{name} is {worker.state}.", status=409)
        if worker.rank:
            raise RequestError(f"{name} has the role of its gang's rank 0. Name that one.", status=409)

        def shifted(goal: Goal) -> Goal:
            scaling, changes = goal.scaling, {}
            for pool, step in ((role, 1), (other(role), -1)):
                bounds = scaling.bounds(pool)
                if bounds.min_replicas == bounds.max_replicas:
                    changes[pool] = dict.fromkeys(("min_replicas", "max_replicas"), bounds.min_replicas + step)
                elif bounds.clamp(count := self.orders.wanted[pool] + step) != count:
                    raise BatonError(f"That would take {pool} to {count} workers, which is outside its bounds.")
            moves = {named: move for named, move in goal.moves.items() if move[1] > self.orders.goal}
            moves[name] = role, goal.revision + 1
            return goal.edited(scaling.edited(changes), "", moves=moves, cause=f"An operator moved {name} to {role}")

        if worker.role != role:
            await self.ask(shifted)
        deadline = time.monotonic() + _ROLE_SECONDS
        while (worker := await self.dispatcher.find(name)).role != role:
            if time.monotonic() > deadline:
                raise RequestError(f"The ratio has changed, but {name} has not answered yet.", status=503)
            await asyncio.sleep(0.05)
        return worker

    def _weights(self, goal: Goal) -> Reload:
        return goal.weights.get(self._settings.model, Reload())

    def _with_weights(self, goal: Goal, weights: Reload, cause: str) -> Goal:
        return goal.edited(goal.scaling, "", weights={self._settings.model: weights}, cause=cause)

    async def ask(self, revise: Callable[[Goal], Goal]) -> None:
        try:
            await self._confer(revise)
        except RegistryError as error:
            raise RequestError(f"The registry cannot take the change: {error}.", status=503) from None
        except RequestError:
            raise
        except BatonError as error:
            raise RequestError(str(error)) from None

    async def _confer(self, revise: Callable[[Goal], Goal]) -> None:
        async with self._conferring:
            own, fleet = self.meter.report, self.dispatcher.fleet
            own.weights_serial, own.older_answers = fleet.weights_serial, self.dispatcher.older_answers()
            own.goal = self.goal.revision
            leader, reports = await self._registry.attend(own.id, encode(own))
            everyone = (msgspec.msgpack.decode(report, type=IngressReport) for report in reports)
            self._others = [report for report in everyone if report.id != own.id]
            self.aborts.hear(self._others)
            self.orders = await agree(self._registry, self.orders)
            if declared := self._declared:
                await self._revise(lambda goal: goal.redeclared(declared))
                self._declared = None if self._declared is declared else self._declared
            await self._revise(revise)
            self.meter.scaling = self.dispatcher.triage.scaling = self.goal.scaling
            self._leading = leader == own.id
            fleet.want(self.weights.serial)
            fleet.start_failures = await self._registry.failures()
        self._conferred.set()

    async def _revise(self, revise: Callable[[Goal], Goal]) -> None:
        """Again and again, until no other ingress has got in between."""
        self.goal = await agree(self._registry, self.goal)
        while (revised := revise(self.goal)) is not self.goal:
            self.goal = await agree(self._registry, revised)
            if self.goal == revised:
                return

    async def _attend(self) -> None:
        while True:
            self.aborts.news.clear()
            await self.confer()
            await asyncio.sleep(_HURRIED_BEAT_SECONDS)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_BEAT_SECONDS - _HURRIED_BEAT_SECONDS):
                    await self.aborts.news.wait()

    async def _lead(self) -> None:
        """Apart from `_attend`, because Serve may be slow to answer."""
        planner, labels, replicas = Planner(), dict[str, Role](), None
        while True:
            await self._conferred.wait()
            self._conferred.clear()
            if not self._leading:
                planner, labels, replicas = Planner(), {}, None
                continue
            try:
                labels |= await self._order(planner)
                rollout.lead(self.dispatcher, self.weights, self.workers, self.ingresses)
                workers = [worker for worker in self.workers if not worker.rank]  # a gang follows its first rank
                labels = relabel(workers, self.orders.wanted, labels)
                for worker in workers:
                    if labels.get(worker.id, worker.role) != worker.role:
                        self.dispatcher.tell(worker, Assign(labels[worker.id]))
                before = replicas or await self._replicas.read()
                if (after := house(before, workers, self.orders.wanted, labels, self._capacity.homes)) != before:
                    await self._replicas.write(after)
                replicas = after
            except RegistryError as error:
                _log.warning("The planner's orders have not gone through: %s", error)

    async def _order(self, planner: Planner) -> dict[str, Role]:
        """Decide what is wanted, and give the workers that operators have named."""
        goal, orders, scaling = self.goal, self.orders, self.meter.scaling
        named = {name: role for name, (role, revision) in goal.moves.items() if revision > orders.goal}
        wanted, reason = dict(orders.wanted), goal.cause if goal.revision != orders.goal else ""
        for role in ROLES:
            wanted[role] += sum(1 if new == role else -1 for new in named.values())
        wanted = scaling.within(wanted)
        if not reason and (planned := planner.plan(time.monotonic(), scaling, wanted, self.workers, self.ingresses)):
            wanted, reason = planned
        if reason or wanted != orders.wanted:
            decision = Decision(time.time(), wanted, reason or "The bounds")
            _log.info("%s: %d prefill, %d decode, %d ingress", decision.reason, *(wanted[d] for d in DEPLOYMENTS))
            decisions = (*orders.decisions, decision)[-_DECISIONS_KEPT:]
            fresh = Orders(revision=orders.revision + 1, wanted=wanted, goal=goal.revision, decisions=decisions)
            async with self._conferring:
                self.orders = await agree(self._registry, fresh)
        return named
