"""Grouped-query attention over the paged KV cache."""

import math
from dataclasses import KW_ONLY, dataclass
from enum import Enum

import numpy as np

from batonserve.errors import BatonError
from batonserve.kernels.batch import Batch, LayerCache, Turns
from batonserve.kernels.tensor import Tensor
from batonserve.models.cache_spec import CacheSpec
from batonserve.models.layers.context import Context, Rows, Workspace
from batonserve.models.layers.interface import LoadedMixer, Mixer
from batonserve.models.layers.linear import Linear
from batonserve.models.layers.positions import QueryGrowth, pad_halves, rotation_table
from batonserve.models.layers.qk_norm import HeadNorm, LoadedQKNorm, QKNorm, QKVNorm
from batonserve.models.rope import Rope, rope_order
from batonserve.models.row_metadata import RowInput
from batonserve.models.shard import Shard
from batonserve.models.traits import Heads


class Projections(Enum):
    """How a checkpoint has the matrices of Q, K and V."""

    APART = "q_proj, k_proj and v_proj"
    SHARED_KV = "q_proj, and k_proj for both K and V"
    GATED = "like APART, but in q_proj each head's Q is followed by a gate for the head's output"
    FUSED = "query_key_value, as [Q | K | V]"
    FUSED_BY_GROUP = "query_key_value, with each KV head's Q, K and V in turn"


