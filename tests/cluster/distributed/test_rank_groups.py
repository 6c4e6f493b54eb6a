"""Any number of ranks give the bits of one. They are threads here, with real connections and Gloo."""

import asyncio
import functools
import socket
from unittest import mock

import pytest
from in_process_cluster import follower_thread, until
from rig import BACKEND
from tiny import DEVICES, alone, config_for, engine_for, essence, generate, prompt, record, trainer_model

from batonserve import LLM, BatonError, SamplingParams
from batonserve.cluster.distributed.rendezvous import Rendezvous, Wire, _Beat, gather
from batonserve.cluster.distributed.tensor_parallel import TensorParallelGroup
from batonserve.engine.builder import build_engine, load_kernels
from batonserve.kernels.staged_group import StagedGroup
from batonserve.kvtransfer.connection import Connection
from batonserve.router.dispatch.placement import is_exact

ROUTED, BY_EXPERTS = {"enable_return_routed_experts": True}, {"enable_expert_parallel": True}
REQUESTS = [record(prompt(n), 8, seed, return_routed_experts=True) for seed, n in enumerate((1, 40, 65, 90))]


@pytest.fixture(scope="module")
def expected(checkpoints):
    return functools.partial(alone, engine_for(checkpoints.mixture(), **ROUTED))


async def answers(cluster, requests):
    return [list(map(essence, answer)) for answer in await asyncio.gather(*map(cluster.answer, requests))]


@pytest.mark.parametrize(
    ("model", "size", "settings"),
    [
        ("ernie-biased", 2, {}),
        pytest.param("ernie-moe", 4, {"dtype": "bfloat16"}, marks=pytest.mark.slow),
        ("granite-moe", 2, BY_EXPERTS | {"load_format": "dummy"}),
        ("ernie-moe", 4, BY_EXPERTS | ROUTED),
        ("ernie-biased", 2, {"quantization": "block_wise_fp8", "kv_cache_dtype": "int8"}),
        ("ernie-moe", 2, BY_EXPERTS | {"quantization": "wint4"}),
    ],
)
def test_an_engine_of_several_ranks(checkpoints, model, size, settings):
    dense = model == "ernie-biased"
    folder = (
        checkpoints.get("Ernie4_5", use_bias=True, tie_word_embeddings=False) if dense else checkpoints.mixture(model)
    )
    engine_config = config_for(
        folder, backend="torch", tensor_parallel_size=size, max_num_batched_tokens=30, max_num_seqs=3, **settings
    )
    first, pipelined = engine_config.for_rank("decode", 0), size == 2
    kernels = load_kernels(first)
    spawn = lambda invitation: follower_thread(engine_config.for_rank("decode", invitation.rank), invitation, pipelined)  # noqa: E731
    rank_group = TensorParallelGroup(gather(first, kernels.backend, "127.0.0.1", spawn))
    if pipelined:
        rank_group.group = StagedGroup(kernels.backend, rank_group.group)
    engine = build_engine(first, kernels, pipelined=pipelined, rank_group=rank_group)
    lone = engine_for(folder, **settings)
    requests = [*REQUESTS, record(prompt(9), 8, 1, repetition_penalty=1.3, prompt_logprobs=1)]
    assert generate(engine, requests) == alone(lone, requests) and engine.fingerprint == lone.fingerprint
    assert engine.runner.model._parameters.unembedding.outputs == -(-515 // size)
    rank_group.close()


@pytest.mark.parametrize(
    ("prefill", "decode", "transport"), [(2, 2, "shm"), (4, 1, "tcp"), (1, 2, "shm"), (2, 4, "shm")]
)
def test_kv_and_experts_move_between_parallel_groups_of_any_sizes(
    run, checkpoints, expected, prefill, decode, transport
):
    sizes = {"prefill_tensor_parallel_size": prefill, "tensor_parallel_size": decode, "kv_transport": transport}

    async def scenario(cluster):
        source, reader = [await cluster.start(role, **sizes | ROUTED) for role in ("prefill", "decode")]
        assert await answers(cluster, REQUESTS) == expected(REQUESTS)
        assert (source.engine.scheduler.prefill_tokens, reader.engine.scheduler.prefill_tokens) == (39 + 64 + 89, 0)
        assert is_exact(cluster.dispatcher.fleet.members)

    run(scenario, checkpoints.mixture())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "parallel"),
    [
        ("deepseek-v3", {"prefill_tensor_parallel_size": 2}),
        ("deepseek-v3", BY_EXPERTS | {"data_parallel_size": 2}),
        ("glm5", BY_EXPERTS | {"data_parallel_size": 2}),
        ("gemma4-moe", {"prefill_tensor_parallel_size": 1, "tensor_parallel_size": 2}),
        ("gemma4-moe", BY_EXPERTS | {"data_parallel_size": 2}),
        ("nemotron3-latent", BY_EXPERTS | {"data_parallel_size": 2}),
        ("qwen3.5-moe", {"prefill_tensor_parallel_size": 4, "tensor_parallel_size": 2}),
    ],
)
def test_latents_and_wide_heads_move_between_parallel_groups(run, checkpoints, model, parallel):
    folder = checkpoints.mixture(model)
    settings = ROUTED | {"kv_cache_dtype": "fp8"}

    async def scenario(cluster):
        for role in ("prefill", "decode"):
            await cluster.start(role, **settings | parallel)
        assert await answers(cluster, REQUESTS) == alone(engine_for(folder, **settings), REQUESTS)
        reports = [worker.report() for worker in cluster.worker_loops]
        assert all(r.kv_bytes_received and not r.prefill_tokens for r in reports if r.role == "decode")

    run(scenario, folder)


