"""What every replica is given, and the share of this machine that each gets."""

import math
import os
from dataclasses import dataclass, field
from typing import Any

from batonserve.cluster.actor_registry import ActorRegistry
from batonserve.engine.plan import Plan, make_plan
from batonserve.messages import Role
from batonserve.router.redis_registry import RedisRegistry
from batonserve.router.registry import Registry
from batonserve.router.roles import ROLES, Capacity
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
class Blueprint:
    """What every replica is given."""

    settings: Settings
    registry: RegistryAddress
    resources: dict[str, float]
    """That Ray reserves for each rank of a worker."""
    capacity: Capacity
    plan: Plan | None = None
    """Without one, each node fetches the model for itself."""
    environment: dict[str, str] = field(default_factory=dict)

    @property
    def card_share(self) -> float:
        return self.resources.get("num_gpus", 0)

    def bundles(self, role: Role) -> dict[str, Any]:
        """Serve's options for a placement group with a bundle for each rank. A bundle must reserve something."""
        bundle = {"CPU": self.resources.get("num_cpus", 0.001)} | ({"GPU": self.card_share} if self.card_share else {})
        ranks = self.settings.ranks(role)
        return {"placement_group_bundles": [bundle] * ranks, "placement_group_strategy": "PACK"} if ranks > 1 else {}

    def plan_here(self, weights: bool) -> Plan:
        return self.plan or make_plan(self.settings, int("num_gpus" in self.resources), weights)


def local_blueprint(plan: Plan, registry: RegistryAddress) -> Blueprint:
    """Workers reserve no CPU, so that they fit on a small machine. Cards are divided for the most that are allowed."""
    scaling = plan.settings.live()
    sizes = [plan.settings.ranks(role) for role in ROLES if role == "decode" or scaling.prefill.max_replicas]
    sharers = math.ceil(scaling.most_workers * max(sizes) / plan.gpus) if plan.gpus else 0
    resources = {"num_gpus": math.floor(1e4 / sharers) / 1e4} if sharers else {}
    capacity = Capacity(sharers * plan.gpus // max(sizes) or None, 1 if scaling.ingress.max_replicas == 1 else None)
    return Blueprint(plan.settings, registry, resources, capacity, plan, {"HOME": os.path.expanduser("~")})
