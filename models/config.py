"""Reads a checkpoint's config.json into the numbers that the decoder needs."""

import json
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from batonserve.errors import BatonError
from batonserve.kernels.experts import Routing
from batonserve.models.paddleformers_files import complete_config
from batonserve.models.quantized.formats import Stored, read_stored
from batonserve.models.rope import Rope, read_rope

Json = dict[str, Any]


@dataclass(frozen=True)
class Experts:
    count: int
    top_k: int
    intermediate: int
    layers: tuple[int, ...]
    """The others are dense."""
    floor: float | None
    """As in `Routing`."""
    shared: int = 0
    biased: bool = False
    """A bias sways which experts are chosen, but not their weights."""
    wide_router: bool = False
    """The router was trained in float32, and is given twice the model's bits."""

    @property
    def routing(self) -> Routing:
        return Routing(self.count, self.top_k, self.floor, self.shared)


@dataclass(frozen=True)
class Scales:
    embedding: float = 1.0
    update: float = 1.0
    """Of what attention and the MLP add to the residual."""
    attention: float = 1.0
    """Of its scores, against the usual."""
    logits: float = 1.0


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    """Fields that are not compared have no bearing on the logits, and stay out of the model's fingerprint."""

    architecture: str = field(compare=False)
    writer: str | None = field(compare=False)
    """The library that saved the config, if it says."""
    layers: int
    hidden: int
    heads: int
    kv_heads: int
    head_size: int
    intermediate: int
    vocabulary: int
    max_length: int
    epsilon: float
    rope: Rope
    tied: bool
    stored_dtype: str | None = field(compare=False)
    eos_tokens: tuple[int, ...] = field(compare=False)
    generation: Json = field(compare=False)
    """What generation_config.json holds."""
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False
    interleaved_rope: bool = False
    experts: Experts | None = None
    scales: Scales = Scales()
    quantized: Stored | None = None
    predicts: bool = field(default=False, compare=False)
    """Whether it comes with ERNIE's head for the token after next."""

    @property
    def products(self) -> dict[str, tuple[int, int]]:
        """The (outputs, inputs) of each kind of matrix, but for the experts'."""
        queries, keys = self.heads * self.head_size, self.kv_heads * self.head_size
        return {
            "qkv": (queries + 2 * keys, self.hidden),
            "output": (self.hidden, queries),
            "gate_up": (2 * self.intermediate, self.hidden),
            "down": (self.hidden, self.intermediate),
            "logits": (self.vocabulary, self.hidden),
        }


@dataclass(frozen=True)
class Architecture:
    features: Callable[[Json], Json]
    defaults: Json
    """What transformers assumes of this architecture where the file is silent."""


def _llama(raw: Json) -> Json:
    biased = bool(raw.get("attention_bias"))
    return {"qkv_bias": biased, "output_bias": biased, "mlp_bias": bool(raw.get("mlp_bias"))}


def _ernie(raw: Json) -> Json:
    biased = bool(raw.get("use_bias"))
    return {"qkv_bias": biased, "output_bias": biased, "mlp_bias": biased, "interleaved_rope": True}


def _qwen3(raw: Json) -> Json:
    return _llama(raw) | {"qk_norm": True}


def _qwen3_moe(raw: Json) -> Json:
    step, dense = _count(raw, "decoder_sparse_step", 1), raw.get("mlp_only_layers") or ()
    layers = tuple(index for index in range(step - 1, raw["num_hidden_layers"], step) if index not in dense)
    keys = (
        "num_experts" if "num_experts" in raw else "num_local_experts",
        "num_experts_per_tok",
        "moe_intermediate_size",
    )
    return _qwen3(raw) | {
        "experts": Experts(*_expert_sizes(raw, *keys), layers, 0.0 if raw["norm_topk_prob"] else None)
    }


def _ernie_moe(raw: Json) -> Json:
    if raw.get("use_bias") or raw.get("scoring_func", "softmax") != "softmax" or raw.get("moe_group_experts"):
        raise BatonError("ERNIE's experts are not supported with use_bias, moe_group_experts or another scoring_func.")
    step, last, count = _count(raw, "moe_layer_interval", 1), raw["moe_layer_end_index"], raw["num_hidden_layers"]
    sparse = range(raw["moe_layer_start_index"], count if last == -1 else last + 1)
    layers = tuple(index for index in range(step - 1, count, step) if index in sparse)
    sizes, shared = _expert_sizes(raw, "moe_num_experts", "moe_k", "moe_intermediate_size"), "moe_num_shared_experts"
    extras = _count(raw, shared) if raw[shared] else 0, bool(raw["moe_use_aux_free"])
    return _ernie(raw) | {"experts": Experts(*sizes, layers, float(raw["moe_norm_min"]), *extras, wide_router=True)}


