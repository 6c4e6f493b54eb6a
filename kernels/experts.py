"""What the kernels of a mixture-of-experts layer are told, and the buffers that pass between them.

A row has one *slot* for each expert that it uses: its top k, and then the shared ones. Slots stay in this order in
every buffer, and only `order` is permuted. So nothing that is summed depends on how rows were grouped.
"""

from dataclasses import dataclass
from typing import NamedTuple

from batonserve.kernels.tensor import Tensor

EMPTY = -1
"""The expert of a slot that has none."""


class Gating(NamedTuple):
    """How an expert joins its two first products. By default it is SwiGLU: `silu(gate) * up`."""

    gelu: bool = False
    """GELU's tanh form in the place of SiLU."""
    limit: float = 0.0
    """With it, as in gpt-oss: `gate * sigmoid(alpha * gate) * (up + 1)`, where gate ≤ limit and |up| ≤ limit."""
    alpha: float = 1.0


SWIGLU = Gating()


class GroupLimit(NamedTuple):
    """DeepSeek's: the experts are in so many equal `groups`, and a row may choose only from the best of those."""

    groups: int = 1
    kept: int = 1
    judged_by: int = 1
    """A group's score is the sum of so many of its greatest, 1 or 2."""


NO_LIMIT = GroupLimit()


@dataclass(frozen=True)
class Routing:
    experts: int
    top_k: int
    floor: float | None
    """The chosen probabilities are divided by their sum, or by this if that is less. None leaves them."""
    shared: int = 0
    """Experts that every row uses, with a weight of 1. They are numbered after the others."""
    gated: bool = False
    """Their weight is instead the sigmoid of one more logit."""
    sigmoid: bool = False
    """An expert's probability is the sigmoid of its logit, and not a softmax over all."""
    limit: GroupLimit = NO_LIMIT

    @property
    def slots(self) -> int:
        return self.top_k + self.shared


@dataclass(frozen=True)
class Groups:
    """The slots of each of a rank's experts. Its `i`th is the expert `first + i * stride`."""

    counts: Tensor
    order: Tensor
    """[experts, the most rows]. A row chooses an expert once at most, so this is the worst case."""
    first: int = 0
    stride: int = 1

    @property
    def everyone(self) -> int:
        """About how many experts all the ranks have."""
        return len(self.counts) * self.stride

    def split(self, count: int) -> tuple["Groups", "Groups"]:
        """Those of the first so many experts, and those of the others."""
        earlier = Groups(self.counts[:count], self.order[:count], self.first, self.stride)
        return earlier, Groups(self.counts[count:], self.order[count:], self.first + count * self.stride, self.stride)

    def most_tiles(self, slots: int, height: int) -> int:
        """That so many slots can need, however they are spread. No tile has slots of two groups."""
        return min(slots, len(self.counts) + slots // height)
