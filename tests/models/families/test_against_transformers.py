import dataclasses
import json
import shutil

import pytest
from rig import BACKEND, HAS_GPU
from tiny import (
    MIXTURES,
    OTHERS,
    config_for,
    engine_for,
    error_against_transformers,
    generate,
    prompt,
    record,
    rewritten,
)

from batonserve.engine.builder import build_engine
from batonserve.kernels.backend import backend_class
from batonserve.kernels.gpu.kernel_set import TritonKernels
from batonserve.models.layers.gated_delta_net import GatedDeltaNet
from batonserve.models.layers.mamba2 import Mamba2

LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LINEAR = {"rope_type": "linear", "factor": 4.0, "rope_theta": 1e4}
YARN = {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 64, "rope_theta": 1e4}
MODELS = {
    "llama": ("Llama", {"num_key_value_heads": 4, "head_dim": 24}),
    "llama-biased-tied": ("Llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}),
    "llama3": ("Llama", {"rope_parameters": LLAMA3 | {"original_max_position_embeddings": 64, "rope_theta": 5e4}}),
    "linear": ("Llama", {"rope_parameters": LINEAR, "max_position_embeddings": 512}),
    "qwen2": ("Qwen2", {"num_attention_heads": 6}),
    "qwen2-yarn": ("Qwen2", {"rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 0.5, "truncate": False}}),
    "qwen3": ("Qwen3", {}),
    "qwen3-yarn-128": ("Qwen3", {"rope_parameters": YARN, "head_dim": 128}),
    "ernie": ("Ernie4_5", {"head_dim": 128, "num_key_value_heads": 1}),
    "ernie-biased": ("Ernie4_5", {"use_bias": True, "tie_word_embeddings": False}),
    "qwen2-windowed": ("Qwen2", {"use_sliding_window": True, "sliding_window": 21, "max_window_layers": 1}),
    **OTHERS,
    **MIXTURES,
    "qwen3-moe-sparse": ("Qwen3Moe", MIXTURES["qwen3-moe"][1] | {"norm_topk_prob": False, "mlp_only_layers": [1]}),
}


def folder_of(checkpoints, name):
    family, changes = MODELS[name]
    return checkpoints.get(family, **changes)


def with_wrong_mixers(engine_config):
    """A control, which shows that the bounds are tight: the other kind of RoPE, and recurrences that give little."""

    def wrong(layer):
        mixer = layer.mixer
        if isinstance(mixer, Mamba2):
            mixer = dataclasses.replace(mixer, step_limits=(0.0, 0.0))
        elif isinstance(mixer, GatedDeltaNet):
            mixer = dataclasses.replace(mixer, epsilon=1.0)
        else:
            mixer = dataclasses.replace(mixer, interleaved_rope=not mixer.interleaved_rope)
        return dataclasses.replace(layer, mixer=mixer)

    config = engine_config.source.config.with_stack([wrong(layer) for layer in engine_config.source.config.stack])
    return dataclasses.replace(engine_config, source=dataclasses.replace(engine_config.source, config=config))


@pytest.mark.parametrize("name", MODELS)
def test_cpu_logits(checkpoints, name):
    folder = folder_of(checkpoints, name)
    engine_config = config_for(folder, max_num_batched_tokens=50)
    assert error_against_transformers(folder, build_engine(engine_config), 150) < 1e-4
    assert error_against_transformers(folder, build_engine(with_wrong_mixers(engine_config)), 150) > 0.2


@pytest.mark.parametrize(
    "name",
    [
        "qwen3",
        *(pytest.param(name, marks=pytest.mark.slow) for name in ("ernie-biased", "ernie-moe", *OTHERS)),
    ],
)
def test_triton_logits_across_short_segments(checkpoints, name):
    folder = folder_of(checkpoints, name)
    device = "cuda" if HAS_GPU else "cpu"  # without a GPU, the interpreter runs them
    engine_config = config_for(folder, max_num_batched_tokens=18, device=device, dtype="float32", block_size=16)
    kernels = TritonKernels(backend_class(BACKEND)(device), engine_config.dimensions, segment=16)
    engine = build_engine(engine_config, kernels, pipelined=False)
    assert error_against_transformers(folder, engine, 23, steps=2) < 1e-4


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "bound"), [("float32", 2e-4), ("bfloat16", 0.08)])
@pytest.mark.parametrize("name", ["llama3", "qwen2", "qwen3-yarn-128", "ernie", *OTHERS, *MIXTURES])
def test_gpu_logits(checkpoints, name, dtype, bound):
    family, changes = MODELS[name]
    if dtype == "bfloat16" and "index_topk" in changes:  # rounding would swap some of the chosen keys and experts
        changes = changes | {"index_topk": 1024, "first_k_dense_replace": 3}
    folder = checkpoints.get(family, **changes)
    engine_config = config_for(folder, device="cuda", dtype=dtype)
    # In bfloat16 a few rows choose other experts, on the CPU too, and are then far off.
    rows = {"steps": 24, "median": True} if dtype == "bfloat16" else {}
    assert error_against_transformers(folder, build_engine(engine_config, pipelined=False), 700, **rows) < bound
    wrong = build_engine(with_wrong_mixers(engine_config), pipelined=False)
    assert error_against_transformers(folder, wrong, 700, **rows) > 0.1


@pytest.mark.parametrize(("context", "length"), [(16, 12), (64, 50)])
def test_the_context_that_is_served_chooses_longropes_factors(checkpoints, context, length):
    """transformers chooses by the sequence's own length, which would change a token's keys as the answer grows."""
    folder = checkpoints.mixture("phi3", original_max_position_embeddings=16)
    assert config_for(folder).dimensions.max_length == 16
    engine = engine_for(folder, max_model_len=context)
    assert error_against_transformers(folder, engine, length) < 1e-4
    assert (engine.fingerprint == engine_for(folder, max_model_len=2048).fingerprint) == (context > 16)


@pytest.mark.parametrize(
    "changes",
    [
        {"multi_query": False, "parallel_attn": False},
        {"new_decoder_architecture": True, "num_kv_heads": 2, "num_ln_in_parallel_attn": 1},
    ],
)
def test_falcons_other_layers(checkpoints, changes):
    folder = checkpoints.mixture("falcon", **changes)
    assert error_against_transformers(folder, engine_for(folder), 40) < 1e-4


def test_a_config_in_the_older_spelling_gives_the_same_model(checkpoints, tmp_path):
    folder = folder_of(checkpoints, "qwen3-yarn-128")
    older = shutil.copytree(folder, tmp_path / "older")
    config = json.loads((folder / "config.json").read_text())
    scaling = config.pop("rope_parameters")
    config |= {"rope_theta": scaling.pop("rope_theta"), "rope_scaling": {"type": scaling.pop("rope_type")} | scaling}
    (older / "config.json").write_text(json.dumps(config))
    first, second = (generate(build_engine(config_for(path)), [record(prompt(80))]) for path in (folder, older))
    assert first == second


@pytest.mark.parametrize(
    ("rope", "context"),
    [
        ({"rope_type": "default", "factor": 4.0}, 64),
        ({"rope_type": "linear", "factor": 4.0}, 256),
        ({"type": "linear", "factor": 2.5, "original_max_position_embeddings": 16}, 160),
        (LLAMA3 | {"original_max_position_embeddings": 16}, 64),
        ({"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}, 64),
        ({"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}, 256),
    ],
)
def test_the_context_follows_the_rope_scaling(checkpoints, tmp_path, rope, context):
    folder = rewritten(checkpoints.get(), tmp_path / "model", max_position_embeddings=64, rope_scaling=rope)
    assert config_for(folder).dimensions.max_length == context


@pytest.mark.parametrize(
    "config",
    [
        {"rope_parameters": LINEAR, "max_position_embeddings": 64},
        {"rope_parameters": YARN | {"factor": 4.0}, "original_max_position_embeddings": 512},
    ],
    ids=["linear, past the unscaled context", "the original length at the top level"],
)
def test_rope_of_an_edited_config(checkpoints, tmp_path, config):
    folder = rewritten(checkpoints.get(), tmp_path / "model", **config)
    assert error_against_transformers(folder, build_engine(config_for(folder)), 250) < 1e-4
