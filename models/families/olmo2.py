"""OLMo 2 normalises what attention and the MLP give, and not what they take. Q and K are each normalised whole."""

from batonserve.models.architectures import Family
from batonserve.models.config import BaseConfig, ModelConfig
from batonserve.models.config_json import Json, refuse
from batonserve.models.layers.attention import Attention
from batonserve.models.layers.layer import Layer
from batonserve.models.layers.mlp import GatedMLP, read_activation
from batonserve.models.layers.norm import RMSNorm
from batonserve.models.layers.qk_norm import ProjectionNorm
from batonserve.models.rope import Rope, read_rope


def olmo_layer(raw: Json, base: BaseConfig, rope: Rope, window: int = 0) -> Layer:
    refuse(raw, "clip_qkv")
    return Layer(
        mixer=Attention(
            base.attention_heads,
            rope,
            qk_norm=ProjectionNorm(base.epsilon),
            window=window,
            qkv_bias=bool(raw.get("attention_bias")),
            output_bias=bool(raw.get("attention_bias")),
        ),
        after_mixer=RMSNorm("post_attention_layernorm", base.epsilon),
        feed_forward=GatedMLP(base.intermediate, read_activation(raw, "hidden_act")),
        after_feed_forward=RMSNorm("post_feedforward_layernorm", base.epsilon),
    )


def _describe(raw: Json, base: BaseConfig) -> ModelConfig:
    rope = read_rope(raw)
    layers = [olmo_layer(raw, base, rope)] * base.layers
    return ModelConfig.of(base, layers, RMSNorm("norm", base.epsilon), max_length=rope.context_length(base.max_length))


OLMO2 = Family(_describe, defaults={"rms_norm_eps": 1e-5})
