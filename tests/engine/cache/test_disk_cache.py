"""Prefixes come back from the disk with their bits, for every kind of cache and wherever a request runs."""

import shutil

import msgspec
import pytest
from disks import computing, disk_engine, empty_memory, files_in, patient  # noqa: F401
from heads import headed
from in_process_cluster import tensor_parallel_engine
from rig import BACKEND
from tiny import DEVICES, alone, engine_for, generate, prompt, record
from wire import Wire

from batonserve import LLM, SamplingParams
from batonserve.bench.workloads.adapters import write_adapter
from batonserve.engine.builder import open_disk_cache
from batonserve.engine.cache.disk import store, tier
from batonserve.engine.cache.disk.staging import GpuStaging
from batonserve.messages import Donor, Reload

pytestmark = pytest.mark.usefixtures("patient")
B = 16
SMALL = {"block_size": B, "max_num_batched_tokens": 48, "max_model_len": 256, "num_gpu_blocks_override": 48}
REQUEST = record(prompt(5 * B + 10), 2 * B, seed=1)


def tokens_of(answer):
    return [token for token, *_ in answer]


@pytest.fixture(scope="module")
def expected(checkpoints):
    engine = engine_for(checkpoints.get(), **SMALL)
    return lambda request: alone(engine, [request])[0]


@pytest.mark.parametrize("device", [DEVICES[0], DEVICES[2]])
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        pytest.param(
            "qwen3-moe", {"kv_cache_dtype": "int8", "enable_return_routed_experts": True}, id="8 bits, routes"
        ),
        pytest.param("gemma3", {}, id="windows"),
        pytest.param("glm5", {}, id="latent, indexer"),
        pytest.param("qwen3.5", {}, id="recurrent"),
        pytest.param("ernie-moe", {"speculative_config": {"method": "mtp", "adaptive": False}}, id="head"),
        pytest.param("gpt-oss", {"kv_cache_dtype": "fp8"}, id="fp8", marks=pytest.mark.slow),
    ],
)
def test_every_kind_of_cache_survives_a_restart(checkpoints, tmp_path, device, family, settings):
    folder = headed(checkpoints, family).folder if "speculative_config" in settings else checkpoints.mixture(family)
    routes = {"return_routed_experts": "enable_return_routed_experts" in settings}
    request = record(REQUEST.tokens, 2 * B, 1, **routes)
    first = disk_engine(folder, tmp_path, pipelined=True, **SMALL | device | settings)
    (answer,) = generate(first, [request])
    drafts = first.scheduler.drafted_tokens, first.scheduler.accepted_tokens
    assert first.disk.flush()

    second = disk_engine(folder, tmp_path, pipelined=True, **SMALL | device | settings)
    empty_memory(second)
    assert computing(second, [request]) == ([answer], 9) and second.disk.restored_tokens == 5 * B
    assert (second.scheduler.drafted_tokens, second.scheduler.accepted_tokens) == drafts

    turn = record(request.tokens + tokens_of(answer) + prompt(5), 4, **routes)
    first.disk.close()
    empty_memory(second)
    assert computing(second, [turn]) == (alone(first, [turn]), len(turn.tokens) - 7 * B - 1)
    assert not second.disk.failures


def test_the_cards_way_of_copying_writes_and_reads_the_same_files(checkpoints, tmp_path, monkeypatch, expected):
    """In Triton's interpreter. Where there is a card, the test above takes this way."""
    plain = disk_engine(checkpoints.get(), tmp_path, **SMALL)
    if not plain.kernels.backend.gpu_count():
        monkeypatch.setattr(store, "HostStaging", GpuStaging)
    other = disk_engine(checkpoints.get(), tmp_path, **SMALL)
    for seed, (writer, reader) in enumerate([(plain, other), (other, plain)]):
        request = record(prompt(3 * B + 1, seed), 2)
        generate(writer, [request])
        for engine in (writer, reader):
            empty_memory(engine)
        assert computing(reader, [request]) == ([expected(request)], 0)


@pytest.mark.parametrize("swap_blocks", [pytest.param(0, marks=pytest.mark.slow), 6])
def test_a_crowd_in_a_small_pool_takes_its_prefixes_from_every_tier(checkpoints, tmp_path, expected, swap_blocks):
    small = SMALL | {"max_model_len": 8 * B, "num_gpu_blocks_override": 10, "swap_space": swap_blocks * 32768 / 2**30}
    engine = disk_engine(checkpoints.get(), tmp_path, pipelined=True, **small)
    requests = [record(prompt(2 * B) + prompt(2 * B + 3, seed), 3 * B, seed) for seed in range(4)]
    answers = list(map(expected, requests))
    for request, answer in zip(requests, answers, strict=True):
        assert generate(engine, [request]) == [answer] and engine.disk.flush()
    for request, answer in zip(requests, answers, strict=True):
        assert computing(engine, [request]) == ([answer], 2)
    assert generate(engine, requests * 2) == answers * 2 and engine.scheduler.preemptions
    assert engine.disk.restored_tokens and not engine.cache.swap_pool.held


