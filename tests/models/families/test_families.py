"""What a family makes of its config.json, and a family from another package."""

import json
import math
import pickle
import re
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
import vision_models
from tiny import OTHERS, config_for, engine_for, error_against_transformers, generate, prompt, record, rewritten

from batonserve import BatonError, SamplingParams
from batonserve.bench.kernels.limits import expert_size, sizes_but_experts
from batonserve.errors import RequestError
from batonserve.models.families.table import FAMILIES
from batonserve.models.identity import config_identity
from batonserve.models.loading.checkpoint import open_checkpoint
from batonserve.models.loading.config_reader import parse_config
from batonserve.models.loading.source import find_model
from batonserve.router.text.conversation import Conversation
from batonserve.router.text.preprocessor import Preprocessor

RECORDS = [record(prompt(40), 4)]


@pytest.fixture
def raw(checkpoints):
    return lambda name: json.loads((checkpoints.mixture(name) / "config.json").read_text())


def identity(raw):
    return config_identity(parse_config(raw, {}))


@pytest.mark.parametrize("name", OTHERS)
def test_a_config_can_be_sent_to_another_process(raw, name):
    config = parse_config(raw(name), {})
    sent = pickle.loads(pickle.dumps(config))
    assert sent == config and config_identity(sent) == config_identity(config)


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("gemma3", "use_bidirectional_attention", True),
        ("gemma3", "attn_logit_softcapping", 50.0),
        ("gemma3", "hidden_activation", "relu"),
        ("gemma3", "sliding_window", None),
        ("gemma3", "layer_types", ["chunked_attention"] * 3),
        ("gemma3", "partial_rotary_factor", 0.5),
        ("smollm3", "no_rope_layers", [1]),
        ("smollm3", "hidden_act", "gelu"),
        ("olmo2", "clip_qkv", 8.0),
        ("olmo3", "hidden_act", "relu"),
        ("granite", "logits_scaling", 0),
        ("deepseek-v2", "norm_topk_prob", True),
        ("deepseek-v2", "topk_method", "noaux_tc"),
        ("deepseek-v3", "scoring_func", "softmax"),
        ("deepseek-v3", "moe_layer_freq", 2),
        ("deepseek-v3", "n_group", 5),
        ("deepseek-v3", "topk_group", 4),
        ("deepseek-v3", "partial_rotary_factor", 0.5),
        ("glm4-moe", "hidden_act", "gelu"),
        ("glm4-moe-lite", "mlp_layer_types", ["dense"]),
        ("minimax-m2", "qk_norm_type", "per_head"),
        ("minimax-m2", "shared_intermediate_size", 64),
        ("gemma4", "hidden_size_per_layer_input", 256),
        ("gemma4", "num_kv_shared_layers", 1),
        ("gemma4", "use_bidirectional_attention", "all"),
        ("gemma4", "per_layer_config", {"2": {"sliding_window": 5}}),
        ("gpt-oss", "swiglu_limit", 0),
        ("phi3", "lm_head_bias", True),
        ("falcon", "alibi", True),
        ("falcon", "activation", "relu"),
        ("qwen3.5", "attn_output_gate", False),
        ("qwen3.5", "output_gate_type", "sigmoid"),
        ("qwen3.5", "hidden_act", "gelu"),
        ("qwen3.5", "layer_types", ["sliding_attention"] * 3),
        ("qwen3.5", "linear_conv_kernel_dim", 0),
        ("qwen3.5-moe", "norm_topk_prob", False),
        ("qwen3.5-moe", "mlp_only_layers", [0]),
        ("nemotron-h", "mlp_hidden_act", "silu"),
        ("nemotron-h", "mamba_hidden_act", "relu"),
        ("nemotron-h", "sliding_window", 64),
        ("nemotron-h", "layers_block_type", ["mamba", "conv"]),
        ("nemotron-h", "time_step_limit", [0.1, 0.01]),
        ("nemotron3", "n_shared_experts", 2),
        ("nemotron3", "mamba_proj_bias", True),
        ("granite4", "position_embedding_type", "alibi"),
        ("granite4", "mamba_d_head", 16),
    ],
)
def test_a_key_that_is_not_implemented_is_refused_by_name(raw, name, key, value):
    with pytest.raises(BatonError, match=key):
        parse_config(raw(name) | {key: value}, {})


