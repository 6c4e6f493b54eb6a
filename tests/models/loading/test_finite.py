"""A weight that is not finite is refused while loading, by its name."""

import re
from pathlib import Path

import gguf
import numpy as np
import pytest
from codes import publish
from gguf_files import convert as to_gguf
from gguf_files import quantized, write
from tiny import engine_for, generate, prompt, record, rewritten
from vision_models import ernie_vl, smolvlm

from batonserve import LLM, BatonError, SamplingParams
from batonserve.kernels.tensor import convert
from batonserve.models.loading.checkpoint import open_checkpoint
from batonserve.models.loading.finite import check_finite

UP = "model.layers.1.mlp.up_proj"


def spoiled(source, folder, name, value):
    arrays = open_checkpoint(source)
    arrays[name] = arrays[name].copy()
    arrays[name].flat[-1] = convert(np.float32([value]), "bfloat16")[0] if arrays[name].dtype == np.uint16 else value
    return rewritten(source, folder, arrays)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("shape", [(1,), (7, 3), (1100, 500), (3100, 4096)])
def test_one_value_is_found_anywhere(dtype, shape):
    random = np.random.default_rng(0)
    array = np.resize(convert(np.float32([-65000, 0, 1e-7, 65000, -0.0]), dtype), shape)
    check_finite("w", array, "float16")
    for value, word in ((np.nan, "a NaN"), (-np.nan, "a NaN"), (np.inf, "an infinity"), (-np.inf, "an infinity")):
        place = random.integers(array.size)
        array.flat[place] = convert(np.float32([value]), dtype)[0]
        for view in (array, array.T):
            with pytest.raises(BatonError, match=f"w has {word}"):
                check_finite("w", view)
        array.flat[place] = 0


def test_the_limit_is_where_the_cast_overflows():
    check_finite("w", np.float32([-65519]), "float16")
    check_finite("w", np.float32([-65520]), "bfloat16")
    with pytest.raises(BatonError, match=r"65520, too large for float16\. Use --dtype bfloat16"):
        check_finite("w", np.float32([-65520]), "float16")


@pytest.mark.parametrize(
    ("name", "value", "settings"),
    [
        ("model.embed_tokens.weight", np.nan, {}),
        ("model.norm.weight", np.inf, {}),
        ("model.layers.1.mlp.gate.weight", np.nan, {}),
        ("model.layers.2.mlp.experts.6.down_proj.weight", -np.inf, {}),
        ("model.layers.0.self_attn.v_proj.weight", np.nan, {"quantization": "wint4"}),
        ("model.layers.0.self_attn.v_proj.weight", np.finfo(np.float32).max, {"dtype": "bfloat16"}),
    ],
)
def test_a_checkpoint_is_refused_at_the_start_and_as_new_weights(checkpoints, tmp_path, name, value, settings):
    folder = spoiled(checkpoints.mixture(), tmp_path / "model", name, value)
    with pytest.raises(BatonError, match=re.escape(name)):
        engine_for(folder, **settings)
    for load_format in ("auto", "dummy"):
        with pytest.raises(BatonError, match=re.escape(name)):
            engine_for(checkpoints.mixture(), load_format=load_format, **settings).rank.check(str(folder))


def test_refused_weights_overwrite_nothing(checkpoints, tmp_path):
    llm = LLM(checkpoints.get(), device="cpu", num_gpu_blocks_override=128, enable_prefix_caching=False)
    params = SamplingParams(temperature=0, max_tokens=4, logprobs=1)
    before = llm.generate("Hi", params, False)[0].outputs
    with pytest.raises(BatonError, match=r"model\.norm\.weight has a NaN"):
        llm.update_weights(spoiled(checkpoints.get(seed=1), tmp_path / "new", "model.norm.weight", np.nan))
    assert llm.generate("Hi", params, False)[0].outputs == before


def test_a_tensor_that_the_model_does_not_use_may_hold_anything(checkpoints, tmp_path):
    arrays = open_checkpoint(checkpoints.get()) | {"model.layers.0.self_attn.masked_bias": np.float32([-np.inf])}
    folders = rewritten(checkpoints.get(), tmp_path / "model", arrays), checkpoints.get()
    ours, plain = (generate(engine_for(folder), [record(prompt(9))]) for folder in folders)
    assert ours == plain


@pytest.mark.parametrize(
    ("config", "kind", "value"),
    [
        ({"quant_method": "gptq", "bits": 4, "group_size": 32}, "scales", np.nan),
        ({"quant_method": "awq", "bits": 4, "group_size": 32}, "scales", np.inf),
        ({"quant_method": "fp8"}, "weight_scale", np.nan),
        ({"quant_method": "fp8", "weight_block_size": [128, 128]}, "weight_scale_inv", np.inf),
        ({"quant_method": "fp8"}, "weight", 0x7F),
        ({"quant_method": "fp8"}, "weight", 0xFF),
    ],
    ids=str,
)
def test_published_quantised_checkpoints(checkpoints, tmp_path, config, kind, value):
    packed, _ = publish(checkpoints.get(), tmp_path, config)
    with pytest.raises(BatonError, match=f"{UP}.{kind} has"):
        engine_for(spoiled(packed, tmp_path / "model", f"{UP}.{kind}", value))


@pytest.mark.parametrize(
    ("format", "kind", "value"),
    [
        ("wint4", "zeros", np.nan),
        ("w8a8", "smoothing", np.inf),
        ("block_wise_fp8", "codes", 0x7F),
        ("wint8", "scales", np.nan),
    ],
)
def test_our_quantised_checkpoints(tmp_path, format, kind, value):
    source = Path(__file__).with_name("checkpoints") / f"version-1-{format}"
    name = f"model.layers.0.self_attn.k_proj.{kind}"
    with pytest.raises(BatonError, match=f"{name} has"):
        engine_for(spoiled(source, tmp_path / "model", name, value))


@pytest.mark.parametrize(
    ("kind", "theirs", "ours", "half"),
    [
        ("F16", "blk.1.ffn_up", UP, 0),
        ("Q8_0", "blk.1.ffn_up", UP, 0),
        ("Q4_1", "blk.1.ffn_up", UP, 1),
        ("Q8_0", "token_embd", "model.embed_tokens", 0),
    ],
)
def test_gguf_files(checkpoints, tmp_path, monkeypatch, kind, theirs, ours, half):
    """A block begins with its scale in float16, and Q4_1's offset follows."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    keys, tensors = to_gguf(checkpoints.get())
    (file,) = write(tmp_path / "model.gguf", keys, quantized(tensors, {"": kind}))
    reader = gguf.GGUFReader(file, "r+")
    (tensor,) = (each for each in reader.tensors if each.name == f"{theirs}.weight")
    tensor.data.reshape(-1).view(np.float16)[half] = np.inf
    reader.data.flush()
    with pytest.raises(BatonError, match=f"{ours}.weight has"):
        engine_for(file)


@pytest.mark.parametrize("make", [smolvlm, ernie_vl])
def test_vision_towers(tmp_path_factory, tmp_path, make):
    source = make(tmp_path_factory.getbasetemp())
    name = max(name for name in open_checkpoint(source) if "vision_" in name and name.endswith("fc1.weight"))
    with pytest.raises(BatonError, match=f"{name.split('.', 2)[2]} has a NaN"):
        engine_for(spoiled(source, tmp_path / "model", name, np.nan))
