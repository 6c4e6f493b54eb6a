"""The Ray Serve application: the deployments `ingress`, `prefill` and `decode`.

Serve starts, watches and replaces the replicas. Requests reach workers over their own channels, never by a handle.
"""

from typing import Any

from ray import serve

from batonserve.cluster.serve.autoscaling_policy import ServeReplicas
from batonserve.cluster.serve.model_snapshot import pin_model
from batonserve.cluster.serve.replica_spec import Blueprint
from batonserve.cluster.serve.snapshot_ingress import PinnedIngress
from batonserve.cluster.serve.worker_replica import WorkerReplica
from batonserve.engine.config import Plan
from batonserve.messages import ROLES
from batonserve.scaling import MOST_REPLICAS

_CONSTRUCTOR_TRIES = 20
"""Serve's own, for the failures that need a new process. `Startup` retries the others."""
_INGRESS_DRAIN_SECONDS = 600
"""A stream cannot move to another ingress, so one that is being stopped gets this long to finish its own."""


def build_application(blueprint: Blueprint, plan: Plan | None = None, awaited: bool = True) -> Any:
    """Needs a running Ray. If the caller has `awaited` the start, a failure ends it. Later ones are always retried.

    Serve builds an application once for each version of its config, so each build is a new start of the model.
    """
    pin = pin_model(plan or blueprint.plan_here(weights=False))
    settings, topic = blueprint.settings, blueprint.registry.topic
    counts = ServeReplicas(topic).seed(settings.replicas)
    following = {
        "policy": {
            "policy_function": "batonserve.cluster.serve.autoscaling_policy:FollowPlanner",
            "policy_kwargs": {"topic": topic},
        },
        "max_replicas": 2 * MOST_REPLICAS,
        "upscale_delay_s": 0,  # the planner has waited
        "downscale_delay_s": 0,
    }
    quiet = {"log_level": "WARNING", "enable_access_log": False}
    is_awaited = {name: awaited and count > 0 for name, count in counts.items()}
    tries = {name: 1 if is_awaited[name] else _CONSTRUCTOR_TRIES for name in counts}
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
            max_constructor_retry_count=tries[role],
            logging_config=quiet,
        ).bind(blueprint, role, pin, is_awaited[role])
        for role in ROLES
    ]
    ingress = serve.deployment(
        serve.ingress()(PinnedIngress),
        name="ingress",
        autoscaling_config=following,  # Serve would go back to `initial_replicas` at each edit of `user_config`
        user_config={},
        health_check_period_s=1,
        max_ongoing_requests=2 * settings.max_concurrency + 64,  # the ingress answers 429 before Serve would queue
        graceful_shutdown_timeout_s=_INGRESS_DRAIN_SECONDS,
        ray_actor_options={"num_cpus": 0},
        max_constructor_retry_count=tries["ingress"],
        logging_config=quiet,
    )
    return ingress.bind(blueprint, pin, is_awaited["ingress"], *workers)
