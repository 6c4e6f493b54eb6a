"""A cluster of the benchmark's own, and what can be done to it. Only that cluster's processes are ever signalled."""

import contextlib
import json
import os
import random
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

CUTTING_FAULTS = "kill-ingress", "kill-proxy", "kill-head"
"""These end clients' connections. No other may."""
FAULTS = (
    *("kill-decode", "kill-prefill", "freeze-decode", "freeze-prefill"),
    *("drain-decode", "drain-prefill", "restart-redis", "freeze-redis"),
    *CUTTING_FAULTS,
)
_LONGEST_WAIT = 900
_REDIS_FREEZE_SECONDS = 4
Result = TypeVar("Result")


class Victim:
    def __init__(self, settings: Settings, folder: Path, haproxy: bool) -> None:
        port = free_port()
        self.admin_key = secrets.token_hex(16)
        self.client = Client(f"http://127.0.0.1:{port}", self.admin_key)
        self.api_key = secrets.token_hex(16) if haproxy else os.environ.get("BATON_API_KEY")
        self._settings = settings
        self._haproxy = haproxy
        self._config = folder / "baton.yaml"
        self._log = folder / "log"
        own = {"port": port, "admin_key": self.admin_key, "api_key": self.api_key}
        own["host"] = "0.0.0.0" if haproxy else "127.0.0.1"
        self._config.write_text(json.dumps(_borrowed_settings(settings) | own))
        self._process = self._launch()

    def workers(self) -> list[dict[str, Any]]:
        return list(self.client.cluster()["workers"])

    def audits(self) -> dict[str, dict[str, int]]:
        """By the ingress."""
        return {each["id"]: each["audits"] for each in self._until(self.client.cluster, "answer")["ingresses"]}

    def await_start(self) -> None:
        self._until(lambda: "Ready at" in self._log.read_text(errors="replace"), "start")

    def stop(self) -> None:
        self._process.send_signal(signal.SIGINT)
        self._process.wait()

    def inflict(self, fault: str) -> float | None:
        """Returns once the cluster is whole again. Gives the seconds until a killed or frozen worker was noticed."""
        action, target = fault.split("-")
        noticed = None
        match target:
            case "redis":
                self._upset_redis(action)
            case "ingress":
                self._kill_ingress()
            case "proxy":
                self._kill_proxy()
            case "head":
                self._kill_head()
            case _:
                noticed = self._upset_worker(action, target)
        self._until(self._is_whole, f"recover from {fault}")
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
        patience = time.monotonic() + 2
        worker = self._until(lambda: busiest(self.workers(), role, time.monotonic() > patience), "take requests")
        if action == "drain":
            self._until(lambda: self._drain(worker["id"]), "drain a worker")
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

    def _drain(self, worker: str) -> bool:
        """An ingress refuses if the worker has just thawed, and it has yet to hear from it."""
        self.client.drain(worker)
        self.client.await_drained(worker)
        return True

    def _upset_redis(self, action: str) -> None:
        redis = self._own(lambda process: process.name() == "redis-server")
        redis.kill() if action == "restart" else redis.suspend()
        time.sleep(_REDIS_FREEZE_SECONDS)
        with contextlib.suppress(psutil.NoSuchProcess):
            redis.resume()

    def _kill_ingress(self) -> None:
        before = self._ingress_ids()
        random.choice(self._all(_is_ingress)).kill()
        self._until(lambda: self._ingress_ids() - before, "replace an ingress")

    def _kill_proxy(self) -> None:
        """After a reload, an older HAProxy may still finish its streams. The newest has the port."""
        name = "haproxy" if self._haproxy else "ray::ProxyActor"
        killed = self._own(lambda process: process.name().startswith(name))
        killed.kill()
        self._until(
            lambda: self._own(lambda each: each != killed and each.name().startswith(name)), "replace its proxy"
        )

    def _kill_head(self) -> None:
        """That ends `baton serve`, which a service manager would start again."""
        self._own(lambda process: process.name() == "gcs_server").kill()
        self._process.wait(_LONGEST_WAIT)
        self._process = self._launch()
        self.await_start()

    def _launch(self) -> "subprocess.Popen[bytes]":
        with self._log.open("w") as output:
            options = {"stdout": output, "stderr": output, "start_new_session": True}
            return start_module("batonserve", "serve", "--config", str(self._config), **options)

    def _ingress_ids(self) -> set[str]:
        return {ingress["id"] for ingress in self.client.cluster()["ingresses"]}

    def _is_whole(self) -> bool:
        replicas = self._settings.replicas
        return sum(worker["state"] == "ready" for worker in self.workers()) == replicas["prefill"] + replicas["decode"]

    def _processes(self) -> list[psutil.Process]:
        """The newest first."""
        processes = psutil.Process(self._process.pid).children(recursive=True)
        return sorted(processes, key=psutil.Process.create_time, reverse=True)

    def _own(self, wanted: Callable[[psutil.Process], bool]) -> psutil.Process:
        return self._all(wanted)[0]

    def _all(self, wanted: Callable[[psutil.Process], bool]) -> list[psutil.Process]:
        found = []
        for process in self._processes():
            with contextlib.suppress(psutil.Error):
                if wanted(process) and process.status() != psutil.STATUS_ZOMBIE:
                    found.append(process)
        if not found:
            raise BatonError("The cluster has no such process. Faults of Redis need redis-server on PATH.")
        return found

    def _until(self, condition: Callable[[], Result | None], aim: str) -> Result:
        deadline = time.monotonic() + _LONGEST_WAIT
        while self._process.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(BatonError):  # nothing answers just now
                if result := condition():
                    return result
            time.sleep(0.05)
        ending = "\n".join(self._log.read_text(errors="replace").splitlines()[-10:])
        raise BatonError(f"The cluster did not {aim}. Its log ends:\n{ending}")


def busiest(workers: list[dict[str, Any]], role: str, even_idle: bool) -> dict[str, Any] | None:
    """There may be none: one ingress can list a worker that has thawed a moment later than another."""
    candidates = [worker for worker in workers if worker["role"] == role and (worker["running"] or even_idle)]
    return max(candidates, key=lambda worker: worker["running"], default=None)


def _is_ingress(process: psutil.Process) -> bool:
    return ":ingress" in "".join(process.cmdline()[:1])


def _borrowed_settings(settings: Settings) -> dict[str, Any]:
    """They may come from a real cluster's file, whose keys, certificate and Redis are not ours to use."""
    private = {"api_key", "api_keys_file", "cluster_secret", "redis", "ssl_certfile", "ssl_keyfile"}
    given = settings.model_dump(exclude_unset=True, exclude=private)
    given["prefill"] = settings.replicas["prefill"]  # the faults need it, even if it must share a card
    given["scaling"] = {"strict_pools": True} | (settings.scaling or {})  # or so light a load has no handoffs
    return given


@contextlib.contextmanager
def victim(settings: Settings, haproxy: bool = False) -> Iterator[Victim]:
    """Serve's HAProxy listens on every address, so with it the cluster gets an API key."""
    with tempfile.TemporaryDirectory() as folder:
        cluster = Victim(settings, Path(folder), haproxy)
        try:
            cluster.await_start()
            yield cluster
        finally:
            cluster.stop()
