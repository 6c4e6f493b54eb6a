"""Pools on a GPU. Workers of one host map each other's by CUDA IPC, peer to peer if they are on different cards."""

import ctypes
import threading
import weakref

import numpy as np

from batonserve.kernels import cuda_driver
from batonserve.kernels.backend import Backend
from batonserve.kernels.blocks import Pairs
from batonserve.kernels.tensor import Tensor
from batonserve.kvtransfer.errors import TransferError
from batonserve.kvtransfer.pool import MappablePool, Pool
from batonserve.messages import PoolLayout

_LAZY_ENABLE_PEER_ACCESS = 1


class _IpcHandle(ctypes.Structure):
    _fields_ = (("reserved", ctypes.c_byte * 64),)


class GpuPool(Pool):
    """Any memory of the card. Its copies run beside the compute stream, and wait for nothing queued there."""

    on_host = False

    def __init__(self, memory: Tensor, layout: PoolLayout, backend: Backend) -> None:
        super().__init__(memory, layout)
        self._backend = backend

    def host_memory(self, size: int) -> Tensor:
        return self._backend.host_memory(size)

    def copy(self, target: Tensor, source: Tensor, pairs: Pairs) -> None:
        self._backend.copy_blocks_aside(target, source, pairs)


class CudaPool(GpuPool, MappablePool):
    """Memory straight from the driver. A framework's allocator may hand out memory that has no IPC handle."""

    transport = "cuda-ipc"

    def __init__(self, layout: PoolLayout, backend: Backend) -> None:
        from batonserve.kernels.gpu.blocks import BlockCopier

        if layout.block_bytes % 4:
            raise TransferError(f"A block on a GPU is whole words of 4 bytes, and {layout.block_bytes} bytes are not.")
        address, handle = ctypes.c_uint64(), _IpcHandle()
        cuda_driver.call("cuMemAlloc_v2", ctypes.byref(address), ctypes.c_size_t(layout.nbytes))
        super().__init__(_owned(address, layout.nbytes, "cuMemFree_v2"), layout, backend)
        cuda_driver.call("cuIpcGetMemHandle", ctypes.byref(handle), address)
        self.handle = bytes(handle)
        self._copier = BlockCopier(backend)
        self._pairs = backend.empty((layout.blocks, 2), "int32")
        self._copying = threading.Lock()
        backend.record().synchronize()
        self.copy_mapped(self.blocks, self.blocks, np.zeros((1, 2), np.int64))  # compiles the kernel

    def map(self, handle: bytes, size: int) -> Tensor:
        if len(handle) != ctypes.sizeof(_IpcHandle):
            raise TransferError("the handle is not that of a CUDA IPC pool")
        address, mapped = ctypes.c_uint64(), ctypes.c_size_t()
        opened = _IpcHandle.from_buffer_copy(handle)
        try:
            cuda_driver.call("cuIpcOpenMemHandle_v2", ctypes.byref(address), opened, _LAZY_ENABLE_PEER_ACCESS)
        except cuda_driver.CudaError as error:
            raise TransferError(f"cannot map the peer's pool: {error}") from None
        memory = _owned(address, size, "cuIpcCloseMemHandle")
        cuda_driver.call("cuMemGetAddressRange_v2", None, ctypes.byref(mapped), address)
        if mapped.value < size:
            raise TransferError(f"the peer's pool has {mapped.value} bytes, not {size}")
        return memory

    def copy_mapped(self, target: Tensor, source: Tensor, pairs: np.ndarray) -> None:
        backend = self._backend
        with self._copying, backend.aside():
            listed = self._pairs[: len(pairs)]
            backend.copy(listed, Tensor.over(pairs.astype(np.int32)))
            self._copier.copy(target, source, listed)
            backend.record().synchronize()


def _owned(address: ctypes.c_uint64, size: int, release: str) -> Tensor:
    """A tensor whose memory is released with its last view."""
    owner = ctypes.c_uint64(address.value)
    weakref.finalize(owner, cuda_driver.call, release, address).atexit = False
    return Tensor(address.value, (size,), "uint8", owner)
