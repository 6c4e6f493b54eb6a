"""CUDA IPC, between GPU workers on one host.

The pool comes straight from the driver. A framework's allocator may hand out memory that has no IPC handle.
"""

import ctypes
import weakref

from batonserve.kernels import cuda_driver
from batonserve.kernels.tensor import Tensor
from batonserve.kvtransfer.transport import MappedTransport, TransferError

_LAZY_ENABLE_PEER_ACCESS = 1


class _IpcHandle(ctypes.Structure):
    _fields_ = (("reserved", ctypes.c_byte * 64),)


class CudaIpc(MappedTransport):
    name = "cuda-ipc"

    def _create(self, size: int) -> tuple[Tensor, bytes]:
        address, handle = ctypes.c_uint64(), _IpcHandle()
        cuda_driver.call("cuMemAlloc_v2", ctypes.byref(address), ctypes.c_size_t(size))
        memory = self._owned(address, size, "cuMemFree_v2")
        cuda_driver.call("cuIpcGetMemHandle", ctypes.byref(handle), address)
        return memory, bytes(handle)

    def _map(self, handle: bytes, size: int) -> Tensor:
        if len(handle) != ctypes.sizeof(_IpcHandle):
            raise TransferError("the handle is not that of a CUDA IPC pool")
        address, mapped = ctypes.c_uint64(), ctypes.c_size_t()
        opened = _IpcHandle.from_buffer_copy(handle)
        cuda_driver.call("cuIpcOpenMemHandle_v2", ctypes.byref(address), opened, _LAZY_ENABLE_PEER_ACCESS)
        memory = self._owned(address, size, "cuIpcCloseMemHandle")
        cuda_driver.call("cuMemGetAddressRange_v2", None, ctypes.byref(mapped), address)
        if mapped.value < size:
            raise TransferError(f"the peer's pool has {mapped.value} bytes, not {size}")
        return memory

    def _owned(self, address: ctypes.c_uint64, size: int, release: str) -> Tensor:
        """A tensor whose memory is released with its last view."""
        owner = ctypes.c_uint64(address.value)
        weakref.finalize(owner, cuda_driver.call, release, address).atexit = False
        return Tensor(address.value, (size,), "uint8", owner)
