"""Another package's architecture may combine features as no built-in one does."""

import numpy as np
import pytest
from tiny import config_for, engine_for, error_against_transformers, rewritten
from transformers.models.gemma2.modeling_gemma2 import Gemma2RMSNorm

from batonserve import BatonError
from batonserve.models.architectures import Architecture
from batonserve.models.families.table import FAMILIES
from batonserve.models.loading.checkpoint import open_checkpoint
from batonserve.models.traits import Experts, Scales

EXPERTS = Experts(4, 2, 32, (0, 1), 0.0)


@pytest.fixture
def plug_in(monkeypatch, tmp_path):
    def make(source, base, features, arrays=None, **config):
        known = FAMILIES[f"{base}ForCausalLM"]
        acme = Architecture(lambda raw: known.features(raw) | features, known.defaults)
        monkeypatch.setitem(FAMILIES, "Acme", acme)
        return rewritten(source, tmp_path / "acme", arrays, architectures=["Acme"], **config)

    return make


@pytest.mark.parametrize(
    ("offset", "interleaved", "dtype"),
    [(True, False, "float32"), (False, True, "float32"), (True, True, "float32"), (True, True, "bfloat16")],
)
def test_qk_norm_with_offset_gains_or_interleaved_rope(checkpoints, plug_in, offset, interleaved, dtype):
    """A Qwen3 model, stored as such an architecture would store it."""
    arrays = open_checkpoint(checkpoints.get())
    for name, array in arrays.items():
        if interleaved and name.split(".")[-2] in ("q_proj", "k_proj", "q_norm", "k_norm"):
            arrays[name] = array.reshape(-1, 2, 32, *array.shape[1:]).swapaxes(1, 2).reshape(array.shape)
        if offset and "norm" in name:
            arrays[name] = arrays[name] - np.float32(1)
    folder = plug_in(checkpoints.get(), "Qwen3", {"offset_gains": offset, "interleaved_rope": interleaved}, arrays)
    error = error_against_transformers(checkpoints.get(), engine_for(folder, dtype=dtype), 40)
    assert error < (1e-4 if dtype == "float32" else 0.05)


def test_the_norms_after_attention_and_the_mlp_are_centred_too(checkpoints, plug_in, monkeypatch):
    plain = Gemma2RMSNorm._norm
    monkeypatch.setattr(Gemma2RMSNorm, "_norm", lambda self, x: plain(self, x - x.mean(-1, keepdim=True)))
    source = checkpoints.mixture("gemma2")
    assert error_against_transformers(source, engine_for(plug_in(source, "Gemma2", {"centred": True})), 40) < 1e-4


def test_a_parallel_layer_from_features(checkpoints, plug_in):
    """Command R, as a plug-in would describe it."""
    source = checkpoints.mixture("cohere")
    features = {"parallel": True, "centred": True, "interleaved_rope": True, "epsilon": 1e-5, "tied": True}
    folder = plug_in(source, "Llama", features | {"scales": Scales(logits=0.4)})
    assert error_against_transformers(source, engine_for(folder), 40) < 1e-4


def test_rope_that_is_given_for_each_type_of_layer(checkpoints, plug_in):
    rope = {"rope_type": "linear", "factor": 2.0, "rope_theta": 50.0}
    by_type = {"full_attention": rope, "sliding_attention": {"rope_theta": 1e4}}
    config = config_for(plug_in(checkpoints.get(), "Qwen3", {}, rope_parameters=by_type)).source.config
    found = config.stack[0].mixer.rope
    assert (found.kind, found.theta) == ("linear", 50.0)


@pytest.mark.parametrize(
    ("features", "config", "message"),
    [
        ({"centred": True}, {}, "qk_norm with centred"),
        ({"experts": EXPERTS, "gelu": True}, {}, "experts with gelu"),
        ({"experts": EXPERTS, "mlp_bias": True}, {}, "experts with mlp_bias"),
        ({"experts": Experts(4, 2, 32, (0,), 0.0, 1, wide_router=True, gated=True)}, {}, "with a wide_router"),
        ({"windows": (8,)}, {}, "1 windows for 2 layers"),
        ({"qk_norms": True}, {}, "the feature 'qk_norms'"),
        (
            {},
            {
                "layer_types": ["full_attention", "sliding_attention"],
                "rope_parameters": {"full_attention": {"rope_theta": 1e6}, "sliding_attention": {"rope_theta": 1e4}},
            },
            "RoPE that differs between types of layer",
        ),
    ],
)
def test_a_combination_that_the_kernels_lack_is_refused(checkpoints, plug_in, features, config, message):
    with pytest.raises(BatonError, match=message):
        config_for(plug_in(checkpoints.get(), "Qwen3", features, **config))
