"""The few calls of CUDA's driver that Baton makes itself, on the first visible card.

They take addresses, which frameworks' copies do not, and they release the GIL while they wait, which Paddle's do not.
"""

import contextlib
import ctypes
import functools
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p
from dataclasses import dataclass

_PROCESSORS, _MAJOR, _MINOR = 16, 75, 76  # device attributes
_EVENT_WITHOUT_TIMING = 2
_MEMORY_TYPE = 2  # an attribute of a pointer, which is 0 for one that CUDA does not know
_ON_HOST = 1


class CudaError(Exception):
    pass


@dataclass(frozen=True)
class Card:
    name: str
    capability: tuple[int, int]
    processors: int
    memory: int


class CudaEvent:
    def __init__(self, stream: int, timed: bool = False) -> None:
        self._handle = c_void_p()
        call("cuEventCreate", byref(self._handle), 0 if timed else _EVENT_WITHOUT_TIMING)
        self._destroy = _library().cuEventDestroy_v2
        call("cuEventRecord", self._handle, c_void_p(stream))

    def synchronize(self) -> None:
        call("cuEventSynchronize", self._handle)

    def seconds_since(self, earlier: "CudaEvent") -> float:
        """Both must be timed, and have passed."""
        milliseconds = ctypes.c_float()
        call("cuEventElapsedTime", byref(milliseconds), earlier._handle, self._handle)
        return milliseconds.value / 1e3

    def __del__(self) -> None:
        if self._handle:
            self._destroy(self._handle)


def enter() -> int:
    """Put this thread in the card's primary context, which is the one that frameworks use. Gives the card's index."""
    _checked("cuCtxSetCurrent", _context())
    return 0


def call(function: str, *args: object) -> None:
    enter()
    _checked(function, *args)


def copy(target: int, source: int, size: int, stream: int) -> None:
    call("cuMemcpyAsync", c_uint64(target), c_uint64(source), c_size_t(size), c_void_p(stream))


def clear(target: int, size: int, stream: int) -> None:
    call("cuMemsetD8Async", c_uint64(target), 0, c_size_t(size), c_void_p(stream))


def is_pinned(address: int) -> bool:
    """Of host memory."""
    kind = c_int()
    places = (c_void_p * 1)(ctypes.addressof(kind))
    call("cuPointerGetAttributes", 1, byref(c_int(_MEMORY_TYPE)), places, c_uint64(address))
    return kind.value == _ON_HOST


def count() -> int:
    """The visible cards. It takes none of their memory."""
    found = c_int()
    with contextlib.suppress(OSError, CudaError):
        _checked("cuInit", 0)
        _checked("cuDeviceGetCount", byref(found))
    return found.value


def version() -> tuple[int, int] | None:
    """The newest CUDA that the driver supports. None without a driver."""
    found = c_int()
    with contextlib.suppress(OSError, CudaError):
        _checked("cuDriverGetVersion", byref(found))
    return (found.value // 1000, found.value % 1000 // 10) if found.value else None


def uuid() -> str:
    """Of the physical card, whichever part of it this process has."""
    found = ctypes.create_string_buffer(16)
    _checked("cuInit", 0)
    _checked("cuDeviceGetUuid", found, 0)
    return found.raw.hex()


def memory() -> tuple[int, int]:
    """Free and total bytes."""
    free, total = c_size_t(), c_size_t()
    call("cuMemGetInfo_v2", byref(free), byref(total))
    return free.value, total.value


@functools.cache
def card() -> Card:
    def attribute(which: int) -> int:
        value = c_int()
        call("cuDeviceGetAttribute", byref(value), which, 0)
        return value.value

    name = ctypes.create_string_buffer(256)
    call("cuDeviceGetName", name, len(name), 0)
    return Card(name.value.decode(), (attribute(_MAJOR), attribute(_MINOR)), attribute(_PROCESSORS), memory()[1])


@functools.cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


@functools.cache
def _context() -> c_void_p:
    context = c_void_p()
    _checked("cuInit", 0)
    _checked("cuDevicePrimaryCtxRetain", byref(context), 0)
    return context


def _checked(function: str, *args: object) -> None:
    if status := getattr(_library(), function)(*args):
        name = ctypes.c_char_p()
        _library().cuGetErrorName(status, byref(name))
        raise CudaError(f"{function} failed with {(name.value or b'').decode() or status}")
