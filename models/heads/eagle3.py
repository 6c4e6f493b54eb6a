"""An EAGLE-3 head. It joins the inputs of a few of the model's layers, and drafts from a smaller vocabulary.

It has weights of its own, which stay when the model's are replaced.
"""

from dataclasses import replace
from pathlib import Path

import numpy as np

from batonserve.errors import BatonError
from batonserve.kernels.batch import Batch, LayerCache
from batonserve.kernels.drafting_sets import drafting_kernels
from batonserve.kernels.interface import Kernels, Matrix
from batonserve.kernels.tensor import Tensor
from batonserve.models.heads.eagle3_config import Eagle3Config
from batonserve.models.heads.head import Head
from batonserve.models.heads.target import TargetModel
from batonserve.models.layers.context import Context, Rows
from batonserve.models.layers.norm import LoadedNorm
from batonserve.models.loading.checkpoint import open_checkpoint
from batonserve.models.loading.checkpoint_weights import CheckpointWeights
from batonserve.models.loading.pytorch_bin import PYTORCH_BIN, read_pytorch_bin
from batonserve.models.loading.quantized.formats import EMBEDDING, UNEMBEDDING
from batonserve.models.loading.weights import Weights


class Eagle3Weights(CheckpointWeights):
    def __init__(self, kernels: Kernels, folder: Path, config: Eagle3Config) -> None:
        is_pickled = (folder / PYTORCH_BIN).exists() and not any(folder.glob("*.safetensors"))
        arrays = read_pytorch_bin(folder / PYTORCH_BIN) if is_pickled else open_checkpoint(folder)
        if not any(name.endswith("hidden_norm.weight") for name in arrays):
            raise BatonError(f"{folder} is not an EAGLE-3 head: its layer has no hidden_norm.")
        super().__init__(kernels, arrays, config.body, "torch")
        self.tables = {EMBEDDING, UNEMBEDDING} & self._arrays.keys()
        """Those that it has. For the others it uses the model's."""
        self.tokens = np.arange(config.draft_vocab_size)
        """The model's id for each of the head's."""
        offsets = arrays.get("d2t")
        if offsets is None and config.draft_vocab_size != config.body.vocabulary:
            raise BatonError(f"The head in {folder} has a draft_vocab_size, and no tensor d2t.")
        if offsets is not None:
            is_sound = offsets.dtype.kind == "i" and offsets.shape == self.tokens.shape
            self.tokens = self.tokens + offsets if is_sound else np.array([-1])
        if not 0 <= self.tokens.min() <= self.tokens.max() < config.body.vocabulary:
            raise BatonError(f"In {folder}, d2t must lead from each of the head's tokens to one of the model's.")


class Eagle3Head(Head):
    def __init__(self, config: Eagle3Config, target: TargetModel, kernels: Kernels, weights: Weights) -> None:
        self._config = config
        super().__init__(target, kernels, weights, config.body.hidden)
        dimensions = kernels.dimensions
        zeros = kernels.backend.zeros
        self._drafting_kernels = drafting_kernels(kernels)
        self._features = zeros((dimensions.max_rows, len(config.taps) * target.config.hidden), dimensions.dtype)
        self._own_logits = zeros((self.max_drafting, config.draft_vocab_size), dimensions.dtype)
        self.ranks.reserve(self._own_logits)
        tokens = weights.tokens if isinstance(weights, Eagle3Weights) else np.arange(config.draft_vocab_size)
        columns = np.full(target.config.vocabulary, -1, np.int32)
        columns[tokens] = np.arange(len(tokens))
        self._columns = kernels.backend.upload(columns)

    @property
    def _embedding(self) -> Matrix:
        return self._own_embedding or super()._embedding

    @property
    def _unembedding(self) -> Matrix:
        return self._own_unembedding or super()._unembedding

    def _load(self, weights: Weights) -> None:
        config = self._config
        body = config.body
        shard = self.ranks.shard
        context = Context(self._workspace, weights, "model.layers.0")

        def load_norm(name: str) -> LoadedNorm:
            return replace(body.final_norm, name=name).load(context)

        tables = weights.tables if isinstance(weights, Eagle3Weights) else {UNEMBEDDING}
        has_other_width = body.hidden != self._target.config.hidden
        self._own_embedding = self._own_unembedding = None
        if EMBEDDING in tables or has_other_width:
            table = weights.read_columns(EMBEDDING, (body.vocabulary, body.hidden), shard.rank, shard.size)
            self._own_embedding = self.kernels.matrix(table)
        if config.taps:
            self._load_fc(weights)
        self._embedding_norm = load_norm("input_layernorm")
        self._state_norm = load_norm("hidden_norm")
        self._layer = config.layer.load(context)
        self._final_norm = body.final_norm.load(Context(self._workspace, weights, "model"))
        if UNEMBEDDING in tables or has_other_width or config.draft_vocab_size != body.vocabulary:
            shape = config.draft_vocab_size, body.hidden
            self._own_unembedding = self.kernels.matrix(weights.read({UNEMBEDDING: shape}, shard.rows(shape[0])))

    def _load_fc(self, weights: Weights) -> None:
        config = self._config
        target = self._target.config
        parts = len(config.taps)
        inputs = parts * target.hidden
        if config.norm_before_fc and config.fc_norm:
            raise BatonError("An EAGLE-3 head with both norm_before_fc and fc_norm is not supported.")
        self._whole_gain = weights.read_gain("input_norm.weight", inputs, 1) if config.norm_before_fc else None
        names = [f"fc_norm.{part}.weight" for part in range(parts) if config.fc_norm]
        self._part_gains = [weights.read_gain(name, target.hidden, 1) for name in names]

        own_rows = self.ranks.shard.rows(config.body.hidden)
        scale = 1.0 if config.norm_before_fc or config.fc_norm else target.embedding_scale  # the taps' unit
        fc = weights.read_derived({"fc.weight": (config.body.hidden, inputs)}, lambda fc: fc[0][own_rows] * scale)
        self._fc = self.kernels.matrix(fc)

    def _read_target(self, states: Tensor) -> None:
        if not self._config.taps:
            return self._target.write_last_states(states)
        kernels = self.kernels
        epsilon = self._config.body.epsilon / self._target.config.embedding_scale**2
        tapped = self._target.tapped_states(len(states))
        features = self._features[: len(states)]
        for part, gain in enumerate(self._part_gains):
            kernels.add_norm(tapped[part], None, gain, epsilon, tapped[part])
        kernels.join_columns(tapped, features)
        if self._whole_gain is not None:
            kernels.add_norm(features, None, self._whole_gain, epsilon, features)
        self._multiply(features, self._fc, states)

    def _store(self, rows: Rows, joined: Tensor, batch: Batch, cache: LayerCache) -> None:
        if self._config.norm_before_residual:
            self._state_norm.in_place(rows.residual)
        self._layer.mixer.store(joined, rows, batch, cache)

    def _predict(self, rows: Rows, states: Tensor, logits: Tensor) -> None:
        own_logits = self._own_logits[: len(logits)]
        normed = self._final_norm.of_residual(rows, self._layer.output(rows))
        self._multiply(normed, self._unembedding, own_logits)
        self._drafting_kernels.spread(own_logits, self._columns, logits)
        self.kernels.backend.copy(states, normed if self._config.norm_output else rows.residual)
