"""Groups of numbers in which architectures differ."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from batonserve.kernels.experts import NO_LIMIT, SWIGLU, Gating, GroupLimit, Routing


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
    """As in `Routing`, like the next two."""
    sigmoid: bool = False
    limit: GroupLimit = NO_LIMIT
    scale: float = 1.0
    """Of the chosen experts' weights."""
    learned_scales: bool = False
    """Each expert's weight has a further factor, which is in the checkpoint."""
    linear_bias: bool = False
    """The router and the experts' matrices have biases."""
    gating: Gating = SWIGLU

    @property
    def routing(self) -> Routing:
        return Routing(self.count, self.top_k, self.floor, self.shared, self.gated, self.sigmoid, self.limit)

    @property
    def first_matrices(self) -> tuple[str, ...]:
        """Those of an expert that take its input."""
        return "gate_proj", "up_proj"

    def width(self, hidden: int) -> int:
        """Of an expert's input and output."""
        return hidden

    def size(self, hidden: int) -> int:
        """The values in one expert's matrices."""
        return (len(self.first_matrices) + 1) * self.width(hidden) * self.intermediate


@dataclass(frozen=True)
class SquaredReLUExperts(Experts):
    """Each is `down(relu(up(x)) ** 2)`, without a gate."""

    latent: int = 0
    """The width to which their input is projected, if it is. The router reads it whole."""

    @property
    def first_matrices(self) -> tuple[str, ...]:
        return ("up_proj",)

    def width(self, hidden: int) -> int:
        return self.latent or hidden


@dataclass(frozen=True)
class Scales:
    embedding: float = 1.0
    update: float = 1.0
    """Of what attention and the MLP add to the residual."""
    attention: float = 1.0
    """Of its scores, against the usual."""
    logits: float = 1.0
