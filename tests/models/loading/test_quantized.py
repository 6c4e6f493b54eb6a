import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from codes import product, publish, values_of
from rig import BACKEND, HAS_GPU
from safetensors import safe_open
from served import baton
from tiny import config_for, engine_for, generate, prompt, record

from batonserve import BatonError
from batonserve.engine.builder import build_engine, open_model
from batonserve.engine.calibration import quantize_model
from batonserve.engine.teacher_forcing import read_logits
from batonserve.kernels.backend import backend_class
from batonserve.kernels.gpu.kernel_set import TritonKernels
from batonserve.models.loading.checkpoint import open_checkpoint, write_safetensors
from batonserve.models.loading.layouts import standardise

TEXT = Path(__file__).parents[3] / "LICENSE"
TOKENS = list(TEXT.read_bytes()[2000:2040])
WIDE = {"hidden_size": 128, "intermediate_size": 256, "moe_intermediate_size": 64}
GPTQ, AWQ = ({"quant_method": method, "bits": 4, "group_size": 32} for method in ("gptq", "awq"))
BLOCKS = {"quant_method": "fp8", "weight_block_size": [128, 128]}


def logits(folder, **settings):
    return np.concatenate(list(read_logits(engine_for(folder, **settings), TOKENS)))


def error(found, expected):
    """The median over rows, since a few tokens choose other experts."""
    return np.median(np.linalg.norm(found - expected, axis=1) / np.linalg.norm(expected, axis=1))


def quantized(source, folder, name, text=TEXT):
    quantize_model(
        config_for(source, quantization=None).settings.model_copy(update={"quantization": name}),
        text,
        400,
        folder,
        print,
    )
    return folder


def edited(source, folder, **changes):
    config = json.loads((shutil.copytree(source, folder) / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | changes))
    return folder


@pytest.fixture(params=["dense", "mixture"])
def model(request, checkpoints):
    return checkpoints.get("Qwen2", num_attention_heads=6) if request.param == "dense" else checkpoints.mixture()


@pytest.mark.parametrize(("name", "bound"), [("wint8", 0.04), ("block_wise_fp8", 0.25), ("wint4", 0.6)])
def test_quantised_while_loading_or_beforehand(model, tmp_path, name, bound):
    found = logits(model, quantization=name)
    assert 0 < error(found, logits(model)) < bound
    assert np.array_equal(logits(quantized(model, tmp_path / "q", name, text=None)), found)


def test_mxfp4_while_loading_or_beforehand(checkpoints, tmp_path):
    found = logits(checkpoints.mixture(), quantization="mxfp4")
    assert 0 < error(found, logits(checkpoints.mixture())) < 0.3
    assert np.array_equal(logits(quantized(checkpoints.mixture(), tmp_path / "q", "mxfp4", text=None)), found)


@pytest.mark.parametrize("name", ["wint8", "block_wise_fp8", "w8a8", "w4a8", "wint2"])
def test_the_values_of_a_matrix_in_one_of_our_formats_give_its_product(name):
    """Whatever is done to the inputs on their way, but for rounding them. A shift is made up for by the bias."""
    folder = Path(__file__).with_name("checkpoints") / f"version-1-{name}"
    weights = open_model(config_for(folder)).weights.weights
    config = config_for(folder).source.config
    matrix, shape = "model.layers.0.mlp.experts.0.up_proj.weight", (config.experts.intermediate, config.hidden)
    packed = weights._packed({matrix: shape}, np.arange(shape[0]))
    packed = replace(packed, scheme=replace(packed.scheme, activations=None))
    expected = product(np.eye(shape[1]), packed) - product(np.zeros((1, shape[1])), packed)
    assert np.allclose(weights._values(matrix, shape), expected.T, atol=1e-6)


@pytest.mark.parametrize(
    ("name", "tied", "codes"), [("wint4", False, "int8"), ("wint4", True, None), ("block_wise_fp8", False, None)]
)
def test_formats_for_small_steps_round_an_unembedding_of_its_own(checkpoints, name, tied, codes):
    engine = engine_for(checkpoints.get(tie_word_embeddings=tied), quantization=name)
    packing = engine.runner.model._parameters.unembedding.packing
    assert (packing and packing.scheme.codes) == codes


@pytest.mark.parametrize(("name", "bound"), [("w8a8", 0.06), ("w4a8", 0.6)])
def test_calibrated(model, tmp_path, name, bound):
    assert 0 < error(logits(quantized(model, tmp_path / "q", name), quantization=name), logits(model)) < bound


