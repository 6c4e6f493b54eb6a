"""Reads a checkpoint's config.json into the numbers that the decoder needs."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from batonserve.errors import BatonError
from batonserve.models.paddleformers_files import complete_config
from batonserve.models.rope import Rope, read_rope

Json = dict[str, Any]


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

    @property
    def products(self) -> dict[str, tuple[int, int]]:
        """The (outputs, inputs) of each kind of matrix."""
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
    features: Callable[[Json], dict[str, bool]]
    defaults: Json
    """What transformers assumes of this architecture where the file is silent."""


def _llama(raw: Json) -> dict[str, bool]:
    biased = bool(raw.get("attention_bias"))
    return {"qkv_bias": biased, "output_bias": biased, "mlp_bias": bool(raw.get("mlp_bias"))}


def _ernie(raw: Json) -> dict[str, bool]:
    biased = bool(raw.get("use_bias"))
    return {"qkv_bias": biased, "output_bias": biased, "mlp_bias": biased, "interleaved_rope": True}


_DEFAULTS: Json = {"rope_theta": 1e4, "rms_norm_eps": 1e-6, "hidden_act": "silu"}
_ERNIE = Architecture(_ernie, {"rope_theta": 5e5, "rms_norm_eps": 1e-5, "tie_word_embeddings": True, "head_dim": 128})

ARCHITECTURES = {
    "LlamaForCausalLM": Architecture(_llama, {}),
    "Qwen2ForCausalLM": Architecture(lambda _: {"qkv_bias": True}, {}),
    "Qwen3ForCausalLM": Architecture(lambda raw: _llama(raw) | {"qk_norm": True}, {"head_dim": 128}),
    "Ernie4_5ForCausalLM": _ERNIE,
    "Ernie4_5_ForCausalLM": _ERNIE,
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
    if raw.get("quantization_config"):
        raise BatonError("This checkpoint is quantised (quantization_config), which is not supported.")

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
        **ARCHITECTURES[name].features(raw),
    )


def _count(raw: Json, key: str, default: int | None = None) -> int:
    value = default if default and raw.get(key) is None else raw[key]
    if not isinstance(value, int) or value < 1:
        raise BatonError(f"In the model's config.json, {key} must be a positive integer, not {value!r}.")
    return value
