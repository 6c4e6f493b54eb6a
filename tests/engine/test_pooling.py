"""A pooled vector has the same bits whatever else the engine is doing."""

import numpy as np
import pytest
from in_process_cluster import follower_thread
from pooling_models import bits, classifier, embedder, pool, pooled_alone, pooling_record, reranker
from rig import BACKEND, HAS_GPU
from tiny import DEVICES, MIXTURES, OTHERS, config_for, engine_for, prompt, record, rewritten

from batonserve import BatonError, RequestError
from batonserve.bench.workloads.adapters import write_adapter
from batonserve.cluster.distributed.rendezvous import gather
from batonserve.cluster.distributed.tensor_parallel import TensorParallelGroup
from batonserve.engine.builder import build_engine, load_kernels
from batonserve.engine.probe import probe
from batonserve.kernels.backend import backend_class
from batonserve.kernels.gpu.kernel_set import TritonKernels
from batonserve.models.loading.checkpoint import open_checkpoint

EVERY_MODE = ("max_tokens", "mean_tokens", "weightedmean_tokens", "lasttoken")
SHARED = prompt(70)
PROMPTS = [prompt(1), prompt(17), SHARED, SHARED[:64], SHARED[:49], SHARED + prompt(60)]
LAST = [pooling_record(tokens) for tokens in PROMPTS]
WHOLE = [*(pooling_record(tokens, 0) for tokens in PROMPTS), pooling_record(SHARED, 37)]
SMALL_STEPS = {"max_num_batched_tokens": 23, "max_num_seqs": 3}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kind", ["last", "whole", "score"])
def test_batches_chunks_and_cache_hits_change_no_bit(checkpoints, device, kind):
    folder = {
        "last": embedder(checkpoints),
        "whole": embedder(checkpoints, *EVERY_MODE),
        "score": reranker(checkpoints),
    }
    records = WHOLE if kind == "whole" else LAST
    plain = engine_for(folder[kind], block_size=16, **device)
    expected = pooled_alone(plain, records)
    assert len(set(expected)) == len(records)
    for engine in (plain, engine_for(folder[kind], pipelined=True, block_size=16, **device | SMALL_STEPS)):
        found = probe(engine)
        assert found.exact and found.numerics == probe(plain).numerics
        assert bits(pool(engine, records)) == expected
        again = pool(engine, records[::-1])[::-1]
        assert bits(again) == expected
        assert [report.cached_tokens for report in again] == [each.pooling.first // 16 * 16 for each in records]


@pytest.mark.parametrize("caching", [False, True])
def test_a_preempted_mean_counts_each_token_once(checkpoints, caching):
    engine = engine_for(embedder(checkpoints, *EVERY_MODE), enable_prefix_caching=caching, **SMALL_STEPS)
    (expected,) = pooled_alone(engine, [WHOLE[5]])
    engine.cache.forget()
    sequence = engine.prepare_pooling("0", WHOLE[5])
    engine.scheduler.add(sequence)
    for steps in (3, 1, 1):
        for _ in range(steps):
            assert not engine.step()
        engine.scheduler._preempt(next(reversed(engine.scheduler.running)))
    assert 0 < sequence.accumulator.position < len(sequence.tokens)
    (output,) = engine.run([])
    assert output.prompt_report.pooled == expected


@pytest.mark.parametrize("pipelined", [False, True])
def test_sliding_windows_in_a_pool_that_just_holds_the_context(checkpoints, pipelined):
    family, changes = OTHERS["olmo3"]
    folder = embedder(checkpoints, *EVERY_MODE, family=family, **changes)
    records = [*WHOLE, pooling_record(prompt(145), 0)]
    tight = engine_for(folder, pipelined, max_model_len=145, num_gpu_blocks_override=8, **SMALL_STEPS)
    assert bits(pool(tight, records)) == pooled_alone(engine_for(folder), records)
    with pytest.raises(RequestError, match="context of 145"):
        tight.prepare_pooling("0", pooling_record(prompt(146)))


def test_a_prompt_that_is_cancelled_in_flight_gives_nothing(checkpoints):
    engine = engine_for(embedder(checkpoints), pipelined=True)
    expected = pooled_alone(engine, LAST[2:3])
    cancelled, kept = (engine.prepare_pooling(name, each) for name, each in zip("ab", LAST[1:3], strict=True))
    engine.scheduler.add(cancelled)
    engine.scheduler.add(kept)
    assert not engine.step()
    engine.scheduler.remove(cancelled)
    assert [output.prompt_report.pooled for output in engine.run([])] == expected
    assert engine.cache.pool.held == 0


@pytest.mark.parametrize("kind", ["mixture", "score"])
def test_two_ranks_give_the_bits_of_one(checkpoints, kind):
    family, changes = MIXTURES["qwen3-moe"]
    folder = reranker(checkpoints) if kind == "score" else embedder(checkpoints, *EVERY_MODE, family=family, **changes)
    records = LAST if kind == "score" else WHOLE
    parallel = {"tensor_parallel_size": 2, "enable_expert_parallel": kind == "mixture"}
    engine_config = config_for(folder, backend="torch", **parallel | SMALL_STEPS)
    first = engine_config.for_rank("decode", 0)
    kernels = load_kernels(first)

    def spawn(invitation):
        return follower_thread(engine_config.for_rank("decode", invitation.rank), invitation)

    rank_group = TensorParallelGroup(gather(first, kernels.backend, "127.0.0.1", spawn))
    engine, lone = build_engine(first, kernels, rank_group=rank_group), engine_for(folder)
    assert bits(pool(engine, records)) == pooled_alone(lone, records)
    assert engine.fingerprint == lone.fingerprint
    rank_group.close()


@pytest.mark.slow
def test_the_triton_set_agrees_with_the_cpu_set(checkpoints):
    """Without a GPU, the interpreter runs it."""
    folder, records = embedder(checkpoints, *EVERY_MODE), [WHOLE[0], WHOLE[1]]
    device = "cuda" if HAS_GPU else "cpu"
    engine_config = config_for(folder, max_num_batched_tokens=12, device=device, dtype="float32", block_size=16)
    kernels = TritonKernels(backend_class(BACKEND)(device), engine_config.dimensions)
    ours = bits(pool(build_engine(engine_config, kernels, pipelined=False), records))
    theirs = pooled_alone(engine_for(folder), records)
    np.testing.assert_allclose(*(np.frombuffer(b"".join(each), "<f4") for each in (ours, theirs)), atol=2e-4)


def test_an_adapter_changes_only_its_own_requests(checkpoints, tmp_path):
    folder = embedder(checkpoints, *EVERY_MODE)
    engine = engine_for(folder, enable_lora=True, **SMALL_STEPS)
    adapter = write_adapter(tmp_path, config_for(folder).source.config, 4, 0)
    records = [WHOLE[6], pooling_record(SHARED, 37, adapter)]
    found = bits(pool(engine, records))
    assert found == pooled_alone(engine, records)
    assert pooled_alone(engine_for(folder), records[:1]) == found[:1] != found[1:]


def test_new_weights_replace_the_score_head_too(checkpoints, tmp_path):
    old = classifier(checkpoints)
    arrays = open_checkpoint(old)
    new = rewritten(old, tmp_path / "new", arrays | {"score.weight": -arrays["score.weight"]})
    engine = engine_for(old)
    before = pooled_alone(engine, LAST[:2])
    engine.rank.load(str(new))
    assert pooled_alone(engine, LAST[:2]) == pooled_alone(engine_for(new), LAST[:2]) != before


def test_only_the_prompt_that_overflows_fails(checkpoints, tmp_path):
    source, bad = embedder(checkpoints, *EVERY_MODE), 13  # which is also the probe's first token
    arrays = {name: array.copy() for name, array in open_checkpoint(source).items()}
    arrays["embed_tokens.weight"][:, 0] = np.arange(515) == bad
    arrays["layers.0.input_layernorm.weight"][0] = 1
    arrays["layers.0.self_attn.v_proj.weight"][5, 0] = 3e38
    engine = engine_for(rewritten(source, tmp_path / "model", arrays))
    clean, spoiled = pooling_record([1, 2, 3], 0), pooling_record([1, bad, 3], 0)
    failed, good = engine.run([engine.prepare_pooling("0", spoiled), engine.prepare_pooling("1", clean)])
    assert (failed.error.code, failed.prompt_report) == ("non_finite_hidden_states", None)
    assert [good.prompt_report.pooled] == pooled_alone(engine, [clean])
    with pytest.raises(BatonError, match="trial prompt"):
        probe(engine)


def test_an_engine_refuses_the_other_kind_of_request(checkpoints):
    with pytest.raises(RequestError, match="generates nothing"):
        engine_for(embedder(checkpoints)).prepare("0", record([1]))
    with pytest.raises(RequestError, match="no embeddings"):
        engine_for(checkpoints.get()).prepare_pooling("0", LAST[0])
