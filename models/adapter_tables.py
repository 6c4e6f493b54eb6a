"""Room on the device for adapters' whole tables, each of which stands in for the model's embedding or its head.

A slot takes a table of either kind. As with the model's own, a rank has some columns of an embedding, and some rows
of a head.
"""

import math

import numpy as np

from batonserve.kernels.adapter_table_sets import table_kernels
from batonserve.kernels.interface import Kernels, Matrix
from batonserve.kernels.tensor import NUMPY_TYPES, Tensor
from batonserve.models.config import ModelConfig
from batonserve.models.shard import Ranks, Shard

TABLES = EMBED_TOKENS, LM_HEAD = "model.embed_tokens", "lm_head"
"""The names of the two modules."""
_BAND = 2**23
"""The values that go to another rank at a time."""


class TableSlots:
    def __init__(self, config: ModelConfig, kernels: Kernels, shard: Shard, slots: int) -> None:
        self._backend = kernels.backend
        self._kernels = table_kernels(kernels)
        self._shard = shard
        dtype = kernels.dimensions.dtype
        outputs = shard.width(config.vocabulary)
        shape = self._kernels.stack_shape(outputs, config.hidden)
        self.store = self._backend.zeros((slots, math.prod(shape)), dtype)
        self.heads = Matrix(self.store.view((slots, *shape)), outputs, config.hidden)
        """The slots as a stack of experts. One that has an embedding is given no rows, and so is not read."""
        self._in_transit = self._backend.zeros((min(_BAND, math.prod(shape)) if shard.size > 1 else 0,), dtype)

    def arrange(self, name: str, table: np.ndarray) -> np.ndarray:
        """What a slot must hold on each rank, for a table in the model's type. Any thread may call this."""
        ranks = self._shard.size
        arranged = np.zeros((ranks, self.store.shape[1]), NUMPY_TYPES[self.store.dtype])
        for rank, slot in enumerate(arranged):
            if name == EMBED_TOKENS:
                part = np.hsplit(table, ranks)[rank]
            else:
                part = self._kernels.lay_out(table[Shard(rank, ranks).rows(len(table))])
            slot[: part.size].reshape(part.shape)[...] = part
        return arranged

    def fill(self, slot: int, arranged: Tensor | None, ranks: Ranks) -> None:
        """Every rank calls this. The first has the `arranged` table, and sends the others their parts."""
        own = self.store[slot]
        if arranged is not None:
            self._backend.copy(own, arranged[0])
        for receiver in range(1, self._shard.size):
            assert ranks.group, "ranks that share a model have a group"
            for first in range(0, len(own), _BAND):
                band = slice(first, first + _BAND)
                in_transit = self._in_transit[: len(own[band])]
                if arranged is not None:
                    self._backend.copy(in_transit, arranged[receiver][band])
                ranks.group.broadcast(in_transit, 0)
                if receiver == self._shard.rank:
                    self._backend.copy(own[band], in_transit)
