"""Runs a model's layers, on one rank or several.

A step has two parts. `trunk` runs every row up to the last layer's mixer, which completes the KV cache. `head` runs
the rest, for the rows that sample.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from batonserve.kernels.batch import Batch, LayerCache
from batonserve.kernels.interface import Kernels, Matrix
from batonserve.kernels.tensor import Tensor
from batonserve.kernels.vision_sets import vision_kernels
from batonserve.models.adapted_ends import AdaptedEnds
from batonserve.models.adapters import AdapterSlots
from batonserve.models.config import ModelConfig
from batonserve.models.layers.context import Context, Workspace
from batonserve.models.layers.layer import LoadedLayer
from batonserve.models.layers.norm import LoadedNorm
from batonserve.models.loading.quantized.formats import EMBEDDING
from batonserve.models.loading.weights import Weights
from batonserve.models.routes import RouteLayout
from batonserve.models.row_metadata import RowMetadata
from batonserve.models.shard import Ranks, Shard


@dataclass(frozen=True)
class Parameters:
    """All that a change of weights replaces."""

    embedding: Matrix
    layers: list[LoadedLayer]
    final_norm: LoadedNorm
    unembedding: Matrix | None
    """None in a model that pools."""


class Decoder:
    def __init__(
        self,
        config: ModelConfig,
        kernels: Kernels,
        weights: Weights,
        ranks: Ranks | None = None,
        routes: RouteLayout | None = None,
        finishes: bool = False,
        adapters: AdapterSlots | None = None,
    ) -> None:
        """With `routes`, the caches end with their layers, and each token's choice of experts is stored there.

        A decoder that `finishes` takes every row through the whole of the last layer.
        """
        dimensions = kernels.dimensions
        self.config = config
        self.ranks = ranks or Ranks(kernels, Shard())
        self.adapters = adapters
        self.row_metadata = None
        if adapters or config.vision:
            self.row_metadata = RowMetadata(kernels, config.row_inputs, config.hidden, config.vision)
        self._adapted_ends = None
        if adapters and self.row_metadata:
            self._adapted_ends = AdaptedEnds(kernels, adapters, self.row_metadata)
        self._deepstack_layers = config.vision.levels - 1 if config.vision else 0
        self._vision_kernels = vision_kernels(kernels) if self._deepstack_layers else None
        self._kernels = kernels
        self._routes = routes
        self._workspace = Workspace(
            kernels=kernels,
            ranks=self.ranks,
            hidden=config.hidden,
            embedding_scale=config.embedding_scale,
            update_scale=config.update_scale,
            routes=routes,
            row_metadata=self.row_metadata,
            adapters={name: (each, adapters.groups) for name, each in adapters.products.items()} if adapters else {},
        )
        self.load(weights)
        self._trunk_finishes = (
            finishes or self._parameters.layers[-1].needs_all_rows or config.layers <= self._deepstack_layers
        )
        self._all_rows = self._workspace.allocate(dimensions.max_rows)
        self._sampling_rows = self._workspace.allocate(dimensions.max_seqs)
        logits_rows = dimensions.max_seqs if self._parameters.unembedding else 0
        self.logits = kernels.backend.zeros((logits_rows, config.vocabulary), dimensions.dtype)
        self.ranks.reserve(self.logits)

    @property
    def layer_bytes(self) -> int:
        return sum(matrix.nbytes for layer in self._parameters.layers for matrix in layer.matrices)

    def load(self, weights: Weights) -> None:
        """A rank has some columns of the embedding and some rows of the unembedding, so only a lone rank ties them."""
        config = self.config
        shard = self.ranks.shard
        table = config.vocabulary, config.hidden
        embedding = self._load_embedding(weights)
        layers = self._load_layers(weights, "model.layers")
        if weights.separate_head or not config.tied:
            unembedding = weights.read_unembedding(table, shard.rows(config.vocabulary))
        elif shard.size > 1:
            unembedding = self._kernels.matrix(weights.read({EMBEDDING: table}, shard.rows(config.vocabulary)))
        else:
            unembedding = embedding
        final_norm = config.final_norm.load(Context(self._workspace, weights, "model"), config.logits_scale)
        self._parameters = Parameters(embedding, layers, final_norm, unembedding)

    def trunk(
        self, batch: Batch, results: Tensor, caches: list[LayerCache], on_layer: Callable[[int], None] = lambda _: None
    ) -> None:
        """`on_layer` is told how many layers' KV has been queued."""
        self._run(range(self.config.layers), batch, results, caches, on_layer)

    def rehearse(self, batch: Batch, results: Tensor, block: LayerCache) -> None:
        """A trunk of padding with one layer of each kind, which is enough to make every kernel compile."""
        layers = self._parameters.layers
        one_of_each_kind = {layer.kind: index for index, layer in enumerate(layers)}
        last = len(layers) - 1
        caches = [block] * (len(layers) + (self._routes.layers if self._routes else 0))
        self._run([*one_of_each_kind.values(), last], batch, results, caches, lambda _: None)

    def head(self, picked: Tensor) -> Tensor:
        """The logits of the `picked` rows of the last trunk."""
        kernels = self._kernels
        parameters = self._parameters
        assert parameters.unembedding, "a model that pools has no logits"
        last = parameters.layers[-1]
        rows = self._sampling_rows.first(len(picked))
        kernels.gather(self._all_rows.residual, picked, rows.residual)
        if self._trunk_finishes:
            kernels.gather(self._all_rows.update, picked, rows.update)
        else:
            kernels.gather(self._all_rows.buffers[last.mixer.mixed], picked, rows.buffers[last.mixer.mixed])
            last.finish(rows)
        normed = parameters.final_norm.of_residual(rows, last.output(rows))
        logits = self.logits[: len(picked)]
        kernels.linear(normed, parameters.unembedding, self.ranks.part(logits))
        if self._adapted_ends:
            self._adapted_ends.unembed(normed, picked, self.ranks.part(logits))
        self.ranks.join(logits)
        if self.config.logits_cap:
            kernels.cap(logits, self.config.logits_cap)
        return logits

    def _load_embedding(self, weights: Weights) -> Matrix:
        shard = self.ranks.shard
        table = self.config.vocabulary, self.config.hidden
        return self._kernels.matrix(weights.read_columns(EMBEDDING, table, shard.rank, shard.size))

    def _load_layers(self, weights: Weights, prefix: str) -> list[LoadedLayer]:
        return [
            layer.load(Context(self._workspace, weights, f"{prefix}.{index}", index))
            for index, layer in enumerate(self.config.stack)
        ]

    def _run(
        self,
        indices: Sequence[int],
        batch: Batch,
        results: Tensor,
        caches: list[LayerCache],
        on_layer: Callable[[int], None],
    ) -> None:
        if self.row_metadata and self.row_metadata.horizons is not None:
            batch = replace(batch, horizons=self.row_metadata.horizons[: len(batch.tokens)])
        rows = self._all_rows.first(len(batch.tokens), batch, caches)
        alone = self.ranks.shard.size == 1
        self._embed(batch, results, rows.residual)
        if self.adapters and self.row_metadata:
            self._kernels.group(self.row_metadata.slots[: len(batch.tokens)], self.adapters.groups)
        update = None
        for count, index in enumerate(indices, 1):
            layer = self._parameters.layers[index]
            cache = caches[index]
            group_batch = batch.for_group(cache.group)
            layer.store(rows, update, group_batch, cache)
            if alone:
                on_layer(index + 1)
            layer.mixer.mix(rows, group_batch, cache)
            if not alone:  # only now is it known that every rank has stored its heads
                on_layer(index + 1)
            if count < len(indices) or self._trunk_finishes:
                layer.finish(rows)
            if count <= self._deepstack_layers:
                self._add_features(count, rows.residual)
            update = layer.output(rows)
        if self._routes:
            self.ranks.meet()

    def _embed(self, batch: Batch, results: Tensor, out: Tensor) -> None:
        self._kernels.embed(batch, results, self._parameters.embedding, self.ranks.part(out))
        if self._adapted_ends:
            self._adapted_ends.embed(batch, results, self.ranks.part(out))
        self.ranks.join(out)
        if self.row_metadata and self.config.vision:
            self._kernels.overlay(self.row_metadata.feature_level(0), self.row_metadata.feature_rows[: len(out)], out)

    def _add_features(self, level: int, residual: Tensor) -> None:
        """DeepStack: each of the first layers ends by adding a level of features to the rows of images."""
        metadata = self.row_metadata
        assert metadata and self._vision_kernels, "features have levels only in a model that sees"
        indices = metadata.feature_rows.view((len(residual), 1))
        self._vision_kernels.add_rows(metadata.feature_level(level), indices, None, residual)
