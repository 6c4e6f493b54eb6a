"""The settings that change how a checkpoint is read, or that must agree with it."""

import json
import shutil

import pytest
from tiny import alone, config_for, engine_for, prompt, record

from batonserve import LLM, BatonError, SamplingParams
from batonserve.engine.cache.memory import count_blocks
from batonserve.engine.config import make_engine_config
from batonserve.models.identity import config_identity
from batonserve.models.loading.config_reader import describe_model
from batonserve.models.loading.overrides import Overrides
from batonserve.models.loading.shapes import SHAPES
from batonserve.settings import make_settings

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 2048}
LINEAR = {"rope_type": "linear", "factor": 2.0}
BASE = {key: value for key, value in SHAPES["toy"].items() if "rope" not in key}
GEMMA = {"architectures": ["Gemma3ForCausalLM"], "sliding_window": 8, "sliding_window_pattern": 2}
SLIDING = {"sliding_attention": {"rope_theta": 50}}


def edited(source, folder, **config):
    shutil.copytree(source, folder)
    (folder / "config.json").write_text(json.dumps(json.loads((source / "config.json").read_text()) | config))
    return folder


@pytest.mark.parametrize(
    ("stored", "changes", "meant"),
    [
        ({"rope_theta": 500}, {"rope_scaling": YARN}, {"rope_theta": 500, "rope_scaling": YARN}),
        ({"rope_parameters": LINEAR | {"rope_theta": 500}}, {"rope_scaling": None}, {"rope_theta": 500}),
        ({"rope_parameters": YARN}, {"rope_scaling": {"type": "linear", "factor": 2}}, {"rope_scaling": LINEAR}),
        ({"rope_scaling": LINEAR, "rope_theta": 9}, {"rope_parameters": YARN}, {"rope_scaling": YARN, "rope_theta": 9}),
        ({"rope_parameters": YARN | {"rope_theta": 5}}, {"rope_theta": 9}, {"rope_scaling": YARN, "rope_theta": 9}),
        ({"text_config": {"rms_norm_eps": 0.5}}, {"rms_norm_eps": 0.25}, {"rms_norm_eps": 0.25}),
        (
            {"text_config": {"rms_norm_eps": 0.5}},
            {"text_config": {"rope_parameters": YARN}},
            {"rms_norm_eps": 0.5, "rope_scaling": YARN},
        ),
        (
            GEMMA | {"rope_parameters": SLIDING | {"full_attention": LINEAR | {"rope_theta": 500}}},
            {"rope_scaling": YARN},
            GEMMA | {"rope_parameters": SLIDING | {"full_attention": YARN | {"rope_theta": 500}}},
        ),
    ],
)
def test_no_other_key_of_the_config_hides_an_override(stored, changes, meant):
    def identity(raw, changes):
        return config_identity(describe_model(BASE | raw, None, Overrides(changes)))

    assert identity(stored, changes) == identity(meant, {}) != identity(stored, {})


