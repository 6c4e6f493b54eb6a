"""Runs a vision transformer over an image's patches, in pieces short enough for a decoder to step between them."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from batonserve.kernels.tensor import Tensor, convert
from batonserve.kernels.vision_sets import vision_kernels
from batonserve.models.vision.interface import Encoder
from batonserve.models.vision.tower import Tower

if TYPE_CHECKING:
    from batonserve.kernels.interface import Kernels, Matrix
    from batonserve.models.loading.weights import Weights

Norm = tuple[Tensor, Tensor]
"""A gain and a bias."""


@dataclass(frozen=True)
class Block:
    attention_norm: Norm
    qkv: Matrix
    output: Matrix
    mlp_norm: Norm
    up: Matrix
    down: Matrix


class Transformer(Encoder):
    """Takes bytes as `pictures.cut` lays them out. A patch attends to those of its own tile."""

    _embedding: Matrix
    _blocks: list[Block]
    _last_norm: Norm
    _positions: Tensor | None = None
    """Added to a tile's embedded patches."""
    _rotations: Tensor | None = None

    def __init__(self, tower: Tower, kernels: Kernels, tile_tokens: int, tiles: int) -> None:
        """An image has at most so many `tiles`, of at most so many tokens."""
        self._tower, self._kernels, self._vision = tower, kernels, vision_kernels(kernels)
        self._backend, self._dtype = kernels.backend, kernels.dimensions.dtype
        self._merged = tower.hidden * tower.merge**2
        self._products: dict[tuple[int, int], Matrix] = {}
        self._spent = 0
        zeros, patches, inputs = self._backend.zeros, tile_tokens * tower.merge**2, 3 * tower.patch**2
        self._shades = self._backend.upload(convert(tower.shades(), self._dtype))
        self._patches = zeros((patches, inputs), "uint8")
        self._residual, self._update = (zeros((patches, tower.hidden), self._dtype) for _ in range(2))
        self._qkv = zeros((patches, 3 * tower.hidden), self._dtype)
        self._features = zeros((tiles * tile_tokens, tower.outputs), self._dtype)
        self._widest = max(inputs, 3 * tower.hidden, tower.intermediate)
        self._widest_merged = max(2 * self._merged, tower.outputs)
        size = max(min(patches, self._vision.rows) * self._widest, self._widest_merged)
        self._scratch = [zeros((size,), self._dtype) for _ in range(2)]
        self._no_bias = zeros((max(tower.hidden, tower.outputs),), self._dtype)

    @property
    @abstractmethod
    def _projection_cost(self) -> int:
        """Multiply-adds for one token."""

    @abstractmethod
    def _project(self, merged: Tensor, out: Tensor) -> None:
        """Make tokens' features from their patches, which lie side by side."""

    def warm_up(self) -> None:
        for _ in self.encode(np.zeros((1, 1, 1, self._tower.merge**2, self._patches.shape[1]), np.uint8)):
            pass
        for (outputs, inputs), matrix in self._products.items():
            most = len(self._scratch[0]) // max(outputs, inputs)
            for rows in {min(rows, most) for rows in self._vision.row_counts}:
                self._kernels.linear(self._spare(0, rows, inputs), matrix, self._spare(1, rows, outputs))

    def encode(self, pixels: np.ndarray) -> Generator[None, None, np.ndarray]:
        tokens, self._spent = pixels.shape[1] * pixels.shape[2], 0
        for index, tile in enumerate(pixels):
            patches = tile.reshape(-1, tile.shape[-1])
            self._backend.copy(self._patches[: len(patches)], Tensor.over(patches))
            for cost in self._run(len(patches), self._features[index * tokens : (index + 1) * tokens]):
                if self._spent and self._spent + cost > self._vision.turn:
                    yield
                    self._spent = 0
                self._spent += cost
        return self._backend.download(self._features[: len(pixels) * tokens])

    def _run(self, count: int, features: Tensor) -> Iterator[int]:
        """Yields the cost of each piece before doing it."""
        tower, vision, linear, hidden = self._tower, self._vision, self._kernels.linear, self._tower.hidden
        residual, update, qkv, pending = self._residual, self._update, self._qkv[:count], self._positions
        for rows, size, cost in self._pieces(count, self._embedding.inputs * hidden, self._widest):
            yield cost
            vision.shade(self._patches[rows], self._shades, shaded := self._spare(0, size, self._embedding.inputs))
            linear(shaded, self._embedding, residual[rows])
        for block in self._blocks:
            for rows, size, cost in self._pieces(count, 3 * hidden**2, self._widest):
                yield cost
                added, x = None if pending is None else pending[rows], self._spare(0, size, hidden)
                vision.layer_norm(residual[rows], added, *block.attention_norm, tower.epsilon, x)
                linear(x, block.qkv, qkv[rows])
                if self._rotations is not None:
                    vision.rotate(qkv[rows], self._rotations[rows], tower.heads)
            each = hidden * (2 * count + hidden + 2 * tower.intermediate)
            for rows, size, cost in self._pieces(count, each, self._widest):
                yield cost
                x, inner = self._spare(0, size, hidden), self._spare(1, size, tower.intermediate)
                vision.attention(qkv, rows.start, tower.heads, x)
                linear(x, block.output, update[rows])
                vision.layer_norm(residual[rows], update[rows], *block.mlp_norm, tower.epsilon, x)
                linear(x, block.up, inner)
                vision.activate(inner, tower.activation)
                linear(inner, block.down, update[rows])
            pending = update
        for rows, size, cost in self._pieces(len(features), self._projection_cost, self._widest_merged):
            yield cost
            patches = slice(rows.start * tower.merge**2, rows.stop * tower.merge**2)
            vision.layer_norm(residual[patches], update[patches], *self._last_norm, tower.epsilon, update[patches])
            self._project(update[patches].view((size, self._merged)), features[rows])

    def _pieces(self, count: int, cost: int, width: int) -> Iterator[tuple[slice, int, int]]:
        """Cut rows of this `cost` each into pieces that fit a turn, and the scratch memory at this `width`."""
        granule = self._vision.granule
        step = min(max(self._vision.turn // cost, granule), len(self._scratch[0]) // width)
        step -= step % granule if granule < step < count else 0
        for first in range(0, count, step):
            size = min(step, count - first)
            yield slice(first, first + size), size, size * cost

    def _spare(self, which: int, rows: int, width: int) -> Tensor:
        return self._scratch[which].view((rows, width))

    def _read_norm(self, weights: Weights, name: str, size: int) -> Norm:
        return weights.read({f"{name}.weight": (size,)}), weights.read({f"{name}.bias": (size,)})

    def _read_linear(self, weights: Weights, names: list[str], shape: tuple[int, ...], biased: bool = True) -> Matrix:
        """Join matrices of one `shape`, which may be a convolution's."""
        weight = weights.read({f"{name}.weight": shape for name in names})
        # With a bias, a product never goes to the vendor, whose trial of each new row count would allocate.
        bias = weights.read({f"{name}.bias": shape[:1] for name in names}) if biased else self._no_bias[: len(weight)]
        matrix = self._kernels.matrix(weight.view((len(weight), weight.size // len(weight))), bias)
        self._products[matrix.outputs, matrix.inputs] = matrix
        return matrix

    def _read_block(self, weights: Weights, stem: str, norm: str, qkv: list[str], output: str) -> Block:
        hidden, inner = self._tower.hidden, self._tower.intermediate
        return Block(
            self._read_norm(weights, f"{stem}.{norm}1", hidden),
            self._read_linear(weights, [f"{stem}.{name}" for name in qkv], (3 * hidden // len(qkv), hidden)),
            self._read_linear(weights, [f"{stem}.{output}"], (hidden, hidden)),
            self._read_norm(weights, f"{stem}.{norm}2", hidden),
            self._read_linear(weights, [f"{stem}.mlp.fc1"], (inner, hidden)),
            self._read_linear(weights, [f"{stem}.mlp.fc2"], (hidden, inner)),
        )
