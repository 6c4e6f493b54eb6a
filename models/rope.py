"""Rotary position embeddings: a config's scaling rule, and the table of rotations that follows from it."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from batonserve.errors import BatonError
from batonserve.models.config_json import FULL_ATTENTION, SLIDING_ATTENTION, Json, head_size, refuse


@dataclass(frozen=True)
class Rope:
    kind: str
    theta: float
    original_length: int
    options: dict[str, Any] = field(hash=False)
    turning: int = 0
    """A head's leading values that turn, or 0 for all."""

    def for_context(self, length: int) -> "Rope":
        """LongRoPE has one list of factors for short contexts and one for long ones.

        transformers changes lists as a sequence grows, which changes its earlier keys. So the longest
        context that is served decides for all.
        """
        if self.kind != "longrope":
            return self
        chosen = "long_factor" if length > self.original_length else "short_factor"
        return replace(self, options={"chosen": chosen} | self.options)

    def context_length(self, positions: int) -> int:
        """Of a model whose `max_position_embeddings` is `positions`.

        As in vLLM, that counts the positions before linear scaling, and after Llama 3's. YaRN is often switched on by
        editing a config, whose `max_position_embeddings` is left as it was.
        """
        if self.kind == "linear":
            return int(positions * self.options["factor"])
        if self.kind == "yarn":
            return max(positions, int(self.original_length * self.options["factor"]))
        return positions


def read_rope(raw: Json, partial: bool = False) -> Rope:
    """Take `rope_scaling` with a top-level `rope_theta`, as older configs have it, or `rope_parameters`.

    `partial` is for a family that honours `partial_rotary_factor`.
    """
    given = _of_all_layers(raw.get("rope_parameters") or {}, raw.get("layer_types")) | (raw.get("rope_scaling") or {})
    options = {key: value for key, value in given.items() if value is not None}
    kinds = [options.pop(key, "default") for key in ("rope_type", "type")]
    kind = next((kind for kind in kinds if kind != "default"), "default")
    if kind not in _SCALINGS:
        raise BatonError(f"RoPE scaling {kind!r} is not supported. Known ones: {', '.join(_SCALINGS)}.")
    share = options.pop("partial_rotary_factor", raw.get("partial_rotary_factor") or 1)
    if not 0 < share <= 1:
        raise BatonError(f"In the model's config.json, partial_rotary_factor cannot be {share!r}.")
    turning = 0
    if kind == "proportional":
        options["share"] = share
    elif share != 1 and not partial:
        raise BatonError("RoPE over part of a head (partial_rotary_factor) is not supported in this architecture.")
    elif share != 1 or kind == "longrope":
        turning = int(head_size(raw) * share)
        if turning % 2 or not turning:
            raise BatonError(f"In the model's config.json, partial_rotary_factor gives {turning} values to rotate.")
    original = options.pop("original_max_position_embeddings", raw["max_position_embeddings"])
    if kind in ("llama3", "yarn", "longrope"):  # transformers gives a top-level key the last word
        original = raw.get("original_max_position_embeddings") or original
    if kind in ("yarn", "longrope"):
        options.setdefault("factor", raw["max_position_embeddings"] / original)
    rope = Rope(kind, float(options.pop("rope_theta", raw["rope_theta"])), original, options, turning)
    for key, value in {"rope_theta": rope.theta, "RoPE's factor": options.get("factor", 1)}.items():
        if not 0 < value < math.inf:
            raise BatonError(f"In the model's config.json, {key} must be positive, not {value!r}.")
    rotations(rope, turning or 2, 1)  # a missing option is found now, and not after the weights have loaded
    return rope


def read_ropes_by_type(raw: Json, sliding_theta: str) -> dict[str, Rope]:
    """For a family whose full and sliding layers differ.

    A config that does not list both gives its scaling to the full layers, and the others' base under `sliding_theta`.
    """
    by_type = raw.get("rope_parameters") or {}
    if not any(isinstance(value, dict) for value in by_type.values()):
        raw = raw | {"rope_theta": by_type.get("rope_theta", raw["rope_theta"])}
        by_type = {FULL_ATTENTION: by_type}
    full = {"rope_parameters": by_type.get(FULL_ATTENTION)}
    sliding = {
        "rope_parameters": by_type.get(SLIDING_ATTENTION),
        "rope_scaling": None,
        "rope_theta": raw[sliding_theta],
    }
    return {FULL_ATTENTION: read_rope(raw | full), SLIDING_ATTENTION: read_rope(raw | sliding)}


