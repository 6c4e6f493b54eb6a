"""Qwen3 is Llama with a norm on each head of Q and K. Qwen3-MoE has experts in place of its MLPs."""

from batonserve.models.architectures import Architecture
from batonserve.models.config_json import Json, windows
from batonserve.models.families.llama import biases
from batonserve.models.families.qwen2 import QWEN_DEFAULTS, qwen_experts


def _dense(raw: Json) -> Json:
    return biases(raw) | {"qk_norm": True, "windows": windows(raw, lambda index: index >= raw["max_window_layers"])}


def _mixture(raw: Json) -> Json:
    return biases(raw) | {"qk_norm": True, "windows": windows(raw, lambda _: True), "experts": qwen_experts(raw)}


QWEN3 = Architecture(_dense, QWEN_DEFAULTS | {"head_dim": 128})
QWEN3_MOE = Architecture(_mixture, QWEN_DEFAULTS)
