"""gpt-oss: attention sinks, a short window in every other layer, and biased experts with a clamped SwiGLU."""

from dataclasses import replace

import numpy as np

from batonserve.errors import BatonError
from batonserve.kernels.experts import Gating
from batonserve.models.architectures import Family
from batonserve.models.config import BaseConfig, ModelConfig
from batonserve.models.config_json import Json, positive, windows
from batonserve.models.families.mistral import mixtral_experts
from batonserve.models.families.pre_norm import pre_norm_model
from batonserve.models.layers.attention import Attention
from batonserve.models.layers.moe import MixtureOfExperts
from batonserve.models.loading.mapped import Arrays
from batonserve.models.rope import read_rope

_YARN: Json = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}
_KINDS = {"": "weight", "_bias": "bias", "_blocks": "weight_packed", "_scales": "weight_scale"}
"""How a stack's name ends, and what an expert's part of it is called."""


def _describe(raw: Json, base: BaseConfig) -> ModelConfig:
    rope = read_rope(raw if raw.get("rope_parameters") or raw.get("rope_scaling") else raw | {"rope_scaling": _YARN})
    gating = Gating(limit=positive(raw, "swiglu_limit"), alpha=positive(raw, "swiglu_alpha"))
    experts = MixtureOfExperts(replace(mixtral_experts(raw), linear_bias=True, gating=gating))
    biased = bool(raw["attention_bias"])
    parts = [
        (Attention(base.attention_heads, rope, window=window, sinks=True, qkv_bias=biased, output_bias=biased), experts)
        for window in windows(raw, lambda index: index % 2 == 0)
    ]
    return pre_norm_model(base, parts, rope, unstack=_unstack)


def _unstack(arrays: Arrays, config: ModelConfig) -> Arrays:
    """The outputs of gate and up take turns. Plain matrices are stored as [in, out], and MXFP4's in blocks of 32."""
    apart: Arrays = {}
    for name, stack in arrays.items():
        stem, _, last = name.rpartition(".")
        module, separator, ending = last.partition("_proj")
        if not (stem.endswith(".experts") and separator and ending in _KINDS):
            apart[name] = stack
            continue
        if stack.ndim != {"_bias": 2, "_blocks": 4}.get(ending, 3):
            raise BatonError(f"{name} has the shape {stack.shape}, which is no stack of experts.")
        for index, own in enumerate(_by_output(stack, ending)):
            pieces = {"gate_proj": own[::2], "up_proj": own[1::2]} if module == "gate_up" else {"down_proj": own}
            apart |= {f"{stem}.{index}.{part}.{_KINDS[ending]}": piece for part, piece in pieces.items()}
    return apart


def _by_output(stack: np.ndarray, ending: str) -> np.ndarray:
    if ending == "_blocks":
        return stack.reshape(*stack.shape[:2], -1)
    return stack if ending else stack.swapaxes(1, 2)


GPT_OSS = Family(
    _describe,
    defaults={
        "head_dim": 64,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1.5e5,
        "sliding_window": 128,
        "attention_bias": True,
        "swiglu_limit": 7.0,
        "swiglu_alpha": 1.702,
    },
    names={".mlp.router.": ".mlp.gate."},
)
