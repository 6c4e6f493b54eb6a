"""Sliding windows free what has left them, and every use of the cache works by group."""

import msgspec
import pytest
from tiny import DEVICES, alone, engine_for, generate, prompt, record
from wire import Wire

from batonserve.engine.cache.layout import CacheLayout, Place
from batonserve.messages import Donor, Offer
from batonserve.models.cache_spec import FULL, CacheSpec

WINDOW = 21
SLIDING, WHOLE = "sliding_attention", "full_attention"
RECORDS = [record(prompt(300)[:200] + prompt(length), 40, seed) for seed, length in enumerate((1, 30, 77, 130))]
SMALL_STEPS = {"block_size": 16, "max_num_batched_tokens": 32}


@pytest.fixture(scope="module")
def mixed(checkpoints):
    """Five layers in three groups, one of them padded."""
    kinds = [SLIDING, SLIDING, WHOLE, SLIDING, WHOLE]
    return checkpoints.mixture(
        "qwen2-moe", num_hidden_layers=5, layer_types=kinds, use_sliding_window=True, sliding_window=WINDOW
    )


@pytest.fixture(scope="module", params=[DEVICES[0], DEVICES[2]])
def device(request):
    return request.param | SMALL_STEPS


def with_full_kv(folder, records, monkeypatch, **settings):
    """The same model, with every block of every layer kept."""
    with monkeypatch.context() as patch:
        patch.setattr(CacheSpec, "oldest_needed", lambda *_: 0)
        engine = engine_for(folder, **settings)
        assert engine.cache.layout.groups == (FULL,)
        return alone(engine, records)


def test_layers_are_dealt_into_groups_of_one_depth():
    window = CacheSpec.for_window(1024)
    layout = CacheLayout.of(([window] * 5 + [FULL]) * 8, 64, 131072, 4096)
    assert (layout.groups, layout.depth) == ((FULL, *[window] * 5), 8)
    assert layout.places[4:8] == (Place(5, 0), Place(0, 0), Place(1, 1), Place(2, 1))
    assert [layout.levels_stored(layers) for layers in (5, 6, 47, 48)] == [0, 1, 7, 8]
    assert 6 * layout.blocks_for(32768) > 5 * layout.decoding_blocks(32768)
    assert CacheLayout.of([window, FULL], 64, 1024, 4096).groups == (FULL,)  # no token ever leaves the window
    assert len(CacheLayout.of([FULL] * 63 + [window], 64, 4096, 4096).groups) == 9


def test_windows_serve_a_prompt_many_times_longer_than_the_pool(checkpoints, device, monkeypatch):
    folder, requests = checkpoints.mixture("mistral"), [record(prompt(1900), 30, 1, prompt_logprobs=0)]
    engine = engine_for(folder, pipelined=True, num_gpu_blocks_override=7, **device)
    assert generate(engine, requests * 2) == with_full_kv(folder, requests, monkeypatch, **device) * 2


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"kv_cache_dtype": "int8", "enable_return_routed_experts": True},
        {"speculative_config": {"method": "ngram", "prompt_lookup_min": 1, "adaptive": False}},
        {"speculative_config": {"method": "draft", "adaptive": False}},
    ],
    ids=["plain", "8 bits and routes", "ngram", "draft"],
)
def test_mixed_groups_give_the_bits_of_full_kv_whatever_the_engine_does(mixed, device, settings, monkeypatch):
    drafts = settings.get("speculative_config", {}).get("method") == "draft"
    if drafts:
        settings = {"speculative_config": settings["speculative_config"] | {"model": str(mixed)}}
    params = {"return_routed_experts": "enable_return_routed_experts" in settings}
    records = [msgspec.structs.replace(r, params=msgspec.structs.replace(r.params, **params)) for r in RECORDS]
    plain = {name: value for name, value in settings.items() if name != "speculative_config"}
    expected = with_full_kv(mixed, records, monkeypatch, **device | plain)

    small = {"max_model_len": 384, "num_gpu_blocks_override": 16, "swap_space": 0.05}
    engine = engine_for(mixed, pipelined=True, **device | settings | small)
    assert generate(engine, records * 2) == expected * 2
    computed = engine.scheduler.prefill_tokens
    assert [generate(engine, [each])[0] for each in records] == expected
    assert engine.scheduler.prefill_tokens - computed < 4 * 16 and engine.swap.restored_tokens
    assert not drafts or engine.scheduler.accepted_tokens == engine.scheduler.drafted_tokens > 0


def test_a_prefix_hit_needs_each_windows_last_blocks_and_no_others(mixed):
    engine = engine_for(mixed, **SMALL_STEPS)
    generate(engine, [record(prompt(161), 1)])
    pool, again = engine.cache.pool, engine.prepare("", record(prompt(161)))

    def hit_without(index):
        key = next(k for k in pool._by_key if k == again.allocation.keys[index] + b"\2")
        pool._uncache(pool.find(key))
        return engine.cache.cached_tokens(again)

    assert engine.cache.cached_tokens(again) == 160
    assert [hit_without(index) for index in (2, 8, 6, 5)] == [160, 128, 96, 80]


@pytest.mark.parametrize("pipelined", [False, True])
def test_a_handoff_and_a_loan_move_only_live_blocks(mixed, pipelined, monkeypatch):
    request, offers = record(prompt(330), 20, 1), []
    (expected,) = with_full_kv(mixed, [request], monkeypatch, **SMALL_STEPS)
    wire = Wire(mixed, pipelined=pipelined, **SMALL_STEPS)
    wire.lose = lambda message: isinstance(message, Offer) and offers.append(message)
    pool = wire.decode.engine.rank.memory.pool
    for worker in wire.workers.values():
        worker.engine.rank.memory.pool.array[...] = float("nan")

    wire.send("handoff", request)
    wire.settle()
    assert list(map(len, offers[-1].blocks)) == [21, 2, 2] and any(offer.levels for offer in offers)
    assert wire.decode.report().kv_bytes_received == 25 * pool.nbytes // pool.shape[1]

    wire.decode.engine.cache.forget()
    wire.decode._imports._prompt_seconds = lambda start, end: 1e3  # so that borrowing pays on any machine
    wire.send("loan", request, prefill=None, donor=Donor("prefill", 320))
    wire.settle()
    assert list(map(len, offers[-1].blocks)) == [20, 2, 2] and wire.decode.report().prefill_tokens == 9
    assert wire.answers["handoff"] == wire.answers["loan"] == expected and wire.clean()
