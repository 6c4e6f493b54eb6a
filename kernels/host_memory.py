"""Large pieces of host memory. One thread fills new pages at a small part of the bus's speed, so several do."""

import contextlib
import functools
import mmap
import os
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from ctypes import c_size_t, c_void_p

import numpy as np
import psutil

from batonserve.errors import BatonError
from batonserve.kernels import cuda_driver

_PIECE_BYTES = 2**22
_MOST_THREADS = 16


def thread_count() -> int:
    """For work that the speed of memory bounds."""
    return min(len(os.sched_getaffinity(0)), _MOST_THREADS)


def pinned_bytes(size: int) -> np.ndarray:
    """The driver's own allocation takes small pages on one thread, and is several times slower."""
    if size > (available := psutil.virtual_memory().available):
        raise BatonError(
            f"{size / 2**30:.1f} GiB more of the host's memory are needed, and {available / 2**30:.1f} are free."
        )
    mapping = mmap.mmap(-1, max(size, 1), mmap.MAP_PRIVATE)
    mapping.madvise(mmap.MADV_DONTFORK)  # after a fork, a write could move a page from under the card
    with contextlib.suppress(OSError):  # a kernel without huge pages
        mapping.madvise(mmap.MADV_HUGEPAGE)
    memory = np.ndarray((size,), np.uint8, mapping)
    _in_pieces(size, lambda piece: memory[piece][:: mmap.PAGESIZE].fill(0))
    address = c_void_p(memory.ctypes.data)
    cuda_driver.call("cuMemHostRegister_v2", address, c_size_t(len(mapping)), 0)
    weakref.finalize(memory, _unpin, address, mapping).atexit = False
    return memory


def copy_bytes(target: np.ndarray, source: np.ndarray) -> None:
    _in_pieces(len(source), lambda piece: np.copyto(target[piece], source[piece]))


def _unpin(address: c_void_p, mapping: mmap.mmap) -> None:
    """It takes the `mapping` so that the pages last until now."""
    cuda_driver.call("cuMemHostUnregister", address)


def _in_pieces(size: int, work: Callable[[slice], None]) -> None:
    if size <= _PIECE_BYTES:
        return work(slice(size))
    pieces = (slice(start, start + _PIECE_BYTES) for start in range(0, size, _PIECE_BYTES))
    list(_threads(os.getpid()).map(work, pieces))


@functools.cache
def _threads(process: int) -> ThreadPoolExecutor:
    """A forked `process` has none of its parent's."""
    return ThreadPoolExecutor(thread_count(), "host-memory")
