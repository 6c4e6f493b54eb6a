"""The tables by position that attention's layers share."""

from typing import Literal

import numpy as np

from batonserve.kernels.batch import Batch
from batonserve.kernels.tensor import Tensor
from batonserve.models.layers.context import Workspace
from batonserve.models.rope import Rope, query_scales, rotations


def rotation_table(workspace: Workspace, rope: Rope | None, size: int, padded: int, score_scale: float) -> Tensor:
    """It multiplies both Q and K, so it carries the root of the scores' scale. It also clears a head's padding."""

    def upload() -> Tensor:
        length = workspace.kernels.dimensions.max_length
        table = rotations(rope, size, length) * score_scale**0.5
        return workspace.kernels.backend.upload(pad_halves(table, padded, "constant"))

    return workspace.once((rope, size, padded, score_scale), upload)


def pad_halves(heads: np.ndarray, size: int, mode: Literal["constant", "edge"]) -> np.ndarray:
    """Widen each row to `size` by padding both its halves, so that the values that turn together stay paired."""
    halves = heads.reshape(len(heads), 2, -1)
    return np.pad(halves, ((0, 0), (0, 0), (0, size // 2 - halves.shape[2])), mode).reshape(len(heads), size)


class QueryGrowth:
    """Multiplies queries by `query_scales`. A context in which those are all 1 needs no kernel."""

    def __init__(self, workspace: Workspace, rope: Rope | None, beta: float) -> None:
        self._kernels = workspace.kernels
        self._scales: Tensor | None = None
        length = self._kernels.dimensions.max_length
        if rope and beta and length > rope.original_length:
            upload = self._kernels.backend.upload
            self._scales = workspace.once((rope, beta), lambda: upload(query_scales(rope, beta, length)))

    def __call__(self, x: Tensor, columns: int, batch: Batch) -> None:
        if self._scales is not None:
            self._kernels.scale_by_position(x, columns, self._scales, batch.positions)
