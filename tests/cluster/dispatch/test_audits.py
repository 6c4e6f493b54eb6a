"""Workers with a flipped bit are found, drained and named, and sound ones never are."""

import asyncio
import copy

import pytest
from controllers import ingress
from disks import patient  # noqa: F401
from in_process_cluster import until
from msgspec.structs import replace
from sampling_cases import filtered_records, processed_records
from tiny import VOCABULARY, alone, engine_for, essence, prompt, record

from batonserve.kernels.tensor import Tensor

REQUEST = record(prompt(70), 20, 1)
CPU = {"device": "cpu"}
CARD = {"device": "cuda", "dtype": "bfloat16", "block_size": 16, "kv_transport": "tcp"}  # CUDA IPC takes two processes


@pytest.fixture(scope="module", params=[CPU, pytest.param(CARD, marks=pytest.mark.gpu)], ids=["cpu", "cuda"])
def device(request):
    return request.param


@pytest.fixture(scope="module")
def expected(checkpoints, device):
    return alone(engine_for(checkpoints.get(), **device), [REQUEST])[0]


async def audited(cluster, *roles, share=1, **settings):
    """Gives the controller, and the workers."""
    workers = [await cluster.start(role, **settings) for role in roles]
    cluster.dispatcher.close()
    cluster.dispatcher = cluster.another_dispatcher(share)
    # No pool has more than is wanted, or a worker would change its role and its answers would move with their KV.
    controller = ingress(cluster, cluster.dispatcher, {"strict_pools": True}, prefill=3, decode=3)
    await until(lambda: len(controller.workers) == len(roles))
    return controller, workers


async def ask_until_audited(cluster, request=REQUEST):
    """Gives the answer and its audit's outcome. A cached prompt earns no audit, so other requests may have to."""
    audits = cluster.dispatcher.state.report.audits
    await until(lambda: cluster.dispatcher._auditor._is_free)
    before = dict(audits)
    outputs = await cluster.answer(request)
    cluster.dispatcher._auditor._credit += outputs[0].prompt_report.cached_tokens
    await until(lambda: cluster.dispatcher._auditor._is_free and audits != before)
    return outputs, next(outcome for outcome in audits if audits[outcome] > before[outcome])


def flip(worker, tensor):
    """In its first value: a bit in the middle of a float32's mantissa, or one of a bfloat16's exponent."""
    backend = worker.engine.kernels.backend
    values = backend.download(tensor)
    is_wide = tensor.dtype == "float32"
    values.reshape(-1).view("uint32" if is_wide else "uint16")[0] ^= 1 << (16 if is_wide else 8)
    backend.copy(tensor, Tensor.over(values))


def flip_a_weight(worker):
    flip(worker, worker.engine.runner.model._parameters.layers[0].matrices[-1].data)


def flip_cached_kv(worker, request):
    engine = worker.engine
    block = engine.cache.pool.find(engine.cache.reusable_keys(engine.prepare("", request))[-1])
    flip(worker, engine.rank.memory.pool[0][block])


def test_sound_workers_agree_whatever_a_request_asks_and_no_reply_shows_its_audit(run, checkpoints, device):
    folder = checkpoints.chatty()
    unscored = replace(REQUEST, params=replace(REQUEST.params, logprobs=None))
    traced = replace(record(prompt(20), 6, seed=1), trace=tuple(prompt(6)), logprobs_mode="processed_logprobs")
    requests = [*processed_records(folder)[1::3], filtered_records(folder)[3], unscored, traced]
    plain = alone(engine_for(folder, **device), copy.deepcopy(requests))

    async def scenario(cluster):
        controller, _ = await audited(cluster, "prefill", "decode", "decode", **device)
        for request, answer in zip(requests, plain, strict=True):
            outputs, outcome = await ask_until_audited(cluster, request)
            assert (list(map(essence, outputs)), outcome) == (answer, "agreed")
        assert not controller.problems

    run(scenario, folder)


def test_audits_compute_no_more_than_their_share(run):
    async def scenario(cluster):
        _, workers = await audited(cluster, "decode", "decode", share=0.2)
        audits = cluster.dispatcher.state.report.audits
        served = 0
        while audits["agreed"] < 2:
            await cluster.answer(record(prompt(50, served), 4))
            served += 54
            await asyncio.sleep(0.03)
        await until(lambda: not any(worker.report().running for worker in workers))
        computed = sum(worker.report().prefill_tokens + worker.report().generated_tokens for worker in workers)
        assert 0 < computed - served * 53 / 54 <= 0.2 * served

    run(scenario)


