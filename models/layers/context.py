"""What a layer is given: a `Context` while it loads, and `Rows` in each step.

All activations live in buffers that are made once, so that graphs can be captured.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from batonserve.kernels.batch import Batch, LayerCache
from batonserve.kernels.experts import Groups
from batonserve.kernels.interface import Kernels
from batonserve.kernels.low_rank import LowRank
from batonserve.kernels.tensor import Tensor
from batonserve.models.loading.weights import Weights
from batonserve.models.routes import RouteLayout
from batonserve.models.row_metadata import RowMetadata
from batonserve.models.shard import Ranks

Shared = TypeVar("Shared")


class Buffer(NamedTuple):
    """Names an activation of so many values a row. All the layers that ask for it share its memory."""

    name: str
    width: int


@dataclass(frozen=True)
class Rows:
    """The activations of a step's rows, or of those among them that sample."""

    residual: Tensor
    normed: Tensor
    update: Tensor
    """What a mixer or a feed-forward part gives. The norm that comes next adds it to the residual."""
    buffers: dict[Buffer, Tensor]
    batch: Batch | None = None
    """None for the rows that sample."""
    caches: Sequence[LayerCache] = ()

    def first(self, count: int, batch: Batch | None = None, caches: Sequence[LayerCache] = ()) -> "Rows":
        buffers = {buffer: tensor[:count] for buffer, tensor in self.buffers.items()}
        return Rows(self.residual[:count], self.normed[:count], self.update[:count], buffers, batch, caches)


@dataclass(frozen=True, kw_only=True)
class Workspace:
    """What the layers of one decoder share. It outlives a change of weights, and so captured graphs stay valid."""

    kernels: Kernels
    ranks: Ranks
    hidden: int
    embedding_scale: float = 1.0
    update_scale: float = 1.0
    routes: RouteLayout | None = None
    row_metadata: RowMetadata | None = None
    adapters: Mapping[str, tuple[LowRank, Groups]] = field(default_factory=dict)
    """By the name of a linear layer's first matrix."""
    _buffers: list[Buffer] = field(default_factory=list)
    _shared: dict[Hashable, Any] = field(default_factory=dict)

    @property
    def update_share(self) -> float:
        """A norm undoes any scale, so the residual is kept in units of the embedding's. This is an update's weight."""
        return self.update_scale / self.embedding_scale

    def buffer(self, name: str, width: int) -> Buffer:
        """Ask for an activation, which `Rows.buffers` will have."""
        buffer = Buffer(name, width)
        if buffer not in self._buffers:
            self._buffers.append(buffer)
        return buffer

    def once(self, key: Hashable, make: Callable[[], Shared]) -> Shared:
        """For memory that holds no weights, such as a table of rotations."""
        if key not in self._shared:
            self._shared[key] = make()
        shared: Shared = self._shared[key]
        return shared

    def allocate(self, rows: int) -> Rows:
        """After the layers have asked. Ranks that share out rows round their number up, so there are some to spare."""

        def zeros(width: int) -> Tensor:
            tensor = self.kernels.backend.zeros(
                (rows + self.ranks.shard.size - 1, width), self.kernels.dimensions.dtype
            )
            self.ranks.reserve(tensor)
            return tensor

        buffers = {buffer: zeros(buffer.width) for buffer in self._buffers}
        return Rows(zeros(self.hidden), zeros(self.hidden), zeros(self.hidden), buffers)


@dataclass(frozen=True)
class Context:
    workspace: Workspace
    weights: Weights
    prefix: str
    """Of the layer's tensors, such as `model.layers.3`."""
    index: int = 0
    """Of the layer."""
