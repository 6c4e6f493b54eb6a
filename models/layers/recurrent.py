"""What the recurrent mixers share: a product in, the recurrence over the rank's heads, and a product out.

A rank computes the heads that go with its KV heads. So a state is cut among ranks as attention's blocks are, and
moves between workers of different sizes as they do.
"""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from batonserve.errors import BatonError
from batonserve.kernels.batch import Batch, LayerCache
from batonserve.kernels.recurrence import RecurrenceWeights, StateShape
from batonserve.kernels.recurrence_sets import recurrence_kernels
from batonserve.kernels.tensor import Tensor
from batonserve.models.cache_spec import CacheSpec
from batonserve.models.layers.context import Context, Rows, Workspace
from batonserve.models.layers.interface import LoadedMixer, Mixer
from batonserve.models.layers.linear import Linear, LoadedLinear
from batonserve.models.loading.weights import Parts
from batonserve.models.shard import Shard


def runs(*widths: int, turns: int = 1) -> list[np.ndarray]:
    """The indices of things of these widths that lie side by side, or that take so many `turns` with a part of each."""
    table = np.arange(sum(widths)).reshape(turns, -1)
    return [piece.ravel() for piece in np.split(table, np.cumsum(widths[:-1]) // turns, axis=1)]


@dataclass(frozen=True)
class Recurrent(Mixer):
    shape: StateShape
    epsilon: float
    """Of the norm of its output."""

    @property
    def cache_spec(self) -> CacheSpec:
        return CacheSpec(state=self.shape)

    @property
    def key_width(self) -> int:
        """Of Q, and of K."""
        return self.shape.key_heads * self.shape.key_size

    @property
    def value_width(self) -> int:
        """Of V, of z, and of the output."""
        return self.shape.heads * self.shape.value_size

    @abstractmethod
    def linears(self, hidden: int, shard: Shard) -> tuple[Linear, Linear]:
        """The first gives [Q | K | V | z | gates] of the rank's heads."""

    @abstractmethod
    def conv_channels(self, shard: Shard) -> np.ndarray:
        """Which of the checkpoint's the rank has, as [Q | K | V]."""

    def own_part(self, indices: list[np.ndarray], shard: Shard) -> np.ndarray:
        """Of Q's and K's, which go key head after key head, and then of any that go head after head."""
        kv_heads = shard.heads(self.shape.kv_heads)
        of_keys = [each.reshape(self.shape.key_heads, -1)[self.shape.key_heads_of(kv_heads)] for each in indices[:2]]
        of_heads = [each.reshape(self.shape.heads, -1)[self.shape.heads_of(kv_heads)] for each in indices[2:]]
        return np.concatenate([*of_keys, *of_heads], axis=None)

    def read_by_head(
        self, context: Context, name: str, derive: Callable[[np.ndarray], np.ndarray] = np.asarray
    ) -> Tensor:
        """A float32 for each of the rank's heads."""
        own = self.shape.heads_of(context.workspace.ranks.shard.heads(self.shape.kv_heads))
        parts: Parts = {f"{context.prefix}.{name}": (self.shape.heads,)}
        return context.weights.read_derived(parts, lambda values: derive(values[0])[own], "float32")

    def read_weights(self, context: Context, module: str, conv_bias: bool = False) -> RecurrenceWeights:
        """Those that both rules have."""
        stem = f"{context.prefix}.{module}"
        read = context.weights.read_derived
        channels = 2 * self.key_width + self.value_width
        own = self.conv_channels(context.workspace.ranks.shard)
        taps: Parts = {f"{stem}.conv1d.weight": (channels, 1, self.shape.taps)}
        bias: Parts = {f"{stem}.conv1d.bias": (channels,)}
        return RecurrenceWeights(
            convolution=read(taps, lambda values: values[0][own, 0].T),
            convolution_bias=read(bias, lambda values: values[0][own]) if conv_bias else None,
            rates=self.read_by_head(context, f"{module}.A_log", np.exp),
            step_bias=self.read_by_head(context, f"{module}.dt_bias"),
        )


class LoadedRecurrent(LoadedMixer):
    def __init__(
        self, mixer: Recurrent, context: Context, in_projs: list[LoadedLinear], weights: RecurrenceWeights
    ) -> None:
        """The gates are the last outputs of `in_projs`, and the first of those gives all else."""
        workspace = context.workspace
        shard = workspace.ranks.shard
        self._ranks = workspace.ranks
        self._recurrence = recurrence_kernels(workspace.kernels, mixer.shape)
        self._weights = weights
        self._in_projs = in_projs
        self._out_proj = mixer.linears(workspace.hidden, shard)[1].load(context)
        self._projected = [workspace.buffer(f"projected {i}", each.matrix.outputs) for i, each in enumerate(in_projs)]
        self._shared_slice = None
        if shard.size > mixer.shape.kv_heads:
            self._shared_slice = workspace.once((mixer.shape, shard), lambda: _SharedSlice(mixer, workspace))
        self.mixed = workspace.buffer("attended", mixer.value_width)
        self.matrices = *(each.matrix for each in in_projs), self._out_proj.matrix
        self.needs_all_rows = self._out_proj.needs_all_rows

    def store(self, x: Tensor, rows: Rows, batch: Batch, cache: LayerCache) -> None:
        """The recurrence gives its outputs as it writes the state, so `mix` has only to gather them."""
        projected = [rows.buffers[buffer] for buffer in self._projected]
        for in_proj, out in zip(self._in_projs, projected, strict=True):
            in_proj.local(x, out)
        ours = self._ranks.part(rows.buffers[self.mixed])
        out = self._shared_slice.whole[: len(x)] if self._shared_slice else ours
        self._recurrence.mix(projected[0], projected[-1], self._weights, batch, cache.blocks, out)
        if self._shared_slice:
            self._shared_slice.gather_into(ours)

    def mix(self, rows: Rows, batch: Batch, cache: LayerCache) -> None:
        self._ranks.join(rows.buffers[self.mixed])

    def project(self, rows: Rows, out: Tensor) -> None:
        self._out_proj(rows.buffers[self.mixed], out)


class _SharedSlice:
    """Ranks with copies of one KV head compute the same outputs, and each gives the others its own piece of them."""

    def __init__(self, mixer: Recurrent, workspace: Workspace) -> None:
        shard = workspace.ranks.shard
        if mixer.value_width % shard.size:
            raise BatonError(
                f"{shard.size} ranks cannot share a recurrent layer's {mixer.value_width} outputs evenly. "
                "Choose another tensor-parallel size."
            )
        self._kernels = workspace.kernels
        backend = self._kernels.backend
        rows = self._kernels.dimensions.max_rows
        copies = shard.size // mixer.shape.kv_heads
        self._pieces = backend.zeros((rows * copies, mixer.value_width // shard.size), self._kernels.dimensions.dtype)
        self._own = backend.upload(np.arange(shard.rank % copies, rows * copies, copies, dtype=np.int32))
        self.whole = self._pieces.view((rows, mixer.value_width // mixer.shape.kv_heads))

    def gather_into(self, out: Tensor) -> None:
        self._kernels.gather(self._pieces, self._own[: len(out)], out)
