"""How `baton serve` ends: by a signal, with requests open, or because one of its processes dies."""

import contextlib
import json
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from http_ingress import sse
from local_clusters import BODY, HAPROXY, PROXY, await_open, ctrl_c, is_alive, named, serving
from served import ENVIRONMENT, baton, eventually

pytestmark = pytest.mark.slow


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
