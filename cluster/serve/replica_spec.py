"""What every replica is given, and the share of this machine that each gets."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import ray

from batonserve.cluster.serve.actor_registry import ActorRegistry
from batonserve.cluster.serve.card_locks import claim_slot
from batonserve.cluster.serve.cards import Slot, assign_cards, most_of_each, most_ranks, worker_sizes
from batonserve.engine.config import EngineConfig, make_engine_config
from batonserve.messages import ROLES, Role
from batonserve.router.control.role_assignment import Capacity
from batonserve.router.registry.interface import Registry
from batonserve.router.registry.redis_registry import RedisRegistry
from batonserve.settings import Settings


@dataclass(frozen=True)
class RegistryAddress:
    """A Redis URL and topic, or else the actor that holds the registry in memory."""

    url: str | None
    topic: str
    ttl: float
    actor: Any = None
    lasting: bool = False
    """Whether a later cluster may have this topic, and so want its live settings."""

    def connect(self) -> Registry:
        if self.url:
            return RedisRegistry(self.url, self.topic, self.ttl, lasting=self.lasting)
        return ActorRegistry(self.actor)


@dataclass(frozen=True)
class ReplicaSpec:
    """What every replica is given."""

    settings: Settings
    registry: RegistryAddress
    resources: dict[str, float]
    """That Ray reserves for each rank of a worker."""
    capacity: Capacity
    engine_config: EngineConfig | None = None
    """Without one, each node fetches the model for itself."""
    environment: dict[str, str] = field(default_factory=dict)
    slots: tuple[Slot, ...] = ()
    """Where workers share cards. Otherwise Ray gives each rank a whole one."""

    def claim_cards(self, role: Role) -> Slot | None:
        """In a worker's first rank. It may wait for another worker to leave."""
        if not self.slots:
            return None
        return claim_slot(Path(ray.get_runtime_context().get_temp_dir()), self.slots, self.settings.ranks(role))

    def bundles(self, role: Role) -> dict[str, Any]:
        """Serve's options for a placement group with a bundle for each rank. A bundle must reserve something."""
        bundle = {"CPU": self.resources.get("num_cpus", 0.001)}
        if "num_gpus" in self.resources:
            bundle["GPU"] = self.resources["num_gpus"]
        ranks = self.settings.ranks(role)
        return {"placement_group_bundles": [bundle] * ranks, "placement_group_strategy": "PACK"} if ranks > 1 else {}

    def config_here(self, weights: bool) -> EngineConfig:
        return self.engine_config or make_engine_config(self.settings, int("num_gpus" in self.resources), weights)


def use_card(slot: Slot | None, rank: int) -> float:
    """In each rank, before it touches CUDA. Gives the fraction of the card's memory that is this rank's."""
    if slot is None:
        return 1.0
    os.environ["CUDA_VISIBLE_DEVICES"] = slot[rank].card
    return slot[rank].fraction


def local_replica_spec(engine_config: EngineConfig, registry: RegistryAddress) -> ReplicaSpec:
    """Workers reserve no CPU, so that they fit on a small machine. Cards are divided for the most that are allowed."""
    settings = engine_config.settings
    resources: dict[str, float] = {}
    slots: tuple[Slot, ...] = ()
    if most_ranks(settings) <= engine_config.gpus:
        resources = {"num_gpus": 1.0}
    elif engine_config.gpus:
        slots = assign_cards(worker_sizes(settings), _card_names(engine_config.gpus))
    environment = {"HOME": os.path.expanduser("~")}
    return ReplicaSpec(
        settings, registry, resources, _capacity(settings, engine_config.gpus), engine_config, environment, slots
    )


def _capacity(settings: Settings, cards: int) -> Capacity:
    """Cards that are left over are room for bounds that are raised later."""
    scaling = settings.live()
    ingresses = 1 if scaling.ingress.max_replicas == 1 else None
    if not cards:
        return Capacity(None, ingresses)
    sizes = {settings.ranks(role) for role in ROLES}
    spare = max(cards - most_ranks(settings), 0) // max(sizes)
    homes = {role: most + spare for role, most in most_of_each(settings).items()} if len(sizes) > 1 else None
    return Capacity(scaling.most_workers + spare, ingresses, homes)


def _card_names(count: int) -> list[str]:
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return [name.strip() for name in visible.split(",")[:count]] if visible else list(map(str, range(count)))
