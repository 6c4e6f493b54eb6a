"""Weight files that are mapped into memory. Only the pages that are touched are read, and they can be given back."""

import mmap
import os
from pathlib import Path
from typing import NamedTuple

import numpy as np

Arrays = dict[str, np.ndarray]
"""A checkpoint's tensors, by name."""
_FAULTED_TOGETHER = 2**21
"""Linux may map this much around a byte that is touched."""


class Stamp(NamedTuple):
    """What any write to a file changes."""

    device: int
    inode: int
    size: int
    modified_ns: int
    changed_ns: int


class _MappedFile(mmap.mmap):
    path: Path
    stamp: Stamp
    address: int


class Place(NamedTuple):
    """Where an array begins."""

    path: Path
    stamp: Stamp
    """From when the file was mapped."""
    offset: int


def map_file(path: Path) -> np.ndarray:
    """Its bytes. A write to them does not reach the file, and `release` undoes it."""
    with path.open("rb") as file:
        status = os.fstat(file.fileno())
        mapping = _MappedFile(file.fileno(), 0, access=mmap.ACCESS_COPY)
    memory = np.ndarray((len(mapping),), np.uint8, mapping)
    mapping.path = path.resolve()
    mapping.stamp = Stamp(status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    mapping.address = memory.ctypes.data
    return memory


def release(array: np.ndarray) -> None:
    """Take a mapped array's pages out of this process's memory. They come back if it is used again."""
    mapping = _mapping_of(array)
    if mapping is None or not array.size:
        return
    reaches = [(length - 1) * stride for length, stride in zip(array.shape, array.strides, strict=True)]
    start = array.ctypes.data - mapping.address
    first = start + sum(reach for reach in reaches if reach < 0)
    stop = start + sum(reach for reach in reaches if reach > 0) + array.itemsize
    first = max(first - _FAULTED_TOGETHER, 0) // mmap.PAGESIZE * mmap.PAGESIZE
    stop = min(stop + _FAULTED_TOGETHER, len(mapping))
    mapping.madvise(mmap.MADV_DONTNEED, first, stop - first)


def place_of(array: np.ndarray) -> Place | None:
    """None for one that is not a view of a mapped file."""
    mapping = _mapping_of(array)
    return None if mapping is None else Place(mapping.path, mapping.stamp, array.ctypes.data - mapping.address)


def _mapping_of(array: np.ndarray) -> _MappedFile | None:
    owner: object = array
    while isinstance(owner, np.ndarray):
        owner = owner.base
    return owner if isinstance(owner, _MappedFile) else None
