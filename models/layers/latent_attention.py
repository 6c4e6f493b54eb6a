"""Multi-head latent attention (MLA), as in DeepSeek V2 and V3.

A token caches one vector for all heads: a latent, from which `kv_b_proj` would make each head's key and value, and a
short key that RoPE turns. That matrix is absorbed instead: its half for keys goes onto the queries, and its half for
values onto what attention gives. The expanded form would round differently, so prefill uses the absorbed one too.
"""

from dataclasses import KW_ONLY, dataclass

import numpy as np

from batonserve.kernels.batch import Batch, LayerCache
from batonserve.kernels.interface import Matrix
from batonserve.kernels.tensor import Tensor
from batonserve.models.cache_spec import FULL, CacheSpec
from batonserve.models.layers.context import Context, Rows
from batonserve.models.layers.interface import LoadedMixer, Mixer
from batonserve.models.layers.linear import Linear
from batonserve.models.layers.positions import QueryGrowth, rotation_table
from batonserve.models.loading.weights import Parts
from batonserve.models.rope import Rope, rope_order
from batonserve.models.shard import Shard
from batonserve.models.traits import Heads


@dataclass(frozen=True)
class LatentAttention(Mixer):
    """Its sizes have config.json's names."""

    _: KW_ONLY
    heads: int
    q_lora_rank: int
    """0 where the queries come from one matrix."""
    kv_lora_rank: int
    qk_nope_head_dim: int
    qk_rope_head_dim: int
    v_head_dim: int
    rope: Rope
    interleaved_rope: bool = True
    score_scale: float = 1.0
    """Against the usual, which is 1 over the root of an expanded key's size."""
    query_growth: float = 0.0
    """As in `Attention`."""
    bias: bool = False
    """Of the products with the layer's input that compress it, and of the last."""
    epsilon: float = 1e-6

    @property
    def cached_heads(self) -> Heads:
        return Heads(self.heads, 1, self.kv_lora_rank + self.qk_rope_head_dim)

    @property
    def qk_head_dim(self) -> int:
        return self.qk_nope_head_dim + self.qk_rope_head_dim

    @property
    def index_size(self) -> int:
        """Of a second key that each token caches, for sparse attention's indexer."""
        return 0

    @property
    def cache_spec(self) -> CacheSpec:
        return FULL

    @property
    def absorbed_shape(self) -> tuple[int, int]:
        """That of `kv_b_proj`."""
        return self.heads * (self.qk_nope_head_dim + self.v_head_dim), self.kv_lora_rank

    def linears(self, hidden: int, shard: Shard) -> tuple[Linear, ...]:
        expansion = self.query_expansion(shard)
        return *self.input_linears(hidden, shard), *filter(None, [expansion]), self.output_linear(hidden, shard)

    def input_linears(self, hidden: int, shard: Shard) -> tuple[Linear, ...]:
        """Those of the layer's input, whose outputs are [Q | KV]. Every rank computes all that is compressed."""
        key = self._turned_last(self.kv_lora_rank)
        kv = {"self_attn.kv_a_proj_with_mqa": len(key)}
        if self.q_lora_rank:
            rows = np.concatenate([np.arange(self.q_lora_rank), self.q_lora_rank + key])
            return (Linear({"self_attn.q_a_proj": self.q_lora_rank} | kv, hidden, rows, self.bias),)
        outputs = self.heads * self.qk_head_dim
        queries = {"self_attn.q_proj": outputs}
        if self.bias:  # which q_proj never has
            return Linear(queries, hidden, self._query_rows(shard)), Linear(kv, hidden, key, bias=True)
        return (Linear(queries | kv, hidden, np.concatenate([self._query_rows(shard), outputs + key])),)

    def query_expansion(self, shard: Shard) -> Linear | None:
        if not self.q_lora_rank:
            return None
        return Linear({"self_attn.q_b_proj": self.heads * self.qk_head_dim}, self.q_lora_rank, self._query_rows(shard))

    def output_linear(self, hidden: int, shard: Shard) -> Linear:
        return Linear({"self_attn.o_proj": hidden}, self.heads * self.v_head_dim, shard.rows(hidden), self.bias)

    def load(self, context: Context) -> "LoadedLatentAttention":
        return LoadedLatentAttention(self, context)

    def _query_rows(self, shard: Shard) -> np.ndarray:
        """Those of this rank's heads."""
        starts = np.array(shard.heads(self.heads)) * self.qk_head_dim
        return (starts[:, None] + self._turned_last(self.qk_nope_head_dim)).ravel()

    def _turned_last(self, plain: int) -> np.ndarray:
        """The order of a head that has so many values before those that RoPE turns."""
        turned = rope_order(None, self.qk_rope_head_dim, self.interleaved_rope)
        return np.concatenate([np.arange(plain), plain + turned])


