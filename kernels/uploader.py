"""Copies weights to the device, for several threads at once.

The driver takes pageable memory through one buffer, at an eighth of the bus's speed. Here each thread has its own.
"""

import ctypes
import threading

from batonserve.kernels import cuda_driver
from batonserve.kernels.backend import Backend
from batonserve.kernels.tensor import Tensor

_BUFFER_BYTES = 2**23
_LEAST_BUFFERED_BYTES = 2**20


class Uploader:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._thread = threading.local()

    def copy(self, target: Tensor, source: Tensor, stream: int) -> None:
        """Like the backend's, but on the `stream` of the thread that has asked for the weights."""
        if self._backend.device != "cuda":
            return self._backend.copy(target, source)
        assert (target.shape, target.dtype) == (source.shape, source.dtype)
        if source.nbytes < _LEAST_BUFFERED_BYTES or cuda_driver.is_pinned(source.address):
            return cuda_driver.copy(target.address, source.address, source.nbytes, stream)
        if not hasattr(self._thread, "buffer"):
            self._thread.buffer = self._backend.host_memory(_BUFFER_BYTES)
        buffer = self._thread.buffer.address
        for start in range(0, source.nbytes, _BUFFER_BYTES):
            size = min(source.nbytes - start, _BUFFER_BYTES)
            ctypes.memmove(buffer, source.address + start, size)
            cuda_driver.copy(target.address + start, buffer, size, stream)
            cuda_driver.CudaEvent(stream).synchronize()
