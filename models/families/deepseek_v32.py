"""DeepSeek V3.2 and GLM-5: V3 with sparse attention. In GLM, a layer may use the keys that an earlier one chose."""

from dataclasses import fields

from batonserve.errors import BatonError
from batonserve.models.architectures import Family
from batonserve.models.config import BaseConfig, ModelConfig
from batonserve.models.config_json import Json, count, require
from batonserve.models.families import deepseek
from batonserve.models.families.pre_norm import pre_norm_model
from batonserve.models.layers.sparse_attention import Indexer, SparseAttention

_INDEXED = {"indexed_attention", "deepseek_sparse_attention"}
"""What transformers' releases have called such a layer."""
_PATTERN_LETTERS = {"F": "full", "S": "shared"}


def _read_indexer(raw: Json) -> Indexer:
    if count(raw, "index_head_dim") < raw["qk_rope_head_dim"]:
        raise BatonError("In the model's config.json, index_head_dim must be at least qk_rope_head_dim.")
    return Indexer(
        index_n_heads=count(raw, "index_n_heads"),
        index_head_dim=raw["index_head_dim"],
        index_topk=count(raw, "index_topk"),
        indexer_rope_interleave=bool(raw["indexer_rope_interleave"]),
    )


def _shared_choices(raw: Json, layers: int) -> list[bool]:
    """Whether each layer lacks an indexer. A config has three ways to say so, and the first that it uses holds."""
    key = next((key for key in ("indexer_types", "index_topk_pattern") if raw.get(key) is not None), None)
    if key:
        kinds = [_PATTERN_LETTERS.get(kind, kind) for kind in raw[key]][:layers]
    else:
        key = "index_skip_topk_offset"
        period = max(raw.get("index_topk_freq", 1), 1)
        last_leading = raw.get(key, 2) - 1
        kinds = ["shared" if max(index - last_leading, 0) % period else "full" for index in range(layers)]
    if len(kinds) < layers or set(kinds) - {"full", "shared"} or kinds[0] != "full":
        raise BatonError(
            f"In the model's config.json, {key} must make each layer 'full' or 'shared', the first 'full'."
        )
    return [kind == "shared" for kind in kinds]


def _describe(raw: Json, base: BaseConfig) -> ModelConfig:
    count(raw, "q_lora_rank")  # the indexer's queries come from the compressed ones
    require(raw, index_group_size=1)
    if unknown := set(raw.get("layer_types") or ()) - _INDEXED:
        raise BatonError(f"In the model's config.json, layer_types has {min(unknown)!r}, which is not supported.")
    dense = deepseek.latent_attention(raw, base)
    latent = {part.name: getattr(dense, part.name) for part in fields(dense)}
    indexer = _read_indexer(raw)
    mixers = [
        SparseAttention(**latent, indexer=indexer, shares_choice=shares) for shares in _shared_choices(raw, base.layers)
    ]
    experts = deepseek.sigmoid_experts(raw, deepseek.listed_sparse_layers(raw))
    config = pre_norm_model(base, list(zip(mixers, deepseek.feed_forwards(base, experts), strict=True)), dense.rope)
    return deepseek.with_mtp(raw, config, mixers[0])  # the head has an indexer of its own


_DEFAULTS: Json = deepseek.LATENT_DEFAULTS | deepseek.V3_DEFAULTS
_DEFAULTS |= {"index_n_heads": 64, "index_head_dim": 128, "index_topk": 2048, "indexer_rope_interleave": False}
_GLM_DEFAULTS: Json = {
    "q_lora_rank": 2048,
    "qk_nope_head_dim": 192,
    "v_head_dim": 256,
    "n_group": 1,
    "topk_group": 1,
    "rms_norm_eps": 1e-5,
    "index_n_heads": 32,
    "indexer_rope_interleave": True,
}
DEEPSEEK_V32 = Family(_describe, _DEFAULTS, usual_keys=deepseek.latent_keys)
GLM_MOE_DSA = Family(_describe, _DEFAULTS | _GLM_DEFAULTS, usual_keys=deepseek.latent_keys)
