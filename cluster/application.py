"""The Ray Serve application: the deployments `ingress`, `prefill` and `decode`.

Serve starts, watches and replaces the replicas. Requests reach workers over their own channels, never by a handle.
"""

import asyncio
import logging
import math
import os
import sys
from dataclasses import dataclass
from typing import Any

import ray
from ray import serve

from batonserve.cluster.actor_registry import ActorRegistry
from batonserve.engine.plan import Plan
from batonserve.messages import Role
from batonserve.router.redis_registry import RedisRegistry
from batonserve.router.registry import Registry


@dataclass(frozen=True)
class RegistryAddress:
    """A Redis URL and topic, or else the actor that holds the registry in memory."""

    url: str | None
    topic: str
    ttl: float
    actor: Any = None

    def connect(self) -> Registry:
        return RedisRegistry(self.url, self.topic, self.ttl) if self.url else ActorRegistry(self.actor)


class WorkerReplica:
    async def __init__(  # type: ignore[misc]
        self, plan: Plan, role: Role, registry: RegistryAddress, card_share: float, environment: dict[str, str]
    ) -> None:
        host = _prepare_replica(environment)
        from batonserve.cluster.station import Station

        station = await asyncio.to_thread(Station, plan, role, host, card_share)
        await station.start(registry.connect())
        self._station = station

    async def check_health(self) -> None:
        self._station.check_health()

    async def __del__(self) -> None:
        if station := vars(self).pop("_station", None):
            await station.stop()


class IngressReplica:
    async def __init__(  # type: ignore[misc]
        self, plan: Plan, registry: RegistryAddress, environment: dict[str, str], *_workers: Any
    ) -> None:
        """Binding the worker deployments as arguments is what makes them part of the application."""
        _prepare_replica(environment)
        from batonserve.router.api import Api
        from batonserve.router.dispatch import Dispatcher
        from batonserve.router.fleet import Fleet
        from batonserve.router.intake import Intake
        from batonserve.router.lines import Exchange
        from batonserve.router.placement import Policy

        intake = await asyncio.to_thread(Intake, plan)
        intake.vetter.start()
        settings = plan.settings
        policy = Policy(plan.dimensions.block_size, plan.min_remote_tokens, settings.scheduler_min_load_score)
        fleet, exchange = Fleet(registry.connect(), policy), Exchange(settings.secret, settings.worker_timeout_seconds)
        self._api = Api(settings, intake, Dispatcher(fleet, exchange, settings.max_waiting_time))

    def __serve_build_asgi_app__(self) -> Any:
        return self._api.app()


def build_application(plan: Plan, registry: RegistryAddress, environment: dict[str, str]) -> Any:
    settings = plan.settings
    counts: dict[Role, int] = {"prefill": settings.prefill, "decode": settings.decode}
    card_share = 1 / math.ceil(sum(counts.values()) / plan.gpus) if plan.gpus else 0.0
    # Replicas reserve no CPU, so that a cluster fits on a small machine.
    actor = {"num_cpus": 0.0}
    resources = actor | {"num_gpus": math.floor(card_share * 1e4) / 1e4}
    common = {"max_constructor_retry_count": 1, "logging_config": {"log_level": "WARNING", "enable_access_log": False}}
    watched = {
        "ray_actor_options": resources,
        "health_check_period_s": 1,
        "health_check_timeout_s": settings.worker_timeout_seconds,
        "graceful_shutdown_wait_loop_s": 0.01,  # it waits for calls by handle, of which there are none
        "graceful_shutdown_timeout_s": settings.drain_timeout_seconds + settings.worker_timeout_seconds,
    }
    workers = [
        serve.deployment(WorkerReplica, name=role, num_replicas=count, **watched, **common).bind(
            plan, role, registry, card_share, environment
        )
        for role, count in counts.items()
        if count
    ]
    ingress = serve.deployment(
        serve.ingress()(IngressReplica),
        name="ingress",
        num_replicas=settings.ingress,
        max_ongoing_requests=2 * settings.max_concurrency + 64,  # the ingress answers 429 before Serve would queue
        ray_actor_options=actor,
        **common,
    )
    return ingress.bind(plan, registry, environment, *workers)


def _prepare_replica(environment: dict[str, str]) -> str:
    """Set the environment, send our log to the driver's terminal, and give the node's address.

    With a `runtime_env` for that, a replica could not take one of the processes that Ray has started ahead.

    Serve opens a gRPC port in each replica on every interface, with no setting to prevent it. It does so after the
    replica's constructor, so this is in time to keep that port on the node's address, which may be loopback.
    """
    from ray.serve._private import replica

    os.environ.update(environment)
    host: str = ray.util.get_node_ip_address()
    add_port = replica.add_port_to_grpc_server
    replica.add_port_to_grpc_server = lambda server, address: add_port(server, address.replace("[::]", host))
    log = logging.getLogger("batonserve")
    log.addHandler(logging.StreamHandler(sys.__stderr__))
    log.setLevel(logging.INFO)
    log.propagate = False
    return host
