"""Room on the device for several LoRA adapters' factors. Every rank has them whole, and uses its own outputs' rows."""

from dataclasses import replace

import numpy as np

from batonserve.kernels.experts import Groups
from batonserve.kernels.interface import Kernels
from batonserve.kernels.low_rank import SPLIT, LowRank
from batonserve.kernels.tensor import NUMPY_TYPES, convert
from batonserve.models.adapter_tables import EMBED_TOKENS, LM_HEAD, TableSlots
from batonserve.models.config import ModelConfig
from batonserve.models.layers.linear import Linear
from batonserve.models.shard import Shard

Factors = dict[str, tuple[np.ndarray, np.ndarray]]
"""By a matrix's name: [rank, inputs] and [outputs, rank] in float32, the second with the adapter's scale in it.

The embedding's inputs are the tokens.
"""


def _adaptable(config: ModelConfig, shard: Shard) -> list[Linear]:
    """The layers' products that an adapter may change, with their matrices' full names. Experts are not among them."""
    return [
        replace(linear, parts={f"model.layers.{number}.{name}": outputs for name, outputs in linear.parts.items()})
        for index, layer in enumerate(config.stack)
        for number, part in layer.numbered_parts(index)
        for linear in part.linears(config.hidden, shard)
    ]


def adaptable_shapes(config: ModelConfig) -> dict[str, tuple[int, int]]:
    """The (outputs, inputs) of their matrices, by name."""
    return {
        name: (outputs, linear.inputs)
        for linear in _adaptable(config, Shard())
        for name, outputs in linear.parts.items()
    }


class AdapterSlots:
    """A slot starts with the embedding's first factor, as [vocabulary, rank]. Each product's factors follow.

    The rows that are looked up there are the input of one more product, whose own first factor is the identity.
    """

    def __init__(
        self, config: ModelConfig, kernels: Kernels, shard: Shard, slots: int, most_rank: int, tables: int = 0
    ) -> None:
        """There is also room for so many whole `tables`."""
        backend = kernels.backend
        rows = kernels.dimensions.max_rows
        self.rank = rank = max(16, 1 << (most_rank - 1).bit_length())
        self.tables = TableSlots(config, kernels, shard, tables) if tables else None
        self._dtype = kernels.dimensions.dtype
        linears = [*_adaptable(config, shard), Linear({EMBED_TOKENS: config.hidden}, rank, shard.rows(config.hidden))]
        if not config.pooling:
            linears.append(Linear({LM_HEAD: config.vocabulary}, config.hidden, shard.rows(config.vocabulary)))
        self._linears = linears
        sizes = [(rank * len(each.parts) * each.inputs, rank * sum(each.parts.values())) for each in linears]
        *starts, size = np.cumsum([config.vocabulary * rank, *np.ravel(sizes)]).tolist()
        self.store = backend.zeros((slots, size), self._dtype)
        self.groups = Groups(backend.zeros((slots,), "int32"), backend.zeros((slots, rows), "int32"))
        """The rows of the step that use each slot."""
        widest = max(-(-linear.inputs // SPLIT) * len(linear.parts) for linear in linears)
        scratch = backend.zeros((rows * widest * rank,), "float32")
        self.products: dict[str, LowRank] = {}
        """By the name of a product's first matrix."""
        for linear, down_at, up_at in zip(linears, starts[::2], starts[1::2], strict=True):
            columns = backend.upload(linear.rows.astype(np.int32))
            self.products[_name(linear)] = LowRank(self.store, down_at, up_at, rank, _widths(linear), columns, scratch)

    def arrange(self, factors: Factors) -> np.ndarray:
        """What a slot must hold for an adapter. Any thread may call this."""
        slot = np.zeros(self.store.shape[1], NUMPY_TYPES[self._dtype])
        if EMBED_TOKENS in factors:
            by_token, up = factors[EMBED_TOKENS]
            rank, vocabulary = by_token.shape
            slot.reshape(-1, self.rank)[:vocabulary, :rank] = convert(by_token, self._dtype).T
            factors = factors | {EMBED_TOKENS: (np.eye(rank, self.rank, dtype=np.float32), up)}
        for linear in self._linears:
            places = self.products[_name(linear)]
            downs = slot[places.down_at : places.up_at].reshape(len(linear.parts), places.rank, -1)
            ups = slot[places.up_at :].reshape(-1, places.rank)
            first = 0
            for target, (name, outputs) in zip(downs, linear.parts.items(), strict=True):
                if pair := factors.get(name):
                    down, up = (convert(factor, self._dtype) for factor in pair)
                    target[: len(down)] = down
                    ups[first : first + outputs, : len(down)] = up
                first += outputs
        return slot


def _name(linear: Linear) -> str:
    return next(iter(linear.parts))


def _widths(linear: Linear) -> tuple[int, ...]:
    """How many of this rank's outputs each matrix has."""
    return tuple(np.bincount(np.searchsorted(np.cumsum(list(linear.parts.values())), linear.rows, "right")).tolist())
