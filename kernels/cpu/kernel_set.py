"""Binds the compiled CPU loops to the kernel interface."""

import numba
import numpy as np

from batonserve.errors import BatonError
from batonserve.kernels.backend import Backend
from batonserve.kernels.batch import Batch, Draws, Turns
from batonserve.kernels.cpu import (
    attention,
    editing,
    experts,
    latent,
    low_rank,
    matmul,
    packed,
    rowwise,
    sampling,
    scoring,
)
from batonserve.kernels.edits import Edits
from batonserve.kernels.experts import SWIGLU, Gating, Groups, Routing
from batonserve.kernels.interface import Dimensions, Kernels, Matrix, UpdateNorm, Upload
from batonserve.kernels.low_rank import LowRank
from batonserve.kernels.packing import SPAN, Packed, Packing, padded
from batonserve.kernels.tensor import NUMPY_TYPES, Tensor, as_bytes, convert


class CpuKernels(Kernels):
    name = "cpu"
    keeps_weights = False

    def __init__(self, backend: Backend, dimensions: Dimensions, threads: int | None = None) -> None:
        if dimensions.dtype == "float16":
            raise BatonError("The CPU kernels take --dtype float32 or bfloat16, not float16.")
        super().__init__(backend, dimensions)
        self.layout = dimensions.layout(tile_tokens=dimensions.max_rows, segment=dimensions.max_length)
        self.threads = min(threads or numba.config.NUMBA_NUM_THREADS, numba.config.NUMBA_NUM_THREADS)
        self._no_vector = np.empty(0, NUMPY_TYPES[dimensions.dtype])
        self._no_rows = self._no_vector.reshape(0, 0)
        self._no_scales = np.empty(0, np.float32)

    def matrix(self, weight: Tensor, bias: Tensor | None = None) -> Matrix:
        outputs, inputs = weight.shape[-2:]
        return Matrix(self.backend.upload(matmul.to_panels(weight.array)), outputs, inputs, bias)

    def packed_matrix(self, weight: Packed, experts: int, upload: Upload) -> Matrix:
        def panels(array: np.ndarray | None) -> Tensor:
            array = np.empty((len(weight), 0), np.float32) if array is None else array
            return Tensor.over(matmul.in_panels(array.reshape(experts, outputs, array.shape[1])))

        outputs = len(weight) // experts
        bias = np.empty((experts, 0), np.float32) if weight.bias is None else weight.bias.reshape(experts, -1)
        inputs = (None if array is None else upload(array) for array in (weight.order, weight.smoothing))
        scales = panels(weight.whole_scales())
        packing = Packing(weight.scheme, scales, panels(weight.zeros), panels(weight.lines), *inputs)
        return Matrix(panels(weight.dense_codes().view(np.uint8)), outputs, weight.inputs, Tensor.over(bias), packing)

    def normal(self, shape: tuple[int, ...], key: int, deviation: float) -> Tensor:
        out = self.backend.empty(shape, self.dimensions.dtype)
        sampling.normal(out.array.reshape(-1), key, deviation)
        return out

    def embed(self, batch: Batch, results: Tensor, table: Matrix, out: Tensor) -> None:
        numba.set_num_threads(self.threads)  # numba keeps this per calling thread, and every step starts here
        matmul.embed(batch.tokens.array, results.array, table.data.array, out.array)

    def gather(self, x: Tensor, rows: Tensor, out: Tensor) -> None:
        np.take(x.array, rows.array, axis=0, out=out.array)

    def overlay(self, x: Tensor, rows: Tensor, out: Tensor) -> None:
        wanted = rows.array >= 0
        out.array[wanted] = x.array[rows.array[wanted]]

    def join_columns(self, parts: Tensor, out: Tensor) -> None:
        out.array[...] = np.hstack(list(parts.array))[:, : out.shape[1]]

    def add_norm(
        self,
        residual: Tensor,
        update: Tensor | None,
        gain: Tensor,
        epsilon: float,
        out: Tensor,
        share: float = 1.0,
        centred: bool = False,
        update_norm: UpdateNorm | None = None,
        bias: Tensor | None = None,
    ) -> None:
        if update is not None and update_norm:
            self.add_norm(update, None, update_norm.gain, update_norm.epsilon, update, centred=update_norm.centred)
        added = self._no_rows if update is None else update.array
        sum_scale = float(update_norm.sum_scale.array[0]) if update_norm and update_norm.sum_scale else 1.0
        shift = self._no_vector if bias is None else bias.array
        rowwise.add_norm(residual.array, added, gain.array, epsilon, out.array, share, centred, sum_scale, shift)

    def norm_leading(self, x: Tensor, gain: Tensor, epsilon: float, out: Tensor) -> None:
        self.add_norm(Tensor.over(x.array[:, : len(gain)]), None, gain, epsilon, out)

    def norm_heads(self, x: Tensor, gains: Tensor, epsilon: float, centred: bool) -> None:
        rowwise.norm_heads(x.array, gains.array, epsilon, centred)

    def linear(self, x: Tensor, weight: Matrix, out: Tensor) -> None:
        if weight.packing:
            return self._packed_linear(x.array, weight, np.array([len(x)], np.int32), out.array)
        bias = self._no_vector if weight.bias is None else weight.bias.array
        matmul.linear(convert(x.array, "float32"), weight.data.array, bias, out.array, self.threads)

    def linear_by_head(self, x: Tensor, weight: Matrix, out: Tensor) -> None:
        """A head is an expert that has every row."""
        rows, heads, _ = x.shape
        inputs = x.array[:, :, : weight.inputs].swapaxes(0, 1).reshape(-1, weight.inputs)
        product = np.empty((heads * rows, weight.outputs), out.array.dtype)
        self._plain_grouped_linear(np.ascontiguousarray(inputs), weight, np.full(heads, rows, np.int32), product)
        out.array[:, :, : weight.outputs] = product.reshape(heads, rows, -1).swapaxes(0, 1)

    def swiglu(self, gate_up: Tensor, out: Tensor, gelu: bool = False) -> None:
        rowwise.swiglu(gate_up.array, out.array, gelu)

    def cap(self, x: Tensor, limit: float) -> None:
        rowwise.cap(x.array, limit)

    def clip(self, x: Tensor, limit: float) -> None:
        rowwise.clip(x.array, np.float32(limit))

    def gelu(self, x: Tensor) -> None:
        rowwise.exact_gelu(x.array)

    def squared_relu(self, x: Tensor) -> None:
        rowwise.squared_relu(x.array)

    def sigmoid_gate(self, x: Tensor, gates: Tensor, first: int) -> None:
        rowwise.sigmoid_gate(x.array, gates.array, first)

    def scale_by_position(self, x: Tensor, columns: int, scales: Tensor, positions: Tensor) -> None:
        rowwise.scale_by_position(x.array, columns, scales.array, positions.array)

    def add_low_rank(self, x: Tensor, weights: LowRank, groups: Groups, out: Tensor) -> None:
        factors = weights.store.array, weights.down_at, weights.up_at, weights.rank
        edges = np.cumsum([0, *weights.widths])
        lists = groups.counts.array, groups.order.array
        low_rank.add_low_rank(x.array, *factors, edges, weights.columns.array, *lists, out.array)

    def route(
        self,
        logits: Tensor,
        bias: Tensor | None,
        positions: Tensor | None,
        rule: Routing,
        choices: Tensor,
        weights: Tensor,
        scales: Tensor | None = None,
        groups: Groups | None = None,
    ) -> None:
        by_expert = (self._no_scales if each is None else each.array for each in (bias, scales))
        places = np.empty(0, np.int32) if positions is None else positions.array
        floor = -1.0 if rule.floor is None else rule.floor
        options = rule.experts, rule.top_k, floor, rule.gated, rule.sigmoid, tuple(rule.limit)
        experts.route(logits.array, *by_expert, places, *options, choices.array, weights.array)
        if groups:
            self.group(choices, groups)

    def group(self, choices: Tensor, groups: Groups) -> None:
        experts.group(choices.array.ravel(), groups.first, groups.stride, groups.counts.array, groups.order.array)

    def grouped_linear(self, x: Tensor, weight: Matrix, groups: Groups, out: Tensor, gating: Gating = SWIGLU) -> None:
        if weight.later:
            groups, later_groups = groups.split(weight.later.first)
            self.grouped_linear(x, weight.later.matrix, later_groups, out, gating)
        counts, order = groups.counts.array, groups.order.array[:, : len(out)]
        slots, outputs = order[np.arange(len(out)) < counts[:, None]], out.shape[-1]
        inputs = x.array.reshape(-1, weight.inputs)[slots // (out.shape[1] if len(x.shape) == 2 else 1)]
        product = np.empty((len(slots), weight.outputs), out.array.dtype)
        if weight.packing:
            self._packed_linear(inputs, weight, counts, product)
        else:
            self._plain_grouped_linear(inputs, weight, counts, product)
        if outputs != weight.outputs:
            whole, product = product, np.empty((len(slots), outputs), product.dtype)
            if gating.limit:
                rowwise.clamped_swiglu(whole, product, np.float32(gating.limit), np.float32(gating.alpha))
            else:
                rowwise.swiglu(whole, product, gating.gelu)
        out.array.reshape(-1, outputs)[slots] = product

    def combine(self, parts: Tensor, choices: Tensor, weights: Tensor, out: Tensor) -> None:
        experts.combine(parts.array, choices.array, weights.array, out.array)

    def store_choices(self, choices: Tensor, top_k: int, batch: Batch, cache: Tensor, at: int, width: int = 1) -> None:
        plane, first = divmod(at, as_bytes(cache).shape[-1])
        target = as_bytes(cache).array[:, plane, :, : self.dimensions.block_size, first : first + top_k * width]
        experts.store_choices(choices.array[:, :top_k].astype(f"<u{width}").view(np.uint8), *_paging(batch), target)

    def rope_store(
        self,
        qkv: Tensor,
        gains: Tensor | None,
        epsilon: float,
        rotations: Tensor,
        batch: Batch,
        cache: Tensor,
        turns: Turns | None = None,
    ) -> None:
        normalising = self._no_rows if gains is None else gains.array
        places = turns.places.array[np.tile(turns.axes.array, 2), : len(qkv)].T if turns else None
        angles = (
            rotations.array[batch.positions.array]
            if places is None
            else np.take_along_axis(rotations.array, places, 0).copy()
        )
        arguments = qkv.array, normalising, epsilon, angles, *_paging(batch)
        if not self.dimensions.kv_codes:
            return rowwise.rope_store(*arguments, cache.array, self.dimensions.heads)
        (blocks, _, kv_heads, _, size), block_size = cache.shape, self.dimensions.block_size
        no_cache = self._no_vector.reshape(0, 2, kv_heads, block_size, size)
        rowwise.rope_store(*arguments, no_cache, self.dimensions.heads)
        heads = np.ascontiguousarray(convert(qkv.array.reshape(len(qkv), -1, size)[:, -2 * kv_heads :], "float32"))
        stored = as_bytes(cache).array.reshape(blocks, 2 * kv_heads, -1)
        packed.store_codes(heads, *_paging(batch), stored, block_size, cache.dtype == "float8")

    def attention(
        self,
        qkv: Tensor,
        cache: Tensor,
        batch: Batch,
        out: Tensor,
        window: int = 0,
        cap: float = 0.0,
        sinks: Tensor | None = None,
        copies: int = 1,
    ) -> None:
        rule = self.dimensions.block_size, window, float(cap), self._no_scales if sinks is None else sinks.array
        scales = self._cache_scales(cache)
        horizons = None if batch.horizons is None else batch.horizons.array
        attention.attention(qkv.array, cache.array, scales, *_paging(batch), out.array, *rule, self.threads, horizons)

    def latent_store(
        self,
        projected: Tensor,
        compressed: Tensor,
        gain: Tensor,
        epsilon: float,
        rotations: Tensor,
        absorber: Matrix,
        batch: Batch,
        cache: Tensor,
        queries: Tensor,
    ) -> None:
        positions, tables, words = _paging(batch)
        block_size = self.dimensions.block_size
        rows, heads, key_size = queries.shape
        head_size = absorber.inputs + rotations.shape[1]
        by_head = Tensor.over(projected.array[:, : heads * head_size]).view((rows, heads, head_size))
        keys = compressed.array[:, -key_size:].copy()
        latent.prepare(by_head.array, keys, gain.array, epsilon, rotations.array[positions], queries.array)
        self.linear_by_head(by_head, absorber, queries)
        live = positions >= 0
        keys = keys[live]
        indices, offsets = np.divmod(positions[live], block_size)
        blocks = words[tables[live] + indices]
        if self.dimensions.kv_codes:
            stored = as_bytes(cache).array.reshape(len(cache), -1)
            is_float = cache.dtype == "float8"
            latent.store_codes(convert(keys, "float32"), blocks, offsets, stored, block_size, len(gain), is_float)
        else:
            cache.array[blocks, 0, 0, offsets] = keys

    def latent_attention(self, queries: Tensor, cache: Tensor, batch: Batch, out: Tensor, scale: float) -> None:
        rule = self.dimensions.block_size, np.float32(scale)
        scales = self._cache_scales(cache)
        latent.attention(queries.array, cache.array, scales, *_paging(batch), out.array, *rule, self.threads)

    def edit(self, logits: Tensor, edits: Edits, out: Tensor) -> None:
        editing.edit(logits.array, edits, out.array)

    def sample(self, logits: Tensor, draws: Draws, results: Tensor) -> None:
        sampling.sample(logits.array, draws.options.array, draws.positions.array, results.array)

    def score(self, logits: Tensor, draws: Draws, results: Tensor, requests: Tensor, out: Tensor) -> None:
        scoring.score(logits.array, draws.options.array, results.array, requests.array, out.array)

    def _cache_scales(self, cache: Tensor) -> np.ndarray:
        return cache.array.reshape(-1).view(np.float32) if self.dimensions.kv_codes else self._no_scales

    def _plain_grouped_linear(self, x: np.ndarray, weight: Matrix, counts: np.ndarray, out: np.ndarray) -> None:
        bias = self._no_vector if weight.bias is None else weight.bias.array
        by_expert = bias.reshape(len(counts), bias.size // len(counts))
        experts.grouped_linear(convert(x, "float32"), weight.data.array, by_expert, counts, out, self.threads)

    def _packed_linear(self, x: np.ndarray, weight: Matrix, counts: np.ndarray, out: np.ndarray) -> None:
        packing = weight.packing
        assert packing and packing.zeros and packing.lines and weight.bias
        scheme, inputs = packing.scheme, np.zeros((len(x), padded(weight.inputs)), np.float32)
        values = convert(x[:, packing.order.array] if packing.order else x, "float32")
        if packing.smoothing:
            values = (values - packing.smoothing.array[0]) * packing.smoothing.array[1]
        inputs[:, : weight.inputs] = values
        if scheme.rotated:
            packed.rotate(inputs.reshape(-1))
        if scheme.activations:
            is_float = scheme.activations == "float8"
            packed.round_in_place(inputs.reshape(-1, SPAN) if is_float else inputs, is_float)
        arrays = tuple(part.array for part in (weight.data, packing.scales, packing.zeros, packing.lines, weight.bias))
        group = scheme.group or inputs.shape[1]
        packed.linear(inputs, arrays, scheme.is_float, group, counts, out, self.threads)


def _paging(batch: Batch) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    return batch.positions.array, batch.tables.array, batch.words.array
