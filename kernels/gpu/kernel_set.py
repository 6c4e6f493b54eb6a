"""Binds the Triton kernels to the kernel interface: grids, tiles and scratch memory."""

from triton import cdiv, next_power_of_2

from batonserve.errors import BatonError
from batonserve.kernels.backend import Backend
from batonserve.kernels.batch import Batch, Draws, Turns
from batonserve.kernels.cuda_driver import Card
from batonserve.kernels.edits import Edits
from batonserve.kernels.experts import SWIGLU, Gating, Groups, Routing
from batonserve.kernels.gpu import editing, latent, low_rank, rowwise, sampling, vision
from batonserve.kernels.gpu.hopper import has_hopper_kernels
from batonserve.kernels.gpu.launch import INTERPRETED, Launcher, card_of
from batonserve.kernels.gpu.mixture import Mixture
from batonserve.kernels.gpu.packed_products import PackedProducts, need_float8
from batonserve.kernels.gpu.paged import PagedAttention
from batonserve.kernels.gpu.products import Products
from batonserve.kernels.gpu.wide_paged import LATENT_TILE_TOKENS, WideAttention
from batonserve.kernels.interface import Dimensions, Kernels, Matrix, UpdateNorm, Upload
from batonserve.kernels.low_rank import LowRank
from batonserve.kernels.packing import Packed
from batonserve.kernels.tensor import Tensor, as_bytes

SEGMENT = 512


