"""DeepSeek sparse attention (DSA): latent attention over the few keys that an indexer chooses for each token.

The indexer is a cheap attention of its own, whose heads share one short key a token. That key is cached in the block
of the token's latent, so whatever moves or keeps a block has both. Every rank runs the whole indexer.
"""

from dataclasses import KW_ONLY, dataclass

import numpy as np

from batonserve.errors import BatonError
from batonserve.kernels.batch import Batch, LayerCache
from batonserve.kernels.sparse import SparseKernels
from batonserve.kernels.sparse_sets import sparse_kernels
from batonserve.kernels.tensor import Tensor
from batonserve.models.layers.context import Context, Rows
from batonserve.models.layers.latent_attention import LatentAttention, LoadedLatentAttention
from batonserve.models.layers.linear import Linear
from batonserve.models.loading.weights import Parts
from batonserve.models.rope import rope_order
from batonserve.models.shard import Shard


@dataclass(frozen=True)
class Indexer:
    """Its sizes have config.json's names."""

    index_n_heads: int
    index_head_dim: int
    index_topk: int
    indexer_rope_interleave: bool = False
    epsilon: float = 1e-6


@dataclass(frozen=True)
class SparseAttention(LatentAttention):
    _: KW_ONLY
    indexer: Indexer
    shares_choice: bool = False
    """It has no weights for an indexer, and attends to the keys that the layer before it did."""

    @property
    def index_size(self) -> int:
        return self.indexer.index_head_dim

    @property
    def index_order(self) -> np.ndarray:
        """That of the values in each of the indexer's heads, whose start RoPE turns."""
        turned = rope_order(None, self.qk_rope_head_dim, self.indexer.indexer_rope_interleave)
        return np.concatenate([turned, np.arange(len(turned), self.index_size)])

    @property
    def index_queries(self) -> Linear:
        rows = (np.arange(self.indexer.index_n_heads)[:, None] * self.index_size + self.index_order).ravel()
        return Linear({"self_attn.indexer.wq_b": len(rows)}, self.q_lora_rank, rows)

    def linears(self, hidden: int, shard: Shard) -> tuple[Linear, ...]:
        usual = super().linears(hidden, shard)
        return usual if self.shares_choice else (*usual, self.index_queries)

    def load(self, context: Context) -> "LoadedSparseAttention":
        return LoadedSparseAttention(self, context)


class LoadedSparseAttention(LoadedLatentAttention):
    def __init__(self, attention: SparseAttention, context: Context) -> None:
        super().__init__(attention, context)
        kernels = self._kernels
        sizes = attention.indexer.index_n_heads, attention.indexer.index_topk
        self._sparse = context.workspace.once(attention.indexer, lambda: sparse_kernels(kernels, *sizes))
        self._indexer = None
        if not attention.shares_choice:
            self._indexer = _LoadedIndexer(attention, context, self._sparse, self._rotations)
            self.matrices += (self._indexer.query_proj.matrix,)
        elif kernels.dimensions.cache_groups > 1:  # a choice names the blocks of one
            raise BatonError("Layers can share a choice of keys only in a model whose layers all keep every token.")

    def store(self, x: Tensor, rows: Rows, batch: Batch, cache: LayerCache) -> None:
        super().store(x, rows, batch, cache)
        if self._indexer:
            self._indexer.store(x, rows.buffers[self._compressed_query], rows, batch, cache)

    def mix(self, rows: Rows, batch: Batch, cache: LayerCache) -> None:
        if self._indexer:
            self._indexer.choose(rows, batch, cache)
        super().mix(rows, batch, cache)

    def _attend(self, queries: Tensor, batch: Batch, cache: LayerCache, out: Tensor) -> None:
        self._sparse.attention(queries, cache.blocks, batch, out, self._scale)


class _LoadedIndexer:
    """The constant factors that the published code has in each score change no choice, and are left out."""

    def __init__(self, attention: SparseAttention, context: Context, sparse: SparseKernels, rotations: Tensor) -> None:
        workspace = context.workspace
        weights = context.weights
        stem = f"{context.prefix}.self_attn.indexer"
        heads = attention.indexer.index_n_heads
        size = attention.index_size
        order = attention.index_order
        self._kernels = kernels = workspace.kernels
        self._sparse = sparse
        self._head_shape = heads, size
        self.query_proj = attention.index_queries.load(context)

        # One small product, in the model's type even if the checkpoint has quantised its part for keys.
        parts: Parts = {
            f"{stem}.wk.weight": (size, workspace.hidden),
            f"{stem}.weights_proj.weight": (heads, workspace.hidden),
        }
        self._keys_and_weights = kernels.matrix(weights.read(parts, np.concatenate([order, size + np.arange(heads)])))
        gain = weights.read({f"{stem}.k_norm.weight": (size,)}, order)
        bias = weights.read({f"{stem}.k_norm.bias": (size,)}, order)
        self._key_rule = gain, bias, attention.indexer.epsilon, rotations

        self._queries = workspace.buffer("index queries", heads * size)
        shape = kernels.dimensions.max_rows, size + heads
        self._projected = workspace.once(("index keys", shape), lambda: kernels.backend.zeros(shape, "float32"))

    def store(self, x: Tensor, compressed_query: Tensor, rows: Rows, batch: Batch, cache: LayerCache) -> None:
        queries, projected = self._activations(rows)
        self.query_proj.local(compressed_query, rows.buffers[self._queries])
        self._kernels.linear(x, self._keys_and_weights, projected)
        self._sparse.store(queries, projected, *self._key_rule, batch, cache.blocks)

    def choose(self, rows: Rows, batch: Batch, cache: LayerCache) -> None:
        self._sparse.choose(*self._activations(rows), batch, cache.blocks)

    def _activations(self, rows: Rows) -> tuple[Tensor, Tensor]:
        queries = rows.buffers[self._queries]
        return queries.view((len(queries), *self._head_shape)), self._projected[: len(queries)]
