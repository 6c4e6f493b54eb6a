"""Binds the Triton kernels to the kernel interface: grids, tiles and scratch memory."""

from triton import cdiv, next_power_of_2

from batonserve.errors import BatonError
from batonserve.kernels.backend import Backend
from batonserve.kernels.batch import Batch, Draws
from batonserve.kernels.cuda_driver import Card
from batonserve.kernels.gpu import attention, rowwise, sampling
from batonserve.kernels.gpu.launch import INTERPRETED, Launcher, tiled
from batonserve.kernels.gpu.products import Products
from batonserve.kernels.interface import Dimensions, Kernels, Matrix
from batonserve.kernels.tensor import Tensor

SEGMENT = 512
_INTERPRETER = Card("interpreter", (0, 0), 1, 0)


class TritonKernels(Kernels):
    name = "triton"

    def __init__(self, backend: Backend, dimensions: Dimensions, segment: int = SEGMENT) -> None:
        super().__init__(backend, dimensions)
        self._card = _INTERPRETER if INTERPRETED else backend.card()
        _check(dimensions, self._card)
        self._launch = Launcher(backend, chained=self._card.capability >= (9, 0))
        self.products = Products(backend, self._launch, self._card, dimensions.dtype)

        group = dimensions.heads // dimensions.kv_heads
        decode_rows = max(16, next_power_of_2(group))
        if dimensions.dtype == "float32":  # no tensor cores, so rows are summed alike only in tiles of one shape
            self._decode_tile = self._prefill_tile = {"ROWS": decode_rows, "num_warps": 4, "num_stages": 1}
        else:
            prefill_rows = max(decode_rows, 128 if dimensions.head_size <= 128 else 64)
            stages = 3 if self._card.capability[0] in (9, 10) else 2
            self._decode_tile = {"ROWS": 64, "num_warps": 4, "num_stages": 5}
            self._prefill_tile = self._decode_tile
        self.layout = dimensions.layout(self._prefill_tile["ROWS"] // group, segment)
        self._fold_tile = None
        self._heads = {
            "HEADS": dimensions.heads,
            "KV_HEADS": dimensions.kv_heads,
            "SIZE": dimensions.head_size,
            "BLOCK": dimensions.block_size,
        }
        partials = self.layout.max_segments * dimensions.heads
        self._partials = (
            backend.empty((partials, dimensions.head_size), "float32"),
            backend.empty((partials, 2), "float32"),
        )
        self._chunks = cdiv(dimensions.vocabulary, sampling.CHUNK)
        self._summaries = backend.zeros((dimensions.max_seqs, self._chunks, sampling.SUMMARY_WORDS), "float32")

    def matrix(self, weight: Tensor, bias: Tensor | None = None) -> Matrix:
        return Matrix(weight, weight.shape[0], weight.shape[1], bias)

    def normal(self, shape: tuple[int, ...], key: int, deviation: float) -> Tensor:
        out = self.backend.empty(shape, self.dimensions.dtype)
        sampling.fill_normal(self._launch, out, key, deviation)
        return out

    def embed(self, batch: Batch, results: Tensor, table: Matrix, out: Tensor) -> None:
        self._gather(table.data, batch.tokens, results, out)

    def gather(self, x: Tensor, rows: Tensor, out: Tensor) -> None:
        self._gather(x, rows, None, out)

    def add_norm(self, residual: Tensor, update: Tensor | None, gain: Tensor, epsilon: float, out: Tensor) -> None:
        rows, width = residual.shape
        tile = next_power_of_2(width)
        arguments = residual, update, gain, out, epsilon, width, tile
        self._launch(rowwise.add_norm, (rows,), *arguments, num_warps=min(16, max(1, tile // 512)))

    def linear(self, x: Tensor, weight: Matrix, out: Tensor) -> None:
        if tile := self.products.choose(x, weight, gated=False):
            self.products.run(x, weight, out, tile)
        else:
            self.backend.matmul(x, weight.data, out)

    def gated_linear(self, x: Tensor, weight: Matrix, scratch: Tensor, out: Tensor) -> None:
        if tile := self.products.choose(x, weight, gated=True):
            self.products.run(x, weight, out, tile)
        else:
            self.backend.matmul(x, weight.data, scratch)
            self.swiglu(scratch, out)

    def swiglu(self, gate_up: Tensor, out: Tensor) -> None:
        rows, width = out.shape
        self._launch(rowwise.swiglu, (rows * cdiv(width, 2048),), gate_up, out, width, TILE=2048)

    def rope_store(
        self, qkv: Tensor, gains: Tensor | None, epsilon: float, rotations: Tensor, batch: Batch, cache: Tensor
    ) -> None:
        grid = len(qkv), cdiv(qkv.shape[1] // self.dimensions.head_size, 16)
        arguments = qkv, gains, rotations, batch.positions, batch.tables, batch.words, cache, epsilon
        self._launch(rowwise.rope_store, grid, *arguments, **self._heads, TILE=16)

    def attention(self, qkv: Tensor, cache: Tensor, batch: Batch, out: Tensor) -> None:
        # A graph fixes its grids before the work is known, so programs loop over the lists, and may find no item.
        dimensions, segment = self.dimensions, self.layout.segment

        def paged(options):
            options = dict(options)
            tiles = (
                tiled(cache.view((cache.size // cache.shape[-1], cache.shape[-1])), *cache.shape[-2:])
                if options.pop("tma", 0)
                else None
            )
            return (qkv, cache, tiles, batch.words, batch.positions, batch.tables), {
                **self._heads,
                "SEGMENT": segment,
                **options,
            }

        if batch.mixed:
            grid = dimensions.kv_heads, cdiv(len(qkv), self.layout.tile_tokens) + 8
            a, o = paged({"PEEK": False} | self._prefill_tile)
            self._launch(attention.prefill, grid, *a, out, **o)
        decodes = min(len(qkv), dimensions.max_seqs)
        a, o = paged({"PEEK": False} | self._decode_tile)
        grid = (
            dimensions.kv_heads,
            max(o.pop("per_row", 2) * decodes, cdiv(4 * self._card.processors, dimensions.kv_heads)),
        )
        self._launch(attention.decode, grid, *a, batch.partials, *self._partials, **o)
        arguments = batch.words, batch.positions, batch.partials, *self._partials, out
        sizes = dimensions.heads, dimensions.head_size, segment
        f = self._fold_tile or ({"ROWS": 1, "STRIDE": 32} if decodes <= 8 else {"ROWS": 4, "STRIDE": 4})
        self._launch(attention.fold_segments, (decodes, cdiv(dimensions.heads, f["ROWS"])), *arguments, *sizes, **f)

    def sample(self, logits: Tensor, draws: Draws, results: Tensor) -> None:
        rows, vocabulary = logits.shape
        inputs = logits, draws.options, draws.positions, self._summaries
        self._launch(sampling.scan, (rows, self._chunks), *inputs, vocabulary, num_warps=8)
        self._launch(
            sampling.choose, (rows,), *inputs, results, vocabulary, next_power_of_2(self._chunks), num_warps=16
        )

    def copy_blocks(self, target: Tensor, source: Tensor, pairs: Tensor) -> None:
        layers, blocks, words = target.shape
        grid = len(pairs), layers, cdiv(words, 4096)
        self._launch(rowwise.copy_blocks, grid, target, source, pairs, blocks, source.shape[1], words, TILE=4096)

    def _gather(self, source: Tensor, indices: Tensor, results: Tensor | None, out: Tensor) -> None:
        rows, width = out.shape
        self._launch(rowwise.gather, (rows, cdiv(width, 1024)), source, indices, results, out, width, TILE=1024)


def _check(dimensions: Dimensions, card: Card) -> None:
    if dimensions.head_size not in (16, 32, 64, 128, 256):
        raise BatonError(f"The Triton kernels take head sizes 16, 32, 64, 128 and 256, not {dimensions.head_size}.")
    if dimensions.block_size not in (16, 32, 64, 128):
        raise BatonError(f"The Triton kernels take --block-size 16, 32, 64 or 128, not {dimensions.block_size}.")
    if card is not _INTERPRETER and card.capability < (8, 0):
        raise BatonError(f"The Triton kernels need an Ampere GPU or a later one, not {card.name}. Try --device cpu.")
