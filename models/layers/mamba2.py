"""Mamba-2, as Nemotron-H and Granite 4 have it. Its C, B and x are the recurrence's Q, K and V."""

import math
from dataclasses import KW_ONLY, dataclass, replace

import numpy as np

from batonserve.errors import BatonError
from batonserve.kernels.batch import Batch, LayerCache
from batonserve.models.config_json import Json
from batonserve.models.layers.context import Context, Rows
from batonserve.models.layers.linear import Linear
from batonserve.models.layers.recurrent import LoadedRecurrent, Recurrent, runs
from batonserve.models.shard import Shard

_MODULE = "mamba"
_NO_LIMITS = 0.0, math.inf


def read_step_limits(raw: Json) -> tuple[float, float]:
    """transformers writes infinity as {"__float__": "Infinity"}, since JSON has none."""
    given = raw.get("time_step_limit") or _NO_LIMITS
    limits = [float(limit["__float__"] if isinstance(limit, dict) else limit) for limit in given]
    if len(limits) != 2 or not 0 <= limits[0] <= limits[1]:
        raise BatonError(f"In the model's config.json, time_step_limit must be a least and a greatest step: {given!r}.")
    return limits[0], limits[1]


@dataclass(frozen=True)
class Mamba2(Recurrent):
    _: KW_ONLY
    conv_bias: bool = True
    bias: bool = False
    """Of its two matrices."""
    step_limits: tuple[float, float] = _NO_LIMITS

    def linears(self, hidden: int, shard: Shard) -> tuple[Linear, Linear]:
        widths = self.value_width, self.value_width, self.key_width, self.key_width, self.shape.heads
        z, x, b, c, dt = runs(*widths)
        return (
            Linear({f"{_MODULE}.in_proj": sum(widths)}, hidden, self.own_part([c, b, x, z, dt], shard), self.bias),
            Linear({f"{_MODULE}.out_proj": hidden}, self.value_width, shard.rows(hidden), self.bias),
        )

    def conv_channels(self, shard: Shard) -> np.ndarray:
        x, b, c = runs(self.value_width, self.key_width, self.key_width)
        return self.own_part([c, b, x], shard)

    def load(self, context: Context) -> "LoadedMamba2":
        return LoadedMamba2(self, context)


class LoadedMamba2(LoadedRecurrent):
    def __init__(self, mamba: Mamba2, context: Context) -> None:
        in_proj, _ = mamba.linears(context.workspace.hidden, context.workspace.ranks.shard)
        skip = mamba.read_by_head(context, f"{_MODULE}.D")
        weights = mamba.read_weights(context, _MODULE, mamba.conv_bias)
        weights = replace(weights, skip=skip, step_limits=mamba.step_limits)
        super().__init__(mamba, context, [in_proj.load(context)], weights)
        groups = mamba.shape.key_heads
        gains = context.weights.read_float32(f"{context.prefix}.{_MODULE}.norm.weight", (mamba.value_width,))
        self._gains = gains.view((groups, mamba.value_width // groups))
        self._epsilon = mamba.epsilon

    def mix(self, rows: Rows, batch: Batch, cache: LayerCache) -> None:
        """The norm comes after the ranks have gathered, since a group may have the heads of several."""
        super().mix(rows, batch, cache)
        self._recurrence.norm_groups(rows.buffers[self.mixed], self._gains, self._epsilon)