def test_smoothing_and_the_shift_absorb_outlying_channels(checkpoints, tmp_path):
    """One channel in ten is made a hundred times larger, and its weights as much smaller, which changes no logit."""
    source, spiky = (
        checkpoints.get(),
        shutil.copytree(checkpoints.get(), tmp_path / "spiky", ignore=shutil.ignore_patterns("model*")),
    )
    arrays, factors = open_checkpoint(source), np.where(np.arange(96) % 10, 1, 100).astype(np.float32)
    for name in arrays:
        if "layernorm" in name:
            arrays[name] = arrays[name] * factors
        elif name.split(".")[-2] in ("q_proj", "k_proj", "v_proj", "gate_proj", "up_proj"):
            arrays[name] = arrays[name] / factors
    write_safetensors(spiky / "model.safetensors", arrays)
    smoothed, plain = logits(quantized(spiky, tmp_path / "q", "w8a8")), logits(source)
    assert error(logits(spiky), plain) < 1e-4 and error(smoothed, plain) < 0.06
    assert error(logits(spiky, quantization="wint8"), plain) > 0.2


def test_wint2_has_fastdeploys_tensors(checkpoints, tmp_path):
    source = checkpoints.mixture(**WIDE | {"moe_intermediate_size": 128})
    result = baton("quantize", source, tmp_path / "q", "--quantization", "WINT2", "--text", TEXT, "--tokens", 200)
    assert result.returncode == 0, result.stderr
    with safe_open(tmp_path / "q/model-layer-001.safetensors", "pt") as file:
        kinds = "quant_weight", "weight_scale", "super_scales", "code_scale", "code_zp"
        codes, steps, unit, slope, offset = (
            file.get_tensor(f"model.layers.1.mlp.experts.3.up_gate_proj.{k}") for k in kinds
        )
    assert (codes.shape, steps.shape, unit.shape) == ((32, 256), (1, 256), (256,))
    word = (codes * slope + offset + 0.5).floor().int().repeat_interleave(4, 0).numpy()
    scales = np.repeat([steps[0] >> 4, steps[0] & 15], 64, 0) * unit.float().numpy()
    meant = (((word >> np.tile([9, 6, 3, 0], 32)[:, None] & 63) - 32) * scales).T

    engine, names = (
        engine_for(tmp_path / "q"),
        [f"model.layers.1.mlp.experts.3.{m}_proj.weight" for m in ("gate", "up")],
    )
    read = np.concatenate(
        [values_of(engine.rank._weights._packed({name: (128, 128)}, np.arange(128))) for name in names]
    )
    original = np.concatenate(
        [standardise(open_checkpoint(source), config_for(source).source.config, "auto")[n] for n in names]
    )
    assert np.allclose(read, meant) and error(meant, original) < 0.4
    assert error(logits(tmp_path / "q"), logits(source)) < 0.7


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("dense", GPTQ | {"desc_act": True}),
        ("dense", GPTQ | {"bits": 8, "group_size": -1, "checkpoint_format": "gptq_v2"}),
        ("dense", AWQ | {"version": "GEMM", "group_size": 128}),
        ("dense", {"quant_method": "fp8"}),
        ("dense", {"quant_method": "compressed-tensors", "format": "float-quantized"}),
        ("dense", BLOCKS),
        ("mixture", GPTQ),
        ("mixture", AWQ),
    ],
    ids=str,
)
def test_published_checkpoints_load_as_they_are(checkpoints, tmp_path, family, config):
    source = checkpoints.get("Qwen2", **WIDE) if family == "dense" else checkpoints.mixture(**WIDE)
    packed, plain = publish(source, tmp_path, config)
    weights, arrays = engine_for(packed).rank._weights, open_checkpoint(plain)
    name = "model.layers.0.mlp.down_proj.weight"
    down = weights._packed({name: (128, 256)}, np.arange(128))
    assert np.allclose(weights._values(name, (128, 256)), arrays[name], atol=1e-7)
    assert np.allclose(values_of(down), arrays[name] if down.order is None else arrays[name][:, down.order], atol=1e-7)
    assert error(logits(packed), logits(plain)) < (1e-4 if "bits" in config else 0.2)


def test_the_triton_set_runs_a_quantised_model_and_takes_new_weights_in_place(checkpoints):
    device = "cuda" if HAS_GPU else "cpu"
    old, new = (checkpoints.mixture("granite-moe", num_hidden_layers=1, head_dim=16, seed=seed) for seed in (0, 1))
    settings = {"quantization": "wint4", "kv_cache_dtype": "int8"}
    engine_config = config_for(old, device=device, dtype="float32", block_size=16, **settings)
    engine = build_engine(
        engine_config, TritonKernels(backend_class(BACKEND)(device), engine_config.dimensions), pipelined=False
    )
    before = [tensor.address for tensor in engine.rank._weights.tensors]
    engine.rank.load(str(new))
    assert [tensor.address for tensor in engine.rank._weights.tensors] == before
    request = record(prompt(2), 1)
    ((found,),), ((expected,),) = generate(engine, [request]), generate(engine_for(new, **settings), [request])
    assert found[0] == expected[0] and found[1] == pytest.approx(expected[1], abs=0.01)


