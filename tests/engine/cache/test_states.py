"""A real hybrid's recurrent state keeps its bits through every use of the cache."""

import msgspec
import pytest
from heads import headed
from tiny import DEVICES, alone, config_for, engine_for, generate, prompt, record
from wire import Wire

from batonserve.engine.probe import probe
from batonserve.errors import BatonError
from batonserve.kernels.state_table import MOST_DRAFTED
from batonserve.messages import Donor, Offer, Pause, Paused, PoolingTask, Record
from batonserve.sampling_params import SamplingParams

RECORDS = [record(prompt(300)[:100] + prompt(length), 70, seed) for seed, length in enumerate((1, 30, 77, 50))]
SMALL_STEPS = {"block_size": 16, "max_num_batched_tokens": 48}
UNCACHED = {"enable_prefix_caching": False}


@pytest.fixture(scope="module", params=["qwen3.5-moe", pytest.param("nemotron3", marks=pytest.mark.slow)])
def hybrid(checkpoints, request):
    return checkpoints.mixture(request.param)


@pytest.fixture(scope="module", params=[DEVICES[0], DEVICES[2]])
def device(request):
    return request.param | SMALL_STEPS


def drafting(method, **more):
    return {"speculative_config": {"method": method, "adaptive": False, **more}}


def pool_for(folder, states, **settings):
    """Settings for a pool of one context, and so many further states."""
    engine_config = config_for(folder, max_model_len=256, **settings)
    blocks = engine_config.context_blocks + states * engine_config.cache_layout.blocks_a_state
    return {"max_model_len": 256, "num_gpu_blocks_override": -(-blocks // engine_config.dimensions.cache_groups)}


def spoil(engine):
    """So that a step that reads a block before anything has written it shows."""
    pool = engine.rank.memory.pool
    ones = engine.kernels.backend.download(pool.view((pool.nbytes,), "uint8"))
    ones[:] = 255
    engine.kernels.backend.copy(pool.view((pool.nbytes,), "uint8"), engine.kernels.backend.upload(ones))


@pytest.mark.parametrize(
    "settings",
    [{}, pytest.param({"kv_cache_dtype": "int8", "enable_return_routed_experts": True}, marks=pytest.mark.slow)],
    ids=["plain", "8 bits and routes"],
)
def test_a_crowd_in_a_small_pool_is_preempted_swapped_and_cached(hybrid, device, settings):
    params = {"return_routed_experts": bool(settings)}
    records = [msgspec.structs.replace(r, params=msgspec.structs.replace(r.params, **params)) for r in RECORDS]
    records += [record(prompt(20, seed), 200, seed, prompt_logprobs=1) for seed in range(3)]
    expected = alone(engine_for(hybrid, **device | settings | UNCACHED), records)

    small = pool_for(hybrid, 2, **device | settings) | {"swap_space": 0.05}
    engine = engine_for(hybrid, pipelined=True, **device | settings | small)
    assert probe(engine).exact
    assert generate(engine, records) == expected and engine.scheduler.preemptions
    for _ in range(2):
        computed = engine.scheduler.prefill_tokens
        assert [generate(engine, [each])[0] for each in records[:4]] == expected[:4]
    assert engine.scheduler.prefill_tokens - computed < sum(len(each.tokens) for each in RECORDS) / 2
    assert engine.swap.restored_tokens


@pytest.mark.parametrize(
    "drafter", ["ngram", "itself", "another hybrid", pytest.param("attention", marks=pytest.mark.slow)]
)
def test_drafts_leave_no_trace_in_the_state_or_its_snapshots(checkpoints, hybrid, device, drafter):
    favoured = dict.fromkeys(range(3, 6), 30.0) if drafter == "ngram" else None
    first = [record(prompt(length), 90, seed, logit_bias=favoured) for seed, length in enumerate((15, 47))]
    plain = engine_for(hybrid, **device | UNCACHED)
    expected = alone(plain, first)
    answered = [each.tokens + [step[0] for step in answer] for each, answer in zip(first, expected, strict=True)]
    second = [record(tokens + prompt(9), 5) for tokens in answered]

    models = {"itself": lambda: hybrid, "another hybrid": lambda: checkpoints.mixture("qwen3.5")}
    if drafter == "ngram":
        settings = drafting("ngram", prompt_lookup_min=1, num_speculative_tokens=3 * MOST_DRAFTED)
    else:
        settings = drafting("draft", model=str(models.get(drafter, checkpoints.get)()))
    engine = engine_for(hybrid, pipelined=True, max_num_seqs=32, **device | settings)
    assert generate(engine, first) == expected
    scheduler = engine.scheduler
    assert scheduler.drafted_tokens and (scheduler.accepted_tokens == scheduler.drafted_tokens) == (drafter == "itself")
    assert [engine.cache.cached_tokens(engine.prepare("", each)) >= 64 for each in second] == [True, True]
    assert generate(engine, second) == alone(plain, second)


@pytest.mark.parametrize("pipelined", [False, True])
def test_a_handoff_moves_the_last_state_and_a_loan_a_snapshot(hybrid, pipelined):
    request, offers = record(prompt(150), 40, 1), []
    plain = engine_for(hybrid, **SMALL_STEPS | UNCACHED)
    (expected,) = alone(plain, [request])
    wire = Wire(hybrid, pipelined=pipelined, **SMALL_STEPS)
    wire.lose = lambda message: isinstance(message, Offer) and offers.append(message)
    pool, state_blocks = wire.decode.engine.rank.memory.pool, wire.decode.engine.cache.layout.blocks_a_state
    for worker in wire.workers.values():
        spoil(worker.engine)
        worker._imports._prompt_seconds = lambda start, end: 1e3  # so that borrowing pays on any machine

    wire.send("first", request)
    wire.settle()
    assert [len(offer.state) for offer in offers] == [0] * (len(offers) - 1) + [state_blocks] and len(offers) > 3
    assert wire.decode.report().kv_bytes_received == (10 + state_blocks) * pool.nbytes // pool.shape[1]
    assert wire.answers["first"] == expected

    turn = record(request.tokens + [step[0] for step in expected] + prompt(30), 5)
    wire.send("next", turn, donor=Donor("decode", 176))
    wire.settle()
    assert (wire.prefill.report().prefill_tokens, wire.decode.report().prefill_tokens) == (149 + 219 - 176, 0)
    assert [wire.answers["next"]] == alone(plain, [turn]) and wire.clean()


@pytest.mark.slow
def test_a_state_migrates_with_a_heads_drafts_in_flight(checkpoints):
    model = headed(checkpoints, "qwen3.5")
    request = record(prompt(20), 40, 3, temperature=6.0, top_k=0, top_p=1.0, min_p=0.0)
    (expected,) = alone(engine_for(model.folder, **UNCACHED), [request])
    wire = Wire(model.folder, **SMALL_STEPS | UNCACHED | drafting("mtp", num_speculative_tokens=3))
    paused = []
    wire.lose = lambda message: isinstance(message, Paused) and not paused.append(message.attempt)

    def migrate(attempt, after):
        wire.send(attempt, request, prefill=None)
        wire.until(lambda: len(wire.answers[attempt]) >= after)
        wire.post("ingress", "decode", Pause(attempt))
        wire.until(lambda: attempt in paused)
        wire.turn()
        tokens = request.tokens + [step[0] for step in wire.answers[attempt]]
        donor = Donor("decode", len(tokens) - 1, attempt)
        wire.send(f"{attempt} heir", msgspec.structs.replace(request, tokens=tokens), "prefill", None, donor)
        wire.settle()
        return wire.answers[attempt] + wire.answers[f"{attempt} heir"]

    assert [migrate(str(after), after) for after in (1, 9, 12, 25)] == [expected] * 4
    heir = wire.prefill.report()
    assert (heir.migrated_requests, heir.prefill_tokens) == (4, 0) and wire.clean()
    assert 0 < wire.decode.report().accepted_tokens < wire.decode.report().drafted_tokens


def test_an_offer_without_its_state_is_recomputed(hybrid):
    request = record(prompt(40), 5)
    wire = Wire(hybrid, **SMALL_STEPS)
    wire.lose = lambda message: isinstance(message, Offer) and message.state.clear()
    wire.send("0", request)
    wire.settle()
    assert [wire.answers["0"]] == alone(wire.prefill.engine, [request])
    assert wire.decode.report().prefill_tokens == 39 and wire.clean()


def test_a_hybrid_pools_from_a_snapshot(checkpoints):
    def pooled(engine):
        record = Record(prompt(90), 90, SamplingParams(), pooling=PoolingTask(89))
        (output,) = engine.run([engine.prepare_pooling("", record)])
        return output.prompt_report.pooled, output.prompt_report.cached_tokens

    engine = engine_for(checkpoints.mixture("qwen3.5"), runner="pooling", **SMALL_STEPS)
    assert probe(engine).exact
    vector, cached = pooled(engine)
    assert (cached, pooled(engine)) == (0, (vector, 80))


def test_a_pool_must_hold_a_context_and_its_state(hybrid):
    blocks = pool_for(hybrid, 0)["num_gpu_blocks_override"]
    with pytest.raises(BatonError, match="one context of 256 with its recurrent state needs"):
        config_for(hybrid, max_model_len=256, num_gpu_blocks_override=blocks - 1)
