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
    subtracts_mean: ClassVar[bool] = False

    def __post_init__(self) -> None:
        if not 0 <= self.epsilon < math.inf:
            raise BatonError(f"In the model's config.json, the norms' epsilon cannot be {self.epsilon}.")

    def load(self, context: Context, scale: float = 1.0) -> "LoadedNorm":
        """The gains are multiplied by `scale`."""
        read = context.weights.read_offset_gain if self.offset else context.weights.read_gain
        gain = read(f"{context.prefix}.{self.name}.weight", context.workspace.hidden, scale)
        return LoadedNorm(self, gain, context.workspace)


@dataclass(frozen=True)
class LayerNorm(RMSNorm):
    """Without a bias."""

    subtracts_mean = True


class LoadedNorm:
    def __init__(self, norm: RMSNorm, gain: Tensor, workspace: Workspace) -> None:
        self._kernels = workspace.kernels
        self._gain = gain
        self._centred = norm.subtracts_mean
        self._epsilon = norm.epsilon
        self.residual_epsilon = norm.epsilon / workspace.embedding_scale**2
        """In the residual's units."""
        self._share = workspace.update_share

    def of_residual(self, rows: Rows, update: Update | None) -> Tensor:
        """Add the `update` to the residual, and give the norm of the sum."""
        values, norm = update or (None, None)
        self._kernels.add_norm(
            rows.residual, values, self._gain, self.residual_epsilon, rows.normed, self._share, self._centred, norm
        )
        return rows.normed

    def of_update(self, rows: Rows) -> Update:
        return Update(rows.update, UpdateNorm(self._gain, self._epsilon, self._centred))


class NoNorm:
    """Stands where a layer has none."""

    def __init__(self, workspace: Workspace) -> None:
        self._kernels = workspace.kernels
        self._share = workspace.update_share
        self._ones = workspace.once("ones", lambda: self._kernels.backend.upload(np.ones(workspace.hidden, np.float32)))

    def of_residual(self, rows: Rows, update: Update | None) -> Tensor:
        """The kernel that adds also normalises, and that result is dropped in `update`."""
        if update is not None:
            values, norm = update
            self._kernels.add_norm(rows.residual, values, self._ones, 1.0, values, self._share, update_norm=norm)
        return rows.residual

    def of_update(self, rows: Rows) -> Update:
        return Update(rows.update, None)
