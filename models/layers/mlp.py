"""The gated MLP, `down(activation(gate(x)) * up(x))`, and the plain one, `down(activation(up(x)))`."""

from dataclasses import dataclass
from enum import Enum

from batonserve.errors import BatonError
from batonserve.kernels.interface import Kernels
from batonserve.kernels.tensor import Tensor
from batonserve.models.config_json import Json
from batonserve.models.layers.context import Context, Rows
from batonserve.models.layers.interface import FeedForward, LoadedFeedForward
from batonserve.models.layers.linear import Linear
from batonserve.models.shard import Shard


class Activation(Enum):
    SILU = "silu"
    GELU_TANH = "gelu_pytorch_tanh"


def read_activation(raw: Json, key: str) -> Activation:
    try:
        return Activation("silu" if raw[key] == "swish" else raw[key])
    except ValueError:
        raise BatonError(f"In the model's config.json, {key} is {raw[key]!r}, which is not supported.") from None


@dataclass(frozen=True)
class GatedMLP(FeedForward):
    intermediate: int
    activation: Activation = Activation.SILU
    bias: bool = False
    fused: bool = False
    """The checkpoint has one matrix, `gate_up_proj`."""

    def linears(self, hidden: int, shard: Shard) -> tuple[Linear, Linear]:
        inner = self.intermediate
        parts = {"mlp.gate_up_proj": 2 * inner} if self.fused else {"mlp.gate_proj": inner, "mlp.up_proj": inner}
        return (
            Linear(parts, hidden, shard.rows(inner, 2), self.bias),
            Linear({"mlp.down_proj": hidden}, inner, shard.rows(hidden), self.bias),
        )

    def load(self, context: Context) -> "LoadedGatedMLP":
        return LoadedGatedMLP(self, context)


class LoadedGatedMLP(LoadedFeedForward):
    def __init__(self, mlp: GatedMLP, context: Context) -> None:
        workspace = context.workspace
        gate_up, down = mlp.linears(workspace.hidden, workspace.ranks.shard)
        self._gate_up_proj = gate_up.load(context)
        self._down_proj = down.load(context)
        self._gelu = mlp.activation is Activation.GELU_TANH
        self._gate_up = workspace.buffer("gate_up", len(gate_up.rows))
        self._gated = workspace.buffer("gated", mlp.intermediate)
        self.matrices = self._gate_up_proj.matrix, self._down_proj.matrix
        self.needs_all_rows = self._down_proj.needs_all_rows

    def __call__(self, x: Tensor, rows: Rows, out: Tensor) -> None:
        gated = rows.buffers[self._gated]
        self._gate_up_proj.gated(x, rows.buffers[self._gate_up], gated, self._gelu)
        self._down_proj(gated, out)


@dataclass(frozen=True)
class PlainMLP(FeedForward):
    """With GELU's exact form."""

    intermediate: int
    bias: bool = False

    def linears(self, hidden: int, shard: Shard) -> tuple[Linear, Linear]:
        inner = self.intermediate
        return (
            Linear({"mlp.up_proj": inner}, hidden, shard.rows(inner), self.bias),
            Linear({"mlp.down_proj": hidden}, inner, shard.rows(hidden), self.bias),
        )

    def load(self, context: Context) -> "LoadedPlainMLP":
        return LoadedPlainMLP(self, context)

    def activate(self, kernels: Kernels, x: Tensor) -> None:
        kernels.gelu(x)


@dataclass(frozen=True)
class SquaredReLUMLP(PlainMLP):
    def activate(self, kernels: Kernels, x: Tensor) -> None:
        kernels.squared_relu(x)


class LoadedPlainMLP(LoadedFeedForward):
    def __init__(self, mlp: PlainMLP, context: Context) -> None:
        workspace = context.workspace
        up, down = mlp.linears(workspace.hidden, workspace.ranks.shard)
        self._mlp = mlp
        self._kernels = workspace.kernels
        self._up_proj = up.load(context)
        self._down_proj = down.load(context)
        self._inner = workspace.buffer("inner", mlp.intermediate)
        self.matrices = self._up_proj.matrix, self._down_proj.matrix
        self.needs_all_rows = self._down_proj.needs_all_rows

    def __call__(self, x: Tensor, rows: Rows, out: Tensor) -> None:
        inner = rows.buffers[self._inner]
        self._up_proj(x, inner)
        self._mlp.activate(self._kernels, inner)
        self._down_proj(inner, out)