def interleaved_axes(rope: Rope, size: int, sections: tuple[int, int, int]) -> tuple[int, ...]:
    """Qwen's M-RoPE: the axis of each pair in a head of this `size`. Time (0), height (1) and width (2) take turns.

    `mrope_section`, or else `sections`, counts each axis's pairs. Time has all that the other two leave.
    """
    if not rope.options.get("mrope_interleaved", True):
        raise BatonError("In the model's config.json, mrope_interleaved is false, and this family always interleaves.")
    counts = rope.options.get("mrope_section", sections)
    if len(counts) != 3 or not all(type(count) is int and count >= 0 for count in counts):
        raise BatonError(f"In the model's config.json, mrope_section must be three counts of pairs, not {counts!r}.")
    turning = (rope.turning or size) // 2
    return tuple(pair % 3 if pair < min(3 * counts[pair % 3], turning) else 0 for pair in range(size // 2))


def _of_all_layers(parameters: dict[str, Any], layer_types: list[str] | None) -> dict[str, Any]:
    """`rope_parameters` may have an entry for each type of layer, which must then be alike."""
    if not any(isinstance(value, dict) for value in parameters.values()):
        return parameters
    first, *others = (parameters[kind] for kind in layer_types or parameters)
    if any(other != first for other in others):
        raise BatonError("RoPE that differs between types of layer (rope_parameters) is not supported.")
    return dict(first)


def rotations(rope: Rope | None, size: int, length: int) -> np.ndarray:
    """For each position, [cosines | sines] of a head of this `size`. Its last pairs may not turn.

    Angles are rounded to float32, as they were in training.
    """
    table = np.zeros((length, 2, size // 2), np.float32)
    table[:, 0] = 1
    if rope:
        turning = rope.turning or size
        table[:, :, : turning // 2] = _turning_pairs(rope, turning, length).reshape(length, 2, -1)
    return table.reshape(length, size)


def rope_order(rope: Rope | None, size: int, interleaved: bool) -> np.ndarray:
    """An order of a head's values in which each turns with the one half a head away, as the kernels have it.

    Q and K both take it, so none of their products changes.
    """
    turning = (rope and rope.turning) or size
    turned, others = np.arange(turning), np.arange(turning, size)
    pairs = turned.reshape(-1, 2).T if interleaved else turned.reshape(2, -1)
    return np.concatenate([pairs, others.reshape(2, len(others) // 2)], axis=1).ravel()


def query_scales(rope: Rope, beta: float, length: int) -> np.ndarray:
    """Llama 4's, for each position: queries grow with the logarithm of the original contexts that they have passed."""
    return (1 + beta * np.log1p(np.arange(length) // rope.original_length)).astype(np.float32)


def yarn_boost(rope: Rope, strength: float) -> float:
    return 1 + 0.1 * strength * math.log(max(rope.options["factor"], 1))


def _turning_pairs(rope: Rope, size: int, length: int) -> np.ndarray:
    plain = rope.theta ** -(np.arange(0, size, 2) / size)
    frequencies, gain = _SCALINGS[rope.kind](rope.for_context(length), plain)
    angles = np.outer(np.arange(length, dtype=np.float32), frequencies.astype(np.float32)).astype(np.float64)
    return (gain * np.concatenate([np.cos(angles), np.sin(angles)], axis=1)).astype(np.float32)


def _slow_down(plain: np.ndarray, factor: float, share: np.ndarray) -> np.ndarray:
    share = np.clip(share, 0, 1)
    return plain * (1 - share) + plain / factor * share


def _llama3(rope: Rope, plain: np.ndarray) -> tuple[np.ndarray, float]:
    low, high = rope.options["low_freq_factor"], rope.options["high_freq_factor"]
    turns = rope.original_length * plain / (2 * math.pi)
    return _slow_down(plain, rope.options["factor"], (high - turns) / (high - low)), 1.0


def _yarn(rope: Rope, plain: np.ndarray) -> tuple[np.ndarray, float]:
    options, pairs, factor = rope.options, len(plain), rope.options["factor"]

    def pair_that_turns(times: float) -> float:
        return pairs * math.log(rope.original_length / (2 * math.pi * times), rope.theta)

    first, last = pair_that_turns(options.get("beta_fast", 32)), pair_that_turns(options.get("beta_slow", 1))
    if options.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * pairs - 1)
    gain = yarn_boost(rope, 1)
    if options.get("mscale") and options.get("mscale_all_dim"):
        gain = yarn_boost(rope, options["mscale"]) / yarn_boost(rope, options["mscale_all_dim"])
    share = (np.arange(pairs) - first) / (last - first or 1e-3)
    return _slow_down(plain, factor, share), options.get("attention_factor", gain)


def _longrope(rope: Rope, plain: np.ndarray) -> tuple[np.ndarray, float]:
    options = rope.options
    for key in "short_factor", "long_factor":
        if len(options[key]) != len(plain) or not all(0 < factor < math.inf for factor in options[key]):
            raise BatonError(f"In the model's config.json, {key} must have {len(plain)} positive numbers.")
    refuse(options, "short_mscale", "long_mscale")
    gain = math.sqrt(1 + math.log(max(options["factor"], 1), rope.original_length))
    return plain / np.array(options[options["chosen"]]), options.get("attention_factor", gain)


def _proportional(rope: Rope, plain: np.ndarray) -> tuple[np.ndarray, float]:
    """The slower pairs stand still, and the others turn as they would in a whole RoPE."""
    turning = np.arange(len(plain)) < int(rope.options["share"] * len(plain))
    return plain * turning / rope.options.get("factor", 1), 1.0


_SCALINGS: dict[str, Callable[[Rope, np.ndarray], tuple[np.ndarray, float]]] = {
    "default": lambda _, plain: (plain, 1.0),
    "linear": lambda rope, plain: (plain / rope.options["factor"], 1.0),
    "llama3": _llama3,
    "yarn": _yarn,
    "longrope": _longrope,
    "proportional": _proportional,
}
