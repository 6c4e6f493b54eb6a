"""A worker as a replica of Ray Serve, and the actors that are its later ranks."""

import asyncio
import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from batonserve.cluster.serve.cards import Slot
from batonserve.cluster.serve.model_snapshot import Pin
from batonserve.cluster.serve.replica_process import prepare_process, prepare_replica
from batonserve.cluster.serve.replica_spec import Blueprint, use_card
from batonserve.cluster.serve.startup import Startup
from batonserve.engine.config import Plan
from batonserve.errors import BatonError
from batonserve.messages import Reload, Role
from batonserve.router.control.desired_state import read_chosen_weights

if TYPE_CHECKING:
    from batonserve.engine.builder import OpenModel


@dataclass(frozen=True)
class _GangStart:
    """What the first rank tells the others."""

    blueprint: Blueprint
    role: Role
    pin: Pin
    awaited: bool
    slot: Slot | None
    chosen_weights: Reload


class WorkerReplica:
    async def __init__(self, blueprint: Blueprint, role: Role, pin: Pin, awaited: bool) -> None:  # type: ignore[misc]
        host = prepare_replica(blueprint.environment)
        from batonserve.cluster.worker.worker_loop import Station

        slot = await asyncio.to_thread(blueprint.claim_cards, role)
        card_share = use_card(slot, 0)
        registry = blueprint.registry.connect()
        startup = Startup(role, pin, registry, awaited)

        async def prepare() -> tuple[Plan, "OpenModel"]:
            plan = (await asyncio.to_thread(pin.plan_here)).for_rank(role, 0)
            # A new cluster first loads its own weights, so that it has their hash and can go back to them.
            if plan.start_digest and not await startup.is_awaited():
                chosen = await read_chosen_weights(registry, plan.settings.model)
                plan = replace(plan, chosen_weights=chosen or Reload())
            startup.weights_serial = plan.chosen_weights.serial
            return plan, await asyncio.to_thread(_open, plan)

        plan, model = await startup.retry(prepare)
        self._ranks: list[Any] = []  # an actor lives as long as its handle
        start = _GangStart(blueprint, role, pin, awaited, slot, plan.chosen_weights)
        spawn = functools.partial(self._spawn, start, ray.util.get_current_placement_group())
        async with startup.finishing():
            station = await asyncio.to_thread(Station, plan, role, host, card_share, 0, spawn, model)
            await asyncio.to_thread(_hold_digests, pin, plan, model)
        await station.start(registry)
        self._station = station

    async def check_health(self) -> None:
        self._station.check_health()

    async def __del__(self) -> None:
        if station := vars(self).pop("_station", None):
            await station.stop()

    def _spawn(self, start: _GangStart, group: Any, invitation: Any) -> Callable[[], str | None]:
        bundle = PlacementGroupSchedulingStrategy(group, invitation.rank)
        resources = {"num_cpus": 0} | start.blueprint.resources
        actor = ray.remote(LaterRank).options(scheduling_strategy=bundle, **resources).remote()
        self._ranks.append(actor)
        life = actor.live.remote(start, invitation).future()
        return lambda: str(life.exception()).strip().splitlines()[-1] if life.done() else None


class LaterRank:
    """It ends with the gang's first rank, which is the replica. So Serve replaces a gang whole."""

    async def live(self, start: _GangStart, invitation: Any) -> None:
        host = prepare_process(start.blueprint.environment)
        card_share = use_card(start.slot, invitation.rank)
        from batonserve.cluster.distributed.follower import run_follower
        from batonserve.cluster.worker.worker_loop import Station

        registry = start.blueprint.registry.connect()
        startup = Startup(start.role, start.pin, registry, start.awaited)
        startup.weights_serial = start.chosen_weights.serial
        read_choice = functools.partial(read_chosen_weights, registry, start.blueprint.settings.model)
        unchanged = None, await read_choice(), start.chosen_weights

        async def prepare() -> tuple[Plan, "OpenModel"] | None:
            if await read_choice() not in unchanged:  # the first rank has yet to hear, so the gang starts anew
                return None
            plan = (await asyncio.to_thread(start.pin.plan_here)).for_rank(start.role, invitation.rank)
            plan = replace(plan, chosen_weights=start.chosen_weights)
            return plan, await asyncio.to_thread(_open, plan)

        if not (prepared := await startup.retry(prepare)):
            raise BatonError("Other weights were chosen while the gang was starting.")
        await startup.withdraw_failure()
        plan, model = prepared
        if plan.settings.data_parallel_size == 1:
            return await asyncio.to_thread(run_follower, plan, invitation, host, card_share, None, model)
        station = await asyncio.to_thread(Station, plan, start.role, host, card_share, 0, invitation, model)
        await asyncio.to_thread(_hold_digests, start.pin, plan, model)
        await station.start(registry)
        await station.ended()


def _open(plan: Plan) -> "OpenModel":
    from batonserve.engine.builder import open_model

    plan.check_host()
    return open_model(plan)


def _hold_digests(pin: Pin, plan: Plan, model: "OpenModel") -> None:
    """Only once they have loaded, so that a broken checkpoint can still be mended."""
    draft = model.draft.weights.digest if model.draft else None
    pin.hold_digests(plan.start_digest or model.weights.digest, draft)
