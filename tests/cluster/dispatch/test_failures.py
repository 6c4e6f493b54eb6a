"""What can happen to the processes of a real cluster, and what its clients see of it."""

import contextlib
import itertools
import json
import os
import shutil
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import redis
import safetensors.numpy
from agent_loops import AGENTS
from lone_worker import lone_worker
from rig import BACKEND
from sampling_cases import SCHEMA
from served import SECRET, Served, baton, eventually, redis_server
from tiny import alone, engine_for, prompt, record

from batonserve.cluster.local.processes import free_port
from batonserve.router.dispatch.attempt import MAX_BACKLOG

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def served(checkpoints, tmp_path_factory):
    """Its KV moves so slowly that a prompt of 2,000 tokens is four seconds in transfer."""
    with contextlib.ExitStack() as servers:
        folder, port = tmp_path_factory.mktemp("redis"), free_port()
        url = (start_redis := lambda: servers.enter_context(redis_server(folder, port=port)))()
        settings = {"device": "cpu", "cpu_threads": 1, "num_gpu_blocks_override": 1500, "kv_max_rate": 0.001}
        settings |= {"redis": url, "scheduler_topic": "rough", "cluster_secret": SECRET, "worker_timeout_seconds": 4}
        flags = (part for name, value in settings.items() for part in (f"--{name.replace('_', '-')}", value))
        with Served(checkpoints.get(), "--decode", 2, *flags) as cluster:
            cluster.settings = settings | {"model": cluster.model, "backend": BACKEND}
            cluster.start_redis = start_redis
            yield cluster


@pytest.fixture(scope="module")
def undivided(checkpoints):
    engine = engine_for(checkpoints.get())
    return lambda each: [(token, logprob) for token, logprob, *_ in alone(engine, [each])[0]]


def whole(served):
    return eventually(lambda: served.states() == ["ready"] * 3 and served.clean(), 300)


def pids(served):
    return {worker["pid"] for worker in served.workers()}


@contextlib.contextmanager
def drained(served, *workers):
    for worker in workers:
        assert baton("drain", worker["id"], "--url", served.url).stdout == f"{worker['id']} is drained.\n"
    yield
    for worker in workers:
        assert baton("drain", worker["id"], "--undo", "--url", served.url).returncode == 0


@contextlib.contextmanager
def streaming(served, undivided, clients, length=300, cancelling=False):
    """Clients that ask again and again. Gives a function that waits until each has had another whole answer."""
    records = [record(prompt(20 + seed), length, seed) for seed in range(min(clients, 10))]
    expected, ending, answers = list(map(undivided, records)), threading.Event(), [0] * clients

    def client(index):
        while not ending.is_set():
            length = 5 if cancelling and index % 2 else None
            with contextlib.closing(served.answer(records[index % 10], stream=True)) as stream:
                assert list(itertools.islice(stream, length)) == expected[index % 10][:length]
            answers[index] += 1

    def another_round(count=1):
        before = list(answers)
        eventually(
            lambda: any(f.done() for f in futures) or all(a >= b + count for a, b in zip(answers, before, strict=True))
        )

    with ThreadPoolExecutor(clients) as pool:
        futures = [pool.submit(client, index) for index in range(clients)]
        try:
            eventually(lambda: served.total("running", "decode"))
            yield another_round
        finally:
            ending.set()
        for future in futures:
            future.result()


def test_a_prefill_worker_dies_mid_transfer_and_its_replacement_has_its_address(served, undivided):
    first, second = (record(prompt(length), seed=1) for length in (2000, 100))
    survivors, port = pids(served), free_port()
    with drained(served, *served.workers("prefill")), ThreadPoolExecutor() as pool:
        with lone_worker(served, "prefill", port):
            answer = pool.submit(list, served.answer(first))
            eventually(lambda: served.total("blocks_held", "decode") and served.total("prefill_tokens", "prefill"))
        with lone_worker(served, "prefill", port) as replacement:
            assert answer.result() == undivided(first) and served.total("prefill_tokens", "decode") >= 1999
            assert list(served.answer(second)) == undivided(second)
            assert eventually(
                lambda: [w["prefill_tokens"] for w in served.workers() if w["id"] == replacement["id"]] == [99]
            )
    assert whole(served) and pids(served) == survivors


