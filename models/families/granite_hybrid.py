"""Granite 4: Granite's multipliers, Mamba-2 or attention in each layer, and an MLP that may have experts beside it."""

from batonserve.errors import BatonError
from batonserve.kernels.recurrence import StateShape
from batonserve.models.architectures import Family
from batonserve.models.config import BaseConfig, ModelConfig
from batonserve.models.config_json import FULL_ATTENTION, LINEAR_ATTENTION, Json, count, listed_types, require_silu
from batonserve.models.families.granite import MULTIPLIERS, read_scales
from batonserve.models.families.mistral import mixtral_experts
from batonserve.models.families.pre_norm import pre_norm_model
from batonserve.models.layers.attention import Attention
from batonserve.models.layers.mamba2 import Mamba2, read_step_limits
from batonserve.models.layers.mlp import GatedMLP
from batonserve.models.layers.moe import ExpertsWithSharedMLP
from batonserve.models.rope import Rope, read_rope


def _describe(raw: Json, base: BaseConfig) -> ModelConfig:
    require_silu(raw, "hidden_act")
    scales = read_scales(raw)
    rope = _rope(raw)
    biased = bool(raw.get("attention_bias"))
    attention = Attention(base.attention_heads, rope, score_scale=scales.attention, qkv_bias=biased, output_bias=biased)
    mlp = GatedMLP(count(raw, "shared_intermediate_size"), fused=True)
    feed_forward = ExpertsWithSharedMLP(mixtral_experts(raw), mlp) if raw["num_local_experts"] else mlp
    key = "layers_block_type" if raw.get("layers_block_type") else "layer_types"
    kinds = listed_types(raw, key, [LINEAR_ATTENTION] * base.layers, (FULL_ATTENTION, LINEAR_ATTENTION))
    return pre_norm_model(
        base,
        [(attention if kind == FULL_ATTENTION else _mamba(raw, base), feed_forward) for kind in kinds],
        rope,
        intermediate=mlp.intermediate,
        embedding_scale=scales.embedding,
        update_scale=scales.update,
        logits_scale=scales.logits,
    )


def _rope(raw: Json) -> Rope | None:
    """The members that have Mamba-2 layers need no positions."""
    kind = raw.get("position_embedding_type")
    if kind not in (None, "nope", "rope"):
        raise BatonError(f"In the model's config.json, position_embedding_type is {kind!r}, which is not supported.")
    return read_rope(raw) if kind == "rope" else None


def _mamba(raw: Json, base: BaseConfig) -> Mamba2:
    heads = count(raw, "mamba_n_heads")
    head_size, rest = divmod(count(raw, "mamba_expand") * base.hidden, heads)
    if rest or raw["mamba_d_head"] not in ("auto", head_size):
        raise BatonError(
            "In the model's config.json, mamba_n_heads times mamba_d_head must be mamba_expand times hidden_size."
        )
    shape = StateShape(
        rule="mamba",
        heads=heads,
        key_heads=count(raw, "mamba_n_groups"),
        key_size=count(raw, "mamba_d_state"),
        value_size=head_size,
        taps=count(raw, "mamba_d_conv"),
        kv_heads=base.kv_heads,
    )
    biases = {"conv_bias": bool(raw["mamba_conv_bias"]), "bias": bool(raw.get("mamba_proj_bias"))}
    return Mamba2(shape, base.epsilon, **biases, step_limits=read_step_limits(raw))


_DEFAULTS: Json = {
    "num_local_experts": 8,
    "num_experts_per_tok": 2,
    "shared_intermediate_size": 1024,
    "mamba_n_heads": 128,
    "mamba_d_head": "auto",
    "mamba_n_groups": 1,
    "mamba_d_state": 256,
    "mamba_d_conv": 4,
    "mamba_expand": 2,
    "mamba_conv_bias": True,
}
GRANITE_HYBRID = Family(
    _describe,
    MULTIPLIERS | _DEFAULTS,
    names={".shared_mlp.input_linear": ".mlp.gate_up_proj", ".shared_mlp.output_linear": ".mlp.down_proj"},
)
