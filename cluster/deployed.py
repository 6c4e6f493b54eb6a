"""Builds the application from a Serve config, for a Ray cluster of several nodes."""

import logging
from dataclasses import replace
from typing import Any

from batonserve.cluster.serve.application import build_application
from batonserve.cluster.serve.replica_spec import RegistryAddress, ReplicaSpec
from batonserve.cluster.serve.topic import deployed_topic
from batonserve.cluster.text_formats import announce_formats
from batonserve.engine.config import EngineConfig
from batonserve.errors import BatonError
from batonserve.given_settings import spelled
from batonserve.router.control.role_assignment import Capacity
from batonserve.settings import check_settings, from_environment

_serve_log = logging.getLogger("ray.serve")


def application(args: dict[str, Any]) -> Any:
    """`args` are settings. Serve shows them, so the keys and Redis's URL are better given in the environment."""
    given = {spelled(name): value for name, value in args.items() if value is not None or "." in name}
    settings = check_settings({"host": "0.0.0.0"} | from_environment() | given)  # where Serve listens
    if settings.device == "auto":
        raise BatonError("Set device to cuda or cpu. The head cannot tell what the workers' nodes have.")
    if settings.ssl_certfile:
        raise BatonError("Serve listens, so ssl_certfile and ssl_keyfile belong in the config's http_options.")
    if not (settings.redis and settings.cluster_secret):
        raise BatonError("A cluster of several nodes needs $BATON_REDIS and $BATON_CLUSTER_SECRET, or those settings.")
    registry = RegistryAddress(settings.redis, deployed_topic(settings), settings.scheduler_ttl, lasting=True)
    resources = {"num_gpus": 1.0} if settings.device == "cuda" else {"num_cpus": float(settings.cpu_threads or 1)}
    replica_spec = ReplicaSpec(settings, registry, resources, Capacity())
    engine_config = replica_spec.config_here(weights=False)
    announce_formats(engine_config, _serve_log.info)
    return build_application(replica_spec, _for_any_node(engine_config), awaited=False)


def _for_any_node(engine_config: EngineConfig) -> EngineConfig:
    """With paths as they were given, since their links may lead elsewhere on each node."""
    source = engine_config.source
    if not source.commit:
        source = replace(source, origin=engine_config.settings.model)
    draft = engine_config.draft and _for_any_node(engine_config.draft)
    head = engine_config.eagle3
    speculative = engine_config.settings.speculative_config
    if head and not head.commit and speculative and speculative.model:
        head = replace(head, origin=speculative.model)
    return replace(engine_config, source=source, draft=draft, eagle3=head)
