"""The transports of one machine: the reader maps the owner's pool once, and then copies without its help."""

import functools
from pathlib import Path

import numpy as np

from batonserve.kernels.tensor import Tensor
from batonserve.kvtransfer.connection import Connection, Note
from batonserve.kvtransfer.errors import TransferError
from batonserve.kvtransfer.pool import MappablePool, Pool, as_blocks
from batonserve.kvtransfer.transport import Options
from batonserve.messages import PoolLayout


class _Handle(Note):
    machine: str
    handle: bytes


class Mapped:
    def __init__(self, name: str, pool: Pool, _: Options) -> None:
        if not (isinstance(pool, MappablePool) and pool.transport == name):
            raise TransferError(f"it cannot share a {type(pool).__name__}")
        self._pool = pool

    def serve(self, connection: Connection) -> None:
        connection.send(_Handle(_machine(), self._pool.handle))
        connection.stirs(wait=True)

    def connect(self, connection: Connection, theirs: PoolLayout) -> "_MappedLink":
        told = connection.receive(_Handle)
        if told.machine != _machine():
            raise TransferError("the peer is on another machine")
        return _MappedLink(self._pool, as_blocks(self._pool.map(told.handle, theirs.nbytes), theirs))


class _MappedLink:
    def __init__(self, pool: MappablePool, theirs: Tensor) -> None:
        self._pool = pool
        self._theirs = theirs

    def read(self, pairs: np.ndarray, layers: range) -> None:
        chosen = slice(layers.start, layers.stop)
        self._pool.copy_mapped(self._pool.blocks[chosen], self._theirs[chosen], pairs)

    def close(self) -> None:
        del self._theirs


@functools.cache
def _machine() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text()
