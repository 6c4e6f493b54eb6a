"""Reads one rank's part of a decoder's weights."""

from dataclasses import dataclass

import numpy as np

from batonserve.kernels.interface import Kernels, Matrix
from batonserve.kernels.tensor import Tensor
from batonserve.models.config import ModelConfig
from batonserve.models.experts import ExpertLayer, Mixture
from batonserve.models.quantized.formats import EMBEDDING
from batonserve.models.shard import Shard
from batonserve.models.weights import Parts, Weights


@dataclass(frozen=True)
class Product:
    """Matrices that run as one."""

    parts: dict[str, int]
    """Each one's name within its layer, and its outputs."""
    inputs: int
    rows: np.ndarray
    """Those of the joined matrix that this rank has."""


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
    image_mlp: ExpertLayer | None
    update_gains: tuple[Tensor, ...]
    """Of the norms after attention and after the MLP, where there are such."""
    window: int

    @property
    def matrices(self) -> tuple[Matrix, ...]:
        """Those that can be quantised."""
        mlps = filter(None, (self.mlp, self.image_mlp))
        return self.qkv, self.output, *(matrix for mlp in mlps for matrix in (mlp.gate_up, mlp.down))

    @property
    def kind(self) -> tuple[object, ...]:
        """Layers of one kind run the same kernels. A checkpoint may have quantised only some."""
        return (
            type(self.mlp),
            self.window,
            *(m.packing and (m.packing.scheme, m.packing.prepares, m.packing.scales.shape) for m in self.matrices),
        )


@dataclass(frozen=True)
class Parameters:
    embedding: Matrix
    layers: list[Layer]
    final_gain: Tensor
    unembedding: Matrix


def read_parameters(
    config: ModelConfig, kernels: Kernels, weights: Weights, shard: Shard, mixtures: list[Mixture]
) -> Parameters:
    """A rank has some columns of the embedding and some rows of the unembedding, so only a lone rank ties them."""
    table = config.vocabulary, config.hidden
    unembedding = embedding = kernels.matrix(weights.read_columns(EMBEDDING, table, shard.rank, shard.size))
    layers = [read_layer(config, weights, shard, mixtures, "model.layers", index) for index in range(config.layers)]
    if weights.separate_head or not config.tied:
        unembedding = weights.read_unembedding(table, shard.rows(config.vocabulary))
    elif shard.size > 1:
        unembedding = kernels.matrix(weights.read({EMBEDDING: table}, shard.rows(config.vocabulary)))
    read_gain = weights.read_offset_gain if config.offset_gains else weights.read_gain
    final_gain = read_gain("model.norm.weight", config.hidden, config.scales.logits)
    return Parameters(embedding, layers, final_gain, unembedding)


def read_layer(
    config: ModelConfig, weights: Weights, shard: Shard, mixtures: list[Mixture], stack: str, index: int
) -> Layer:
    """`mixtures` has the text's experts, and then the images'."""

    def matrix(name: str, biased: bool) -> Matrix:
        product = shapes[name]
        parts: Parts = {f"{prefix}.{part}.weight": (count, product.inputs) for part, count in product.parts.items()}
        return weights.read_matrix(parts, product.rows, biased)

    def gain(name: str) -> Tensor:
        name = f"{prefix}.{name}_layernorm.weight"
        return weights.read_offset_gain(name, hidden, 1) if config.offset_gains else weights.read({name: (hidden,)})

    prefix = f"{stack}.{index}"
    hidden = config.hidden
    shapes = products(config, shard)
    sparse = mixtures if config.experts and index in config.experts.layers else []
    return Layer(
        attention_gain=gain("input"),
        qkv=matrix("qkv", config.qkv_bias),
        head_gains=_read_head_gains(config, weights, prefix) if config.qk_norm else None,
        output=matrix("output", config.output_bias),
        mlp_gain=gain("input" if config.parallel else "pre_feedforward" if config.sandwiched else "post_attention"),
        mlp=sparse[0].read(weights, f"{prefix}.mlp")
        if sparse
        else DenseLayer(matrix("gate_up", config.mlp_bias), matrix("down", config.mlp_bias)),
        image_mlp=sparse[1].read(weights, f"{prefix}.mlp.images") if sparse[1:] else None,
        update_gains=(gain("post_attention"), gain("post_feedforward")) if config.sandwiched else (),
        window=config.windows[index] if config.windows else 0,
    )


def _read_head_gains(config: ModelConfig, weights: Weights, prefix: str) -> Tensor:
    """Of Q and of K, in the order that a head's rows are given."""
    size = config.head_size
    parts: Parts = {f"{prefix}.self_attn.{name}_norm.weight": (size,) for name in "qk"}
    rows = _in_rotation_order(config, np.arange(2 * size).reshape(2, size)).ravel()
    gains = weights.read_offset_gains(parts, rows) if config.offset_gains else weights.read(parts, rows)
    return gains.view((2, size))


def products(config: ModelConfig, shard: Shard) -> dict[str, Product]:
    """Those of a dense layer."""
    hidden, inner = config.hidden, config.intermediate
    queries, keys = config.heads * config.head_size, config.kv_heads * config.head_size
    qkv = {"self_attn.q_proj": queries, "self_attn.k_proj": keys, "self_attn.v_proj": keys}
    return {
        "qkv": Product(qkv, hidden, _qkv_rows(config, shard)),
        "output": Product({"self_attn.o_proj": hidden}, queries, shard.rows(hidden)),
        "gate_up": Product({"mlp.gate_proj": inner, "mlp.up_proj": inner}, hidden, shard.rows(inner, 2)),
        "down": Product({"mlp.down_proj": hidden}, inner, shard.rows(hidden)),
    }


def _qkv_rows(config: ModelConfig, shard: Shard) -> np.ndarray:
    """The rows of this rank's heads."""
    heads = np.arange((config.heads + 2 * config.kv_heads) * config.head_size).reshape(-1, config.head_size)
    queries, keys, values = np.split(heads, [config.heads, config.heads + config.kv_heads])
    turning = np.concatenate([queries[shard.heads(config.heads)], keys[shard.heads(config.kv_heads)]])
    return np.concatenate([_in_rotation_order(config, turning), values[shard.heads(config.kv_heads)]]).ravel()


def _in_rotation_order(config: ModelConfig, heads: np.ndarray) -> np.ndarray:
    """For interleaved RoPE, each Q and K head's even rows go before its odd ones.

    That RoPE then becomes the half-split kind that the kernels have, and no product of Q and K changes.
    """
    return np.concatenate([heads[:, ::2], heads[:, 1::2]], axis=1) if config.interleaved_rope else heads
