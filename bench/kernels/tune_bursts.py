"""Finds tiles for quantised products and for experts. Each is timed alone, on weights that come from memory."""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from triton import cdiv, next_power_of_2
from triton.runtime.errors import OutOfResources

from batonserve.bench.kernels.inputs import COLD_BYTES
from batonserve.bench.kernels.limits import graph_seconds
from batonserve.engine.config import EngineConfig
from batonserve.kernels.experts import Groups
from batonserve.kernels.gpu.fitting import launch_fitted
from batonserve.kernels.gpu.kernel_set import TritonKernels
from batonserve.kernels.gpu.launch import INTERPRETED
from batonserve.kernels.gpu.packed_operands import pieces_of
from batonserve.kernels.gpu.packed_products import name_of, needs_four_warps
from batonserve.kernels.gpu.tiles import Choice, Tile, product_name
from batonserve.kernels.interface import Matrix
from batonserve.kernels.packing import SPAN, Scheme
from batonserve.kernels.tensor import Tensor
from batonserve.models.loading.quantized.rounding import quantize
from batonserve.models.traits import Experts

ROWS = (2, 8, 16, 32, 64, 128, 256, 512, 2048, 8192)
_MOST_CALLS = 64
_MOST_PERSISTENT = 3


def usable(tiles: Iterable[Tile], launch: Callable[[Tile], None]) -> list[Tile]:
    """Those that fit the card. They are compiled side by side."""

    def compiled(tile: Tile) -> Tile | None:
        with contextlib.suppress(OutOfResources):
            launch(tile)
            return tile
        return None

    with ThreadPoolExecutor(1 if INTERPRETED else None) as pool:
        return [tile for tile in pool.map(compiled, dict.fromkeys(tiles)) if tile]