def _granite_moe(raw: Json) -> Json:
    sizes = _expert_sizes(raw, "num_local_experts", "num_experts_per_tok", "intermediate_size")
    names = "embedding_multiplier", "residual_multiplier", "attention_multiplier", "logits_scaling"
    embedding, update, attention, divisor = factors = [float(raw.get(name, 1)) for name in names]
    if not all(0 < factor < math.inf for factor in factors):
        raise BatonError(f"In the model's config.json, {', '.join(names)} must be positive.")
    head_size = _count(raw, "head_dim", raw["hidden_size"] // raw["num_attention_heads"])
    scales = Scales(embedding, update, attention * head_size**0.5, 1 / divisor)
    return _llama(raw) | {"experts": Experts(*sizes, tuple(range(raw["num_hidden_layers"])), 0.0), "scales": scales}


def _expert_sizes(raw: Json, count: str, top_k: str, intermediate: str) -> tuple[int, int, int]:
    if _count(raw, top_k) > _count(raw, count):
        raise BatonError(f"In the model's config.json, {top_k} is more than {count}.")
    return raw[count], raw[top_k], _count(raw, intermediate)


_DEFAULTS: Json = {"rope_theta": 1e4, "rms_norm_eps": 1e-6, "hidden_act": "silu"}
_ERNIE_DEFAULTS: Json = {"rope_theta": 5e5, "rms_norm_eps": 1e-5, "tie_word_embeddings": True}
_ERNIE = Architecture(_ernie, _ERNIE_DEFAULTS | {"head_dim": 128})
_ERNIE_MOE_DEFAULTS: Json = {"moe_layer_start_index": 1, "moe_layer_end_index": -1, "moe_num_shared_experts": 2}
_ERNIE_MOE_DEFAULTS |= {"moe_norm_min": 1e-12, "moe_use_aux_free": True}

ARCHITECTURES = {
    "LlamaForCausalLM": Architecture(_llama, {}),
    "Qwen2ForCausalLM": Architecture(lambda _: {"qkv_bias": True}, {}),
    "Qwen3ForCausalLM": Architecture(_qwen3, {"head_dim": 128}),
    "Qwen3MoeForCausalLM": Architecture(_qwen3_moe, {"norm_topk_prob": False}),
    "Ernie4_5ForCausalLM": _ERNIE,
    "Ernie4_5_ForCausalLM": _ERNIE,
    "Ernie4_5_MoeForCausalLM": Architecture(_ernie_moe, _ERNIE_DEFAULTS | _ERNIE_MOE_DEFAULTS),
    "GraniteMoeForCausalLM": Architecture(_granite_moe, {}),
}


def read_json(path: Path) -> Json:
    try:
        document = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise BatonError(f"Cannot read {path}: {error}") from None
    if not isinstance(document, dict):
        raise BatonError(f"{path} must hold a JSON object.")
    return document


def read_config(folder: Path) -> ModelConfig:
    generation = folder / "generation_config.json"
    return parse_config(
        complete_config(read_json(folder / "config.json"), folder), read_json(generation) if generation.exists() else {}
    )


def parse_config(raw: Json, generation: Json) -> ModelConfig:
    try:
        return _parse(raw, generation)
    except KeyError as error:
        raise BatonError(f"The model's config.json lacks {error}.") from None
    except (TypeError, ValueError, AttributeError) as error:
        raise BatonError(f"The model's config.json has a value of the wrong kind: {error}") from None


def _parse(raw: Json, generation: Json) -> ModelConfig:
    name = (raw.get("architectures") or [None])[0]
    if name not in ARCHITECTURES:
        raise BatonError(f"The architecture {name!r} is not supported. Known ones: {', '.join(ARCHITECTURES)}.")
    raw = _DEFAULTS | ARCHITECTURES[name].defaults | raw
    if raw["hidden_act"] not in ("silu", "swish"):
        raise BatonError(f"The activation {raw['hidden_act']!r} is not supported; only SiLU is.")

    hidden, heads = _count(raw, "hidden_size"), _count(raw, "num_attention_heads")
    kv_heads, head_size = _count(raw, "num_key_value_heads", heads), _count(raw, "head_dim", hidden // heads)
    if heads % kv_heads or head_size % 2:
        raise BatonError(f"{heads} heads of size {head_size} cannot be rotated and grouped over {kv_heads} KV heads.")
    layers, max_length = _count(raw, "num_hidden_layers"), _count(raw, "max_position_embeddings")
    rope = read_rope(raw)
    max_length = max(max_length, rope.stretched_length)
    if raw.get("use_sliding_window") and raw.get("sliding_window") and raw.get("max_window_layers", 0) < layers:
        max_length = min(max_length, raw["sliding_window"])  # within the window, windowed attention is full attention
    ends = [source.get("eos_token_id") for source in (raw, generation)]
    return ModelConfig(
        architecture=name,
        writer=next((library for library in ("paddleformers", "transformers") if f"{library}_version" in raw), None),
        layers=layers,
        hidden=hidden,
        heads=heads,
        kv_heads=kv_heads,
        head_size=head_size,
        intermediate=_count(raw, "intermediate_size"),
        vocabulary=_count(raw, "vocab_size"),
        max_length=max_length,
        epsilon=float(raw["rms_norm_eps"]),
        rope=rope,
        tied=bool(raw.get("tie_word_embeddings")),
        stored_dtype=raw.get("dtype") or raw.get("torch_dtype"),
        eos_tokens=tuple(sorted({int(t) for end in ends for t in ([end] if isinstance(end, int) else end or ())})),
        generation=generation,
        quantized=read_stored(raw.get("quantization_config")),
        predicts=name.startswith("Ernie") and bool(raw.get("num_nextn_predict_layers")),
        **ARCHITECTURES[name].features(raw),
    )


def _count(raw: Json, key: str, default: int | None = None) -> int:
    value = default if default and raw.get(key) is None else raw[key]
    if not isinstance(value, int) or value < 1:
        raise BatonError(f"In the model's config.json, {key} must be a positive integer, not {value!r}.")
    return value
