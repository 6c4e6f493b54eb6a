"""What the families with recurrent layers have beyond their rows in the table."""

import json

import numpy as np
import peft
import pytest
import torch
import transformers
from in_process_cluster import tensor_parallel_engine
from published import by_compressed_tensors
from rig import BACKEND
from tiny import alone, config_for, engine_for, error_against_transformers, generate, prompt, record, rewritten

from batonserve import LLM, BatonError, SamplingParams
from batonserve.bench.kernels.limits import sizes_but_experts
from batonserve.engine.builder import open_model
from batonserve.engine.calibration import quantize_model
from batonserve.models.decoder import Decoder
from batonserve.models.identity import config_identity
from batonserve.models.loading.checkpoint import open_checkpoint
from batonserve.models.loading.config_reader import parse_config
from batonserve.models.loading.source import find_model
from batonserve.models.shard import Ranks
from batonserve.settings import make_settings

RECORDS = [record(prompt(40), 4)]
SETTINGS = {"device": "cpu", "backend": BACKEND, "cpu_threads": 1, "num_gpu_blocks_override": 256}


@pytest.fixture
def raw(checkpoints):
    return lambda name: json.loads((checkpoints.mixture(name) / "config.json").read_text())


def identity(raw):
    return config_identity(parse_config(raw, {}))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("granite4", {"position_embedding_type": "rope", "layer_types": ["full_attention"] * 3}),
        ("granite4", {"mamba_proj_bias": True, "mamba_d_conv": 2}),
        ("granite4", {"time_step_limit": [0.4, 0.9], "attention_bias": True, "tie_word_embeddings": True}),
        ("nemotron3-latent", {"mlp_bias": True, "norm_topk_prob": False}),
        ("qwen3-next", {"num_experts": 0, "linear_num_key_heads": 1}),
    ],
    ids=["attention alone", "two taps", "limited steps", "biased projections", "one key head"],
)
def test_other_members_of_the_families(checkpoints, name, changes):
    folder = checkpoints.mixture(name, **changes)
    assert error_against_transformers(folder, engine_for(folder, max_num_batched_tokens=25), 40) < 1e-4


def test_the_spelling_of_the_published_configs(raw):
    nemotron = raw("nemotron3")
    older = {key: value for key, value in nemotron.items() if key not in ("layers_block_type", "head_dim")}
    older |= {"hybrid_override_pattern": "ME*EM", "num_hidden_layers": 5, "attention_head_dim": 64}
    assert identity(older | {"time_step_limit": [0.0, float("inf")]}) == identity(nemotron)

    granite = raw("granite4")
    assert identity(granite | {"layer_types": ["mamba", "attention", "mamba"]}) == identity(granite)

    qwen = raw("qwen3.5")
    older = {"layer_types": None, "full_attention_interval": 2, "output_gate_type": "swish"}
    assert identity(qwen | older) == identity(qwen)


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("nemotron-h", {"layers_block_type": None, "hybrid_override_pattern": "-M*"}, "first layer is an MLP"),
        ("nemotron-h", {"layers_block_type": None, "hybrid_override_pattern": "M+"}, r"pattern has '\+'"),
        ("nemotron-h", {"num_hidden_layers": 2}, "6 entries for 2 layers"),
        ("nemotron-h", {"block_configs": [{"top_k": 1}]}, "sets block_configs"),
        ("qwen3.5", {"layer_scale": True}, "sets layer_scale"),
        ("qwen3.5", {"qkv_bias": True}, "sets qkv_bias"),
        ("qwen3.5", {"linear_num_key_heads": 3}, "cannot be divided evenly among the model's 2 KV heads"),
    ],
)
def test_layers_that_cannot_be_run_are_refused(raw, name, changes, message):
    with pytest.raises(BatonError, match=message):
        parse_config(raw(name) | changes, {})


