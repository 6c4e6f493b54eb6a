"""What the families have in common: a vision transformer's shape, and how its input is prepared."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from batonserve.errors import BatonError
from batonserve.kernels.vision import Activation
from batonserve.models.config_json import Json
from batonserve.models.vision.interface import Vision

_ACTIVATIONS: dict[str, Activation] = {
    "gelu": "erf",
    "gelu_new": "tanh",
    "gelu_pytorch_tanh": "tanh",
    "quick_gelu": "quick",
}


@dataclass(frozen=True, kw_only=True)
class Tower(Vision):
    layers: int
    hidden: int
    heads: int
    intermediate: int
    activation: Activation
    epsilon: float
    patch: int
    merge: int
    """A square of so many patches a side becomes one token."""
    outputs: int
    """The decoder's hidden size."""
    resample: int
    """Pillow's number for the filter."""
    scale: float
    mean: tuple[float, ...]
    deviation: tuple[float, ...]

    def __post_init__(self) -> None:
        if self.hidden % self.heads or self.head_size > 128:
            raise BatonError(f"The image encoder's {self.heads} heads must divide {self.hidden} into 128 or less each.")

    @property
    def head_size(self) -> int:
        return self.hidden // self.heads

    def shades(self) -> np.ndarray:
        """[3, 256]: what the encoder sees for each byte of each channel, rounded as transformers rounds."""
        mean, deviation = (np.array(values, np.float32)[:, None] for values in (self.mean, self.deviation))
        shades: np.ndarray = ((np.arange(256) * self.scale).astype(np.float32) - mean) / deviation
        return shades


class Section:
    """A JSON object of the model's files, whose values are checked as they are read."""

    def __init__(self, name: str, fields: Any) -> None:
        if not isinstance(fields, dict):
            raise BatonError(f"{name} must be a JSON object.")
        self._name = name
        self._fields = {key: value for key, value in fields.items() if value is not None}

    def __contains__(self, key: str) -> bool:
        return key in self._fields

    def __len__(self) -> int:
        return len(self._fields)

    def section(self, key: str) -> Section:
        return Section(f"{key} of {self._name}", self._fields.get(key, {}))

    def flag(self, key: str, default: bool = True) -> bool:
        return bool(self._fields.get(key, default))

    def whole(self, key: str, default: int | None = None, least: int = 1, most: int = 2**30) -> int:
        if type(value := self._fields.get(key, default)) is not int or not least <= value <= most:
            raise self._wrong(key, f"a whole number from {least} to {most}")
        return value

    def wholes(self, key: str, default: tuple[int, ...]) -> tuple[int, ...]:
        values = self._fields.get(key, default)
        if not isinstance(values, list | tuple) or not all(type(value) is int and value >= 0 for value in values):
            raise self._wrong(key, "a list of whole numbers from 0")
        return tuple(values)

    def real(self, key: str, default: float) -> float:
        if not _is_real(value := self._fields.get(key, default)) or value <= 0:
            raise self._wrong(key, "a positive number")
        return float(value)

    def activation(self, default: str) -> Activation:
        if (name := str(self._fields.get("hidden_act", default))) not in _ACTIVATIONS:
            raise self._wrong("hidden_act", f"one of {', '.join(_ACTIVATIONS)}")
        return _ACTIVATIONS[name]

    def colours(self, resample: int, mean: list[float], deviation: list[float]) -> Json:
        """A `Tower`'s fields that come from any image processor's settings."""
        if not self.flag("do_resize"):
            raise self._wrong("do_resize", "true, or an image's tokens would have no bound")
        plain = not self.flag("do_normalize")
        return {
            "resample": self.whole("resample", resample, 0, 5),
            "scale": self.real("rescale_factor", 1 / 255) if self.flag("do_rescale") else 1.0,
            "mean": (0.0,) * 3 if plain else self._channels("image_mean", mean, -math.inf),
            "deviation": (1.0,) * 3 if plain else self._channels("image_std", deviation, 0),
        }

    def _channels(self, key: str, default: list[float], above: float) -> tuple[float, ...]:
        values = given if isinstance(given := self._fields.get(key, default), list) else [given] * 3
        if len(values) != 3 or not all(_is_real(value) and value > above for value in values):
            raise self._wrong(key, f"three numbers above {above}")
        return tuple(map(float, values))

    def _wrong(self, key: str, wanted: str) -> BatonError:
        return BatonError(f"In {self._name}, {key} is {self._fields.get(key)!r:.60}, and must be {wanted}.")


def _is_real(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) < 1e30
