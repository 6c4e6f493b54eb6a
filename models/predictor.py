"""ERNIE-4.5's head for multi-token prediction: one more layer, which tells the token after next.

Its input at a position is the model's last hidden state there, and the *next* token. It shares the model's embedding,
final norm and unembedding, and its KV is one more layer of the model's cache.
"""

from dataclasses import replace

from batonserve.kernels.batch import Batch, LayerCache
from batonserve.kernels.tensor import Tensor
from batonserve.models.decoder import Decoder
from batonserve.models.parameters import read_layer
from batonserve.models.weights import Weights


class Predictor(Decoder):
    def __init__(self, target: Decoder, weights: Weights) -> None:
        """The target must be one that `finishes`."""
        self._target, config, kernels = target, target.config, target._kernels
        sparse = config.experts if config.experts and 0 in config.experts.layers else None
        super().__init__(replace(config, layers=1, experts=sparse), kernels, weights)
        rows, dtype = kernels.dimensions.max_rows, kernels.dimensions.dtype
        self._states = kernels.backend.zeros((rows, config.hidden), dtype)
        self._halves, self._joined = (kernels.backend.zeros((rows, 2 * config.hidden), dtype) for _ in "ab")

    def load(self, weights: Weights) -> None:
        """After the target."""
        hidden = self.config.hidden
        layer = read_layer(self.config, weights, self.ranks.shard, self._mixtures, "model.mtp_block", 0)
        self._parameters = replace(self._target._parameters, layers=[layer])
        self._gains = [weights.read_gain(f"model.mtp_{part}_norm.0.weight", hidden, 1) for part in ("emb", "hidden")]
        weight = weights.read({"model.mtp_linear_proj.0.weight": (hidden, 2 * hidden)})
        bias = weights.read({"model.mtp_linear_proj.0.bias": (hidden,)}) if self.config.output_bias else None
        self._projection = self._kernels.matrix(weight, bias)

    def extend(self, batch: Batch, results: Tensor, cache: LayerCache) -> None:
        """Store the KV of the step that the target has just taken. The `batch` has each row's next token."""
        rows, theirs = (model._all_rows.first(len(batch.tokens)) for model in (self, self._target))
        self._fuse(batch, results, theirs.residual, theirs.update, rows.residual)
        self._store(0, rows, None, batch, cache)

    def start_from(self, picked: Tensor) -> None:
        """The next trunk goes on from these rows of the target's last step. Later ones go on from the head before."""
        self._kernels.gather(self._target._all_rows.residual, picked, self._states[: len(picked)])

    def head(self, picked: Tensor) -> Tensor:
        logits = super().head(picked)
        self._kernels.backend.copy(self._states[: len(picked)], self._sampling_rows.residual[: len(picked)])
        return logits

    def _embed(self, batch: Batch, results: Tensor, out: Tensor) -> None:
        self._fuse(batch, results, self._states[: len(out)], None, out)

    def _fuse(self, batch: Batch, results: Tensor, states: Tensor, update: Tensor | None, out: Tensor) -> None:
        kernels, halves, joined = self._kernels, self._halves.view((2, *out.shape)), self._joined[: len(out)]
        super()._embed(batch, results, out)
        kernels.add_norm(out, None, self._gains[0], self._epsilon, halves[0])
        kernels.add_norm(states, update, self._gains[1], self._epsilon, halves[1])
        kernels.join_columns(halves, joined)
        kernels.linear(joined, self._projection, out)
