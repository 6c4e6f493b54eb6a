"""Binds the recurrences' Triton kernels to their interface: grids, tiles and scratch memory."""

from dataclasses import astuple, dataclass

import triton.language as tl
from triton import cdiv, next_power_of_2

from batonserve.errors import BatonError
from batonserve.kernels.backend import Backend
from batonserve.kernels.batch import CHUNK, Batch, most_chunks
from batonserve.kernels.gpu.launch import Launcher, card_of
from batonserve.kernels.gpu.recurrent import common, convolve, norms, scan, solve
from batonserve.kernels.interface import Dimensions
from batonserve.kernels.recurrence import RecurrenceKernels, RecurrenceWeights, StateShape
from batonserve.kernels.state_layout import StateLayout
from batonserve.kernels.tensor import DType, Tensor

_SPARE_CHUNKS = 64
"""Programs of a mixed step beyond those that its prompts need."""


@dataclass(frozen=True)
class RecurrenceTile:
    """None of these changes any bits."""

    convolve_warps: int
    together: int
    """Heads of one key head that a program solves."""
    columns: int
    """Of a head's V, that one program takes through the chunks."""
    scan_warps: int
    stages: int
    registers: int | None = None
    solve_registers: int | None = 128
    convolve_registers: int | None = None


class TritonRecurrence(RecurrenceKernels):
    def __init__(self, backend: Backend, dimensions: Dimensions, shape: StateShape) -> None:
        super().__init__(dimensions, shape)
        layout = shape.layout(dimensions)
        _check(layout)
        self._constants = StateLayout(*map(tl.constexpr, astuple(layout)))  # a kernel's shapes cannot be plain ints
        self._launch = Launcher(backend, card_of(backend))
        self._heads = dimensions.kv_heads * layout.heads

        self._key_heads = dimensions.kv_heads * layout.key_heads
        self._channels = shape.channels(dimensions.kv_heads)
        self._pieces = 2 * self._key_heads + self._heads * layout.value_size // layout.piece

        together = 1 if layout.heads // layout.key_heads % 2 else 2
        columns = min(layout.piece, 64)
        stages = 1 if dimensions.dtype == "float32" else 3
        self.tile = RecurrenceTile(2, together, columns, columns // 16, stages, 168)

        slots = most_chunks(dimensions.max_rows, dimensions.max_seqs) + dimensions.max_seqs
        operands: DType = "float32" if dimensions.dtype == "float32" else "bfloat16"
        self._checkpoints = backend.empty((dimensions.max_seqs,), "int32")
        self._convolved = backend.empty((slots, self._channels * CHUNK), operands)
        self._spoiled = backend.empty((slots, self._pieces), "int32")
        self._triangles = backend.empty((slots, self._heads, 2, CHUNK, CHUNK), operands)
        self._factors = backend.empty((slots, self._heads, common.FACTORS.value, CHUNK), "float32")

    def mix(
        self, projected: Tensor, gates: Tensor, weights: RecurrenceWeights, batch: Batch, cache: Tensor, out: Tensor
    ) -> None:
        """A graph fixes its grids before the work is known, so programs may find several items in a list, or none."""
        rows, width = projected.shape
        launch = self._launch.for_rows(rows)
        tile = self.tile
        slices = self.dimensions.kv_heads
        is_delta = self.shape.rule == "delta"
        runs = min(rows, self.dimensions.max_seqs)
        chunks = rows // CHUNK + min(runs, _SPARE_CHUNKS) if batch.mixed else runs
        pool = cache.view((1,), self.dimensions.dtype)
        shared = batch.words, batch.tables, pool, self._checkpoints, self._convolved
        solved = self._triangles, self._factors
        sizes = slices, self._constants

        inputs = projected, weights.convolution, weights.convolution_bias
        grid = self._pieces, chunks
        warps = tile.convolve_warps
        launch(
            convolve.convolve,
            grid,
            *inputs,
            *shared,
            self._spoiled,
            width,
            *sizes,
            warps,
            num_warps=warps,
            maxnreg=tile.convolve_registers,
        )

        steps = gates, weights.rates, weights.step_bias, *map(float, weights.step_limits), weights.skip
        grid = self._heads // tile.together, chunks
        launch(
            solve.solve,
            grid,
            *steps,
            *shared,
            self._spoiled,
            *solved,
            gates.shape[1],
            *sizes,
            tile.together,
            num_warps=1,
            maxnreg=tile.solve_registers,
        )

        arguments = projected, gates, *shared, *solved, out, width, gates.shape[1], is_delta, *sizes
        grid = slices + out.shape[1] // tile.columns, runs
        launch(
            scan.scan, grid, *arguments, tile.columns, tile.stages, num_warps=tile.scan_warps, maxnreg=tile.registers
        )

        if is_delta:
            norm = projected, batch.positions, weights.gain, weights.epsilon, out
            columns = width, self._channels, self._heads, self.shape.value_size
            launch(norms.norm_and_gate, (rows, cdiv(self._heads, 16)), *norm, *columns, TILE=16)

    def norm_groups(self, x: Tensor, gains: Tensor, epsilon: float) -> None:
        groups, width = gains.shape
        tile = next_power_of_2(width)
        launch = self._launch.for_rows(len(x))
        warps = min(16, max(1, tile // 512))
        launch(norms.norm_groups, (len(x) * groups,), x, gains, epsilon, groups, width, tile, num_warps=warps)


def _check(layout: StateLayout) -> None:
    if layout.key_size not in (16, 32, 64, 128, 256):
        raise BatonError(f"The Triton kernels take recurrent keys of 16, 32, 64, 128 or 256, not {layout.key_size}.")
    if layout.value_size % 16 or layout.value_size > 512:
        raise BatonError(f"The Triton kernels take recurrent values of 16, 32, 48 up to 512, not {layout.value_size}.")
    if layout.page < max(layout.key_size, layout.piece):
        raise BatonError("A KV block is too small for a line of this model's state. Try a larger --block-size.")
