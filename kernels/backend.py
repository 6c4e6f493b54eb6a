"""The tensor seam: what Baton asks of a tensor framework. Arithmetic is not part of it, except the vendor's product."""

import importlib
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from batonserve.kernels.tensor import NUMPY_TYPES, DType, Tensor

_BACKENDS = {"torch": ("batonserve.kernels.torch_backend", "TorchBackend")}


class Event(Protocol):
    def synchronize(self) -> None:
        """Block until the work queued before the event has run."""


class Passed:
    """The event of a device that has no queue."""

    def synchronize(self) -> None:
        return


@dataclass(frozen=True)
class Card:
    name: str
    capability: tuple[int, int]
    processors: int
    memory: int


class Backend(ABC):
    """One framework on one device. Work is queued on the calling thread's current stream."""

    name: str

    def __init__(self, device: str) -> None:
        self.device = device

    @staticmethod
    @abstractmethod
    def gpu_count() -> int: ...

    @abstractmethod
    def card(self) -> Card:
        """Describe the GPU."""

    @abstractmethod
    def memory_in_use(self) -> int:
        """Bytes of the GPU that this process's tensors take, after handing cached memory back."""

    @abstractmethod
    def memory_free(self) -> int:
        """Bytes of the GPU that no process has taken."""

    @abstractmethod
    def empty(self, shape: tuple[int, ...], dtype: DType) -> Tensor: ...

    @abstractmethod
    def zeros(self, shape: tuple[int, ...], dtype: DType) -> Tensor: ...

    @abstractmethod
    def pinned(self, shape: tuple[int, ...], dtype: DType) -> Tensor:
        """Zeroed host memory that `copy` can use without blocking."""

    @abstractmethod
    def copy(self, target: Tensor, source: Tensor) -> None:
        """Queue a copy between tensors of one size. It blocks if either is host memory that is not pinned."""

    @abstractmethod
    def record(self) -> Event:
        """Mark the work queued so far."""

    @abstractmethod
    def side_stream(self) -> AbstractContextManager[object]:
        """Queue the enclosed work beside the engine's, in no order with it."""

    @abstractmethod
    def capture(self, work: Callable[[], None]) -> Callable[[], None]:
        """Return a cheaper way to queue `work` again: on a GPU, a graph's replay. `work` has run before."""

    @abstractmethod
    def matmul(self, x: Tensor, weight: Tensor, out: Tensor) -> None:
        """The vendor's `x @ weight.T`, which promises no order of summation."""

    def upload(self, array: np.ndarray) -> Tensor:
        source = Tensor.over(array)
        target = self.empty(source.shape, source.dtype)
        self.copy(target, source)
        return target

    def download(self, tensor: Tensor) -> np.ndarray:
        array = np.empty(tensor.shape, NUMPY_TYPES[tensor.dtype])
        self.copy(Tensor.over(array), tensor)
        return array


def backend_class(name: str) -> type[Backend]:
    """Import one framework, and no other."""
    module, attribute = _BACKENDS[name]
    found: type[Backend] = getattr(importlib.import_module(module), attribute)
    return found
