"""The sampling options that hold where a request gives none."""

from typing import Any

from batonserve.engine.config import EngineConfig
from batonserve.errors import BatonError, RequestError
from batonserve.sampling_params import SamplingParams
from batonserve.settings import GENERATION_KEYS


def sampling_defaults(engine_config: EngineConfig) -> dict[str, Any]:
    settings = engine_config.settings
    overrides = settings.override_generation_config or {}
    _as_params(overrides, "In --override-generation-config, {}")
    generation = {} if settings.generation_config == "none" else engine_config.source.config.generation
    return _as_params(
        generation | overrides, "In generation_config.json, {} --generation-config none ignores the file."
    )


def max_tokens_limit(engine_config: EngineConfig) -> int | None:
    """As in vLLM, an operator's max_new_tokens is a limit for every request. The model's own is only a default."""
    chosen = (engine_config.source.overrides.generation or {}) | (
        engine_config.settings.override_generation_config or {}
    )
    return sampling_defaults(engine_config).get("max_tokens") if "max_new_tokens" in chosen else None


def _as_params(generation: dict[str, Any], complaint: str) -> dict[str, Any]:
    given = {name.replace("_new", ""): generation[name] for name in GENERATION_KEYS if generation.get(name) is not None}
    try:
        SamplingParams(**given)
    except RequestError as error:
        raise BatonError(complaint.format(error)) from None
    return given
