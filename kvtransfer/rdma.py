"""One-sided RDMA reads. The NIC holds each to the registered range.

A pool that the driver will not register (GPU memory without GPUDirect, or more than may be locked) is reached through a
stage: its owner fills one on request, and its reader empties one. The two sides decide apart.

A NIC may connect and yet not reach the memory behind it, with or without an error. So a link's first read is its probe:
the owner tells the digest of one of its blocks, and the reader checks what has arrived in its own pool.
"""

from __future__ import annotations

import contextlib
import hashlib
import logging
import math
from typing import TYPE_CHECKING, Any

import numpy as np

from batonserve.kernels.blocks import runs
from batonserve.kvtransfer.connection import Connection, Note
from batonserve.kvtransfer.errors import TransferError
from batonserve.kvtransfer.pool import Pool
from batonserve.kvtransfer.stage import Stage, Wanted, pieces, requests
from batonserve.kvtransfer.transport import Options
from batonserve.messages import PoolLayout

if TYPE_CHECKING:
    from batonserve.kvtransfer.verbs import Port

_log = logging.getLogger(__name__)


class _Region(Note):
    address: int
    key: int
    staged: bool


class _Staged(Note):
    digest: bytes = b""
    """Of the first block that was asked for, in the answer to a link's first request."""


class Rdma:
    def __init__(self, pool: Pool, options: Options) -> None:
        try:
            from batonserve.kvtransfer.verbs import Port
        except ImportError as error:
            raise TransferError(f"it needs pyverbs, such as Debian's python3-pyverbs ({error})") from None
        self._pool = pool
        self._port = Port(options)
        self._registered = None
        try:
            self._registered = self._port.register(pool.blocks) if options.rdma_direct and pool.is_fixed else None
        except TransferError as error:
            _log.info("RDMA passes through host memory: %s", error)

    def serve(self, connection: Connection) -> None:
        with contextlib.closing(_End(self._port, self._pool, self._registered, connection, readable=True)) as end:
            connection.send(_Region(end.region.buf, end.region.rkey, bool(end.stage)))
            for count, (layers, blocks) in enumerate(requests(connection, self._pool.layout)):
                if end.stage:
                    end.stage.load(layers, blocks)
                connection.send(_Staged(_digest(self._pool, layers, blocks[:1]) if count == 0 else b""))

    def connect(self, connection: Connection, theirs: PoolLayout) -> _RdmaLink:
        end = _End(self._port, self._pool, self._registered, connection, readable=False)
        try:
            return _RdmaLink(end, self._pool, connection, theirs)
        except BaseException:
            end.close()
            raise


class _End:
    """A connected queue pair, and the memory at this end of it."""

    def __init__(self, port: Port, pool: Pool, registered: Any, connection: Connection, readable: bool) -> None:
        from batonserve.kvtransfer.verbs import QueueAddress, QueuePair

        self.port = port
        self.stage = None if registered else Stage(pool)
        with contextlib.ExitStack() as made:
            self.region = made.enter_context(port.register(self.stage.memory)) if self.stage else registered
            self.queue = made.enter_context(contextlib.closing(QueuePair(port)))
            connection.send(self.queue.address)
            self.queue.connect(connection.receive(QueueAddress), readable)
            self.close = made.pop_all().close


class _RdmaLink:
    def __init__(self, end: _End, pool: Pool, connection: Connection, theirs: PoolLayout) -> None:
        self._end = end
        self._pool = pool
        self._connection = connection
        self._their_blocks = theirs.blocks
        self._theirs = connection.receive(_Region)
        self._asked = False

    def read(self, pairs: np.ndarray, layers: range) -> None:
        end, layout, size = self._end, self._pool.layout, self._pool.layout.block_bytes
        for piece in pieces(layout, layers, pairs.tolist()):
            ours, theirs = [to for to, _ in piece], [origin for _, origin in piece]
            digest = self._ask(layers, theirs) if self._theirs.staged or not self._asked else b""
            our_rows, our_places = _places(bool(end.stage), layout.blocks, layers, ours)
            their_rows, their_places = _places(self._theirs.staged, self._their_blocks, layers, theirs)
            joined, here, there = runs(zip(our_places, their_places, strict=True)), end.region.buf, self._theirs.address
            spans = [
                (here + (our_row + to) * size, there + (their_row + origin) * size, count * size)
                for our_row, their_row in zip(our_rows, their_rows, strict=True)
                for to, origin, count in joined
            ]
            end.queue.read(spans, end.region.lkey, self._theirs.key, self._connection.timeout)
            if end.stage:
                end.stage.unload(layers, ours)
            if digest and digest != _digest(self._pool, layers, ours[:1]):
                raise TransferError("an RDMA read ended without an error, and did not bring the owner's bytes")

    def close(self) -> None:
        self._end.close()

    def _ask(self, layers: range, blocks: list[int]) -> bytes:
        self._asked = True
        self._connection.send(Wanted(layers.start, layers.stop, blocks))
        return self._connection.receive(_Staged).digest


def _digest(pool: Pool, layers: range, blocks: list[int]) -> bytes:
    shape = len(layers), len(blocks), pool.layout.block_bytes
    copy = pool.host_memory(math.prod(shape)).view(shape)
    pool.copy(copy, pool.blocks[layers.start : layers.stop], list(enumerate(blocks)))
    return hashlib.sha256(copy.array.data).digest()


def _places(staged: bool, total: int, layers: range, blocks: list[int]) -> tuple[list[int], list[int]]:
    """Where each layer starts in a region, and each block in a layer, both counted in blocks."""
    if staged:
        return [row * len(blocks) for row in range(len(layers))], list(range(len(blocks)))
    return [layer * total for layer in layers], blocks
