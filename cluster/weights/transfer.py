"""Moves a file of weights from one process to another. As with KV, the receiver connects, proves a secret, and pulls.

On one host it opens the sender's own file. Otherwise the bytes pass through a small pool on each side, by
`kvtransfer`'s best transport. A pool has two buckets, so the sender fills one while the other is read.
"""

import contextlib
import functools
import itertools
import secrets
import socket
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Annotated

import msgspec
import numpy as np

from batonserve.cluster.weights.shared_weights import SharedWeights
from batonserve.errors import BatonError
from batonserve.kernels.host_memory import copy_bytes
from batonserve.kvtransfer import Endpoint, Options, PoolDescriptor, PoolLayout, SharedPool, TransferError
from batonserve.kvtransfer.connection import Connection, Note
from batonserve.kvtransfer.server import Open, Opened, Server
from batonserve.kvtransfer.shm import MemoryFile
from batonserve.messages import WeightsSender

BLOCK_BYTES = 2**16
BUCKET_BYTES = 2**26
MOST_BUCKET_BYTES = 2**30
_SERVICE = "weights"
_NO_POOL = PoolLayout(0, 0, 0)


class _File(Note):
    handle: bytes
    """Empty if the sender has none."""


class _Choice(Note):
    has_opened: bool


class _Buckets(Note):
    pool: PoolDescriptor


class _Filled(Note):
    size: Annotated[int, msgspec.Meta(ge=0)]
    """In bytes. An empty bucket is the end."""


class _Taken(Note):
    pass


@dataclass(frozen=True)
class _Service:
    work: Callable[[Connection], None]

    def serve(self, connection: Connection) -> None:
        self.work(connection)


class WeightTransfer:
    def __init__(self, secret: bytes, options: Options) -> None:
        """Of the `options`' transports, only one for networks is binding. Over TCP, weights are always encrypted."""
        self._secret = secret
        transport = options.transport if options.transport in ("rdma", "tcp") else "auto"
        self._options = replace(options, transport=transport, max_rate=None, tcp_encryption=True, cargo="weights")

    def listen(self, serve: Callable[[Connection], None]) -> "WeightServer":
        """`serve` is called on a thread of its own for each receiver that has proved the secret."""
        name = f"weights-{secrets.token_hex(4)}"
        return WeightServer(Server(name, _NO_POOL, self._secret, {_SERVICE: _Service(serve)}, self._options))

    def offer(self, weights: SharedWeights) -> "WeightServer":
        return self.listen(functools.partial(self._send_file, weights))

    def send(self, connection: Connection, pieces: Iterable[np.ndarray], bucket_bytes: int) -> None:
        """For bytes that are in no file."""
        connection.send(_File(b""))
        connection.receive(_Choice)
        self._send_buckets(connection, pieces, bucket_bytes)

    def receive(self, sender: WeightsSender, most_bytes: int | None = None) -> SharedWeights:
        try:
            with contextlib.closing(self._connect(sender)) as connection:
                file = self._open_file(connection.receive(_File).handle)
                connection.send(_Choice(has_opened=bool(file)))
                if file:
                    return SharedWeights.open(file)
                with contextlib.closing(self._read_buckets(connection, most_bytes)) as buckets:
                    return SharedWeights.write(buckets)
        except (OSError, TransferError) as error:
            raise BatonError(f"The weights could not be read from {sender.host}:{sender.port}: {error}.") from None

    def _connect(self, sender: WeightsSender) -> Connection:
        timeout = self._options.timeout
        connection = Connection(socket.create_connection((sender.host, sender.port), min(timeout, 10)), timeout)
        try:
            connection.prove(self._secret, sender.name)
            connection.send(Open(_SERVICE))
            connection.receive(Opened)
        except BaseException:
            connection.close()
            raise
        return connection

    def _open_file(self, handle: bytes) -> MemoryFile | None:
        if handle and self._options.transport == "auto":
            with contextlib.suppress(TransferError):  # it is on another host
                return MemoryFile.open(handle)
        return None

    def _send_file(self, weights: SharedWeights, connection: Connection) -> None:
        connection.send(_File(weights.file.handle))
        if not connection.receive(_Choice).has_opened:
            self._send_buckets(connection, [weights.file.map()], BUCKET_BYTES)

    def _send_buckets(self, connection: Connection, pieces: Iterable[np.ndarray], bucket_bytes: int) -> None:
        with self._endpoint(PoolLayout(2, bucket_bytes // BLOCK_BYTES, BLOCK_BYTES)) as endpoint:
            connection.send(_Buckets(endpoint.descriptor))
            for count, size in enumerate(_fill_in_turn(_buckets(endpoint), pieces)):
                connection.send(_Filled(size))
                if count:  # the next to be filled is the one before this
                    connection.receive(_Taken)
            connection.receive(_Taken)
            connection.send(_Filled(0))

    def _read_buckets(self, connection: Connection, most_bytes: int | None) -> Generator[np.ndarray, None, None]:
        theirs = connection.receive(_Buckets).pool
        layout = PoolLayout(2, theirs.layout.blocks, BLOCK_BYTES)
        if not 0 < layout.nbytes <= 2 * MOST_BUCKET_BYTES:
            raise TransferError(f"a bucket has at most {MOST_BUCKET_BYTES} bytes")
        total = 0
        with self._endpoint(layout) as endpoint:
            last = _buckets(endpoint)[0, :0]
            for turn in itertools.cycle(range(2)):
                size = connection.receive(_Filled).size
                if not size:
                    yield last
                    return
                total += size
                if most_bytes and total > most_bytes:
                    raise TransferError(f"they have over {most_bytes / 2**30:.1f} GiB, far more than the model")
                blocks = np.arange(min(-(-size // BLOCK_BYTES), layout.blocks))
                reading = endpoint.read(theirs, np.stack([blocks, blocks], axis=1), range(turn, turn + 1))
                yield last  # which is stored while the next is read
                reading.result()
                connection.send(_Taken())
                last = _buckets(endpoint)[turn, :size]

    def _endpoint(self, layout: PoolLayout) -> Endpoint:
        return Endpoint(SharedPool(layout), self._secret, self._options, "buckets")


class WeightServer:
    def __init__(self, server: Server) -> None:
        listening = server.descriptor
        self.sender = WeightsSender(listening.name, listening.host, listening.port)
        self.close = server.close


def _buckets(endpoint: Endpoint) -> np.ndarray:
    return endpoint.pool.blocks.array.reshape(2, -1)


def _fill_in_turn(buckets: np.ndarray, pieces: Iterable[np.ndarray]) -> Iterator[int]:
    """Gives the bytes in each bucket, once it is full or the pieces have ended."""
    turn = 0
    filled = 0
    for piece in pieces:
        while len(piece):
            size = min(len(piece), buckets.shape[1] - filled)
            copy_bytes(buckets[turn, filled : filled + size], piece[:size])
            piece = piece[size:]
            filled += size
            if filled == buckets.shape[1]:
                yield filled
                turn = 1 - turn
                filled = 0
    if filled:
        yield filled
