"""Each architecture, as the ways in which it departs from Llama."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from importlib.metadata import entry_points
from typing import Any

from batonserve.errors import BatonError
from batonserve.models.rope import read_rope
from batonserve.models.traits import Experts, Scales

ENTRY_POINTS = "batonserve.architectures"
Json = dict[str, Any]


@dataclass(frozen=True)
class Architecture:
    features: Callable[[Json], Json]
    """From config.json, the fields of `ModelConfig` that differ from what Llama's keys would give."""
    defaults: Json = field(default_factory=dict)
    """What transformers assumes of this architecture where the file is silent."""
    names: dict[str, str] = field(default_factory=dict)
    """Parts of its tensors' names, and what Llama calls them."""


def count(raw: Json, key: str, default: int | None = None) -> int:
    value = default if default and raw.get(key) is None else raw[key]
    if not isinstance(value, int) or value < 1:
        raise BatonError(f"In the model's config.json, {key} must be a positive integer, not {value!r}.")
    return value


def _llama(raw: Json) -> Json:
    biased = bool(raw.get("attention_bias"))
    return {"qkv_bias": biased, "output_bias": biased, "mlp_bias": bool(raw.get("mlp_bias"))}


def _ernie(raw: Json) -> Json:
    biased = bool(raw.get("use_bias"))
    return {"qkv_bias": biased, "output_bias": biased, "mlp_bias": biased, "interleaved_rope": True}


def _windows(raw: Json, sliding: Callable[[int], object]) -> Json:
    """`sliding` tells of a layer, where the config does not list them."""
    layers = range(raw["num_hidden_layers"])
    kinds = raw.get("layer_types") or ["sliding_attention" if sliding(index) else "" for index in layers]
    if len(kinds) != len(layers):
        raise BatonError(f"In the model's config.json, layer_types has {len(kinds)} entries for {len(layers)} layers.")
    size = count(raw, "sliding_window") if raw.get("sliding_window") and raw.get("use_sliding_window", True) else 0
    return {"windows": tuple(size * (kind == "sliding_attention") for kind in kinds)}


def _mistral(raw: Json) -> Json:
    return _windows(raw, lambda _: True)


def _mixtral(raw: Json) -> Json:
    return _mistral(raw) | _all_sparse(raw)


def _all_sparse(raw: Json) -> Json:
    sizes = _expert_sizes(raw, "num_local_experts", "num_experts_per_tok", "intermediate_size")
    return {"experts": Experts(*sizes, tuple(range(raw["num_hidden_layers"])), 0.0)}


def _gemma2(raw: Json) -> Json:
    if raw.get("hidden_activation") not in (None, "gelu_pytorch_tanh"):
        raise BatonError(f"The activation {raw['hidden_activation']!r} is not supported in Gemma 2.")
    scales = Scales(
        raw["hidden_size"] ** 0.5, attention=(raw["head_dim"] / _factor(raw, "query_pre_attn_scalar")) ** 0.5
    )
    names = {"attention_cap": "attn_logit_softcapping", "logits_cap": "final_logit_softcapping"}
    caps = {field: _factor(raw, name) for field, name in names.items() if raw[name]}
    own = {"scales": scales, "gelu": True, "sandwiched": True, "offset_gains": True}
    return _llama(raw) | _windows(raw, lambda index: index % 2 == 0) | caps | own


def _cohere(raw: Json) -> Json:
    if raw.get("use_qk_norm"):
        raise BatonError("Cohere's use_qk_norm, which Command R+ has, is not supported.")
    own = {"epsilon": float(raw["layer_norm_eps"]), "scales": Scales(logits=_factor(raw, "logit_scale"))}
    return _llama(raw) | own | {"interleaved_rope": True, "centred": True, "parallel": True}


def _qwen2(raw: Json) -> Json:
    return _windows(raw, lambda index: index >= raw["max_window_layers"]) | {"qkv_bias": True}


def _qwen3(raw: Json) -> Json:
    return _qwen2(raw) | _llama(raw) | {"qk_norm": True}


