"""What DeepSeek V3.2 and GLM-5 need beyond the tests of every family."""

import json

import numpy as np
import pytest
import transformers
from in_process_cluster import tensor_parallel_engine
from published import by_compressed_tensors
from tiny import alone, config_for, engine_for, error_against_transformers, generate, prompt, record, rewritten
from wire import Wire

from batonserve import BatonError
from batonserve.engine.teacher_forcing import read_logits
from batonserve.models.loading.config_reader import parse_config

RECORDS = [record(prompt(length), 6, seed) for seed, length in enumerate((1, 60))]


@pytest.fixture
def raw(checkpoints):
    return json.loads((checkpoints.mixture("glm5") / "config.json").read_text())


@pytest.mark.parametrize(
    "change", [{"index_topk": 64}, {"indexer_rope_interleave": False}, {"indexer_types": ["full", "shared", "shared"]}]
)
def test_the_choice_of_keys_shows_in_the_logits(checkpoints, tmp_path, change):
    folder = checkpoints.mixture("glm5")
    assert error_against_transformers(folder, engine_for(rewritten(folder, tmp_path / "other", **change)), 40) > 0.05


@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"index_topk_pattern": "FSFSSFF"},
        {"index_topk_freq": 3},
        {"index_topk_freq": 4, "index_skip_topk_offset": 3},
    ],
)
def test_the_layers_that_share_a_choice_are_those_of_transformers(raw, keys):
    lists = dict.fromkeys(["indexer_types", "layer_types", "mlp_layer_types"])
    config = parse_config(raw | lists | keys | {"num_hidden_layers": 7}, {})
    expected = transformers.GlmMoeDsaConfig(num_hidden_layers=7, **keys).indexer_types
    assert [layer.mixer.shares_choice for layer in config.stack] == [kind == "shared" for kind in expected]


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("q_lora_rank", 0),
        ("index_topk", 0),
        ("index_head_dim", 8),
        ("index_group_size", 4),
        ("indexer_types", ["shared", "full", "full"]),
        ("indexer_types", ["full"]),
        ("indexer_types", ["full", "none", "full"]),
        ("layer_types", ["full_attention"] * 3),
    ],
)
def test_a_key_that_cannot_be_honoured_is_refused_by_name(raw, key, value):
    with pytest.raises(BatonError, match=key):
        parse_config(raw | {key: value}, {})


@pytest.mark.parametrize(("codes", "rows"), [("auto", 79), ("fp8", 80)])
def test_a_block_has_the_latents_and_the_indexers_keys(codes, rows):
    engine_config = config_for(
        "deepseek-v3.2", load_format="dummy", max_model_len=64, block_size=64, kv_cache_dtype=codes
    )
    assert engine_config.block_shape == (1, 1, rows, 576)


def test_the_indexers_keys_come_back_from_the_swap_space(checkpoints):
    records = [record(prompt(99, seed), 4, seed) for seed in range(3)]
    engine = engine_for(checkpoints.mixture("glm5"), max_model_len=128, num_gpu_blocks_override=8, swap_space=0.01)
    expected = alone(engine, records)
    for _ in range(2):
        assert [generate(engine, [each])[0] for each in records] == expected
    assert engine.swap.restored_tokens >= 2 * 80


@pytest.mark.slow
@pytest.mark.parametrize("cache", ["fp8", "int8"])
def test_fp8_weights_and_an_8_bit_cache_through_the_split_and_on_two_ranks(checkpoints, tmp_path, cache):
    """As published, the weights have a scale for each block, and the indexer's `weights_proj` is not quantised."""
    source = checkpoints.mixture("glm5", hidden_size=128, moe_intermediate_size=128, intermediate_size=128)
    ignore = ["lm_head", r"re:.*\.gate$", "re:.*weights_proj"]
    packed, plain = by_compressed_tensors(source, tmp_path, {"Linear": "FP8_BLOCK"}, ignore)
    settings = {"kv_cache_dtype": cache}
    engine = engine_for(packed, **settings)
    expected = alone(engine, RECORDS)
    wire = Wire(packed, max_num_batched_tokens=19, enable_prefix_caching=False, **settings)
    for index, request in enumerate(RECORDS):
        wire.send(str(index), request)
    wire.settle()
    assert [wire.answers[str(index)] for index in range(2)] == expected and not wire.decode.report().prefill_tokens
    with tensor_parallel_engine(packed, **settings) as parallel:
        assert generate(parallel, RECORDS) == expected
    found, wanted = (np.concatenate(list(read_logits(each, prompt(12)))) for each in (engine, engine_for(plain)))
    assert np.median(np.linalg.norm(found - wanted, axis=1) / np.linalg.norm(wanted, axis=1)) < 0.2
