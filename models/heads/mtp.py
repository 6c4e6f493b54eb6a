"""A model's own head for multi-token prediction (MTP): a projection, and one more layer like the model's.

It shares the model's embedding and unembedding. Its states, like the model's, are taken after a final norm.
"""

from dataclasses import replace

from batonserve.kernels.batch import Batch, LayerCache
from batonserve.kernels.tensor import Tensor
from batonserve.models.heads.head import Head
from batonserve.models.heads.mtp_config import MTPConfig
from batonserve.models.heads.target import TargetModel
from batonserve.models.layers.context import Context, Rows
from batonserve.models.layers.norm import LoadedNorm
from batonserve.models.loading.weights import Weights


class MTPHead(Head):
    def __init__(self, config: MTPConfig, target: TargetModel, weights: Weights) -> None:
        self._config = config
        super().__init__(target, target.workspace.kernels, weights, target.config.hidden)

    def reload(self, weights: Weights) -> None:
        self._load(weights)

    def _load(self, weights: Weights) -> None:
        config = self._config
        hidden = self._workspace.hidden

        def load_norm(stem: str) -> LoadedNorm:
            prefix, _, name = stem.partition(".")
            return replace(self._target.config.final_norm, name=name).load(Context(self._workspace, weights, prefix))

        self._embedding_norm = load_norm(config.embedding_norm)
        self._state_norm = load_norm(config.state_norm)
        own_rows = self.ranks.shard.rows(hidden)
        weight = weights.read({f"{config.projection}.weight": (hidden, 2 * hidden)}, own_rows)
        bias = weights.read({f"{config.projection}.bias": (hidden,)}, own_rows) if config.projection_bias else None
        self._projection = self.kernels.matrix(weight, bias)
        self._layer = config.layer.load(Context(self._workspace, weights, config.block))
        self._final_norm = load_norm(config.final_norm)

    def _read_target(self, states: Tensor) -> None:
        self._target.write_last_states(states)

    def _store(self, rows: Rows, joined: Tensor, batch: Batch, cache: LayerCache) -> None:
        self._multiply(joined, self._projection, rows.residual)
        self._layer.store(rows, None, batch, cache)

    def _predict(self, rows: Rows, states: Tensor, logits: Tensor) -> None:
        self._final_norm.of_residual(rows, self._layer.output(rows), states)
        self._multiply(states, self._unembedding, logits)
