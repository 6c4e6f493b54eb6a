"""The two kinds of part in a layer: a mixer, which looks at other tokens, and a feed-forward part, which does not.

A description is a frozen dataclass of plain values. It needs no device, is pickled with the config, and all its fields
enter the model's fingerprint. Its `load` must read the same weights in the same order at every call.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from batonserve.kernels.batch import Batch, LayerCache
from batonserve.kernels.interface import Matrix
from batonserve.kernels.tensor import Tensor
from batonserve.models.cache_spec import CacheSpec
from batonserve.models.layers.context import Buffer, Context, Rows
from batonserve.models.layers.linear import Linear
from batonserve.models.row_metadata import RowInput
from batonserve.models.shard import Shard


class LoadedPart:
    matrices: tuple[Matrix, ...]
    """Those that can be quantised."""
    needs_all_rows: bool
    """Whether it must run over a step's rows as they are. If not, the last layer's is left to the rows that sample."""


class LoadedMixer(LoadedPart, ABC):
    """It runs in three calls, since a handoff can start after the first, and few rows may need the last."""

    mixed: Buffer
    """What `mix` leaves for `project`."""

    @abstractmethod
    def store(self, x: Tensor, rows: Rows, batch: Batch, cache: LayerCache) -> None:
        """Write the rows' entries in the cache. The `batch` has the block tables of the cache's group."""

    @abstractmethod
    def mix(self, rows: Rows, batch: Batch, cache: LayerCache) -> None: ...

    @abstractmethod
    def project(self, rows: Rows, out: Tensor) -> None: ...


class LoadedFeedForward(LoadedPart, ABC):
    @abstractmethod
    def __call__(self, x: Tensor, rows: Rows, out: Tensor) -> None: ...


@dataclass(frozen=True)
class Part:
    @property
    def row_inputs(self) -> RowInput:
        return RowInput.NONE

    def linears(self, hidden: int, shard: Shard) -> tuple[Linear, ...]:
        """Those that a LoRA adapter may change."""
        return ()


@dataclass(frozen=True)
class Mixer(Part, ABC):
    @property
    @abstractmethod
    def cache_spec(self) -> CacheSpec: ...

    @abstractmethod
    def load(self, context: Context) -> LoadedMixer: ...


@dataclass(frozen=True)
class FeedForward(Part, ABC):
    @abstractmethod
    def load(self, context: Context) -> LoadedFeedForward: ...
