"""Reads a checkpoint's config.json, and has the model's family describe it."""

from dataclasses import replace
from pathlib import Path

from batonserve.errors import BatonError
from batonserve.models.architectures import Family
from batonserve.models.config import BaseConfig, ModelConfig
from batonserve.models.config_json import Json, count, head_size, read_json
from batonserve.models.families.table import find_family, find_text_family
from batonserve.models.loading.overrides import NO_OVERRIDES, Overrides, override
from batonserve.models.loading.paddleformers_files import complete_config
from batonserve.models.loading.pooling_files import add_pooling
from batonserve.models.loading.quantized.stored import read_stored
from batonserve.models.vision.families import read_vision

_DEFAULTS: Json = {"rope_theta": 1e4, "rms_norm_eps": 1e-6, "hidden_act": "silu"}
_OUTER_KEYS = ("tie_word_embeddings", "quantization_config")
"""Those that a model which sees keeps outside its `text_config`."""


def read_config(folder: Path, overrides: Overrides = NO_OVERRIDES) -> ModelConfig:
    return describe_model(read_raw_config(folder), folder, overrides)


def read_raw_config(folder: Path) -> Json:
    raw = complete_config(read_json(folder / "config.json"), folder)
    if not raw.get("quantization_config"):
        raw["quantization_config"] = _quantization_within(raw) or _quantization_beside(folder)
    return raw


def describe_model(raw: Json, folder: Path | None, overrides: Overrides) -> ModelConfig:
    """`raw` is the model's config.json, and `folder` has its other files."""
    generation = overrides.generation
    if generation is None and folder and (folder / "generation_config.json").exists():
        generation = read_json(folder / "generation_config.json")
    raw = override(raw, overrides.config)
    try:
        return add_pooling(parse_config(raw, generation or {}, folder), raw, folder, overrides.runner)
    except BatonError as error:
        if not overrides.config:
            raise
        raise BatonError(f"With --hf-overrides: {error}") from None


def _quantization_within(raw: Json) -> Json | None:
    """Kimi K2.5 keeps it with its language model, and the first releases of compressed-tensors under another name."""
    text = raw.get("text_config")
    return (text.get("quantization_config") if isinstance(text, dict) else None) or raw.get("compression_config")


def _quantization_beside(folder: Path) -> Json | None:
    """ModelOpt, AutoGPTQ and the first releases of AutoAWQ keep it in a file of their own."""
    if (folder / "hf_quant_config.json").exists():
        return {"quant_method": "modelopt"} | read_json(folder / "hf_quant_config.json")
    if (folder / "quantize_config.json").exists():
        return {"quant_method": "gptq"} | read_json(folder / "quantize_config.json")
    awq = read_json(folder / "quant_config.json") if (folder / "quant_config.json").exists() else {}
    if "w_bit" in awq:
        return awq | {"quant_method": "awq", "bits": awq["w_bit"], "group_size": awq.get("q_group_size")}
    return None


def parse_config(raw: Json, generation: Json, folder: Path | None = None) -> ModelConfig:
    try:
        config = _parse(raw, generation)
        if raw.get("vision_config") is None:
            return config
        return replace(config, vision=read_vision(raw, folder))
    except KeyError as error:
        raise BatonError(f"The model's config.json lacks {error}.") from None
    except (TypeError, ValueError, AttributeError, IndexError) as error:
        raise BatonError(f"The model's config.json has a value of the wrong kind: {error}") from None


def _parse(raw: Json, generation: Json) -> ModelConfig:
    name = (raw.get("architectures") or [None])[0]
    family = find_text_family(name, raw) or find_family(name)
    outer_eos_tokens = _eos_tokens(raw)  # Gemma 3 ends a turn with one that its `text_config` lacks
    outer = {key: raw[key] for key in _OUTER_KEYS if key in raw}
    raw = _DEFAULTS | family.defaults | raw | (raw.get("text_config") or {}) | outer
    if isinstance(family, Family) and family.usual_keys:
        raw |= family.usual_keys(raw)
    hidden = count(raw, "hidden_size")
    heads = count(raw, "num_attention_heads")
    kv_heads = count(raw, "num_key_value_heads", heads)
    size = head_size(raw)
    if heads % kv_heads or size % 2:
        raise BatonError(f"{heads} heads of size {size} cannot be rotated and grouped over {kv_heads} KV heads.")
    base = BaseConfig(
        architecture=name,
        writer=next((library for library in ("paddleformers", "transformers") if f"{library}_version" in raw), None),
        tensor_names=family.names,
        layers=count(raw, "num_hidden_layers"),
        hidden=hidden,
        heads=heads,
        kv_heads=kv_heads,
        head_size=size,
        intermediate=count(raw, "intermediate_size"),
        vocabulary=count(raw, "vocab_size"),
        max_length=count(raw, "max_position_embeddings"),
        epsilon=float(raw["rms_norm_eps"]),
        tied=bool(raw.get("tie_word_embeddings")),
        stored_dtype=raw.get("dtype") or raw.get("torch_dtype"),
        eos_tokens=tuple(sorted(outer_eos_tokens | _eos_tokens(raw) | _eos_tokens(generation))),
        generation=generation,
        quantized=read_stored(raw.get("quantization_config")),
    )
    return family.describe(raw, base)


def _eos_tokens(source: Json) -> set[int]:
    given = source.get("eos_token_id")
    return {given} if isinstance(given, int) else {int(token) for token in given or ()}
