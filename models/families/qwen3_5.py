"""Qwen3-Next, and Qwen3.5 and 3.6: the gated delta rule in most layers, and gated attention in every fourth."""

from dataclasses import replace

from batonserve.kernels.recurrence import StateShape
from batonserve.models.architectures import Family
from batonserve.models.config import BaseConfig, ModelConfig
from batonserve.models.config_json import (
    FULL_ATTENTION,
    LINEAR_ATTENTION,
    Json,
    count,
    listed_types,
    refuse,
    require,
    require_silu,
)
from batonserve.models.families.pre_norm import pre_norm_model
from batonserve.models.families.qwen2 import QWEN2_MOE, experts_with_gated_shared
from batonserve.models.heads.mtp_config import MTPConfig
from batonserve.models.layers.attention import Attention, Projections
from batonserve.models.layers.gated_delta_net import GatedDeltaNet
from batonserve.models.layers.mlp import GatedMLP
from batonserve.models.layers.moe import MixtureOfExperts
from batonserve.models.layers.qk_norm import HeadNorm
from batonserve.models.rope import interleaved_axes, read_rope
from batonserve.models.traits import Experts

_MROPE_SECTION = 11, 11, 10


def _hybrid(raw: Json, base: BaseConfig, experts: Experts | None, is_next: bool = False) -> ModelConfig:
    require(raw, attn_output_gate=True)
    require_silu(raw, "hidden_act", "output_gate_type")
    refuse(raw, "use_sliding_window", "layer_scale", "qkv_bias")
    rope = read_rope(raw, partial=True)
    attention = Attention(
        base.attention_heads,
        rope,
        rope_axes=() if is_next else interleaved_axes(rope, base.head_size, _MROPE_SECTION),
        qk_norm=HeadNorm(base.epsilon, offset=True),
        qkv_bias=bool(raw.get("attention_bias")),
        output_bias=bool(raw.get("attention_bias")),
        projections=Projections.GATED,
    )
    interval = count(raw, "full_attention_interval")
    usual = [LINEAR_ATTENTION if (index + 1) % interval else FULL_ATTENTION for index in range(base.layers)]
    kinds = listed_types(raw, "layer_types", usual, (FULL_ATTENTION, LINEAR_ATTENTION))
    parts = [
        (
            attention if kind == FULL_ATTENTION else _delta_net(raw, base, is_next),
            MixtureOfExperts(experts) if experts and index in experts.layers else GatedMLP(base.intermediate),
        )
        for index, kind in enumerate(kinds)
    ]
    config = pre_norm_model(base, parts, rope, offset=True)
    if not raw.get("mtp_num_hidden_layers", is_next):  # Qwen3-Next has a head, and its config does not say so
        return config
    mtp = MTPConfig(
        layer=replace(config.stack[0], mixer=attention),
        block="mtp.layers.0",
        embedding_norm="mtp.pre_fc_norm_embedding",
        state_norm="mtp.pre_fc_norm_hidden",
        projection="mtp.fc",
        final_norm="mtp.norm",
    )
    return replace(config, mtp=mtp)


def _delta_net(raw: Json, base: BaseConfig, by_key_head: bool) -> GatedDeltaNet:
    shape = StateShape(
        rule="delta",
        heads=count(raw, "linear_num_value_heads"),
        key_heads=count(raw, "linear_num_key_heads"),
        key_size=count(raw, "linear_key_head_dim"),
        value_size=count(raw, "linear_value_head_dim"),
        taps=count(raw, "linear_conv_kernel_dim"),
        kv_heads=base.kv_heads,
    )
    return GatedDeltaNet(shape, base.epsilon, by_key_head)


def _describe_next(raw: Json, base: BaseConfig) -> ModelConfig:
    experts = experts_with_gated_shared(raw) if raw["num_experts"] else None
    return _hybrid(raw, base, experts, is_next=True)


def _describe_mixture(raw: Json, base: BaseConfig) -> ModelConfig:
    """transformers reads none of the keys that would make a layer dense, or leave the weights as they are."""
    require(raw, norm_topk_prob=True, decoder_sparse_step=1)
    refuse(raw, "mlp_only_layers")
    return _hybrid(raw, base, replace(experts_with_gated_shared(raw), floor=0.0))


_DEFAULTS: Json = {
    "head_dim": 256,
    "partial_rotary_factor": 0.25,
    "full_attention_interval": 4,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
}
_NAMES = {"model.language_model.": "model.", "language_model.": ""} | QWEN2_MOE.names
"""transformers saves even a text model alone under the names that it has beside the tower."""

QWEN3_NEXT = Family(_describe_next, _DEFAULTS | {"norm_topk_prob": True}, _NAMES)
QWEN3_5 = Family(lambda raw, base: _hybrid(raw, base, None), _DEFAULTS, _NAMES)
QWEN3_5_MOE = Family(
    _describe_mixture, _DEFAULTS, _NAMES, usual_keys=lambda raw: {"intermediate_size": raw["moe_intermediate_size"]}
)
