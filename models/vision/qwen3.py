"""Qwen3-VL and Qwen3.5: a grid tower with learned positions, which are stretched over each image.

DeepStack: the outputs of some inner blocks are merged too, and give the further levels of a token's features.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, NamedTuple

import numpy as np

from batonserve.errors import BatonError
from batonserve.kernels.tensor import Tensor
from batonserve.models.vision.grid import GridTower, GridTransformer, read_grid
from batonserve.models.vision.interface import Encoder
from batonserve.models.vision.tower import Section
from batonserve.models.vision.transformer import Norm, check_for_tower

if TYPE_CHECKING:
    from batonserve.kernels.interface import Kernels, Matrix
    from batonserve.models.loading.weights import Weights

_TOWER = "model.visual"
_CORNERS = 4
_NO_PROCESSOR = "it has no preprocessor_config.json. Copy that from the model that it was made from"
"""The processor's defaults are Qwen2-VL's, whose colours and sizes are not those of any Qwen3."""


@dataclass(frozen=True, kw_only=True)
class Qwen3Vision(GridTower):
    frames: int
    """A patch spans so many frames of a video, and a still is taken for as many equal ones."""
    learned_side: int
    """The learned positions are a square of so many a side."""
    deepstack: tuple[int, ...]
    """The block before each of DeepStack's mergers. One that the tower does not have gives nothing."""
    other_stems: ClassVar[dict[str, str]] = {"visual": _TOWER}

    @property
    def tapped_blocks(self) -> list[int]:
        return [block for block in range(self.layers) if block in self.deepstack]

    @property
    def levels(self) -> int:
        return 1 + len(self.tapped_blocks)

    def encoder(self, kernels: Kernels) -> Encoder:
        return _Encoder(self, kernels)


class _Merger(NamedTuple):
    norm: Norm
    up: Matrix
    down: Matrix


class _Encoder(GridTransformer):
    def __init__(self, model: Qwen3Vision, kernels: Kernels) -> None:
        super().__init__(model, kernels)
        self._model = model
        self._tapped_blocks = model.tapped_blocks
        self._corners = self._backend.zeros((len(self._patches), _CORNERS), "int32")
        self._shares = self._backend.zeros((len(self._patches), _CORNERS), "float32")

    def load(self, weights: Weights) -> None:
        model = self._model
        stem = _TOWER
        check_for_tower(weights, f"{stem}.merger.norm.weight", model.hidden)
        self._embedding = self._read_embedding(weights, f"{stem}.patch_embed.proj")
        self._learned_positions = weights.read({f"{stem}.pos_embed.weight": (model.learned_side**2, model.hidden)})
        self._blocks = [
            self._read_block(weights, f"{stem}.blocks.{layer}", "norm", ["attn.qkv"], "attn.proj", "mlp.linear_fc")
            for layer in range(model.layers)
        ]
        self._merger = self._read_merger(weights, f"{stem}.merger", model.hidden)
        self._last_norm = self._merger.norm
        self._inner_mergers = [
            self._read_merger(weights, f"{stem}.deepstack_merger_list.{model.deepstack.index(block)}", self._merged)
            for block in self._tapped_blocks
        ]

    @property
    def _projection_cost(self) -> int:
        return self._merged * (self._merged + self._model.outputs)

    def _place(self, at: np.ndarray) -> None:
        """Bilinear interpolation, with the image's corners on those of the learned square."""
        super()._place(at)
        side = self._model.learned_side
        exact = at.astype(np.float32) * (side - 1) / np.maximum(at.max(0), 1).astype(np.float32)
        beyond, before = np.modf(exact)
        rows, columns = np.minimum(before.T[..., None] + (0, 1), side - 1).astype(np.int32)
        row_shares, column_shares = np.stack([1 - beyond.T, beyond.T], 2)
        corners = rows[:, :, None] * side + columns[:, None]
        shares = row_shares[:, :, None] * column_shares[:, None]
        self._backend.copy(self._corners[: len(at)], Tensor.over(corners.reshape(-1, _CORNERS)))
        self._backend.copy(self._shares[: len(at)], Tensor.over(shares.reshape(-1, _CORNERS)))

    def _embed(self, rows: slice) -> None:
        super()._embed(rows)
        self._vision.add_rows(self._learned_positions, self._corners[rows], self._shares[rows], self._residual[rows])

    def _tap(self, level: int, features: Tensor) -> Iterator[int]:
        """Unlike the last merger, these normalise a token's patches together."""
        merger = self._inner_mergers[level - 1]
        residual, update = (x.view((len(features), self._merged)) for x in (self._residual, self._update))
        for rows, _, cost in self._pieces(len(features), self._projection_cost, self._widest_merged):
            yield cost
            self._vision.layer_norm(residual[rows], update[rows], *merger.norm, self._model.epsilon, update[rows])
            self._merge(update[rows], merger, features[rows])

    def _project(self, merged: Tensor, out: Tensor) -> None:
        self._merge(merged, self._merger, out)

    def _merge(self, normed: Tensor, merger: _Merger, out: Tensor) -> None:
        inner = self._spare(0, *normed.shape)
        self._kernels.linear(normed, merger.up, inner)
        self._vision.activate(inner, "erf")
        self._kernels.linear(inner, merger.down, out)

    def _read_embedding(self, weights: Weights, name: str) -> Matrix:
        """A still's frames are equal, so the convolution's weights are summed over them."""
        model = self._model
        shape = model.hidden, 3, model.frames, model.patch, model.patch
        weight = weights.read_derived({f"{name}.weight": shape}, lambda read: read[0].sum(2).reshape(model.hidden, -1))
        return self._matrix(weight, weights.read({f"{name}.bias": (model.hidden,)}))

    def _read_merger(self, weights: Weights, stem: str, norm_width: int) -> _Merger:
        return _Merger(
            self._read_norm(weights, f"{stem}.norm", norm_width),
            self._read_linear(weights, [f"{stem}.linear_fc1"], (self._merged, self._merged)),
            self._read_linear(weights, [f"{stem}.linear_fc2"], (self._model.outputs, self._merged)),
        )


