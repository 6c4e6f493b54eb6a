"""Mirostat's mu goes from worker to worker by way of the dispatcher's record."""

import asyncio
import copy

from stations import until
from steered import shaped_records
from tiny import alone, engine_for, essence


def test_answers_keep_their_bits_through_a_migration_and_then_a_death(run, checkpoints):
    folder = checkpoints.chatty()
    requests = shaped_records(folder)
    expected = alone(engine_for(folder), copy.deepcopy(requests))

    async def scenario(cluster):
        async def halting(length):
            """A worker that generates no more once an answer has this length."""
            worker = await cluster.start("decode")
            scheduler, schedule = worker.engine.scheduler, worker.engine.scheduler.schedule

            def halted():
                return any(len(s.tokens) + 30 - s.limit >= length for s in list(scheduler.running))

            scheduler.schedule = lambda drafts: None if halted() else schedule(drafts)
            return worker

        async def read(request, found):
            async for outputs in cluster.dispatcher.generate(request):
                found += map(essence, outputs)

        cluster.dispatcher._recall = lambda: None  # or they would move while they are halted
        first, answers = await halting(8), [[] for _ in requests]
        readers = asyncio.gather(*map(read, requests, answers))
        await until(lambda: max(map(len, answers)) == 8)
        second = await halting(20)
        await cluster.dispatcher.drain(first.id, True)
        await until(lambda: max(map(len, answers)) == 20)
        last = await cluster.start("decode")
        await cluster.dispatcher.fleet.refresh()
        cluster.dispatcher.lost(cluster.dispatcher._contacts[second.id], "the test says so")
        await readers
        assert answers == expected
        assert second.report().migrated_requests and last.report().generated_tokens >= 10 * len(requests)

    run(scenario, folder)