@pytest.mark.parametrize(("name", "kind"), [("qwen3.5", "Qwen3_5"), ("qwen3.5-moe", "Qwen3_5Moe")])
@pytest.mark.parametrize("published_names", [True, False])
def test_the_text_model_beside_its_tower(checkpoints, tmp_path, name, kind, published_names):
    source = checkpoints.mixture(name)
    text = transformers.AutoModelForCausalLM.from_pretrained(source)
    tower = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 96}
    markers = {"image_token_id": 514, "video_token_id": 513, "vision_start_token_id": 512, "vision_end_token_id": 511}
    config = getattr(transformers, f"{kind}Config")(text_config=text.config.to_dict(), vision_config=tower, **markers)
    model = getattr(transformers, f"{kind}ForConditionalGeneration")(config)
    model.model.language_model.load_state_dict(text.model.state_dict())
    model.lm_head.load_state_dict(text.lm_head.state_dict())
    model.save_pretrained(tmp_path, save_original_format=published_names)
    transformers.AutoTokenizer.from_pretrained(source).save_pretrained(tmp_path)
    assert generate(engine_for(tmp_path), RECORDS) == generate(engine_for(source), RECORDS)


@pytest.mark.parametrize(
    ("name", "size"), [("nemotron-h", "intermediate_size"), ("nemotron3", "moe_shared_expert_intermediate_size")]
)
def test_nemotrons_products_have_no_gate(raw, name, size):
    config = parse_config(raw(name), {})
    assert "gate_up" not in config.products
    assert config.products["up"] == config.products["down"][::-1] == (raw(name)[size], config.hidden)


def test_nemotron_with_its_experts_stacked(checkpoints, tmp_path):
    source = checkpoints.mixture("nemotron3")
    transformers.AutoModelForCausalLM.from_pretrained(source).save_pretrained(tmp_path, save_original_format=False)
    transformers.AutoTokenizer.from_pretrained(source).save_pretrained(tmp_path)
    assert "backbone.layers.1.mixer.experts.0.up_proj.weight" in open_checkpoint(source)
    assert "model.layers.1.mixer.experts.up_proj" in open_checkpoint(tmp_path)
    assert generate(engine_for(tmp_path), RECORDS) == generate(engine_for(source), RECORDS)


def test_nemotrons_routes_are_those_that_transformers_takes(checkpoints):
    folder = checkpoints.mixture("nemotron3")
    llm = LLM(folder, enable_return_routed_experts=True, **SETTINGS)
    (answer,) = llm.generate(prompt(40), SamplingParams(max_tokens=6, return_routed_experts=True), False)[0].outputs
    oracle = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    chosen = []
    for block in 1, 3:
        oracle.model.layers[block].mixer.experts.register_forward_pre_hook(lambda _, given: chosen.append(given[1]))
    oracle(torch.tensor([prompt(40) + answer.token_ids[:-1]]))
    assert np.array_equal(np.sort(answer.routed_experts), torch.stack(chosen, 1).sort().values)


def test_the_shape_of_qwen3_5_has_the_published_size():
    config = find_model("qwen3.5-9b", dummy=True).config
    layers, table = sizes_but_experts(config)
    assert round((layers + 2 * table) / 1e9, 2) == 8.95
    assert [bool(spec.state) for spec in config.cache_specs] == [True, True, True, False] * 8


@pytest.mark.parametrize("name", ["qwen3.5", "nemotron3"])
def test_a_state_of_dummy_weights_fades_neither_at_once_nor_never(checkpoints, name):
    engine = engine_for(checkpoints.mixture(name), load_format="dummy")
    weights = engine.runner.model._parameters.layers[0].mixer._weights
    rates, step_bias = map(engine.kernels.backend.download, (weights.rates, weights.step_bias))
    lifetimes = 1 / (rates * np.logaddexp(0, step_bias))
    assert lifetimes.min() > 0.5 and 10 < lifetimes.max() < 1001
    assert all(np.isfinite(step[1]) for step in generate(engine, RECORDS)[0])


