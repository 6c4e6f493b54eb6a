"""Starts a whole cluster on this machine: the registry, a Ray of its own, and the application."""

import asyncio
import contextlib
import logging
import os
import re
import secrets
import shutil
import socket
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

from batonserve.api_keys import parse_keys, read_keys_file
from batonserve.cluster.local.http_path import choose_http_path
from batonserve.cluster.local.open_files import raise_open_files_limit
from batonserve.cluster.local.processes import cluster_folder, describe_exit, start_redis
from batonserve.cluster.local.ray_node import start_ray
from batonserve.cluster.serve.cards import fit_to_cards
from batonserve.cluster.serve.stop_order import FOLDER_VARIABLE
from batonserve.cluster.worker.kv_pool import transport_on_one_host
from batonserve.engine.config import EngineConfig
from batonserve.errors import BatonError
from batonserve.router.registry.interface import RegistryError
from batonserve.router.registry.redis_registry import RedisRegistry
from batonserve.settings import Settings

_RAY_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Ray's own ports on loopback, and no look-up of an outside address
    "RAY_AUTH_MODE": "token",
    "RAY_worker_niceness": "0",
    "RAY_DEDUP_LOGS": "0",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    "RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD": "0",
    "RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP": "0",
    "RAY_SERVE_FORCE_STOP_UNHEALTHY_REPLICAS": "1",  # a frozen worker cannot drain, and holds its replacement's GPU
    "RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S": "20",  # on a busy host, three times 5 s is too short for it to start
    "RAY_SERVE_PROXY_HEALTH_CHECK_PERIOD_S": "1",  # a dead proxy is replaced after three checks
    "RAY_SERVE_FREEZE_GC_ON_STARTUP": "1",
    "PYTHONWARNINGS": "ignore::DeprecationWarning",  # Serve warns of its own use of Ray
}
_VITAL_PROCESSES = {"gcs_server": "Ray's control service (gcs_server)", "raylet": "Ray's raylet"}


def check_before_download(settings: Settings) -> None:
    """Find the mistakes that need no model."""
    _check_port(settings.host, settings.port)
    raise_open_files_limit(settings)
    if settings.redis:
        asyncio.run(_check_redis(settings.redis))


@contextlib.contextmanager
def local_cluster(engine_config: EngineConfig, say: Callable[[str], None]) -> Iterator[None]:
    """Serve while inside the context, for a program that has no supervisor."""
    with cluster_folder() as folder:
        try:
            start_cluster(engine_config, folder, say, report=say)
            yield
        finally:
            import ray

            ray.shutdown()


def start_cluster(
    engine_config: EngineConfig, folder: Path, say: Callable[[str], None], report: Callable[[str], None]
) -> Callable[[], None]:
    """Gives a function that restarts a private Redis that dies, until Ray does. The caller ends the processes.

    If Ray dies, even during the start, `report` gets the cause on another thread.
    """
    settings = fit_to_cards(engine_config.settings, engine_config.gpus)
    engine_config = replace(engine_config, settings=settings)
    transport = transport_on_one_host(engine_config)
    if settings.api_keys_file:  # an ingress would tell of a mistake in it only after Ray's start
        parse_keys(read_keys_file(settings.api_keys_file), settings)
    url = settings.redis
    private = None
    if url:
        say(f"Registry: the Redis at {_without_secrets(url)}")
    elif program := shutil.which("redis-server"):
        private, url = start_redis(program, folder)
        say(f"Registry: a private Redis ({program})")
    else:
        say("Registry: in memory, because there is no redis-server on PATH")
    place = f"{engine_config.gpus} GPU{'s' * (engine_config.gpus > 1)}" if engine_config.gpus else "the CPU"
    workers = f"{settings.replicas['prefill']} prefill and {settings.replicas['decode']} decode"
    say(f"Workers: {workers} on {place}, {engine_config.dimensions.dtype}, KV by {transport}")
    if settings.replicas["prefill"] and not settings.live().strict_pools:
        say("Any worker may prefill and decode. The live setting strict_pools=true keeps each to its role.")

    # Ray reads its environment when it is imported.
    http_port = choose_http_path(settings, folder, raise_open_files_limit(settings))
    os.environ.update(_RAY_ENVIRONMENT, RAY_AUTH_TOKEN=secrets.token_hex(32))
    os.environ[FOLDER_VARIABLE] = str(folder)
    os.environ.setdefault("GOMP_SPINCOUNT", "10000")  # CPU workers share cores, so idle threads must soon sleep
    import ray

    ray_folder = folder / "ray"  # Ray opens the folder that it is given to every user
    ray_folder.mkdir()
    say(f"Starting Ray, with logs in {ray_folder}")
    start_ray(ray_folder, engine_config, say)
    _watch_ray(report)
    _start_application(engine_config, url, http_port, say)

    def wait() -> None:
        nonlocal private
        while any(node["Alive"] for node in ray.nodes()):
            time.sleep(1)
            if private and program and private.poll() is not None:
                say("The private Redis has died. Starting another.")
                private, _ = start_redis(program, folder)

    return wait


