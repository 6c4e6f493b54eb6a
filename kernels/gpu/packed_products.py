"""Lays out quantised matrices for the Triton kernels, and launches their products. Tiles change no bits."""

import math

import numpy as np
from triton import cdiv, next_power_of_2

from batonserve.errors import BatonError
from batonserve.kernels.backend import Backend
from batonserve.kernels.cuda_driver import Card
from batonserve.kernels.experts import Groups
from batonserve.kernels.gpu import packed, rounding
from batonserve.kernels.gpu.launch import INTERPRETED, Launcher
from batonserve.kernels.gpu.tiles import Tile
from batonserve.kernels.interface import Matrix, Upload
from batonserve.kernels.packing import SPAN, Packed, Packing, padded
from batonserve.kernels.tensor import DType, Tensor, convert, nbytes

_BITS = {"int8": 8, "float8": 8, "int4": 4, "int2": 2}


def need_float8(card: Card, what: str) -> None:
    if not INTERPRETED and card.capability < (8, 9):
        raise BatonError(f"{what} needs a GPU with float8, from Ada on, and not {card.name}. Use an int8 format.")


class PackedProducts:
    def __init__(self, backend: Backend, launch: Launcher, card: Card, dtype: DType) -> None:
        self._backend, self._launch, self._card, self._dtype = backend, launch, card, dtype
        self._scratch = backend.empty((0,), "uint8")

    def matrix(self, weight: Packed, experts: int, upload: Upload) -> Matrix:
        scheme = weight.scheme
        if scheme.codes == "float8":
            need_float8(self._card, "An FP8 model")
        kind = self._dtype if scheme.group and not scheme.activations else "float32"  # that in which they are used

        def columns(array: np.ndarray | None, dtype: DType) -> Tensor | None:
            return None if array is None else upload(convert(array.T, dtype))

        codes = upload(weight.dense_codes())
        codes = codes.view(codes.shape, "float8") if scheme.codes == "float8" else codes
        bias, order, smoothing = (a if a is None else upload(a) for a in (weight.bias, weight.order, weight.smoothing))
        scales, zeros = upload(convert(weight.scales.T, kind)), columns(weight.zeros, kind)
        packing = Packing(scheme, scales, zeros, columns(weight.lines, "float32"), order, smoothing)
        return Matrix(codes, len(weight) // experts, weight.inputs, bias, packing)

    def run(self, x: Tensor, weight: Matrix, groups: Groups | None, out: Tensor, tile: Tile | None = None) -> None:
        """Gated if `out` is half as wide as the product. A tile's `n` counts the rows of both halves."""
        packing, outputs, launch = weight.packing, out.shape[-1], self._launch.for_rows(len(out))
        assert packing
        slots, gated = out.size // outputs, outputs != weight.outputs
        x, x_scales = self._prepare(launch, x.view((x.size // weight.inputs, weight.inputs)), packing)
        count, most = groups.order.shape if groups else (1, 0)
        tile = tile or self._tile(slots / (count * groups.stride if groups else 1), weight, min(slots, count), packing)
        breadth = tile.n // 2 if gated else tile.n
        down = min(slots, count + slots // tile.m) if groups else cdiv(slots, tile.m)
        matrix = weight.data, packing.scales, packing.zeros, packing.lines, weight.bias
        lists = (groups.counts, groups.order) if groups else (None, None)
        grouping = *lists, count, most, slots // len(x), next_power_of_2(count)
        shape = x.shape[1], outputs, _BITS[packing.scheme.codes], packing.scheme.group, gated
        launch(
            packed.packed_linear,
            (down * cdiv(outputs, breadth),),
            *(x, x_scales, len(x), *matrix, out, *grouping, *shape),
            *(tile.m, breadth, math.gcd(tile.k, padded(weight.inputs))),
            num_warps=tile.warps,
            num_stages=tile.stages,
        )

    def _prepare(self, launch: Launcher, x: Tensor, packing: Packing) -> tuple[Tensor, Tensor | None]:
        """The scratch memory grows during the warm-up, before any graph holds its address."""
        if not packing.prepares:
            return x, None
        (rows, inputs), scheme = x.shape, packing.scheme
        shape, dtype, spans = (rows, padded(inputs)), scheme.activations or x.dtype, padded(inputs) // SPAN
        if (needed := nbytes(shape, dtype) + 4 * rows * spans) > len(self._scratch):
            self._scratch = self._backend.empty((needed,), "uint8")
        out = self._scratch.view(shape, dtype)
        scales = self._scratch[out.nbytes :].view((spans, rows), "float32")
        arguments = x, packing.order, packing.smoothing, out, scales, inputs, scheme.rotated, spans
        tile = next_power_of_2(spans)
        launch(rounding.prepare, (rows,), *arguments, tile, num_warps=min(16, max(1, tile // 4)))
        return out, scales

    def _tile(self, rows: float, weight: Matrix, experts: int, packing: Packing) -> Tile:
        """These choices have not been timed.

        Hopper sums float8 differently in its four-warp product and its one-warp one, so float8 always fills the first.
        """
        roomy, scheme = self._card.capability[0] in (9, 10), packing.scheme
        if self._dtype == "float32" and not scheme.activations:
            return Tile(16, 64, SPAN, 4, 1)
        if rows <= 16:
            narrow = scheme.codes != "float8" and experts * weight.outputs < 64 * self._card.processors
            return Tile(16, 32 if narrow else 64, 2 * SPAN, 2 if narrow else 4, 5 if roomy else 3)
        if rows <= 128:
            return Tile(64, 64, SPAN, 4, 4 if roomy else 3)
        return Tile(128, 128, SPAN, 8, 3 if roomy else 2)