def test_a_decode_worker_dies_mid_transfer(served, undivided):
    request = record(prompt(1999), seed=1)
    with ThreadPoolExecutor() as pool:
        answer = pool.submit(list, served.answer(request))
        os.kill(eventually(lambda: [w for w in served.workers("decode") if w["blocks_held"]])[0]["pid"], signal.SIGKILL)
        assert answer.result() == undivided(request)
    assert whole(served)


def test_a_stream_of_each_api_outlives_its_worker(served):
    def turn(kind, on_event=lambda: None):
        return kind(served, "Be brief.", "Hello", seed=1, ignore_eos=True).turn(1500, on_event=on_event)

    def generated_by_others():
        return sum(worker["generated_tokens"] for worker in served.workers() if worker["id"] != doomed["id"])

    expected = turn(AGENTS[0])
    doomed, spare = served.workers("decode")
    begun = [threading.Event() for _ in AGENTS]
    with ThreadPoolExecutor() as pool:
        with drained(served, spare):
            before = generated_by_others()
            turns = pool.map(turn, AGENTS, [event.set for event in begun])
            eventually(lambda: all(event.is_set() for event in begun))
            os.kill(doomed["pid"], signal.SIGKILL)
        assert list(turns) == [expected] * 3
    assert whole(served) and generated_by_others() > before


@pytest.mark.parametrize(("role", "thawed"), [("decode", True), ("prefill", False)])
def test_a_frozen_worker_is_left_and_then_returns_or_is_replaced(served, undivided, role, thawed):
    with streaming(served, undivided, 6) as another_round:
        frozen = eventually(lambda: [w for w in served.workers(role) if w["running"] or role == "prefill"])[0]
        os.kill(frozen["pid"], signal.SIGSTOP)
        eventually(lambda: frozen["pid"] not in pids(served))
        if thawed:
            os.kill(frozen["pid"], signal.SIGCONT)
        another_round()
    assert whole(served) and (frozen["pid"] in pids(served)) == thawed
    assert f"Lost {frozen['id']}" in served.log


@pytest.mark.parametrize("field", ["dtype", "rope", "weights"])
def test_a_worker_with_another_model_shares_nothing(served, undivided, tmp_path, field):
    folder = shutil.copytree(served.model, tmp_path / "model")
    if field == "rope":
        config = json.loads((folder / "config.json").read_text())
        config["rope_parameters"]["rope_theta"] *= 2
        (folder / "config.json").write_text(json.dumps(config))
    elif field == "weights":
        tensors = safetensors.numpy.load_file(path := max(folder.glob("*.safetensors")))
        tensors[max(tensors)].flat[3] += 1e-3
        safetensors.numpy.save_file(tensors, path, {"format": "pt"})
    dtype, role = ("bfloat16", "prefill") if field == "dtype" else ("auto", "decode")
    with lone_worker(served, role, model=str(folder), dtype=dtype) as odd:
        with streaming(served, undivided, 6, 20) as another_round:
            another_round(2)
        line = eventually(lambda: [line for line in served.log.splitlines() if f"{odd['id']} differs" in line])[0]
        assert field in line and not served.cluster()["exact"]
        (odd,) = (worker for worker in served.workers() if worker["id"] == odd["id"])
        assert odd["prefill_tokens"] == odd["generated_tokens"] == odd["kv_bytes_received"] == 0
    assert whole(served)


@pytest.mark.parametrize(("role", "skew"), [("prefill", -3600), ("decode", 3600)])
def test_a_clock_that_is_an_hour_off_changes_nothing(served, undivided, role, skew):
    request = record(prompt(200, skew + 3600), 50, seed=1)
    others = served.workers(role)
    with lone_worker(served, role, skew=skew), drained(served, *others):
        read, computed = served.total("kv_bytes_received"), served.total("prefill_tokens", "decode")
        assert list(served.answer(request)) == undivided(request)
        eventually(lambda: served.total("kv_bytes_received") > read and served.clean())
        assert served.total("prefill_tokens", "decode") == computed
    assert whole(served)


