"""A cluster of the benchmark's own, and what can be done to it. Only that cluster's processes are ever signalled."""

import contextlib
import json
import os
import secrets
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import psutil

from batonserve.children import start_module
from batonserve.cluster.cli.client import Client
from batonserve.cluster.local.processes import free_port
from batonserve.errors import BatonError
from batonserve.settings import Settings

FAULTS = (
    *("kill-decode", "kill-prefill", "freeze-decode", "freeze-prefill"),
    *("drain-decode", "drain-prefill", "restart-redis", "freeze-redis"),
)
_LONGEST_WAIT = 900
_REDIS_FREEZE_SECONDS = 4
Result = TypeVar("Result")


class Victim:
    def __init__(self, settings: Settings, process: "subprocess.Popen[bytes]", client: Client, log: Path) -> None:
        self.client = client
        self._settings = settings
        self._process = process
        self._log = log

    def workers(self) -> list[dict[str, Any]]:
        return list(self.client.cluster()["workers"])

    def await_start(self) -> None:
        self._until(lambda: "Ready at" in self._log.read_text(errors="replace"), "start")

    def inflict(self, fault: str) -> float | None:
        """Returns once the cluster is whole again. Gives the seconds until a killed or frozen worker was noticed."""
        action, target = fault.split("-")
        noticed = self._upset_redis(action) if target == "redis" else self._upset_worker(action, target)
        whole = self._settings.replicas["prefill"] + self._settings.replicas["decode"]
        self._until(lambda: sum(w["state"] == "ready" for w in self.workers()) == whole, f"recover from {fault}")
        return noticed

    def ingress(self) -> psutil.Process:
        return self._own(_is_ingress)

    def memory(self) -> dict[str, float]:
        """MiB that are neither files nor shared, which leaves out the KV pools."""
        used = {"ingress": 0.0, "cluster": 0.0}
        for process in self._processes():
            with contextlib.suppress(psutil.Error):
                private = ((info := process.memory_info()).rss - info.shared) / 2**20
                used["cluster"] += private
                used["ingress"] += private * _is_ingress(process)
        return used

    def _upset_worker(self, action: str, role: str) -> float | None:
        def busiest() -> dict[str, Any] | None:
            worker = max((w for w in self.workers() if w["role"] == role), key=lambda w: w["running"])
            return worker if worker["running"] or time.monotonic() > patience else None

        patience = time.monotonic() + 2
        worker = self._until(busiest, "take requests")
        if action == "drain":
            self.client.drain(worker["id"])
            self.client.await_drained(worker["id"])
            time.sleep(1)
            self.client.drain(worker["id"], False)
            return None
        process, started = self._own(lambda process: process.pid == worker["pid"]), time.monotonic()
        process.kill() if action == "kill" else process.suspend()
        try:
            self._until(lambda: worker["id"] not in [w["id"] for w in self.workers()], "notice a fault")
            noticed = time.monotonic() - started
            time.sleep(1)  # so that what a thawed worker sends is late
        finally:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.resume()
        return noticed

    def _upset_redis(self, action: str) -> float | None:
        redis = self._own(lambda process: process.name() == "redis-server")
        redis.kill() if action == "restart" else redis.suspend()
        time.sleep(_REDIS_FREEZE_SECONDS)
        with contextlib.suppress(psutil.NoSuchProcess):
            redis.resume()
        return None

    def _processes(self) -> list[psutil.Process]:
        return psutil.Process(self._process.pid).children(recursive=True)

    def _own(self, wanted: Callable[[psutil.Process], bool]) -> psutil.Process:
        for process in self._processes():
            with contextlib.suppress(psutil.Error):
                if wanted(process):
                    return process
        raise BatonError("The cluster has no such process. Faults of Redis need redis-server on PATH.")

    def _until(self, condition: Callable[[], Result | None], aim: str) -> Result:
        deadline = time.monotonic() + _LONGEST_WAIT
        while self._process.poll() is None and time.monotonic() < deadline:
            if result := condition():
                return result
            time.sleep(0.05)
        ending = "\n".join(self._log.read_text(errors="replace").splitlines()[-10:])
        raise BatonError(f"The cluster did not {aim}. Its log ends:\n{ending}")


def _is_ingress(process: psutil.Process) -> bool:
    return ":ingress" in "".join(process.cmdline()[:1])


@contextlib.contextmanager
def victim(settings: Settings) -> Iterator[Victim]:
    port, key = free_port(), secrets.token_hex(16)
    with tempfile.TemporaryDirectory() as folder:
        config, log = Path(folder, "baton.yaml"), Path(folder, "log")
        # The settings may come from a real cluster's file, whose address, keys and Redis are not ours to use.
        given = settings.model_dump(
            exclude_unset=True, exclude={"host", "api_key", "api_keys_file", "cluster_secret", "redis"}
        )
        given["prefill"] = settings.replicas["prefill"]  # the faults need it, even if it must share a card
        given["scaling"] = {"strict_pools": True} | (settings.scaling or {})  # or so light a load has no handoffs
        config.write_text(json.dumps(given | {"port": port, "admin_key": key}))
        with log.open("w") as output:
            options = {"stdout": output, "stderr": output, "start_new_session": True}
            process = start_module("batonserve", "serve", "--config", str(config), **options)
        try:
            cluster = Victim(settings, process, Client(f"http://127.0.0.1:{port}", key), log)
            cluster.await_start()
            yield cluster
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.kill(process.pid, signal.SIGINT)
            process.wait()