@pytest.mark.parametrize("odd", [0, 1], ids=["prefill", "decode"])
@pytest.mark.usefixtures("patient")
def test_a_flipped_weight(run, device, expected, caplog, tmp_path, odd):
    def files():
        return list(tmp_path.glob("disk/baton-kv-1/blocks/*"))

    async def scenario(cluster):
        controller, workers = await audited(cluster, "prefill", "decode", disk_cache_dir=tmp_path / "disk", **device)
        flip_a_weight(workers[odd])
        outputs, outcome = await ask_until_audited(cluster)
        assert list(map(essence, outputs)) != expected and outcome == "undecided"
        assert all(worker.id in "".join(controller.problems.values()) and worker.state == "ready" for worker in workers)
        await until(files)

        await cluster.start("decode" if odd == 0 else "prefill", disk_cache_dir=tmp_path / "disk", **device)
        await until(lambda: len(controller.workers) == 3)
        assert (await ask_until_audited(cluster))[1] == "faulty"
        await until(lambda: [each.cache_epoch for each in controller.workers] == [1] * 3 and not files())
        registry = cluster.dispatcher.fleet.registry  # it lags, and no audit follows an answer begun on older reports
        while [member.report.cache_epoch for member in await registry.snapshot()] != [1] * 3:
            await asyncio.sleep(0.02)
        await until(lambda: [each.id for each in controller.workers if each.state != "ready"] == [workers[odd].id])
        status = (await controller.http.get("http://ingress/v1/cluster")).json()
        assert [problem["replica"] for problem in status["problems"]] == [workers[odd].id]
        assert f"An audit has found {workers[odd].id} faulty" in caplog.text
        metrics = (await controller.http.get("http://ingress/metrics")).text.splitlines()
        (named,) = (line for line in metrics if line.startswith("baton_worker_faulty") and line.endswith("1.0"))
        assert workers[odd].id in named

        outputs, outcome = await ask_until_audited(cluster)
        assert (list(map(essence, outputs)), outputs[0].prompt_report.cached_tokens, outcome) == (expected, 0, "agreed")
        late = await cluster.start("decode", **device)
        await until(lambda: late.report().cache_epoch == 1)

    run(scenario)


def test_a_flipped_bit_in_cached_kv(run, device, expected):
    async def scenario(cluster):
        controller, workers = await audited(cluster, "decode", "decode", "decode", **device)
        assert (await ask_until_audited(cluster))[1] == "agreed"
        await cluster.indexed(REQUEST.tokens, 4)
        holder = max(workers, key=lambda worker: worker.report().generated_tokens)
        flip_cached_kv(holder, REQUEST)
        outputs, outcome = await ask_until_audited(cluster)
        assert list(map(essence, outputs)) != expected and outcome == "faulty"
        await until(lambda: "Its cached KV" in controller.problems.get(holder.id, ""))
        assert list(map(essence, await cluster.answer(REQUEST))) == expected

        await cluster.dispatcher.drain(holder.id, False)
        await until(lambda: not controller.problems)

    run(scenario)


def test_answers_under_way_go_on_from_fresh_kv_when_a_worker_is_condemned(run, checkpoints):
    request = record(prompt(40), 300, 1)
    (whole,) = alone(engine_for(checkpoints.get()), [request])

    async def scenario(cluster):
        _, (source, reader) = await audited(cluster, "prefill", "decode", share=0)
        schedule = reader.engine.scheduler.schedule

        def held_up():
            return reader.engine.scheduler.generated_tokens >= 10 and not reader.report().cache_epoch

        reader.engine.scheduler.schedule = lambda *given: None if held_up() else schedule(*given)
        answer = asyncio.create_task(cluster.answer(request))
        await until(held_up)
        await cluster.dispatcher._auditor._condemn({source.id: "A test says so."}, 1)
        assert list(map(essence, await answer)) == whole and reader.engine.scheduler.prefill_tokens >= 49

    run(scenario)


def test_a_wrong_prediction_and_a_resume_change_no_bit(run, checkpoints):
    folder = checkpoints.chatty()
    requests = filtered_records(folder)
    plain = alone(engine_for(folder), copy.deepcopy(requests))
    for request, answer in zip(requests, plain, strict=True):
        tokens = [token for token, *_ in answer]
        request.prediction = (*tokens[:3], (tokens[3] + 1) % VOCABULARY, *tokens[4:])

    async def scenario(cluster):
        await audited(cluster, "prefill", "decode", share=0)
        assert [list(map(essence, await cluster.answer(request))) for request in requests] == plain

    run(scenario, folder)
