"""Qwen2 and Qwen2.5 are Llama with biases on Q, K and V. Their mixtures add a shared MLP behind a gate."""

from dataclasses import replace

from batonserve.models.architectures import Architecture
from batonserve.models.config_json import (
    Json,
    count,
    expert_sizes,
    shared_experts,
    windows,
)
from batonserve.models.traits import Experts

QWEN_DEFAULTS: Json = {"use_sliding_window": False, "sliding_window": 4096, "max_window_layers": 28}


def _dense(raw: Json) -> Json:
    return {"qkv_bias": True, "windows": windows(raw, lambda index: index >= raw["max_window_layers"])}


def qwen_experts(raw: Json) -> Experts:
    step = count(raw, "decoder_sparse_step", 1)
    dense = raw.get("mlp_only_layers") or ()
    layers = tuple(index for index in range(step - 1, raw["num_hidden_layers"], step) if index not in dense)
    total = "num_experts" if "num_experts" in raw else "num_local_experts"
    sizes = expert_sizes(raw, total, "num_experts_per_tok", "moe_intermediate_size")
    return Experts(*sizes, layers, floor=0.0 if raw.get("norm_topk_prob") else None)


def experts_with_gated_shared(raw: Json) -> Experts:
    experts = qwen_experts(raw)
    shared = shared_experts(count(raw, "shared_expert_intermediate_size"), experts.intermediate)
    return replace(experts, shared=shared, gated=True)


def _mixture(raw: Json) -> Json:
    return {
        "qkv_bias": bool(raw.get("qkv_bias", True)),
        "windows": windows(raw, lambda index: index % 2 == 0 and index < raw["max_window_layers"]),
        "experts": experts_with_gated_shared(raw),
    }


QWEN2 = Architecture(_dense, QWEN_DEFAULTS)
QWEN2_MOE = Architecture(_mixture, QWEN_DEFAULTS, names={".shared_expert.": ".shared_experts."})
