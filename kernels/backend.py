"""The tensor seam: what Baton asks of a tensor framework. Arithmetic is not part of it, except the vendor's product."""

import contextlib
import gc
import importlib.util
import runpy
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Protocol

import numpy as np

from batonserve.errors import BatonError
from batonserve.kernels import cuda_driver
from batonserve.kernels.blocks import Pairs, copy_host_blocks, runs
from batonserve.kernels.cuda_driver import Card
from batonserve.kernels.host_memory import pinned_bytes
from batonserve.kernels.tensor import NUMPY_TYPES, DType, Tensor

_BACKENDS = {"torch": "TorchBackend", "paddle": "PaddleBackend"}


class Event(Protocol):
    def synchronize(self) -> None:
        """Block until the work queued before the event has run."""


class Group(Protocol):
    """Collectives over one process for each rank. They only move bytes, and never sum."""

    def broadcast(self, tensor: Tensor, root: int) -> None: ...

    def all_gather(self, out: Tensor, part: Tensor) -> None:
        """`out[r]` becomes rank `r`'s `part`."""

    def all_to_all(self, out: Tensor, parts: Tensor) -> None:
        """`out[r]` becomes rank `r`'s `parts[this rank]`."""


class _Passed:
    """The event of a device that has no queue."""

    def synchronize(self) -> None:
        return


class Backend(ABC):
    """One framework on one device. Kernels, copies and events are queued on `stream()`."""

    name: str

    def __init__(self, device: str) -> None:
        if device == "cuda":
            _check_driver(self.name, self.cuda_version())
        self.device = device
        self.releasable_bytes = 0
        """What `Releasable`s hold, of which the framework knows nothing."""
        self.earlier_bytes = self.memory_in_use() if device == "cuda" else 0
        """What the process's tensors took before it was made."""
        self._thread = threading.local()

    @staticmethod
    @abstractmethod
    def gpu_count() -> int: ...

    @staticmethod
    @abstractmethod
    def cuda_version() -> str | None:
        """That the framework was built for, such as "13.0". None for a build without CUDA."""

    @abstractmethod
    def memory_in_use(self) -> int:
        """Bytes of the GPU that this process's tensors take, after handing cached memory back."""

    @abstractmethod
    def empty_cache(self) -> None:
        """Hand back the memory that the framework's allocator keeps for later."""

    @abstractmethod
    def adopt(self, memory: Tensor) -> Tensor:
        """The same bytes of the device, which the framework has not allocated, as a tensor that it can use."""

    @abstractmethod
    def empty(self, shape: tuple[int, ...], dtype: DType) -> Tensor: ...

    @abstractmethod
    def pinned(self, shape: tuple[int, ...], dtype: DType) -> Tensor:
        """Zeroed host memory that `copy` can use without blocking."""

    @abstractmethod
    def matmul(self, x: Tensor, weight: Tensor, out: Tensor) -> None:
        """The vendor's `x @ weight.T`, which promises no order of summation. Not for the side stream."""

    @abstractmethod
    def join(self, rank: int, size: int, host: str, port: int, own_host: str | None = None) -> Group:
        """Meet the other ranks at rank 0's address, and be reached at `own_host`. It may work only once a process."""

    @abstractmethod
    def _main_stream(self) -> int:
        """The handle of the stream on which the framework itself would queue work now."""

    @abstractmethod
    def _side_stream(self) -> int: ...

    @abstractmethod
    def _graph(self, work: Callable[[], None]) -> Callable[[], None]: ...

    def card(self) -> Card:
        return cuda_driver.card()

    def memory_free(self) -> int:
        """Bytes of the GPU that no process has taken."""
        return cuda_driver.memory()[0]

    def stream(self) -> int:
        return self._side_stream() if getattr(self._thread, "aside", False) else self._main_stream()

    @contextlib.contextmanager
    def aside(self) -> Iterator[None]:
        """Queue this thread's enclosed work beside the engine's, in no order with it. It must not allocate."""
        self._thread.aside = True
        try:
            yield
        finally:
            self._thread.aside = False

    def capture(self, work: Callable[[], None]) -> Callable[[], None]:
        """Return a cheaper way to queue `work` again: on a GPU, a graph's replay. `work` has run before."""
        if self.device != "cuda":
            return work
        was_collecting = gc.isenabled()
        gc.disable()  # freeing an earlier engine's memory or graphs would spoil the capture
        try:
            return self._graph(work)
        finally:
            if was_collecting:
                gc.enable()

    def record(self) -> Event:
        """Mark the work queued so far."""
        return cuda_driver.CudaEvent(self.stream()) if self.device == "cuda" else _Passed()

    def zeros(self, shape: tuple[int, ...], dtype: DType) -> Tensor:
        tensor = self.empty(shape, dtype)
        if self.device == "cuda":
            cuda_driver.clear(tensor.address, tensor.nbytes, self.stream())
        else:
            tensor.array[...] = 0
        return tensor

    def copy(self, target: Tensor, source: Tensor) -> None:
        """Queue a copy. Host memory that is not pinned has been read or written by the time it returns."""
        if (target.shape, target.dtype) != (source.shape, source.dtype):
            raise ValueError(f"cannot copy {source.dtype} {source.shape} to {target.dtype} {target.shape}")
        if self.device == "cuda":
            cuda_driver.copy(target.address, source.address, source.nbytes, self.stream())
        else:
            target.array[...] = source.array

    def host_memory(self, size: int) -> Tensor:
        """Like `pinned`, for large sizes, which a framework rounds up to a power of two. It is not zeroed."""
        return Tensor.over(pinned_bytes(size) if self.device == "cuda" else np.empty(size, np.uint8))

    def copy_blocks_aside(self, target: Tensor, source: Tensor, pairs: Pairs) -> None:
        """Copy between a pool and host memory, and wait. A kernel would hold processors while it waited for the bus."""
        if self.device != "cuda":
            return copy_host_blocks(target.array, source.array, pairs)
        joined = runs(pairs)
        with self.aside():
            for ours, theirs in ((target[layer], source[layer]) for layer in range(len(target))):
                for to, origin, count in joined:
                    self.copy(ours[to : to + count], theirs[origin : origin + count])
            self.record().synchronize()

    def upload(self, array: np.ndarray) -> Tensor:
        source = Tensor.over(array)
        target = self.empty(source.shape, source.dtype)
        self.copy(target, source)
        return target

    def download(self, tensor: Tensor) -> np.ndarray:
        array = np.empty(tensor.shape, NUMPY_TYPES[tensor.dtype])
        self.copy(Tensor.over(array).view(tensor.shape, tensor.dtype), tensor)
        return array


