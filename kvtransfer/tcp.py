"""Blocks on the connection itself. Host memory goes to and from the socket with no copy of ours."""

from collections.abc import Sequence

import numpy as np

from batonserve.kernels.blocks import runs
from batonserve.kvtransfer.connection import Connection, Note
from batonserve.kvtransfer.pool import Pool
from batonserve.kvtransfer.stage import Stage, Wanted, pieces, requests
from batonserve.kvtransfer.transport import Options
from batonserve.messages import PoolLayout


class _Coming(Note):
    pass


class Tcp:
    def __init__(self, pool: Pool, _: Options) -> None:
        self._pool = pool

    def serve(self, connection: Connection) -> None:
        pool = self._pool
        stage = None if pool.on_host else Stage(pool)
        for layers, blocks in requests(connection, pool.layout):
            connection.send(_Coming())
            for piece in pieces(pool.layout, layers, blocks):
                staged = stage and stage.load(layers, piece).array.data.cast("B")
                connection.send_buffers([staged] if staged else _buffers(pool, layers, piece))

    def connect(self, connection: Connection, _: PoolLayout) -> "_TcpLink":
        return _TcpLink(self._pool, connection)


class _TcpLink:
    def __init__(self, pool: Pool, connection: Connection) -> None:
        self._pool = pool
        self._connection = connection
        self._stage = None if pool.on_host else Stage(pool)

    def read(self, pairs: np.ndarray, layers: range) -> None:
        self._connection.send(Wanted(layers.start, layers.stop, pairs[:, 1].tolist()))
        self._connection.receive(_Coming)
        for piece in pieces(self._pool.layout, layers, pairs[:, 0].tolist()):
            if stage := self._stage:
                self._connection.fill_buffers([stage.view(layers, len(piece)).array.data.cast("B")])
                stage.unload(layers, piece)
            else:
                self._connection.fill_buffers(_buffers(self._pool, layers, piece))

    def close(self) -> None:
        """Bytes land only inside `read`."""


def _buffers(pool: Pool, layers: range, blocks: Sequence[int]) -> list[memoryview]:
    memory, size, joined = pool.blocks.array.data.cast("B"), pool.layout.block_bytes, runs(enumerate(blocks))
    starts = [layer * pool.layout.blocks for layer in layers]
    return [memory[(at + block) * size : (at + block + count) * size] for at in starts for _, block, count in joined]
