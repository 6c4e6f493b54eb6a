"""The Ray Serve application: the deployments `ingress`, `prefill` and `decode`.

Serve starts, watches and replaces the replicas. Requests reach workers over their own channels, never by a handle.
"""

from typing import Any

from ray import serve

from batonserve.cluster.serve.autoscaling_policy import ServeReplicas
from batonserve.cluster.serve.model_snapshot import snapshot_model
from batonserve.cluster.serve.replica_spec import ReplicaSpec
from batonserve.cluster.serve.snapshot_ingress import SnapshotIngress
from batonserve.cluster.serve.worker_replica import WorkerReplica
from batonserve.engine.config import EngineConfig
from batonserve.messages import ROLES
from batonserve.scaling import MOST_REPLICAS

_CONSTRUCTOR_TRIES = 20
"""Serve's own, for the failures that need a new process. `Startup` retries the others."""
_INGRESS_DRAIN_SECONDS = 600
"""A stream cannot move to another ingress, so one that is being stopped gets this long to finish its own."""


def build_application(
    replica_spec: ReplicaSpec, engine_config: EngineConfig | None = None, awaited: bool = True
) -> Any:
    """Needs a running Ray. If the caller has `awaited` the start, a failure ends it. Later ones are always retried.

    Serve builds an application once for each version of its config, so each build is a new start of the model.
    """
    snapshot = snapshot_model(engine_config or replica_spec.config_here(weights=False))
    settings, topic = replica_spec.settings, replica_spec.registry.topic
    counts = ServeReplicas(topic).seed(settings.replicas)
    following = {
        "policy": {
            "policy_function": "batonserve.cluster.serve.autoscaling_policy:FollowAutoscaler",
            "policy_kwargs": {"topic": topic},
        },
        "max_replicas": 2 * MOST_REPLICAS,
        "upscale_delay_s": 0,  # the autoscaler has waited
        "downscale_delay_s": 0,
    }
    quiet = {"log_level": "WARNING", "enable_access_log": False}
    is_awaited = {name: awaited and count > 0 for name, count in counts.items()}
    tries = {name: 1 if is_awaited[name] else _CONSTRUCTOR_TRIES for name in counts}
    watched = {
        "ray_actor_options": {"num_cpus": 0} | replica_spec.resources,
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
            **replica_spec.bundles(role),
            **watched,
            max_constructor_retry_count=tries[role],
            logging_config=quiet,
        ).bind(replica_spec, role, snapshot, is_awaited[role])
        for role in ROLES
    ]
    ingress = serve.deployment(
        serve.ingress()(SnapshotIngress),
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
    return ingress.bind(replica_spec, snapshot, is_awaited["ingress"], *workers)
