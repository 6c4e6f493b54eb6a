"""Launches the attention kernels for wide heads. Only the number of keys in a tile changes any bits."""

import math
from dataclasses import dataclass, replace

from triton import cdiv, next_power_of_2

from batonserve.kernels.backend import Backend
from batonserve.kernels.batch import Batch, BatchLayout
from batonserve.kernels.cuda_driver import Card
from batonserve.kernels.gpu import softmax, wide_attention
from batonserve.kernels.gpu.fitting import is_roomy, launch_fitted
from batonserve.kernels.gpu.launch import Launcher
from batonserve.kernels.interface import Dimensions
from batonserve.kernels.tensor import Tensor, nbytes

LATENT_TILE_TOKENS = 16
_MOST_PARTIAL_BYTES = 2**29


@dataclass(frozen=True)
class WideTile:
    rows: int
    stages: int

    @property
    def options(self) -> dict[str, int]:
        return {"num_warps": 8 if self.rows > 16 else 4, "num_stages": self.stages}

    def smaller(self, resource: str) -> "WideTile | None":
        if resource == "shared memory" and self.stages > 1:
            return replace(self, stages=self.stages - 1)
        return replace(self, rows=self.rows // 2) if self.rows > 16 else None


class WideAttention:
    def __init__(
        self, backend: Backend, launch: Launcher, card: Card, dimensions: Dimensions, layout: BatchLayout, size: int
    ) -> None:
        """`size` is that of a value."""
        self._launch = launch
        self._dimensions = dimensions
        self._layout = layout
        self._processors = card.processors
        self._size = size
        if dimensions.dtype == "float32":  # no tensor cores, so rows are summed alike only in tiles of one shape
            self.tile = WideTile(16, 1)
            self.keys = 16
        else:
            self.tile = WideTile(64, 4) if is_roomy(card) else WideTile(32, 2)
            self.keys = min(32, dimensions.block_size)
        self.capacity = min(layout.max_segments, _MOST_PARTIAL_BYTES // nbytes((dimensions.heads, size), "float32"))
        self._partials = [backend.empty((self.capacity * dimensions.heads, width), "float32") for width in (size, 2)]

    def __call__(self, queries: Tensor, cache: Tensor, batch: Batch, out: Tensor, scale: float, copies: int) -> None:
        """`queries` has a row for each token, which starts with its heads."""
        heads = self._dimensions.heads
        decodes = min(len(queries), self._layout.max_seqs)
        launch = self._launch.for_rows(len(queries))
        self._walk(launch, queries, cache, batch, out, scale, copies)
        some_heads, stride = (1, 16) if decodes <= 4 else (4, 4)
        arguments = batch.words, batch.positions, batch.partials, *self._partials, out, None
        shape = heads, self._size, self._layout.segment, 0, self.capacity, some_heads, stride
        launch(softmax.fold_segments, (decodes, cdiv(heads, some_heads)), *arguments, *shape)

    def _walk(
        self, launch: Launcher, queries: Tensor, cache: Tensor, batch: Batch, out: Tensor, scale: float, copies: int
    ) -> None:
        """Finish the rows that need no partial results, and write the others'."""
        rows = len(queries)
        layout = self._layout
        heads = self._dimensions.heads
        _, _, stored_heads, height, key_size = cache.shape
        copies = math.gcd(copies, stored_heads)  # a rank may have part of a run
        kv_heads = stored_heads // copies
        group = heads // kv_heads
        head_span = height * key_size
        tensors = queries, cache, batch.words, batch.positions, batch.tables, batch.partials, out
        of_queries = scale, queries.size // rows, heads, group, self._size, key_size - self._size
        of_cache = copies * head_span, stored_heads * head_span, layout.block_size, self.keys, layout.segment
        constants = *of_queries, *of_cache, self.capacity
        decodes = min(rows, layout.max_seqs)

        def prefill(tile: WideTile) -> None:
            tokens, programs = (layout.tile_tokens, cdiv(rows, layout.tile_tokens) + 8) if batch.mixed else (1, decodes)
            grid = cdiv(tokens * group, tile.rows), kv_heads, programs
            launch(wide_attention.wide_prefill, grid, *tensors, *constants, tile.rows, **tile.options)

        def decode(tile: WideTile) -> None:
            parts = cdiv(group, tile.rows)
            grid = parts, kv_heads, max(4 * decodes, cdiv(2 * self._processors, parts * kv_heads))
            launch(wide_attention.wide_decode, grid, *tensors, *self._partials, *constants, tile.rows, **tile.options)

        if batch.mixed or decodes * cdiv(layout.max_length, layout.segment) > self.capacity:
            stages = self.tile.stages if self._dimensions.latent else min(self.tile.stages, 2)  # for K and V apart
            launch_fitted(replace(self.tile, stages=stages), prefill)
        # Products of different heights sum 8-bit codes in different orders.
        height = self.tile.rows if self._dimensions.kv_codes else min(self.tile.rows, max(16, next_power_of_2(group)))
        launch_fitted(replace(self.tile, rows=height), decode)
