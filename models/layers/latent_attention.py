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
    def cache_spec(self) -> CacheSpec:
        return FULL

    @property
    def absorbed_shape(self) -> tuple[int, int]:
        """That of `kv_b_proj`."""
        return self.heads * (self.qk_nope_head_dim + self.v_head_dim), self.kv_lora_rank

    def linears(self, hidden: int, shard: Shard) -> tuple[Linear, ...]:
        """For K and V, for the output, and the one or two for Q. Every rank computes all that is compressed."""
        turned = rope_order(None, self.qk_rope_head_dim, self.interleaved_rope)
        key = np.concatenate([np.arange(self.kv_lora_rank), self.kv_lora_rank + turned])
        head = np.concatenate([np.arange(self.qk_nope_head_dim), self.qk_nope_head_dim + turned])
        own_heads = (np.array(shard.heads(self.heads))[:, None] * self.qk_head_dim + head).ravel()
        queries = self.heads * self.qk_head_dim
        kv = Linear({"self_attn.kv_a_proj_with_mqa": len(key)}, hidden, key, self.bias)
        output = Linear({"self_attn.o_proj": hidden}, self.heads * self.v_head_dim, shard.rows(hidden), self.bias)
        if not self.q_lora_rank:
            return kv, output, Linear({"self_attn.q_proj": queries}, hidden, own_heads)
        return (
            kv,
            output,
            Linear({"self_attn.q_b_proj": queries}, self.q_lora_rank, own_heads),
            Linear({"self_attn.q_a_proj": self.q_lora_rank}, hidden, np.arange(self.q_lora_rank), self.bias),
        )

    def load(self, context: Context) -> "LoadedLatentAttention":
        return LoadedLatentAttention(self, context)


class LoadedLatentAttention(LoadedMixer):
    def __init__(self, attention: LatentAttention, context: Context) -> None:
        workspace = context.workspace
        weights = context.weights
        stem = f"{context.prefix}.self_attn"
        self._attention = attention
        self._kernels = workspace.kernels
        self._ranks = workspace.ranks
        linears = [linear.load(context) for linear in attention.linears(workspace.hidden, self._ranks.shard)]
        self._kv_a_proj, self._o_proj, self._q_proj = linears[:3]
        self._kv_gain = weights.read_gain(f"{stem}.kv_a_layernorm.weight", attention.kv_lora_rank, 1)
        self._key_absorber, self._value_absorber = _read_absorbers(attention, context)
        if attention.q_lora_rank:
            self._q_a_proj = linears[3]
            self._q_gain = weights.read_gain(f"{stem}.q_a_layernorm.weight", attention.q_lora_rank, 1)
            self._compressed_query = workspace.buffer("compressed query", attention.q_lora_rank)
        turning = attention.qk_rope_head_dim
        self._rotations = rotation_table(workspace, attention.rope, turning, turning, 1.0)
        self._grow_queries = QueryGrowth(workspace, attention.rope, attention.query_growth)

        self._heads = self._ranks.shard.width(attention.heads)
        key_size = attention.cached_heads.size
        self._compressed_kv = workspace.buffer("compressed kv", key_size)
        self._projected = workspace.buffer("projected queries", self._heads * attention.qk_head_dim)
        self._queries = workspace.buffer("absorbed queries", self._heads * key_size)
        self._latents = workspace.buffer("attended latents", self._heads * attention.kv_lora_rank)
        self.mixed = workspace.buffer("attended", attention.heads * attention.v_head_dim)
        self.matrices = tuple(linear.matrix for linear in linears)
        self.needs_all_rows = self._o_proj.needs_all_rows

    def store(self, x: Tensor, rows: Rows, batch: Batch, cache: LayerCache) -> None:
        compressed = rows.buffers[self._compressed_kv]
        projected = rows.buffers[self._projected]
        self._kv_a_proj.local(x, compressed)
        self._q_proj.local(self._query_input(x, rows), projected)
        self._grow_queries(projected, projected.shape[1], batch)
        norm = self._kv_gain, self._attention.epsilon
        queries = self._by_head(rows.buffers[self._queries])
        by_head = self._by_head(projected)
        self._kernels.latent_store(by_head, compressed, *norm, self._rotations, batch, cache.blocks, queries)

    def mix(self, rows: Rows, batch: Batch, cache: LayerCache) -> None:
        kernels = self._kernels
        scale = self._attention.score_scale * self._attention.qk_head_dim**-0.5
        queries = self._by_head(rows.buffers[self._queries])
        latents = self._by_head(rows.buffers[self._latents])
        attended = rows.buffers[self.mixed]
        kernels.linear_by_head(self._by_head(rows.buffers[self._projected]), self._key_absorber, queries)
        kernels.latent_attention(queries, cache.blocks, batch, latents, scale)
        kernels.linear_by_head(latents, self._value_absorber, self._by_head(self._ranks.part(attended)))
        self._ranks.join(attended)

    def project(self, rows: Rows, out: Tensor) -> None:
        self._o_proj(rows.buffers[self.mixed], out)

    def _query_input(self, x: Tensor, rows: Rows) -> Tensor:
        if not self._attention.q_lora_rank:
            return x
        compressed = rows.buffers[self._compressed_query]
        self._q_a_proj.local(x, compressed)
        self._kernels.add_norm(compressed, None, self._q_gain, self._attention.epsilon, compressed)
        return compressed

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
