"""Binds sparse attention's Triton kernels to their interface: grids, tiles and scratch memory.

Grids follow from a step's number of rows alone. Only the number of keys in a run of attention changes any bits.
"""

from dataclasses import dataclass, replace

from triton import cdiv, next_power_of_2

from batonserve.errors import BatonError
from batonserve.kernels.backend import Backend
from batonserve.kernels.batch import Batch
from batonserve.kernels.cuda_driver import Card
from batonserve.kernels.gpu.fitting import is_roomy, launch_fitted
from batonserve.kernels.gpu.hopper import has_hopper_kernels
from batonserve.kernels.gpu.launch import Launcher, card_of
from batonserve.kernels.gpu.sparse import attention, indexer, top_k
from batonserve.kernels.interface import Dimensions
from batonserve.kernels.sparse import SparseKernels
from batonserve.kernels.tensor import Tensor, nbytes

_MOST_SCORE_BYTES = 2**29
"""A step whose scores would take more chooses for some of its rows at a time."""
_GROUP = top_k.GROUP.value
_MOST_SCORED_KEYS = 128
"""In a tile."""
_MOST_SPREAD_ROWS = 32
_MOST_SPREAD_HEADS = 2048
"""Of all rows together. On an H100, the single kernel is faster from there on."""
_MANY_ROWS = 8192
_HOPPERS_RUN = 64
"""The heads and the keys that its own kernel takes at a time."""


