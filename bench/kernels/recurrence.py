"""The cases of `baton bench kernels` for a recurrent layer: its convolution, its recurrence, its gate and its norm."""

from typing import Any

import numpy as np

from batonserve.bench.kernels.inputs import COLD_BYTES
from batonserve.bench.kernels.limits import Ceilings, graph_seconds
from batonserve.kernels.batch import CHUNK, Batch
from batonserve.kernels.interface import Kernels
from batonserve.kernels.recurrence import RecurrenceWeights, StateShape
from batonserve.kernels.recurrence_sets import recurrence_kernels
from batonserve.kernels.state_table import pack_state_table
from batonserve.kernels.tensor import Tensor

STEPS = (4, 2048), (1, 2048), (1, 1), (16, 1), (64, 1), (256, 1)
"""Sequences, and the tokens of each that the step has."""
_CYCLE = 4 * CHUNK
"""A decoding row's cost depends on its place in its chunk. Sequences go through so many positions, and start again."""
_MOST_LAYERS = 24


class RecurrenceCase:
    """Steps of one size, through enough layers' states that none is still in L2 when its turn comes again."""

    def __init__(self, kernels: Kernels, shape: StateShape, sequences: int, count: int) -> None:
        backend = kernels.backend
        dimensions = kernels.dimensions
        self.recurrence = recurrence_kernels(kernels, shape)
        self._kernels = kernels
        self._is_mamba = shape.rule == "mamba"

        def floats(*size: int, value: float = 1.0) -> Tensor:
            return backend.upload(np.full(size, value, np.float32))

        channels = shape.channels(shape.kv_heads)
        width = shape.heads * shape.value_size
        rows = sequences * count
        self.projected = kernels.normal((rows, channels + width + shape.gates * shape.heads), 0, 1.0)
        self.out = backend.zeros((rows, width), dimensions.dtype)
        self._gains = floats(shape.key_heads, width // shape.key_heads)
        self._weights = RecurrenceWeights(
            convolution=kernels.normal((shape.taps, channels), 1, 0.5),
            convolution_bias=kernels.normal((channels,), 2, 0.5) if self._is_mamba else None,
            rates=floats(shape.heads, value=0.1),
            step_bias=floats(shape.heads),
            skip=floats(shape.heads) if self._is_mamba else None,
            gain=None if self._is_mamba else floats(shape.value_size),
            epsilon=1e-6,
        )

        # Each step reads or writes half of a state's bytes. Once in a chunk, a decoding row moves three halves more.
        half = 2 * sequences * width * shape.key_size
        self.bytes = self.projected.nbytes + self.out.nbytes + (2 * half if count > 1 else half + 3 * half / CHUNK)
        self.operations = (4 if self._is_mamba else 6) * rows * width * shape.key_size
        layers = min(int(COLD_BYTES // self.bytes) + 1, _MOST_LAYERS)
        blocks = sequences * shape.blocks(dimensions)
        self._caches = [backend.zeros((blocks, *dimensions.block_shape), dimensions.kv_dtype) for _ in range(layers)]
        owns = np.split(np.random.default_rng(0).permutation(blocks), sequences)
        self._tables = [pack_state_table(own.tolist()) for own in owns for _ in range(kernels.layout.groups)]
        if count > 1:
            self._batches = [self._batch(np.zeros(sequences, np.int64), count)] * 4
        else:
            self._batches = [self._batch((np.arange(sequences) + step) % _CYCLE, 1) for step in range(_CYCLE)]
            for step in range(_CYCLE):  # each sequence waits at position 0 until it must leave to reach its place
                starts = np.maximum(np.arange(sequences) % _CYCLE + step - _CYCLE, 0)
                self._step(self._batch(starts, 1))
        self.calls = len(self._batches) * layers

    def run(self) -> None:
        for batch in self._batches:
            self._step(batch)

    def _step(self, batch: Batch) -> None:
        for cache in self._caches:
            self.recurrence.mix(self.projected, self.projected, self._weights, batch, cache, self.out)
            if self._is_mamba:
                self.recurrence.norm_groups(self.out, self._gains, 1e-6)

    def _batch(self, starts: np.ndarray, count: int) -> Batch:
        layout = self._kernels.layout
        rows = len(starts) * count
        words = np.zeros(layout.words, np.int32)
        layout.pack_rows(words, rows, [0] * rows, starts, np.full(len(starts), count), self._tables)
        return layout.batch(self._kernels.backend.upload(words), rows, count > 1)


def time_recurrence(kernels: Kernels, shape: StateShape, ceilings: Ceilings) -> list[dict[str, Any]]:
    """Rows of the suite's report. torch has no such kernel to stand beside them."""
    results: list[dict[str, Any]] = []
    for sequences, count in STEPS:
        case = RecurrenceCase(kernels, shape, sequences, count)
        seconds = graph_seconds(kernels.backend, case.run) / case.calls
        results.append(
            {
                "kernel": "delta rule" if shape.rule == "delta" else "Mamba-2",
                "size": f"{sequences} × {count}",
                "seconds": seconds,
                "torch_seconds": {},
                "operations_per_second": case.operations / seconds,
                "bytes_per_second": case.bytes / seconds,
                "share_of_limit": case.bytes / ceilings.bytes_per_second / seconds,
            }
        )
    return results
