"""Falcon 7B to 180B, and Falcon 2: LayerNorms with biases, and a plain MLP, mostly beside attention."""

from batonserve.models.architectures import Family
from batonserve.models.config import BaseConfig, ModelConfig
from batonserve.models.config_json import Json, count, refuse, require
from batonserve.models.layers.attention import Attention, Projections
from batonserve.models.layers.layer import Layer, ParallelLayer
from batonserve.models.layers.mlp import PlainMLP
from batonserve.models.layers.norm import LayerNorm
from batonserve.models.rope import read_rope


def _usual_keys(raw: Json) -> Json:
    heads = count(raw, "num_attention_heads")
    older_kv_heads = 1 if raw["multi_query"] else heads
    return {
        "num_key_value_heads": count(raw, "num_kv_heads", heads) if raw["new_decoder_architecture"] else older_kv_heads,
        "intermediate_size": count(raw, "ffn_hidden_size", 4 * count(raw, "hidden_size")),
        "rms_norm_eps": raw["layer_norm_epsilon"],
    }


def _describe(raw: Json, base: BaseConfig) -> ModelConfig:
    refuse(raw, "alibi")
    require(raw, activation="gelu")
    if raw["new_decoder_architecture"]:
        require(raw, parallel_attn=True)
    else:
        require(raw, num_ln_in_parallel_attn=1)

    def norm(name: str) -> LayerNorm:
        return LayerNorm(name, base.epsilon, bias=True)

    rope = read_rope(raw)
    bias = bool(raw.get("bias"))
    fused = Projections.FUSED_BY_GROUP
    attention = Attention(base.attention_heads, rope, qkv_bias=bias, output_bias=bias, projections=fused)
    mlp = PlainMLP(base.intermediate, bias)
    first, second = norm("input_layernorm"), None
    if not raw["parallel_attn"]:
        second = norm("post_attention_layernorm")
    elif raw["new_decoder_architecture"] and raw.get("num_ln_in_parallel_attn") != 1:
        first, second = norm("ln_attn"), norm("ln_mlp")
    kind = ParallelLayer if raw["parallel_attn"] else Layer
    layer = kind(before_mixer=first, mixer=attention, before_feed_forward=second, feed_forward=mlp)
    return ModelConfig.of(base, [layer] * base.layers, norm("norm"), max_length=rope.context_length(base.max_length))


FALCON = Family(
    _describe,
    defaults={
        "layer_norm_epsilon": 1e-5,
        "max_position_embeddings": 2048,
        "multi_query": True,
        "new_decoder_architecture": False,
        "parallel_attn": True,
        "tie_word_embeddings": True,
    },
    names={
        "transformer.word_embeddings.": "model.embed_tokens.",
        "transformer.h.": "model.layers.",
        "transformer.ln_f.": "model.norm.",
        ".self_attention.dense": ".self_attn.o_proj",
        ".self_attention.": ".self_attn.",
        ".dense_h_to_4h": ".up_proj",
        ".dense_4h_to_h": ".down_proj",
    },
    usual_keys=_usual_keys,
)
