"""The Ray Serve application: the deployments `ingress`, `prefill` and `decode`.

Serve starts, watches and replaces the replicas. Requests reach workers over their own channels, never by a handle.
"""

import asyncio
import functools
import logging
import os
import socket
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import ray
from ray import serve
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from batonserve.cluster.actor_registry import ActorRegistry
from batonserve.cluster.policy import ServeReplicas
from batonserve.engine.plan import Plan, make_plan
from batonserve.messages import Role
from batonserve.router.redis_registry import RedisRegistry
from batonserve.router.registry import Registry
from batonserve.router.roles import ROLES, Capacity
from batonserve.scaling import MOST_REPLICAS
from batonserve.settings import Settings

_INGRESS_DRAIN_SECONDS = 600
"""A stream cannot move to another ingress, so one that is being stopped gets this long to finish its own."""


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


class WorkerReplica:
    async def __init__(self, blueprint: Blueprint, role: Role) -> None:  # type: ignore[misc]
        host = _prepare_replica(blueprint.environment)
        from batonserve.cluster.station import Station

        plan = (await asyncio.to_thread(blueprint.plan_here, True)).for_rank(role, 0)
        self._ranks: list[Any] = []  # an actor lives as long as its handle
        spawn = functools.partial(self._spawn, blueprint, role, ray.util.get_current_placement_group())
        station = await asyncio.to_thread(Station, plan, role, host, blueprint.card_share, 0, spawn)
        await station.start(blueprint.registry.connect())
        self._station = station

    async def check_health(self) -> None:
        self._station.check_health()

    async def __del__(self) -> None:
        if station := vars(self).pop("_station", None):
            await station.stop()

    def _spawn(self, blueprint: Blueprint, role: Role, group: Any, invitation: Any) -> Callable[[], str | None]:
        bundle = PlacementGroupSchedulingStrategy(group, invitation.rank)
        actor = (
            ray.remote(LaterRank).options(scheduling_strategy=bundle, **{"num_cpus": 0} | blueprint.resources).remote()
        )
        self._ranks.append(actor)
        life = actor.live.remote(blueprint, role, invitation).future()
        return lambda: str(life.exception()).strip().splitlines()[-1] if life.done() else None


class LaterRank:
    """It ends with the gang's first rank, which is the replica. So Serve replaces a gang whole."""

    async def live(self, blueprint: Blueprint, role: Role, invitation: Any) -> None:
        host = _prepare_process(blueprint.environment)
        from batonserve.cluster.follower import run_follower
        from batonserve.cluster.station import Station

        plan = (await asyncio.to_thread(blueprint.plan_here, True)).for_rank(role, invitation.rank)
        if plan.settings.data_parallel_size == 1:
            return await asyncio.to_thread(run_follower, plan, invitation, host, blueprint.card_share)
        station = await asyncio.to_thread(Station, plan, role, host, blueprint.card_share, 0, invitation)
        await station.start(blueprint.registry.connect())
        await station.ended()


class IngressReplica:
    async def __init__(self, blueprint: Blueprint, *_workers: Any) -> None:  # type: ignore[misc]
        """Binding the worker deployments as arguments is what makes them part of the application."""
        _prepare_replica(blueprint.environment)
        from batonserve.router.api import Api
        from batonserve.router.dispatch import Dispatcher
        from batonserve.router.fleet import Fleet
        from batonserve.router.intake import Intake
        from batonserve.router.lines import Exchange
        from batonserve.router.placement import Policy
        from batonserve.router.steward import Steward

        plan = await asyncio.to_thread(blueprint.plan_here, False)
        intake = await asyncio.to_thread(Intake, plan)
        intake.vetter.start()
        settings, registry = plan.settings, blueprint.registry
        policy = Policy(plan.dimensions.block_size, plan.min_remote_tokens, settings.scheduler_min_load_score)
        fleet, exchange = Fleet(registry.connect(), policy), Exchange(settings.secret, settings.worker_timeout_seconds)
        dispatcher = Dispatcher(fleet, exchange, settings.max_waiting_time)
        self._steward = Steward(dispatcher, ServeReplicas(registry.topic), blueprint.capacity, settings)
        self._api = Api(settings, intake, self._steward)

    async def reconfigure(self, user_config: object) -> None:
        """Serve calls this before the first request, and after each edit."""
        self._steward.declare(user_config)

    def __serve_build_asgi_app__(self) -> Any:
        return self._api.app()


def build_application(blueprint: Blueprint) -> Any:
    """Needs a running Ray."""
    settings, topic = blueprint.settings, blueprint.registry.topic
    counts = ServeReplicas(topic).seed(settings.replicas)
    following = {
        "policy": {"policy_function": "batonserve.cluster.policy:FollowPlanner", "policy_kwargs": {"topic": topic}},
        "max_replicas": 2 * MOST_REPLICAS,
        "upscale_delay_s": 0,  # the planner has waited
        "downscale_delay_s": 0,
    }
    common = {"max_constructor_retry_count": 1, "logging_config": {"log_level": "WARNING", "enable_access_log": False}}
    watched = {
        "ray_actor_options": {"num_cpus": 0} | blueprint.resources,
        "health_check_period_s": 1,
        "health_check_timeout_s": settings.worker_timeout_seconds,
        "graceful_shutdown_wait_loop_s": 0.01,  # it waits for calls by handle, of which there are none
        "graceful_shutdown_timeout_s": settings.drain_timeout_seconds + settings.worker_timeout_seconds,
    }
    workers = [
        serve.deployment(
            WorkerReplica,
            name=role,
            autoscaling_config=following | {"min_replicas": 0, "initial_replicas": counts[role]},
            **blueprint.bundles(role),
            **watched,
            **common,
        ).bind(blueprint, role)
        for role in ROLES
    ]
    ingress = serve.deployment(
        serve.ingress()(IngressReplica),
        name="ingress",
        autoscaling_config=following,  # Serve would go back to `initial_replicas` at each edit of `user_config`
        user_config={},
        max_ongoing_requests=2 * settings.max_concurrency + 64,  # the ingress answers 429 before Serve would queue
        graceful_shutdown_timeout_s=_INGRESS_DRAIN_SECONDS,
        ray_actor_options={"num_cpus": 0},
        **common,
    )
    return ingress.bind(blueprint, *workers)


def _prepare_replica(environment: dict[str, str]) -> str:
    """Mend two sockets that Serve opens after a replica's constructor, and has no setting for.

    Its gRPC port would be on every interface. Its HTTP port would lack SO_REUSEADDR, so that the closed connections of
    the last ingress would keep the next one from the port, which Serve then never tries again.
    """
    from ray.serve._private import http_util, replica

    host, add_port = _prepare_process(environment), replica.add_port_to_grpc_server
    replica.add_port_to_grpc_server = lambda server, address: add_port(server, address.replace("[::]", host))
    http_util.set_socket_reuse_port = lambda sock: sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    replica.start_asgi_http_server = lambda *arguments, **options: http_util.start_asgi_http_server(
        *arguments, **options | {"enable_so_reuseport": True}
    )
    return host


def _prepare_process(environment: dict[str, str]) -> str:
    """Set the environment, send our log to the driver's terminal, and give the node's address.

    With a `runtime_env` for that, an actor could not take one of the processes that Ray has started ahead.
    """
    os.environ.update(environment)
    host: str = ray.util.get_node_ip_address()
    log = logging.getLogger("batonserve")
    log.addHandler(logging.StreamHandler(sys.__stderr__))
    log.setLevel(logging.INFO)
    log.propagate = False
    return host
