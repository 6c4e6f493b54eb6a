"""Launches Hopper's latent attention."""

from triton import cdiv

from batonserve.kernels.backend import Backend
from batonserve.kernels.batch import Batch, BatchLayout
from batonserve.kernels.cuda_driver import Card
from batonserve.kernels.gpu.hopper.copies import RUN, runs_of
from batonserve.kernels.gpu.hopper.latent_attention import WARPS, Shape, latent_attention
from batonserve.kernels.gpu.launch import Launcher
from batonserve.kernels.gpu.wide_paged import WideAttention
from batonserve.kernels.interface import Dimensions
from batonserve.kernels.tensor import Tensor


class HopperLatentAttention(WideAttention):
    def __init__(
        self, backend: Backend, launch: Launcher, card: Card, dimensions: Dimensions, layout: BatchLayout, size: int
    ) -> None:
        super().__init__(backend, launch, card, dimensions, layout, size)
        self._stashes = backend.empty((card.processors, RUN.value, size), "float32")

    @staticmethod
    def suits(dimensions: Dimensions, layout: BatchLayout) -> bool:
        sizes = dimensions.latent in (256, 512) and dimensions.head_size - dimensions.latent == 64
        whole_runs = layout.block_size % RUN.value == layout.segment % RUN.value == 0
        return dimensions.kv_dtype in ("bfloat16", "float16") and sizes and whole_runs

    def _walk(
        self, launch: Launcher, queries: Tensor, cache: Tensor, batch: Batch, out: Tensor, scale: float, copies: int
    ) -> None:
        layout = self._layout
        heads = self._dimensions.heads
        widths = self._size, cache.shape[-1] - self._size
        runs = [runs_of(matrix, width) for matrix in (queries, cache) for width in widths]
        lists = batch.words, batch.positions, batch.tables, batch.partials
        parts = cdiv(layout.tile_tokens * heads, RUN.value), cdiv(heads, RUN.value)
        shape = Shape(scale, heads, *parts, layout.block_size, cache.shape[3], layout.segment, self.capacity)
        arguments = *runs, *lists, out, *self._partials, self._stashes, shape
        launch(latent_attention, (self._processors,), *arguments, num_warps=WARPS)
