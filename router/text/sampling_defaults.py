"""The sampling options that hold where a request gives none."""

from typing import Any

from batonserve.engine.config import EngineConfig
from batonserve.errors import BatonError, RequestError
from batonserve.sampling_params import SamplingParams

_MODEL_DEFAULTS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty", "max_new_tokens")


def sampling_defaults(engine_config: EngineConfig) -> dict[str, Any]:
    generation = engine_config.source.config.generation if engine_config.settings.generation_config == "auto" else {}
    given = {name.replace("_new", ""): generation[name] for name in _MODEL_DEFAULTS if generation.get(name) is not None}
    try:
        SamplingParams(**given)
    except RequestError as error:
        raise BatonError(f"In generation_config.json, {error} --generation-config none ignores the file.") from None
    return given
