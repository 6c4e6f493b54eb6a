"""`baton bench tune`: times candidate tiles for a model's matrix products, and stores the fastest for this card."""

import contextlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from triton.runtime.errors import OutOfResources

from batonserve.bench.limits import graph_seconds
from batonserve.engine.assembly import load_kernels
from batonserve.engine.plan import Plan
from batonserve.errors import BatonError
from batonserve.kernels.gpu import tiles
from batonserve.kernels.gpu.kernel_set import TritonKernels
from batonserve.kernels.gpu.tiles import Choice, Tile
from batonserve.kernels.interface import Matrix

ROWS = (16, 32, 64, 128, 192, 256, 384, 512, 768, 1024, 1536, 2048, 4096, 8192)
COLD_BYTES = 2**28
"""Weights are rotated through this many bytes, so that none is found in L2."""


class Product:
    """One shape of product, timed as a model runs it: behind another kernel, on weights that come from memory."""

    def __init__(self, kernels: TritonKernels, outputs: int, inputs: int, gated: bool, most_rows: int) -> None:
        self.gated = gated
        self._kernels = kernels
        copies = max(2, -(-COLD_BYTES // (2 * outputs * inputs)))
        self._weights = [kernels.matrix(kernels.normal((outputs, inputs), key, 0.02)) for key in range(copies)]
        self._x = kernels.normal((most_rows, inputs), 0, 1.0)
        empty, dtype = kernels.backend.empty, kernels.dimensions.dtype
        self._out, self._expected = (empty((most_rows, outputs // 2 if gated else outputs), dtype) for _ in range(2))
        self._scratch = empty((most_rows, outputs), dtype) if gated else self._out
        self._gain = kernels.normal((inputs,), 0, 1.0)

    def run(self, rows: int, weight: Matrix, tile: Tile | None) -> None:
        """With no tile, the vendor's."""
        if tile:
            self._kernels.products.run(self._x[:rows], weight, self._out[:rows], tile)
            return
        self._kernels.backend.matmul(self._x[:rows], weight.data, self._scratch[:rows])
        if self.gated:
            self._kernels.swiglu(self._scratch[:rows], self._out[:rows])

    def seconds(self, rows: int, tile: Tile | None) -> float:
        def chain() -> None:
            for weight in weights:
                self._kernels.add_norm(self._x[:1], None, self._gain, 1e-6, self._x[:1])
                self.run(rows, weight, tile)

        weights = self._weights if rows <= 1024 else self._weights[:2]
        return graph_seconds(self._kernels.backend, chain) / len(weights)

    def agrees(self, rows: int, tile: Tile | None) -> bool:
        products, weight = self._kernels.products, self._weights[0]
        plain = products.tiles.plain(rows, self._out.shape[1], self.gated)
        products.run(self._x[:rows], weight, self._expected[:rows], plain)
        self.run(rows, weight, tile)
        return products.equal(self._expected[:rows], self._out[:rows])

    def timings(self, rows: int) -> dict[Tile | None, float]:
        def compiled(tile: Tile) -> Tile | None:
            with contextlib.suppress(OutOfResources):
                self.run(rows, self._weights[0], tile)
                return tile
            return None

        with ThreadPoolExecutor() as pool:
            tried = dict.fromkeys(tiles.candidates(self._kernels.backend.card(), rows, self.gated))
            usable = [tile for tile in pool.map(compiled, tried) if tile]
        return {tile: self.seconds(rows, tile) for tile in (None, *usable) if self.agrees(rows, tile)}


def gpu_kernels(plan: Plan) -> TritonKernels:
    kernels = load_kernels(plan)
    if not isinstance(kernels, TritonKernels) or plan.dimensions.dtype == "float32":
        raise BatonError("This benchmark needs a GPU and a 16-bit --dtype.")
    return kernels


def run(plan: Plan, say: Callable[[str], None]) -> Path:
    kernels = gpu_kernels(plan)
    card = kernels.backend.card()
    path = tiles.user_file(card)
    stored = tiles.read_tiles(path)
    for name, (outputs, inputs) in plan.source.config.products.items():
        most = max(plan.dimensions.max_seqs if name == "logits" else plan.dimensions.max_rows, ROWS[0])
        if outputs % 16 or inputs % 8:
            say(f"{name}: left as it is, because its rows are not aligned")
            continue
        product, choices = Product(kernels, outputs, inputs, name == "gate_up", most), []
        for rows in (rows for rows in ROWS if rows <= most):
            timings = product.timings(rows)
            vendor = timings.pop(None, float("inf"))
            best = min((tile for tile in timings if tile), key=timings.__getitem__)
            choices.append(Choice(rows, best, vendor < timings[best]))
            say(f"{name}, {rows} rows: {timings[best] * 1e6:.1f} µs, the vendor's {vendor * 1e6:.1f} µs; {best}")
        stored[tiles.product_name(outputs // 2 if product.gated else outputs, inputs, product.gated)] = choices
        tiles.write_tiles(path, card, stored)
    return path
