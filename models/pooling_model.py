"""A decoder without its unembedding. Its trunk leaves every row's last hidden state, for embeddings and scores."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from batonserve.kernels.batch import Batch, LayerCache
from batonserve.kernels.interface import Kernels
from batonserve.kernels.tensor import Tensor, convert
from batonserve.models.adapters import AdapterSlots
from batonserve.models.config import ModelConfig
from batonserve.models.decoder import Decoder, Parameters
from batonserve.models.layers.context import Context
from batonserve.models.loading.quantized.formats import EMBEDDING, UNEMBEDDING
from batonserve.models.loading.weights import Weights
from batonserve.models.pooling import Reranker
from batonserve.models.routes import RouteLayout
from batonserve.models.shard import Ranks

SCORE_HEAD = "score.weight"


@dataclass(frozen=True)
class AdaptedScore:
    """What an adapter makes of the unembedding's rows for a reranker's true and false token."""

    rows: np.ndarray | None
    """From a table of its own."""
    change: np.ndarray | None
    """From its factors."""

    @classmethod
    def of(
        cls, reranker: Reranker, table: np.ndarray | None, factors: tuple[np.ndarray, np.ndarray] | None
    ) -> "AdaptedScore":
        tokens = _score_tokens(reranker)
        rows = None if table is None else convert(table[tokens], "float32").astype(np.float64)
        if not factors:
            return cls(rows, None)
        down, up = factors
        terms = up[tokens].T[:, :, None].astype(np.float64) * down[:, None, :]
        return cls(rows, np.cumsum(terms, axis=0)[-1])  # a product's order of summation would vary between hosts

    def apply(self, base_rows: np.ndarray) -> np.ndarray:
        rows = base_rows if self.rows is None else self.rows
        return rows if self.change is None else rows + self.change


class PoolingModel(Decoder):
    def __init__(
        self,
        config: ModelConfig,
        kernels: Kernels,
        weights: Weights,
        ranks: Ranks,
        routes: RouteLayout | None,
        adapters: AdapterSlots | None,
    ) -> None:
        assert config.pooling, "the model declares how it pools"
        self.pooling = config.pooling
        super().__init__(config, kernels, weights, ranks, routes, finishes=True, adapters=adapters)

    @property
    def hidden_states(self) -> Tensor:
        """Of the last trunk's rows, after the final norm."""
        return self._all_rows.normed

    def load(self, weights: Weights) -> None:
        embedding = self._load_embedding(weights)
        layers = self._load_layers(weights, "model.layers")
        final_norm = self.config.final_norm.load(Context(self._workspace, weights, "model"))
        self._parameters = Parameters(embedding, layers, final_norm, unembedding=None)
        if isinstance(self.pooling, Reranker):
            on_device = self._read_score_rows(weights, self.pooling)
            self._score_rows = convert(self._kernels.backend.download(on_device), "float32").astype(np.float64)

    def project(self, pooled: np.ndarray, adapted: AdaptedScore | None = None) -> np.ndarray:
        """An embedding as it is, or a reranker's score before any sigmoid.

        A score is computed on the host and rounded once, since 16-bit logits would make many documents tie.
        """
        if not isinstance(self.pooling, Reranker):
            return pooled
        rows = adapted.apply(self._score_rows) if adapted else self._score_rows
        products = [math.fsum((row * pooled).tolist()) for row in rows]
        if self.pooling.true_token is None:
            return np.array(products)
        true_logit, *false_logit = map(self._logit, products)
        return np.array([true_logit - sum(false_logit)])

    def _logit(self, product: float) -> float:
        logit = product * self.config.logits_scale
        cap = self.config.logits_cap
        return cap * math.tanh(logit / cap) if cap else logit

    def _read_score_rows(self, weights: Weights, reranker: Reranker) -> Tensor:
        """The `score` head, or the unembedding's rows for the true and the false token."""
        config = self.config
        if reranker.true_token is None:
            return weights.read({SCORE_HEAD: (1, config.hidden)})
        name = UNEMBEDDING if weights.separate_head or not config.tied else EMBEDDING
        return weights.read({name: (config.vocabulary, config.hidden)}, _score_tokens(reranker))

    def _run(
        self,
        indices: Sequence[int],
        batch: Batch,
        results: Tensor,
        caches: list[LayerCache],
        on_layer: Callable[[int], None],
    ) -> None:
        super()._run(indices, batch, results, caches, on_layer)
        rows = self._all_rows.first(len(batch.tokens))
        self._parameters.final_norm.of_residual(rows, self._parameters.layers[-1].output(rows))


def _score_tokens(reranker: Reranker) -> np.ndarray:
    return np.array([token for token in (reranker.true_token, reranker.false_token) if token is not None])
