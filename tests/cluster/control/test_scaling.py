"""Operators and the autoscaler resize a real cluster under load, from the command line and from the page."""

import contextlib
import json
import os
import re
import shutil
import signal
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from playwright.sync_api import expect, sync_playwright
from served import Served, baton, eventually
from tiny import alone, engine_for, prompt, record

pytestmark = pytest.mark.slow
REQUESTS = [record(prompt(100, seed), 400, seed) for seed in range(6)]


@pytest.fixture(scope="module")
def served(checkpoints):
    flags = "--device", "cpu", "--cpu-threads", 1, "--decode", 2, "--num-gpu-blocks-override", 160
    with Served(checkpoints.get(), *flags, "--worker-timeout-seconds", 30) as served:
        served.expected = [[step[:2] for step in answer] for answer in alone(engine_for(served.model), REQUESTS)]
        yield served


@contextlib.contextmanager
def load(served):
    """Every answer must have the undivided bits."""

    def client(request, expected):
        while not enough.is_set():
            assert list(served.answer(request, stream=True)) == expected

    enough = threading.Event()
    with ThreadPoolExecutor(len(REQUESTS)) as pool:
        clients = pool.map(client, REQUESTS, served.expected)
        try:
            eventually(lambda: served.total("running") > 1)
            yield
        finally:
            enough.set()
        list(clients)


def order(served, *arguments):
    result = baton(*arguments, "--url", served.url)
    assert result.returncode == 0, result.stderr
    return result.stdout


def reasons(served):
    return [decision["reason"] for decision in json.loads(order(served, "status", "--json"))["decisions"]]


def settle(served, prefill, decode):
    """Gives the workers' ids once there are these and no others."""

    def settled():
        workers = served.workers()
        found = Counter((worker["role"], worker["state"]) for worker in workers)
        return found == Counter({("prefill", "ready"): prefill, ("decode", "ready"): decode}) and workers

    return {worker["id"] for worker in eventually(settled)}


def test_the_page(served):
    arguments = ["--disable-background-networking", "--disable-component-update", "--no-proxy-server"]
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=arguments).new_page()
        addresses, errors = [], []
        page.on("request", lambda request: addresses.append(request.url))
        page.on("pageerror", lambda error: errors.append(error))
        expect.set_options(timeout=60_000)
        page.goto(served.url)
        expect(page.locator("#decode li")).to_have_count(2)

        page.get_by_label("Message").fill(text := "<img src=//elsewhere.invalid> <b>hello</b>")
        page.get_by_role("button", name="Send").click()
        expect(page.locator("#conversation .user")).to_have_text(text)
        expect(page.locator("#conversation .assistant")).not_to_be_empty()
        for chart in ("first_token", "inter_token"):
            expect(page.locator(f"#{chart} path.first")).to_have_attribute("d", re.compile("M"))

        for name, count in {"Prefill": "2", "Decode": "1"}.items():
            for bound in ("least", "most"):
                page.get_by_label(f"{name}, at {bound}").fill(count)
        page.get_by_label("Admin key").fill(served.admin_key_file.read_text().strip())
        page.get_by_role("button", name="Apply").click()
        expect(page.locator("#prefill-size")).to_have_text("2 ready of 2 wanted")
        expect(page.locator("#events")).to_contain_text("An operator set prefill to 2, decode to 1.")
        assert not errors and all(address.startswith((served.url, "data:")) for address in addresses)


def test_the_ratio_holds_after_a_relabel_a_scale_down_and_a_kill(served):
    order(served, "scale", "--prefill", 1, "--decode", 2)
    first = settle(served, 1, 2)
    with load(served):
        busiest = max(served.workers("decode"), key=lambda worker: worker["running"])["id"]
        assert order(served, "role", busiest, "prefill") == f"{busiest} has the role prefill.\n"
        assert settle(served, 2, 1) == first
        order(served, "scale", "--prefill", 1, "--decode", 1)
        assert (left := settle(served, 1, 1)) < first
        os.kill((killed := served.workers("decode")[0])["pid"], signal.SIGKILL)
        eventually(lambda: killed["id"] not in {worker["id"] for worker in served.workers()})
        assert len(settle(served, 1, 1) - left) == 1
    assert re.search(r'baton_resumes_total\{cause="died".*\} [1-9]', served.http.get("/metrics").text)
    assert eventually(served.clean) and served.log.count("decode: loading") + served.log.count("prefill: loading") == 4


def test_a_burst_and_then_silence(served):
    order(served, "scale", "--prefill", 1, "--decode", 1)
    before = settle(served, 1, 1)
    assert "above decode.max_replicas" in baton("config", "set", "decode.min_replicas=2", "--url", served.url).stderr
    order(
        served,
        "config",
        "set",
        "decode.max_replicas=2",
        "decode.kv-pressure=0.1",
        "decode.downscale_delay_s",
        1,
        "reserve=0",
    )
    assert order(served, "config", "get", "decode.kv_pressure") == "decode.kv_pressure=0.1\n"
    with load(served):
        assert settle(served, 1, 2) > before
    settle(served, 1, 1)
    eventually(served.clean)
    *_, grown, shrunk = reasons(served)
    assert re.match(r"Growing to 2 decode workers, because \S+ are needed", grown)
    assert shrunk.startswith("Shrinking to 1 decode worker")

    processes = [psutil.Process(worker["pid"]) for worker in served.workers()]
    spent = -sum(sum(process.cpu_times()[:2]) for process in processes)
    time.sleep(3)
    assert spent + sum(sum(process.cpu_times()[:2]) for process in processes) < 1  # a loop that spun would take 6
