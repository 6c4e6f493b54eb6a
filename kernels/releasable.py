"""Memory that can be given back to the device and taken again at the same addresses, so that graphs stay valid."""

import contextlib
import ctypes
import mmap
import threading
import weakref
from collections.abc import Iterator
from ctypes import byref, c_int, c_size_t, c_ubyte, c_uint64, c_ushort, c_void_p

import psutil

from batonserve.errors import BatonError
from batonserve.kernels import cuda_driver
from batonserve.kernels.backend import Backend
from batonserve.kernels.tensor import DType, Tensor, nbytes

_ALIGNMENT = 512
_PAGE = 2**25
"""What is taken at a time. Any card's granularity divides it."""
_PINNED = _ON_DEVICE = 1
_READ_AND_WRITE = 3
_MAP_NORESERVE = 0x4000
"""Without it, Linux counts a range's untouched pages too, and refuses the process a fork."""


class Releasable:
    """One range of addresses, which tensors fill from its start."""

    def __init__(self, backend: Backend) -> None:
        self.is_released = False
        self._lock = threading.Lock()
        self._backend = backend
        self._range = _CardRange(backend.card().memory) if backend.device == "cuda" else _HostRange()
        self._used = 0
        self._taken = 0

    @property
    def contents(self) -> Tensor:
        """All of its tensors, as bytes."""
        return Tensor(self._range.address, (self._used,), "uint8", self._range)

    def empty(self, shape: tuple[int, ...], dtype: DType) -> Tensor:
        start = self._used
        size = _round_up(max(nbytes(shape, dtype), 1), _ALIGNMENT)
        if start + size > self._taken:
            more = _round_up(start + size - self._taken, _PAGE)
            self._take(self._taken, more)
            self._taken += more
        self._used += size
        memory = Tensor(self._range.address + start, (size,), "uint8", self._range)
        return self._backend.adopt(memory).view(shape, dtype)

    @contextlib.contextmanager
    def held(self) -> Iterator[bool]:
        """For a copy on another thread: whether the memory is there. If so, it stays until the context ends."""
        with self._lock:
            yield not self.is_released

    def release(self) -> None:
        """Its contents are lost. Until `restore`, nothing may touch them."""
        with self._lock:
            if not self.is_released:
                self.is_released = True
                self._range.unmap()
                self._backend.releasable_bytes -= self._taken

    def restore(self) -> None:
        """If there is no room, it raises and stays released."""
        if self.is_released and self._taken:
            self._take(0, self._taken)
        self.is_released = False

    def _take(self, start: int, size: int) -> None:
        self._range.map(start, size)
        self._backend.releasable_bytes += size


class _HostRange:
    """Linux gives it pages as they are touched."""

    def __init__(self) -> None:
        size = psutil.virtual_memory().total // _PAGE * _PAGE
        self._mapping = mmap.mmap(-1, size, mmap.MAP_PRIVATE | _MAP_NORESERVE)
        self.address = ctypes.addressof(ctypes.c_char.from_buffer(self._mapping))

    def map(self, start: int, size: int) -> None:
        if start + size > len(self._mapping):
            raise BatonError(f"{(start + size) / 2**30:.1f} GiB are needed, which is more than this machine has.")

    def unmap(self) -> None:
        self._mapping.madvise(mmap.MADV_DONTNEED)


class _Location(ctypes.Structure):
    _fields_ = (("type", c_int), ("id", c_int))


class _AllocationProperties(ctypes.Structure):
    _fields_ = (
        ("type", c_int),
        ("handle_types", c_int),
        ("location", _Location),
        ("win32_metadata", c_void_p),
        ("compression", c_ubyte),
        ("gpu_direct", c_ubyte),
        ("usage", c_ushort),
        ("reserved", c_ubyte * 4),
    )


class _Access(ctypes.Structure):
    _fields_ = (("location", _Location), ("flags", c_int))


class _CardRange:
    def __init__(self, size: int) -> None:
        size = _round_up(size, _PAGE)
        address = c_uint64()
        cuda_driver.call("cuMemAddressReserve", byref(address), c_size_t(size), c_size_t(0), c_uint64(0), c_uint64(0))
        self.address = address.value
        self._mapped: list[tuple[c_uint64, c_size_t]] = []
        weakref.finalize(self, _free, address, size, self._mapped).atexit = False

    def map(self, start: int, size: int) -> None:
        card = _Location(_ON_DEVICE, cuda_driver.enter())
        piece = c_uint64(self.address + start), c_size_t(size)
        handle = c_uint64()
        try:
            properties = _AllocationProperties(type=_PINNED, location=card)
            cuda_driver.call("cuMemCreate", byref(handle), c_size_t(size), byref(properties), c_uint64(0))
        except cuda_driver.CudaError as error:
            free = cuda_driver.memory()[0]
            raise BatonError(
                f"{size / 2**30:.1f} GiB more of the GPU are needed, and {free / 2**30:.1f} are free ({error}). "
                "Free what else is using the card, such as a trainer's cached memory."
            ) from None
        try:
            cuda_driver.call("cuMemMap", *piece, c_size_t(0), handle, c_uint64(0))
        finally:
            cuda_driver.call("cuMemRelease", handle)  # the memory now lasts as long as its mapping
        self._mapped.append(piece)
        cuda_driver.call("cuMemSetAccess", *piece, byref(_Access(card, _READ_AND_WRITE)), c_size_t(1))

    def unmap(self) -> None:
        _unmap(self._mapped)


def _unmap(mapped: list[tuple[c_uint64, c_size_t]]) -> None:
    cuda_driver.call("cuCtxSynchronize")
    while mapped:
        cuda_driver.call("cuMemUnmap", *mapped.pop())


def _free(address: c_uint64, size: int, mapped: list[tuple[c_uint64, c_size_t]]) -> None:
    _unmap(mapped)
    cuda_driver.call("cuMemAddressFree", address, c_size_t(size))


def _round_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit
