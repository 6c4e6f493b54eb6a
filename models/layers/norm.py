"""The norms of a layer. One kernel adds the last update to the residual and normalises the sum."""

import math
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np

from batonserve.errors import BatonError
from batonserve.kernels.interface import UpdateNorm
from batonserve.kernels.tensor import Tensor
from batonserve.models.layers.context import Context, Rows, Workspace


class Update(NamedTuple):
    """What a part of a layer adds to the residual. A norm that follows the part is left to the kernel that adds."""

    values: Tensor
    norm: UpdateNorm | None


@dataclass(frozen=True)
class RMSNorm:
    name: str
    """Of its module within the layer."""
    epsilon: float
    offset: bool = False
    """Its gains are stored less 1, as Gemma's are."""
    bias: bool = False
    """Only for a norm before a part, or the final one."""
    subtracts_mean: ClassVar[bool] = False

    def __post_init__(self) -> None:
        if not 0 <= self.epsilon < math.inf:
            raise BatonError(f"In the model's config.json, the norms' epsilon cannot be {self.epsilon}.")

    def load(self, context: Context, scale: float = 1.0) -> "LoadedNorm":
        """What it gives is multiplied by `scale`."""
        read = context.weights.read_offset_gain if self.offset else context.weights.read_gain
        stem = f"{context.prefix}.{self.name}"
        hidden = context.workspace.hidden
        gain = read(f"{stem}.weight", hidden, scale)
        bias = context.weights.read_gain(f"{stem}.bias", hidden, scale) if self.bias else None
        return LoadedNorm(self, gain, bias, context.workspace)


@dataclass(frozen=True)
class LayerNorm(RMSNorm):
    subtracts_mean = True


class LoadedNorm:
    def __init__(self, norm: RMSNorm, gain: Tensor, bias: Tensor | None, workspace: Workspace) -> None:
        self._kernels = workspace.kernels
        self._gain = gain
        self._bias = bias
        self._centred = norm.subtracts_mean
        self._epsilon = norm.epsilon
        self.residual_epsilon = norm.epsilon / workspace.embedding_scale**2
        """In the residual's units."""
        self._share = workspace.update_share

    def of_residual(self, rows: Rows, update: Update | None, out: Tensor | None = None) -> Tensor:
        """Add the `update` to the residual, and give the norm of the sum, by default in `rows.normed`."""
        values, norm = update or (None, None)
        out = rows.normed if out is None else out
        self._kernels.add_norm(
            rows.residual, values, self._gain, self.residual_epsilon, out, self._share, self._centred, norm, self._bias
        )
        return out

    def of_update(self, values: Tensor, sum_scale: Tensor | None = None) -> Update:
        return Update(values, UpdateNorm(self._gain, self._epsilon, self._centred, sum_scale))

    def in_place(self, x: Tensor) -> None:
        self._kernels.add_norm(x, None, self._gain, self._epsilon, x, centred=self._centred, bias=self._bias)


class NoNorm:
    """Stands where a layer has none."""

    def __init__(self, workspace: Workspace) -> None:
        self._kernels = workspace.kernels
        self._share = workspace.update_share
        self._ones = workspace.once("ones", lambda: self._kernels.backend.upload(np.ones(workspace.hidden, np.float32)))

    def of_residual(self, rows: Rows, update: Update | None) -> Tensor:
        if update is not None:
            self.add(rows.residual, update, self._share)
        return rows.residual

    def of_update(self, values: Tensor, sum_scale: Tensor | None = None) -> Update:
        assert sum_scale is None, "a layer with an output_scalar has a norm after its feed-forward part"
        return Update(values, None)

    def add(self, total: Tensor, update: Update, share: float = 1.0) -> None:
        """The kernel that adds also normalises, and that result is dropped in `update`."""
        self._kernels.add_norm(total, update.values, self._ones, 1.0, update.values, share, update_norm=update.norm)