def test_one_prefix_comes_from_the_pool_the_swap_space_and_the_disk(checkpoints, tmp_path, expected):
    small = SMALL | {"max_model_len": 8 * B, "num_gpu_blocks_override": 8, "swap_space": 0.01}
    engine = disk_engine(checkpoints.get(), tmp_path, **small)
    request = record(prompt(6 * B + 1), 2)
    generate(engine, [request])
    empty_memory(engine)
    generate(engine, [record(request.tokens[: 4 * B + 1], 1)])
    generate(engine, [record(prompt(5 * B + 1), 1)])
    from_disk = engine.disk.restored_tokens
    assert engine.cache.resident_tokens(engine.prepare("", request)) == 2 * B
    assert computing(engine, [request]) == ([expected(request)], 0)
    assert (engine.swap.restored_tokens, engine.disk.restored_tokens - from_disk) == (2 * B, 2 * B)


def test_requests_that_come_together_read_their_prefix_once(checkpoints, tmp_path, expected):
    engine = disk_engine(checkpoints.get(), tmp_path, **SMALL)
    generate(engine, [REQUEST])
    empty_memory(engine)
    assert computing(engine, [REQUEST] * 4) == ([expected(REQUEST)] * 4, 4 * 9)
    assert engine.disk.bytes_read == 5 * 32768


def test_none_of_a_long_queue_starts_before_its_files_have_been_looked_for(checkpoints, tmp_path, monkeypatch):
    monkeypatch.setattr(tier, "_QUEUE_HEAD", 2)
    engine = disk_engine(checkpoints.get(), tmp_path, **SMALL)
    requests = [record(prompt(B + 1, seed), 2) for seed in range(12)]
    answers = generate(engine, requests)
    empty_memory(engine)
    assert computing(engine, requests) == (answers, 0)


def test_other_salts_adapters_numerics_types_and_releases_share_nothing(checkpoints, tmp_path, monkeypatch):
    folder, disk, settings = checkpoints.get(), tmp_path / "disk", SMALL | {"enable_lora": True}
    engine = disk_engine(folder, disk, **settings)
    adapter = write_adapter(tmp_path / "adapter", engine.rank.runner.model.config, 4, 0)
    plain = record(prompt(B + 1), 1)
    requests = [plain, record(plain.tokens, 1, cache_salt="s"), msgspec.structs.replace(plain, adapter=adapter)]
    for computed in (B, 0):
        for request in requests:
            assert computing(engine, [request])[1] == computed
            empty_memory(engine)

    others = [disk_engine(folder, disk, numerics="other", **settings), disk_engine(folder, disk, dtype="bfloat16")]
    monkeypatch.setattr(store, "_source_digest", lambda: b"another release")
    others.append(disk_engine(folder, disk, **settings))
    for other in others:
        assert computing(other, [plain])[1] == B and other.disk.flush() and not other.disk.failures
    assert len(files_in(disk)) == 6


def test_a_restarted_pair_of_workers_reads_at_the_prefill_worker_and_on_a_resume(checkpoints, tmp_path, expected):
    answer = expected(REQUEST)
    killed = Wire(checkpoints.get(), disk_cache_dir=tmp_path, **SMALL)
    killed.send("first", REQUEST)
    killed.until(lambda: len(killed.answers["first"]) >= B)
    assert all(worker.engine.disk.writer.flush() for worker in killed.workers.values())

    wire = Wire(checkpoints.get(), disk_cache_dir=tmp_path, **SMALL)
    resumed = msgspec.structs.replace(REQUEST, tokens=REQUEST.tokens + tokens_of(answer[:B]))
    for attempt, reader, prefill in (("split", wire.prefill, "prefill"), ("whole", wire.decode, None)):
        wire.send(attempt, resumed, prefill=prefill)
        wire.settle()
        report = reader.report()
        assert wire.answers[attempt] == answer[B:] and wire.clean()
        assert (report.prefill_tokens, report.disk_restored_tokens, report.disk_bytes_read) == (9, 6 * B, 6 * 32768)
        for worker in wire.workers.values():
            empty_memory(worker.engine)
    assert sum(worker.report().disk_bytes_written for worker in wire.workers.values()) == 32768


