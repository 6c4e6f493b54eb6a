"""A hybrid's state between real workers, over real channels and Redis."""

import asyncio
import copy

import pytest
from in_process_cluster import until
from tiny import alone, engine_for, essence, prompt, record

slow = pytest.mark.slow


@pytest.mark.parametrize(
    ("model", "prefill", "decode", "transport"),
    [
        ("qwen3.5", 1, 2, "tcp"),
        pytest.param("qwen3.5", 2, 2, "shm", marks=slow),
        pytest.param("nemotron3", 4, 1, "shm", marks=slow),
        pytest.param("granite4", 2, 1, "tcp", marks=slow),
    ],
)
def test_a_conversation_through_the_split_between_any_sizes(run, checkpoints, model, prefill, decode, transport):
    """Each turn's prefill worker borrows the snapshot that the decode worker took in the last answer."""
    folder = checkpoints.mixture(model)
    sizes = {"prefill_tensor_parallel_size": prefill, "tensor_parallel_size": decode, "kv_transport": transport}
    plain = engine_for(folder, enable_prefix_caching=False)

    async def scenario(cluster):
        source, reader = [await cluster.start(role, **sizes) for role in ("prefill", "decode")]
        tokens, cached = [], []
        for turn in range(3):
            request = record(tokens + prompt(30, turn), 24, turn)
            outputs = await cluster.answer(request)
            assert [list(map(essence, outputs))] == alone(plain, [request])
            cached.append(outputs[0].prompt_report.cached_tokens)
            tokens = request.tokens + [output.token for output in outputs]
            await cluster.indexed(tokens, (len(tokens) - 1) // 16)
        assert cached == [0, 48, 96] and not reader.engine.scheduler.prefill_tokens
        assert source.engine.scheduler.prefill_tokens == 29 + (83 - 48) + (137 - 96)

    run(scenario, folder)


def test_answers_migrate_in_full_flow_and_nothing_is_computed_twice(run, checkpoints):
    folder = checkpoints.mixture("qwen3.5")
    requests = [record(prompt(20, seed), 200, seed) for seed in range(3)]

    async def scenario(cluster):
        leaving = await cluster.start("decode", enable_prefix_caching=False)
        schedule = leaving.engine.scheduler.schedule

        def held_up():
            """So that the answers cannot end before the drain."""
            return leaving.engine.scheduler.generated_tokens > 30 and leaving.state == "ready"

        leaving.engine.scheduler.schedule = lambda *given: None if held_up() else schedule(*given)
        answers = asyncio.gather(*map(cluster.answer, requests))
        await until(held_up)
        heir = await cluster.start("decode", enable_prefix_caching=False)
        await cluster.dispatcher.fleet.refresh()
        await cluster.dispatcher.drain(leaving.id, True)
        assert [list(map(essence, answer)) for answer in await answers] == alone(engine_for(folder), requests)
        assert (heir.report().migrated_requests, heir.engine.scheduler.prefill_tokens) == (3, 0)

    run(scenario, folder)


@slow
def test_an_answer_migrates_and_then_loses_its_worker(run, checkpoints):
    folder = checkpoints.mixture("nemotron3")
    requests = [record(prompt(40), 60, 1)]
    expected = alone(engine_for(folder), copy.deepcopy(requests))

    async def scenario(cluster):
        answers, last = await cluster.interrupted(requests, (10, 30))
        assert [list(map(essence, answer)) for answer in answers] == expected
        assert last.engine.scheduler.prefill_tokens == 40 + 30 - 1

    run(scenario, folder)
