"""What the settings change in a model's config: it is read as though its own files said so."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from batonserve.errors import BatonError
from batonserve.models.config_json import FULL_ATTENTION, Json

_PARTS = ("text_config", "vision_config")
"""The configs within a config, into which an override is merged. Any other key is replaced whole, as in vLLM."""
_OF_THE_WHOLE = ("architectures", "model_type", "quantization_config", *_PARTS)
_ROPE_BASE = ("rope_theta", "partial_rotary_factor")
_TYPE_KEYS = ("dtype", "torch_dtype")


@dataclass(frozen=True)
class Overrides:
    config: Json = field(default_factory=dict)
    """--hf-overrides."""
    generation: Json | None = None
    """In the place of the model's generation_config.json."""
    runner: str = "auto"


NO_OVERRIDES = Overrides()


def override(raw: Json, changes: Json) -> Json:
    """A key at the top also reaches the language model of a model that sees, whose own would otherwise hide it."""
    plain = {key: value for key, value in changes.items() if not _is_part(raw, key, value)}
    result = _replace(raw, plain)
    if isinstance(result.get("text_config"), dict):
        inner = {key: value for key, value in plain.items() if key not in _OF_THE_WHOLE}
        result["text_config"] = _replace(result["text_config"], inner)
    for key in changes.keys() - plain.keys():
        result[key] = _replace(result[key], changes[key])
    return result


def new_keys(raw: Json, changes: Json) -> Iterator[tuple[str, Json]]:
    """Each key that the config lacks, with all of the changes but that one."""
    inner = raw.get("text_config") or {}
    for key, value in changes.items():
        if _is_part(raw, key, value):
            for name, others in new_keys(raw[key], value):
                yield f"{key}.{name}", changes | {key: others}
        elif value is not None and key not in raw and key not in inner:
            yield key, {other: item for other, item in changes.items() if other != key}


def _is_part(raw: Json, key: str, value: object) -> bool:
    return key in _PARTS and isinstance(value, dict) and isinstance(raw.get(key), dict)


def _replace(raw: Json, changes: Json) -> Json:
    """Some keys have two names, and the config's value under one must not hide a change of the other."""
    result = dict(raw)
    if changes.keys() & _TYPE_KEYS:
        result = {key: value for key, value in result.items() if key not in _TYPE_KEYS}
    changes = dict(changes)
    if "rope_parameters" in changes and not _is_by_type(changes["rope_parameters"]):
        changes.setdefault("rope_scaling", changes.pop("rope_parameters"))
    _check_scaling(changes.get("rope_scaling"))
    if "rope_parameters" in changes:
        result.pop("rope_scaling", None)
    elif "rope_scaling" in changes:
        result = _keep_in_rope(result, lambda key: key in _ROPE_BASE)
    if bases := changes.keys() & _ROPE_BASE:
        result = _keep_in_rope(result, lambda key: key not in bases)
    return result | changes


def _check_scaling(rope: object) -> None:
    """Without a type there is no scaling, so a factor alone would turn the model's own off."""
    if isinstance(rope, dict) and rope.keys() - _ROPE_BASE and not (rope.get("rope_type") or rope.get("type")):
        raise BatonError("In --hf-overrides, RoPE scaling replaces the model's own whole, so it needs a rope_type.")


def _is_by_type(rope: object) -> bool:
    return isinstance(rope, dict) and any(isinstance(value, dict) for value in rope.values())


def _keep_in_rope(raw: Json, is_kept: Callable[[str], bool]) -> Json:
    """Where each type of layer has its own RoPE, an override at the top means that of the full layers."""

    def kept(rope: Json) -> Json:
        if _is_by_type(rope):
            return {kind: kept(each) if kind == FULL_ATTENTION else each for kind, each in rope.items()}
        return {key: value for key, value in rope.items() if is_kept(key)}

    return raw | {key: kept(raw[key]) for key in ("rope_parameters", "rope_scaling") if isinstance(raw.get(key), dict)}
