"""`baton bench tune`: finds the fastest tiles for a model's matrix products, and stores them for this card.

Every candidate is timed alone in a short burst. The best few then compete inside the model under sustained load, where
the card is at its power limit, and the kernel that spends less energy beats the one that won the burst.
"""

import math
from collections.abc import Callable
from pathlib import Path

from batonserve.bench.kernels import tune_bursts
from batonserve.bench.kernels.inputs import COLD_BYTES, gpu_kernels, scattered_batch
from batonserve.bench.kernels.limits import graph_seconds, seconds
from batonserve.engine.config import EngineConfig
from batonserve.kernels.batch import LayerCache
from batonserve.kernels.gpu import tiles
from batonserve.kernels.gpu.kernel_set import TritonKernels
from batonserve.kernels.gpu.tiles import Choice, Tile
from batonserve.kernels.interface import Matrix
from batonserve.models.decoder import Decoder
from batonserve.models.layers.mlp import Activation, GatedMLP
from batonserve.models.loading.weights import DummyWeights

ROWS = (16, 32, 64, 128, 192, 256, 384, 512, 768, 1024, 1536, 2048, 8192)
_FINALISTS = 3
_LAYERS, _CONTEXT = 6, 640
_NOISE = 0.003


class Product:
    """One shape of product, timed as a model runs it: behind another kernel, on weights that come from memory."""

    def __init__(
        self, kernels: TritonKernels, outputs: int, inputs: int, gated: bool, most_rows: int, gelu: bool = False
    ) -> None:
        self.gated = gated
        self._gelu = gated and gelu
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
            self._kernels.products.run(self._x[:rows], weight, self._out[:rows], tile, self._gelu)
            return
        self._kernels.backend.matmul(self._x[:rows], weight.data, self._scratch[:rows])
        if self.gated:
            self._kernels.swiglu(self._scratch[:rows], self._out[:rows], self._gelu)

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
        products.run_fitted(self._x[:rows], weight, self._expected[:rows], plain, self._gelu)
        self.run(rows, weight, tile)
        return products.equal(self._expected[:rows], self._out[:rows])

    def timings(self, rows: int) -> dict[Tile | None, float]:
        tried = tiles.candidates(self._kernels.backend.card(), rows, self.gated)
        usable = tune_bursts.usable(tried, lambda tile: self.run(rows, self._weights[0], tile))
        return {tile: self.seconds(rows, tile) for tile in (None, *usable) if self.agrees(rows, tile)}


class Steps:
    """A few of the model's layers, stepping without pause: decoding, or prefilling above the batch's limit."""

    def __init__(self, engine_config: EngineConfig, kernels: TritonKernels) -> None:
        self._kernels = kernels
        config = engine_config.source.config.with_stack((engine_config.source.config.stack * _LAYERS)[:_LAYERS])
        self._model = Decoder(config, kernels, DummyWeights(kernels, 0))
        self._context = (
            min(_CONTEXT, engine_config.dimensions.max_length)
            // engine_config.dimensions.block_size
            * engine_config.dimensions.block_size
        )
        blocks = engine_config.dimensions.max_seqs * self._context // engine_config.dimensions.block_size
        self._cache = [
            LayerCache(kernels.normal((blocks, *engine_config.block_shape), key, 1.0)) for key in range(_LAYERS)
        ]

    def seconds(self, rows: int) -> float:
        kernels, backend = self._kernels, self._kernels.backend
        count = 1 if rows <= kernels.dimensions.max_seqs else 128
        batch = scattered_batch(kernels, rows // count, self._context, count)

        def step() -> None:
            self._model.trunk(batch, batch.words, self._cache)

        step()
        replay = backend.capture(step)
        return seconds(backend, replay, math.ceil(0.04 / seconds(backend, replay, 1, 1)), 3)


def run(engine_config: EngineConfig, say: Callable[[str], None]) -> Path:
    """With a quantisation, only the products in its format are tuned."""
    kernels = gpu_kernels(engine_config)
    found = tune_bursts.run(engine_config, kernels, say)
    if not engine_config.format:
        kernels.products.tiles.tuned |= found
        found |= _tune_dense(engine_config, kernels, say)
    card = kernels.backend.card()
    tiles.write_tiles(path := tiles.user_file(card), card, tiles.read_tiles(path) | found)
    return path


def _tune_dense(
    engine_config: EngineConfig, kernels: TritonKernels, say: Callable[[str], None]
) -> dict[str, list[Choice]]:
    finalists = _shortlist(engine_config, kernels)
    tuned = kernels.products.tiles.tuned
    tuned |= {name: [choices[0] for choices in by_rows.values()] for name, by_rows in finalists.items()}
    steps = Steps(engine_config, kernels)
    for index, rows in enumerate(rows for rows in ROWS if rows <= engine_config.dimensions.max_rows):
        for name, by_rows in finalists.items():
            if rows not in by_rows or name == tiles.product_name(
                *engine_config.source.config.products["logits"], gated=False
            ):
                continue
            times: dict[Choice, float] = {}
            for choice in by_rows[rows]:
                tuned[name][index] = choice
                times[choice] = steps.seconds(rows) * (1 + _NOISE if times else 1)
            best = tuned[name][index] = min(times, key=times.__getitem__)
            spread = ", ".join(f"{time * 1e3:.3f}" for time in times.values())
            say(f"{name}, {rows} rows: {'the vendor' if best.vendor else best.tile}, of {spread} ms")
    return {name: tuned[name] for name in finalists}


def _shortlist(engine_config: EngineConfig, kernels: TritonKernels) -> dict[str, dict[int, list[Choice]]]:
    """For each product and row count, the choices worth a second look, the likeliest first."""
    finalists: dict[str, dict[int, list[Choice]]] = {}
    gelu = any(mlp.activation is Activation.GELU_TANH for mlp in engine_config.source.config.parts(GatedMLP))
    for name, (outputs, inputs) in engine_config.source.config.products.items():
        if outputs % 16 or inputs % 8:
            continue  # the copy engine needs aligned rows
        most = max(
            engine_config.dimensions.max_seqs if name == "logits" else engine_config.dimensions.max_rows, ROWS[0]
        )
        product = Product(kernels, outputs, inputs, name == "gate_up", most, gelu)
        by_rows = finalists[tiles.product_name(outputs // (1 + product.gated), inputs, product.gated)] = {}
        for rows in (rows for rows in ROWS if rows <= most):
            timings = product.timings(rows)
            vendor = timings.pop(None, math.inf)
            ours = sorted((tile for tile in timings if tile), key=timings.__getitem__)[:_FINALISTS]
            by_rows[rows] = [Choice(rows, tile, False) for tile in ours]
            if vendor < 1.25 * timings[ours[0]]:
                likely = rows > 128 and vendor < 1.05 * timings[ours[0]]
                by_rows[rows].insert(0 if likely else len(ours), Choice(rows, ours[0], True))
    return finalists
