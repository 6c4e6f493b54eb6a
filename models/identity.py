"""A config as the model's fingerprint has it: alike for all the ways to write a config.json of the same arithmetic."""

import dataclasses
import functools
import hashlib
import json
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from batonserve.models.config import ModelConfig
from batonserve.models.rope import Rope, rotations
from batonserve.models.traits import Experts, Heads

_SAMPLED_POSITIONS = 64


def config_identity(config: ModelConfig, context: int | None = None) -> dict[str, str]:
    """Each field that bears on the logits, as text. The layers' fields are gathered by name, and hashed.

    `context` is the longest that is served, if that is not the model's. It chooses LongRoPE's factors.
    """
    values = _compared_fields(config)
    if not config.pooling:  # a generating model's fingerprint has no word of it
        del values["pooling"]
    of_layers = defaultdict(list)
    for index, layer in enumerate([*values.pop("stack"), values.pop("final_norm")]):
        for path, value in _leaves(layer, (str(index), "stack")):
            if isinstance(value, Rope):
                value = value.kind, _table_digest(value.for_context(context or config.max_length), config.head_size)
            of_layers[path[-1]].append((path, value))
    identity = {name: _text(value) for name, value in values.items()}
    for key, entries in of_layers.items():
        identity[key] = hashlib.sha256(_text([values.get(key), entries]).encode()).hexdigest()[:16]
    return identity


def _leaves(value: Any, path: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], Any]]:
    """Of a description: its class, and the same for each of its fields."""
    if isinstance(value, Rope | Heads | Experts) or not dataclasses.is_dataclass(value):
        yield path, value
        return
    yield path, type(value).__qualname__
    for name, inner in _compared_fields(value).items():
        yield from _leaves(inner, (*path, name))


@functools.lru_cache(maxsize=8)
def _table_digest(rope: Rope, head_size: int) -> str:
    """RoPE's options may hold keys that its rule never reads, or spell out a default. Its table shows neither."""
    return hashlib.sha256(rotations(rope, max(head_size, rope.turning), _SAMPLED_POSITIONS).tobytes()).hexdigest()


def _text(value: Any) -> str:
    return json.dumps(_canonical(value), sort_keys=True, default=str)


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