@dataclass(frozen=True)
class SparseTile:
    rows: int
    """Heads, or for the indexer pairs of a token and a head."""
    columns: int
    """Keys where it gives scores, and else the values of a latent."""
    warps: int
    stages: int

    @property
    def options(self) -> dict[str, int]:
        return {"num_warps": self.warps, "num_stages": self.stages}

    def smaller(self, resource: str) -> "SparseTile | None":
        """A gather takes two stages for each run of keys that is on its way."""
        if resource == "shared memory" and self.stages > 3:
            return replace(self, stages=3)
        if self.rows > 16:
            return replace(self, rows=self.rows // 2, warps=min(self.warps, 4))
        return replace(self, stages=1) if self.stages > 1 else None


class TritonSparse(SparseKernels):
    def __init__(self, backend: Backend, dimensions: Dimensions, heads: int, top_k: int) -> None:
        """`heads` are the indexer's."""
        _check(heads, dimensions.index_size)
        super().__init__(backend, dimensions, top_k)
        card = card_of(backend)
        self._launch = Launcher(backend, card)
        self._processors = card.processors
        self._height = dimensions.block_shape[2]
        self._index_shape = (
            heads,
            dimensions.index_size,
            dimensions.block_size,
            self.block_span,
            dimensions.index_keys_at,
        )

        self._on_hopper = _suits_hopper(card, dimensions)
        self._run_keys = _HOPPERS_RUN if self._on_hopper else 32
        self.spread_rows = min(_MOST_SPREAD_ROWS, _MOST_SPREAD_HEADS // dimensions.heads)
        """The most rows whose attention is spread over two kernels."""
        some_heads = min(64 if is_roomy(card) else 32, max(16, next_power_of_2(dimensions.heads)))
        self.attend_tile = SparseTile(some_heads, dimensions.latent, 8 if some_heads > 16 else 4, 5)
        self._score_launch = self._launch.for_rows(_MANY_ROWS)
        """Not an eager one: the next kernel's programs would crowd onto the few processors that this leaves idle."""
        self.score_tile = SparseTile(some_heads, 32, 4, 5)
        self._weigh_tiles = [
            SparseTile(some, min(columns, dimensions.latent), 4, stages)
            for some, columns, stages in ((16, 64, 9), (16, 128, 9), (some_heads, 128, 5))
        ]
        """From the one that makes the most programs."""
        self._decode_index_tile = SparseTile(heads, 64, 4, 3)
        self._prefill_index_tile = SparseTile(128, 64, 4, 3)
        if dimensions.kv_codes and card.capability[0] in (10, 11):  # there, a pipeline cannot hold `_load_widened`
            self.attend_tile = replace(self.attend_tile, stages=1)
            self.score_tile = replace(self.score_tile, stages=1)
            self._weigh_tiles = [replace(tile, stages=1) for tile in self._weigh_tiles]
        if dimensions.dtype == "float32":  # no tensor cores, so rows are summed alike only in tiles of one shape
            self._run_keys = 16
            self.spread_rows = 0
            self.attend_tile = SparseTile(16, dimensions.latent, 4, 1)
            self._decode_index_tile = self._prefill_index_tile = SparseTile(heads, 32, 4, 1)

        self._counted = min(4096, max(_MOST_SCORED_KEYS, next_power_of_2(2 * self.top_k)))
        """The scores that the choice takes at a time."""
        self._choice_warps = max(1, self._counted // 256)
        groups = self.top_k + self.top_k // 4
        lists = dimensions.max_length, cdiv(dimensions.max_length, _GROUP), groups * _GROUP
        scores, maxima, candidates = (_round_up(length, self._counted) for length in lists)
        self._widths = scores, maxima, groups, candidates
        self.rows_at_once = min(dimensions.max_rows, max(1, _MOST_SCORE_BYTES // nbytes((scores,), "int32")))
        self._choice_scratch = [backend.zeros((self.rows_at_once, width), "int32") for width in self._widths]
        spread = _MOST_SPREAD_ROWS, dimensions.heads, _round_up(self.top_k, _MOST_SCORED_KEYS)
        self._spread_scores = backend.empty(spread, "float32")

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
        rows = len(queries)
        arguments = queries, projected, gain, bias, epsilon, rotations, *_paging(batch), cache, *self._index_shape
        self._launch.for_rows(rows)(indexer.store_index, (rows, 2), *arguments, rotations.shape[1] // 2)

    def choose(self, queries: Tensor, projected: Tensor, batch: Batch, cache: Tensor) -> None:
        for first in range(0, len(queries), self.rows_at_once):
            rows = range(first, min(first + self.rows_at_once, len(queries)))
            self._score_keys(rows, queries, projected, batch, cache)
            self.choose_keys(rows, batch)

    def _score_keys(self, rows: range, queries: Tensor, projected: Tensor, batch: Batch, cache: Tensor) -> None:
        launch = self._launch.for_rows(len(queries))
        tensors = queries, projected, *_paging(batch), cache, *self._choice_scratch[:2]
        shape = rows.start, rows.stop, *self._index_shape, self.top_k, *self._widths[:2]

        def run(tile: SparseTile) -> None:
            tokens = max(1, tile.rows // queries.shape[1])
            runs = cdiv(len(rows), tokens)
            shares = min(max(3 * self._processors // runs, 8), cdiv(self._widths[0], 4 * tile.columns))
            launch(indexer.score_keys, (runs, shares), *tensors, *shape, tokens, tile.columns, **tile.options)

        launch_fitted(self._prefill_index_tile if batch.mixed else self._decode_index_tile, run)

    def choose_keys(self, rows: range, batch: Batch) -> None:
        launch = self._launch.for_rows(len(batch.positions))
        tensors = *self._choice_scratch, *_paging(batch), self.chosen
        shape = self.top_k, *self._widths, self.dimensions.block_size, self._height, self._counted
        launch(top_k.choose_keys, (len(rows),), *tensors, rows.start, *shape, num_warps=self._choice_warps)

    def attention(self, queries: Tensor, cache: Tensor, batch: Batch, out: Tensor, scale: float) -> None:
        rows, heads, size = out.shape
        launch = self._launch.for_rows(rows)
        keys = cache, self.chosen, batch.positions
        sizes = heads, size, queries.shape[2] - size
        shape = *sizes, self.dimensions.block_size, self._height, self.top_k
        listed = self._spread_scores.shape[2]

        def attend(tile: SparseTile) -> None:
            grid = (rows * cdiv(heads, tile.rows),)
            arguments = queries, *keys, out, scale, *shape, self._run_keys, tile.rows
            launch(attention.attend_chosen, grid, *arguments, **tile.options)

        def score(tile: SparseTile) -> None:
            parts = cdiv(heads, tile.rows)
            shares = min(cdiv(self.top_k, tile.columns), max(1, self._processors // (parts * rows)))
            arguments = queries, *keys, self._spread_scores, *shape, listed, tile.columns, tile.rows
            self._score_launch(attention.score_chosen, (parts, shares, rows), *arguments, **tile.options)

        def weigh(tile: SparseTile) -> None:
            grid = cdiv(heads, tile.rows), size // tile.columns, rows
            arguments = self._spread_scores, *keys, out, scale, *shape, listed, self._run_keys, tile.rows, tile.columns
            launch(attention.weigh_chosen, grid, *arguments, **tile.options)

        if rows <= self.spread_rows:
            launch_fitted(self.score_tile, score)
            launch_fitted(self._weigh_tile(rows), weigh)
        elif self._on_hopper:
            from batonserve.kernels.gpu.hopper.sparse_attention import WARPS, attend_chosen_on_hopper

            grid = (rows * cdiv(heads, _HOPPERS_RUN),)
            launch(attend_chosen_on_hopper, grid, queries, *keys, out, scale, *sizes, self.top_k, num_warps=WARPS)
        else:
            launch_fitted(self.attend_tile, attend)

    def _weigh_tile(self, rows: int) -> SparseTile:
        """The smallest whose programs all run at once. Each repeats its heads' softmax."""
        for tile in self._weigh_tiles:
            programs = rows * cdiv(self.dimensions.heads, tile.rows) * (self.dimensions.latent // tile.columns)
            if programs <= 2 * self._processors:
                break
        return tile


def _paging(batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
    return batch.words, batch.positions, batch.tables


def _round_up(count: int, multiple: int) -> int:
    return cdiv(count, multiple) * multiple


def _suits_hopper(card: Card, dimensions: Dimensions) -> bool:
    sizes = dimensions.latent in (256, 512) and dimensions.head_size - dimensions.latent == 64
    return has_hopper_kernels(card) and dimensions.kv_dtype in ("bfloat16", "float16") and sizes


def _check(heads: int, size: int) -> None:
    for key, value in {"index_n_heads": heads, "index_head_dim": size}.items():
        if value not in (16, 32, 64, 128):
            raise BatonError(f"The Triton kernels take an {key} of 16, 32, 64 or 128, not {value}.")
