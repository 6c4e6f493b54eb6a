"""Shared memory, between CPU workers on one host.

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
from batonserve.kvtransfer.transport import MappedTransport, TransferError

_HANDLE = re.compile(rb"(/proc/\d+/fd/\d+) (baton-kv-[0-9a-f]{32})")


class SharedMemory(MappedTransport):
    name = "shm"

    def _create(self, size: int) -> tuple[Tensor, bytes]:
        label = f"baton-kv-{secrets.token_hex(16)}"
        file = os.memfd_create(label)
        weakref.finalize(self, os.close, file)
        os.ftruncate(file, size)
        memory = Tensor.over(np.frombuffer(mmap.mmap(file, size), np.uint8))
        return memory, f"/proc/{os.getpid()}/fd/{file} {label}".encode()

    def _map(self, handle: bytes, size: int) -> Tensor:
        if not (parts := _HANDLE.fullmatch(handle)):
            raise TransferError("the handle is not that of a shared-memory pool")
        try:
            # Process ids are reused, so the file is identified before it is opened.
            pinned = os.open(parts[1], os.O_PATH)
            try:
                if os.readlink(f"/proc/self/fd/{pinned}") != f"/memfd:{parts[2].decode()} (deleted)":
                    raise TransferError("the pool's owner is gone, or on another host")
                with open(f"/proc/self/fd/{pinned}", "rb") as file:
                    return Tensor.over(np.frombuffer(mmap.mmap(file.fileno(), size, prot=mmap.PROT_READ), np.uint8))
            finally:
                os.close(pinned)
        except (OSError, ValueError) as error:
            raise TransferError(f"cannot map the peer's pool: {error}") from error
