"""SmolLM3 is Llama without RoPE in every fourth layer."""

from batonserve.errors import BatonError
from batonserve.models.architectures import Family
from batonserve.models.config import BaseConfig, ModelConfig
from batonserve.models.config_json import Json, count, windows
from batonserve.models.layers.attention import Attention
from batonserve.models.layers.layer import Layer
from batonserve.models.layers.mlp import GatedMLP, read_activation
from batonserve.models.layers.norm import RMSNorm
from batonserve.models.rope import read_rope


def _describe(raw: Json, base: BaseConfig) -> ModelConfig:
    rope = read_rope(raw)
    rotates = _layers_with_rope(raw, base.layers)
    biased = bool(raw.get("attention_bias"))
    layers = [
        Layer(
            before_mixer=RMSNorm("input_layernorm", base.epsilon),
            mixer=Attention(
                base.attention_heads, rope if rotated else None, window=window, qkv_bias=biased, output_bias=biased
            ),
            before_feed_forward=RMSNorm("post_attention_layernorm", base.epsilon),
            feed_forward=GatedMLP(base.intermediate, read_activation(raw, "hidden_act"), bool(raw.get("mlp_bias"))),
        )
        for rotated, window in zip(rotates, windows(raw, lambda index: not rotates[index]), strict=True)
    ]
    return ModelConfig.of(base, layers, RMSNorm("norm", base.epsilon), max_length=rope.context_length(base.max_length))


def _layers_with_rope(raw: Json, layers: int) -> list[int]:
    """In spite of its name, `no_rope_layers` has 1 for a layer with RoPE."""
    listed = raw.get("no_rope_layers")
    if listed is None:
        return [(index + 1) % count(raw, "no_rope_layer_interval") for index in range(layers)]
    if len(listed) < layers:
        raise BatonError(f"In the model's config.json, no_rope_layers has {len(listed)} entries for {layers} layers.")
    return list(listed[:layers])


SMOLLM3 = Family(
    _describe,
    defaults={
        "num_key_value_heads": 4,
        "no_rope_layer_interval": 4,
        "rope_theta": 2e6,
        "use_sliding_window": False,
        "tie_word_embeddings": True,
    },
)
