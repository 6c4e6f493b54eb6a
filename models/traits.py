"""Groups of numbers in which architectures differ."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from batonserve.kernels.experts import Routing


@dataclass(frozen=True)
class Heads:
    """Of attention, over all ranks."""

    query: int
    kv: int
    size: int


@dataclass(frozen=True)
class Experts:
    count: int
    top_k: int
    intermediate: int
    layers: Sequence[int] = field(hash=False)
    """The others are dense."""
    floor: float | None
    """As in `Routing`."""
    shared: int = 0
    biased: bool = False
    """A bias sways which experts are chosen, but not their weights."""
    wide_router: bool = False
    """The router was trained in float32, and is given twice the model's bits."""
    gated: bool = False
    """As in `Routing`."""

    @property
    def routing(self) -> Routing:
        return Routing(self.count, self.top_k, self.floor, self.shared, self.gated)


@dataclass(frozen=True)
class Scales:
    embedding: float = 1.0
    update: float = 1.0
    """Of what attention and the MLP add to the residual."""
    attention: float = 1.0
    """Of its scores, against the usual."""
    logits: float = 1.0
