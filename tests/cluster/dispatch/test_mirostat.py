"""Mirostat's mu goes from worker to worker by way of the dispatcher's record."""

import copy

from sampling_cases import filtered_records
from tiny import alone, engine_for, essence


def test_answers_keep_their_bits_through_a_migration_and_then_a_death(run, checkpoints):
    folder = checkpoints.chatty()
    requests = filtered_records(folder)
    expected = alone(engine_for(folder), copy.deepcopy(requests))

    async def scenario(cluster):
        found, last = await cluster.interrupted(requests, (8, 20))
        assert [list(map(essence, answer)) for answer in found] == expected
        assert last.report().generated_tokens >= 10 * len(requests)

    run(scenario, folder)
