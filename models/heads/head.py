"""What all heads share.

A head's input at a position is a hidden state there, and the *next* token. It gives the logits of the token after that.
For a position that the model has computed, the state is the model's. Further on, it is the one that the head gave last.
"""

from abc import ABC, abstractmethod
from dataclasses import replace

from batonserve.kernels.batch import Batch, LayerCache
from batonserve.kernels.interface import Kernels, Matrix
from batonserve.kernels.tensor import Tensor
from batonserve.models.heads.target import TargetModel
from batonserve.models.layers.context import Rows
from batonserve.models.layers.layer import LoadedLayer
from batonserve.models.layers.norm import LoadedNorm
from batonserve.models.loading.weights import Weights


class Head(ABC):
    _embedding_norm: LoadedNorm
    _state_norm: LoadedNorm
    _layer: LoadedLayer

    def __init__(self, target: TargetModel, kernels: Kernels, weights: Weights, hidden: int) -> None:
        dimensions = kernels.dimensions
        zeros = kernels.backend.zeros
        self.kernels = kernels
        self.ranks = target.ranks
        self.max_drafting = dimensions.max_seqs // 2
        """Sequences, since a drafted token takes a seat too."""
        self._target = target
        self._workspace = replace(
            target.workspace,
            kernels=kernels,
            hidden=hidden,
            embedding_scale=1.0,
            update_scale=1.0,
            routes=None,
            row_metadata=None,
            adapters={},
            _buffers=[],
        )
        self._load(weights)
        self._rows = self._workspace.allocate(dimensions.max_rows)
        self._states = zeros((dimensions.max_rows, hidden), dimensions.dtype)
        self._halves = zeros((dimensions.max_rows, 2 * hidden), dimensions.dtype)
        self._joined = zeros((dimensions.max_rows, 2 * hidden), dimensions.dtype)
        self._logits = zeros((self.max_drafting, target.config.vocabulary), dimensions.dtype)

    def reload(self, weights: Weights) -> None:
        """After the model has taken these new weights."""
        return None

    def extend(self, batch: Batch, results: Tensor, cache: LayerCache) -> None:
        """Store the KV of the step that the model has just taken. The `batch` has each row's next token."""
        rows = self._rows.first(len(batch.tokens), batch)
        states = self._states[: len(batch.tokens)]
        self._read_target(states)
        self._store(rows, self._join(rows, batch, results, states), batch, cache)

    def draft(self, batch: Batch, results: Tensor, picked: Tensor, cache: LayerCache) -> Tensor:
        """Logits over the model's tokens. Each row goes on from the `picked` one of the last `extend` or `draft`."""
        count = len(batch.tokens)
        rows = self._rows.first(count, batch)
        self.kernels.gather(self._states, picked, rows.residual)
        self._store(rows, self._join(rows, batch, results, rows.residual), batch, cache)
        self._layer.mixer.mix(rows, batch, cache)
        self._layer.finish(rows)
        self._predict(rows, self._states[:count], self._logits[:count])
        return self._logits[:count]

    @property
    def _embedding(self) -> Matrix:
        return self._target.parameters.embedding

    @property
    def _unembedding(self) -> Matrix:
        assert self._target.parameters.unembedding, "a model that pools has no head"
        return self._target.parameters.unembedding

    @abstractmethod
    def _load(self, weights: Weights) -> None: ...

    @abstractmethod
    def _read_target(self, states: Tensor) -> None:
        """Write the state of each row of the model's last step."""

    @abstractmethod
    def _store(self, rows: Rows, joined: Tensor, batch: Batch, cache: LayerCache) -> None:
        """Write the layer's KV, and leave its input in the residual, where a draft's states are at first."""

    @abstractmethod
    def _predict(self, rows: Rows, states: Tensor, logits: Tensor) -> None:
        """From what the layer has given, write the next draft's states and the logits."""

    def _join(self, rows: Rows, batch: Batch, results: Tensor, states: Tensor) -> Tensor:
        """[norm(embedding) | norm(state)]"""
        embedded = rows.update
        halves = self._halves.view((2, *states.shape))
        joined = self._joined[: len(states)]
        self.kernels.embed(batch, results, self._embedding, self.ranks.part(embedded))
        self.ranks.join(embedded)
        self._embedding_norm.of_residual(replace(rows, residual=embedded), None, halves[0])
        self._state_norm.of_residual(replace(rows, residual=states), None, halves[1])
        self.kernels.join_columns(halves, joined)
        return joined

    def _multiply(self, x: Tensor, matrix: Matrix, out: Tensor) -> None:
        """By a matrix of which each rank has some rows."""
        self.kernels.linear(x, matrix, self.ranks.part(out))
        self.ranks.join(out)
