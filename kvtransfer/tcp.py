"""Blocks on the connection itself. Unless they are encrypted, host memory goes to and from the socket with no copy."""

from collections.abc import Sequence

import numpy as np

from batonserve.kernels.blocks import runs
from batonserve.kvtransfer.connection import Connection, Note
from batonserve.kvtransfer.encryption import Encryption
from batonserve.kvtransfer.errors import TransferError
from batonserve.kvtransfer.pool import Pool
from batonserve.kvtransfer.stage import Stage, Wanted, pieces, requests
from batonserve.kvtransfer.transport import Options
from batonserve.messages import PoolLayout


class _Terms(Note):
    encrypted: bool


class _Coming(Note):
    pass


class Tcp:
    def __init__(self, pool: Pool, options: Options) -> None:
        self._pool = pool
        self._encrypts = options.tcp_encryption

    def serve(self, connection: Connection) -> None:
        pool = self._pool
        encryption = Encryption(connection) if connection.receive(_Terms).encrypted else None
        if self._encrypts and not encryption:
            raise TransferError("it sends KV only encrypted")
        connection.send(_Coming())
        stage = None if pool.on_host else Stage(pool)
        for layers, blocks in requests(connection, pool.layout):
            connection.send(_Coming())
            wanted = Wanted(layers.start, layers.stop, blocks)
            for piece in pieces(pool.layout, layers, blocks):
                buffers = [stage.load(layers, piece).array.data.cast("B")] if stage else _buffers(pool, layers, piece)
                if encryption:
                    encryption.send(buffers, wanted)
                else:
                    connection.send_buffers(buffers)

    def connect(self, connection: Connection, _: PoolLayout) -> "_TcpLink":
        connection.send(_Terms(self._encrypts))
        connection.receive(_Coming)
        return _TcpLink(self._pool, connection, Encryption(connection) if self._encrypts else None)


class _TcpLink:
    def __init__(self, pool: Pool, connection: Connection, encryption: Encryption | None) -> None:
        self._pool = pool
        self._connection = connection
        self._encryption = encryption
        self._stage = None if pool.on_host else Stage(pool)

    def read(self, pairs: np.ndarray, layers: range) -> None:
        wanted = Wanted(layers.start, layers.stop, pairs[:, 1].tolist())
        self._connection.send(wanted)
        self._connection.receive(_Coming)
        for piece in pieces(self._pool.layout, layers, pairs[:, 0].tolist()):
            if stage := self._stage:
                self._fill([stage.view(layers, len(piece)).array.data.cast("B")], wanted)
                stage.unload(layers, piece)
            else:
                self._fill(_buffers(self._pool, layers, piece), wanted)

    def _fill(self, buffers: list[memoryview], wanted: Wanted) -> None:
        if self._encryption:
            self._encryption.fill(buffers, wanted)
        else:
            self._connection.fill_buffers(buffers)

    def close(self) -> None:
        """Bytes land only inside `read`."""


def _buffers(pool: Pool, layers: range, blocks: Sequence[int]) -> list[memoryview]:
    memory, size, joined = pool.blocks.array.data.cast("B"), pool.layout.block_bytes, runs(enumerate(blocks))
    starts = [layer * pool.layout.blocks for layer in layers]
    return [memory[(at + block) * size : (at + block + count) * size] for at in starts for _, block, count in joined]
