"""Every family in the table keeps exactness, whatever its windows, norms and experts."""

import pytest
from in_process_cluster import follower_thread
from tiny import DEVICES, alone, config_for, engine_for, families, generate, prompt, record
from wire import Wire

from batonserve.cluster.distributed.rendezvous import gather
from batonserve.cluster.distributed.tensor_parallel import TensorParallelGroup
from batonserve.engine.builder import build_engine, load_kernels
from batonserve.messages import Record

RECORDS = [record(prompt(length), 20, seed) for seed, length in enumerate((1, 15, 47, 100))]


@pytest.mark.parametrize("device", [DEVICES[0], DEVICES[2]])
@pytest.mark.parametrize("name", families())
def test_in_a_crowd_through_the_split_new_and_resumed(checkpoints, name, device):
    """The crowd finds a prompt in the cache. A resumed record is what a failover gives to another worker."""
    folder = checkpoints.mixture(name)
    expected = alone(engine := engine_for(folder, pipelined=False, **device), RECORDS)
    resumed = [
        Record(each.tokens + [step[0] for step in answer[:9]], each.prompt_length, each.params)
        for each, answer in zip(RECORDS, expected, strict=True)
    ]
    expected += [answer[9:] for answer in expected]
    computed = engine.scheduler.prefill_tokens
    assert generate(engine, RECORDS + resumed) == expected
    assert engine.scheduler.prefill_tokens - computed < sum(len(each.tokens) for each in RECORDS + resumed) - 90
    wire = Wire(folder, max_num_batched_tokens=19, enable_prefix_caching=False, **device)
    for index, request in enumerate(RECORDS + resumed):
        wire.send(str(index), request)
    wire.settle()
    assert [wire.answers[str(index)] for index in range(8)] == expected
    assert wire.clean() and not wire.decode.report().prefill_tokens


@pytest.mark.parametrize("name", families(quick=["deepseek-v3"]))
def test_drafts_change_no_bit(checkpoints, name):
    """Every token of a small vocabulary soon comes again, so there are n-gram drafts, most of them wrong."""
    folder = checkpoints.mixture(name)
    favoured = dict.fromkeys(range(3, 7), 30.0)
    records = [record(prompt(length), 24, seed, logit_bias=favoured) for seed, length in enumerate((15, 47))]
    drafting = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1, "adaptive": False}
    engine = engine_for(folder, speculative_config=drafting)
    assert generate(engine, records) == alone(engine_for(folder), records)
    assert 0 < engine.scheduler.accepted_tokens < engine.scheduler.drafted_tokens


@pytest.mark.parametrize(
    ("name", "ranks", "settings"),
    [
        *(pytest.param(*row.values, 2, {}, marks=row.marks) for row in families(quick=["olmo3", "deepseek-v3"])),
        *(
            pytest.param(name, 2, {"dtype": "bfloat16", "kv_cache_dtype": "fp8", **more}, marks=pytest.mark.slow)
            for name, more in {
                "gemma4-moe": {"quantization": "wint8"},
                "gpt-oss": {"enable_expert_parallel": True},
            }.items()
        ),
        pytest.param(
            "olmo2", 4, {"dtype": "bfloat16", "quantization": "wint8"}, marks=pytest.mark.slow, id="few KV heads"
        ),
    ],
)
def test_several_ranks_give_the_bits_of_one(checkpoints, name, ranks, settings):
    folder = checkpoints.mixture(name)
    engine_config = config_for(
        folder, backend="torch", tensor_parallel_size=ranks, max_num_batched_tokens=30, **settings
    )
    first = engine_config.for_rank("decode", 0)
    kernels = load_kernels(first)

    def spawn(invitation):
        return follower_thread(engine_config.for_rank("decode", invitation.rank), invitation, False)

    rank_group = TensorParallelGroup(gather(first, kernels.backend, "127.0.0.1", spawn))
    engine = build_engine(first, kernels, pipelined=False, rank_group=rank_group)
    records = [record(prompt(length), 4, seed) for seed, length in enumerate((1, 47))]
    assert generate(engine, records) == alone(engine_for(folder, **settings), records)
    rank_group.close()
