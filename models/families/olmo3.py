"""OLMo 3 is OLMo 2 with a sliding window in three layers of four. RoPE scaling applies to the fourth alone."""

from batonserve.models.architectures import Family
from batonserve.models.config import BaseConfig, ModelConfig
from batonserve.models.config_json import FULL_ATTENTION, SLIDING_ATTENTION, Json, count, layer_types
from batonserve.models.families.olmo2 import olmo_layer
from batonserve.models.layers.norm import RMSNorm
from batonserve.models.rope import read_ropes_by_type


def _describe(raw: Json, base: BaseConfig) -> ModelConfig:
    ropes = read_ropes_by_type(raw, sliding_theta="rope_theta")
    layers = [
        olmo_layer(raw, base, ropes[kind], window=count(raw, "sliding_window") if kind == SLIDING_ATTENTION else 0)
        for kind in layer_types(raw, lambda index: (index + 1) % 4)
    ]
    max_length = ropes[FULL_ATTENTION].context_length(base.max_length)
    return ModelConfig.of(base, layers, RMSNorm("norm", base.epsilon), max_length=max_length)


OLMO3 = Family(_describe, defaults={"rms_norm_eps": 1e-5, "rope_theta": 5e5, "sliding_window": 4096})