@pytest.mark.parametrize(
    ("name", "change", "field"),
    [
        ("gemma3", {"sliding_window": 22}, "window"),
        ("gemma3", {"query_pre_attn_scalar": 41}, "score_scale"),
        ("gemma3", {"hidden_activation": "silu"}, "activation"),
        ("smollm3", {"no_rope_layers": [0, 1]}, "rope"),
        ("olmo2", {"rms_norm_eps": 1e-4}, "epsilon"),
        ("mixtral", {"num_experts_per_tok": 1}, "experts"),
        ("deepseek-v3", {"routed_scaling_factor": 2.0}, "experts"),
        ("gpt-oss", {"swiglu_limit": 7.0}, "experts"),
        ("nemotron3", {"routed_scaling_factor": 2.0}, "feed_forwards"),
        ("granite4", {"time_step_limit": [0.0, 1.0]}, "step_limits"),
        ("granite", {"residual_multiplier": 0.5}, "update_scale"),
    ],
)
def test_the_fingerprint_names_what_differs_in_the_layers(raw, name, change, field):
    one, other = identity(raw(name)), identity(raw(name) | change)
    assert [key for key in one if one[key] != other[key]] == [field]


def test_the_two_ropes_in_the_spelling_of_the_published_configs(raw):
    gemma = raw("gemma3")
    full, sliding = (gemma["rope_parameters"][f"{kind}_attention"] for kind in ("full", "sliding"))
    older = {"rope_parameters": None, "layer_types": None, "sliding_window_pattern": 2}
    older |= {"rope_theta": full["rope_theta"], "rope_local_base_freq": sliding["rope_theta"]}
    assert identity(gemma | older | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}}) == identity(gemma)
    assert parse_config(gemma, {}).max_length == gemma["max_position_embeddings"]

    olmo = raw("olmo3")
    yarn = dict(olmo["rope_parameters"]["full_attention"])
    assert identity(olmo | {"rope_parameters": yarn}) == identity(olmo)
    older = {"rope_parameters": None, "rope_theta": yarn.pop("rope_theta"), "rope_scaling": yarn}
    assert identity(olmo | older) == identity(olmo)


def test_the_spelling_of_other_published_configs(raw):
    gemma = raw("gemma4-moe")
    older = {key: value for key, value in gemma.items() if key != "per_layer_config"}
    assert identity(older | {"global_head_dim": 64, "num_global_key_value_heads": 1}) == identity(gemma)

    minimax = raw("minimax-m2")
    older = {key: value for key, value in minimax.items() if key not in ("rope_parameters", "partial_rotary_factor")}
    assert identity(older | {"rotary_dim": 16}) == identity(minimax) != identity(older | {"rotary_dim": 32})

    dbrx = raw("dbrx")
    other_theta = {"attn_config": dbrx["attn_config"] | {"rope_theta": 5e5}}
    assert parse_config(dbrx | other_theta | {"rope_parameters": None}, {}).stack[0].mixer.rope.theta == 5e5
    with pytest.raises(BatonError, match="different rope_theta"):
        parse_config(dbrx | other_theta, {})


@pytest.mark.parametrize(
    ("name", "architecture", "kind", "prefix"),
    [
        ("deepseek-v3", "KimiK25", "kimi_k2", "language_model.model."),
        ("mistral4", "Mistral3", "mistral4", "language_model.model."),
        ("gemma4-moe", "Gemma4", "gemma4_text", "model.language_model."),
    ],
)
def test_the_text_model_of_a_multimodal_checkpoint(checkpoints, raw, tmp_path, name, architecture, kind, prefix):
    source = checkpoints.mixture(name)
    arrays = {re.sub(r"^model\.", prefix, key): array for key, array in open_checkpoint(source).items()}
    arrays["vision_tower.encoder.layers.0.mlp.fc1.weight"] = np.ones((4, 4), np.float32)
    folder = rewritten(source, tmp_path / "model", arrays)
    config = {"architectures": [f"{architecture}ForConditionalGeneration"], "vision_config": {}}
    (folder / "config.json").write_text(json.dumps(config | {"text_config": raw(name) | {"model_type": kind}}))
    assert generate(engine_for(folder), RECORDS) == generate(engine_for(source), RECORDS)
    with pytest.raises(BatonError, match="text model 'mllama' is not supported"):
        parse_config(config | {"text_config": {"model_type": "mllama"}}, {})


