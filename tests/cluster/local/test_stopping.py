"""How `baton serve` ends: by a signal, with requests open, or because one of its processes dies."""

import contextlib
import json
import os
import re
import signal
import stat
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import psutil
import pytest
from http_ingress import sse
from served import ENVIRONMENT, Served, baton, eventually
from tiny import alone, engine_for, prompt, record

pytestmark = pytest.mark.slow
DIRECT = []
PROXY = ["--ingress", 2]
HAPROXY = ["--ingress", 2, "--host", "0.0.0.0"]
BODY = {"prompt": prompt(20), "max_tokens": 2000, "ignore_eos": True}


@contextlib.contextmanager
def serving(checkpoints, *flags):
    """The command must end within the context, and leave nothing."""
    patient = "--worker-timeout-seconds", 600, "--scheduler-ttl", 600  # the tests freeze a worker to keep requests open
    with Served(checkpoints.get(), "--device", "cpu", "--prefill", 0, "--cpu-threads", 1, *patient, *flags) as served:
        served.folder = Path(re.search(r"logs in (\S+)", served.log)[1]).parent
        key = Path(re.search(r"Admin key: in (\S+)", served.log)[1])
        served.worker = psutil.Process(served.workers()[0]["pid"])
        processes = served.processes()
        assert key.exists() and stat.S_IMODE(served.folder.stat().st_mode) == 0o700
        assert (served.folder / "redis.sock").exists()
        yield served
        if served.process.wait(120) == -signal.SIGKILL:
            eventually(lambda: not served.folder.exists() and not any(map(is_alive, processes)))
        assert not key.exists() and not served.folder.exists() and not list(filter(is_alive, processes))
        assert "Traceback" not in served.log


def is_alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE


def named(served, name):
    return next(process for process in served.processes() if process.name() == name)


def await_open(served, count):
    eventually(lambda: sum(ingress["streams"] for ingress in served.cluster()["ingresses"]) == count)


@contextlib.contextmanager
def stalled_stream(served):
    """Gives the rest of its lines."""
    with served.http.stream("POST", "/v1/completions", json=BODY | {"stream": True}) as reply:
        lines = reply.iter_lines()
        assert next(lines).startswith("id: ") and "choices" in next(lines)
        served.worker.suspend()
        yield lines


def last_error(lines):
    return json.loads([line for line in lines if line][-1].removeprefix("data: "))["error"]


def ctrl_c(served):
    os.killpg(served.process.pid, signal.SIGINT)


def systemctl_stop(served):
    for process in served.processes():
        with contextlib.suppress(psutil.NoSuchProcess):
            process.terminate()


@pytest.mark.parametrize(
    ("flags", "stop"),
    [(DIRECT, ctrl_c), (PROXY, systemctl_stop), (HAPROXY, systemctl_stop)],
    ids=["direct", "proxy", "haproxy"],
)
def test_open_requests_finish_and_new_ones_are_refused(checkpoints, flags, stop):
    requests = [record(prompt(40, seed), 300, seed) for seed in range(4)]
    expected = [[step[:2] for step in answer] for answer in alone(engine_for(checkpoints.get()), requests)]
    # The drain time is longer than the wait for the exit, so the command must notice that all have finished.
    with serving(checkpoints, *flags, "--drain-timeout-seconds", 600) as served, ThreadPoolExecutor(4) as pool:
        if flags == HAPROXY:
            assert list(served.folder.glob("*/admin.sock"))
        served.worker.suspend()
        answers = [pool.submit(list, served.answer(request, stream=i % 2 == 0)) for i, request in enumerate(requests)]
        try:
            await_open(served, 4)
            stop(served)
            eventually(lambda: all(served.http.get("/health").status_code == 503 for _ in range(20)))
            refusal = served.http.post("/v1/completions", json=BODY)
            assert (refusal.status_code, refusal.json()["error"]["code"]) == (503, "shutting_down")
        finally:
            served.worker.resume()
        assert [answer.result() for answer in answers] == expected
        assert served.process.wait(120) == 0


def test_an_ingress_that_is_scaled_down_finishes_its_streams_and_the_other_can_continue_them(checkpoints, monkeypatch):
    def streams():
        return [ingress["streams"] for ingress in served.cluster()["ingresses"]]

    def ask(headers=None):
        return sse(served.http.post("/v1/completions", json=body, headers=headers).text)

    body = BODY | {"max_tokens": 200, "stream": True}
    monkeypatch.setitem(ENVIRONMENT, "RAY_SERVE_DIRECT_INGRESS_MIN_DRAINING_PERIOD_S", "1")
    with serving(checkpoints, *HAPROXY) as served, ThreadPoolExecutor(8) as pool:
        (config,) = served.folder.glob("*/haproxy.cfg")
        assert "hard-stop-after 86400s" in config.read_text()
        served.worker.suspend()
        try:
            replies = [pool.submit(ask) for _ in range(8)]
            eventually(lambda: sum(streams()) == 8 > max(streams()))
            before = config.read_text()
            assert baton("scale", "--ingress", 1, "--url", served.url).returncode == 0
            eventually(lambda: config.read_text() != before)  # Serve has taken one away, and reloads HAProxy
            time.sleep(3)  # past its least time for draining
        finally:
            served.worker.resume()
        whole = [reply.result() for reply in replies]
        assert all(len(events) == 201 and "[DONE]" in events[-1][1] for events in whole)
        eventually(lambda: len(streams()) == 1)
        assert all(ask({"last-event-id": events[150][0]}) == events[151:] for events in whole)
        ctrl_c(served)


def test_requests_that_outlast_the_drain_get_an_error(checkpoints):
    flags = *PROXY, "--drain-timeout-seconds", 1
    with serving(checkpoints, *flags) as served, stalled_stream(served) as lines, ThreadPoolExecutor(1) as pool:
        whole = pool.submit(served.http.post, "/v1/completions", json=BODY)
        await_open(served, 2)
        ctrl_c(served)
        assert last_error(lines)["code"] == "shutting_down" and whole.result().status_code == 503
        assert served.process.wait(120) == 0


def test_a_second_signal_ends_open_requests_with_an_error(checkpoints):
    with serving(checkpoints, "--drain-timeout-seconds", 600) as served, stalled_stream(served) as lines:
        served.process.terminate()
        eventually(lambda: served.http.get("/health").status_code == 503)
        eventually(lambda: served.process.terminate() or served.process.poll() is not None)
        assert last_error(lines)["code"] == "shutting_down" and served.process.returncode == 0


@pytest.mark.parametrize(("name", "cause"), [("raylet", "Ray's raylet was killed"), ("gcs_server", "control service")])
def test_a_death_in_ray_is_named(checkpoints, name, cause):
    with serving(checkpoints) as served, stalled_stream(served) as lines:
        named(served, name).kill()
        with contextlib.suppress(httpx.TransportError) if name == "raylet" else contextlib.nullcontext():
            assert cause in last_error(lines)["message"]  # an ingress may die with its raylet before it can tell
        with contextlib.suppress(httpx.TransportError):
            assert served.http.get("/health").status_code == 503
        assert served.process.wait(120) == 1 and cause in served.log.splitlines()[-1]


def test_sigterm_still_ends_a_lone_process_and_sigkill_of_the_command_leaves_nothing(checkpoints):
    with serving(checkpoints) as served:
        served.worker.terminate()
        eventually(lambda: not is_alive(served.worker))
        os.killpg(served.process.pid, signal.SIGKILL)