def read_qwen3_vl(config: Section, processor: Section) -> Qwen3Vision:
    deepstack = config.section("vision_config").wholes("deepstack_visual_indexes", (8, 16, 24))
    return _read(config, processor, 151655, deepstack)


def read_qwen3_5(config: Section, processor: Section) -> Qwen3Vision:
    if config.section("vision_config").wholes("deepstack_visual_indexes", ()):
        raise BatonError(
            "In the model's config.json, deepstack_visual_indexes must be empty: Qwen3.5 has no DeepStack."
        )
    return _read(config, processor, 248056, ())


def _read(config: Section, processor: Section, usual_token: int, deepstack: tuple[int, ...]) -> Qwen3Vision:
    tower = config.section("vision_config")
    size = processor.section("size")
    outputs = tower.whole("out_hidden_size", 3584)
    if outputs != config.section("text_config").whole("hidden_size", outputs):
        raise BatonError(
            f"In the model's config.json, out_hidden_size is {outputs}, and must be the text's hidden_size."
        )
    frames = tower.whole("temporal_patch_size", 2)
    if processor.whole("temporal_patch_size", frames) != frames:
        raise BatonError("The image processor's temporal_patch_size is not that of config.json.")
    positions = tower.whole("num_position_embeddings", 2304)
    if math.isqrt(positions) ** 2 != positions:
        raise BatonError(f"In the model's config.json, num_position_embeddings must be a square, not {positions}.")
    return Qwen3Vision(
        token=config.whole("image_token_id", usual_token, least=0),
        obstacle=None if processor else _NO_PROCESSOR,
        layers=tower.whole("depth", 27),
        hidden=tower.whole("hidden_size", 1152),
        intermediate=tower.whole("intermediate_size", 4304),
        activation=tower.activation("gelu_pytorch_tanh"),
        epsilon=1e-6,
        outputs=outputs,
        frames=frames,
        learned_side=math.isqrt(positions),
        deepstack=deepstack,
        min_pixels=processor.whole("min_pixels", size.whole("shortest_edge", 56 * 56)),
        max_pixels=processor.whole("max_pixels", size.whole("longest_edge", 28 * 28 * 1280)),
        **read_grid(tower, processor, usual_patch=16),
    )
