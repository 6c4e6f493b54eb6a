"""Towers at native resolution: an image keeps its shape as one grid of patches, which a 2-D RoPE places."""

from __future__ import annotations

import math
from collections.abc import Generator
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from batonserve.errors import BatonError
from batonserve.kernels.tensor import Tensor
from batonserve.models.vision.interface import Layout
from batonserve.models.vision.pictures import MAX_ASPECT_RATIO, cut, decode, places
from batonserve.models.vision.tower import Section, Tower
from batonserve.models.vision.transformer import Transformer

if TYPE_CHECKING:
    from batonserve.kernels.interface import Kernels
    from batonserve.models.config_json import Json

_BICUBIC = 3
_CLIP_MEAN = [0.48145466, 0.4578275, 0.40821073]
_CLIP_DEVIATION = [0.26862954, 0.26130258, 0.27577711]


@dataclass(frozen=True, kw_only=True)
class GridTower(Tower):
    theta: float
    min_pixels: int
    max_pixels: int

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.head_size % 4:
            raise BatonError(f"2-D RoPE needs a head size that is a multiple of 4, not {self.head_size}.")

    @property
    def most_tokens(self) -> int:
        """Sides are rounded up to one token, and in a small image to whole ones, which can exceed `max_pixels`."""
        least, most = (pixels / (self.patch * self.merge) ** 2 for pixels in (self.min_pixels, self.max_pixels))
        rounded_up = least + math.sqrt(least * MAX_ASPECT_RATIO) + math.sqrt(least) + 1
        return math.ceil(max(most, math.sqrt(most * MAX_ASPECT_RATIO), rounded_up))

    def layout(self, width: int, height: int, token: str) -> Layout:
        rows, columns = self._grid(width, height)
        return Layout(token * (rows * columns), rows * columns, (rows, columns))

    def pixels(self, file: bytes) -> np.ndarray:
        image = decode(file)
        side = self.patch * self.merge
        rows, columns = self._grid(*image.size)
        return cut(np.asarray(image.resize((columns * side, rows * side), self.resample))[None], self.patch, self.merge)

    def _grid(self, width: int, height: int) -> tuple[int, int]:
        side = self.patch * self.merge
        rows, columns = round(height / side), round(width / side)
        if rows * columns * side**2 > self.max_pixels:
            excess = math.sqrt(height * width / self.max_pixels)
            return max(math.floor(height / excess / side), 1), max(math.floor(width / excess / side), 1)
        if rows * columns * side**2 < self.min_pixels:
            growth = math.sqrt(self.min_pixels / (height * width))
            return math.ceil(height * growth / side), math.ceil(width * growth / side)
        return rows, columns


class GridTransformer(Transformer):
    _rotations: Tensor

    def __init__(self, tower: GridTower, kernels: Kernels) -> None:
        self._most_tokens = min(tower.most_tokens, kernels.dimensions.max_length)  # the ingress refuses a longer prompt
        super().__init__(tower, kernels, self._most_tokens, 1)
        self._theta = tower.theta
        self._rotations = self._backend.zeros((len(self._patches), tower.head_size), "float32")

    def encode(self, pixels: np.ndarray) -> Generator[None, None, np.ndarray]:
        self._place(places(pixels.shape[1], pixels.shape[2], self._tower.merge))
        return (yield from super().encode(pixels))

    def _place(self, at: np.ndarray) -> None:
        """`at` has each patch's row and column. Half of a head's pairs turn with the one, and half with the other."""
        half = self._tower.head_size // 2
        speeds = (self._theta ** -(np.arange(0, half, 2) / half)).astype(np.float32)
        angles = (np.arange(at.max() + 1, dtype=np.float32)[:, None] * speeds).astype(np.float64)
        turns = [turn(angles).astype(np.float32)[at].reshape(len(at), half) for turn in (np.cos, np.sin)]
        self._backend.copy(self._rotations[: len(at)], Tensor.over(np.hstack(turns)))


def read_grid(tower: Section, processor: Section, usual_patch: int) -> Json:
    """The fields of a `GridTower` that its families all read from the same keys."""
    patch = tower.whole("patch_size", usual_patch)
    merge = tower.whole("spatial_merge_size", 2)
    if (processor.whole("patch_size", patch), processor.whole("merge_size", merge)) != (patch, merge):
        raise BatonError("The image processor's patch_size and merge_size are not those of config.json.")
    return {
        "heads": tower.whole("num_heads", 16),
        "patch": patch,
        "merge": merge,
        "theta": tower.section("rope_parameters").real("rope_theta", 10000),
        **processor.colours(_BICUBIC, _CLIP_MEAN, _CLIP_DEVIATION),
    }
