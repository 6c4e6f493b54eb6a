"""Mistral Small 4: DeepSeek's layers, with a softmax over the experts and queries that grow with their position."""

from dataclasses import replace

from batonserve.models.architectures import Family
from batonserve.models.config import BaseConfig, ModelConfig
from batonserve.models.config_json import Json, require
from batonserve.models.families import deepseek


def _describe(raw: Json, base: BaseConfig) -> ModelConfig:
    """Its `partial_rotary_factor` only repeats how much of an expanded key turns."""
    turning = raw["qk_rope_head_dim"]
    require(raw["rope_parameters"], partial_rotary_factor=turning / (raw["qk_nope_head_dim"] + turning))
    require(raw, scoring_func="softmax")
    whole = {"rope_parameters": raw["rope_parameters"] | {"partial_rotary_factor": 1}}
    attention = deepseek.latent_attention(raw | whole, base)
    attention = replace(attention, query_growth=float(attention.rope.options["llama_4_scaling_beta"]))
    experts = deepseek.routed_experts(raw, deepseek.sparse_layers(raw), judged_by=2)
    return deepseek.latent_model(base, attention, experts)


_DEFAULTS: Json = {
    "q_lora_rank": 1024,
    "kv_lora_rank": 256,
    "qk_nope_head_dim": 64,
    "first_k_dense_replace": 0,
    "n_shared_experts": 1,
    "norm_topk_prob": True,
    "routed_scaling_factor": 1.0,
}
MISTRAL4 = Family(_describe, deepseek.LATENT_DEFAULTS | _DEFAULTS, usual_keys=deepseek.latent_keys)
