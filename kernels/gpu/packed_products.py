"""Lays out quantised matrices for the Triton kernels, and launches their products. Tiles change no bits."""

import math
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from triton import cdiv, next_power_of_2

from batonserve.errors import BatonError
from batonserve.kernels.backend import Backend
from batonserve.kernels.cuda_driver import Card
from batonserve.kernels.experts import SWIGLU, Gating, Groups
from batonserve.kernels.gpu import float8, packed, rounding
from batonserve.kernels.gpu.fitting import is_roomy, launch_fitted
from batonserve.kernels.gpu.hopper import has_hopper_kernels, packed_tiles
from batonserve.kernels.gpu.launch import INTERPRETED, Launcher
from batonserve.kernels.gpu.packed_operands import Operands, in_bands, pieces_of, zeros_of
from batonserve.kernels.gpu.products import tiled_operands
from batonserve.kernels.gpu.tiles import Tile, Tiles, product_name
from batonserve.kernels.gpu.unpacking import in_runs, in_words
from batonserve.kernels.interface import Matrix, Upload
from batonserve.kernels.packing import SPAN, Packed, Packing, padded
from batonserve.kernels.tensor import DType, Tensor, convert, nbytes

_FEW_ROWS = 16


def has_float8(card: Card) -> bool:
    return INTERPRETED or card.capability >= (8, 9)


def need_float8(card: Card, what: str) -> None:
    if not has_float8(card):
        raise BatonError(f"{what} needs a GPU with float8, from Ada on, and not {card.name}. Use an int8 format.")


