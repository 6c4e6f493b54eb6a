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


class SharedPool(MappablePool):
    transport = "shm"

    def __init__(self, layout: PoolLayout) -> None:
        label = f"baton-kv-{secrets.token_hex(16)}"
        file = os.memfd_create(label)
        weakref.finalize(self, os.close, file)
        os.ftruncate(file, layout.nbytes)
        super().__init__(Tensor.over(np.frombuffer(mmap.mmap(file, layout.nbytes), np.uint8)), layout)
        self.handle = f"/proc/{os.getpid()}/fd/{file} {label}".encode()
        self.copy_mapped(self.blocks[:1], self.blocks[:1], np.zeros((1, 2), np.int64))  # compiles the loop

    def map(self, handle: bytes, size: int) -> Tensor:
        if not (parts := _HANDLE.fullmatch(handle)):
            raise TransferError("the handle is not that of a shared-memory pool")
        try:
            # Process ids are reused, so the file is identified before it is opened.
            pinned = os.open(parts[1], os.O_PATH)
            try:
                if os.readlink(f"/proc/self/fd/{pinned}") != f"/memfd:{parts[2].decode()} (deleted)":
                    raise TransferError("the pool's owner is gone, or in another container")
                with open(f"/proc/self/fd/{pinned}", "rb") as file:
                    return Tensor.over(np.frombuffer(mmap.mmap(file.fileno(), size, prot=mmap.PROT_READ), np.uint8))
            finally:
                os.close(pinned)
        except (OSError, ValueError) as error:
            raise TransferError(f"cannot map the peer's pool: {error}") from error

    def copy_mapped(self, target: Tensor, source: Tensor, pairs: np.ndarray) -> None:
        if self.layout.block_bytes % _LINE:
            return self.copy(target, source, pairs.tolist())
        from batonserve.kernels.cpu.streaming import stream_blocks

        stream_blocks(target.array, source.array, pairs)
