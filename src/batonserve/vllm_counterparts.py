"""The flags and values of vLLM's that Baton honours under other names."""

import re
from collections.abc import Callable
from typing import Any

from pydantic import TypeAdapter

from batonserve.setting_values import read_json_object, read_json_text

Values = dict[str, Any]

VALUE_ALIASES: dict[str, dict[str, str | None]] = {
    "dtype": {"float": "float32"},
    "kv_cache_dtype": {"fp8-e4m3": "fp8", "fp8-per-token-head": "fp8", "int8-per-token-head": "int8"},
    "load_format": dict.fromkeys(("safetensors", "fastsafetensors", "hf", "gguf"), "auto"),
    "quantization": {
        "none": None,
        "fp8": "block_wise_fp8",
        "fp8_per_block": "block_wise_fp8",
        "int8_per_channel_weight_only": "wint8",
        "awq_marlin": "awq",
        "auto_awq": "awq",
        "gptq_marlin": "gptq",
        "auto_gptq": "gptq",
    },
}
"""For each setting, vLLM's values and ours."""


def read_switch(value: object) -> bool:
    try:
        return TypeAdapter(bool).validate_python(value)
    except ValueError:
        raise ValueError("It is either true or false") from None


def _runner(**runners: str | None) -> Callable[[Any], Values]:
    def translate(value: Any) -> Values:
        choice = str(value).strip().lower()
        if choice not in runners:
            raise ValueError(f"Baton generates, embeds and scores, so it takes {', '.join(runners)}")
        return {"runner": runners[choice]} if runners[choice] else {}

    return translate


def _image_limit(value: Any) -> Values:
    """Older releases took `image=4,video=0`. Other media are refused in any number."""
    if isinstance(value, str) and re.match(r"\s*\w+\s*=", value):
        pairs = (pair.partition("=") for pair in value.split(","))
        value = {kind.strip(): count for kind, _, count in pairs}
    limits = read_json_object(value)
    if unknown := limits.keys() - {"image", "video", "audio"}:
        raise ValueError(f"It takes image, video and audio, not {min(unknown)}")
    limit = limits.get("image")
    if isinstance(limit, dict):  # its width and height only guide vLLM's profiling
        limit = limit.get("count")
    return {} if limit is None else {"max_images": limit}


def _structured_outputs(value: Any) -> Values:
    """Baton has one backend for grammars, so a choice of backend changes nothing."""
    config = read_json_object(value)
    if others := [
        key for key in config if config[key] and key not in ("backend", "disable_fallback", "reasoning_parser")
    ]:
        raise ValueError(f"A grammar follows the request's schema, so {others[0]} cannot be set")
    return {"reasoning_parser": config["reasoning_parser"]} if config.get("reasoning_parser") else {}


def _speculative(key: str) -> Callable[[Any], Values]:
    return lambda value: {"speculative_config": {key: value}}


def _speculative_model(value: Any) -> Values:
    return {"speculative_config": {"method": "ngram"} if value == "[ngram]" else {"model": value}}


COUNTERPARTS: dict[str, Callable[[Any], Values]] = {
    "task": _runner(auto=None, generate="generate", embed="pooling", embedding="pooling", score="pooling"),
    "convert": _runner(auto=None, none=None, embed="pooling", classify="pooling"),
    "device_memory_utilization": lambda value: {"gpu_memory_utilization": value},
    "shutdown_timeout": lambda value: {"drain_timeout_seconds": value},
    "max_num_queued_reqs": lambda value: {"max_concurrency": value},
    "rope_scaling": lambda value: {"hf_overrides": {"rope_scaling": read_json_object(value)}},
    "rope_theta": lambda value: {"hf_overrides": {"rope_theta": read_json_text(value)}},
    "limit_mm_per_prompt": _image_limit,
    "language_model_only": lambda value: {"max_images": 0} if read_switch(value) else {},
    "structured_outputs_config": _structured_outputs,
    "spec_method": _speculative("method"),
    "spec_model": _speculative("model"),
    "spec_tokens": _speculative("num_speculative_tokens"),
    "speculative_model": _speculative_model,
    "num_speculative_tokens": _speculative("num_speculative_tokens"),
    "ngram_prompt_lookup_min": _speculative("prompt_lookup_min"),
    "ngram_prompt_lookup_max": _speculative("prompt_lookup_max"),
}
"""Each gives the settings that the flag's value stands for, or raises `ValueError` with the cause."""
COUNTERPART_SWITCHES = {"language_model_only"}
