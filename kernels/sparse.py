"""The operations of sparse latent attention, in which an indexer chooses the keys that each row attends to.

The contract is that of `interface.py`. The indexer's keys are in the latents' blocks: see `Dimensions.block_shape`.
"""

import math
from abc import ABC, abstractmethod

from batonserve.kernels.backend import Backend
from batonserve.kernels.batch import Batch
from batonserve.kernels.interface import Dimensions
from batonserve.kernels.tensor import Tensor


class SparseKernels(ABC):
    """The indexer's `queries` are [rows, heads, size]. A row of `projected` is [key | heads' weights], in float32."""

    def __init__(self, backend: Backend, dimensions: Dimensions, top_k: int) -> None:
        self.dimensions = dimensions
        self.block_span = math.prod(dimensions.block_shape)
        self.top_k = min(top_k, dimensions.max_length)
        self.chosen = backend.zeros((dimensions.max_rows, self.top_k), "int32")
        """Each row's keys in the order of their positions, as *slots*: a block times its height, plus the offset.

        A row that sees fewer than `top_k` keys has them all, and the rest of its list may hold anything.
        """

    @abstractmethod
    def store(
        self,
        queries: Tensor,
        projected: Tensor,
        gain: Tensor,
        bias: Tensor,
        epsilon: float,
        rotations: Tensor,
        batch: Batch,
        cache: Tensor,
    ) -> None:
        """Write each row's key to the cache, after a LayerNorm. The start of it, and of each query, is rotated."""

    @abstractmethod
    def choose(self, queries: Tensor, projected: Tensor, batch: Batch, cache: Tensor) -> None:
        """Fill `chosen` with the keys that score highest, the earliest first in a tie.

        A key's score is the sum over the heads of `weight * relu(query @ key)`.
        """

    @abstractmethod
    def attention(self, queries: Tensor, cache: Tensor, batch: Batch, out: Tensor, scale: float) -> None:
        """`latent_attention` with its own queries, which reads no key but those in `chosen`."""
