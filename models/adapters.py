"""Room on the device for several LoRA adapters. Every rank has each of them whole, and uses its own outputs' rows."""

import numpy as np

from batonserve.kernels.experts import Groups
from batonserve.kernels.interface import Kernels
from batonserve.kernels.low_rank import SPLIT, LowRank
from batonserve.kernels.tensor import NUMPY_TYPES, convert
from batonserve.models.config import ModelConfig
from batonserve.models.layers.linear import Linear
from batonserve.models.shard import Shard

Factors = dict[str, tuple[np.ndarray, np.ndarray]]
"""By a matrix's name: [rank, inputs] and [outputs, rank] in float32, the second with the adapter's scale in it."""


def _adaptable(config: ModelConfig, shard: Shard) -> list[tuple[str, Linear]]:
    """The linear layers that an adapter may change, each with its layer's prefix. Experts are not among them."""
    return [
        (f"model.layers.{number}", linear)
        for index, layer in enumerate(config.stack)
        for number, part in layer.numbered_parts(index)
        for linear in part.linears(config.hidden, shard)
    ]


def adaptable_shapes(config: ModelConfig) -> dict[str, tuple[int, int]]:
    """The (outputs, inputs) of their matrices, by name."""
    return {
        f"{prefix}.{part}": (outputs, linear.inputs)
        for prefix, linear in _adaptable(config, Shard())
        for part, outputs in linear.parts.items()
    }


class AdapterSlots:
    def __init__(self, config: ModelConfig, kernels: Kernels, shard: Shard, slots: int, most_rank: int) -> None:
        backend = kernels.backend
        rows = kernels.dimensions.max_rows
        rank = max(16, 1 << (most_rank - 1).bit_length())
        self._dtype = kernels.dimensions.dtype
        self._linears = _adaptable(config, shard)
        linears = [linear for _, linear in self._linears]
        sizes = [(rank * len(each.parts) * each.inputs, rank * sum(each.parts.values())) for each in linears]
        *starts, size = np.cumsum([0, *np.ravel(sizes)]).tolist()
        self.store = backend.zeros((slots, size), self._dtype)
        self.groups = Groups(backend.zeros((slots,), "int32"), backend.zeros((slots, rows), "int32"))
        """The rows of the step that use each slot."""
        widest = max(-(-linear.inputs // SPLIT) * len(linear.parts) for linear in linears)
        scratch = backend.zeros((rows * widest * rank,), "float32")
        self.products: dict[str, LowRank] = {}
        """By the name of a linear layer."""
        for (prefix, linear), down_at, up_at in zip(self._linears, starts[::2], starts[1::2], strict=True):
            columns = backend.upload(linear.rows.astype(np.int32))
            product = LowRank(self.store, down_at, up_at, rank, _widths(linear), columns, scratch)
            self.products[linear.name(prefix)] = product

    def arrange(self, factors: Factors) -> np.ndarray:
        """What a slot must hold for an adapter. Any thread may call this."""
        slot = np.zeros(self.store.shape[1], NUMPY_TYPES[self._dtype])
        for prefix, linear in self._linears:
            places = self.products[linear.name(prefix)]
            downs = slot[places.down_at : places.up_at].reshape(len(linear.parts), places.rank, -1)
            ups = slot[places.up_at :].reshape(-1, places.rank)
            first = 0
            for target, (part, outputs) in zip(downs, linear.parts.items(), strict=True):
                if pair := factors.get(f"{prefix}.{part}"):
                    down, up = (convert(factor, self._dtype) for factor in pair)
                    target[: len(down)] = down
                    ups[first : first + outputs, : len(down)] = up
                first += outputs
        return slot


def _widths(linear: Linear) -> tuple[int, ...]:
    """How many of this rank's outputs each matrix has."""
    return tuple(np.bincount(np.searchsorted(np.cumsum(list(linear.parts.values())), linear.rows, "right")).tolist())
