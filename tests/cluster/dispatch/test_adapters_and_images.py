"""Adapters and images in a parallel group, and from worker to worker."""

import asyncio
import copy
import functools
import time

import httpx
import pytest
import redis
from controllers import ingress
from fastapi import FastAPI
from in_process_cluster import follower_thread, until
from input_cases import case_of
from tiny import config_for, essence, generate
from vision_models import MODELS, kinds

from batonserve.cluster.distributed.rendezvous import gather
from batonserve.cluster.distributed.tensor_parallel import TensorParallelGroup
from batonserve.engine.builder import build_engine, load_kernels
from batonserve.errors import RequestError
from batonserve.router.api.adapter_routes import LOAD_PATH, AdapterRoutes
from batonserve.router.control.adapters import AdapterCatalog

_QUICK_RANKS = [("adapters", 4, False), ("ernie-vl", 2, True)]
_SLOW_RANKS = [pytest.param(kind, 2, "moe" in kind, marks=pytest.mark.slow) for kind in MODELS if kind != "ernie-vl"]


@pytest.mark.parametrize(("kind", "size", "by_experts"), _QUICK_RANKS + _SLOW_RANKS)
def test_several_ranks_give_the_bits_of_one(checkpoints, kind, size, by_experts):
    case = case_of(checkpoints, kind)
    ranks = {"tensor_parallel_size": size, "enable_expert_parallel": by_experts}
    engine_config = config_for(case.folder, backend="torch", max_num_batched_tokens=61, **ranks | case.settings)
    kernels = load_kernels(first := engine_config.for_rank("decode", 0))
    spawn = lambda invitation: follower_thread(engine_config.for_rank("decode", invitation.rank), invitation)  # noqa: E731
    rank_group = TensorParallelGroup(gather(first, kernels.backend, "127.0.0.1", spawn))
    assert generate(build_engine(first, kernels, rank_group=rank_group), case.records[-4:]) == case.expected[-4:]
    rank_group.close()


@pytest.mark.slow
def test_a_data_parallel_rank_lends_its_experts_while_it_encodes(run, checkpoints):
    case = case_of(checkpoints, "ernie-vl")

    async def scenario(cluster):
        await cluster.start("decode", data_parallel_size=2, enable_expert_parallel=True, **case.settings)
        held, begun = True, []

        def slowly(encode, pixels):
            begun.append(pixels)
            while held:
                yield time.sleep(0.001)
            return (yield from encode(pixels))

        for worker in cluster.worker_loops:
            worker.engine.rank.encoder.encode = functools.partial(slowly, worker.engine.rank.encoder.encode)
        seeing = asyncio.ensure_future(cluster.answer(case.records[-1]))
        await until(lambda: begun)
        (other,) = (worker for worker in cluster.worker_loops if not worker.engine.scheduler.running)
        assert list(map(essence, await cluster.answer(case.records[3]))) == case.expected[3]
        assert other.engine.scheduler.generated_tokens and not seeing.done()
        held = False
        assert list(map(essence, await seeing)) == case.expected[-1]

    run(scenario, case.folder)


@pytest.mark.parametrize("kind", kinds(quick=["ernie-vl"]))
def test_answers_keep_their_bits_through_a_migration_and_then_a_death(run, checkpoints, kind):
    case = case_of(checkpoints, kind)

    async def scenario(cluster):
        found, last = await cluster.interrupted(copy.deepcopy(case.records), (4, 10), **case.settings)
        assert [list(map(essence, answer)) for answer in found] == case.expected
        assert last.engine.input_manager.features.encoded and last.engine.input_manager.adapters.holders

    run(scenario, case.folder)


def test_every_ingress_knows_an_adapter_once_it_is_loaded_and_an_empty_redis_loses_none(run, checkpoints):
    case = case_of(checkpoints, "adapters")
    engine_config = config_for(case.folder, enable_lora=True)
    body = {"lora_name": "a", "lora_path": case.adapters[0].folder}

    async def scenario(cluster):
        one, other = (AdapterCatalog(engine_config, ingress(cluster)) for _ in range(2))
        await until(lambda: len(one._controller.ingresses) == 2)
        AdapterRoutes(one).add_to(app := FastAPI())
        http = httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://ingress")
        plain = await cluster.start("decode")
        with pytest.raises(RequestError, match=f"{plain.id} cannot load it.*--enable-lora"):
            await http.post(LOAD_PATH, json=body)
        await cluster.start("decode", enable_lora=True)
        await cluster.worker_loops[plain].stop()
        await until(lambda: plain.id not in [worker.id for worker in one._controller.workers])
        await http.post(LOAD_PATH, json=body)
        assert other.named == {"a": case.adapters[0]}

        with redis.Redis.from_url(cluster.url) as client:
            client.flushall()
        late = AdapterCatalog(engine_config, ingress(cluster))
        assert await until(lambda: late.named) == other.named

    run(scenario, case.folder)
