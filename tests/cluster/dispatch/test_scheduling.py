"""The global scheduler over real workers, channels and Redis."""

import asyncio
import time

import pytest
import redis
from sequences import fix_costs
from tiny import alone, engine_for, essence, prompt, record

from batonserve.scaling import Scaling
from batonserve.step_costs import StepCosts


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


def test_each_turn_finds_the_last_also_after_redis_lost_everything(run, undivided):
    async def scenario(cluster):
        source, *readers = [await cluster.start(role) for role in ("prefill", "decode", "decode")]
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


DENSE = StepCosts((1, 256), (0.001, 0.1), 0, 0)
MIXTURE = StepCosts((1, 16, 256), (0.004, 0.06, 0.1), 0, 0)
"""A step within the gap objective has room for streams, and for no prompt."""


@pytest.mark.parametrize(("costs", "splits"), [(DENSE, False), (MIXTURE, True)], ids=["dense", "mixture"])
def test_a_flexible_fleet_splits_requests_only_where_mixed_steps_are_wasteful(run, undivided, costs, splits):
    first, second = record(prompt(20), 100, 0), record(prompt(200, 1), 8, 1)

    async def scenario(cluster):
        cluster.dispatcher.state.scaling = Scaling()
        workers = [await cluster.start(role) for role in ("prefill", "decode")]
        for worker in workers:
            fix_costs(worker._planner, costs)
        while [member.report.costs for member in await cluster.dispatcher.fleet.registry.snapshot()] != [costs] * 2:
            await asyncio.sleep(0.05)
        held = [(worker.engine, worker.engine.step) for worker in workers]
        for engine, _ in held:  # so that the first is a stream for as long as the second is being placed
            engine.step = lambda context: time.sleep(0.01) or []
        answers = []
        for request in (first, second):
            answers.append(asyncio.create_task(cluster.answer(request)))
            while sum(worker._decode.requests for worker in workers) < len(answers):
                await asyncio.sleep(0.01)
        for engine, step in held:
            engine.step = step
        assert [list(map(essence, await answer)) for answer in answers] == [undivided(first), undivided(second)]
        source, reader = (worker.report() for worker in workers)
        assert source.prefill_tokens and reader.prefill_tokens
        assert (bool(reader.kv_bytes_received), bool(source.generated_tokens)) == (splits, not splits)

    run(scenario)