def _qwen_experts(raw: Json) -> Experts:
    step, dense = count(raw, "decoder_sparse_step", 1), raw.get("mlp_only_layers") or ()
    layers = tuple(index for index in range(step - 1, raw["num_hidden_layers"], step) if index not in dense)
    total = "num_experts" if "num_experts" in raw else "num_local_experts"
    sizes = _expert_sizes(raw, total, "num_experts_per_tok", "moe_intermediate_size")
    return Experts(*sizes, layers, 0.0 if raw.get("norm_topk_prob") else None)


def _qwen2_moe(raw: Json) -> Json:
    experts, biased = _qwen_experts(raw), bool(raw.get("qkv_bias", True))
    shared = _pieces(count(raw, "shared_expert_intermediate_size"), experts.intermediate)
    windows = _windows(raw, lambda index: index % 2 == 0 and index < raw["max_window_layers"])
    return windows | {"qkv_bias": biased, "experts": replace(experts, shared=shared, gated=True)}


def _qwen3_moe(raw: Json) -> Json:
    return _qwen3(raw) | _mistral(raw) | {"experts": _qwen_experts(raw)}


def _ernie_moe(raw: Json) -> Json:
    if raw.get("use_bias") or raw.get("scoring_func", "softmax") != "softmax" or raw.get("moe_group_experts"):
        raise BatonError("ERNIE's experts are not supported with use_bias, moe_group_experts or another scoring_func.")
    step, last, depth = count(raw, "moe_layer_interval", 1), raw["moe_layer_end_index"], raw["num_hidden_layers"]
    sparse = range(raw["moe_layer_start_index"], depth if last == -1 else last + 1)
    layers = tuple(index for index in range(step - 1, depth, step) if index in sparse)
    sizes, shared = _expert_sizes(raw, "moe_num_experts", "moe_k", "moe_intermediate_size"), "moe_num_shared_experts"
    extras = count(raw, shared) if raw[shared] else 0, bool(raw["moe_use_aux_free"])
    return _ernie(raw) | {"experts": Experts(*sizes, layers, float(raw["moe_norm_min"]), *extras, wide_router=True)}


def _ernie_vl(raw: Json) -> Json:
    """Baidu's config has a pair of values, for text and for images, where transformers' has one."""
    pairs = {key: value for key, value in raw.items() if key.startswith("moe_") and isinstance(value, list)}
    features = _ernie_moe(raw | {key: value[0] for key, value in pairs.items()})
    text, kinds, inner = features["experts"], raw.get("mlp_layer_types"), pairs["moe_intermediate_size"][1]
    if kinds:
        text = replace(text, layers=tuple(index for index, kind in enumerate(kinds) if kind == "sparse"))
    images = replace(text, intermediate=inner, shared=_pieces(text.shared * text.intermediate, inner))
    # Height and width take turns over the fast pairs of a head, and time has the slow ones.
    height, width, time = read_rope(raw).options.get("mrope_section", (22, 22, 20))
    if height != width or 2 * (height + width + time) != _head_size(raw):
        raise BatonError(f"The mrope_section {[height, width, time]} does not fit a head of {_head_size(raw)}.")
    return features | {"experts": text, "image_experts": images, "rope_axes": (1, 2) * height + (0,) * time}


def _granite_moe(raw: Json) -> Json:
    names = "embedding_multiplier", "residual_multiplier", "attention_multiplier", "logits_scaling"
    embedding, update, attention, divisor = (_factor(raw, name) if name in raw else 1.0 for name in names)
    scales = Scales(embedding, update, attention * _head_size(raw) ** 0.5, 1 / divisor)
    return _llama(raw) | _all_sparse(raw) | {"scales": scales}


