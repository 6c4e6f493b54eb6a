"""One rank's part of a model, and the exchanges that make the ranks' results whole.

Every matrix is cut by its outputs, never by its inputs. So each sum is made whole on one rank, in the order that a
lone rank would use, and ranks only gather: the bits do not depend on how many there are.
"""

from dataclasses import dataclass

import numpy as np

from batonserve.kernels.backend import Group
from batonserve.kernels.interface import Kernels
from batonserve.kernels.tensor import Tensor, nbytes


@dataclass(frozen=True)
class Shard:
    rank: int = 0
    size: int = 1

    def width(self, outputs: int) -> int:
        return -(-outputs // self.size)

    def rows(self, outputs: int, matrices: int = 1) -> np.ndarray:
        """This rank's, of each of some matrices that are joined. The last rank makes up its number with repeats."""
        ours = np.minimum(self.rank * self.width(outputs) + np.arange(self.width(outputs)), outputs - 1)
        return (np.arange(matrices)[:, None] * outputs + ours).ravel()

    def heads(self, count: int) -> range:
        """Where ranks outnumber the KV heads, several have the same."""
        first = self.rank * count // self.size
        return range(first, first + self.width(count))


class Ranks:
    """With one rank, a part is the whole, and nothing moves."""

    def __init__(self, kernels: Kernels, shard: Shard, owners: Shard | None = None, group: Group | None = None) -> None:
        """`shard` cuts the matrices. If there are several `owners`, each has some experts whole instead."""
        self.shard = shard
        self.owners = owners or Shard()
        self.by_requests = self.owners.size > shard.size
        """Each rank has requests of its own, and they share nothing but the experts."""
        self.group = group
        self._kernels = kernels
        self._part = self._parts = kernels.backend.empty((0,), "uint8")

    def reserve(self, *wholes: Tensor) -> None:
        """Make room for joining any of these, before the first step."""
        most = max(nbytes(self._shape(whole), whole.dtype) for whole in wholes)
        if self.shard.size > 1 and most > self._part.nbytes:
            self._part, self._parts = (self._kernels.backend.zeros((n * most,), "uint8") for n in (1, self.shard.size))

    def part(self, whole: Tensor) -> Tensor:
        """Where to put this rank's columns of it."""
        return self._part.view(self._shape(whole), whole.dtype) if self.shard.size > 1 else whole

    def join(self, whole: Tensor) -> None:
        if self.group and self.shard.size > 1:
            part, rows = self.part(whole), whole.size // whole.shape[-1]
            parts = self._parts.view((self.shard.size, rows, part.shape[-1]), whole.dtype)
            self.group.all_gather(parts, part)
            self._kernels.join_columns(parts, whole.view((rows, whole.shape[-1])))

    def meet(self) -> None:
        """What is queued after this runs after all that every rank queued before it."""
        if self.group and self.shard.size > 1:
            self.group.all_gather(self._parts[: 4 * self.shard.size], self._part[:4])

    def _shape(self, whole: Tensor) -> tuple[int, ...]:
        return *whole.shape[:-1], self.shard.width(whole.shape[-1])
