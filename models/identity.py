"""A config as the model's fingerprint has it: alike for all the ways to write a config.json of the same arithmetic."""

import dataclasses
import hashlib
import json
from typing import Any

from batonserve.models.config import ModelConfig
from batonserve.models.rope import rotations

_SAMPLED_POSITIONS = 64


def config_identity(config: ModelConfig) -> dict[str, str]:
    """Each field that bears on the logits, as text."""
    # RoPE's options may hold keys that its rule never reads, or spell out a default. Its table shows neither.
    table = rotations(config.rope, config.head_size, _SAMPLED_POSITIONS)
    rope = [config.rope.kind, hashlib.sha256(table.tobytes()).hexdigest()]
    windows = config.windows if any(config.windows) else ()
    values = _compared_fields(config) | {"rope": rope, "windows": windows}
    return {name: json.dumps(_canonical(value), sort_keys=True, default=str) for name, value in values.items()}


def _compared_fields(value: Any) -> dict[str, Any]:
    return {part.name: getattr(value, part.name) for part in dataclasses.fields(value) if part.compare}


def _canonical(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        return _canonical(_compared_fields(value))
    if isinstance(value, dict):
        return {str(key): _canonical(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_canonical(item) for item in value]
    if isinstance(value, float) and value.is_integer():
        return int(value)
    return value
