"""DeepSeek V2 and V3, and Kimi K2: latent attention, and shared and routed experts after a few dense layers."""

from collections.abc import Sequence
from dataclasses import replace

from batonserve.errors import BatonError
from batonserve.kernels.experts import NO_LIMIT, GroupLimit
from batonserve.models.architectures import Family
from batonserve.models.config import BaseConfig, ModelConfig
from batonserve.models.config_json import Json, count, expert_sizes, positive, refuse, require
from batonserve.models.families.pre_norm import pre_norm_model
from batonserve.models.heads.mtp_config import MTPConfig
from batonserve.models.layers.interface import FeedForward, Mixer
from batonserve.models.layers.latent_attention import LatentAttention
from batonserve.models.layers.mlp import GatedMLP
from batonserve.models.layers.moe import MixtureOfExperts
from batonserve.models.rope import read_rope, yarn_boost
from batonserve.models.traits import Experts

LATENT_DEFAULTS: Json = {
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "rope_interleave": True,
}


def latent_keys(raw: Json) -> Json:
    """The cache has one head, whatever the config says."""
    if count(raw, "qk_rope_head_dim") % 2:
        raise BatonError("In the model's config.json, qk_rope_head_dim must be even.")
    return {"num_key_value_heads": 1, "head_dim": count(raw, "kv_lora_rank") + raw["qk_rope_head_dim"]}


def latent_attention(raw: Json, base: BaseConfig) -> LatentAttention:
    refuse(raw, "sliding_window")
    rope = read_rope(raw)
    strength = rope.options.get("mscale_all_dim") if rope.kind != "default" else None
    return LatentAttention(
        heads=base.heads,
        q_lora_rank=count(raw, "q_lora_rank") if raw["q_lora_rank"] else 0,
        kv_lora_rank=raw["kv_lora_rank"],
        qk_nope_head_dim=count(raw, "qk_nope_head_dim"),
        qk_rope_head_dim=raw["qk_rope_head_dim"],
        v_head_dim=count(raw, "v_head_dim"),
        rope=rope,
        interleaved_rope=bool(raw["rope_interleave"]),
        score_scale=yarn_boost(rope, strength) ** 2 if strength else 1.0,
        bias=bool(raw.get("attention_bias")),
    )


def routed_experts(raw: Json, layers: Sequence[int], judged_by: int) -> Experts:
    """With a softmax and no bias. `judged_by` is as in `GroupLimit`, or 0 for no limit."""
    require(raw, hidden_act="silu", moe_layer_freq=1)
    refuse(raw, "mlp_bias")
    total, top_k, intermediate = expert_sizes(raw, "n_routed_experts", "num_experts_per_tok", "moe_intermediate_size")
    limit = GroupLimit(count(raw, "n_group", 1), count(raw, "topk_group", 1), judged_by) if judged_by else NO_LIMIT
    size = total // limit.groups
    if total % limit.groups or size < judged_by or limit.kept > limit.groups or limit.kept * size < top_k:
        raise BatonError(
            f"In the model's config.json, n_group and topk_group do not suit a choice of {top_k} of {total} experts."
        )
    return Experts(
        total,
        top_k,
        intermediate,
        tuple(layers),
        floor=1e-20 if raw["norm_topk_prob"] else None,
        shared=count(raw, "n_shared_experts") if raw["n_shared_experts"] else 0,
        limit=limit if limit.kept < limit.groups else NO_LIMIT,
        scale=positive(raw, "routed_scaling_factor"),
    )


def sigmoid_experts(raw: Json, layers: Sequence[int]) -> Experts:
    """V3's routing, which needs no auxiliary loss."""
    require(raw, scoring_func="sigmoid", topk_method="noaux_tc")
    return replace(routed_experts(raw, layers, judged_by=2), sigmoid=True, biased=True)


def sparse_layers(raw: Json) -> range:
    return range(raw["first_k_dense_replace"], raw["num_hidden_layers"])


def listed_sparse_layers(raw: Json) -> list[int]:
    """For the families whose config may give the kind of each layer's feed-forward part."""
    kinds = raw.get("mlp_layer_types")
    if not kinds:
        return list(sparse_layers(raw))
    if len(kinds) != raw["num_hidden_layers"] or set(kinds) - {"dense", "sparse"}:
        raise BatonError("In the model's config.json, mlp_layer_types must be 'dense' or 'sparse' for each layer.")
    return [index for index, kind in enumerate(kinds) if kind == "sparse"]


def feed_forwards(base: BaseConfig, experts: Experts) -> list[FeedForward]:
    dense = GatedMLP(base.intermediate)
    return [MixtureOfExperts(experts) if index in experts.layers else dense for index in range(base.layers)]


def latent_model(base: BaseConfig, attention: LatentAttention, experts: Experts) -> ModelConfig:
    return pre_norm_model(base, [(attention, part) for part in feed_forwards(base, experts)], attention.rope)


def with_mtp(raw: Json, config: ModelConfig, mixer: Mixer | None = None) -> ModelConfig:
    """The head is stored as one more layer, like the last. If there are several, the first drafts every token."""
    if not raw.get("num_nextn_predict_layers"):
        return config
    last = config.stack[-1]
    block = f"model.layers.{config.layers}"
    mtp = MTPConfig(
        layer=replace(last, mixer=mixer or last.mixer),
        block=block,
        embedding_norm=f"{block}.enorm",
        state_norm=f"{block}.hnorm",
        projection=f"{block}.eh_proj",
        final_norm=f"{block}.shared_head.norm",
    )
    return replace(config, mtp=mtp)


def _describe_v2(raw: Json, base: BaseConfig) -> ModelConfig:
    """With `norm_topk_prob`, DeepSeek's code, vLLM and transformers give three different answers."""
    refuse(raw, "norm_topk_prob")
    require(raw, scoring_func="softmax", rope_interleave=True)
    grouped = raw["topk_method"] == "group_limited_greedy"
    if not grouped:
        require(raw, topk_method="greedy")
    return latent_model(base, latent_attention(raw, base), routed_experts(raw, sparse_layers(raw), int(grouped)))


def _describe_v3(raw: Json, base: BaseConfig) -> ModelConfig:
    return with_mtp(raw, latent_model(base, latent_attention(raw, base), sigmoid_experts(raw, sparse_layers(raw))))


_V2_DEFAULTS: Json = {
    "first_k_dense_replace": 0,
    "n_shared_experts": 2,
    "norm_topk_prob": False,
    "routed_scaling_factor": 1.0,
    "topk_method": "greedy",
}
V3_DEFAULTS: Json = {
    "first_k_dense_replace": 3,
    "n_shared_experts": 1,
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
    "n_group": 8,
    "topk_group": 4,
}
DEEPSEEK_V2 = Family(_describe_v2, LATENT_DEFAULTS | _V2_DEFAULTS, usual_keys=latent_keys)
DEEPSEEK_V3 = Family(_describe_v3, LATENT_DEFAULTS | V3_DEFAULTS, usual_keys=latent_keys)
