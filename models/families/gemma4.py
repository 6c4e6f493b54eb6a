"""Gemma 4's text model. Its full layers have fewer and larger heads, and it may have experts beside each MLP."""

from dataclasses import replace

from batonserve.errors import BatonError
from batonserve.kernels.experts import Gating
from batonserve.models.architectures import Family
from batonserve.models.config import BaseConfig, ModelConfig
from batonserve.models.config_json import (
    FULL_ATTENTION,
    SLIDING_ATTENTION,
    Json,
    count,
    expert_sizes,
    layer_types,
    positive,
    refuse,
    require,
)
from batonserve.models.layers.attention import Attention, Projections
from batonserve.models.layers.interface import FeedForward
from batonserve.models.layers.layer import Layer
from batonserve.models.layers.mlp import Activation, GatedMLP, read_activation
from batonserve.models.layers.moe import ExpertsBesideMLP
from batonserve.models.layers.norm import RMSNorm
from batonserve.models.layers.qk_norm import QKVNorm
from batonserve.models.rope import read_ropes_by_type
from batonserve.models.traits import Experts, Heads


def _describe(raw: Json, base: BaseConfig) -> ModelConfig:
    refuse(raw, "hidden_size_per_layer_input", "num_kv_shared_layers")
    require(raw, use_bidirectional_attention="vision")
    ropes = read_ropes_by_type(raw, sliding_theta="rope_local_base_freq")
    kinds = [*layer_types(raw, lambda index: (index + 1) % 6)[:-1], FULL_ATTENTION]  # as transformers has the last
    all_heads = [_heads(raw, base, index, kind) for index, kind in enumerate(kinds)]
    cached_width = max(heads.kv * heads.size for heads in [base.attention_heads, *all_heads])
    feed_forward = _feed_forward(raw, base)

    def layer(kind: str, heads: Heads) -> Layer:
        shares_kv = kind == FULL_ATTENTION and raw.get("attention_k_eq_v")
        return Layer(
            before_mixer=RMSNorm("input_layernorm", base.epsilon),
            mixer=Attention(
                heads,
                ropes[kind],
                qk_norm=QKVNorm(base.epsilon),
                window=count(raw, "sliding_window") if kind == SLIDING_ATTENTION else 0,
                score_scale=heads.size**0.5,
                qkv_bias=bool(raw.get("attention_bias")),
                output_bias=bool(raw.get("attention_bias")),
                projections=Projections.SHARED_KV if shares_kv else Projections.APART,
                kv_copies=cached_width // (heads.kv * heads.size),
            ),
            after_mixer=RMSNorm("post_attention_layernorm", base.epsilon),
            before_feed_forward=RMSNorm("pre_feedforward_layernorm", base.epsilon),
            feed_forward=feed_forward,
            after_feed_forward=RMSNorm("post_feedforward_layernorm", base.epsilon),
            output_scalar="layer_scalar",
        )

    return ModelConfig.of(
        base,
        list(map(layer, kinds, all_heads)),
        RMSNorm("norm", base.epsilon),
        kv_heads=cached_width // base.head_size,
        embedding_scale=base.hidden**0.5,
        logits_cap=positive(raw, "final_logit_softcapping") if raw.get("final_logit_softcapping") else 0.0,
    )


def _heads(raw: Json, base: BaseConfig, index: int, kind: str) -> Heads:
    """transformers now lists the full layers' sizes by layer, and the published configs have them as `global`."""
    own: Json = {}
    if "per_layer_config" in raw:
        own = {int(key): value for key, value in (raw["per_layer_config"] or {}).items()}.get(index, {})
    elif kind == FULL_ATTENTION:
        kv_heads = raw.get("num_global_key_value_heads") if raw.get("attention_k_eq_v") else None
        own = {"head_dim": raw["global_head_dim"], "num_key_value_heads": kv_heads}
    if unknown := own.keys() - {"head_dim", "num_key_value_heads"}:
        raise BatonError(f"In the model's config.json, per_layer_config sets {min(unknown)}, which is not supported.")
    kv_heads = count(own, "num_key_value_heads", base.kv_heads)
    return replace(base.attention_heads, kv=kv_heads, size=count(own, "head_dim", base.head_size))


def _feed_forward(raw: Json, base: BaseConfig) -> FeedForward:
    mlp = GatedMLP(base.intermediate, read_activation(raw, "hidden_activation"))
    if not raw.get("enable_moe_block"):
        return mlp
    experts = Experts(
        *expert_sizes(raw, "num_experts", "top_k_experts", "moe_intermediate_size"),
        layers=tuple(range(base.layers)),
        floor=0.0,
        learned_scales=True,
        gating=Gating(gelu=mlp.activation is Activation.GELU_TANH),
    )
    return ExpertsBesideMLP(experts, mlp, base.epsilon)


GEMMA4 = Family(
    _describe,
    defaults={
        "head_dim": 256,
        "global_head_dim": 512,
        "hidden_activation": "gelu_pytorch_tanh",
        "hidden_size_per_layer_input": 256,
        "sliding_window": 512,
        "rope_local_base_freq": 1e4,
        "rope_parameters": {
            FULL_ATTENTION: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6}
        },
        "tie_word_embeddings": True,
    },
    names={
        ".router.proj.": ".mlp.gate.",
        ".router.per_expert_scale": ".mlp.gate.per_expert_scale",
        ".router.scale": ".before_router_norm.weight",
        ".post_feedforward_layernorm_1.": ".after_mlp_norm.",
        ".pre_feedforward_layernorm_2.": ".before_experts_norm.",
        ".post_feedforward_layernorm_2.": ".after_experts_norm.",
        ".mlp.experts.": ".experts.",  # with the next, so that a name that is already ours stays
        ".experts.": ".mlp.experts.",
    },
)
