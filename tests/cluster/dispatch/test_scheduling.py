"""The global scheduler over real workers, channels and Redis."""

import asyncio
import time

import pytest
import redis
from in_process_cluster import until
from tiny import alone, engine_for, essence, prompt, record

from batonserve.scaling import Scaling


@pytest.fixture(scope="module")
def undivided(checkpoints):
    engine = engine_for(checkpoints.get())
    return lambda each: alone(engine, [each])[0]


@pytest.mark.parametrize("role", ["decode", "prefill"])
def test_waiting_requests_move_to_a_worker_that_joins(run, undivided, role):
    requests = [record(prompt(40, seed), 20, seed) for seed in range(5)]
    expected = list(map(undivided, requests))

    async def scenario(cluster):
        busy = await cluster.start(role, max_num_seqs=1)
        if role == "prefill":
            await cluster.start("decode")
        busy.engine.step, step = (
            lambda context: time.sleep(0.01) or [],
            busy.engine.step,
        )  # it hears, and does not compute
        answers = [asyncio.create_task(cluster.answer(request)) for request in requests]
        while sum(m.report.waiting for m in cluster.dispatcher.fleet.members if m.report.role == role) < 5:
            await asyncio.sleep(0.05)
        idle = await cluster.start(role)
        await asyncio.wait(answers, return_when=asyncio.FIRST_COMPLETED)
        assert idle.engine.scheduler.prefill_tokens and not busy.engine.scheduler.prefill_tokens
        busy.engine.step = step
        assert [list(map(essence, await answer)) for answer in answers] == expected

    run(scenario)


def test_deferred_requests_go_to_a_worker_that_joins(run, undivided):
    first, *others = [record(prompt(40, seed), 20, seed) for seed in range(4)]
    expected = list(map(undivided, others))

    async def scenario(cluster):
        full, state = await cluster.start("decode", max_num_seqs=1), cluster.dispatcher.state
        source, state.scaling = await cluster.start("prefill"), Scaling(defer_s=600)
        full.engine.step, step = lambda context: time.sleep(0.01) or [], full.engine.step
        stuck = asyncio.create_task(cluster.answer(first))
        await until(lambda: sum(member.report.waiting for member in cluster.dispatcher.fleet.members) == 2)
        answers = asyncio.gather(*map(cluster.answer, others))
        await until(lambda: state.report.deferred_tokens == 120)
        await cluster.start("decode")
        assert [list(map(essence, answer)) for answer in await answers] == expected
        assert source.engine.scheduler.prefill_tokens >= 4 * 39 and not state.report.deferred_tokens
        full.engine.step = step
        await stuck

    run(scenario)


def test_each_turn_finds_the_last_also_after_redis_lost_everything(run, undivided):
    async def scenario(cluster):
        source, *readers = [await cluster.start(role) for role in ("prefill", "decode", "decode")]
        readers[1].probe = readers[0].probe  # or a busy host could make one seem so slow that the other recomputes
        tokens = []
        for turn in range(3):
            request = record(tokens + prompt(33, turn), 47, seed=turn)
            answer = await cluster.answer(request)
            assert list(map(essence, answer)) == undivided(request)
            assert answer[0].prompt_report.cached_tokens == max(len(tokens) - 16, 0)
            tokens = request.tokens + [output.token for output in answer]
            if turn == 1:
                redis.from_url(cluster.url).flushall()
            await cluster.indexed(tokens, len(tokens) // 16 - 1)
            while [member.load for member in await cluster.dispatcher.fleet.registry.snapshot()] != [0] * 3:
                await asyncio.sleep(0.05)
        assert sorted(reader.engine.scheduler.generated_tokens for reader in readers) == [0, 3 * 47]
        assert source.engine.scheduler.prefill_tokens == 32 + 2 * 48  # it borrowed what the reader had generated

    run(scenario)
