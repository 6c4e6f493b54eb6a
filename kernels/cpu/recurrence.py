"""The recurrences on the CPU, token by token. Prefill and decode are the same loop.

The checkpoint follows every row that is not drafted. A slice has its matrices and its position, and the inputs of the
tokens around it: those that the convolution still reads, and the drafted ones.
"""

import numpy as np
from numba import prange

from batonserve.kernels.batch import RUN_COUNT, RUN_WORDS, RUNS_AT, Batch
from batonserve.kernels.cpu import rowwise
from batonserve.kernels.cpu.lanes import compiled, compiled_parallel, dot, exp, fma, get, put
from batonserve.kernels.interface import Dimensions
from batonserve.kernels.recurrence import LENGTH_EPSILON, RecurrenceKernels, RecurrenceWeights, StateShape
from batonserve.kernels.state_table import MOST_DRAFTED, OWN_AT, SNAPSHOT_POSITION
from batonserve.kernels.tensor import NUMPY_TYPES, Tensor, as_bytes, convert

_NONE = np.empty(0, np.float32)


@compiled
def _silu(x: np.float32) -> np.float32:
    return x / (np.float32(1) + exp(-x))


@compiled_parallel
def _convolve(inputs: np.ndarray, taps: np.ndarray, bias: np.ndarray) -> np.ndarray:
    """`inputs` starts with the rows that only the convolution reads. `bias` may be empty."""
    count, channels = taps.shape
    out = np.zeros((len(inputs) - count + 1, channels), np.float32)
    for index in prange(len(out)):
        row = np.int64(index)
        for i in range(bias.size):
            out[row, i] = get(bias, i)
        for tap in range(count):
            at = (row + tap) * inputs.shape[1]
            for i in range(channels):
                out[row, i] = fma(get(inputs, at + i), get(taps, tap * channels + i), out[row, i])
        for i in range(channels):
            out[row, i] = _silu(out[row, i])
    return out


@compiled
def _scale_lengths(rows: np.ndarray, key_heads: int, size: int) -> None:
    for row in rows:
        for head in range(2 * key_heads):
            at = head * size
            length = np.float32(size**-0.5 if head < key_heads else 1)
            row[at : at + size] *= length / np.sqrt(dot(row, at, row, at, size) + np.float32(LENGTH_EPSILON))


@compiled
def _step_gates(gates: np.ndarray, rates: np.ndarray, bias: np.ndarray, least: float, most: float) -> np.ndarray:
    """[rows, heads, 2]: by how much the state fades, and how strongly the token is written to it."""
    heads = len(rates)
    out = np.empty((len(gates), heads, 2), np.float32)
    for row in range(len(gates)):
        for head in range(heads):
            x = np.float64(gates[row, head - heads] + bias[head])
            step = x if x > 30 else np.log1p(np.exp(x))
            step = most if step > most else least if step < least else step
            out[row, head, 0] = np.exp(-rates[head] * step)
            out[row, head, 1] = 1 / (1 + np.exp(-gates[row, head])) if gates.shape[1] > heads else step
    return out


@compiled_parallel
def _advance(matrices: np.ndarray, rows: np.ndarray, gates: np.ndarray, skip: np.ndarray, out: np.ndarray) -> None:
    """`matrices` is [heads, value_size, key_size], and `rows` are [Q | K | V]. Only Mamba has a `skip`."""
    heads, value_size, key_size = matrices.shape
    keys_at = (rows.shape[1] - heads * value_size) // 2
    sharing = heads * key_size // keys_at
    for index in prange(heads):
        head = np.int64(index)
        query_at = head // sharing * key_size
        for row in range(len(rows)):
            token = rows[row]
            key = token[keys_at + query_at :]
            fade, strength = gates[row, head, 0], gates[row, head, 1]
            for column in range(value_size):
                line = matrices[head, column]
                value = token[2 * keys_at + head * value_size + column]
                news = value if skip.size else value - fade * dot(line, 0, key, 0, key_size)
                news *= strength
                for i in range(key_size):
                    line[i] = fma(news, key[i], fade * line[i])
                result = dot(line, 0, token, query_at, key_size)
                out[row, head * value_size + column] = fma(skip[head], value, result) if skip.size else result


@compiled
def _gate(
    mixed: np.ndarray, projected: np.ndarray, z_at: int, gain: np.ndarray, epsilon: float, out: np.ndarray
) -> None:
    """Without a `gain` there is no norm."""
    rows, width = mixed.shape
    size = gain.size or width
    for row in range(rows):
        for first in range(0, width, size):
            at = row * width + first
            scale = rowwise.inverse_rms(mixed, at, size, epsilon) if gain.size else np.float32(1)
            for i in range(size):
                value = get(mixed, at + i) * scale * gain[i] if gain.size else get(mixed, at + i)
                put(out, at + i, value * _silu(get(projected, row * projected.shape[1] + z_at + first + i)))


