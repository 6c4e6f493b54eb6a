"""Keeps each token's choice of experts beside its KV, so that whatever moves or caches a block has those too.

They fill extra layers at the end of the cache, a byte for each choice. A token has a row there for K and one for V,
which are two *planes*. Every KV head has the same bytes, so they survive any split of the heads.
"""

import numpy as np

from batonserve.errors import BatonError
from batonserve.kernels.interface import Dimensions, Kernels
from batonserve.kernels.tensor import Tensor, nbytes
from batonserve.models.traits import Experts

_ROWS_A_READ = 8192
_MOST_BYTES = 3 * 2**24
"""Of a prompt's choices, which travel in one message."""


class RouteLayout:
    def __init__(self, experts: Experts | None, dimensions: Dimensions) -> None:
        self.row_bytes = nbytes((dimensions.head_size,), dimensions.kv_dtype)
        if not (experts and experts.layers) or experts.count > 256 or experts.top_k > self.row_bytes:
            raise BatonError("--enable-return-routed-experts needs a mixture-of-experts model of up to 256 experts.")
        if dimensions.max_length > (most := _MOST_BYTES // (len(experts.layers) * experts.top_k)):
            raise BatonError(f"--enable-return-routed-experts needs a --max-model-len of at most {most} here.")
        self.shape = len(experts.layers), experts.top_k
        """Of one token's choices."""
        self.per_plane = self.row_bytes // experts.top_k
        self.planes = -(-len(experts.layers) // self.per_plane)
        self.layers = -(-self.planes // 2)

    def place(self, index: int) -> tuple[int, int]:
        """For the model's `index`th expert layer: which of the extra layers, and where in a token's two rows."""
        plane, entry = divmod(index, self.per_plane)
        return plane // 2, plane % 2 * self.row_bytes + entry * self.shape[1]


class RouteReader:
    """It works beside the engine's stream, so it does not wait for the step in flight."""

    def __init__(self, layout: RouteLayout, kernels: Kernels, cache: Tensor) -> None:
        self._layout, self._kernels = layout, kernels
        extra, words = cache[-layout.layers :], layout.row_bytes // 4
        self._rows_shape = extra.shape[:-1]
        self._rows = extra.view((extra.nbytes // layout.row_bytes, words), "int32")
        self._wanted = kernels.backend.zeros((_ROWS_A_READ,), "int32")
        self._found = kernels.backend.zeros((_ROWS_A_READ, words), "int32")
        kernels.gather(self._rows, self._wanted[:1], self._found[:1])  # which compiles it
        kernels.gather(self._rows, self._wanted, self._found)
        kernels.backend.record().synchronize()

    def read(self, blocks: np.ndarray, offsets: np.ndarray) -> np.ndarray:
        """[tokens, expert layers, top k], for the tokens at these places."""
        layout, backend, planes = self._layout, self._kernels.backend, np.arange(self._layout.planes)
        places = planes // 2, blocks[:, None], planes % 2, 0, offsets[:, None]
        rows, pieces = np.ravel_multi_index(places, self._rows_shape).astype(np.int32).ravel(), []
        with backend.aside():
            for some in np.split(rows, range(_ROWS_A_READ, len(rows), _ROWS_A_READ)):
                backend.copy(wanted := self._wanted[: len(some)], Tensor.over(some))
                self._kernels.gather(self._rows, wanted, self._found[: len(some)])
                pieces.append(backend.download(self._found[: len(some)]))
        layers, top_k = layout.shape
        used = np.concatenate(pieces).view(np.uint8)[:, : layout.per_plane * top_k]
        return used.reshape(len(blocks), -1, top_k)[:, :layers]
