"""Adapters' tables on the CPU."""

import numpy as np

from batonserve.kernels.adapter_tables import TableKernels
from batonserve.kernels.batch import Batch
from batonserve.kernels.cpu.lanes import LANES
from batonserve.kernels.cpu.matmul import in_panels
from batonserve.kernels.draws import TOKEN
from batonserve.kernels.tensor import Tensor


class CpuTables(TableKernels):
    def look_up(self, batch: Batch, results: Tensor, slots: Tensor, store: Tensor, out: Tensor) -> None:
        rows = np.flatnonzero(slots.array >= 0)
        tokens = batch.tokens.array[rows].astype(np.int64)
        drawn = tokens < 0
        tokens[drawn] = results.array[-1 - tokens[drawn], TOKEN]
        width = out.shape[1]
        out.array[rows] = store.array[slots.array[rows, None], tokens[:, None] * width + np.arange(width)]

    def stack_shape(self, outputs: int, inputs: int) -> tuple[int, ...]:
        pairs = -(-outputs // (2 * LANES))
        return 2 * pairs, inputs, LANES

    def lay_out(self, weight: np.ndarray) -> np.ndarray:
        return in_panels(weight)
