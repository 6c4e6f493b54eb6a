"""The norms of Q and K before RoPE: of each head, or of the whole projection."""

from dataclasses import dataclass

import numpy as np

from batonserve.kernels.interface import Kernels
from batonserve.kernels.tensor import Tensor
from batonserve.models.layers.context import Context, Workspace
from batonserve.models.layers.linear import LoadedLinear
from batonserve.models.loading.weights import Parts
from batonserve.models.traits import Heads


class LoadedQKNorm:
    def __init__(self, head_gains: Tensor | None = None, epsilon: float = 0.0) -> None:
        """The kernel that rotates the heads applies the `head_gains`, if there are any."""
        self.head_gains = head_gains
        self.epsilon = epsilon

    def project(self, linear: LoadedLinear, x: Tensor, qkv: Tensor) -> None:
        """Fill `qkv` with this rank's heads, as that kernel must have them."""
        linear.local(x, qkv)


@dataclass(frozen=True)
class HeadNorm:
    """An RMSNorm of each head, as in Qwen3. All of Q's heads have one gain, and all of K's another."""

    epsilon: float
    offset: bool = False
    """Its gains are stored less 1."""

    def load(self, context: Context, heads: Heads, order: np.ndarray) -> LoadedQKNorm:
        """`order` is that in which the projection gives a head's values."""
        parts: Parts = {f"{context.prefix}.self_attn.{name}_norm.weight": (heads.size,) for name in "qk"}
        read = context.weights.read_offset_gains if self.offset else context.weights.read
        gains = read(parts, np.concatenate([order, heads.size + order]))
        return LoadedQKNorm(gains.view((2, heads.size)), self.epsilon)


@dataclass(frozen=True)
class QKVNorm:
    """A `HeadNorm`, and an RMSNorm without a gain of each head of V, as in Gemma 4."""

    epsilon: float

    def load(self, context: Context, heads: Heads, order: np.ndarray) -> "LoadedNormByHead":
        shard = context.workspace.ranks.shard

        def of_own_heads(gains: list[np.ndarray]) -> np.ndarray:
            counts = [shard.width(count) for count in (heads.query, heads.kv, heads.kv)]
            return np.repeat([gains[0][order], gains[1][order], np.ones(heads.size, np.float32)], counts, axis=0)

        parts: Parts = {f"{context.prefix}.self_attn.{name}_norm.weight": (heads.size,) for name in "qk"}
        gains = context.weights.read_derived(parts, of_own_heads)
        return LoadedNormByHead(context.workspace.kernels, gains, self.epsilon, centred=False)


@dataclass(frozen=True)
class HeadLayerNorm:
    """A LayerNorm of each head of Q and K, with a gain for each head and no bias, as in Command R+."""

    epsilon: float

    def load(self, context: Context, heads: Heads, order: np.ndarray) -> "LoadedNormByHead":
        shard = context.workspace.ranks.shard

        def of_own_heads(gains: list[np.ndarray]) -> np.ndarray:
            return np.concatenate([each[shard.heads(len(each))] for each in gains])[:, order]

        counts = {"q": heads.query, "k": heads.kv}
        parts: Parts = {
            f"{context.prefix}.self_attn.{n}_norm.weight": (count, heads.size) for n, count in counts.items()
        }
        gains = context.weights.read_derived(parts, of_own_heads)
        return LoadedNormByHead(context.workspace.kernels, gains, self.epsilon, centred=True)


class LoadedNormByHead(LoadedQKNorm):
    def __init__(self, kernels: Kernels, gains: Tensor, epsilon: float, centred: bool) -> None:
        super().__init__(None, epsilon)
        self._kernels = kernels
        self._gains = gains
        self._centred = centred

    def project(self, linear: LoadedLinear, x: Tensor, qkv: Tensor) -> None:
        linear.local(x, qkv)
        self._kernels.norm_heads(qkv, self._gains, self.epsilon, self._centred)


