"""A worker as a replica of Ray Serve, and the actors that are its later ranks."""

import asyncio
import functools
from collections.abc import Callable
from typing import Any

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from batonserve.cluster.blueprint import Blueprint, use_card
from batonserve.cluster.cards import Slot
from batonserve.cluster.replica_process import prepare_process, prepare_replica
from batonserve.messages import Role


class WorkerReplica:
    async def __init__(self, blueprint: Blueprint, role: Role) -> None:  # type: ignore[misc]
        host = prepare_replica(blueprint.environment)
        from batonserve.cluster.station import Station

        plan = (await asyncio.to_thread(blueprint.plan_here, True)).for_rank(role, 0)
        slot = await asyncio.to_thread(blueprint.claim_cards, role)
        card_share = use_card(slot, 0)
        self._ranks: list[Any] = []  # an actor lives as long as its handle
        spawn = functools.partial(self._spawn, blueprint, role, slot, ray.util.get_current_placement_group())
        station = await asyncio.to_thread(Station, plan, role, host, card_share, 0, spawn)
        await station.start(blueprint.registry.connect())
        self._station = station

    async def check_health(self) -> None:
        self._station.check_health()

    async def __del__(self) -> None:
        if station := vars(self).pop("_station", None):
            await station.stop()

    def _spawn(
        self, blueprint: Blueprint, role: Role, slot: Slot | None, group: Any, invitation: Any
    ) -> Callable[[], str | None]:
        bundle = PlacementGroupSchedulingStrategy(group, invitation.rank)
        actor = (
            ray.remote(LaterRank).options(scheduling_strategy=bundle, **{"num_cpus": 0} | blueprint.resources).remote()
        )
        self._ranks.append(actor)
        life = actor.live.remote(blueprint, role, slot, invitation).future()
        return lambda: str(life.exception()).strip().splitlines()[-1] if life.done() else None


class LaterRank:
    """It ends with the gang's first rank, which is the replica. So Serve replaces a gang whole."""

    async def live(self, blueprint: Blueprint, role: Role, slot: Slot | None, invitation: Any) -> None:
        host = prepare_process(blueprint.environment)
        card_share = use_card(slot, invitation.rank)
        from batonserve.cluster.follower import run_follower
        from batonserve.cluster.station import Station

        plan = (await asyncio.to_thread(blueprint.plan_here, True)).for_rank(role, invitation.rank)
        if plan.settings.data_parallel_size == 1:
            return await asyncio.to_thread(run_follower, plan, invitation, host, card_share)
        station = await asyncio.to_thread(Station, plan, role, host, card_share, 0, invitation)
        await station.start(blueprint.registry.connect())
        await station.ended()
