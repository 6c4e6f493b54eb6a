"""Sparse attention on the CPU: the indexer's keys, their scores, and the choice among them."""

import numpy as np
from numba import prange

from batonserve.kernels.backend import Backend
from batonserve.kernels.batch import Batch
from batonserve.kernels.cpu import latent, rowwise
from batonserve.kernels.cpu.lanes import compiled, compiled_parallel, dot, fma
from batonserve.kernels.cpu.packed import round_run
from batonserve.kernels.interface import Dimensions
from batonserve.kernels.sparse import SparseKernels
from batonserve.kernels.tensor import Tensor, convert


@compiled
def _rotate(x: np.ndarray, rotations: np.ndarray) -> None:
    """The start of each head of [rows, heads, size], in place. `rotations` has each row's own."""
    rows, heads, size = x.shape
    for head in range(rows * heads):
        latent.turn_pairs(x, head * size, rotations[head // heads], x, head * size)


@compiled_parallel
def _score(query: np.ndarray, weights: np.ndarray, cache: np.ndarray, keys_at: np.ndarray, scores: np.ndarray) -> None:
    heads, size = query.shape
    for key in prange(len(scores)):
        score = np.float32(0)
        for head in range(heads):
            score = fma(weights[head], max(dot(query, head * size, cache, keys_at[key], size), np.float32(0)), score)
        scores[key] = score


class CpuSparse(SparseKernels):
    def __init__(self, backend: Backend, dimensions: Dimensions, top_k: int, threads: int) -> None:
        super().__init__(backend, dimensions, top_k)
        self._threads = threads

    def store(
        self,
        queries: Tensor,
        projected: Tensor,
        gain: Tensor,
        bias: Tensor,
        epsilon: float,
        rotations: Tensor,
        batch: Batch,
        cache: Tensor,
    ) -> None:
        size = self.dimensions.index_size
        positions = batch.positions.array
        angles = rotations.array[positions]
        keys = projected.array[:, :size].copy()
        gains, shifts = (convert(vector.array, "float32") for vector in (gain, bias))
        rowwise.add_norm(keys, keys[:0], gains, epsilon, keys, 1.0, True, 1.0, shifts)
        _rotate(keys.reshape(len(keys), 1, size), angles)
        _rotate(queries.array, angles)

        live = positions >= 0
        rounded = convert(keys[live], self.dimensions.dtype)
        blocks, offsets = self._locate(batch, live, positions[live])
        keys_at = self._keys_at(blocks, offsets)
        flat = cache.array.reshape(-1)
        if not self.dimensions.kv_codes:
            flat[keys_at[:, None] + np.arange(size)] = rounded
            return
        codes = flat.view(np.uint8)
        pairs = zip(convert(rounded, "float32"), keys_at, strict=True)
        steps = [round_run(key, codes[at : at + size], cache.dtype == "float8") for key, at in pairs]
        self._scales(cache)[self._scales_at(blocks, offsets)] = steps

    def choose(self, queries: Tensor, projected: Tensor, batch: Batch, cache: Tensor) -> None:
        weights = projected.array[:, self.dimensions.index_size :]
        for row, position in enumerate(batch.positions.array):
            blocks, offsets = self._locate(batch, row, np.arange(position + 1))
            slots = blocks * cache.shape[3] + offsets
            if len(slots) > self.top_k:
                scores = np.empty(len(slots), np.float32)
                _score(queries.array[row], weights[row], cache.array, self._keys_at(blocks, offsets), scores)
                if self.dimensions.kv_codes:
                    scores *= self._scales(cache)[self._scales_at(blocks, offsets)]
                slots = slots[np.sort(np.argsort(-scores, kind="stable")[: self.top_k])]
            self.chosen.array[row, : len(slots)] = slots

    def attention(self, queries: Tensor, cache: Tensor, batch: Batch, out: Tensor, scale: float) -> None:
        paging = batch.positions.array, batch.tables.array, batch.words.array
        rule = self.dimensions.block_size, np.float32(scale), self._threads, self.chosen.array
        latent.attention(queries.array, cache.array, self._scales(cache), *paging, out.array, *rule)

    def _locate(self, batch: Batch, rows: np.ndarray | int, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The blocks of these positions in the rows' sequences, and the offsets in them."""
        indices, offsets = np.divmod(positions, self.dimensions.block_size)
        return batch.words.array[batch.tables.array[rows] + indices].astype(np.int64), offsets

    def _keys_at(self, blocks: np.ndarray, offsets: np.ndarray) -> np.ndarray:
        """In the flat cache."""
        return blocks * self.block_span + self.dimensions.index_keys_at + offsets * self.dimensions.index_size

    def _scales_at(self, blocks: np.ndarray, offsets: np.ndarray) -> np.ndarray:
        """In `_scales`. They end where the keys start."""
        return (blocks * self.block_span + self.dimensions.index_keys_at) // 4 - self.dimensions.block_size + offsets

    def _scales(self, cache: Tensor) -> np.ndarray:
        """A quantised cache, read as flat float32."""
        return cache.array.reshape(-1).view(np.float32) if self.dimensions.kv_codes else np.empty(0, np.float32)
