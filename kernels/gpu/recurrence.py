"""Binds the recurrences' Triton kernels to their interface: grids, tiles and scratch memory."""

from dataclasses import astuple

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

_Shared = tuple[Tensor, ...]
"""The batch, the pool and the scratch memory that all three of the main kernels take."""
_SPARE_CHUNKS = 64
"""Programs of a mixed step beyond those that its prompts need."""
_CONVOLVE_WARPS = 2
_NORM_HEADS = 16
# These limits let a processor hold more programs. That gains a large decode step more than a few spills cost.
_CONVOLVE_REGISTERS = 96
_SOLVE_REGISTERS = 128
_SCAN_REGISTERS = 168


class TritonRecurrence(RecurrenceKernels):
    """A graph fixes its grids before the work is known, so programs may find several items in a list, or none."""

    def __init__(self, backend: Backend, dimensions: Dimensions, shape: StateShape) -> None:
        super().__init__(dimensions, shape)
        self._layout = layout = shape.layout(dimensions)
        self._launch = Launcher(backend, card_of(backend))
        slices = dimensions.kv_heads
        self._heads = slices * layout.heads
        self._channels = shape.channels(slices)
        self._pieces = 2 * slices * layout.key_heads + self._heads * layout.value_size // layout.piece
        _check(layout, dimensions.max_rows, self._channels + self._heads * (layout.value_size + shape.gates))
        # Triton takes no plain int for a tile's size.
        self._constants = {"SLICES": slices, "L": StateLayout(*map(tl.constexpr, astuple(layout)))}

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
        rows, width = projected.shape
        launch = self._launch.for_rows(rows)
        runs = min(rows, self.dimensions.max_seqs)
        chunks = rows // CHUNK + min(runs, _SPARE_CHUNKS) if batch.mixed else runs
        pool = cache.view((1,), self.dimensions.dtype)
        shared = batch.words, batch.tables, pool, self._checkpoints, self._convolved
        self._convolve(launch, chunks, projected, weights, shared)
        self._solve(launch, chunks, gates, weights, shared)
        self._scan(launch, runs, projected, gates, shared, out)
        if self.shape.rule == "delta":
            arguments = projected, batch.positions, weights.gain, weights.epsilon, out
            sizes = width, self._channels, self._heads, self.shape.value_size, _NORM_HEADS
            launch(norms.norm_and_gate, (rows, cdiv(self._heads, _NORM_HEADS)), *arguments, *sizes)

    def norm_groups(self, x: Tensor, gains: Tensor, epsilon: float) -> None:
        groups, width = gains.shape
        tile = next_power_of_2(width)
        launch = self._launch.for_rows(len(x))
        warps = min(16, max(1, tile // 512))
        launch(norms.norm_groups, (len(x) * groups,), x, gains, epsilon, groups, width, tile, num_warps=warps)

    def _convolve(
        self, launch: Launcher, chunks: int, projected: Tensor, weights: RecurrenceWeights, shared: _Shared
    ) -> None:
        arguments = projected, weights.convolution, weights.convolution_bias, *shared, self._spoiled, projected.shape[1]
        options = {"WARPS": _CONVOLVE_WARPS, "num_warps": _CONVOLVE_WARPS, "maxnreg": _CONVOLVE_REGISTERS}
        launch(convolve.convolve, (self._pieces, chunks), *arguments, **self._constants, **options)

    def _solve(self, launch: Launcher, chunks: int, gates: Tensor, weights: RecurrenceWeights, shared: _Shared) -> None:
        """Two heads together share their products, which saves a large step work and makes a small one wait longer."""
        together = 1 if launch.eager or self._layout.heads // self._layout.key_heads % 2 else 2
        steps = weights.rates, weights.step_bias, *map(float, weights.step_limits), weights.skip
        arguments = gates, *steps, *shared, self._spoiled, self._triangles, self._factors, gates.shape[1]
        options = {"TOGETHER": together, "num_warps": 1, "maxnreg": _SOLVE_REGISTERS}
        launch(solve.solve, (self._heads // together, chunks), *arguments, **self._constants, **options)

    def _scan(
        self, launch: Launcher, runs: int, projected: Tensor, gates: Tensor, shared: _Shared, out: Tensor
    ) -> None:
        """A warp has 16 of V's columns. Fetching the state early pays only while the kernel before still runs."""
        columns = min(self._layout.piece, 64)
        is_wide = self.dimensions.dtype == "float32" or self._layout.key_size > 128
        arguments = projected, gates, *shared, self._triangles, self._factors, out, projected.shape[1], gates.shape[1]
        launch(
            scan.scan,
            (self.dimensions.kv_heads + out.shape[1] // columns, runs),
            *arguments,
            **self._constants,
            DELTA=self.shape.rule == "delta",
            TILE=columns,
            STAGES=1 if self.dimensions.dtype == "float32" else 3,
            PREFETCH=launch.eager,
            num_warps=columns // 16,
            maxnreg=None if is_wide else _SCAN_REGISTERS,
        )


def _check(layout: StateLayout, rows: int, width: int) -> None:
    if rows * width >= 2**31:
        raise BatonError(f"This model's recurrent layers take a --max-num-batched-tokens below {2**31 // width}.")
    if layout.key_size not in (16, 32, 64, 128, 256):
        raise BatonError(f"The Triton kernels take recurrent keys of 16, 32, 64, 128 or 256, not {layout.key_size}.")
    if layout.value_size % 16 or layout.value_size > 512:
        raise BatonError(f"The Triton kernels take recurrent values of 16, 32, 48 up to 512, not {layout.value_size}.")
    if layout.page < max(layout.key_size, layout.piece):
        raise BatonError("A KV block is too small for a line of this model's state. Try a larger --block-size.")
