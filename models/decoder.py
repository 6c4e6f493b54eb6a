"""The decoder that all the architectures share, on one rank or several.

A step has two parts. `trunk` runs every row up to the last layer's attention, which completes the KV cache. `head`
runs the rest, for the rows that sample. All activations live in buffers made once, so that graphs can be captured.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from batonserve.kernels.batch import Batch, LayerCache
from batonserve.kernels.interface import Kernels, Matrix
from batonserve.kernels.tensor import Tensor
from batonserve.models.adapters import AdapterSlots
from batonserve.models.config import ModelConfig
from batonserve.models.experts import ExpertLayer, Mixture
from batonserve.models.marks import Marks
from batonserve.models.parameters import read_parameters
from batonserve.models.rope import rotations
from batonserve.models.routes import RouteLayout
from batonserve.models.shard import Ranks, Shard
from batonserve.models.weights import Weights


@dataclass(frozen=True)
class _Activations:
    residual: Tensor
    normed: Tensor
    update: Tensor
    qkv: Tensor
    attended: Tensor
    gate_up: Tensor
    gated: Tensor

    @classmethod
    def allocate(cls, config: ModelConfig, kernels: Kernels, shard: Shard, rows: int) -> "_Activations":
        """Ranks that share out a step's rows round their number up, so there are some to spare."""
        dimensions, queries = kernels.dimensions, config.heads * config.head_size
        qkv, inner = (dimensions.heads + 2 * dimensions.kv_heads) * config.head_size, config.intermediate
        widths = *[config.hidden] * 3, qkv, queries, 2 * shard.width(inner), inner
        return cls(*(kernels.backend.zeros((rows + shard.size - 1, width), dimensions.dtype) for width in widths))

    def first(self, rows: int) -> "_Activations":
        return _Activations(*(tensor[:rows] for tensor in vars(self).values()))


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
        """With `routes`, the cache ends with their layers, and each token's choice of experts is stored there.

        A decoder that `finishes` takes every row through the whole of the last layer.
        """
        self.config = config
        self._kernels = kernels
        self.ranks = ranks = ranks or Ranks(kernels, Shard())
        self._routes = routes
        self.adapters = adapters
        self.marks = Marks(config, kernels) if adapters or config.vision else None
        self._defers = not (
            routes or ranks.by_requests or finishes or adapters or config.image_experts or config.parallel
        )
        """Whether the last layer's MLP is left to `head`."""
        dimensions, scales = kernels.dimensions, config.scales
        self._mixtures = [
            Mixture(e, config.hidden, kernels, ranks) for e in (config.experts, config.image_experts) if e
        ]
        self.load(weights)
        turns = rotations(config.rope, config.head_size, dimensions.max_length) * scales.attention**0.5
        self._rotations = kernels.backend.upload(turns)  # which multiply both Q and K
        # A norm undoes any scale, so the residual is kept in units of the embedding's.
        self._epsilon, self._share = config.epsilon / scales.embedding**2, scales.update / scales.embedding
        self._all_rows = _Activations.allocate(config, kernels, ranks.shard, dimensions.max_rows)
        self._sampling_rows = _Activations.allocate(config, kernels, ranks.shard, dimensions.max_seqs)
        self.logits = kernels.backend.zeros((dimensions.max_seqs, config.vocabulary), dimensions.dtype)
        ranks.reserve(self._all_rows.update, self._all_rows.attended, self._all_rows.gated, self.logits)

    @property
    def layer_bytes(self) -> int:
        return sum(matrix.nbytes for layer in self._parameters.layers for matrix in layer.matrices)

    def load(self, weights: Weights) -> None:
        self._parameters = read_parameters(self.config, self._kernels, weights, self.ranks.shard, self._mixtures)

    def trunk(
        self, batch: Batch, results: Tensor, cache: list[LayerCache], stored: Callable[[int], None] = lambda _: None
    ) -> None:
        """`stored` is told how many layers' KV has been queued."""
        self._run(range(self.config.layers), batch, results, cache, stored)

    def rehearse(self, batch: Batch, results: Tensor, block: LayerCache) -> None:
        """A trunk of padding with one layer of each kind, which is enough to make every kernel compile."""
        kinds, last = {layer.kind: index for index, layer in enumerate(self._parameters.layers)}, self.config.layers - 1
        cache = [block] * (self.config.layers + (self._routes.layers if self._routes else 0))
        self._run([*kinds.values(), last], batch, results, cache, lambda _: None)

    def head(self, picked: Tensor) -> Tensor:
        """The logits of the `picked` rows of the last trunk."""
        kernels, rows, logits = self._kernels, self._sampling_rows.first(len(picked)), self.logits[: len(picked)]
        kernels.gather(self._all_rows.residual, picked, rows.residual)
        if self._defers:
            kernels.gather(self._all_rows.attended, picked, rows.attended)
            self._after_attention(self.config.layers - 1, rows, None)
        else:
            kernels.gather(self._all_rows.update, picked, rows.update)
        self._add_norm(rows, rows.update, self._parameters.final_gain)
        self._linear(rows.normed, self._parameters.unembedding, logits)
        if self.config.logits_cap:
            kernels.cap(logits, self.config.logits_cap)
        return logits

    def _run(
        self,
        layers: Sequence[int],
        batch: Batch,
        results: Tensor,
        cache: list[LayerCache],
        stored: Callable[[int], None],
    ) -> None:
        kernels, ranks, rows = self._kernels, self.ranks, self._all_rows.first(len(batch.tokens))
        self._embed(batch, results, rows.residual)
        if self.adapters and self.marks:
            kernels.group(self.marks.slots[: len(batch.tokens)], self.adapters.groups)
        for count, index in enumerate(layers, 1):
            self._store(index, rows, rows.update if count > 1 else None, batch, cache[index])
            if ranks.shard.size == 1:
                stored(index + 1)
            rule = self._parameters.layers[index].window, self.config.attention_cap
            kernels.attention(
                rows.qkv, cache[index].blocks, batch.for_group(cache[index].group), ranks.part(rows.attended), *rule
            )
            ranks.join(rows.attended)
            if ranks.shard.size > 1:  # only now is it known that every rank has stored its heads
                stored(index + 1)
            if count == len(layers) and self._defers:
                break
            choices = self._after_attention(index, rows, batch.positions)
            if self._routes and choices and (experts := self.config.experts):
                extra, at = self._routes.place(experts.layers.index(index))
                kept = cache[extra - self._routes.layers]
                kernels.store_choices(choices, experts.top_k, batch.for_group(kept.group), kept.blocks, at)
        if self._routes:
            ranks.meet()

    def _embed(self, batch: Batch, results: Tensor, out: Tensor) -> None:
        self._kernels.embed(batch, results, self._parameters.embedding, self.ranks.part(out))
        self.ranks.join(out)
        if self.marks and self.config.vision:
            self._kernels.overlay(self.marks.features, self.marks.feature_rows[: len(out)], out)

    def _store(self, index: int, rows: _Activations, update: Tensor | None, batch: Batch, cache: LayerCache) -> None:
        layer, turns = self._parameters.layers[index], self.marks.turns if self.marks else None
        self._add_norm(rows, update, layer.attention_gain)
        self._product(rows.normed, layer.qkv, rows.qkv, (index, "qkv"))
        self._kernels.rope_store(
            rows.qkv,
            layer.head_gains,
            self.config.epsilon,
            self._rotations,
            batch.for_group(cache.group),
            cache.blocks,
            turns,
        )

    def _after_attention(self, index: int, rows: _Activations, positions: Tensor | None) -> Tensor | None:
        """Leaves the MLP's output in `update`, for the next norm to add. Gives the choice of experts, if any."""
        layer = self._parameters.layers[index]
        self._linear(rows.attended, layer.output, rows.update, (index, "output"))
        if layer.update_gains:
            self._norm_update(rows, layer.update_gains[0])
        # A parallel layer wants only the sum, and keeps the norm that attention had.
        self._add_norm(rows, rows.update, layer.mlp_gain, rows.update if self.config.parallel else None)
        choices = self._mlp(index, rows, positions)
        if layer.update_gains:
            self._norm_update(rows, layer.update_gains[1])
        return choices

    def _mlp(self, index: int, rows: _Activations, positions: Tensor | None) -> Tensor | None:
        kernels, layer, count = self._kernels, self._parameters.layers[index], len(rows.normed)
        if isinstance(layer.mlp, ExpertLayer):
            if not (layer.image_mlp and self.marks):
                return self._mixtures[0](layer.mlp, rows.normed, positions, rows.update)
            texts, images, aside = self.marks.text_rows[:count], self.marks.image_rows[:count], self.marks.aside[:count]
            self._mixtures[0](layer.mlp, rows.normed, texts, rows.update)
            self._mixtures[1](layer.image_mlp, rows.normed, images, aside)
            kernels.overlay(aside, images, rows.update)
            return None
        if self.adapters or self.config.gelu:
            self._product(rows.normed, layer.mlp.gate_up, rows.gate_up, (index, "gate_up"))
            kernels.swiglu(rows.gate_up, self.ranks.part(rows.gated), self.config.gelu)
        else:
            kernels.gated_linear(rows.normed, layer.mlp.gate_up, rows.gate_up, self.ranks.part(rows.gated))
        self.ranks.join(rows.gated)
        self._linear(rows.gated, layer.mlp.down, rows.update, (index, "down"))
        return None

    def _add_norm(self, rows: _Activations, update: Tensor | None, gain: Tensor, out: Tensor | None = None) -> None:
        normed = rows.normed if out is None else out
        self._kernels.add_norm(rows.residual, update, gain, self._epsilon, normed, self._share, self.config.centred)

    def _norm_update(self, rows: _Activations, gain: Tensor) -> None:
        self._kernels.add_norm(rows.update, None, gain, self.config.epsilon, rows.update, 1.0, self.config.centred)

    def _linear(self, x: Tensor, weight: Matrix, out: Tensor, place: tuple[int, str] | None = None) -> None:
        self._product(x, weight, self.ranks.part(out), place)
        self.ranks.join(out)

    def _product(self, x: Tensor, weight: Matrix, out: Tensor, place: tuple[int, str] | None) -> None:
        """This rank's columns. `place` is the layer and the product, by which adapters are found."""
        self._kernels.linear(x, weight, out)
        if self.adapters and place:
            self._kernels.add_low_rank(x, self.adapters.products[place], self.adapters.groups, out)
