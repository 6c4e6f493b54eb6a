"""Adapters and images in a gang, and from worker to worker."""

import copy

import pytest
from stations import follower_thread
from supplied import case_of
from tiny import essence, generate, plan_for

from batonserve.cluster.gang import Gang
from batonserve.cluster.muster import gather
from batonserve.engine.assembly import build_engine, load_kernels


@pytest.mark.parametrize(("kind", "size", "by_experts"), [("adapters", 4, False), ("ernie-vl", 2, True)])
def test_several_ranks_give_the_bits_of_one(checkpoints, kind, size, by_experts):
    case = case_of(checkpoints, kind)
    ranks = {"tensor_parallel_size": size, "enable_expert_parallel": by_experts}
    plan = plan_for(case.folder, backend="torch", max_num_batched_tokens=61, **ranks | case.settings)
    kernels = load_kernels(first := plan.for_rank("decode", 0))
    spawn = lambda invitation: follower_thread(plan.for_rank("decode", invitation.rank), invitation)  # noqa: E731
    gang = Gang(gather(first, kernels.backend, "127.0.0.1", spawn))
    assert generate(build_engine(first, kernels, crew=gang), case.records[-4:]) == case.expected[-4:]
    gang.close()


def test_answers_keep_their_bits_through_a_migration_and_then_a_death(run, checkpoints):
    case = case_of(checkpoints, "ernie-vl")

    async def scenario(cluster):
        found, last = await cluster.interrupted(copy.deepcopy(case.records), (4, 10), **case.settings)
        assert [list(map(essence, answer)) for answer in found] == case.expected
        assert last.engine.supplier.features.encoded and last.engine.supplier.adapters.holders

    run(scenario, case.folder)
