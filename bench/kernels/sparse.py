"""`baton bench sparse`: steps of a few layers with sparse attention, in a short context and in a long one.

The cache holds random values, so no prompt is prefilled, and the chosen keys lie all over it.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from rich.table import Table

from batonserve.bench.kernels.inputs import scattered_batch
from batonserve.bench.kernels.limits import graph_seconds
from batonserve.engine.config import EngineConfig
from batonserve.errors import BatonError
from batonserve.kernels.batch import Batch, LayerCache
from batonserve.kernels.interface import Kernels
from batonserve.kernels.sparse_sets import sparse_kernels
from batonserve.kernels.tensor import Tensor, convert
from batonserve.models.config import ModelConfig
from batonserve.models.decoder import Decoder
from batonserve.models.layers.sparse_attention import SparseAttention
from batonserve.models.loading.weights import DummyWeights


class Case(NamedTuple):
    sequences: int
    context: int
    tokens: int = 1
    """Of each sequence, at the end of its context."""


LAYERS = 3
"""In DeepSeek and GLM, these have no experts yet."""
CONTEXTS = 4096, 131072
CHUNK = 2048
CASES = [
    Case(sequences, context, tokens) for sequences, tokens in ((1, 1), (16, 1), (1, CHUNK)) for context in CONTEXTS
]


class Parts:
    """One layer's choice and attention on random queries, and dense attention for comparison."""

    def __init__(self, attention: SparseAttention, kernels: Kernels, most_rows: int) -> None:
        dimensions = kernels.dimensions
        heads = attention.indexer.index_n_heads
        self._kernels = kernels
        self.sparse = sparse_kernels(kernels, heads, attention.indexer.index_topk)
        self.index_queries = kernels.normal((most_rows, heads, attention.index_size), 0, 1.0)
        projected = np.random.default_rng(0).normal(size=(most_rows, attention.index_size + heads))
        self.projected = kernels.backend.upload(convert(projected, "float32"))
        self._queries = kernels.normal((most_rows, dimensions.heads, dimensions.head_size), 1, 1.0)
        self.out = kernels.backend.zeros((most_rows, dimensions.heads, dimensions.latent), dimensions.dtype)
        self._scale = dimensions.head_size**-0.5

    def choose(self, batch: Batch, cache: Tensor) -> None:
        rows = len(batch.positions)
        self.sparse.choose(self.index_queries[:rows], self.projected[:rows], batch, cache)

    def attend(self, batch: Batch, cache: Tensor) -> None:
        rows = len(batch.positions)
        self.sparse.attention(self._queries[:rows], cache, batch, self.out[:rows], self._scale)

    def attend_densely(self, batch: Batch, cache: Tensor) -> None:
        rows = len(batch.positions)
        self._kernels.latent_attention(self._queries[:rows], cache, batch, self.out[:rows], self._scale)


def time_cases(config: ModelConfig, kernels: Kernels, cases: Sequence[Case]) -> list[dict[str, Any]]:
    backend = kernels.backend
    dimensions = kernels.dimensions
    model = Decoder(config, kernels, DummyWeights(kernels, 0))
    parts = Parts(config.parts(SparseAttention)[0], kernels, max(case.sequences * case.tokens for case in cases))
    no_results = backend.zeros((1, 1), "int32")
    blocks = max(case.sequences * case.context for case in cases) // dimensions.block_size
    caches = [LayerCache(kernels.normal((blocks, *dimensions.block_shape), key, 1.0)) for key in range(config.layers)]

    def measure(case: Case) -> dict[str, Any]:
        batch = scattered_batch(kernels, *case)
        picked = backend.upload(np.arange(1, case.sequences + 1, dtype=np.int32) * case.tokens - 1)

        def step() -> None:
            model.trunk(batch, no_results, caches)
            model.head(picked)

        def of_a_layer(part: Callable[[Batch, Tensor], None]) -> float:
            def in_every_layer() -> None:
                for cache in caches:
                    part(batch, cache.blocks)

            return graph_seconds(backend, in_every_layer) / len(caches)

        return case._asdict() | {
            "step_seconds": graph_seconds(backend, step),
            "choice_seconds": of_a_layer(parts.choose),
            "attention_seconds": of_a_layer(parts.attend),
            "dense_attention_seconds": of_a_layer(parts.attend_densely),
        }

    return list(map(measure, cases))


def run(engine_config: EngineConfig, kernels: Kernels) -> dict[str, Any]:
    whole = engine_config.source.config
    if not whole.parts(SparseAttention):
        raise BatonError("This benchmark needs a --shape with sparse attention, such as deepseek-v3.2.")
    config = whole.with_stack(whole.stack[:LAYERS])
    return {
        "shape": engine_config.settings.model,
        "card": kernels.backend.card().name,
        "layers": config.layers,
        "cases": time_cases(config, kernels, CASES),
    }


def table(report: dict[str, Any]) -> Table:
    shown = Table("step", "context", "whole, µs", "a layer's choice", "its attention", "dense attention", box=None)
    shown.title = f"{report['layers']} layers of {report['shape']} on {report['card']}"
    for case in report["cases"]:
        kind = f"decode {case['sequences']}" if case["tokens"] == 1 else f"prefill {case['tokens']}"
        times = (case[f"{part}_seconds"] for part in ("step", "choice", "attention", "dense_attention"))
        shown.add_row(kind, str(case["context"]), *(f"{seconds * 1e6:.1f}" for seconds in times))
    return shown
