"""Room on the device for several LoRA adapters. Every rank has each of them whole, and uses its own outputs' rows."""

import numpy as np

from batonserve.kernels.experts import Groups
from batonserve.kernels.interface import Kernels
from batonserve.kernels.low_rank import SPLIT, LowRank
from batonserve.kernels.tensor import NUMPY_TYPES, convert
from batonserve.models.config import ModelConfig
from batonserve.models.parameters import Product, products
from batonserve.models.shard import Shard

Factors = dict[str, tuple[np.ndarray, np.ndarray]]
"""By a matrix's name: [rank, inputs] and [outputs, rank] in float32, the second with the adapter's scale in it."""


def _adaptable(config: ModelConfig, shard: Shard) -> dict[tuple[int, str], Product]:
    """By layer and name, the products that an adapter may change. Experts are not among them."""
    dense, sparse = products(config, shard), config.experts.layers if config.experts else ()
    return {
        (index, name): product
        for index in range(config.layers)
        for name, product in dense.items()
        if index not in sparse or name in ("qkv", "output")
    }


def adaptable_shapes(config: ModelConfig) -> dict[str, tuple[int, int]]:
    """The (outputs, inputs) of their matrices, by name."""
    return {
        f"model.layers.{index}.{part}": (outputs, product.inputs)
        for (index, _), product in _adaptable(config, Shard()).items()
        for part, outputs in product.parts.items()
    }


class AdapterSlots:
    def __init__(self, config: ModelConfig, kernels: Kernels, shard: Shard, slots: int, most_rank: int) -> None:
        backend, self._dtype, rows = kernels.backend, kernels.dimensions.dtype, kernels.dimensions.max_rows
        self._shapes = _adaptable(config, shard)
        rank = max(16, 1 << (most_rank - 1).bit_length())
        sizes = [(rank * len(p.parts) * p.inputs, rank * sum(p.parts.values())) for p in self._shapes.values()]
        *starts, size = np.cumsum([0, *np.ravel(sizes)]).tolist()
        self.store = backend.zeros((slots, size), self._dtype)
        self.groups = Groups(backend.zeros((slots,), "int32"), backend.zeros((slots, rows), "int32"))
        """The rows of the step that use each slot."""
        widest = max(-(-product.inputs // SPLIT) * len(product.parts) for product in self._shapes.values())
        scratch = backend.zeros((rows * widest * rank,), "float32")
        columns = {name: backend.upload(p.rows.astype(np.int32)) for name, p in products(config, shard).items()}
        self.products = {
            place: LowRank(self.store, down_at, up_at, rank, _widths(product), columns[place[1]], scratch)
            for (place, product), down_at, up_at in zip(self._shapes.items(), starts[::2], starts[1::2], strict=True)
        }

    def arrange(self, factors: Factors) -> np.ndarray:
        """What a slot must hold for an adapter. Any thread may call this."""
        slot = np.zeros(self.store.shape[1], NUMPY_TYPES[self._dtype])
        for (index, name), product in self._shapes.items():
            places, first = self.products[index, name], 0
            downs = slot[places.down_at : places.up_at].reshape(len(product.parts), places.rank, -1)
            ups = slot[places.up_at :].reshape(-1, places.rank)
            for target, (part, outputs) in zip(downs, product.parts.items(), strict=True):
                if pair := factors.get(f"model.layers.{index}.{part}"):
                    down, up = (convert(factor, self._dtype) for factor in pair)
                    target[: len(down)], ups[first : first + outputs, : len(down)] = down, up
                first += outputs
        return slot


def _widths(product: Product) -> tuple[int, ...]:
    return tuple(np.bincount(np.searchsorted(np.cumsum(list(product.parts.values())), product.rows, "right")).tolist())