@dataclass(frozen=True)
class Attention(Mixer):
    heads: Heads
    rope: Rope | None
    """None for a layer without positions (NoPE)."""
    _: KW_ONLY
    interleaved_rope: bool = False
    """A head's neighbouring values turn together, and not its two halves."""
    rope_axes: tuple[int, ...] = ()
    """For a RoPE over time (0), height (1) and width (2): the axis of each pair in a head."""
    qk_norm: QKNorm | None = None
    window: int = 0
    """The keys that a token sees, or 0 for all."""
    score_scale: float = 1.0
    """Against the usual, which is 1 over the root of the head size."""
    score_cap: float = 0.0
    """The limit of soft-capping, or 0 for none."""
    query_growth: float = 0.0
    """The beta of Llama 4's scaling of queries by position."""
    sinks: bool = False
    """Each head has a learned score, which takes its share of the softmax and has no value."""
    clip: float = 0.0
    """The greatest magnitude in Q, K and V, or 0 for any."""
    qkv_bias: bool = False
    output_bias: bool = False
    projections: Projections = Projections.APART
    padded_size: int = 0
    """The size at which heads are run and cached, if that is not their own."""
    kv_copies: int = 1
    """Each KV head is cached so many times, which gives its blocks the size of the other layers'."""

    def __post_init__(self) -> None:
        if self.qk_norm and (self.padded_size or self.clip):
            raise BatonError("Attention with a qk_norm cannot have a padded_size or a clip.")
        if self.kv_copies > 1 and not isinstance(self.qk_norm, QKVNorm | None):
            raise BatonError("Attention with kv_copies can have no other qk_norm than QKVNorm.")
        if self.gated and (self.padded_size or self.clip or not isinstance(self.qk_norm, HeadNorm | None)):
            raise BatonError("Gated attention can have no padded_size, no clip and no other qk_norm than HeadNorm.")

    @property
    def gated(self) -> bool:
        """Whether each value that attention gives is multiplied by the sigmoid of a gate."""
        return self.projections is Projections.GATED

    @property
    def cached_heads(self) -> Heads:
        """As the kernels see them."""
        return Heads(self.heads.query, self.heads.kv * self.kv_copies, self.padded_size or self.heads.size)

    @property
    def cache_spec(self) -> CacheSpec:
        return CacheSpec.for_window(self.window)

    @property
    def row_inputs(self) -> RowInput:
        return RowInput.COORDINATES if self.rope_axes else RowInput.NONE

    @property
    def head_order(self) -> np.ndarray:
        """That in which the projection gives the values of each head of Q and K."""
        return rope_order(self.rope, self.heads.size, self.interleaved_rope)

    def linears(self, hidden: int, shard: Shard) -> tuple[Linear, Linear]:
        queries = self.heads.query * self.heads.size
        keys = self.heads.kv * self.heads.size
        if self.projections in (Projections.APART, Projections.GATED):
            parts = {"self_attn.q_proj": queries * (1 + self.gated), "self_attn.k_proj": keys, "self_attn.v_proj": keys}
        elif self.projections is Projections.SHARED_KV:
            parts = {"self_attn.q_proj": queries, "self_attn.k_proj": keys}
        else:
            parts = {"self_attn.query_key_value": queries + 2 * keys}
        return (
            Linear(parts, hidden, self._qkv_rows(shard), self.qkv_bias),
            Linear({"self_attn.o_proj": hidden}, queries, shard.rows(hidden), self.output_bias),
        )

    def load(self, context: Context) -> "LoadedAttention":
        return LoadedAttention(self, context)

    def _qkv_rows(self, shard: Shard) -> np.ndarray:
        """Those of this rank's heads, as [Q | gates | K | V].

        Padding repeats a row: RoPE clears it in Q and K, and V's is dropped later.
        """
        cached = self.cached_heads
        queries, gates, keys, values = self._rows_by_head()
        own = shard.heads(cached.query)
        own_kv = np.array(shard.heads(cached.kv)) // self.kv_copies

        def rotated(heads: np.ndarray) -> np.ndarray:
            return pad_halves(heads[:, self.head_order], cached.size, "edge")

        padded_values = np.pad(values[own_kv], ((0, 0), (0, cached.size - self.heads.size)), "edge")
        return np.concatenate([rotated(queries[own]), gates[own], rotated(keys[own_kv]), padded_values], axis=None)

    def _rows_by_head(self) -> list[np.ndarray]:
        """The checkpoint's rows of Q, of the gates, of K and of V, each as [heads, size]. The gates' size may be 0."""
        heads = self.heads
        groups = heads.kv if self.projections is Projections.FUSED_BY_GROUP else 1
        leading = heads.query * (1 + self.gated)
        rows = np.arange((leading + 2 * heads.kv) * heads.size).reshape(groups, -1, heads.size)
        pieces = np.split(rows, [leading // groups, (leading + heads.kv) // groups], axis=1)
        queries, gates = np.split(pieces[0].reshape(heads.query, -1), [heads.size], axis=1)
        keys, values = (piece.reshape(-1, heads.size) for piece in pieces[1:])
        return [queries, gates, keys, keys if self.projections is Projections.SHARED_KV else values]


class LoadedAttention(LoadedMixer):
    def __init__(self, attention: Attention, context: Context) -> None:
        workspace = context.workspace
        shard = workspace.ranks.shard
        heads = attention.heads
        cached = attention.cached_heads
        qkv, output = attention.linears(workspace.hidden, shard)
        self._attention = attention
        self._kernels = workspace.kernels
        self._ranks = workspace.ranks
        self._qkv_proj = qkv.load(context)
        self._qk_norm = (
            attention.qk_norm.load(context, cached, attention.head_order) if attention.qk_norm else LoadedQKNorm()
        )
        self._o_proj = output.load(context)
        self._sinks = _read_sinks(context, heads.query) if attention.sinks else None
        score_scale = attention.score_scale * (cached.size / heads.size) ** 0.5
        self._rotations = rotation_table(workspace, attention.rope, heads.size, cached.size, score_scale)
        self._grow_queries = QueryGrowth(workspace, attention.rope, attention.query_growth)
        self._query_columns = shard.width(cached.query) * cached.size
        self._own_kv_heads = shard.width(cached.kv)
        self._turns = _turns(attention.rope_axes, workspace)
        self._qkv = workspace.buffer("qkv", len(qkv.rows))
        self._unpadding = None
        if cached.size > heads.size:
            self._unpadding = workspace.once((heads, cached), lambda: _Unpadding(heads, cached.size, workspace))
        self.mixed = workspace.buffer("attended", heads.query * heads.size)
        self.matrices = self._qkv_proj.matrix, self._o_proj.matrix
        self.needs_all_rows = self._o_proj.needs_all_rows

    def store(self, x: Tensor, rows: Rows, batch: Batch, cache: LayerCache) -> None:
        qkv = rows.buffers[self._qkv]
        norm = self._qk_norm
        norm.project(self._qkv_proj, x, qkv)
        if self._attention.clip:
            self._kernels.clip(qkv, self._attention.clip)
        blocks = self._own_view(cache)
        self._kernels.rope_store(qkv, norm.head_gains, norm.epsilon, self._rotations, batch, blocks, self._turns)
        self._grow_queries(qkv, self._query_columns, batch)

    def mix(self, rows: Rows, batch: Batch, cache: LayerCache) -> None:
        attention = self._attention
        attended = rows.buffers[self.mixed]
        ours = self._ranks.part(attended)
        out = self._unpadding.padded[: len(ours)] if self._unpadding else ours
        rule = attention.window, attention.score_cap, self._sinks, attention.kv_copies
        self._kernels.attention(rows.buffers[self._qkv], self._own_view(cache), batch, out, *rule)
        if self._unpadding:
            self._unpadding.gather_into(ours)
        if attention.gated:
            self._kernels.sigmoid_gate(ours, rows.buffers[self._qkv], self._query_columns)
        self._ranks.join(attended)

    def project(self, rows: Rows, out: Tensor) -> None:
        self._o_proj(rows.buffers[self.mixed], out)

    def _own_view(self, cache: LayerCache) -> Tensor:
        """The pool has the shape of the model's usual heads, and this layer's may be fewer and larger."""
        blocks, planes, _, height, size = cache.blocks.shape
        own_size = self._attention.cached_heads.size
        if own_size == size:
            return cache.blocks
        return cache.blocks.view((blocks, planes, self._own_kv_heads, height, own_size))


class _Unpadding:
    """Takes the padding off this rank's heads, by a gather of the largest pieces that both sizes are made of."""

    def __init__(self, heads: Heads, padded_size: int, workspace: Workspace) -> None:
        self._kernels = workspace.kernels
        self._piece = math.gcd(heads.size, padded_size)
        dimensions = self._kernels.dimensions
        backend = self._kernels.backend
        self.padded = backend.zeros((dimensions.max_rows, dimensions.heads * padded_size), dimensions.dtype)
        pieces = np.arange(self.padded.size // self._piece, dtype=np.int32).reshape(-1, padded_size // self._piece)
        self._kept = backend.upload(pieces[:, : heads.size // self._piece].ravel())

    def gather_into(self, out: Tensor) -> None:
        count = out.size // self._piece
        pieces = self.padded.view((self.padded.size // self._piece, self._piece))
        self._kernels.gather(pieces, self._kept[:count], out.view((count, self._piece)))


def _read_sinks(context: Context, heads: int) -> Tensor:
    own = context.workspace.ranks.shard.heads(heads)
    return context.weights.read_float32(f"{context.prefix}.self_attn.sinks", (heads,))[own.start : own.stop]


def _turns(axes: tuple[int, ...], workspace: Workspace) -> Turns | None:
    """Without images, a token's three coordinates are all its position."""
    if not (axes and workspace.row_metadata):
        return None
    uploaded = workspace.once(("rope axes", axes), lambda: workspace.kernels.backend.upload(np.array(axes, np.int32)))
    return Turns(workspace.row_metadata.coordinates, uploaded)
