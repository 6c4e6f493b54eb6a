"""The linear layer, which is where sharding, quantisation and LoRA adapters meet a model."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from batonserve.kernels.experts import Groups
from batonserve.kernels.low_rank import LowRank
from batonserve.kernels.tensor import Tensor
from batonserve.models.layers.context import Context
from batonserve.models.loading.weights import Parts


@dataclass(frozen=True)
class Linear:
    """Matrices with one input, which run as one product."""

    parts: dict[str, int]
    """Each one's name within its layer, and its outputs."""
    inputs: int
    rows: np.ndarray
    """Those of the joined matrix that this rank has."""
    bias: bool = False

    def name(self, prefix: str) -> str:
        return f"{prefix}.{next(iter(self.parts))}"

    def tensors(self, prefix: str) -> Parts:
        return {f"{prefix}.{part}.weight": (outputs, self.inputs) for part, outputs in self.parts.items()}

    def load(self, context: Context) -> "LoadedLinear":
        return LoadedLinear(self, context, context.workspace.adapters.get(self.name(context.prefix)))

    def load_as_stored(self, context: Context, cuts: Sequence[int] = ()) -> list["LoadedLinear"]:
        """As one product, or as several if the checkpoint has not quantised the matrices alike.

        A new product then starts at each of the matrices that `cuts` numbers, or by default at every one.
        """
        if context.weights.can_join(self.tensors(context.prefix)):
            return [self.load(context)]
        edges = [0, *(cuts or range(1, len(self.parts))), len(self.parts)]
        return [self._load_some(context, first, stop) for first, stop in pairwise(edges)]

    def _load_some(self, context: Context, first: int, stop: int) -> "LoadedLinear":
        starts = np.cumsum([0, *self.parts.values()])
        rows = self.rows[(starts[first] <= self.rows) & (self.rows < starts[stop])] - starts[first]
        some = replace(self, parts=dict(list(self.parts.items())[first:stop]), rows=rows)
        joined = context.workspace.adapters.get(self.name(context.prefix))
        adapters = (_some_factors(joined[0], first, stop, self.inputs), joined[1]) if joined else None
        return LoadedLinear(some, context, adapters)


def _some_factors(joined: LowRank, first: int, stop: int, inputs: int) -> LowRank:
    widths = joined.widths[first:stop]
    columns = joined.columns[sum(joined.widths[:first]) :][: sum(widths)]
    return replace(joined, down_at=joined.down_at + first * joined.rank * inputs, widths=widths, columns=columns)


class LoadedLinear:
    def __init__(self, linear: Linear, context: Context, adapters: tuple[LowRank, Groups] | None) -> None:
        self.matrix = context.weights.read_matrix(linear.tensors(context.prefix), linear.rows, linear.bias)
        self._kernels = context.workspace.kernels
        self._ranks = context.workspace.ranks
        self._adapters = adapters

    @property
    def needs_all_rows(self) -> bool:
        """Adapters list their rows by the numbers that those have in the step."""
        return self._adapters is not None

    def __call__(self, x: Tensor, out: Tensor) -> None:
        """Every rank gets all the outputs."""
        self.local(x, self._ranks.part(out))
        self._ranks.join(out)

    def local(self, x: Tensor, out: Tensor) -> None:
        """This rank's outputs."""
        self._kernels.linear(x, self.matrix, out)
        if self._adapters:
            self._kernels.add_low_rank(x, *self._adapters, out)

    def gated(self, x: Tensor, scratch: Tensor, out: Tensor, gelu: bool) -> None:
        """Of a matrix that is [gate | up]: `activation(gate) * up`, whole on every rank."""
        ours = self._ranks.part(out)
        if self._adapters:
            self.local(x, scratch)
            self._kernels.swiglu(scratch, ours, gelu)
        else:
            self._kernels.gated_linear(x, self.matrix, scratch, ours, gelu)
        self._ranks.join(out)
