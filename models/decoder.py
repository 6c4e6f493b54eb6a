"""The dense decoder that Llama, Qwen2, Qwen3 and ERNIE-4.5 share.

A step has two parts. `trunk` runs every row up to the last layer's attention, which completes the KV cache. `head`
runs the rest, for the rows that sample. All activations live in buffers made once, so that graphs can be captured.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from batonserve.kernels.batch import Batch
from batonserve.kernels.interface import Kernels, Matrix
from batonserve.kernels.tensor import Tensor
from batonserve.models.config import ModelConfig
from batonserve.models.rope import rotations
from batonserve.models.weights import Weights


@dataclass(frozen=True)
class _Layer:
    attention_gain: Tensor
    qkv: Matrix
    head_gains: Tensor | None
    output: Matrix
    mlp_gain: Tensor
    gate_up: Matrix
    down: Matrix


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
    def allocate(cls, config: ModelConfig, kernels: Kernels, rows: int) -> "_Activations":
        queries, keys = config.heads * config.head_size, config.kv_heads * config.head_size
        widths = *[config.hidden] * 3, queries + 2 * keys, queries, 2 * config.intermediate, config.intermediate
        return cls(*(kernels.backend.zeros((rows, width), kernels.dimensions.dtype) for width in widths))

    def first(self, rows: int) -> "_Activations":
        return _Activations(*(tensor[:rows] for tensor in vars(self).values()))


class Decoder:
    def __init__(self, config: ModelConfig, kernels: Kernels, weights: Weights) -> None:
        self.config = config
        self._kernels = kernels
        dimensions, table = kernels.dimensions, (config.vocabulary, config.hidden)
        self._embedding = kernels.matrix(weights.read({"model.embed_tokens.weight": table}))
        self._layers = [_read_layer(config, kernels, weights, f"model.layers.{i}") for i in range(config.layers)]
        self._final_gain = weights.read({"model.norm.weight": (config.hidden,)})
        self._unembedding = self._embedding if config.tied else kernels.matrix(weights.read({"lm_head.weight": table}))
        self._rotations = kernels.backend.upload(rotations(config.rope, config.head_size, dimensions.max_length))
        self._all_rows = _Activations.allocate(config, kernels, dimensions.max_rows)
        self._sampling_rows = _Activations.allocate(config, kernels, dimensions.max_seqs)
        self.logits = kernels.backend.zeros((dimensions.max_seqs, config.vocabulary), dimensions.dtype)

    def trunk(
        self, batch: Batch, results: Tensor, cache: list[Tensor], stored: Callable[[int], None] = lambda _: None
    ) -> None:
        """Run as many layers as `cache` has. Two are enough to make every kernel compile.

        `stored` is told how many layers' KV has been queued.
        """
        kernels, epsilon = self._kernels, self.config.epsilon
        rows = self._all_rows.first(len(batch.tokens))
        kernels.embed(batch, results, self._embedding, rows.residual)
        for index, (layer, layer_cache) in enumerate(zip(self._layers, cache, strict=False)):
            if index:
                self._after_attention(self._layers[index - 1], rows)
            kernels.add_norm(rows.residual, rows.update if index else None, layer.attention_gain, epsilon, rows.normed)
            kernels.linear(rows.normed, layer.qkv, rows.qkv)
            kernels.rope_store(rows.qkv, layer.head_gains, epsilon, self._rotations, batch, layer_cache)
            stored(index + 1)
            kernels.attention(rows.qkv, layer_cache, batch, rows.attended)

    def head(self, picked: Tensor) -> Tensor:
        """The logits of the `picked` rows of the last trunk."""
        kernels, rows, logits = self._kernels, self._sampling_rows.first(len(picked)), self.logits[: len(picked)]
        kernels.gather(self._all_rows.residual, picked, rows.residual)
        kernels.gather(self._all_rows.attended, picked, rows.attended)
        self._after_attention(self._layers[-1], rows)
        kernels.add_norm(rows.residual, rows.update, self._final_gain, self.config.epsilon, rows.normed)
        kernels.linear(rows.normed, self._unembedding, logits)
        return logits

    def _after_attention(self, layer: _Layer, rows: _Activations) -> None:
        """Leaves the MLP's output in `update`, for the next norm to add."""
        kernels = self._kernels
        kernels.linear(rows.attended, layer.output, rows.update)
        kernels.add_norm(rows.residual, rows.update, layer.mlp_gain, self.config.epsilon, rows.normed)
        kernels.gated_linear(rows.normed, layer.gate_up, rows.gate_up, rows.gated)
        kernels.linear(rows.gated, layer.down, rows.update)


def _read_layer(config: ModelConfig, kernels: Kernels, weights: Weights, prefix: str) -> _Layer:
    def matrix(outputs: dict[str, int], inputs: int, biased: bool, order: np.ndarray | None = None) -> Matrix:
        weight = weights.read({f"{prefix}.{name}.weight": (rows, inputs) for name, rows in outputs.items()}, order)
        biases: dict[str, tuple[int, ...]] = {f"{prefix}.{name}.bias": (rows,) for name, rows in outputs.items()}
        return kernels.matrix(weight, weights.read(biases, order) if biased else None)

    def gains(size: int, *names: str) -> Tensor:
        return weights.read({f"{prefix}.{name}.weight": (size,) for name in names})

    size, hidden, intermediate = config.head_size, config.hidden, config.intermediate
    queries, keys = config.heads * size, config.kv_heads * size
    qkv = {"self_attn.q_proj": queries, "self_attn.k_proj": keys, "self_attn.v_proj": keys}
    return _Layer(
        attention_gain=gains(hidden, "input_layernorm"),
        qkv=matrix(qkv, hidden, config.qkv_bias, _halves_order(config) if config.interleaved_rope else None),
        head_gains=gains(size, "self_attn.q_norm", "self_attn.k_norm").view((2, size)) if config.qk_norm else None,
        output=matrix({"self_attn.o_proj": hidden}, queries, config.output_bias),
        mlp_gain=gains(hidden, "post_attention_layernorm"),
        gate_up=matrix({"mlp.gate_proj": intermediate, "mlp.up_proj": intermediate}, hidden, config.mlp_bias),
        down=matrix({"mlp.down_proj": hidden}, intermediate, config.mlp_bias),
    )


def _halves_order(config: ModelConfig) -> np.ndarray:
    """Put each Q and K head's even rows before its odd ones.

    Interleaved RoPE then becomes the half-split kind that the kernels have, and no product of Q and K changes.
    """
    rows = np.arange((config.heads + 2 * config.kv_heads) * config.head_size).reshape(-1, config.head_size)
    turning = rows[: -config.kv_heads]
    return np.concatenate(
        [np.concatenate([turning[:, ::2], turning[:, 1::2]], axis=1), rows[-config.kv_heads :]]
    ).ravel()
