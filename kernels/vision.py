"""The operations that an image encoder needs beyond a decoder's.

As in `interface.py`, arithmetic is float32 and is rounded once, and a row's bits do not depend on which rows are
computed with it.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from batonserve.kernels.tensor import Tensor

Activation = Literal["erf", "tanh", "quick"]
"""GELU, and its two approximations."""


class VisionKernels(ABC):
    """A row of `qkv` is [Q | K | V], each of so many `heads`."""

    turn: int
    """The multiply-adds that an encoder may do before it lets the decoder have a step."""
    rows: int
    """The most rows worth giving to one call."""
    granule: int
    """Calls are best given a multiple of so many rows."""
    row_counts: tuple[int, ...] = ()
    """Products of these many rows compile every kernel that a product of any may need."""

    @abstractmethod
    def shade(self, patches: Tensor, shades: Tensor, out: Tensor) -> None:
        """`out = shades[channel, patches]`, where a row of bytes has its three channels one after another."""

    @abstractmethod
    def add_rows(self, table: Tensor, indices: Tensor, weights: Tensor | None, out: Tensor) -> None:
        """`out[i] += sum(weights[i] * table[indices[i]])`, where both are [rows, terms] and `weights` is float32.

        A row whose indices are negative is left alone. A decoder calls this too, for DeepStack.
        """

    @abstractmethod
    def layer_norm(
        self, residual: Tensor, update: Tensor | None, gain: Tensor, bias: Tensor, epsilon: float, out: Tensor
    ) -> None:
        """`residual += update`, then `out = LayerNorm(residual)`. `out` may be `update`."""

    @abstractmethod
    def activate(self, x: Tensor, kind: Activation) -> None:
        """In place."""

    @abstractmethod
    def rotate(self, qkv: Tensor, rotations: Tensor, heads: int) -> None:
        """Turn Q and K in place, element `i` of a head with `i + head_size / 2`, by float32 [cosines | sines]."""

    @abstractmethod
    def attention(self, qkv: Tensor, first: int, heads: int, out: Tensor) -> None:
        """Of the queries from row `first` on, as many as `out` has rows, over every row's K and V."""