@pytest.mark.parametrize(
    ("shape", "parameters", "cached"),
    [("gpt-oss-20b", 20.9, 1024), ("deepseek-v2-lite", 15.7, 576), ("deepseek-v3", 671.0, 576)],
)
def test_a_shape_has_the_published_size(shape, parameters, cached):
    """In billions, and in the values that a layer caches of a token."""
    engine_config = config_for(shape, load_format="dummy", max_model_len=64)
    config = engine_config.source.config
    experts = len(config.experts.layers) * (config.experts.count + config.experts.shared) * expert_size(config)
    layers, table = sizes_but_experts(config)
    assert round((experts + layers + 2 * table) / 1e9, 1) == parameters
    assert math.prod(engine_config.block_shape) == cached * engine_config.dimensions.block_size


def test_gemma_4s_widest_layers_limit_the_ranks(checkpoints):
    with pytest.raises(BatonError, match="4 ranks cannot share the 2 KV heads"):
        config_for(checkpoints.mixture("gemma4"), tensor_parallel_size=4)


@pytest.mark.parametrize("name", ["gemma3", "smollm3", "olmo2"])
def test_attention_biases(checkpoints, name):
    folder = checkpoints.mixture(name, attention_bias=True)
    assert error_against_transformers(folder, engine_for(folder), 40) < 1e-4


def test_the_shape_of_gemma_3_has_five_windows_to_each_full_layer():
    specs = find_model("gemma-3-12b", dummy=True).config.cache_specs
    assert [spec.history for spec in specs] == [*[1023] * 5, None] * 8


@pytest.mark.parametrize("published_names", [True, False])
def test_a_multimodal_gemma_3_answers_text_as_its_text_model_does(checkpoints, tmp_path, published_names):
    text = transformers.AutoModelForCausalLM.from_pretrained(source := checkpoints.mixture("gemma3"))
    tower = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.Gemma3Config(text_config=text.config.to_dict(), vision_config=tower, mm_tokens_per_image=4)
    config.vision_config.image_size = 32
    model = transformers.Gemma3ForConditionalGeneration(config).to(torch.float32)
    model.model.language_model.load_state_dict(text.model.state_dict())
    model.save_pretrained(tmp_path, save_original_format=published_names)
    transformers.AutoTokenizer.from_pretrained(source).save_pretrained(tmp_path)
    assert any(name.startswith("language_model.model.") for name in open_checkpoint(tmp_path)) == published_names

    engine = engine_for(tmp_path)
    assert generate(engine, RECORDS) == generate(engine_for(source), RECORDS)
    chat = {"messages": [{"role": "user", "content": [vision_models.image_part(vision_models.picture(0, 30, 30))]}]}
    with pytest.raises(RequestError, match="--max-images is 0"):
        Preprocessor(config_for(tmp_path, max_images=0)).chat(Conversation.check(chat), SamplingParams())


def test_the_family_in_the_docs_runs(checkpoints, tmp_path, monkeypatch):
    """It describes a Llama with a window in every other layer, which Ministral's class computes too."""
    page = Path(__file__).parents[3] / "docs/models.md"
    (code,) = [block for block in re.findall(r"```python\n(.*?)```", page.read_text(), re.S) if "Family(" in block]
    module = {}
    exec(code, module)
    monkeypatch.setitem(FAMILIES, "AcmeForCausalLM", module["ACME"])
    source = checkpoints.get("Ministral", sliding_window=21, layer_types=["sliding_attention", "full_attention"])
    folder = rewritten(source, tmp_path / "acme", architectures=["AcmeForCausalLM"], layer_types=None)
    assert error_against_transformers(source, engine_for(folder), 60) < 1e-4
