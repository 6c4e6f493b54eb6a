"""The linear layer, which is where sharding, quantisation and LoRA adapters meet a model."""

from dataclasses import dataclass

import numpy as np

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

    def load(self, context: Context) -> "LoadedLinear":
        return LoadedLinear(self, context)


class LoadedLinear:
    def __init__(self, linear: Linear, context: Context) -> None:
        workspace = context.workspace
        parts: Parts = {
            f"{context.prefix}.{part}.weight": (outputs, linear.inputs) for part, outputs in linear.parts.items()
        }
        self.matrix = context.weights.read_matrix(parts, linear.rows, linear.bias)
        self._kernels = workspace.kernels
        self._ranks = workspace.ranks
        self._adapters = workspace.adapters.get(linear.name(context.prefix))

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