def test_an_overridden_model_is_an_edited_copy_bit_for_bit(checkpoints, tmp_path):
    folder = checkpoints.get()
    plain = engine_for(folder)
    overridden = engine_for(folder, hf_overrides={"rope_scaling": YARN}, max_model_len="4K")
    copy = engine_for(edited(folder, tmp_path / "copy", rope_scaling=YARN), max_model_len="4K")
    requests = [record(prompt(40), 4, seed) for seed in range(2)]
    assert alone(overridden, requests) == alone(copy, requests) != alone(plain, requests)
    assert overridden.fingerprint == copy.fingerprint != plain.fingerprint
    assert engine_for(folder, hf_overrides={"use_cache": False}).fingerprint == plain.fingerprint


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_overrides_hold_on_every_rank_and_for_other_weights(checkpoints, tmp_path, ranks):
    def answer(llm):
        return llm.generate([prompt(40)], SamplingParams(seed=1, max_tokens=4, logprobs=2), use_tqdm=False)[0].outputs

    small = {"device": "cpu", "cpu_threads": 1, "max_model_len": 64, "num_gpu_blocks_override": 8}
    new = checkpoints.get(seed=1)
    copy = edited(new, tmp_path / "copy", rope_scaling=YARN)
    llm = LLM(checkpoints.get(), rope_scaling=YARN, tensor_parallel_size=ranks, **small)
    expected = answer(LLM(copy, **small))
    assert answer(llm) != expected
    for folder in (new, copy):
        llm.update_weights(folder)
        assert answer(llm) == expected


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {"max_position_embedding": 4096, "is_causal": False, "rope_theta": 5},
            "has max_position_embedding, is_causal,",
        ),
        ({"rope_scaling": {"rope_type": "dynamic"}}, "With --hf-overrides: RoPE scaling 'dynamic'"),
        ({"num_hidden_layers": "two"}, "With --hf-overrides: .* num_hidden_layers must be"),
        ({"rope_parameters": {"factor": 2}}, "needs a rope_type"),
        ({"rope_scaling": 4}, "With --hf-overrides: .* wrong kind"),
        ({"text_config": [1]}, "With --hf-overrides: .* wrong kind"),
    ],
)
def test_an_override_that_cannot_be_honoured_is_refused(checkpoints, changes, message):
    with pytest.raises(BatonError, match=message):
        config_for(checkpoints.get(), hf_overrides=changes)


@pytest.mark.parametrize(
    ("method", "agreeing"),
    [
        ("awq", {"awq", "awq_marlin", "moe_wna16"}),
        ("gptq", {"gptq", "gptq_marlin", "moe_wna16"}),
        ("fp8", {"fp8", "compressed-tensors"}),
        (None, {"fp8"}),
    ],
)
def test_quantization_must_agree_with_the_checkpoint(checkpoints, tmp_path, method, agreeing):
    folder = edited(checkpoints.get(), tmp_path / "model", quantization_config=method and {"quant_method": method})
    for name in {"awq", "awq_marlin", "gptq", "gptq_marlin", "moe_wna16", "fp8", "compressed-tensors", "gguf"}:
        if name in agreeing:
            rounds_while_loading = config_for(folder, quantization=name).format is not None
            assert rounds_while_loading == (method is None)
        else:
            with pytest.raises(BatonError, match="already quantised" if method else "is not quantised"):
                config_for(folder, quantization=name)


def test_half_is_the_devices_own_16_bit_type(checkpoints, caplog):
    on_cpu = config_for(checkpoints.get(), dtype="half", kv_cache_dtype="bfloat16")
    assert (on_cpu.dtype, on_cpu.dimensions.kv_dtype) == ("bfloat16", "bfloat16") and "bfloat16 here" in caplog.text
    assert make_engine_config(make_settings(model=checkpoints.get(), dtype="half"), gpus=1).dtype == "float16"
    with pytest.raises(BatonError, match="the model runs in float32"):
        config_for(checkpoints.get(), kv_cache_dtype="bfloat16")


@pytest.mark.parametrize("family", ["qwen3-moe", "gemma3"])
@pytest.mark.parametrize(
    "cache", [{"num_gpu_blocks_override": 40}, {"num_gpu_blocks_override": None, "cpu_cache_gib": 0.0015}]
)
def test_an_automatic_length_is_the_longest_that_the_cache_holds(checkpoints, family, cache):
    folder = checkpoints.mixture(family)
    fitted = config_for(folder, max_model_len="auto", **cache)
    assert count_blocks(fitted, None, 1) >= fitted.context_blocks
    with pytest.raises(BatonError, match="Lower --max-model-len"):
        count_blocks(config_for(folder, max_model_len=fitted.dimensions.max_length + 1, **cache), None, 1)
    assert config_for(folder, max_model_len=-1).dimensions.max_length == 2048
