"""Launches Hopper's prefill attention."""

from batonserve.kernels.backend import Backend
from batonserve.kernels.batch import Batch
from batonserve.kernels.cuda_driver import Card
from batonserve.kernels.gpu.hopper.copies import RUN, runs_of
from batonserve.kernels.gpu.hopper.prefill_attention import WARPS, prefill_attention
from batonserve.kernels.gpu.hopper.prefill_items import PARTS, Shape
from batonserve.kernels.gpu.launch import Launcher
from batonserve.kernels.interface import Dimensions
from batonserve.kernels.tensor import Tensor


class HopperPrefill:
    rows = PARTS.value * RUN.value

    def __init__(self, backend: Backend, card: Card, dimensions: Dimensions, segment: int) -> None:
        self._dimensions = dimensions
        self._segment = segment
        self._processors = card.processors
        self._wide = dimensions.head_size == 256
        self._stages = 2 if self._wide else 5
        self._stashes = None
        if self._wide:
            self._stashes = backend.empty((card.processors, self.rows, dimensions.head_size), "float32")

    @staticmethod
    def suits(dimensions: Dimensions, keys: int, segment: int) -> bool:
        """`keys` is the length of the decode kernel's runs, which this one must share."""
        sizes = dimensions.head_size in (64, 128, 256) and dimensions.heads // dimensions.kv_heads <= HopperPrefill.rows
        runs = keys == dimensions.block_size == RUN.value and segment % keys == 0
        return dimensions.kv_dtype in ("bfloat16", "float16") and sizes and runs

    def __call__(
        self,
        launch: Launcher,
        qkv: Tensor,
        cache: Tensor,
        batch: Batch,
        out: Tensor,
        rule: tuple[int, float],
        sinks: Tensor | None,
    ) -> None:
        dimensions = self._dimensions
        size = dimensions.head_size
        heads = qkv.shape[1] // size, dimensions.heads, dimensions.kv_heads
        shape = Shape(*heads, size, self._segment, *rule, self._stages, self._wide)
        lists = batch.words, batch.positions, batch.tables, batch.horizons
        arguments = qkv, runs_of(cache, size), *lists, out, sinks, self._stashes, shape
        launch(prefill_attention, (self._processors,), *arguments, num_warps=WARPS)
