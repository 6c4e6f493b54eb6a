"""CUDA IPC, between GPU workers on one host.

The pool comes straight from the driver. A framework's allocator may hand out memory that has no IPC handle.
"""

import ctypes
import weakref

from batonserve.kernels.interface import Kernels
from batonserve.kernels.tensor import Tensor
from batonserve.kvtransfer.transport import MappedTransport, TransferError

_LAZY_ENABLE_PEER_ACCESS = 1


class _IpcHandle(ctypes.Structure):
    _fields_ = (("reserved", ctypes.c_byte * 64),)


class _Driver:
    """Calls libcuda in the first visible card's primary context, which is the one that frameworks use."""

    def __init__(self) -> None:
        self._library = ctypes.CDLL("libcuda.so.1")
        self._context, device = ctypes.c_void_p(), ctypes.c_int()
        self._check("cuInit", 0)
        self._check("cuDeviceGet", ctypes.byref(device), 0)
        self._check("cuDevicePrimaryCtxRetain", ctypes.byref(self._context), device)

    def __call__(self, function: str, *args: object) -> None:
        self._check("cuCtxSetCurrent", self._context)
        self._check(function, *args)

    def _check(self, function: str, *args: object) -> None:
        if status := getattr(self._library, function)(*args):
            name = ctypes.c_char_p()
            self._library.cuGetErrorName(status, ctypes.byref(name))
            raise TransferError(f"{function} failed with {(name.value or b'').decode() or status}")


class CudaIpc(MappedTransport):
    name = "cuda-ipc"

    def __init__(self, kernels: Kernels) -> None:
        super().__init__(kernels)
        self._driver = _Driver()

    def _create(self, size: int) -> tuple[Tensor, bytes]:
        address, handle = ctypes.c_uint64(), _IpcHandle()
        self._driver("cuMemAlloc_v2", ctypes.byref(address), ctypes.c_size_t(size))
        memory = self._owned(address, size, "cuMemFree_v2")
        self._driver("cuIpcGetMemHandle", ctypes.byref(handle), address)
        return memory, bytes(handle)

    def _map(self, handle: bytes, size: int) -> Tensor:
        if len(handle) != ctypes.sizeof(_IpcHandle):
            raise TransferError("the handle is not that of a CUDA IPC pool")
        address, mapped = ctypes.c_uint64(), ctypes.c_size_t()
        opened = _IpcHandle.from_buffer_copy(handle)
        self._driver("cuIpcOpenMemHandle_v2", ctypes.byref(address), opened, _LAZY_ENABLE_PEER_ACCESS)
        memory = self._owned(address, size, "cuIpcCloseMemHandle")
        self._driver("cuMemGetAddressRange_v2", None, ctypes.byref(mapped), address)
        if mapped.value < size:
            raise TransferError(f"the peer's pool has {mapped.value} bytes, not {size}")
        return memory

    def _owned(self, address: ctypes.c_uint64, size: int, release: str) -> Tensor:
        """A tensor whose memory is released with its last view."""
        owner = ctypes.c_uint64(address.value)
        weakref.finalize(owner, self._driver, release, address).atexit = False
        return Tensor(address.value, (size,), "uint8", owner)
