"""The norms of Q and K before RoPE: of each head, or of the whole projection."""

from dataclasses import dataclass

import numpy as np

from batonserve.kernels.tensor import Tensor
from batonserve.models.layers.context import Context
from batonserve.models.layers.linear import LoadedLinear
from batonserve.models.traits import Heads
from batonserve.models.weights import Parts


@dataclass(frozen=True)
class LoadedHeadNorm:
    """The kernel that rotates the heads applies these `head_gains`, if there are any."""

    head_gains: Tensor | None = None
    epsilon: float = 0.0

    def project(self, linear: LoadedLinear, x: Tensor, qkv: Tensor) -> None:
        linear.local(x, qkv)


@dataclass(frozen=True)
class HeadNorm:
    """An RMSNorm of each head, as in Qwen3. All of Q's heads have one gain, and all of K's another."""

    epsilon: float
    offset: bool = False
    """Its gains are stored less 1."""

    def load(self, context: Context, heads: Heads, order: np.ndarray) -> LoadedHeadNorm:
        """`order` is that in which the projection gives a head's values."""
        parts: Parts = {f"{context.prefix}.self_attn.{name}_norm.weight": (heads.size,) for name in "qk"}
        read = context.weights.read_offset_gains if self.offset else context.weights.read
        gains = read(parts, np.concatenate([order, heads.size + order]))
        return LoadedHeadNorm(gains.view((2, heads.size)), self.epsilon)
