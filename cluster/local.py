"""Starts a whole cluster on this machine: the registry, a Ray of its own, and the application."""

import asyncio
import contextlib
import logging
import os
import re
import secrets
import shutil
import socket
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

from batonserve.cluster.cards import fit_to_cards
from batonserve.cluster.local_ray import start_ray
from batonserve.cluster.pools import transport_on_one_host
from batonserve.cluster.processes import no_survivors, start_redis
from batonserve.engine.plan import Plan
from batonserve.errors import BatonError
from batonserve.router.redis_registry import RedisRegistry
from batonserve.router.registry import RegistryError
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
    "RAY_SERVE_FREEZE_GC_ON_STARTUP": "1",
    "PYTHONWARNINGS": "ignore::DeprecationWarning",  # Serve warns of its own use of Ray
}
_LONGEST_TEMPORARY_PATH = 25
"""Ray puts socket files deep under its folder, and a socket's path has at most 107 bytes."""


def check_before_download(settings: Settings) -> None:
    """Find the mistakes that need no model."""
    _check_port(settings.host, settings.port)
    if settings.redis:
        asyncio.run(_check_redis(settings.redis))


@contextlib.contextmanager
def local_cluster(plan: Plan, say: Callable[[str], None]) -> Iterator[Callable[[], None]]:
    """Serve while inside the context. It gives a function that restarts a private Redis that dies, until Ray does."""
    settings = fit_to_cards(plan.settings, plan.gpus)
    plan = replace(plan, settings=settings)
    transport = transport_on_one_host(plan)
    parent = (
        tempfile.gettempdir()
        if len(tempfile.gettempdir()) + len("/baton-12345678") <= _LONGEST_TEMPORARY_PATH
        else "/tmp"
    )
    with tempfile.TemporaryDirectory(prefix="baton-", dir=parent) as name, no_survivors():
        folder, url, private = Path(name), settings.redis, None
        if url:
            say(f"Registry: the Redis at {_without_secrets(url)}")
        elif program := shutil.which("redis-server"):
            private, url = start_redis(program, folder)
            say(f"Registry: a private Redis ({program})")
        else:
            say("Registry: in memory, because there is no redis-server on PATH")
        place = f"{plan.gpus} GPU{'s' * (plan.gpus > 1)}" if plan.gpus else "the CPU"
        workers = f"{settings.replicas['prefill']} prefill and {settings.replicas['decode']} decode"
        say(f"Workers: {workers} on {place}, {plan.dimensions.dtype}, KV by {transport}")

        # Ray reads its environment when it is imported.
        http_port = _choose_http_path(settings)
        os.environ.update(_RAY_ENVIRONMENT, RAY_AUTH_TOKEN=secrets.token_hex(32))
        os.environ.setdefault("GOMP_SPINCOUNT", "10000")  # CPU workers share cores, so idle threads must soon sleep
        import ray

        say(f"Starting Ray, with logs in {folder}")
        try:
            start_ray(folder, plan, say)
            from ray import serve  # only now, while Ray's processes import it too

            from batonserve.cluster.actor_registry import start_registry_actor
            from batonserve.cluster.application import build_application
            from batonserve.cluster.blueprint import RegistryAddress, local_blueprint

            topic = settings.scheduler_topic or secrets.token_hex(8)
            ttl = settings.scheduler_ttl
            actor = None if url else start_registry_actor(ttl)
            registry = RegistryAddress(url, topic, ttl, actor, lasting=bool(settings.scheduler_topic))
            quiet = {"log_level": "WARNING", "enable_access_log": False}
            logging.getLogger("ray.serve").addFilter(lambda record: record.levelno >= logging.WARNING)
            serve.start(http_options={"host": settings.host, "port": http_port}, logging_config=quiet)
            say("Starting the workers. The first start compiles kernels, which takes a minute.")
            try:
                serve.run(build_application(local_blueprint(plan, registry)), name="baton")
            except RuntimeError as error:
                deployments = serve.status().applications["baton"].deployments.values()
                causes = re.findall(r"^[\w.]+Error: (.*)", "\n".join(d.message for d in deployments), re.MULTILINE)
                raise BatonError(causes[-1] if causes else str(error)) from None

            def wait() -> None:
                nonlocal private
                while any(node["Alive"] for node in ray.nodes()):
                    time.sleep(1)
                    if private and program and private.poll() is not None:
                        say("The private Redis has died. Starting another.")
                        private, _ = start_redis(program, folder)

            yield wait
        finally:
            ray.shutdown()


def _choose_http_path(settings: Settings) -> int:
    """Set the fastest of Serve's modes that listens on `host` alone, and give the port for Serve's proxy."""
    if settings.live().ingress.max_replicas == 1:
        os.environ.update(
            RAY_SERVE_ENABLE_DIRECT_INGRESS="1",
            RAY_SERVE_DIRECT_INGRESS_MIN_HTTP_PORT=str(settings.port),
            RAY_SERVE_DIRECT_INGRESS_MAX_HTTP_PORT=str(settings.port + 1),
            RAY_SERVE_DIRECT_INGRESS_MIN_DRAINING_PERIOD_S="0",
            RAY_SERVE_PORT_QUARANTINE_S="0",
        )
        return 0  # the proxy runs all the same; Ray's own sockets could take a port that was chosen for it now
    if settings.host == "0.0.0.0":
        os.environ["RAY_SERVE_ENABLE_HA_PROXY"] = "1"
    return settings.port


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