class LoadedLatentAttention(LoadedMixer):
    def __init__(self, attention: LatentAttention, context: Context) -> None:
        workspace = context.workspace
        weights = context.weights
        shard = workspace.ranks.shard
        stem = f"{context.prefix}.self_attn"
        self._attention = attention
        self._kernels = workspace.kernels
        self._ranks = workspace.ranks
        self._heads = shard.width(attention.heads)
        self._scale = attention.score_scale * attention.qk_head_dim**-0.5

        linears = attention.input_linears(workspace.hidden, shard)
        self._input_projs = [product for linear in linears for product in linear.load_as_stored(context)]
        self._compressed = [
            workspace.buffer(f"compressed {index}", product.matrix.outputs)
            for index, product in enumerate(self._input_projs)
        ]
        """The first starts with Q, and the last ends with KV."""
        self._projected = self._compressed[0]
        self._q_b_proj = None
        if expansion := attention.query_expansion(shard):
            self._q_b_proj = expansion.load(context)
            self._q_gain = weights.read_gain(f"{stem}.q_a_layernorm.weight", attention.q_lora_rank, 1)
            self._compressed_query = workspace.buffer("compressed query", attention.q_lora_rank)
            self._projected = workspace.buffer("projected queries", len(expansion.rows))
        self._o_proj = attention.output_linear(workspace.hidden, shard).load(context)
        self._kv_gain = weights.read_gain(f"{stem}.kv_a_layernorm.weight", attention.kv_lora_rank, 1)
        self._key_absorber, self._value_absorber = _read_absorbers(attention, context)
        turning = attention.qk_rope_head_dim
        self._rotations = rotation_table(workspace, attention.rope, turning, turning, 1.0)
        self._grow_queries = QueryGrowth(workspace, attention.rope, attention.query_growth)

        self._queries = workspace.buffer("absorbed queries", self._heads * attention.cached_heads.size)
        self._latents = workspace.buffer("attended latents", self._heads * attention.kv_lora_rank)
        self.mixed = workspace.buffer("attended", attention.heads * attention.v_head_dim)
        products = *self._input_projs, self._q_b_proj, self._o_proj
        self.matrices = tuple(product.matrix for product in products if product)
        self.needs_all_rows = self._o_proj.needs_all_rows

    def store(self, x: Tensor, rows: Rows, batch: Batch, cache: LayerCache) -> None:
        kernels = self._kernels
        epsilon = self._attention.epsilon
        compressed = [rows.buffers[buffer] for buffer in self._compressed]
        projected = rows.buffers[self._projected]
        for product, out in zip(self._input_projs, compressed, strict=True):
            product.local(x, out)
        if self._q_b_proj:
            compressed_query = rows.buffers[self._compressed_query]
            kernels.norm_leading(compressed[0], self._q_gain, epsilon, compressed_query)
            self._q_b_proj.local(compressed_query, projected)
        self._grow_queries(projected, self._heads * self._attention.qk_head_dim, batch)
        weights = self._kv_gain, epsilon, self._rotations, self._key_absorber
        queries = self._by_head(rows.buffers[self._queries])
        kernels.latent_store(projected, compressed[-1], *weights, batch, cache.blocks, queries)

    def mix(self, rows: Rows, batch: Batch, cache: LayerCache) -> None:
        latents = self._by_head(rows.buffers[self._latents])
        attended = rows.buffers[self.mixed]
        self._attend(self._by_head(rows.buffers[self._queries]), batch, cache, latents)
        self._kernels.linear_by_head(latents, self._value_absorber, self._by_head(self._ranks.part(attended)))
        self._ranks.join(attended)

    def project(self, rows: Rows, out: Tensor) -> None:
        self._o_proj(rows.buffers[self.mixed], out)

    def _attend(self, queries: Tensor, batch: Batch, cache: LayerCache, out: Tensor) -> None:
        self._kernels.latent_attention(queries, cache.blocks, batch, out, self._scale)

    def _by_head(self, x: Tensor) -> Tensor:
        return x.view((len(x), self._heads, x.shape[1] // self._heads))


def _read_absorbers(attention: LatentAttention, context: Context) -> list[Matrix]:
    """The two halves of `kv_b_proj`, for this rank's heads. They are in the model's type, even if it is quantised."""
    parts: Parts = {f"{context.prefix}.self_attn.kv_b_proj.weight": attention.absorbed_shape}
    own = context.workspace.ranks.shard.heads(attention.heads)
    latent = attention.kv_lora_rank
    key_size = attention.qk_nope_head_dim

    def one_after_the_other(values: list[np.ndarray]) -> np.ndarray:
        own_heads = values[0].reshape(attention.heads, -1, latent)[own.start : own.stop]
        return np.concatenate([own_heads[:, :key_size].swapaxes(1, 2).ravel(), own_heads[:, key_size:].ravel()])

    both = context.weights.read_derived(parts, one_after_the_other)
    for_keys = both.view((len(own), latent, key_size))
    for_values = both[for_keys.size :].view((len(own), attention.v_head_dim, latent))
    return [context.workspace.kernels.matrix(half) for half in (for_keys, for_values)]