def _head_size(raw: Json) -> int:
    return count(raw, "head_dim", raw["hidden_size"] // raw["num_attention_heads"])


def _pieces(shared: int, size: int) -> int:
    if shared % size:
        raise BatonError(f"A shared MLP of size {shared} cannot be cut into experts of size {size}.")
    return shared // size


def _factor(raw: Json, key: str) -> float:
    if not 0 < float(raw[key]) < math.inf:
        raise BatonError(f"In the model's config.json, {key} must be positive.")
    return float(raw[key])


def _expert_sizes(raw: Json, total: str, top_k: str, intermediate: str) -> tuple[int, int, int]:
    if count(raw, top_k) > count(raw, total):
        raise BatonError(f"In the model's config.json, {top_k} is more than {total}.")
    return raw[total], raw[top_k], count(raw, intermediate)


_TIED: Json = {"tie_word_embeddings": True}
_QWEN: Json = {"use_sliding_window": False, "sliding_window": 4096, "max_window_layers": 28}
_GEMMA2: Json = {"head_dim": 256, "query_pre_attn_scalar": 256, "sliding_window": 4096}
_GEMMA2 |= {"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0}
_ERNIE: Json = _TIED | {"rope_theta": 5e5, "rms_norm_eps": 1e-5}
_ERNIE_MOE: Json = _ERNIE | {"moe_layer_start_index": 1, "moe_layer_end_index": -1, "moe_num_shared_experts": 2}
_ERNIE_MOE |= {"moe_norm_min": 1e-12, "moe_use_aux_free": True}
_MIXTRAL_NAMES = {".w1.": ".gate_proj.", ".w2.": ".down_proj.", ".w3.": ".up_proj."}
_ERNIE_VL_NAMES = {"model.language_model.": "model.", ".text_moe.": ".", ".vision_moe.": ".images."}

ARCHITECTURES = {
    "LlamaForCausalLM": Architecture(_llama),
    "MistralForCausalLM": Architecture(_mistral, {"sliding_window": 4096}),
    "MixtralForCausalLM": Architecture(_mixtral, {"rope_theta": 1e6, "rms_norm_eps": 1e-5}, _MIXTRAL_NAMES),
    "Gemma2ForCausalLM": Architecture(_gemma2, _TIED | _GEMMA2),
    "CohereForCausalLM": Architecture(
        _cohere, _TIED | {"rope_theta": 5e5, "layer_norm_eps": 1e-5, "logit_scale": 0.0625}
    ),
    "Qwen2ForCausalLM": Architecture(_qwen2, _QWEN),
    "Qwen2MoeForCausalLM": Architecture(_qwen2_moe, _QWEN, {".shared_expert.": ".shared_experts."}),
    "Qwen3ForCausalLM": Architecture(_qwen3, _QWEN | {"head_dim": 128}),
    "Qwen3MoeForCausalLM": Architecture(_qwen3_moe, _QWEN),
    **dict.fromkeys(("Ernie4_5ForCausalLM", "Ernie4_5_ForCausalLM"), Architecture(_ernie, _ERNIE | {"head_dim": 128})),
    "Ernie4_5_MoeForCausalLM": Architecture(_ernie_moe, _ERNIE_MOE),
    "GraniteMoeForCausalLM": Architecture(_granite_moe),
    **dict.fromkeys(
        ("Idefics3ForConditionalGeneration", "SmolVLMForConditionalGeneration"),
        Architecture(_llama, names={"model.text_model.": "model."}),
    ),
    **dict.fromkeys(
        ("Ernie4_5_VLMoeForConditionalGeneration", "Ernie4_5_VL_MoeForConditionalGeneration"),
        Architecture(_ernie_vl, _ERNIE_MOE | {"moe_intermediate_size": [1536, 512]}, _ERNIE_VL_NAMES),
    ),
}


def find_architecture(name: str) -> Architecture:
    """Another package's is imported only for a model that names it."""
    if name in ARCHITECTURES:
        return ARCHITECTURES[name]
    others = entry_points(group=ENTRY_POINTS)
    if name not in others.names:
        known = ", ".join([*ARCHITECTURES, *sorted(others.names)])
        raise BatonError(f"The architecture {name!r} is not supported. Known ones: {known}.")
    try:
        found = others[name].load()
    except Exception as error:  # another package's import fails in any way
        raise BatonError(f"Cannot load the architecture {name} from {others[name].value}: {error}") from error
    if not isinstance(found, Architecture):
        raise BatonError(f"{others[name].value} is registered as the architecture {name}, and is no Architecture.")
    return found