def test_the_longer_of_a_loan_and_the_disks_prefix_is_taken(checkpoints, tmp_path, expected):
    wire = Wire(checkpoints.get(), decode={"disk_cache_dir": tmp_path}, **SMALL)
    wire.decode._imports._saving = lambda *_: 10.0
    for seed, (on_disk, lent, from_disk) in enumerate([(2, 4, 0), (4, 2, 2)]):
        request = record(prompt(4 * B + 1, seed), 3)
        generate(wire.decode.engine, [record(request.tokens[: on_disk * B + 1], 1)])
        generate(wire.prefill.engine, [record(request.tokens[: lent * B + 1], 1)])
        empty_memory(wire.decode.engine)
        computed = wire.decode.report().prefill_tokens
        wire.send(str(seed), request, prefill=None, donor=Donor("prefill", lent * B))
        wire.settle()
        report = wire.decode.report()
        assert (report.prefill_tokens, report.disk_restored_tokens) == (computed, from_disk * B)
        assert wire.answers[str(seed)] == expected(request) and wire.clean()


def test_a_worker_keeps_the_files_of_each_set_of_weights_apart(checkpoints, tmp_path, expected):
    wire, other = Wire(checkpoints.get(), disk_cache_dir=tmp_path, **SMALL), checkpoints.get(seed=1)
    worker, request = wire.decode, record(prompt(2 * B + 1), 3)
    answers = [expected(request), *alone(engine_for(other, **SMALL), [request])]
    for serial, restored in enumerate([0, 0, 2 * B, 4 * B]):
        worker.receive("ingress", Reload(serial, str(other) if serial % 2 else None), 0)
        while worker.state == "loading":
            wire.turn()
        wire.send(str(serial), request, prefill=None)
        wire.settle()
        assert wire.answers[str(serial)] == answers[serial % 2] and worker.engine.disk.flush()
        assert worker.report().disk_restored_tokens == restored
    assert len(files_in(tmp_path)) == 4  # and none of the probe's


def test_offline_across_a_restart_and_a_change_of_weights(checkpoints, tmp_path):
    def answer(llm):
        (result,) = llm.generate(prompt(3 * B + 1), SamplingParams(seed=1, max_tokens=4, logprobs=1), use_tqdm=False)
        return result.outputs, result.num_cached_tokens

    settings = SMALL | {"disk_cache_dir": tmp_path, "device": "cpu", "backend": BACKEND, "cpu_threads": 1}
    outputs, cached = answer(LLM(checkpoints.get(), **settings))  # whose end waits for its writes
    llm = LLM(checkpoints.get(), **settings)
    assert (cached, answer(llm)) == (0, (outputs, 3 * B))
    llm.update_weights(checkpoints.get(seed=1))
    others, cached = answer(llm)
    assert not cached and others != outputs
    llm.update_weights(checkpoints.get())
    assert answer(llm) == (outputs, 3 * B)


@pytest.mark.parametrize(
    ("family", "copies"),
    [("qwen3.5", 2), pytest.param("deepseek-v3", 1, marks=pytest.mark.slow)],
)
def test_each_rank_keeps_its_own_heads_and_one_ranks_loss_is_computed(checkpoints, tmp_path, family, copies):
    folder, request = checkpoints.mixture(family), record(REQUEST.tokens, 2, 1)
    lone = disk_engine(folder, tmp_path / "lone", **SMALL)
    answers = generate(lone, [request])
    with tensor_parallel_engine(folder, disk_cache_dir=tmp_path / "two", **SMALL) as engine:
        open_disk_cache(engine)
        assert generate(engine, [request]) == answers
        empty_memory(engine)
        assert lone.disk.flush() and len(files_in(tmp_path / "two")) == copies * len(files_in(tmp_path / "lone"))
        generate(engine, [record(prompt(250), 1, cache_salt=str(salt)) for salt in range(3)])  # over both ranks' pools
        empty_memory(engine)
        assert computing(engine, [request]) == (answers, 9)

        empty_memory(engine)
        shutil.rmtree(tmp_path / "two")
        generate(engine, [request])
        for index in range(copies):  # each rank's file of the first block
            empty_memory(engine)
            first_block = sorted(files_in(tmp_path / "two")[:copies])
            first_block[index].write_bytes(b"")
            assert computing(engine, [request]) == (answers, len(request.tokens) - 1)
        assert engine.disk.failures == copies