def test_a_quantised_parallel_group_that_speculates_is_split_and_then_lost(run, checkpoints):
    folder, formats = checkpoints.mixture(), ROUTED | {"quantization": "wint4", "kv_cache_dtype": "int8"}
    drafting = {"speculative_config": {"method": "draft", "model": str(folder), "adaptive": False}}
    settings = formats | drafting | {"prefill_tensor_parallel_size": 1, "tensor_parallel_size": 2}
    requests = [record(prompt(40), 120, 1, return_routed_experts=True, presence_penalty=0.5)]

    async def scenario(cluster):
        source, first = [await cluster.start(role, **settings) for role in ("prefill", "decode")]
        answer, step = asyncio.create_task(answers(cluster, requests)), first.engine.step
        first.engine.step = lambda *given: step(*given) if first.engine.scheduler.accepted_tokens < 3 else []
        await until(lambda: first.engine.scheduler.accepted_tokens >= 3)
        second = await cluster.start("decode", **settings)
        first.engine.rank.rank_group._wires[0].close()
        assert await answer == alone(engine_for(folder, **formats), requests)
        assert source.engine.scheduler.prefill_tokens and second.engine.scheduler.accepted_tokens

    run(scenario, folder)


def test_every_rank_swaps_and_a_lost_rank_ends_its_parallel_group(run, checkpoints, expected):
    settings = ROUTED | {
        "tensor_parallel_size": 2,
        "max_model_len": 112,
        "num_gpu_blocks_override": 7,
        "swap_space": 0.01,
    }
    long = record(prompt(9), 100, 1, return_routed_experts=True)

    async def scenario(cluster):
        first = await cluster.start("decode", **settings)
        for request in REQUESTS[2:] * 2:
            assert await answers(cluster, [request]) == expected([request])
        assert first.engine.swap.restored_tokens
        answer, before = asyncio.create_task(answers(cluster, [long])), first.engine.scheduler.generated_tokens
        await until(lambda: first.engine.scheduler.generated_tokens > before + 3)
        first.engine.rank.rank_group._wires[0].close()
        second = await cluster.start("decode", **settings)
        assert await answer == expected([long]) and 0 < second.engine.scheduler.generated_tokens < 100
        with pytest.raises(RuntimeError, match="The engine failed"):
            cluster.worker_loops[first].check_health()

    run(scenario, checkpoints.mixture())


def test_a_rank_that_falls_silent_is_lost():
    with socket.create_server(("127.0.0.1", 0)) as server, socket.create_connection(server.getsockname()) as near:
        far = Wire(Connection(server.accept()[0], 1))
        rank_group = TensorParallelGroup(Rendezvous([Wire(Connection(near, 0.2))], None, False, None))
        far.send(_Beat())
        with (
            pytest.raises(BatonError, match="Rank 1 of the parallel group was lost: timed out"),
            rank_group.swapping(True, []),
        ):
            pass


def test_data_parallel_ranks_have_requests_of_their_own(run, checkpoints, expected):
    settings = ROUTED | BY_EXPERTS | {"data_parallel_size": 2}

    async def scenario(cluster):
        for role in ("prefill", "decode"):
            await cluster.start(role, **settings)
        assert await answers(cluster, REQUESTS[1:2]) == expected(REQUESTS[1:2])  # the other ranks idle
        assert await answers(cluster, REQUESTS) == expected(REQUESTS)
        reports = [worker.report() for worker in cluster.worker_loops]
        assert all(
            r.generated_tokens and r.kv_bytes_received if r.role == "decode" else r.prefill_tokens for r in reports
        )
        assert is_exact(cluster.dispatcher.fleet.members)

    run(scenario, checkpoints.mixture())


@pytest.mark.parametrize("device", DEVICES[::2])
def test_offline_ranks_are_child_processes(checkpoints, device):
    """With one card, the two share it."""

    def answer(llm):
        return llm.generate(prompt(30), SamplingParams(seed=1, max_tokens=6, logprobs=1), use_tqdm=False)

    settings, other = (
        device | {"backend": BACKEND, "cpu_threads": 1, "num_gpu_blocks_override": 200},
        checkpoints.mixture(seed=1),
    )
    llm = LLM(checkpoints.mixture(), tensor_parallel_size=2, enable_sleep_mode=True, **settings)
    llm.sleep(level=2)
    llm.update_weights(trainer_model(other).state_dict())
    rank_group = llm._engine.rank.rank_group
    with mock.patch.object(rank_group, "_loss", "Rank 1 has no room."), pytest.raises(BatonError, match="no room"):
        llm.wake_up()
    assert llm.is_sleeping()
    llm.wake_up()
    assert answer(llm) == answer(LLM(other, **settings))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"tensor_parallel_size": 3}, "3 ranks cannot share 4 heads"),
        ({"prefill_tensor_parallel_size": 8}, "8 ranks cannot share"),
        (BY_EXPERTS, "needs a model with at least one expert"),
        ({"data_parallel_size": 2}, "needs --enable-expert-parallel"),
        (BY_EXPERTS | {"data_parallel_size": 2, "tensor_parallel_size": 2}, "only one of the sizes"),
    ],
)
def test_a_parallel_group_that_cannot_be(checkpoints, settings, message):
    with pytest.raises(BatonError, match=message):
        config_for(checkpoints.get(), **settings)