class TritonKernels(Kernels):
    name = "triton"
    keeps_weights = True

    def __init__(self, backend: Backend, dimensions: Dimensions, segment: int = SEGMENT) -> None:
        super().__init__(backend, dimensions)
        self._card = card_of(backend)
        _check(dimensions, self._card)
        self._launch = Launcher(backend, self._card)
        self.products = Products(backend, self._launch, self._card, dimensions.dtype)
        self.packed = PackedProducts(backend, self._launch, self._card, dimensions.dtype, self.products.tiles)
        self.mixture = Mixture(self._launch, self._card, self.products.tiles)
        if dimensions.latent:
            self.layout = dimensions.layout(LATENT_TILE_TOKENS, segment)
        else:
            self.paged = PagedAttention(backend, self._launch, self._card, dimensions, segment)
            self.layout = self.paged.layout
        self._wide: dict[int, WideAttention] = {}
        self._chunks = cdiv(dimensions.vocabulary, sampling.CHUNK)
        self._summaries = backend.zeros((dimensions.max_seqs, self._chunks, sampling.SUMMARY_WORDS), "float32")

    def matrix(self, weight: Tensor, bias: Tensor | None = None) -> Matrix:
        return Matrix(weight, weight.shape[-2], weight.shape[-1], bias)

    def packed_matrix(self, weight: Packed, experts: int, upload: Upload) -> Matrix:
        return self.packed.matrix(weight, experts, upload)

    def normal(self, shape: tuple[int, ...], key: int, deviation: float) -> Tensor:
        out = self.backend.empty(shape, self.dimensions.dtype)
        sampling.fill_normal(self._launch, out, key, deviation)
        return out

    def embed(self, batch: Batch, results: Tensor, table: Matrix, out: Tensor) -> None:
        self._gather(table.data, batch.tokens, results, out)

    def gather(self, x: Tensor, rows: Tensor, out: Tensor) -> None:
        self._gather(x, rows, None, out)

    def overlay(self, x: Tensor, rows: Tensor, out: Tensor) -> None:
        count, width = out.shape
        self._launch.for_rows(count)(rowwise.overlay, (count, cdiv(width, 1024)), x, rows, out, width, TILE=1024)

    def join_columns(self, parts: Tensor, out: Tensor) -> None:
        (rows, width), part = out.shape, parts.shape[2]
        self._launch(rowwise.join_columns, (rows, cdiv(width, 1024)), parts, out, part, width, TILE=1024)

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
        rows, width = residual.shape
        tile = next_power_of_2(width)
        first_norm = update_norm or (None, 0.0, False, None)
        arguments = residual, update, gain, out, epsilon, *first_norm, bias, share, centred, width, tile
        self._launch.for_rows(rows)(rowwise.add_norm, (rows,), *arguments, num_warps=min(16, max(1, tile // 512)))

    def norm_leading(self, x: Tensor, gain: Tensor, epsilon: float, out: Tensor) -> None:
        latent.normalise_leading(self._launch, x, gain, epsilon, out)

    def norm_heads(self, x: Tensor, gains: Tensor, epsilon: float, centred: bool) -> None:
        rows, width = x.shape
        heads, size = gains.shape
        arguments = x, gains, epsilon, centred, width, size
        self._launch.for_rows(rows)(rowwise.norm_heads, (rows, heads), *arguments, num_warps=1)

    def linear(self, x: Tensor, weight: Matrix, out: Tensor) -> None:
        if weight.packing:
            self.packed.linear(x, weight, None, out)
        elif out.dtype != x.dtype:
            self.products.run_fitted(x, weight, out, self.products.tiles.narrow(len(x)))
        elif tile := self.products.choose(x, weight, gated=False):
            self.products.run_fitted(x, weight, out, tile)
        else:
            self.backend.matmul(x, weight.data, out)

    def linear_by_head(self, x: Tensor, weight: Matrix, out: Tensor) -> None:
        latent.multiply_heads(self._launch, x, x.shape[2], weight, out)

    def gated_linear(self, x: Tensor, weight: Matrix, scratch: Tensor, out: Tensor, gelu: bool = False) -> None:
        if weight.packing and not gelu:
            self.packed.linear(x, weight, None, out)
        elif weight.packing:
            super().gated_linear(x, weight, scratch, out, gelu)
        elif tile := self.products.choose(x, weight, gated=True):
            self.products.run_fitted(x, weight, out, tile, gelu)
        else:
            self.backend.matmul(x, weight.data, scratch)
            self.swiglu(scratch, out, gelu)

    def swiglu(self, gate_up: Tensor, out: Tensor, gelu: bool = False) -> None:
        rows, width = out.shape
        self._launch.for_rows(rows)(rowwise.swiglu, (rows * cdiv(width, 2048),), gate_up, out, gelu, width, TILE=2048)

    def cap(self, x: Tensor, limit: float) -> None:
        rows, width = x.shape
        self._launch.for_rows(rows)(rowwise.cap, (rows, cdiv(width, 2048)), x, limit, width, TILE=2048)

    def clip(self, x: Tensor, limit: float) -> None:
        rows, width = x.shape
        self._launch.for_rows(rows)(rowwise.clip, (rows, cdiv(width, 2048)), x, limit, width, TILE=2048)

    def gelu(self, x: Tensor) -> None:
        rows, width = x.shape
        self._launch.for_rows(rows)(vision.activate, (rows, cdiv(width, 1024)), x, "erf", width, TILE=1024)

    def squared_relu(self, x: Tensor) -> None:
        rows, width = x.shape
        self._launch.for_rows(rows)(rowwise.squared_relu, (rows, cdiv(width, 2048)), x, width, TILE=2048)

    def sigmoid_gate(self, x: Tensor, gates: Tensor, first: int) -> None:
        rows, width = x.shape
        arguments = x, gates, first, gates.shape[1], width
        self._launch.for_rows(rows)(rowwise.sigmoid_gate, (rows, cdiv(width, 1024)), *arguments, TILE=1024)

    def scale_by_position(self, x: Tensor, columns: int, scales: Tensor, positions: Tensor) -> None:
        rows, width = x.shape
        arguments = x, scales, positions, columns, width
        self._launch.for_rows(rows)(rowwise.scale_by_position, (rows, cdiv(columns, 2048)), *arguments, TILE=2048)

    def add_low_rank(self, x: Tensor, weights: LowRank, groups: Groups, out: Tensor) -> None:
        low_rank.add_low_rank(self._launch, x, weights, groups, out)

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
        self.mixture.route(logits, bias, scales, positions, rule, choices, weights, groups)

    def group(self, choices: Tensor, groups: Groups) -> None:
        self.mixture.group(choices, groups)

    def grouped_linear(self, x: Tensor, weight: Matrix, groups: Groups, out: Tensor, gating: Gating = SWIGLU) -> None:
        if weight.later:
            groups, later_groups = groups.split(weight.later.first)
            self.grouped_linear(x, weight.later.matrix, later_groups, out, gating)
        (self.packed.linear if weight.packing else self.mixture.linear)(x, weight, groups, out, gating)

    def combine(self, parts: Tensor, choices: Tensor, weights: Tensor, out: Tensor) -> None:
        self.mixture.combine(parts, choices, weights, out)

    def store_choices(self, choices: Tensor, top_k: int, batch: Batch, cache: Tensor, at: int, width: int = 1) -> None:
        self.mixture.store_choices(choices, top_k, batch, as_bytes(cache), at, width, self.dimensions.block_size)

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
        _, _, kv_heads, height, size = cache.shape
        heads = self.dimensions.heads + 2 * kv_heads
        grid = len(qkv), cdiv(heads, 16)
        arguments = qkv, gains, rotations, batch.positions, batch.tables, batch.words, cache, epsilon
        self._launch.for_rows(len(qkv))(
            rowwise.rope_store,
            grid,
            *arguments,
            *((turns.places, turns.axes, turns.places.shape[1]) if turns else (None, None, 0)),
            self.dimensions.heads,
            kv_heads,
            size,
            self.dimensions.block_size,
            height,
            TILE=16,
            SKIPPED=qkv.shape[1] // size - heads,
        )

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
        size = cache.shape[-1]
        if size == self.dimensions.head_size:
            self.paged(qkv, cache, batch, out, (window, cap), sinks)
        else:
            self.wide(size)(qkv, cache, batch, out, size**-0.5, copies)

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
        inputs = projected, compressed, gain, epsilon, rotations, absorber
        latent.store_and_absorb(self._launch, self.dimensions.block_size, *inputs, batch, cache, queries)

    def latent_attention(self, queries: Tensor, cache: Tensor, batch: Batch, out: Tensor, scale: float) -> None:
        self.wide(self.dimensions.latent)(queries, cache, batch, out, scale, 1)

    def wide(self, size: int) -> WideAttention:
        """For values of this size. It is first asked for during the warm-up, before the cache takes the memory."""
        if size not in self._wide:
            _check_size("wide heads", size, 512)
            kind = WideAttention
            if has_hopper_kernels(self._card):
                from batonserve.kernels.gpu.hopper.latent_paged import HopperLatentAttention

                if HopperLatentAttention.suits(self.dimensions, self.layout):
                    kind = HopperLatentAttention
            self._wide[size] = kind(self.backend, self._launch, self._card, self.dimensions, self.layout, size)
        return self._wide[size]

    def edit(self, logits: Tensor, edits: Edits, out: Tensor) -> None:
        editing.edit(self._launch, logits, edits, out)

    def sample(self, logits: Tensor, draws: Draws, results: Tensor) -> None:
        rows, vocabulary = logits.shape
        inputs = logits, draws.options, draws.positions, self._summaries
        self._launch.for_rows(rows)(sampling.scan, (rows, self._chunks), *inputs, vocabulary, num_warps=8)
        self._launch.for_rows(rows)(
            sampling.choose, (rows,), *inputs, results, vocabulary, next_power_of_2(self._chunks), num_warps=16
        )

    def score(self, logits: Tensor, draws: Draws, results: Tensor, requests: Tensor, out: Tensor) -> None:
        tensors = logits, draws.options, self._summaries, results, requests, out
        tile = next_power_of_2(self._chunks)
        self._launch(sampling.score, (len(requests),), *tensors, logits.shape[1], tile, num_warps=16)

    def _gather(self, source: Tensor, indices: Tensor, results: Tensor | None, out: Tensor) -> None:
        rows, width = out.shape
        self._launch.for_rows(rows)(
            rowwise.gather, (rows, cdiv(width, 1024)), source, indices, results, out, width, TILE=1024
        )


def _check_size(what: str, size: int, most: int) -> None:
    if not 16 <= size <= most or size != next_power_of_2(size):
        raise BatonError(f"The Triton kernels take {what} of 16, 32 and so on up to {most} values, not {size}.")


def _check(dimensions: Dimensions, card: Card) -> None:
    if dimensions.latent:
        _check_size("latents", dimensions.latent, 512)
        _check_size("a latent key's rotated parts", dimensions.head_size - dimensions.latent, 128)
    elif dimensions.head_size not in (16, 32, 64, 128, 256):
        raise BatonError(f"The Triton kernels take head sizes 16, 32, 64, 128 and 256, not {dimensions.head_size}.")
    if dimensions.block_size not in (16, 32, 64, 128):
        raise BatonError(f"The Triton kernels take --block-size 16, 32, 64 or 128, not {dimensions.block_size}.")
    if not INTERPRETED and card.capability < (8, 0):
        raise BatonError(f"The Triton kernels need an Ampere GPU or a later one, not {card.name}. Try --device cpu.")
    if dimensions.kv_codes == "float8":
        need_float8(card, "--kv-cache-dtype fp8")
