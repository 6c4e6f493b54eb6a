"""Adapters' tables in Triton."""

import numpy as np
import triton
import triton.language as tl

from batonserve.kernels import draws
from batonserve.kernels.adapter_tables import TableKernels
from batonserve.kernels.backend import Backend
from batonserve.kernels.batch import Batch
from batonserve.kernels.gpu.launch import Launcher, await_inputs, card_of
from batonserve.kernels.tensor import Tensor

_RESULT_WORDS = tl.constexpr(draws.RESULT_WORDS)
_TILE = 1024


@triton.jit
def look_up(
    tables: tl.tensor,
    slots: tl.tensor,
    tokens: tl.tensor,
    results: tl.tensor,
    out: tl.tensor,
    STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """A negative token stands for one that the last step drew."""
    row = tl.program_id(0).to(tl.int64)
    slot = tl.load(slots + row).to(tl.int64)
    token = tl.load(tokens + row)
    await_inputs(CHAINED)
    token = tl.load(results + (-1 - token) * _RESULT_WORDS, token < 0, other=token).to(tl.int64)
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)
    wanted = columns < tl.where(slot >= 0, WIDTH, 0)
    values = tl.load(tables + slot * STRIDE + token * WIDTH + columns, wanted)
    tl.store(out + row * WIDTH + columns, values, wanted)


class TritonTables(TableKernels):
    def __init__(self, backend: Backend) -> None:
        self._launch = Launcher(backend, card_of(backend))

    def look_up(self, batch: Batch, results: Tensor, slots: Tensor, store: Tensor, out: Tensor) -> None:
        rows, width = out.shape
        grid = rows, triton.cdiv(width, _TILE)
        arguments = store, slots, batch.tokens, results, out, store.shape[1], width, _TILE
        self._launch.for_rows(rows)(look_up, grid, *arguments)

    def stack_shape(self, outputs: int, inputs: int) -> tuple[int, ...]:
        return outputs, inputs

    def lay_out(self, weight: np.ndarray) -> np.ndarray:
        return weight
