"""SmolVLM and Idefics3: an image becomes square tiles and a small copy of the whole, and SigLIP encodes each."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from batonserve.errors import BatonError
from batonserve.models.vision.interface import Encoder, Layout
from batonserve.models.vision.pictures import cut, decode
from batonserve.models.vision.siglip import Siglip, read_siglip
from batonserve.models.vision.tower import Section, Tower

if TYPE_CHECKING:
    from batonserve.kernels.interface import Kernels
    from batonserve.kernels.tensor import Tensor
    from batonserve.models.loading.weights import Weights

_BORDER, _WHOLE = "<fake_token_around_image>", "<global-img>"
_LANCZOS = 1
Size = tuple[int, int]


@dataclass(frozen=True, kw_only=True)
class SmolVlm(Tower):
    tile: int
    """Pixels a side."""
    longest: int
    """Every image is first scaled so that its longer side has so many pixels."""
    split: bool

    @property
    def side(self) -> int:
        """Of a tile, in tokens."""
        return self.tile // self.patch // self.merge

    def layout(self, width: int, height: int, token: str) -> Layout:
        columns, rows = (length // self.tile for length in self._sizes(width, height)[1])
        run = token * self.side**2
        whole = f"{_BORDER}{_WHOLE}{run}{_BORDER}"
        if rows * columns == 1:
            return Layout(whole, self.side**2)
        lines = ["".join(f"{_BORDER}<row_{r + 1}_col_{c + 1}>{run}" for c in range(columns)) for r in range(rows)]
        return Layout("\n".join([*lines, "", whole]), (rows * columns + 1) * self.side**2)

    def pixels(self, file: bytes) -> np.ndarray:
        image, tile = decode(file), self.tile
        for size in self._sizes(*image.size):
            image = image.resize(size, self.resample)
        split = np.asarray(image).reshape(image.height // tile, tile, image.width // tile, tile, 3)
        tiles = split.swapaxes(1, 2).reshape(-1, tile, tile, 3)
        if len(tiles) > 1:
            tiles = np.concatenate([tiles, np.asarray(image.resize((tile, tile), self.resample))[None]])
        return cut(tiles, self.patch, self.merge)

    def encoder(self, kernels: Kernels) -> Encoder:
        return _Encoder(self, kernels)

    def _sizes(self, width: int, height: int) -> tuple[Size, Size]:
        """An image is resized twice: to the longest side, and then to whole tiles.

        The ratio is width over height either way round, since its rounding can decide the number of tiles.
        """

        def scaled(size: Size, longer: int) -> Size:
            ratio = size[0] / size[1]
            return (longer, int(longer / ratio)) if ratio >= 1 else (int(longer * ratio), longer)

        def filled(length: int) -> int:
            return max(math.ceil(length / self.tile), 1) * self.tile

        across, down = scaled((width, height), self.longest)
        first = (across, max(down + down % 2, 1)) if width >= height else (max(across + across % 2, 1), down)
        across, down = scaled(first, filled(max(first)))
        return first, (filled(across), filled(down)) if self.split else (self.tile, self.tile)


class _Encoder(Siglip):
    def __init__(self, model: SmolVlm, kernels: Kernels) -> None:
        across = math.ceil((model.longest + model.longest % 2) / model.tile)
        super().__init__(model, kernels, model.side, across**2 + 1 if model.split else 1)

    def load(self, weights: Weights) -> None:
        self._load_tower(weights, "model.vision_model")
        connector = "model.connector.modality_projection.proj"
        self._connector = self._read_linear(weights, [connector], (self._tower.outputs, self._merged), biased=False)

    @property
    def _projection_cost(self) -> int:
        return self._merged * self._tower.outputs

    def _project(self, merged: Tensor, out: Tensor) -> None:
        self._kernels.linear(merged, self._connector, out)


def read_smolvlm(config: Section, processor: Section) -> SmolVlm:
    tower = config.section("vision_config")
    size, patch, merge = tower.whole("image_size", 224), tower.whole("patch_size", 32), config.whole("scale_factor", 2)
    tile = processor.section("max_image_size").whole("longest_edge", size)
    if tile // patch != size // patch or size // patch % merge or size < patch:
        raise BatonError(
            f"Tiles of {tile} pixels do not suit an image encoder of {size} that merges {merge} patches of {patch}."
        )
    return SmolVlm(
        token=config.whole("image_token_id", 128257, least=0),
        patch=patch,
        merge=merge,
        outputs=config.section("text_config").whole("hidden_size", 4096),
        tile=tile,
        longest=processor.section("size").whole("longest_edge", 4 * tile, most=4096),
        split=processor.flag("do_image_splitting"),
        **read_siglip(tower, usual_hidden=1152, usual_heads=16),
        **processor.colours(_LANCZOS, [0.5] * 3, [0.5] * 3),
    )