@pytest.mark.parametrize("fault", ["pauses", "restarts empty"])
def test_redis_fails_under_100_streams(served, undivided, fault):
    client = redis.from_url(served.settings["redis"])
    with streaming(served, undivided, 100, 30) as another_round:
        if fault == "pauses":
            os.kill(pid := client.info()["process_id"], signal.SIGSTOP)
            time.sleep(10)
            another_round()
            os.kill(pid, signal.SIGCONT)
        else:
            os.kill(client.info()["process_id"], signal.SIGKILL)
            another_round()
            served.start_redis()
        another_round()
        eventually(lambda: client.zcard("baton:1:{rough}:alive") == 3 and client.hlen("baton:1:{rough}:index"))
    assert whole(served)


def test_a_prefill_and_then_a_decode_worker_drain_under_streams_and_cancels(served, undivided):
    before, migrated = pids(served), served.total("migrated_requests")
    with streaming(served, undivided, 16, 1500, cancelling=True):
        busiest = max(served.workers("decode"), key=lambda worker: worker["running"])
        with drained(served, *served.workers("prefill"), busiest):
            idle = [worker for worker in served.workers() if worker["state"] == "drained"]
            assert [worker["blocks_held"] for worker in idle] == [0, 0]
            (last,) = (worker for worker in served.workers() if worker["state"] == "ready")
            assert "is the last worker" in baton("drain", last["id"], "--url", served.url).stderr
    assert whole(served) and pids(served) == before and served.total("migrated_requests") > migrated


def test_a_reader_that_stalls_pauses_its_work_and_then_gets_the_same_tokens(served):
    whole(served)
    options = {"seed": 1, "n": 8, "max_tokens": 2000, "ignore_eos": True, "return_token_ids": True}
    before, tokens = served.total("generated_tokens"), [[] for _ in range(8)]
    body = options | {"messages": [{"role": "user", "content": "hello"}], "logprobs": True, "top_logprobs": 20}
    with served.http.stream("POST", "/v1/chat/completions", json=body | {"stream": True}) as stream:
        eventually(lambda: served.total("generated_tokens") - before > 8 * MAX_BACKLOG and served.clean())
        assert served.total("generated_tokens") - before < 8 * 2000
        for line in stream.iter_lines():
            if line.startswith("data: {"):
                (choice,) = json.loads(line[6:])["choices"]
                tokens[choice["index"]] += choice["token_ids"]
    assert tokens[:2] == [choice.token_ids for choice in served.chat("hello", **options | {"n": 2}).choices]
    assert list(map(len, tokens)) == [2000] * 8


def test_with_no_worker_left_a_stream_ends_with_an_error_event(checkpoints, tmp_path):
    folder = shutil.copytree(checkpoints.chatty(), tmp_path / "model")
    schema = {"type": "array", "items": SCHEMA, "minItems": 100}
    with Served(folder, "--device", "cpu", "--prefill", 0) as served:
        (worker,) = served.workers()
        weights = min(folder.glob("*.safetensors"))
        hidden = weights.rename(tmp_path / "hidden")  # so that no replacement can start
        stream = served.complete("a", True, seed=1, max_tokens=2000, guided_json=schema)
        next(stream)
        os.kill(worker["pid"], signal.SIGKILL)
        with pytest.raises(openai.APIError, match="No worker can serve"):
            list(stream)
        assert served.http.get("/health").status_code == 503
        hidden.rename(weights)
        eventually(lambda: served.http.get("/health").status_code == 200)
        assert served.complete("a", max_tokens=3, ignore_eos=True).usage.completion_tokens == 3


def test_the_chaos_benchmark(tmp_path):
    (config := tmp_path / "baton.yaml").write_text("api-key: that of a real cluster\n")
    flags = "--device", "cpu", "--cpu-threads", 1, "--backend", BACKEND, "--workload", "6x100/100", "--requests", 20
    flags += "--config", config, "--haproxy"
    faults = "kill-prefill", "freeze-decode", "drain-decode", "restart-redis", "kill-proxy"
    flags += tuple(f"--fault={fault}" for fault in faults)
    result = baton("bench", "chaos", *flags, "--concurrency", 3, "--faults", 5, "--worker-timeout-seconds", 3, "--json")
    report = json.loads(result.stdout)
    assert (result.returncode, report["errors"], report["changed_answers"], report["leaked_blocks"]) == (0, {}, 0, 0)
    assert len(report["faults"]) == 6 and report["requests"] >= 20 and all(report["memory_mib"]["ingress"])
    assert report["faults"]["kill-proxy"]["continued"]
