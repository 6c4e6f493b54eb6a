"""The frame that most families share: an RMSNorm before each part, and one at the end, under Llama's names."""

from collections.abc import Sequence
from typing import Any

from batonserve.models.config import BaseConfig, ModelConfig
from batonserve.models.layers.interface import FeedForward, Mixer
from batonserve.models.layers.layer import Layer
from batonserve.models.layers.norm import RMSNorm
from batonserve.models.rope import Rope


def pre_norm_model(
    base: BaseConfig, parts: Sequence[tuple[Mixer, FeedForward]], rope: Rope | None, offset: bool = False, **others: Any
) -> ModelConfig:
    """`parts` are each layer's. `offset` is as in `RMSNorm`, and `others` are as in `ModelConfig.of`."""
    layers = [
        Layer(
            before_mixer=RMSNorm("input_layernorm", base.epsilon, offset),
            mixer=mixer,
            before_feed_forward=RMSNorm("post_attention_layernorm", base.epsilon, offset),
            feed_forward=feed_forward,
        )
        for mixer, feed_forward in parts
    ]
    final_norm = RMSNorm("norm", base.epsilon, offset)
    max_length = rope.context_length(base.max_length) if rope else base.max_length
    return ModelConfig.of(base, layers, final_norm, max_length=max_length, **others)
