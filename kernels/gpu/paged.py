"""Launches the attention kernels, with the tiles that suit the card and the batch.

Only the number of keys in a tile changes any bits, so it is one number for prefill and decode.
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from triton import cdiv, next_power_of_2

from batonserve.kernels.backend import Backend
from batonserve.kernels.batch import Batch
from batonserve.kernels.cuda_driver import Card
from batonserve.kernels.gpu import attention, softmax
from batonserve.kernels.gpu.fitting import launch_fitted, shared_memory
from batonserve.kernels.gpu.hopper import has_hopper_kernels
from batonserve.kernels.gpu.launch import Launcher, tiled, triton_type
from batonserve.kernels.interface import Dimensions
from batonserve.kernels.tensor import Tensor, nbytes

_FEW_SEQUENCES = 8
Rule = tuple[int, float]
"""The window and the cap, each 0 for none."""


@dataclass(frozen=True)
class QueryTile:
    rows: int
    warps: int
    stages: int
    tma: bool = False

    def smaller(self, resource: str) -> "QueryTile | None":
        """The rows stay, since the batch is laid out by them."""
        if resource == "shared memory" and self.stages > 1:
            return replace(self, stages=self.stages - 1)
        return None


def keys_per_tile(card: Card, dimensions: Dimensions, rows: int) -> int:
    """A block's keys, or the greatest part of them that fits the card with its values, queries and weights."""
    size = dimensions.head_size
    keys = dimensions.block_size
    while keys > 16 and nbytes((2 * keys * size + rows * (size + keys),), dimensions.dtype) > shared_memory(card):
        keys //= 2
    return keys


class PagedAttention:
    def __init__(self, backend: Backend, launch: Launcher, card: Card, dimensions: Dimensions, segment: int) -> None:
        self._launch = launch
        self._dimensions = dimensions
        self._processors = card.processors
        group = dimensions.heads // dimensions.kv_heads
        narrow, wide = (max(rows, next_power_of_2(group)) for rows in (8, 64))
        hopper = card.capability[0] == 9
        deepest = max(1, min(3 if hopper else 2, 2**15 // (dimensions.block_size * dimensions.head_size)))
        self.prefill = QueryTile(wide, wide // 16, deepest, hopper)
        # Padding costs energy, and so time on a card at its power limit. Two warps share the keys of 8 rows.
        self.decode_few = QueryTile(narrow, narrow // 16 or 2, deepest, hopper)
        self.decode_many = self.decode_few if dimensions.kv_codes else replace(self.decode_few, stages=min(deepest, 2))
        if hopper and dimensions.head_size == 256 and not dimensions.kv_codes and group <= 8:
            # Keys of this size leave a processor room for one or two programs, so each needs more warps.
            self.prefill = QueryTile(128, 8, deepest, True)
            self.decode_few = QueryTile(8, 4, deepest + 1, True)
            self.decode_many = QueryTile(8, 4, deepest, True)
        if dimensions.dtype == "float32":  # no tensor cores, so rows are summed alike only in tiles of one shape
            self.prefill = self.decode_few = self.decode_many = QueryTile(max(narrow, 16), 4, 1)
        self.keys = keys_per_tile(card, dimensions, self.prefill.rows)
        self.hopper_prefill = None
        if has_hopper_kernels(card):
            from batonserve.kernels.gpu.hopper.prefill_paged import HopperPrefill

            if HopperPrefill.suits(dimensions, self.keys, segment):
                self.hopper_prefill = HopperPrefill(backend, card, dimensions, segment)
        tile_tokens = (self.hopper_prefill or self.prefill).rows // group
        decode_tokens = self.decode_few.rows // group if dimensions.shares_keys else 1  # in place of padding
        self.layout = replace(dimensions.layout(tile_tokens, segment), decode_tokens=decode_tokens)
        partials = self.layout.max_segments * dimensions.heads
        self._partials = [backend.empty((partials, width), "float32") for width in (dimensions.head_size, 2)]

    def __call__(self, qkv: Tensor, cache: Tensor, batch: Batch, out: Tensor, rule: Rule, sinks: Tensor | None) -> None:
        """A graph fixes its grids before the work is known, so programs loop over the lists, and may find no item."""
        dimensions, launch, segment = self._dimensions, self._launch.for_rows(len(qkv)), self.layout.segment
        heads, kv_heads, size, block = (
            dimensions.heads,
            dimensions.kv_heads,
            dimensions.head_size,
            dimensions.block_size,
        )
        codes = dimensions.kv_codes and triton_type(dimensions.kv_codes)
        cache = (
            cache.view((cache.size // size, size // 2), "int16") if codes else cache.view((cache.size // size, size))
        )

        def walk(kernel: Any, programs: int, more: tuple[object, ...], tile: QueryTile) -> None:
            cache_tiles = tiled(cache, self.keys, cache.shape[1]) if tile.tma else None
            arguments = qkv, cache, cache_tiles, batch.words, batch.positions, batch.tables, out, sinks, *more
            shape = qkv.shape[1] // size, heads, kv_heads, size, block, self.keys, segment, tile.rows, *rule, codes
            launch(kernel, (kv_heads, programs), *arguments, *shape, num_warps=tile.warps, num_stages=tile.stages)

        if batch.mixed and self.hopper_prefill:
            self.hopper_prefill(launch, qkv, cache, batch, out, rule, sinks)
        elif batch.mixed:
            programs = cdiv(len(qkv), self.layout.tile_tokens) + 8
            launch_fitted(self.prefill, partial(walk, attention.prefill, programs, (batch.horizons,)))
        decodes, partials = min(len(qkv), dimensions.max_seqs), (batch.partials, *self._partials)
        tile = self.decode_few if decodes <= _FEW_SEQUENCES else self.decode_many
        resident = 3 if tile.stages > 2 and not codes else 4  # programs that a processor has memory for
        programs = max(4 * decodes, cdiv(resident * self._processors, kv_heads))
        tokens = self.layout.tokens_an_item(len(qkv))
        launch_fitted(tile, partial(walk, attention.decode, programs, (*partials, tokens)))
        rows, stride = (1, 32) if decodes <= 4 else (4 if decodes <= 128 else 16, 4)
        arguments = batch.words, batch.positions, *partials, out, sinks, heads, size, segment, rule[0], 0, rows, stride
        launch(softmax.fold_segments, (decodes, cdiv(heads, rows)), *arguments)
