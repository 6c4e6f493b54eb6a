"""Phi-3 and Phi-4: Llama with fused matrices, LongRoPE, and perhaps RoPE over part of each head."""

from batonserve.models.architectures import Family
from batonserve.models.config import BaseConfig, ModelConfig
from batonserve.models.config_json import Json, refuse, windows
from batonserve.models.families.pre_norm import pre_norm_model
from batonserve.models.layers.attention import Attention, Projections
from batonserve.models.layers.mlp import GatedMLP, read_activation
from batonserve.models.rope import read_rope


def _describe(raw: Json, base: BaseConfig) -> ModelConfig:
    """The mini models' heads of 96 are padded to a power of two, which a GPU needs."""
    refuse(raw, "attention_bias", "mlp_bias", "lm_head_bias")
    rope = read_rope(raw | _renamed_scaling(raw), partial=True)
    size = 1 << (base.head_size - 1).bit_length()
    padded = size if size > base.head_size else 0
    mlp = GatedMLP(base.intermediate, read_activation(raw, "hidden_act"), fused=True)
    parts = [
        (Attention(base.attention_heads, rope, window=window, projections=Projections.FUSED, padded_size=padded), mlp)
        for window in windows(raw, lambda _: True)
    ]
    return pre_norm_model(base, parts, rope, head_size=size)


def _renamed_scaling(raw: Json) -> Json:
    """The first checkpoints call LongRoPE `su` or `yarn`."""
    return {
        key: raw[key] | {"type": "longrope", "rope_type": "longrope"}
        for key in ("rope_scaling", "rope_parameters")
        if raw.get(key) and raw[key].get("rope_type", raw[key].get("type")) in ("su", "yarn")
    }


PHI3 = Family(
    _describe,
    defaults={"rms_norm_eps": 1e-5, "original_max_position_embeddings": 4096},
    names={".qkv_proj": ".query_key_value"},
)