@pytest.mark.parametrize(
    ("name", "tensor"),
    [("qwen3.5", "0.linear_attn.in_proj_qkv.weight"), ("nemotron3", "0.mixer.in_proj.weight")],
)
def test_a_rank_does_not_read_another_ranks_heads(checkpoints, tmp_path, name, tensor):
    arrays = open_checkpoint(checkpoints.mixture(name))
    (spoilt,) = [array for key, array in arrays.items() if key.endswith(tensor)]
    spoilt[-1] = np.nan
    folder = rewritten(checkpoints.mixture(name), tmp_path / "model", arrays)

    def load_rank(rank):
        engine_config = config_for(folder, tensor_parallel_size=2).for_rank("decode", rank)
        model = open_model(engine_config)
        ranks = Ranks(model.kernels, engine_config.shard, engine_config.owners)
        Decoder(engine_config.source.config, model.kernels, model.weights.weights, ranks)

    load_rank(0)
    with pytest.raises(BatonError, match=r"in_proj\w*\.weight has a NaN"):
        load_rank(1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "changes", "settings"),
    [
        ("qwen3-next", {"num_key_value_heads": 1}, {"dtype": "bfloat16", "quantization": "wint4"}),
        ("granite4-moe", {"num_key_value_heads": 1}, {"kv_cache_dtype": "fp8", "enable_expert_parallel": True}),
        ("nemotron3-latent", {}, {"enable_expert_parallel": True, "quantization": "block_wise_fp8"}),
        ("qwen3.5", {}, {"load_format": "dummy", "kv_cache_dtype": "int8"}),
    ],
    ids=["one KV head", "one KV head and whole experts", "whole latent experts", "dummy weights"],
)
def test_two_ranks_give_the_bits_of_one(checkpoints, name, changes, settings):
    folder = checkpoints.mixture(name, **changes)
    records = [record(prompt(length), 4, seed) for seed, length in enumerate((1, 47))]
    expected = alone(engine_for(folder, **settings | {"enable_expert_parallel": False}), records)
    with tensor_parallel_engine(folder, max_num_batched_tokens=30, **settings) as parallel:
        assert generate(parallel, records) == expected


@pytest.mark.slow
def test_an_adapter_where_the_gates_have_a_product_of_their_own(checkpoints, tmp_path):
    ignored = ["lm_head", "re:.*in_proj_[ab]$"]
    folders = by_compressed_tensors(
        checkpoints.mixture("qwen3.5"), tmp_path, {"Linear": ("W8A16", {"group_size": 32})}, ignored
    )
    base = transformers.AutoModelForCausalLM.from_pretrained(folders[1])
    adapter = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
    peft.get_peft_model(base, adapter).save_pretrained(tmp_path / "adapter")
    mixers = [engine_for(folder).runner.model._parameters.layers[0].mixer for folder in folders]
    assert [len(mixer.matrices) for mixer in mixers] == [3, 2]
    packed, plain = (LLM(folder, lora_modules={"a": str(tmp_path / "adapter")}, **SETTINGS) for folder in folders)
    greedy = SamplingParams(max_tokens=3, temperature=0, logprobs=0)
    found, expected = (llm.generate(prompt(30), greedy, False, lora="a")[0].outputs[0] for llm in (packed, plain))
    assert found.token_ids == expected.token_ids
    assert found.cumulative_logprob == pytest.approx(expected.cumulative_logprob, abs=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "format", "bound"), [("qwen3.5", "w8a8", 0.2), ("nemotron3", "wint2", 0.7)])
def test_a_calibrated_format(checkpoints, tmp_path, name, format, bound):
    source = checkpoints.mixture(name)
    (tmp_path / "text").write_text("The quick brown fox jumps over the lazy dog, 0123456789 times! " * 20)
    settings = make_settings(model=str(source), quantization=format, **SETTINGS)
    quantize_model(settings, tmp_path / "text", 512, tmp_path / "quantised", print)
    assert error_against_transformers(source, engine_for(tmp_path / "quantised"), 40) < bound
