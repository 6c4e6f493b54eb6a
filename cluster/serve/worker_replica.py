"""A worker as a replica of Ray Serve, and the actors that are its later ranks."""

import asyncio
import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from batonserve.cluster.serve.cards import Slot
from batonserve.cluster.serve.model_snapshot import ModelSnapshot
from batonserve.cluster.serve.replica_process import prepare_process, prepare_replica
from batonserve.cluster.serve.replica_spec import ReplicaSpec, use_card
from batonserve.cluster.serve.startup import Startup
from batonserve.engine.config import EngineConfig
from batonserve.errors import BatonError
from batonserve.messages import Reload, Role
from batonserve.router.control.desired_state import read_chosen_weights

if TYPE_CHECKING:
    from batonserve.engine.builder import OpenModel


@dataclass(frozen=True)
class _RankStart:
    """What the first rank tells the others."""

    replica_spec: ReplicaSpec
    role: Role
    snapshot: ModelSnapshot
    awaited: bool
    slot: Slot | None
    chosen_weights: Reload


class WorkerReplica:
    async def __init__(self, replica_spec: ReplicaSpec, role: Role, snapshot: ModelSnapshot, awaited: bool) -> None:  # type: ignore[misc]
        host = prepare_replica(replica_spec, role)
        from batonserve.cluster.worker.worker_loop import WorkerLoop

        slot = await asyncio.to_thread(replica_spec.claim_cards, role)
        card_share = use_card(slot, 0)
        registry = replica_spec.registry.connect()
        startup = Startup(role, snapshot, registry, awaited)

        async def prepare() -> tuple[EngineConfig, "OpenModel"]:
            engine_config = (await asyncio.to_thread(snapshot.config_here)).for_rank(role, 0)
            # A new cluster first loads its own weights, so that it has their hash and can go back to them.
            if engine_config.start_digest and not await startup.is_awaited():
                chosen = await read_chosen_weights(registry, engine_config.settings.model)
                if chosen and chosen.sleep:
                    raise BatonError("The cluster is asleep, and a trainer may be using the card.")
                engine_config = replace(engine_config, chosen_weights=chosen or Reload())
            startup.weights_serial = engine_config.chosen_weights.serial
            return engine_config, await asyncio.to_thread(_open, engine_config)

        engine_config, model = await startup.retry(prepare)
        self._ranks: list[Any] = []  # an actor lives as long as its handle
        start = _RankStart(replica_spec, role, snapshot, awaited, slot, engine_config.chosen_weights)
        spawn = functools.partial(self._spawn, start, ray.util.get_current_placement_group())
        async with startup.finishing():
            worker_loop = await asyncio.to_thread(WorkerLoop, engine_config, role, host, card_share, 0, spawn, model)
            await asyncio.to_thread(_hold_digests, snapshot, engine_config, model)
        await worker_loop.start(registry)
        self._worker_loop = worker_loop

    async def check_health(self) -> None:
        self._worker_loop.check_health()

    async def __del__(self) -> None:
        if worker_loop := vars(self).pop("_worker_loop", None):
            await worker_loop.stop()

    def _spawn(self, start: _RankStart, group: Any, invitation: Any) -> Callable[[], str | None]:
        bundle = PlacementGroupSchedulingStrategy(group, invitation.rank)
        resources = {"num_cpus": 0} | start.replica_spec.resources
        actor = ray.remote(LaterRank).options(scheduling_strategy=bundle, **resources).remote()
        self._ranks.append(actor)
        life = actor.live.remote(start, invitation).future()
        return lambda: str(life.exception()).strip().splitlines()[-1] if life.done() else None


class LaterRank:
    """It ends with the parallel group's first rank, which is the replica. So Serve replaces a group whole."""

    async def live(self, start: _RankStart, invitation: Any) -> None:
        host = prepare_process(start.replica_spec, "rank")
        card_share = use_card(start.slot, invitation.rank)
        from batonserve.cluster.distributed.follower import run_follower
        from batonserve.cluster.worker.worker_loop import WorkerLoop

        registry = start.replica_spec.registry.connect()
        startup = Startup(start.role, start.snapshot, registry, start.awaited)
        startup.weights_serial = start.chosen_weights.serial
        read_choice = functools.partial(read_chosen_weights, registry, start.replica_spec.settings.model)
        unchanged = None, await read_choice(), start.chosen_weights

        async def prepare() -> tuple[EngineConfig, "OpenModel"] | None:
            if await read_choice() not in unchanged:  # the first rank has yet to hear, so the group starts anew
                return None
            engine_config = (await asyncio.to_thread(start.snapshot.config_here)).for_rank(start.role, invitation.rank)
            engine_config = replace(engine_config, chosen_weights=start.chosen_weights)
            return engine_config, await asyncio.to_thread(_open, engine_config)

        if not (prepared := await startup.retry(prepare)):
            raise BatonError("Other weights were chosen while the parallel group was starting.")
        await startup.withdraw_failure()
        engine_config, model = prepared
        if engine_config.settings.data_parallel_size == 1:
            return await asyncio.to_thread(run_follower, engine_config, invitation, host, card_share, None, model)
        worker_loop = await asyncio.to_thread(
            WorkerLoop, engine_config, start.role, host, card_share, 0, invitation, model
        )
        await asyncio.to_thread(_hold_digests, start.snapshot, engine_config, model)
        await worker_loop.start(registry)
        await worker_loop.ended()


def _open(engine_config: EngineConfig) -> "OpenModel":
    from batonserve.engine.builder import open_model

    engine_config.check_host()
    return open_model(engine_config)


def _hold_digests(snapshot: ModelSnapshot, engine_config: EngineConfig, model: "OpenModel") -> None:
    """Only once they have loaded, so that a broken checkpoint can still be mended."""
    snapshot.hold_digests(engine_config.start_digest or model.weights.digest, model.drafter_digest)