def _start_application(
    engine_config: EngineConfig, url: str | None, http_port: int, say: Callable[[str], None]
) -> None:
    from ray import serve  # only now, while Ray's processes import it too

    from batonserve.cluster.serve.actor_registry import start_registry_actor
    from batonserve.cluster.serve.application import build_application
    from batonserve.cluster.serve.replica_spec import RegistryAddress, local_replica_spec

    settings = engine_config.settings
    topic = settings.scheduler_topic or secrets.token_hex(8)
    ttl = settings.scheduler_ttl
    actor = None if url else start_registry_actor(ttl)
    registry = RegistryAddress(url, topic, ttl, actor, lasting=bool(settings.scheduler_topic))
    quiet = {"log_level": "WARNING", "enable_access_log": False}
    logging.getLogger("ray.serve").addFilter(lambda record: record.levelno >= logging.WARNING)
    tls = {"ssl_certfile": settings.ssl_certfile, "ssl_keyfile": settings.ssl_keyfile or settings.ssl_certfile}
    serve.start(http_options={"host": settings.host, "port": http_port} | tls, logging_config=quiet)
    say("Starting the workers. The first start compiles kernels, which takes a minute.")
    try:
        serve.run(build_application(local_replica_spec(engine_config, registry)), name="baton")
    except RuntimeError as error:
        deployments = serve.status().applications["baton"].deployments.values()
        causes = re.findall(r"^[\w.]+Error: (.*)", "\n".join(d.message for d in deployments), re.MULTILINE)
        raise BatonError(causes[-1] if causes else str(error)) from None


def _watch_ray(report: Callable[[str], None]) -> None:
    """Ray itself takes up to a minute to notice, and meanwhile its calls block."""
    from ray._private import worker

    node = worker._global_node
    processes = {name: node.all_processes[kind][0].process for kind, name in _VITAL_PROCESSES.items()}

    def watch() -> None:
        while worker.global_worker.connected:
            for name, process in processes.items():
                if process.poll() is not None:
                    return report(f"{name} {describe_exit(process.returncode)}.")
            time.sleep(0.05)

    threading.Thread(target=watch, name="watch-ray", daemon=True).start()


def _check_port(host: str, port: int) -> None:
    try:
        socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET).close()
    except (OSError, TypeError) as error:
        raise BatonError(f"Cannot listen on {host} port {port}: {error}. Choose another --host or --port.") from None


async def _check_redis(url: str) -> None:
    try:
        async with contextlib.aclosing(RedisRegistry(url, "check", ttl=1)) as registry:
            await registry.snapshot()
    except (RegistryError, ValueError, TypeError) as error:
        raise BatonError(f"Cannot use the Redis at {_without_secrets(url)}: {error}") from None


def _without_secrets(url: str) -> str:
    return re.sub(r"(?<=//).*@|\?.*", "", url)