@pytest.mark.parametrize("name", ["wint8", "wint4", "block_wise_fp8", "w8a8", "w4a8", "wint2", "mxfp4"])
def test_version_1_of_our_checkpoints_still_opens(name):
    """These were written by `baton quantize` from a random model, and must never be written again."""
    folder = Path(__file__).with_name("checkpoints") / f"version-1-{name}"
    found = np.concatenate(list(read_logits(engine_for(folder), [1, 2, 3])))
    assert error(found, np.load(folder / "logits.npy")) < 1e-2


@pytest.mark.parametrize(
    ("config", "settings", "message"),
    [
        (None, {"quantization": "w8a8"}, "needs calibration. Make a checkpoint with `baton quantize`"),
        (None, {"quantization": "wint2"}, "a format for experts, and this model has none"),
        (None, {"quantization": "wint3"}, "Setting quantization: Input should be 'wint8'"),
        (GPTQ, {"quantization": "wint8"}, "already quantised, as gptq"),
        (GPTQ | {"bits": 3}, {}, "GPTQ with 3 bits in groups of 32 is not supported"),
        (AWQ | {"version": "gemv"}, {}, "packed as 'gemv'"),
        (BLOCKS | {"weight_block_size": [64, 64]}, {}, "must be 128 by 128"),
        ({"quant_method": "bitsandbytes"}, {}, "quantised by 'bitsandbytes'"),
        ({"quant_method": "baton", "version": 2, "format": "w8a8"}, {}, "This release reads version 1"),
    ],
)
def test_what_cannot_be_used_is_refused_with_the_reason(checkpoints, tmp_path, config, settings, message):
    with pytest.raises(BatonError, match=message):
        config_for(edited(checkpoints.get(), tmp_path / "model", quantization_config=config), **settings)


def test_checkpoints_that_contradict_their_config_or_themselves(checkpoints, tmp_path):
    packed, _ = publish(checkpoints.get("Qwen2", **WIDE), tmp_path, GPTQ)
    with pytest.raises(BatonError, match=r"qzeros has the shape \(4, 32\), and config.json implies \(2, 32\)"):
        engine_for(edited(packed, tmp_path / "a", quantization_config=GPTQ | {"group_size": 64}))
    with pytest.raises(BatonError, match=r"no floating-point tensor model.layers.0.self_attn.q_proj.weight"):
        engine_for(edited(packed, tmp_path / "b", quantization_config=None))
    with pytest.raises(BatonError, match="cannot be replaced in place"):
        engine_for(packed).rank.check(str(packed))


def test_quantize_names_what_is_wrong_and_leaves_nothing(checkpoints, tmp_path):
    (tmp_path / "short").write_text("A few words.")
    (tmp_path / "wide").write_text("text " * 500, "utf-16")
    for name, text, output, message in [
        ("w8a8", None, "q", "needs --text"),
        ("w8a8", tmp_path / "short", "q", "has 12 tokens, and at least 128"),
        ("w8a8", tmp_path / "wide", "q", "as UTF-8 text"),
        ("wint2", TEXT, "q", "has none"),
        ("wint8", TEXT, "short", "is not an empty folder"),
        (None, TEXT, "q", "Give --quantization"),
    ]:
        with pytest.raises(BatonError, match=message):
            quantized(checkpoints.get(), tmp_path / output, name, text)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["short", "wide"]


def test_dummy_float8_weights_are_laid_out_as_the_real_ones_that_replace_them(checkpoints):
    """Q, K and V together are whole bands of rows that share a scale, and apart they are not."""
    device, folder = (
        "cuda" if HAS_GPU else "cpu",
        checkpoints.get(num_hidden_layers=1, num_attention_heads=4, head_dim=16),
    )
    settings = {"device": device, "dtype": "float32", "block_size": 16, "quantization": "block_wise_fp8"}
    engines = []
    for engine_config in (config_for(folder, load_format=kind, **settings) for kind in ("dummy", "auto")):
        kernels = TritonKernels(backend_class(BACKEND)(device), engine_config.dimensions)
        engines.append(build_engine(engine_config, kernels, pipelined=False))
    engines[0].rank.load(str(folder))
    assert generate(engines[0], [record(prompt(2), 1)]) == generate(engines[1], [record(prompt(2), 1)])
