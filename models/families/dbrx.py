"""DBRX: Mixtral's frame, with LayerNorms, and with Q, K and V clipped."""

import numpy as np

from batonserve.errors import BatonError
from batonserve.models.architectures import Family
from batonserve.models.config import BaseConfig, ModelConfig
from batonserve.models.config_json import Json, count, expert_sizes, positive, require
from batonserve.models.layers.attention import Attention, Projections
from batonserve.models.layers.layer import Layer
from batonserve.models.layers.moe import MixtureOfExperts
from batonserve.models.layers.norm import LayerNorm
from batonserve.models.loading.mapped import Arrays
from batonserve.models.rope import read_rope
from batonserve.models.traits import Experts

_MODULES = {"w1": "gate_proj", "v1": "up_proj", "w2": "down_proj"}


def _usual_keys(raw: Json) -> Json:
    return {
        "hidden_size": count(raw, "d_model"),
        "num_attention_heads": count(raw, "n_heads"),
        "num_key_value_heads": count(raw["attn_config"], "kv_n_heads", 1),
        "num_hidden_layers": count(raw, "n_layers"),
        "max_position_embeddings": count(raw, "max_seq_len"),
        "intermediate_size": count(raw["ffn_config"], "ffn_hidden_size"),
        "rope_theta": raw["attn_config"].get("rope_theta") or raw["rope_theta"],
        "rms_norm_eps": 1e-5,
    }


def _describe(raw: Json, base: BaseConfig) -> ModelConfig:
    of_attention = raw["attn_config"]
    of_experts = {"moe_normalize_expert_weights": 1} | raw["ffn_config"]
    rope = read_rope(raw)
    if of_attention.get("rope_theta") not in (None, rope.theta):
        raise BatonError("In the model's config.json, attn_config and rope_parameters have different rope_theta.")
    require(of_experts, moe_normalize_expert_weights=1, ffn_act_fn={"name": "silu"}, uniform_expert_assignment=False)
    clip = positive(of_attention, "clip_qkv") if of_attention.get("clip_qkv") is not None else 0.0
    experts = Experts(
        *expert_sizes(of_experts, "moe_num_experts", "moe_top_k", "ffn_hidden_size"),
        layers=tuple(range(base.layers)),
        floor=0.0 if of_experts["moe_normalize_expert_weights"] else None,
    )
    layer = Layer(
        before_mixer=LayerNorm("input_layernorm", base.epsilon),
        mixer=Attention(base.attention_heads, rope, clip=clip, projections=Projections.FUSED),
        before_feed_forward=LayerNorm("post_attention_layernorm", base.epsilon),
        feed_forward=MixtureOfExperts(experts),
    )
    final_norm = LayerNorm("norm", base.epsilon)
    length = rope.context_length(base.max_length)
    return ModelConfig.of(base, [layer] * base.layers, final_norm, max_length=length, unstack=_unstack)


def _unstack(arrays: Arrays, config: ModelConfig) -> Arrays:
    """Each of the three stacks is [experts * intermediate, hidden], so the last holds its matrices as [in, out]."""
    assert config.experts, "every layer has them"
    apart: Arrays = {}
    for name, stack in arrays.items():
        stem, _, kind = name.rpartition(".stack.")
        if not stem or kind not in _MODULES:
            apart[name] = stack
            continue
        for index, own in enumerate(np.array_split(stack, config.experts.count)):
            apart[f"{stem}.{index}.{_MODULES[kind]}.weight"] = own.T if kind == "w2" else own
    return apart


DBRX = Family(
    _describe,
    names={
        "transformer.wte.": "model.embed_tokens.",
        "transformer.blocks.": "model.layers.",
        "transformer.norm_f.": "model.norm.",
        ".norm_attn_norm.norm_1.": ".input_layernorm.",
        ".norm_attn_norm.norm_2.": ".post_attention_layernorm.",
        ".norm_attn_norm.attn.Wqkv": ".self_attn.query_key_value",
        ".norm_attn_norm.attn.out_proj": ".self_attn.o_proj",
        ".ffn.router.layer.": ".mlp.gate.",
        ".ffn.experts.mlp.": ".mlp.experts.stack.",
    },
    usual_keys=_usual_keys,
)
