"""Nemotron-H and Nemotron 3. Each layer has one part: Mamba-2, attention without positions, an MLP, or experts."""

from collections.abc import Callable
from dataclasses import replace

from batonserve.errors import BatonError
from batonserve.kernels.recurrence import StateShape
from batonserve.models.architectures import Family
from batonserve.models.config import BaseConfig, ModelConfig
from batonserve.models.config_json import (
    FULL_ATTENTION,
    LINEAR_ATTENTION,
    Json,
    count,
    listed_types,
    refuse,
    require,
    require_silu,
)
from batonserve.models.families.deepseek import sigmoid_experts
from batonserve.models.layers.attention import Attention
from batonserve.models.layers.blocks import layers_of_blocks
from batonserve.models.layers.interface import FeedForward, Mixer
from batonserve.models.layers.mamba2 import Mamba2, read_step_limits
from batonserve.models.layers.mlp import SquaredReLUMLP
from batonserve.models.layers.moe import ExpertsWithSharedMLP
from batonserve.models.layers.norm import RMSNorm
from batonserve.models.traits import SquaredReLUExperts

_LETTERS = {"M": LINEAR_ATTENTION, "*": FULL_ATTENTION, "-": "mlp", "E": "moe"}
"""Of `hybrid_override_pattern`."""
_OTHER_SPELLINGS = {
    "mamba_n_groups": "n_groups",
    "mamba_d_conv": "conv_kernel",
    "mamba_conv_bias": "use_conv_bias",
    "mamba_dt_limit": "time_step_limit",
    "attention_head_dim": "head_dim",
    "layer_norm_epsilon": "rms_norm_eps",
    "layer_types": "layers_block_type",
}


def _usual_keys(raw: Json) -> Json:
    """transformers lists the layers' types, and the published configs have a pattern of letters."""
    keys = {ours: raw[theirs] for theirs, ours in _OTHER_SPELLINGS.items() if raw.get(theirs) is not None}
    listed = (raw | keys).get("layers_block_type") or raw["hybrid_override_pattern"]
    return {"num_hidden_layers": raw.get("num_hidden_layers") or len(listed)} | keys


def _kinds(raw: Json) -> list[str]:
    key = "layers_block_type" if raw.get("layers_block_type") else "hybrid_override_pattern"
    spelt_out = {key: [_LETTERS.get(entry, entry) for entry in raw[key]]}
    return listed_types(raw | spelt_out, key, [], _LETTERS.values())


def _describe(raw: Json, base: BaseConfig) -> ModelConfig:
    require(raw, mlp_hidden_act="relu2")
    require_silu(raw, "mamba_hidden_act")
    refuse(raw, "attention_bias", "sliding_window", "residual_in_fp32", "block_configs")
    kinds = _kinds(raw)
    describe_part: dict[str, Callable[[], Mixer | FeedForward]] = {
        LINEAR_ATTENTION: lambda: _mamba(raw, base),
        FULL_ATTENTION: lambda: Attention(base.attention_heads, None),
        "mlp": lambda: SquaredReLUMLP(base.intermediate, bool(raw.get("mlp_bias"))),
        "moe": lambda: _mixture(raw, [number for number, kind in enumerate(kinds) if kind == "moe"]),
    }
    norm = RMSNorm("norm", base.epsilon)
    layers = layers_of_blocks([describe_part[kind]() for kind in kinds], norm)
    return ModelConfig.of(base, layers, norm, layers=len(layers))


def _mamba(raw: Json, base: BaseConfig) -> Mamba2:
    if raw.get("mamba_proj_bias") and not raw.get("use_bias"):
        raise BatonError("In the model's config.json, mamba_proj_bias is set, and use_bias, which decides, is not.")
    shape = StateShape(
        rule="mamba",
        heads=count(raw, "mamba_num_heads"),
        key_heads=count(raw, "n_groups"),
        key_size=count(raw, "ssm_state_size"),
        value_size=count(raw, "mamba_head_dim"),
        taps=count(raw, "conv_kernel"),
        kv_heads=base.kv_heads,
    )
    biases = {"conv_bias": bool(raw["use_conv_bias"]), "bias": bool(raw.get("use_bias"))}
    return Mamba2(shape, base.epsilon, **biases, step_limits=read_step_limits(raw))


def _mixture(raw: Json, blocks: list[int]) -> ExpertsWithSharedMLP:
    """It routes as DeepSeek V3 does. `mlp_bias` is for the shared MLP and the projections, and never the experts."""
    require(raw, n_shared_experts=1)
    routed = sigmoid_experts(raw | {"n_shared_experts": 0, "mlp_bias": False}, blocks)
    latent = count(raw, "moe_latent_size") if raw.get("moe_latent_size") else 0
    experts = SquaredReLUExperts(**vars(replace(routed, wide_router=True)), latent=latent)
    shared = SquaredReLUMLP(count(raw, "moe_shared_expert_intermediate_size"), bool(raw.get("mlp_bias")))
    return ExpertsWithSharedMLP(experts, shared)


NEMOTRON_H = Family(
    _describe,
    defaults={
        "head_dim": 128,
        "rms_norm_eps": 1e-5,
        "ssm_state_size": 128,
        "n_groups": 8,
        "conv_kernel": 4,
        "use_conv_bias": True,
        "norm_topk_prob": True,
        "routed_scaling_factor": 1.0,
    },
    names={
        "backbone.": "model.",
        "model.embeddings.": "model.embed_tokens.",
        "model.norm_f.": "model.norm.",
        **{f".mixer.{letter}_proj": f".self_attn.{letter}_proj" for letter in "qkvo"},
        **{f".mixer.{start}": f".mlp.{start}" for start in ("up_proj", "down_proj", "gate.", "experts.", "fc")},
        ".mixer.shared_experts.": ".mlp.",
        ".mixer.": ".mamba.",
    },
    usual_keys=_usual_keys,
)