def count_gpus(name: str) -> int:
    """What that backend's `gpu_count` would give, where possible without the seconds that importing it takes.

    It refuses cards whose driver is too old for the framework.
    """
    if (spec := importlib.util.find_spec(name)) and spec.origin:
        cards = cuda_driver.count()
        if not cards:
            return 0
        package = Path(spec.origin).parent
        if (package / "lib" / "libtorch_cuda.so").exists():
            _check_driver(name, runpy.run_path(str(package / "version.py"))["cuda"])
            return cards
    backend = backend_class(name)
    _check_driver(name, backend.cuda_version())
    return backend.gpu_count()


def _check_driver(name: str, built_for: str | None) -> None:
    """A driver runs every release of its own major version of CUDA, and all earlier ones."""
    if not built_for:
        return
    needed = int(built_for.split(".")[0])
    supported = cuda_driver.version()
    if supported and supported[0] < needed:
        major, minor = supported
        raise BatonError(
            f"This {name} is built for CUDA {built_for}, and the NVIDIA driver supports only CUDA {major}.{minor}. "
            f"Upgrade the driver, install a {name} that is built for CUDA {major}, or use --device cpu."
        )


def backend_class(name: str) -> type[Backend]:
    """Import one framework, and no other."""
    try:
        module = importlib.import_module(f"batonserve.kernels.{name}_backend")
    except ModuleNotFoundError as error:
        if error.name != name:
            raise
        raise BatonError(f"--backend {name} is not installed. Install Baton with its extra '{name}'.") from None
    found: type[Backend] = getattr(module, _BACKENDS[name])
    return found
