"""Starts a Ray of its own for a cluster on this machine."""

import logging
import os
import signal
import site
from collections.abc import Callable
from pathlib import Path

import psutil

from batonserve.cluster.local.processes import kill_descendants
from batonserve.engine.config import EngineConfig
from batonserve.messages import ROLES


def start_ray(folder: Path, engine_config: EngineConfig, say: Callable[[str], None]) -> None:
    """Ray gives its own processes a fixed time to start, which a busy machine or a cold disk can exceed."""
    import ray

    earlier = psutil.Process().children(recursive=True)
    try:
        _start_ray(folder, engine_config)
    except Exception as error:  # Ray raises nothing narrower
        if "timed out during startup" not in str(error):
            raise
        say("Ray did not start in time. Trying once more.")
        ray.shutdown()
        kill_descendants(but=earlier)
        _start_ray(folder, engine_config)


def _start_ray(folder: Path, engine_config: EngineConfig) -> None:
    """Ray probes cloud metadata addresses unless its home folder has this file, so it gets a home of its own.

    Replicas are given the real one back, which holds the compiled kernels.
    """
    import ray

    home, counts = os.path.expanduser("~"), engine_config.settings.replicas
    actors = counts["ingress"] + sum(counts[role] * engine_config.settings.ranks(role) for role in ROLES)
    has_haproxy = os.environ.get("RAY_SERVE_ENABLE_HA_PROXY") == "1"
    preloaded = "batonserve.cluster.serve.haproxy" if has_haproxy else "ray.serve"
    (folder / "ray_bootstrap_config.yaml").write_text("{}")
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    os.environ["HOME"], os.environ["PYTHONUSERBASE"] = str(folder), site.getuserbase()
    try:
        ray.init(
            address="local",
            num_cpus=2 + actors,  # nothing reserves them, but Ray starts so many processes ahead; two are for Serve
            num_gpus=engine_config.gpus,
            object_store_memory=80 * 2**20,
            include_dashboard=False,
            logging_level=logging.WARNING,
            _system_config={"preload_python_modules": [preloaded]},
            _temp_dir=str(folder),
        )
    finally:
        os.environ["HOME"] = home
        for number, handler in handlers.items():
            signal.signal(number, handler)
