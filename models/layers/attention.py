"""Grouped-query attention over the paged KV cache."""

from dataclasses import KW_ONLY, dataclass

import numpy as np

from batonserve.kernels.batch import Batch, LayerCache, Turns
from batonserve.kernels.tensor import Tensor
from batonserve.models.cache_spec import CacheSpec
from batonserve.models.layers.context import Context, Rows, Workspace
from batonserve.models.layers.interface import LoadedMixer, Mixer
from batonserve.models.layers.linear import Linear
from batonserve.models.layers.qk_norm import HeadNorm, LoadedQKNorm, ProjectionNorm
from batonserve.models.rope import Rope, rotations
from batonserve.models.row_metadata import RowInput
from batonserve.models.shard import Shard
from batonserve.models.traits import Heads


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
    qk_norm: HeadNorm | ProjectionNorm | None = None
    window: int = 0
    """The keys that a token sees, or 0 for all."""
    score_scale: float = 1.0
    """Against the usual, which is 1 over the root of the head size."""
    score_cap: float = 0.0
    """The limit of soft-capping, or 0 for none."""
    qkv_bias: bool = False
    output_bias: bool = False

    @property
    def cache_spec(self) -> CacheSpec:
        return CacheSpec.for_window(self.window)

    @property
    def row_inputs(self) -> RowInput:
        return RowInput.COORDINATES if self.rope_axes else RowInput.NONE

    @property
    def head_order(self) -> np.ndarray:
        """For interleaved RoPE, each Q and K head's even values go before its odd ones.

        That RoPE then becomes the half-split kind that the kernels have, and no product of Q and K changes.
        """
        order = np.arange(self.heads.size)
        return np.concatenate([order[::2], order[1::2]]) if self.interleaved_rope else order

    def linears(self, hidden: int, shard: Shard) -> tuple[Linear, Linear]:
        queries = self.heads.query * self.heads.size
        keys = self.heads.kv * self.heads.size
        parts = {"self_attn.q_proj": queries, "self_attn.k_proj": keys, "self_attn.v_proj": keys}
        return (
            Linear(parts, hidden, self._qkv_rows(shard), self.qkv_bias),
            Linear({"self_attn.o_proj": hidden}, queries, shard.rows(hidden), self.output_bias),
        )

    def load(self, context: Context) -> "LoadedAttention":
        return LoadedAttention(self, context)

    def _qkv_rows(self, shard: Shard) -> np.ndarray:
        """Those of this rank's heads."""
        heads = self.heads
        rows = np.arange((heads.query + 2 * heads.kv) * heads.size).reshape(-1, heads.size)
        queries, keys, values = np.split(rows, [heads.query, heads.query + heads.kv])
        rotated = np.concatenate([queries[shard.heads(heads.query)], keys[shard.heads(heads.kv)]])
        return np.concatenate([rotated[:, self.head_order], values[shard.heads(heads.kv)]]).ravel()


class LoadedAttention(LoadedMixer):
    def __init__(self, attention: Attention, context: Context) -> None:
        workspace = context.workspace
        heads = attention.heads
        qkv, output = attention.linears(workspace.hidden, workspace.ranks.shard)
        self._attention = attention
        self._kernels = workspace.kernels
        self._ranks = workspace.ranks
        self._qkv_proj = qkv.load(context)
        self._qk_norm = (
            attention.qk_norm.load(context, heads, attention.head_order) if attention.qk_norm else LoadedQKNorm()
        )
        self._o_proj = output.load(context)
        self._rotations = _rotation_table(attention, workspace)
        self._turns = _turns(attention.rope_axes, workspace)
        self._qkv = workspace.buffer("qkv", len(qkv.rows))
        self.mixed = workspace.buffer("attended", heads.query * heads.size)
        self.matrices = self._qkv_proj.matrix, self._o_proj.matrix
        self.needs_all_rows = self._o_proj.needs_all_rows

    def store(self, x: Tensor, rows: Rows, batch: Batch, cache: LayerCache) -> None:
        qkv = rows.buffers[self._qkv]
        norm = self._qk_norm
        norm.project(self._qkv_proj, x, qkv)
        self._kernels.rope_store(qkv, norm.head_gains, norm.epsilon, self._rotations, batch, cache.blocks, self._turns)

    def mix(self, rows: Rows, batch: Batch, cache: LayerCache) -> None:
        attended = rows.buffers[self.mixed]
        ours = self._ranks.part(attended)
        self._kernels.attention(
            rows.buffers[self._qkv], cache.blocks, batch, ours, self._attention.window, self._attention.score_cap
        )
        self._ranks.join(attended)

    def project(self, rows: Rows, out: Tensor) -> None:
        self._o_proj(rows.buffers[self.mixed], out)


def _rotation_table(attention: Attention, workspace: Workspace) -> Tensor:
    """It multiplies both Q and K, so it carries the root of the scores' scale."""

    def upload() -> Tensor:
        table = rotations(attention.rope, attention.heads.size, workspace.kernels.dimensions.max_length)
        return workspace.kernels.backend.upload(table * attention.score_scale**0.5)

    return workspace.once((attention.rope, attention.heads.size, attention.score_scale), upload)


def _turns(axes: tuple[int, ...], workspace: Workspace) -> Turns | None:
    """Without images, a token's three coordinates are all its position."""
    if not (axes and workspace.row_metadata):
        return None
    uploaded = workspace.once(("rope axes", axes), lambda: workspace.kernels.backend.upload(np.array(axes, np.int32)))
    return Turns(workspace.row_metadata.coordinates, uploaded)
