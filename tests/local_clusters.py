"""Clusters of one worker that a test ends itself."""

import contextlib
import os
import re
import signal
import stat
from pathlib import Path

import psutil
from served import Served, eventually
from tiny import prompt

PROXY = ["--ingress", 2]
HAPROXY = ["--ingress", 2, "--host", "0.0.0.0"]
BODY = {"prompt": prompt(20), "max_tokens": 2000, "ignore_eos": True}


@contextlib.contextmanager
def serving(checkpoints, *flags, **options):
    """The command must end within the context, and leave nothing."""
    patient = "--worker-timeout-seconds", 600, "--scheduler-ttl", 600  # the tests freeze a worker to keep requests open
    with Served(
        checkpoints.get(), "--device", "cpu", "--prefill", 0, "--cpu-threads", 1, *patient, *flags, **options
    ) as served:
        served.folder = Path(re.search(r"logs in (\S+)", served.log)[1]).parent
        key = served.admin_key_file
        served.worker = psutil.Process(served.workers()[0]["pid"])
        processes = served.processes()
        assert key.exists() and stat.S_IMODE(served.folder.stat().st_mode) == 0o700
        assert (served.folder / "redis.sock").exists()
        yield served
        if served.process.wait(120) == -signal.SIGKILL:
            eventually(lambda: not served.folder.exists() and not any(map(is_alive, processes)))
        assert not key.exists() and not served.folder.exists() and not list(filter(is_alive, processes))
        assert not re.search(r"^(?!.*ServeController).*Traceback", served.log, re.MULTILINE)  # it has one for a death


def is_alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE


def named(served, name):
    for process in served.processes():
        with contextlib.suppress(psutil.NoSuchProcess):
            if process.name().startswith(name) and is_alive(process):
                return process
    return None


def await_open(served, count):
    eventually(lambda: sum(ingress["streams"] for ingress in served.cluster()["ingresses"]) == count)


def ctrl_c(served):
    os.killpg(served.process.pid, signal.SIGINT)


def systemctl_stop(served):
    for process in served.processes():
        with contextlib.suppress(psutil.NoSuchProcess):
            process.terminate()
