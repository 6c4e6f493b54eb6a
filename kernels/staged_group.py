"""Collectives on a GPU's memory, by a group that works on the host's."""

from collections.abc import Callable

from batonserve.kernels.backend import Backend, Group
from batonserve.kernels.tensor import Tensor


class StagedGroup:
    """Each call waits for the device, so none can be part of a graph."""

    def __init__(self, backend: Backend, group: Group) -> None:
        self._backend, self._host, self._group = backend, type(backend)("cpu"), group

    def broadcast(self, tensor: Tensor, root: int) -> None:
        self._group.broadcast(staged := self._fetch(tensor), root)
        self._deliver(tensor, staged)

    def all_gather(self, out: Tensor, part: Tensor) -> None:
        self._exchange(self._group.all_gather, out, part)

    def all_to_all(self, out: Tensor, parts: Tensor) -> None:
        self._exchange(self._group.all_to_all, out, parts)

    def _exchange(self, collective: Callable[[Tensor, Tensor], None], out: Tensor, given: Tensor) -> None:
        collective(staged := self._host.empty(out.shape, out.dtype), self._fetch(given))
        self._deliver(out, staged)

    def _fetch(self, tensor: Tensor) -> Tensor:
        self._backend.copy(staged := self._host.empty(tensor.shape, tensor.dtype), tensor)
        self._backend.record().synchronize()
        return staged

    def _deliver(self, tensor: Tensor, staged: Tensor) -> None:
        self._backend.copy(tensor, staged)
        self._backend.record().synchronize()
