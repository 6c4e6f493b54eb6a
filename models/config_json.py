"""Reads the keys of a config.json, and names the one that is wrong."""

import json
import math
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from batonserve.errors import BatonError

Json = dict[str, Any]
FULL_ATTENTION = "full_attention"
SLIDING_ATTENTION = "sliding_attention"
LINEAR_ATTENTION = "linear_attention"
"""transformers' name for any recurrent layer."""
_OLDER_LAYER_TYPES = {"mamba": LINEAR_ATTENTION, "attention": FULL_ATTENTION}


def read_json(path: Path) -> Json:
    try:
        document = json.loads(path.read_bytes())
    except OSError as error:
        raise BatonError(f"Cannot read {path}: {error}") from None
    except (ValueError, RecursionError) as error:
        raise BatonError(f"Cannot read {path}: it is not valid JSON. {error}") from None
    if not isinstance(document, dict):
        raise BatonError(f"{path} must hold a JSON object.")
    return document


def count(raw: Json, key: str, default: int | None = None) -> int:
    value = default if default and raw.get(key) is None else raw[key]
    if not isinstance(value, int) or value < 1:
        raise BatonError(f"In the model's config.json, {key} must be a positive integer, not {value!r}.")
    return value


def positive(raw: Json, key: str) -> float:
    if not 0 < float(raw[key]) < math.inf:
        raise BatonError(f"In the model's config.json, {key} must be positive.")
    return float(raw[key])


def refuse(raw: Json, *keys: str) -> None:
    """Raise if any of these is set. They would change the arithmetic, and are not implemented."""
    for key in keys:
        if raw.get(key):
            raise BatonError(f"The model's config.json sets {key}, which is not supported for this architecture.")


def require(raw: Json, **values: object) -> None:
    """Raise if any of these keys has another value. It may be left out."""
    for key, value in values.items():
        if raw.get(key) not in (None, value):
            raise BatonError(f"In the model's config.json, {key} is {raw[key]!r}, and only {value!r} is supported.")


def require_silu(raw: Json, *keys: str) -> None:
    """Raise if any of these keys names another activation."""
    require(raw, **{key: "silu" for key in keys if raw.get(key) != "swish"})


def head_size(raw: Json) -> int:
    return count(raw, "head_dim", raw["hidden_size"] // raw["num_attention_heads"])


def layer_types(raw: Json, slides: Callable[[int], object]) -> list[str]:
    """`slides` tells whether a layer has a sliding window, where the config does not list them."""
    layers = range(raw["num_hidden_layers"])
    usual = [SLIDING_ATTENTION if slides(index) else FULL_ATTENTION for index in layers]
    return listed_types(raw, "layer_types", usual, (FULL_ATTENTION, SLIDING_ATTENTION))


def listed_types(raw: Json, key: str, usual: list[str], known: Collection[str]) -> list[str]:
    """Each layer's type, as `key` lists them, or else the `usual` ones."""
    types = raw.get(key) or usual
    if len(types) != raw["num_hidden_layers"]:
        raise BatonError(
            f"In the model's config.json, {key} has {len(types)} entries for {raw['num_hidden_layers']} layers."
        )
    if unknown := {kind for kind in types if _OLDER_LAYER_TYPES.get(kind, kind) not in known}:
        raise BatonError(f"In the model's config.json, {key} has {min(unknown)!r}, which is not supported.")
    return [_OLDER_LAYER_TYPES.get(kind, kind) for kind in types]


def windows(raw: Json, slides: Callable[[int], object]) -> tuple[int, ...]:
    """Each layer's sliding window, or 0 for none."""
    enabled = raw.get("sliding_window") and raw.get("use_sliding_window", True)
    size = count(raw, "sliding_window") if enabled else 0
    return tuple(size if kind == SLIDING_ATTENTION else 0 for kind in layer_types(raw, slides))


def expert_sizes(raw: Json, total: str, top_k: str, intermediate: str) -> tuple[int, int, int]:
    """The first three fields of `Experts`, from the keys of these names."""
    if count(raw, top_k) > count(raw, total):
        raise BatonError(f"In the model's config.json, {top_k} is more than {total}.")
    return raw[total], raw[top_k], count(raw, intermediate)


def shared_experts(shared_size: int, expert_size: int) -> int:
    """A shared MLP runs as so many experts that every token uses."""
    if shared_size % expert_size:
        raise BatonError(f"A shared MLP of size {shared_size} cannot be cut into experts of size {expert_size}.")
    return shared_size // expert_size
