"""GLM-4.5 to 4.7 have DeepSeek V3's experts, and RoPE over half a head. 4.7-Flash has its latent attention too."""

from batonserve.models.architectures import Family
from batonserve.models.config import BaseConfig, ModelConfig
from batonserve.models.config_json import Json
from batonserve.models.families import deepseek
from batonserve.models.families.pre_norm import pre_norm_model
from batonserve.models.layers.attention import Attention
from batonserve.models.layers.qk_norm import HeadNorm
from batonserve.models.rope import read_rope


def _describe(raw: Json, base: BaseConfig) -> ModelConfig:
    rope = read_rope(raw, partial=True)
    attention = Attention(
        base.attention_heads,
        rope,
        qk_norm=HeadNorm(base.epsilon) if raw.get("use_qk_norm") else None,
        qkv_bias=bool(raw.get("attention_bias")),
    )
    experts = deepseek.sigmoid_experts(raw, deepseek.sparse_layers(raw))
    parts = [(attention, part) for part in deepseek.feed_forwards(base, experts)]
    return deepseek.with_mtp(raw, pre_norm_model(base, parts, rope))


def _describe_lite(raw: Json, base: BaseConfig) -> ModelConfig:
    experts = deepseek.sigmoid_experts(raw, deepseek.listed_sparse_layers(raw))
    return deepseek.with_mtp(raw, deepseek.latent_model(base, deepseek.latent_attention(raw, base), experts))


_DEFAULTS: Json = {"rms_norm_eps": 1e-5, "first_k_dense_replace": 1, "n_shared_experts": 1, "norm_topk_prob": True}
_LITE_DEFAULTS: Json = {"q_lora_rank": 768, "qk_nope_head_dim": 192, "v_head_dim": 256, "routed_scaling_factor": 1.8}
GLM4_MOE = Family(_describe, _DEFAULTS | {"partial_rotary_factor": 0.5, "routed_scaling_factor": 1.0})
GLM4_MOE_LITE = Family(
    _describe_lite, _DEFAULTS | deepseek.LATENT_DEFAULTS | _LITE_DEFAULTS, usual_keys=deepseek.latent_keys
)
