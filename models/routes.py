"""Keeps each token's choice of experts beside its KV, so that whatever moves or caches a block has those too.

They fill extra layers of the cache, which keep every token: a byte for each choice, or two above 256 experts.
A token has a row there for K and one for V, which are *planes*. Latent attention has one. Every KV head has the same
bytes, so they survive any split of the heads.
"""

from collections.abc import Sequence

import numpy as np

from batonserve.errors import BatonError
from batonserve.kernels.interface import Dimensions, Kernels
from batonserve.kernels.tensor import Tensor, nbytes
from batonserve.models.traits import Experts

_ROWS_A_READ = 8192


class RouteLayout:
    def __init__(self, experts: Experts | None, dimensions: Dimensions) -> None:
        self.row_bytes = nbytes((dimensions.head_size,), dimensions.kv_dtype)
        if not (experts and experts.layers):
            raise BatonError("--enable-return-routed-experts needs a mixture-of-experts model.")
        self.choice_bytes = 1 if experts.count <= 256 else 2
        self.token_type = np.dtype((f"<u{self.choice_bytes}", (len(experts.layers), experts.top_k)))
        """One token's choices."""
        self.entry_bytes = experts.top_k * self.choice_bytes
        if self.entry_bytes > self.row_bytes:
            raise BatonError(f"--enable-return-routed-experts cannot keep {experts.top_k} experts in a head's bytes.")
        self.per_plane = self.row_bytes // self.entry_bytes
        self.planes = -(-len(experts.layers) // self.per_plane)
        self.planes_a_layer = dimensions.block_shape[0]
        self.layers = -(-self.planes // self.planes_a_layer)

    def place(self, index: int) -> tuple[int, int]:
        """For the model's `index`th expert layer: which of the extra layers, and where in a token's rows."""
        plane, entry = divmod(index, self.per_plane)
        layer, own_plane = divmod(plane, self.planes_a_layer)
        return layer, own_plane * self.row_bytes + entry * self.entry_bytes


class RouteReader:
    """It works beside the engine's stream, so it does not wait for the step in flight."""

    def __init__(self, layout: RouteLayout, kernels: Kernels, pool: Tensor, places: Sequence[tuple[int, int]]) -> None:
        """`places` has the cache group and the level in the `pool` of each of the extra layers."""
        self._layout = layout
        self._kernels = kernels
        by_plane = [places[plane // layout.planes_a_layer] for plane in range(layout.planes)]
        self._groups = [group for group, _ in by_plane]
        self._levels = np.array([level for _, level in by_plane])
        words = layout.row_bytes // 4
        self._rows_shape = pool.shape[:-1]
        self._rows = pool.view((pool.nbytes // layout.row_bytes, words), "int32")
        self._wanted = kernels.backend.zeros((_ROWS_A_READ,), "int32")
        self._found = kernels.backend.zeros((_ROWS_A_READ, words), "int32")
        kernels.gather(self._rows, self._wanted[:1], self._found[:1])  # which compiles it
        kernels.gather(self._rows, self._wanted, self._found)
        kernels.backend.record().synchronize()

    def read(self, wanted: Sequence[tuple[Sequence[Sequence[int]], range]]) -> list[np.ndarray]:
        """For each sequence's block tables and positions: [tokens, expert layers, the bytes of the top k]."""
        if not wanted:
            return []
        rows = np.concatenate([self._row_numbers(tables, positions) for tables, positions in wanted])
        layout = self._layout
        used = self._gather(rows.ravel()).view(np.uint8)[:, : layout.per_plane * layout.entry_bytes]
        found = used.reshape(len(rows), -1, layout.entry_bytes)[:, : layout.token_type.shape[0]]
        return np.split(found, np.cumsum([len(positions) for _, positions in wanted])[:-1])

    def _row_numbers(self, tables: Sequence[Sequence[int]], positions: range) -> np.ndarray:
        """[tokens, planes]"""
        indices, offsets = np.divmod(np.array(positions), self._kernels.dimensions.block_size)
        blocks = np.stack([np.array(tables[group])[indices] for group in self._groups], axis=1)
        planes = np.arange(self._layout.planes) % self._layout.planes_a_layer
        return np.ravel_multi_index((self._levels, blocks, planes, 0, offsets[:, None]), self._rows_shape)

    def _gather(self, rows: np.ndarray) -> np.ndarray:
        backend = self._kernels.backend
        pieces = []
        with backend.aside():
            for some in np.split(rows.astype(np.int32), range(_ROWS_A_READ, len(rows), _ROWS_A_READ)):
                backend.copy(self._wanted[: len(some)], Tensor.over(some))
                self._kernels.gather(self._rows, self._wanted[: len(some)], self._found[: len(some)])
                pieces.append(backend.download(self._found[: len(some)]))
        return np.concatenate(pieces)
