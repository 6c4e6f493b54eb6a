"""Requests that leave a worker with their KV, over real channels and Redis."""

import asyncio
import copy

import pytest
from in_process_cluster import until
from sampling_cases import processed_records
from tiny import alone, engine_for, essence, prompt, record

from batonserve.errors import RequestError


def gate(worker, is_open):
    """While it is shut, the worker hears, and schedules nothing."""
    scheduler, schedule = worker.engine.scheduler, worker.engine.scheduler.schedule
    scheduler.schedule = lambda *given: schedule(*given) if is_open() else None


async def essences(answers):
    return [list(map(essence, answer)) for answer in await asyncio.gather(*answers)]


@pytest.mark.parametrize("way", ["drain", "stop"])
def test_every_feature_moves_with_its_kv_and_nothing_is_computed_twice(run, checkpoints, way):
    folder = checkpoints.chatty()
    requests = processed_records(folder)
    expected = alone(engine_for(folder), copy.deepcopy(requests))
    settings = {"enable_prefix_caching": way == "stop", "max_num_seqs": 128}  # so all are scored before one ends

    async def scenario(cluster):
        leaving = await cluster.start("decode", **settings)
        scheduler = leaving.engine.scheduler
        all_came = False
        gate(leaving, lambda: all_came and (scheduler.waiting or any(not s.is_under_way for s in scheduler.running)))
        answers = [asyncio.create_task(cluster.answer(request)) for request in requests]
        all_came = await until(lambda: len(scheduler.waiting) == len(requests))
        cluster.worker_loops[leaving]._channel.wake()
        await until(lambda: [s.is_under_way for s in list(scheduler.running)] == [True] * len(requests))
        heir = await cluster.start("decode", **settings)
        await until(lambda: all(a.received for a in cluster.dispatcher.workers.clients[leaving.id].attempts.values()))
        await cluster.dispatcher.fleet.refresh()
        await (cluster.worker_loops[leaving].stop() if way == "stop" else cluster.dispatcher.drain(leaving.id, True))
        assert await essences(answers) == expected
        assert heir.report().migrated_requests == len(requests)
        assert heir.engine.scheduler.prefill_tokens == 0
        await until(lambda: leaving.state == "drained" and not scheduler.cache.pool.held)

    run(scenario, folder)


def test_a_prompt_that_is_half_computed_moves_too(run, checkpoints):
    request = record(prompt(700), seed=1)
    expected = alone(engine_for(checkpoints.get()), [request])

    async def scenario(cluster):
        leaving = await cluster.start("decode", max_num_batched_tokens=100)
        gate(leaving, lambda: leaving.engine.scheduler.prefill_tokens < 300)
        answer = asyncio.create_task(cluster.answer(request))
        await until(lambda: leaving.engine.scheduler.prefill_tokens == 300)
        heir = await cluster.start("decode")
        await cluster.dispatcher.drain(leaving.id, True)
        assert await essences([answer]) == expected and heir.engine.scheduler.prefill_tokens == 399

    run(scenario)


@pytest.mark.parametrize("room", [True, False])
def test_a_full_worker_sheds_a_request_if_another_has_room_and_else_preempts(run, checkpoints, room, monkeypatch):
    monkeypatch.setattr("batonserve.decode.shedding.SHED_SECONDS", 600)
    requests = [record(prompt(60, seed), 60, seed) for seed in range(2)]
    expected = alone(engine_for(checkpoints.get()), requests)

    async def scenario(cluster):
        cluster.dispatcher.migrator.rebalance = lambda _: None  # or they would move while they wait
        full = await cluster.start("decode", max_model_len=128, num_gpu_blocks_override=10)
        gate(full, lambda: False)
        answers = [asyncio.create_task(cluster.answer(request)) for request in requests]
        await until(lambda: len(full.engine.scheduler.waiting) == 2)
        other = await cluster.start("decode" if room else "prefill", max_model_len=128)
        await cluster.dispatcher.fleet.refresh()
        del full.engine.scheduler.schedule
        assert await essences(answers) == expected
        assert (other.report().migrated_requests, full.report().preemptions) == ((1, 0) if room else (0, 1))
        assert other.engine.scheduler.prefill_tokens == 0

    run(scenario)


def test_a_drain_ends_by_its_deadline_and_its_request_waits_for_another_worker(run, checkpoints):
    request = record(prompt(30), 40, seed=1)
    expected = alone(engine_for(checkpoints.get()), [request])

    async def scenario(cluster):
        only = await cluster.start("decode", drain_timeout_seconds=0.2)
        gate(only, lambda: only.engine.scheduler.generated_tokens < 10)
        answer = asyncio.create_task(cluster.answer(request))
        await until(lambda: only.engine.scheduler.generated_tokens == 10)
        with pytest.raises(RequestError, match="last worker"):
            await cluster.dispatcher.drain(only.id, True)
        await cluster.worker_loops[only].stop()
        await cluster.start("prefill")
        assert await essences([answer]) == expected

    run(scenario)


def test_the_requests_of_an_ingress_that_has_fallen_silent_are_freed(run):
    async def scenario(cluster):
        worker = await cluster.start("decode", worker_timeout_seconds=1)
        gate(worker, lambda: not worker.engine.scheduler.generated_tokens)
        answer = asyncio.create_task(cluster.answer(record(prompt(30))))
        await until(lambda: worker.engine.scheduler.generated_tokens)
        for task in cluster.dispatcher.tasks._tasks:
            task.cancel()
        await until(lambda: not worker.engine.cache.pool.held)
        assert cluster.dispatcher.workers.clients[worker.id].attempts and not answer.done()
        answer.cancel()

    run(scenario)


def test_a_request_that_breaks_engines_is_failed_after_three(run, checkpoints):
    harmless = record(prompt(30), seed=1)
    expected = alone(engine_for(checkpoints.get()), [harmless])

    async def scenario(cluster):
        workers = [await cluster.start("decode") for _ in range(4)]
        for runner in (worker.engine.runner for worker in workers):
            runner.launch = lambda step, *rest, launch=runner.launch: (
                1 / (step.tokens != [7] * 5) and launch(step, *rest)
            )
        with pytest.raises(RequestError, match="3 workers in a row died"):
            await cluster.answer(record([7] * 5))
        assert sum(bool(worker_loop._failure) for worker_loop in cluster.worker_loops.values()) == 3
        assert await essences([cluster.answer(harmless)]) == expected

    run(scenario)
