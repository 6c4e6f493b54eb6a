"""Runs a vision transformer over an image's patches, in pieces short enough for a decoder to step between them."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from batonserve.errors import BatonError
from batonserve.kernels.tensor import NUMPY_TYPES, Tensor, convert
from batonserve.kernels.vision_sets import vision_kernels
from batonserve.models.vision.interface import Encoder
from batonserve.models.vision.tower import Tower

if TYPE_CHECKING:
    from batonserve.kernels.interface import Kernels, Matrix
    from batonserve.models.loading.weights import Weights

Norm = tuple[Tensor, Tensor]
"""A gain and a bias."""
DOWNLOAD_BYTES = 2**25
"""Of features, in one turn. A large image has hundreds of megabytes."""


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
    _tapped_blocks: Sequence[int] = ()
    """Those whose outputs give the features' levels after the first."""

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
        self._features = zeros((tower.levels, tiles * tile_tokens, tower.outputs), self._dtype)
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

    def _embed(self, rows: slice) -> None:
        shaded = self._spare(0, rows.stop - rows.start, self._embedding.inputs)
        self._vision.shade(self._patches[rows], self._shades, shaded)
        self._kernels.linear(shaded, self._embedding, self._residual[rows])

    def _tap(self, level: int, features: Tensor) -> Iterator[int]:
        """Add a tapped block's update to the residual, and make a level of features from that. Yields as `_run`."""
        raise NotImplementedError

    def warm_up(self) -> None:
        """The kernels that a decoder shares are compiled apart for few rows and for many."""
        merged = self._tower.merge**2
        many = min(max(self._vision.row_counts, default=1), len(self._patches) // merged)
        for tokens in {1, many}:
            for _ in self.encode(np.zeros((1, 1, tokens, merged, self._patches.shape[1]), np.uint8)):
                pass
        for (outputs, inputs), matrix in self._products.items():
            most = len(self._scratch[0]) // max(outputs, inputs)
            for rows in {min(rows, most) for rows in self._vision.row_counts}:
                self._kernels.linear(self._spare(0, rows, inputs), matrix, self._spare(1, rows, outputs))

    def encode(self, pixels: np.ndarray) -> Generator[None, None, np.ndarray]:
        tokens = pixels.shape[1] * pixels.shape[2]
        features = self._features.view((self._tower.levels, len(pixels) * tokens, self._tower.outputs))
        self._spent = 0
        for index, tile in enumerate(pixels):
            patches = tile.reshape(-1, tile.shape[-1])
            self._backend.copy(self._patches[: len(patches)], Tensor.over(patches))
            levels = [features[level][index * tokens : (index + 1) * tokens] for level in range(len(features))]
            for cost in self._run(len(patches), levels):
                if self._spent and self._spent + cost > self._vision.turn:
                    yield
                    self._spent = 0
                self._spent += cost
        return (yield from self._download(features)).swapaxes(0, 1)

    def _download(self, features: Tensor) -> Generator[None, None, np.ndarray]:
        on_host = np.empty(features.shape, NUMPY_TYPES[features.dtype])
        source = features.view((features.size,))
        target = Tensor.over(on_host).view(source.shape, features.dtype)
        step = DOWNLOAD_BYTES // on_host.itemsize
        for first in range(0, features.size, step):
            if first:
                yield
            piece = slice(first, min(first + step, features.size))
            self._backend.copy(target[piece], source[piece])
        return on_host

    def _run(self, count: int, levels: list[Tensor]) -> Iterator[int]:
        """Yields the cost of each piece before doing it. `pending` is what the next norm adds to the residual."""
        tower, vision, linear, hidden = self._tower, self._vision, self._kernels.linear, self._tower.hidden
        residual, update, qkv, pending = self._residual, self._update, self._qkv[:count], self._positions
        for rows, _, cost in self._pieces(count, self._embedding.inputs * hidden, self._widest):
            yield cost
            self._embed(rows)
        for index, block in enumerate(self._blocks):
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
            if index in self._tapped_blocks:
                level = 1 + self._tapped_blocks.index(index)
                yield from self._tap(level, levels[level])
                pending = None
        for rows, size, cost in self._pieces(len(levels[0]), self._projection_cost, self._widest_merged):
            yield cost
            patches = slice(rows.start * tower.merge**2, rows.stop * tower.merge**2)
            added = None if pending is None else pending[patches]
            vision.layer_norm(residual[patches], added, *self._last_norm, tower.epsilon, update[patches])
            self._project(update[patches].view((size, self._merged)), levels[0][rows])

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
        bias = weights.read({f"{name}.bias": shape[:1] for name in names}) if biased else None
        return self._matrix(weight.view((len(weight), weight.size // len(weight))), bias)

    def _matrix(self, weight: Tensor, bias: Tensor | None) -> Matrix:
        # With a bias, a product never goes to the vendor, whose trial of each new row count would allocate.
        matrix = self._kernels.matrix(weight, self._no_bias[: len(weight)] if bias is None else bias)
        self._products[matrix.outputs, matrix.inputs] = matrix
        return matrix

    def _read_block(
        self, weights: Weights, stem: str, norm: str, qkv: list[str], output: str, mlp: str = "mlp.fc"
    ) -> Block:
        hidden, inner = self._tower.hidden, self._tower.intermediate
        return Block(
            self._read_norm(weights, f"{stem}.{norm}1", hidden),
            self._read_linear(weights, [f"{stem}.{name}" for name in qkv], (3 * hidden // len(qkv), hidden)),
            self._read_linear(weights, [f"{stem}.{output}"], (hidden, hidden)),
            self._read_norm(weights, f"{stem}.{norm}2", hidden),
            self._read_linear(weights, [f"{stem}.{mlp}1"], (inner, hidden)),
            self._read_linear(weights, [f"{stem}.{mlp}2"], (hidden, inner)),
        )


def check_for_tower(weights: Weights, vector: str, size: int) -> None:
    """By one of its vectors."""
    try:
        weights.check({vector: (size,)})
    except BatonError as error:
        raise BatonError(f"{error} To serve text without the image encoder, add --language-model-only.") from None