@dataclass(frozen=True)
class ProjectionNorm:
    """One RMSNorm over all the heads of Q, and one over those of K, as in OLMo 2."""

    epsilon: float

    def load(self, context: Context, heads: Heads, order: np.ndarray) -> "LoadedProjectionNorm":
        def read_gain(name: str, count: int) -> Tensor:
            rows = np.arange(count * heads.size).reshape(count, heads.size)[:, order].ravel()
            return context.weights.read({f"{context.prefix}.self_attn.{name}.weight": (len(rows),)}, rows)

        gains = read_gain("q_norm", heads.query), read_gain("k_norm", heads.kv)
        return LoadedProjectionNorm(self, gains, heads, context.workspace)


QKNorm = HeadNorm | QKVNorm | HeadLayerNorm | ProjectionNorm


class _WholeProjections:
    """Gives every rank all of Q and of K, so that each sums their squares in the order that a lone rank would.

    One table has a head in each row: first all the ranks' products side by side, then Q, then K. So a gather puts
    Q or K together, and another picks this rank's heads.
    """

    def __init__(self, heads: Heads, workspace: Workspace) -> None:
        self._kernels = workspace.kernels
        self._ranks = workspace.ranks
        self._size = heads.size
        backend = self._kernels.backend
        rows = self._kernels.dimensions.max_rows
        shard = self._ranks.shard
        own_queries = shard.width(heads.query)
        own_keys = shard.width(heads.kv)
        widths = shard.size * (own_queries + 2 * own_keys), heads.query, heads.kv
        self._table = backend.zeros((rows * sum(widths), heads.size), self._kernels.dimensions.dtype)
        numbers = np.split(np.arange(len(self._table), dtype=np.int32), rows * np.cumsum(widths[:-1]))
        self._products, self._queries, self._keys = (
            self._table[int(section[0]) :].view((rows, width * heads.size))
            for section, width in zip(numbers, widths, strict=True)
        )
        self._ranks.reserve(self._products)

        by_rank = numbers[0].reshape(rows, shard.size, -1)
        queries, keys, values = np.split(by_rank, [own_queries, own_queries + own_keys], axis=2)
        copies = shard.size * own_keys // heads.kv  # where ranks outnumber the KV heads
        self._query_rows = backend.upload(queries.ravel())
        self._key_rows = backend.upload(keys[:, ::copies].ravel())
        ours = [
            numbers[1].reshape(rows, -1)[:, shard.heads(heads.query)],
            numbers[2].reshape(rows, -1)[:, shard.heads(heads.kv)],
            values[:, shard.rank],
        ]
        self._own_rows = backend.upload(np.concatenate(ours, axis=1).ravel())

    def project(self, linear: LoadedLinear, x: Tensor) -> tuple[Tensor, Tensor]:
        """Q and K, which the caller may change in place."""
        queries = self._queries[: len(x)]
        keys = self._keys[: len(x)]
        linear(x, self._products[: len(x)])
        self._gather(self._query_rows, queries)
        self._gather(self._key_rows, keys)
        return queries, keys

    def take_own_heads(self, qkv: Tensor) -> None:
        self._gather(self._own_rows, qkv)

    def _gather(self, rows: Tensor, out: Tensor) -> None:
        count = out.size // self._size
        self._kernels.gather(self._table, rows[:count], out.view((count, self._size)))


class LoadedProjectionNorm(LoadedQKNorm):
    def __init__(self, norm: ProjectionNorm, gains: tuple[Tensor, Tensor], heads: Heads, workspace: Workspace) -> None:
        super().__init__(None, norm.epsilon)
        self._kernels = workspace.kernels
        self._gains = gains
        self._projections = workspace.once(heads, lambda: _WholeProjections(heads, workspace))

    def project(self, linear: LoadedLinear, x: Tensor, qkv: Tensor) -> None:
        for whole, gain in zip(self._projections.project(linear, x), self._gains, strict=True):
            self._kernels.add_norm(whole, None, gain, self.epsilon, whole)
        self._projections.take_own_heads(qkv)