def candidates(rows: float, quantised: bool, gated: bool, style: str | None) -> Iterator[Tile]:
    """For so many rows to each matrix. `style` is one that the product can take besides the plain one.

    An unquantised tile's `n` counts one half of a gated product.
    """
    snug = next_power_of_2(int(np.ceil(rows)))
    if snug <= 32:
        heights = [max(snug, 16), *([8] if quantised and snug <= 8 else [])]
        shapes = [(16, 256, 1, 8), (32, 256, 2, 5), (32, 512, 2, 4), (64, 128, 4, 6), (64, 256, 4, 4), (128, 128, 4, 4)]
    elif quantised:
        heights = [height for height in (64, 128, 256) if snug // 2 <= height <= snug] or [128, 256]
        shapes = [(32, 128, 2, 4), (64, 128, 4, 3), (64, 128, 4, 5), (128, 128, 4, 3), (128, 128, 8, 3)]
    else:
        heights = [32, 64] if snug <= 64 else [64, 128]
        shapes = [(64, 128, 4, 4), (128, 64, 4, 3), (128, 64, 4, 5), (128, 64, 8, 4), (256, 64, 8, 4)]
    for m, (width, k, warps, stages) in itertools.product(heights, shapes):
        n = width // 2 if gated and not quantised else width
        if n >= 16 and m * width <= 4096 * warps:
            yield Tile(m, n, k, warps, stages, ahead=512 if quantised and snug <= 32 else 0)
    if style == "pieces" and snug <= 16:
        for shape in (
            (8, 256, 2, 3),
            (16, 128, 4, 3),
            (16, 256, 4, 3),
            (32, 128, 4, 4),
            (32, 256, 4, 3),
            (32, 256, 4, 5),
        ):
            yield Tile(max(snug, 2), *shape, "pieces")
    if style == "tma" and snug >= 64:
        for m, warps, stages in ((64, 4, 3), (64, 4, 4), (128, 4, 3), (128, 8, 4), (256, 8, 3)):
            yield Tile(m, SPAN, SPAN, warps, stages, "tma")


class Product:
    def __init__(
        self, kernels: TritonKernels, shape: tuple[int, int], gated: bool, scheme: Scheme | None, of: Experts | None
    ) -> None:
        self._kernels, self._gated, self._experts, self._random = kernels, gated, of, np.random.default_rng(0)
        (outputs, inputs), self._count = shape, of.count + of.shared if of else 1
        if scheme:  # rounding is slow, so one band of rows is repeated
            band = quantize(self._random.normal(0, 0.02, (SPAN, inputs)).astype(np.float32), scheme)
            packed = band[np.arange(self._count * outputs) % SPAN]

        def matrix() -> Matrix:
            if scheme:
                return kernels.packed_matrix(packed, self._count, kernels.backend.upload)
            return kernels.matrix(kernels.normal((self._count, outputs, inputs), 0, 0.02))

        self._weights = [first := matrix(), *(matrix() for _ in range(min(COLD_BYTES // first.nbytes, _MOST_CALLS)))]
        self._gain, groups = kernels.normal((inputs,), 0, 1.0), self._groups(1)
        self.name = (
            name_of(first, gated, groups) if scheme else product_name(outputs // (1 + gated), inputs, gated, groups)
        )

    def timings(self, rows: int, tried: Iterable[Tile] = ()) -> dict[Tile, float]:
        """Of those tiles, or else those candidates, that give the plain one's bits. That comes first."""
        kernels, weight, slots = self._kernels, self._weights[0], self._experts.routing.slots if self._experts else 1
        middle = (slots,) if self._experts else ()
        x = kernels.normal((rows, *(() if self._gated else middle), weight.inputs), 0, 1.0)
        out, expected = (
            kernels.normal((rows, *middle, weight.outputs // (1 + self._gated)), key, 1.0) for key in (1, 2)
        )
        read = weight.nbytes * min(rows * slots, self._count) // self._count
        count = 2 if rows > 1024 else min(max(2, cdiv(COLD_BYTES, read)), _MOST_CALLS)
        calls = [(matrix, self._groups(rows)) for matrix in itertools.islice(itertools.cycle(self._weights), count)]
        groups, row = calls[0][1], kernels.normal((1, weight.inputs), 3, 1.0)

        def agrees(tile: Tile) -> bool:
            kernels.backend.copy(out, kernels.normal(out.shape, 1, 1.0))
            self._run(x, weight, groups, out, tile)
            return kernels.products.equal(out, expected)

        def seconds(tile: Tile) -> float:
            def chain() -> None:
                for call in calls:
                    kernels.add_norm(row, None, self._gain, 1e-6, row)
                    self._run(x, *call, out, tile)

            return graph_seconds(kernels.backend, chain) / count

        if groups and not weight.packing:
            plain = kernels.mixture.plain(weight, groups, out)
        else:
            plain = kernels.packed.plain(weight, groups, out)
        plain = launch_fitted(plain, lambda tile: self._run(x, weight, groups, expected, tile))
        style = "tma" if kernels.packed.takes_tma(weight, groups, out) else None
        style = "pieces" if weight.packing and pieces_of(weight, groups) > 1 else style
        persistent = kernels.packed.persistent(weight, groups, out)[:_MOST_PERSISTENT] if weight.packing else []
        tried = tried or [
            *persistent,
            *candidates(rows * slots / self._count, bool(weight.packing), self._gated, style),
        ]
        tried = (tile for tile in tried if tile.warps >= 4 or not needs_four_warps(weight))
        fitting = usable([plain, *tried], lambda tile: self._run(x, weight, groups, out, tile))
        return {tile: seconds(tile) for tile in fitting if agrees(tile)}

    def _run(self, x: Tensor, weight: Matrix, groups: Groups | None, out: Tensor, tile: Tile) -> None:
        if groups and not weight.packing:
            self._kernels.mixture.run(x, weight, groups, out, tile)
        else:
            self._kernels.packed.run(x, weight, groups, out, tile)

    def _groups(self, rows: int) -> Groups | None:
        """Rows choose evenly, and all use the shared experts."""
        if not (experts := self._experts):
            return None
        backend, chosen = self._kernels.backend, self._random.random((rows, experts.count)).argsort(1)
        choices = np.hstack([chosen[:, : experts.top_k], np.tile(np.arange(experts.count, self._count), (rows, 1))])
        most = self._kernels.dimensions.max_rows  # it is compiled in, so one value serves all sizes
        groups = Groups(backend.zeros((self._count,), "int32"), backend.zeros((self._count, most), "int32"))
        self._kernels.group(backend.upload(choices.astype(np.int32)), groups)
        return groups


def run(engine_config: EngineConfig, kernels: TritonKernels, say: Callable[[str], None]) -> dict[str, list[Choice]]:
    found: dict[str, list[Choice]] = {}
    for product in products(engine_config, kernels):
        found[product.name] = []
        for rows in (rows for rows in ROWS if rows <= engine_config.dimensions.max_rows):
            times = product.timings(rows)
            best, plain = min(times, key=times.__getitem__), next(iter(times.values()))
            found[product.name].append(Choice(rows, best, False))
            say(f"{product.name}, {rows} rows: {best}, {times[best] * 1e6:.1f} µs against {plain * 1e6:.1f}")
    return found


def products(engine_config: EngineConfig, kernels: TritonKernels) -> Iterator[Product]:
    config, format = engine_config.source.config, engine_config.format
    experts = config.experts
    if format and format.dense:
        all_sparse = experts and len(experts.layers) == config.layers
        unused = ("logits", "gate_up", "down") if all_sparse else ("logits",)
        for name, shape in config.products.items():
            if name not in unused:
                yield Product(kernels, shape, name == "gate_up", format.dense, None)
        if format.unembedding and not config.tied:
            yield Product(kernels, config.products["logits"], False, format.unembedding, None)
    if experts:
        scheme = format.experts or format.dense if format else None
        yield Product(kernels, (2 * experts.intermediate, config.hidden), True, scheme, experts)
        yield Product(kernels, (config.hidden, experts.intermediate), False, scheme, experts)
