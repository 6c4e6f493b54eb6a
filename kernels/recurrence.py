"""The operations of a recurrent layer: the gated delta rule, and Mamba-2, which lacks its correction.

A token's Q, K and V first go through a short causal convolution and SiLU. Mamba calls them C, B and x. Each head has
a float32 state S of [key_size, value_size], and neighbouring heads share the Q and K of one key head. With a token's
gates a and b, and `step = softplus(a + step_bias)`, the state first fades: `S *= exp(-rate * step)`. Then

    delta rule    S += outer(k, sigmoid(b) * (v - k @ S))    out = RMSNorm(q @ S) * silu(z)
    Mamba-2       S += outer(k, step * v)                    out = (q @ S + skip * v) * silu(z)

The delta rule scales K to length 1, and Q to length `key_size ** -0.5`.

As in `interface.py`, a row's bits depend on its sequence's rows so far, and on nothing else: not on how they were cut
into steps, on which of them were drafted, or on how many heads the rank has.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Literal

from batonserve.errors import BatonError
from batonserve.kernels.batch import Batch
from batonserve.kernels.interface import Dimensions
from batonserve.kernels.state_layout import StateLayout
from batonserve.kernels.tensor import Tensor

LENGTH_EPSILON = 1e-6
"""Added to the squared length of the delta rule's Q and K."""


@dataclass(frozen=True)
class StateShape:
    """Of one layer of the whole model, on any number of ranks.

    The state is cut into one slice for each KV head of the model's attention layers. A rank has the slices of its KV
    heads, and computes their heads. Where key heads are fewer than slices, each slice has a copy of its own.
    """

    rule: Literal["delta", "mamba"]
    heads: int
    key_heads: int
    """Mamba's groups."""
    key_size: int
    """Mamba's state size."""
    value_size: int
    taps: int
    """The tokens that the convolution reads, a token's own included."""
    kv_heads: int

    def __post_init__(self) -> None:
        if self.heads % self.key_heads:
            raise BatonError(f"{self.heads} recurrent heads cannot share {self.key_heads} key heads evenly.")
        if self.heads % self.kv_heads or (self.key_heads % self.kv_heads and self.kv_heads % self.key_heads):
            raise BatonError(
                f"{self.heads} recurrent heads with {self.key_heads} key heads cannot be divided evenly "
                f"among the model's {self.kv_heads} KV heads."
            )

    @property
    def slice_heads(self) -> int:
        return self.heads // self.kv_heads

    @property
    def slice_key_heads(self) -> int:
        return max(self.key_heads // self.kv_heads, 1)

    @property
    def gates(self) -> int:
        """For each head."""
        return 2 if self.rule == "delta" else 1

    def heads_of(self, kv_heads: range) -> range:
        """Which of the model's heads a rank with these KV heads computes."""
        return range(kv_heads.start * self.slice_heads, kv_heads.stop * self.slice_heads)

    def key_heads_of(self, kv_heads: range) -> list[int]:
        """Which of the model's key heads it needs, in order and with their copies."""
        firsts = (kv_head * self.key_heads // self.kv_heads for kv_head in kv_heads)
        return [first + offset for first in firsts for offset in range(self.slice_key_heads)]

    def channels(self, kv_heads: int) -> int:
        """The width of [Q | K | V] on a rank with so many KV heads."""
        return kv_heads * (2 * self.slice_key_heads * self.key_size + self.slice_heads * self.value_size)

    def layout(self, dimensions: Dimensions) -> StateLayout:
        sizes = self.slice_heads, self.slice_key_heads, self.key_size, self.value_size, self.taps
        return StateLayout.of(dimensions, *sizes)

    def blocks(self, dimensions: Dimensions) -> int:
        """That one layer's state takes. It is the same with any number of ranks, and on any device."""
        return self.layout(dimensions).blocks


@dataclass(frozen=True)
class RecurrenceWeights:
    """For the rank's heads. All are float32 but the convolution's, which have the model's type."""

    convolution: Tensor
    """[taps, channels], where the channels are [Q | K | V]. The last tap multiplies a token's own input."""
    convolution_bias: Tensor | None
    """[channels]."""
    rates: Tensor
    """[heads]: exp(A_log)."""
    step_bias: Tensor
    """[heads]: dt_bias."""
    step_limits: tuple[float, float] = (0.0, float("inf"))
    """The step is clamped to them."""
    skip: Tensor | None = None
    """[heads]: Mamba's D."""
    gain: Tensor | None = None
    """[value_size], of the delta rule's norm."""
    epsilon: float = 0.0
    """Of that norm."""


class RecurrenceKernels(ABC):
    """For the layers of one shape, on a rank with `dimensions.kv_heads` slices."""

    def __init__(self, dimensions: Dimensions, shape: StateShape) -> None:
        self.dimensions = dimensions
        self.shape = shape

    @abstractmethod
    def mix(
        self, projected: Tensor, gates: Tensor, weights: RecurrenceWeights, batch: Batch, cache: Tensor, out: Tensor
    ) -> None:
        """Take each sequence's state through its rows, as `state_table.py` describes, and write their outputs.

        A row of `projected` starts with [Q | K | V | z], each of them head after head. A row of `gates` ends with
        [b | a], or for Mamba with a, which it calls dt. So the two may be one tensor. Neither is changed.
        `out` is [rows, heads * value_size]. All three have the model's type, and padding rows are left alone.

        `cache` is the layer's part of the pool, and `batch` is its cache group's. A row that is not finite must spoil
        no row before it.
        """

    @abstractmethod
    def norm_groups(self, x: Tensor, gains: Tensor, epsilon: float) -> None:
        """Mamba's RMSNorm, in place, which follows `mix`. `gains` is float32 [groups, width], and covers a row of `x`.

        A group may span several ranks' heads, which are then gathered first.
        """
