"""Command R, R+ and Aya: one LayerNorm in each layer, with attention and the MLP side by side after it."""

from batonserve.models.architectures import Family
from batonserve.models.config import BaseConfig, ModelConfig
from batonserve.models.config_json import Json, positive
from batonserve.models.layers.attention import Attention
from batonserve.models.layers.layer import ParallelLayer
from batonserve.models.layers.mlp import GatedMLP, read_activation
from batonserve.models.layers.norm import LayerNorm
from batonserve.models.layers.qk_norm import HeadLayerNorm
from batonserve.models.rope import read_rope


def _describe(raw: Json, base: BaseConfig) -> ModelConfig:
    rope = read_rope(raw)
    layer = ParallelLayer(
        before_mixer=LayerNorm("input_layernorm", base.epsilon),
        mixer=Attention(
            base.attention_heads,
            rope,
            interleaved_rope=True,
            qk_norm=HeadLayerNorm(base.epsilon) if raw.get("use_qk_norm") else None,
            qkv_bias=bool(raw.get("attention_bias")),
            output_bias=bool(raw.get("attention_bias")),
        ),
        feed_forward=GatedMLP(base.intermediate, read_activation(raw, "hidden_act"), bool(raw.get("mlp_bias"))),
    )
    return ModelConfig.of(
        base,
        [layer] * base.layers,
        LayerNorm("norm", base.epsilon),
        max_length=rope.context_length(base.max_length),
        logits_scale=positive(raw, "logit_scale"),
    )


COHERE = Family(
    _describe,
    defaults={"tie_word_embeddings": True, "rope_theta": 5e5, "layer_norm_eps": 1e-5, "logit_scale": 0.0625},
    usual_keys=lambda raw: {"rms_norm_eps": raw["layer_norm_eps"]},
)
