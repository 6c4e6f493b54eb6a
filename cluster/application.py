"""The Ray Serve application: the deployments `ingress`, `prefill` and `decode`.

Serve starts, watches and replaces the replicas. Requests reach workers over their own channels, never by a handle.
"""

from typing import Any

from ray import serve

from batonserve.cluster.blueprint import Blueprint
from batonserve.cluster.ingress_replica import IngressReplica
from batonserve.cluster.policy import ServeReplicas
from batonserve.cluster.worker_replica import WorkerReplica
from batonserve.router.roles import ROLES
from batonserve.scaling import MOST_REPLICAS

_INGRESS_DRAIN_SECONDS = 600
"""A stream cannot move to another ingress, so one that is being stopped gets this long to finish its own."""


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
        health_check_period_s=1,
        max_ongoing_requests=2 * settings.max_concurrency + 64,  # the ingress answers 429 before Serve would queue
        graceful_shutdown_timeout_s=_INGRESS_DRAIN_SECONDS,
        ray_actor_options={"num_cpus": 0},
        **common,
    )
    return ingress.bind(blueprint, *workers)
