"""Ministral 3 and Devstral 2: Mistral, with queries that grow with their position."""

from batonserve.models.architectures import Family
from batonserve.models.config import BaseConfig, ModelConfig
from batonserve.models.config_json import Json, windows
from batonserve.models.families.pre_norm import pre_norm_model
from batonserve.models.layers.attention import Attention
from batonserve.models.layers.mlp import GatedMLP, read_activation
from batonserve.models.rope import read_rope


def _describe(raw: Json, base: BaseConfig) -> ModelConfig:
    rope = read_rope(raw)
    growth = float(rope.options["llama_4_scaling_beta"])
    mlp = GatedMLP(base.intermediate, read_activation(raw, "hidden_act"))
    parts = [
        (Attention(base.attention_heads, rope, window=window, query_growth=growth), mlp)
        for window in windows(raw, lambda _: True)
    ]
    return pre_norm_model(base, parts, rope)


MINISTRAL3 = Family(_describe, defaults={"head_dim": 128, "rms_norm_eps": 1e-5})