def name_of(weight: Matrix, gated: bool, groups: Groups | None) -> str:
    assert weight.packing
    scheme, name = weight.packing.scheme, product_name(weight.outputs // (1 + gated), weight.inputs, gated, groups)
    name += f", {scheme.codes} by {scheme.group or 'row'}{' in bands' if in_bands(weight) else ''}"
    return name + (f" with {scheme.activations}" if scheme.activations else "")


def needs_four_warps(weight: Matrix) -> bool:
    """Hopper sums these codes in one order in its four-warp product, and in another in its one-warp product.

    That has not been ruled out for float4.
    """
    return weight.packing is not None and weight.packing.scheme.codes in ("float8", "float4", "int2")


@dataclass(frozen=True)
class RowTile:
    """As much of a row of inputs as one program prepares."""

    spans: int

    def smaller(self, resource: str) -> "RowTile | None":
        return RowTile(self.spans // 2) if self.spans > 1 else None


def _run_plain(launch: Launcher, operands: Operands, tile: Tile) -> None:
    x, weight, groups, out = operands.x, operands.weight, operands.groups, operands.out
    packing = weight.packing
    assert packing
    scheme = packing.scheme
    outputs = out.shape[-1]
    matrix = weight.data, packing.scales, packing.lines, packing.global_scales, weight.bias
    lists = (groups.counts, groups.order, *groups.order.shape) if groups else (None, None, 1, 0)
    band = float8.BAND if in_bands(weight) else 1
    widened = scheme.is_float and not scheme.activations
    shape = x.shape[1], outputs, scheme.bits, scheme.group, band, zeros_of(weight), widened, operands.halves == 2
    pieces = pieces_of(weight, groups)
    cut = (packed.SIDE_BY_SIDE if tile.style == "pieces" else packed.IN_TURN).value if pieces > 1 else 0
    breadth = tile.n // operands.halves
    depth = math.gcd(tile.k, padded(weight.inputs) // pieces)
    tiling = cut, tile.m, breadth, depth, tile.stages, tile.ahead if launch.eager and not groups else 0
    arguments = x, operands.x_scales, len(x), *matrix, out, *lists, operands.slots // len(x)
    grid = (operands.most_tiles(tile.m) * cdiv(outputs, breadth),)
    launch(packed.packed_linear, grid, *arguments, *shape, *operands.gating, *tiling, num_warps=tile.warps)


def _run_float8(launch: Launcher, operands: Operands, tile: Tile) -> None:
    x, weight, out = operands.x, operands.weight, operands.out
    assert weight.packing
    rows, outputs = out.shape
    height = 16 * tile.warps
    breadth = tile.n // operands.halves
    tiles = tiled_operands(x, weight, out, height, breadth, SPAN)
    shape = rows, outputs, x.shape[1] // SPAN, operands.halves == 2, tile.m // height, tile.stages
    arguments = *tiles, operands.x_scales, weight.packing.scales, weight.bias, *shape
    launch(float8.float8_linear, (cdiv(rows, tile.m) * cdiv(outputs, breadth),), *arguments, num_warps=tile.warps)


class PackedProducts:
    def __init__(self, backend: Backend, launch: Launcher, card: Card, dtype: DType, tiles: Tiles) -> None:
        self._backend, self._launch, self._card, self._dtype, self._tiles = backend, launch, card, dtype, tiles
        self._scratch = backend.empty((0,), "uint8")

    def matrix(self, weight: Packed, experts: int, upload: Upload) -> Matrix:
        """On a card without FP8, such weights are widened in the kernel, and activations stay as they are."""
        if weight.scheme.activations == "float8" and not has_float8(self._card):
            weight = replace(weight, scheme=replace(weight.scheme, activations=None))
        scheme = weight.scheme
        is_dense = scheme.activations or scheme.bits == 2
        codes = upload(weight.dense_codes() if is_dense else in_runs(weight.codes, scheme))
        if scheme.activations == "float8":
            codes = codes.view(codes.shape, "float8")
        line_rows = None if weight.lines is None else weight.lines.T
        others = weight.bias, line_rows, weight.order, weight.smoothing, weight.global_scales
        bias, lines, order, smoothing, global_scales = (array if array is None else upload(array) for array in others)
        packing = Packing(scheme, upload(self._steps(weight, experts)), None, lines, order, smoothing, global_scales)
        return Matrix(codes, len(weight) // experts, weight.inputs, bias, packing)

    def _steps(self, weight: Packed, experts: int) -> np.ndarray:
        """The scales, as [groups, bands of rows, 1], or with the zeros beside them [..., 2]."""
        scheme = weight.scheme
        if scheme.codes == "float4":
            return in_words(weight)
        steps = np.stack([array.T for array in (weight.scales, weight.zeros) if array is not None], -1)
        if scheme.activations == "float8":
            banded = steps[:, :: float8.BAND]
            if np.array_equal(banded.repeat(float8.BAND, 1), steps):
                steps = banded
        scales_weights = scheme.group and not (scheme.activations or scheme.is_float)  # and not their sums
        return convert(steps, self._dtype if scales_weights else "float32")

    def linear(self, x: Tensor, weight: Matrix, groups: Groups | None, out: Tensor, gating: Gating = SWIGLU) -> None:
        tuned = self._tiles.find(name_of(weight, out.shape[-1] != weight.outputs, groups), len(out))
        is_usable = tuned and (tuned.tile.style != "persistent" or has_hopper_kernels(self._card))
        tile = tuned.tile if tuned and is_usable else self.choose(weight, groups, out)
        operands = Operands(*self._prepare(x, weight, len(out)), weight, groups, out, gating)
        launch_fitted(tile, partial(self._multiply, operands))

    def run(
        self, x: Tensor, weight: Matrix, groups: Groups | None, out: Tensor, tile: Tile, gating: Gating = SWIGLU
    ) -> None:
        """Gated if `out` is half as wide as the product. A tile's `n` counts the rows of both halves."""
        self._multiply(Operands(*self._prepare(x, weight, len(out)), weight, groups, out, gating), tile)

    def _multiply(self, operands: Operands, tile: Tile) -> None:
        launch = self._launch.for_rows(len(operands.out))
        if tile.style == "persistent":
            from batonserve.kernels.gpu.hopper.packed_launch import multiply

            multiply(launch, self._card, operands, tile)
        elif tile.style == "tma":
            _run_float8(launch, operands, tile)
        else:
            _run_plain(launch, operands, tile)

    def choose(self, weight: Matrix, groups: Groups | None, out: Tensor) -> Tile:
        """Where none was tuned. With few rows, a narrow matrix is unpacked sooner by many small programs."""
        assert weight.packing
        is_narrow = weight.outputs < 128 * self._card.processors and not weight.packing.scheme.activations
        if not groups and len(out) <= (_FEW_ROWS if is_narrow else _FEW_ROWS // 2):
            return self.plain(weight, groups, out)
        persistent = self.persistent(weight, groups, out)
        return persistent[0] if persistent else self.plain(weight, groups, out)

    def persistent(self, weight: Matrix, groups: Groups | None, out: Tensor) -> list[Tile]:
        """The tiles of Hopper's own kernels, if they can serve. The likely fastest comes first."""
        if has_hopper_kernels(self._card) and packed_tiles.suits(weight, out):
            return packed_tiles.ranked(self._card, weight, groups, out)
        return []

    def plain(self, weight: Matrix, groups: Groups | None, out: Tensor) -> Tile:
        """A tile that suits any shape, once it is fitted to the card."""
        assert weight.packing
        roomy, scheme, slots = is_roomy(self._card), weight.packing.scheme, out.size // out.shape[-1]
        rows, experts = (slots / groups.everyone, min(slots, len(groups.counts))) if groups else (slots, 1)
        if self._dtype == "float32" and not scheme.activations:
            return Tile(16, 64, SPAN, 4, 1)
        if rows <= _FEW_ROWS and pieces_of(weight, groups) > 1:
            height, alone = max(2, next_power_of_2(slots)), roomy and weight.outputs <= 32 * self._card.processors
            if height <= 4:  # a program that is alone on its processor must have more on the way
                return Tile(height, 32 if alone else 16, 2 * SPAN, 4, 3, "pieces")
            return Tile(height, 32, SPAN, 4, 5 if alone else 3, "pieces")
        if rows <= _FEW_ROWS:
            narrow = not needs_four_warps(weight) and experts * weight.outputs < 64 * self._card.processors
            return Tile(16, 32 if narrow else 64, 2 * SPAN, 2 if narrow else 4, 5 if roomy else 3, ahead=512)
        if rows <= 128 and groups and scheme.codes == "float4":
            return Tile(64, 128, SPAN, 4, 3)
        if rows <= 128:
            return Tile(64, 64, SPAN, 4, 4 if roomy else 3)
        if self.takes_tma(weight, groups, out):
            return Tile(128, 128, SPAN, 4, 3, "tma")
        return Tile(128, 128, SPAN, 8, 3 if roomy else 2)

    def takes_tma(self, weight: Matrix, groups: Groups | None, out: Tensor) -> bool:
        suits = in_bands(weight) and not groups and out.shape[-1] % float8.BAND == 0
        return suits and self._card.capability[0] == 9 and self._dtype != "float32"

    def _prepare(self, x: Tensor, weight: Matrix, tokens: int) -> tuple[Tensor, Tensor | None]:
        """The scratch memory grows during the warm-up, before any graph holds its address."""
        packing = weight.packing
        assert packing
        x = x.view((x.size // weight.inputs, weight.inputs))
        if not packing.prepares:
            return x, None
        (rows, inputs), scheme = x.shape, packing.scheme
        shape, dtype, spans = (rows, padded(inputs)), scheme.activations or x.dtype, padded(inputs) // SPAN
        if (needed := nbytes(shape, dtype) + 4 * rows * spans) > len(self._scratch):
            self._scratch = self._backend.empty((needed,), "uint8")
        out = self._scratch.view(shape, dtype)
        scales = self._scratch[out.nbytes :].view((spans, rows), "float32")
        arguments = x, packing.order, packing.smoothing, out, scales, inputs, scheme.rotated, spans
        launch = self._launch.for_rows(tokens)

        def prepare(tile: RowTile) -> None:
            grid = rows, cdiv(spans, tile.spans)
            launch(rounding.prepare, grid, *arguments, tile.spans, num_warps=min(16, max(1, tile.spans // 4)))

        launch_fitted(RowTile(next_power_of_2(spans)), prepare)
        return out, scales
