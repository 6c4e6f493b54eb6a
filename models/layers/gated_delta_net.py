"""The gated delta rule, as Qwen3-Next and Qwen3.5 have it."""

from dataclasses import dataclass, replace

import numpy as np

from batonserve.models.layers.context import Context
from batonserve.models.layers.linear import Linear
from batonserve.models.layers.recurrent import LoadedRecurrent, Recurrent, runs
from batonserve.models.shard import Shard

_MODULE = "linear_attn"


@dataclass(frozen=True)
class GatedDeltaNet(Recurrent):
    by_key_head: bool = False
    """The checkpoint has two input matrices, and not four. Each has all that goes with one key head, then the next."""

    def linears(self, hidden: int, shard: Shard) -> tuple[Linear, Linear]:
        heads = self.shape.heads
        channels = 2 * self.key_width + self.value_width
        if self.by_key_head:
            parts = {"qkvz": channels + self.value_width, "ba": 2 * heads}
        else:
            parts = {"qkv": channels, "z": self.value_width, "b": heads, "a": heads}
        named = {f"{_MODULE}.in_proj_{name}": outputs for name, outputs in parts.items()}
        return (
            Linear(named, hidden, self.own_part(self._rows(), shard)),
            Linear({f"{_MODULE}.out_proj": hidden}, self.value_width, shard.rows(hidden)),
        )

    def conv_channels(self, shard: Shard) -> np.ndarray:
        return self.own_part(runs(self.key_width, self.key_width, self.value_width), shard)

    def load(self, context: Context) -> LoadedRecurrent:
        """Quantised checkpoints often leave the gates' few rows as they are, and those then need their own product."""
        in_proj, _ = self.linears(context.workspace.hidden, context.workspace.ranks.shard)
        in_projs = in_proj.load_as_stored(context, cuts=[1 if self.by_key_head else 2])
        gain = context.weights.read_float32(f"{context.prefix}.{_MODULE}.norm.weight", (self.shape.value_size,))
        weights = replace(self.read_weights(context, _MODULE), gain=gain, epsilon=self.epsilon)
        return LoadedRecurrent(self, context, in_projs, weights)

    def _rows(self) -> list[np.ndarray]:
        """Where the joined input matrices have Q, K, V, z, b and a."""
        heads = self.shape.heads
        widths = self.key_width, self.key_width, self.value_width, self.value_width
        if not self.by_key_head:
            return runs(*widths, heads, heads)
        turns = self.shape.key_heads
        return [*runs(*widths, turns=turns), *(sum(widths) + gate for gate in runs(heads, heads, turns=turns))]
