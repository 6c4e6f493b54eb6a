"""ERNIE-4.5's head for multi-token prediction: one more layer, which tells the token after next.

Its input at a position is the model's last hidden state there, and the *next* token. It shares the model's embedding,
final norm and unembedding, and its KV is one more layer of the model's cache.
"""

from dataclasses import replace

from batonserve.kernels.batch import Batch, LayerCache
from batonserve.kernels.tensor import Tensor
from batonserve.models.decoder import Decoder
from batonserve.models.layers.attention import Attention
from batonserve.models.layers.norm import Update
from batonserve.models.loading.weights import Weights


class MTPHead(Decoder):
    def __init__(self, target: Decoder, weights: Weights) -> None:
        """The target must be one that `finishes`. The head's layer is like its first."""
        config = target.config
        kernels = target._kernels
        self._target = target
        super().__init__(config.with_stack(config.stack[:1]), kernels, weights)
        rows = kernels.dimensions.max_rows
        dtype = kernels.dimensions.dtype
        self._states = kernels.backend.zeros((rows, config.hidden), dtype)
        self._halves = kernels.backend.zeros((rows, 2 * config.hidden), dtype)
        self._joined = kernels.backend.zeros((rows, 2 * config.hidden), dtype)

    def load(self, weights: Weights) -> None:
        """After the target."""
        hidden = self.config.hidden
        self._parameters = replace(self._target._parameters, layers=self._load_layers(weights, "model.mtp_block"))
        self._embedding_gain = weights.read_gain("model.mtp_emb_norm.0.weight", hidden, 1)
        self._state_gain = weights.read_gain("model.mtp_hidden_norm.0.weight", hidden, 1)
        biased = any(attention.output_bias for attention in self.config.parts(Attention))
        weight = weights.read({"model.mtp_linear_proj.0.weight": (hidden, 2 * hidden)})
        bias = weights.read({"model.mtp_linear_proj.0.bias": (hidden,)}) if biased else None
        self._projection = self._kernels.matrix(weight, bias)

    def extend(self, batch: Batch, results: Tensor, cache: LayerCache) -> None:
        """Store the KV of the step that the target has just taken. The `batch` has each row's next token."""
        rows = self._all_rows.first(len(batch.tokens))
        theirs = self._target._all_rows.first(len(batch.tokens))
        self._fuse(batch, results, theirs.residual, self._target._parameters.layers[-1].output(theirs), rows.residual)
        self._parameters.layers[0].store(rows, None, batch.for_group(cache.group), cache)

    def start_from(self, picked: Tensor) -> None:
        """The next trunk goes on from these rows of the target's last step. Later ones go on from the head before."""
        self._kernels.gather(self._target._all_rows.residual, picked, self._states[: len(picked)])

    def head(self, picked: Tensor) -> Tensor:
        logits = super().head(picked)
        self._kernels.backend.copy(self._states[: len(picked)], self._sampling_rows.residual[: len(picked)])
        return logits

    def _embed(self, batch: Batch, results: Tensor, out: Tensor) -> None:
        self._fuse(batch, results, self._states[: len(out)], None, out)

    def _fuse(self, batch: Batch, results: Tensor, states: Tensor, update: Update | None, out: Tensor) -> None:
        kernels = self._kernels
        epsilon = self._parameters.final_norm.residual_epsilon
        halves = self._halves.view((2, *out.shape))
        joined = self._joined[: len(out)]
        super()._embed(batch, results, out)
        kernels.add_norm(out, None, self._embedding_gain, epsilon, halves[0])
        values, norm = update or (None, None)
        kernels.add_norm(states, values, self._state_gain, epsilon, halves[1], update_norm=norm)
        kernels.join_columns(halves, joined)
        kernels.linear(joined, self._projection, out)
