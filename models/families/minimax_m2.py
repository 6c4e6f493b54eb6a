"""MiniMax M2: Mixtral's frame, with sigmoid routing, Q and K normalised whole, and RoPE over part of each head."""

from dataclasses import replace

from batonserve.models.architectures import Family
from batonserve.models.config import BaseConfig, ModelConfig
from batonserve.models.config_json import Json, refuse, require
from batonserve.models.families.mistral import MIXTRAL, mixtral_experts
from batonserve.models.families.pre_norm import pre_norm_model
from batonserve.models.layers.attention import Attention
from batonserve.models.layers.moe import MixtureOfExperts
from batonserve.models.layers.qk_norm import ProjectionNorm
from batonserve.models.rope import read_rope


def _describe(raw: Json, base: BaseConfig) -> ModelConfig:
    require(raw, hidden_act="silu", scoring_func="sigmoid", use_routing_bias=True)
    require(raw, use_qk_norm=True, qk_norm_type="per_layer", attn_type_list=[1] * base.layers)
    refuse(raw, "shared_intermediate_size", "sliding_window", "attention_bias")
    if raw.get("rotary_dim"):
        raw = {"partial_rotary_factor": raw["rotary_dim"] / base.head_size} | raw
    rope = read_rope(raw, partial=True)
    attention = Attention(base.attention_heads, rope, qk_norm=ProjectionNorm(base.epsilon))
    experts = replace(mixtral_experts(raw), sigmoid=True, biased=True, wide_router=True)
    return pre_norm_model(base, [(attention, MixtureOfExperts(experts))] * base.layers, rope)


MINIMAX_M2 = Family(
    _describe,
    defaults={"head_dim": 128, "rope_theta": 5e6},
    names=MIXTRAL.names | {".block_sparse_moe.e_score": ".mlp.gate.e_score", ".mlp.e_score": ".mlp.gate.e_score"},
)
