"""Gemma 3: an image is squeezed into one square, SigLIP encodes it, and each token is the mean of some patches."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from batonserve.errors import BatonError
from batonserve.models.vision.interface import Encoder, Layout
from batonserve.models.vision.pictures import cut, decode
from batonserve.models.vision.siglip import Siglip, read_siglip
from batonserve.models.vision.tower import Section, Tower
from batonserve.models.vision.transformer import check_for_tower

if TYPE_CHECKING:
    from batonserve.kernels.interface import Kernels
    from batonserve.kernels.tensor import Tensor
    from batonserve.models.loading.weights import Weights

_BILINEAR = 2
_START, _END = "<start_of_image>", "<end_of_image>"
_TOWER = "model.vision_tower"
_PROJECTOR = "model.multi_modal_projector"


@dataclass(frozen=True, kw_only=True)
class Gemma3Vision(Tower):
    square: int
    """Pixels a side."""
    aliases = (_START,)
    other_stems: ClassVar[dict[str, str]] = {
        "vision_tower.vision_model": _TOWER,
        "model.vision_tower.vision_model": _TOWER,
        "vision_tower": _TOWER,
        "multi_modal_projector": _PROJECTOR,
    }
    plain_text_chats = True

    @property
    def side(self) -> int:
        """In tokens."""
        return self.square // self.patch // self.merge

    @property
    def bidirectional_tokens(self) -> int:
        return self.side**2

    def layout(self, width: int, height: int, token: str) -> Layout:
        return Layout(f"\n\n{_START}{token * self.side**2}{_END}\n\n", self.side**2)

    def pixels(self, file: bytes) -> np.ndarray:
        image = decode(file).resize((self.square, self.square), self.resample)
        return cut(np.asarray(image)[None], self.patch, self.merge)

    def encoder(self, kernels: Kernels) -> Encoder:
        return _Encoder(self, kernels)


class _Encoder(Siglip):
    def __init__(self, model: Gemma3Vision, kernels: Kernels) -> None:
        super().__init__(model, kernels, model.side, 1)
        slots = model.side**2, model.merge**2
        self._filled_slots = self._backend.zeros(slots, "int32")
        self._equal_shares = self._backend.upload(np.full(slots, 1 / model.merge**2, np.float32))

    def load(self, weights: Weights) -> None:
        """The decoder keeps its residual in units of the embedding's scale, so the norm's gain is divided by that."""
        hidden = self._tower.hidden
        outputs = self._tower.outputs
        check_for_tower(weights, f"{_TOWER}.post_layernorm.weight", hidden)
        self._load_tower(weights, _TOWER)
        stem = _PROJECTOR
        self._gain = weights.read_offset_gain(f"{stem}.mm_soft_emb_norm.weight", hidden, outputs**-0.5)
        weight = weights.read_derived({f"{stem}.mm_input_projection_weight": (hidden, outputs)}, lambda read: read[0].T)
        self._projection = self._matrix(weight, None)

    @property
    def _projection_cost(self) -> int:
        return self._merged + self._tower.hidden * self._tower.outputs

    def _project(self, merged: Tensor, out: Tensor) -> None:
        """The weighted sum that joins experts' results serves for the mean."""
        tower = self._tower
        rows = len(out)
        patches = merged.view((1, rows, tower.merge**2, tower.hidden))
        pooled = self._spare(0, rows, tower.hidden)
        self._kernels.combine(patches, self._filled_slots[:rows], self._equal_shares[:rows], pooled)
        self._kernels.add_norm(pooled, None, self._gain, tower.epsilon, pooled)
        self._kernels.linear(pooled, self._projection, out)


def read_gemma3(config: Section, processor: Section) -> Gemma3Vision:
    tower = config.section("vision_config")
    square = tower.whole("image_size", 224)
    patch = tower.whole("patch_size", 16)
    tokens = config.whole("mm_tokens_per_image", 256)
    side = math.isqrt(tokens)
    if side**2 != tokens or square // patch % side or square < patch:
        raise BatonError(f"{square // patch} patches a side cannot be pooled into an mm_tokens_per_image of {tokens}.")
    size = processor.section("size")
    if (size.whole("height", square), size.whole("width", square)) != (square, square):
        raise BatonError(f"The image processor's size is not config.json's image_size, which is {square}.")
    adds_crops = processor.flag("do_pan_and_scan", default=False)
    return Gemma3Vision(
        token=config.whole("image_token_id", config.whole("image_token_index", 262144, least=0), least=0),
        patch=patch,
        merge=square // patch // side,
        outputs=config.section("text_config").whole("hidden_size", 2304),
        square=square,
        obstacle="its image processor has do_pan_and_scan, which is not supported" if adds_crops else None,
        **read_siglip(tower, usual_hidden=768, usual_heads=12),
        **processor.colours(_BILINEAR, [0.5] * 3, [0.5] * 3),
    )