class CpuRecurrence(RecurrenceKernels):
    def __init__(self, dimensions: Dimensions, shape: StateShape) -> None:
        super().__init__(dimensions, shape)
        slices = dimensions.kv_heads
        self._blocks = shape.blocks(dimensions)
        self._channels = shape.channels(slices)
        self._heads = slices * shape.slice_heads
        self._type = NUMPY_TYPES[dimensions.dtype]

        # An input is [Q | K | V | gates], and each part of it is divided among the slices.
        keys = shape.slice_key_heads * shape.key_size
        widths = [keys, keys, shape.slice_heads * shape.value_size, *[shape.slice_heads] * shape.gates]
        parts = np.split(np.arange(slices * sum(widths)), slices * np.cumsum(widths[:-1]))
        self._slice_columns = np.hstack([part.reshape(slices, -1) for part in parts])
        self._slice = np.dtype(
            [
                ("matrices", np.float32, (shape.slice_heads, shape.value_size, shape.key_size)),
                ("position", np.int32),
                ("inputs", self._type, (shape.taps - 1 + MOST_DRAFTED, sum(widths))),
            ]
        )

    def mix(
        self, projected: Tensor, gates: Tensor, weights: RecurrenceWeights, batch: Batch, cache: Tensor, out: Tensor
    ) -> None:
        words = batch.words.array
        pool = as_bytes(cache).array
        pages = pool.reshape(*pool.shape[:3], -1).transpose(2, 0, 1, 3)
        runs = words[words[RUNS_AT] :][: words[RUN_COUNT] * RUN_WORDS].reshape(-1, RUN_WORDS)
        gates_at = gates.shape[1] - self.shape.gates * self._heads
        gain = weights.gain.array if weights.gain else _NONE
        for first_row, start, settled, stop, _ in runs.tolist():
            rows = slice(first_row, first_row + stop - start)
            inputs = np.hstack([projected.array[rows, : self._channels], gates.array[rows, gates_at:]])
            mixed = self._run(inputs, weights, pages, words[batch.tables.array[first_row] :], start, settled)
            _gate(mixed, projected.array[rows], self._channels, gain, weights.epsilon, out.array[rows])

    def norm_groups(self, x: Tensor, gains: Tensor, epsilon: float) -> None:
        rowwise.norm_heads(x.array, gains.array, epsilon, False)

    def _run(
        self,
        inputs: np.ndarray,
        weights: RecurrenceWeights,
        pages: np.ndarray,
        table: np.ndarray,
        start: int,
        settled: int,
    ) -> np.ndarray:
        """Take one sequence through its new `inputs`, and give their outputs before the gate."""
        own, source, snapshot = table[OWN_AT : OWN_AT + 3 * self._blocks].reshape(3, -1)
        matrices, checkpoint, earlier = self._read(pages, source, start)
        inputs = np.vstack([earlier, inputs])
        rows, gates = self._activate(inputs, weights)
        history = self.shape.taps - 1
        skip = weights.skip.array if weights.skip else _NONE
        mixed = np.empty((len(rows), self._heads * self.shape.value_size), np.float32)

        done = 0
        if snapshot_position := int(table[SNAPSHOT_POSITION]):
            done = snapshot_position - checkpoint
            _advance(matrices, rows[:done], gates[:done], skip, mixed[:done])
            self._write(pages, snapshot, matrices, snapshot_position, inputs[done : done + history])
        kept = settled - checkpoint
        _advance(matrices, rows[done:kept], gates[done:kept], skip, mixed[done:kept])
        self._write(pages, own, matrices, settled, inputs[kept:])
        if kept < len(rows):
            _advance(matrices, rows[kept:], gates[kept:], skip, mixed[kept:])
        return mixed[start - checkpoint :]

    def _activate(self, inputs: np.ndarray, weights: RecurrenceWeights) -> tuple[np.ndarray, np.ndarray]:
        shape = self.shape
        bias = weights.convolution_bias.array if weights.convolution_bias else np.empty(0, self._type)
        rows = _convolve(inputs, weights.convolution.array, bias)
        if shape.rule == "delta":
            _scale_lengths(rows, self.dimensions.kv_heads * shape.slice_key_heads, shape.key_size)
        gates = convert(inputs[shape.taps - 1 :, self._channels :].copy(), "float32")
        return rows, _step_gates(gates, weights.rates.array, weights.step_bias.array, *weights.step_limits)

    def _read(self, pages: np.ndarray, blocks: np.ndarray, start: int) -> tuple[np.ndarray, int, np.ndarray]:
        """The checkpoint's matrices and position, and the inputs before `start` that are needed to go on from it."""
        if start:
            stored = pages[:, blocks].reshape(len(pages), -1)[:, : self._slice.itemsize]
            slices = stored.view(self._slice)[:, 0]
        else:
            slices = np.zeros(len(pages), self._slice)
        checkpoint = int(slices["position"][0])
        count = self.shape.taps - 1 + start - checkpoint
        inputs = np.empty((count, self._slice_columns.size), self._type)
        inputs[:, self._slice_columns] = slices["inputs"][:, :count].swapaxes(0, 1)
        return np.concatenate(slices["matrices"]), checkpoint, inputs

    def _write(
        self, pages: np.ndarray, blocks: np.ndarray, matrices: np.ndarray, position: int, inputs: np.ndarray
    ) -> None:
        stored = np.zeros((len(pages), len(blocks), *pages.shape[2:]), np.uint8)
        slices = stored.reshape(len(pages), -1)[:, : self._slice.itemsize].view(self._slice)[:, 0]
        slices["matrices"] = matrices.reshape(slices["matrices"].shape)
        slices["position"] = position
        slices["inputs"][:, : len(inputs)] = inputs[:, self._slice_columns].swapaxes(0, 1)
        pages[:, blocks] = stored
