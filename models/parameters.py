"""Reads one rank's part of a decoder's weights."""

from dataclasses import dataclass

import numpy as np

from batonserve.kernels.interface import Kernels, Matrix
from batonserve.kernels.tensor import Tensor
from batonserve.models.config import ModelConfig
from batonserve.models.experts import ExpertLayer, Mixture
from batonserve.models.shard import Shard
from batonserve.models.weights import Parts, Weights


@dataclass(frozen=True)
class DenseLayer:
    gate_up: Matrix
    down: Matrix


@dataclass(frozen=True)
class Layer:
    attention_gain: Tensor
    qkv: Matrix
    head_gains: Tensor | None
    output: Matrix
    mlp_gain: Tensor
    mlp: DenseLayer | ExpertLayer

    @property
    def matrices(self) -> tuple[Matrix, ...]:
        """Those that can be quantised."""
        return self.qkv, self.output, self.mlp.gate_up, self.mlp.down

    @property
    def kind(self) -> tuple[object, ...]:
        """Layers of one kind run the same kernels. A checkpoint may have quantised only some."""
        return type(self.mlp), *(m.packing and (m.packing.scheme, m.packing.prepares) for m in self.matrices)


@dataclass(frozen=True)
class Parameters:
    embedding: Matrix
    layers: list[Layer]
    final_gain: Tensor
    unembedding: Matrix


def read_parameters(
    config: ModelConfig, kernels: Kernels, weights: Weights, shard: Shard, mixture: Mixture | None
) -> Parameters:
    """A rank has some columns of the embedding and some rows of the unembedding, so only a lone rank ties them."""
    table, name = (config.vocabulary, config.hidden), "model.embed_tokens.weight"
    unembedding = embedding = kernels.matrix(weights.read_columns(name, table, shard.rank, shard.size))
    layers = [read_layer(config, weights, shard, mixture, "model.layers", index) for index in range(config.layers)]
    if shard.size > 1 or not config.tied:
        rows = shard.rows(config.vocabulary)
        unembedding = kernels.matrix(weights.read({name if config.tied else "lm_head.weight": table}, rows))
    final_gain = weights.read_gain("model.norm.weight", config.hidden, config.scales.logits)
    return Parameters(embedding, layers, final_gain, unembedding)


def read_layer(
    config: ModelConfig, weights: Weights, shard: Shard, mixture: Mixture | None, stack: str, index: int
) -> Layer:
    def matrix(outputs: dict[str, int], inputs: int, biased: bool, rows: np.ndarray | None = None) -> Matrix:
        rows = shard.rows(max(outputs.values()), len(outputs)) if rows is None else rows
        parts: Parts = {f"{prefix}.{name}.weight": (count, inputs) for name, count in outputs.items()}
        return weights.read_matrix(parts, rows, biased)

    def gains(size: int, *names: str) -> Tensor:
        return weights.read({f"{prefix}.{name}.weight": (size,) for name in names})

    def mlp() -> DenseLayer | ExpertLayer:
        if mixture and config.experts and index in config.experts.layers:
            return mixture.read(weights, f"{prefix}.mlp")
        gate_up = matrix({"mlp.gate_proj": inner, "mlp.up_proj": inner}, hidden, config.mlp_bias)
        return DenseLayer(gate_up, matrix({"mlp.down_proj": hidden}, inner, config.mlp_bias))

    prefix, size, hidden, inner = f"{stack}.{index}", config.head_size, config.hidden, config.intermediate
    queries, keys = config.heads * size, config.kv_heads * size
    qkv = {"self_attn.q_proj": queries, "self_attn.k_proj": keys, "self_attn.v_proj": keys}
    return Layer(
        attention_gain=gains(hidden, "input_layernorm"),
        qkv=matrix(qkv, hidden, config.qkv_bias, _qkv_rows(config, shard)),
        head_gains=gains(size, "self_attn.q_norm", "self_attn.k_norm").view((2, size)) if config.qk_norm else None,
        output=matrix({"self_attn.o_proj": hidden}, queries, config.output_bias),
        mlp_gain=gains(hidden, "post_attention_layernorm"),
        mlp=mlp(),
    )


def _qkv_rows(config: ModelConfig, shard: Shard) -> np.ndarray:
    """The rows of this rank's heads. For interleaved RoPE, each Q and K head's even rows go before its odd ones.

    That RoPE then becomes the half-split kind that the kernels have, and no product of Q and K changes.
    """
    heads = np.arange((config.heads + 2 * config.kv_heads) * config.head_size).reshape(-1, config.head_size)
    queries, keys, values = np.split(heads, [config.heads, config.heads + config.kv_heads])
    turning = np.concatenate([queries[shard.heads(config.heads)], keys[shard.heads(config.kv_heads)]])
    if config.interleaved_rope:
        turning = np.concatenate([turning[:, ::2], turning[:, 1::2]], axis=1)
    return np.concatenate([turning, values[shard.heads(config.kv_heads)]]).ravel()
