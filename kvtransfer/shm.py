"""Pools in shared memory, for CPU workers on one host.

A pool is an anonymous memory file, which peers open through /proc. It has no name in /dev/shm, so that folder's size
does not limit it, and nothing is left behind however its owner dies.
"""

import mmap
import os
import re
import secrets
import weakref

import numpy as np

from batonserve.kernels.tensor import Tensor
from batonserve.kvtransfer.errors import TransferError
from batonserve.kvtransfer.pool import MappablePool
from batonserve.messages import PoolLayout

_LINE = 64
_HANDLE = re.compile(rb"(/proc/\d+/fd/\d+) (baton-kv-[0-9a-f]{32})")


class MemoryFile:
    """An anonymous file. It lasts as long as any process has it open or mapped."""

    def __init__(self, descriptor: int, label: str) -> None:
        self.descriptor = descriptor
        self.handle = f"/proc/{os.getpid()}/fd/{descriptor} {label}".encode()
        weakref.finalize(self, os.close, descriptor)

    @classmethod
    def create(cls) -> "MemoryFile":
        label = f"baton-kv-{secrets.token_hex(16)}"
        return cls(os.memfd_create(label), label)

    @classmethod
    def open(cls, handle: bytes) -> "MemoryFile":
        """Another process's, for reading."""
        if not (parts := _HANDLE.fullmatch(handle)):
            raise TransferError("the handle is not that of a shared-memory pool")
        label = parts[2].decode()
        try:
            # Process ids are reused, so the file is identified before it is opened.
            pinned = os.open(parts[1], os.O_PATH)
            try:
                if os.readlink(f"/proc/self/fd/{pinned}") != f"/memfd:{label} (deleted)":
                    raise TransferError("the pool's owner is gone, or in another container")
                return cls(os.open(f"/proc/self/fd/{pinned}", os.O_RDONLY), label)
            finally:
                os.close(pinned)
        except OSError as error:
            raise TransferError(f"cannot map the peer's pool: {error}") from error

    def grow(self, size: int) -> np.ndarray:
        """Gives the new bytes. Unlike calls of `write`, several threads can fill them at once."""
        end = os.fstat(self.descriptor).st_size
        os.ftruncate(self.descriptor, end + size)
        before = end % mmap.ALLOCATIONGRANULARITY
        return np.frombuffer(mmap.mmap(self.descriptor, before + size, offset=end - before), np.uint8)[before:]

    def map(self, size: int = 0) -> np.ndarray:
        """Its first bytes, or all, for reading."""
        try:
            return np.frombuffer(mmap.mmap(self.descriptor, size, prot=mmap.PROT_READ), np.uint8)
        except (OSError, ValueError) as error:
            raise TransferError(f"cannot map the peer's pool: {error}") from error


class SharedPool(MappablePool):
    transport = "shm"

    def __init__(self, layout: PoolLayout) -> None:
        self._file = file = MemoryFile.create()
        os.ftruncate(file.descriptor, layout.nbytes)
        super().__init__(Tensor.over(np.frombuffer(mmap.mmap(file.descriptor, layout.nbytes), np.uint8)), layout)
        self.handle = file.handle
        self.copy_mapped(self.blocks[:1], self.blocks[:1], np.zeros((1, 2), np.int64))  # compiles the loop

    def map(self, handle: bytes, size: int) -> Tensor:
        return Tensor.over(MemoryFile.open(handle).map(size))

    def copy_mapped(self, target: Tensor, source: Tensor, pairs: np.ndarray) -> None:
        if self.layout.block_bytes % _LINE:
            return self.copy(target, source, pairs.tolist())
        from batonserve.kernels.cpu.streaming import stream_blocks

        stream_blocks(target.array, source.array, pairs)
