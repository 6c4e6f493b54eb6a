"""Applies each row's adapter at the two ends of a model: to its embedding, and to its logits.

Every step queues the same kernels, as a graph must. They pass over the rows whose adapters have nothing there, so
those keep their bits, and a table that no row uses is not read.
"""

from batonserve.kernels.adapter_table_sets import table_kernels
from batonserve.kernels.batch import Batch
from batonserve.kernels.experts import Groups
from batonserve.kernels.interface import Kernels
from batonserve.kernels.tensor import Tensor
from batonserve.models.adapter_tables import EMBED_TOKENS, LM_HEAD
from batonserve.models.adapters import AdapterSlots
from batonserve.models.row_metadata import EMBEDDING_SLOT, EMBEDDING_TABLE, HEAD_SLOT, HEAD_TABLE, RowMetadata


class AdaptedEnds:
    def __init__(self, kernels: Kernels, adapters: AdapterSlots, row_metadata: RowMetadata) -> None:
        zeros = kernels.backend.zeros
        dimensions = kernels.dimensions

        def groups(slots: int, rows: int) -> Groups:
            return Groups(zeros((slots,), "int32"), zeros((slots, rows), "int32"))

        self._kernels = kernels
        self._table_kernels = table_kernels(kernels)
        self._adapters = adapters
        self._tables = adapters.tables
        self._words = row_metadata.words
        self._looked_up = zeros((dimensions.max_rows, adapters.rank), dimensions.dtype)
        self._picked_slots = zeros((dimensions.max_seqs, 1), "int32")
        self._embedding_groups = groups(len(adapters.store), dimensions.max_rows)
        self._head_groups = groups(len(adapters.store), dimensions.max_seqs)
        if self._tables:
            self._table_groups = groups(len(self._tables.store), dimensions.max_seqs)

    def embed(self, batch: Batch, results: Tensor, out: Tensor) -> None:
        """`out` has this rank's columns of the model's own embeddings."""
        rows = len(out)
        if self._tables:
            self._table_kernels.look_up(batch, results, self._words[EMBEDDING_TABLE][:rows], self._tables.store, out)
        slots = self._words[EMBEDDING_SLOT][:rows]
        looked_up = self._looked_up[:rows]
        self._kernels.group(slots, self._embedding_groups)
        self._table_kernels.look_up(batch, results, slots, self._adapters.store, looked_up)
        self._kernels.add_low_rank(looked_up, self._adapters.products[EMBED_TOKENS], self._embedding_groups, out)

    def unembed(self, normed: Tensor, picked: Tensor, out: Tensor) -> None:
        """`out` has this rank's columns of the model's own logits, for the `picked` rows of the step."""
        if self._tables:
            self._group(HEAD_TABLE, picked, self._table_groups)
            one_expert_each = out.view((len(out), 1, out.shape[1]))
            self._kernels.grouped_linear(normed, self._tables.heads, self._table_groups, one_expert_each)
        self._group(HEAD_SLOT, picked, self._head_groups)
        self._kernels.add_low_rank(normed, self._adapters.products[LM_HEAD], self._head_groups, out)

    def _group(self, array: int, picked: Tensor, groups: Groups) -> None:
        """By one of the row metadata's arrays."""
        slots = self._words[array]
        picked_slots = self._picked_slots[: len(picked)]
        self._kernels.gather(slots.view((len(slots), 1)), picked, picked_slots)
        self._kernels.group(picked_slots, groups)
