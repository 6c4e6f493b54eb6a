"""What adapters on the embedding and the head need beyond a decoder's kernels."""

from abc import ABC, abstractmethod

import numpy as np

from batonserve.kernels.batch import Batch
from batonserve.kernels.tensor import Tensor


class TableKernels(ABC):
    @abstractmethod
    def look_up(self, batch: Batch, results: Tensor, slots: Tensor, store: Tensor, out: Tensor) -> None:
        """`Kernels.embed`, with each row's own table. A row whose slot is negative is left alone.

        `store` is [slots, any]. A slot starts with a table of [vocabulary, the width of `out`].
        """

    @abstractmethod
    def stack_shape(self, outputs: int, inputs: int) -> tuple[int, ...]:
        """That of one matrix of a stack, as `Kernels.grouped_linear` reads it."""

    @abstractmethod
    def lay_out(self, weight: np.ndarray) -> np.ndarray:
        """Bring a weight of [outputs, inputs] to that shape."""
