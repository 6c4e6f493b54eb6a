"""The TCP connection between a reader and a pool's owner. Each first proves to the other that it knows the secret.

A transport's handles and keys are told only on such a connection, and its closing is how either side learns of a death.
"""

import contextlib
import hmac
import secrets
import select
import socket
from collections.abc import Callable, Sequence
from typing import TypeVar

import msgspec

from batonserve.kvtransfer.errors import TransferError

_STRANGER_BYTES, _PEER_BYTES = 2**10, 2**24
_BUFFERS_A_CALL = 256


class Note(msgspec.Struct, tag=True):
    pass


class Refusal(Note):
    reason: str


class _Hello(Note):
    pool: str
    nonce: bytes


class _Proof(Note):
    nonce: bytes
    signature: bytes


Expected = TypeVar("Expected", bound=Note)


class Connection:
    def __init__(self, sock: socket.socket, timeout: float) -> None:
        self.timeout = timeout
        self.key = b""
        """What only the two sides know, once they have proved themselves."""
        self._socket = sock
        self._most_bytes = _STRANGER_BYTES
        sock.settimeout(timeout)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)  # a host that dies closes nothing
        keepalive = (socket.TCP_KEEPIDLE, 5), (socket.TCP_KEEPINTVL, 2), (socket.TCP_KEEPCNT, 5)
        for option, value in ((socket.TCP_NODELAY, 1), *keepalive):
            sock.setsockopt(socket.IPPROTO_TCP, option, value)

    def admit(self, secret: bytes, pool: str) -> None:
        """The owner's side of the proof."""
        self.send(hello := _Hello(pool, secrets.token_bytes(16)))
        proof = self.receive(_Proof)
        if not hmac.compare_digest(proof.signature, _sign(secret, "reader", hello, proof.nonce)):
            raise TransferError("the reader's secret is not the owner's")
        self.send(_Proof(b"", _sign(secret, "owner", hello, proof.nonce)))
        self.key = _sign(secret, "key", hello, proof.nonce)
        self._most_bytes = _PEER_BYTES

    def prove(self, secret: bytes, pool: str) -> None:
        """The reader's side."""
        hello, nonce = self.receive(_Hello), secrets.token_bytes(16)
        if hello.pool != pool:
            raise TransferError("the pool is gone, and another has its address")
        self.send(_Proof(nonce, _sign(secret, "reader", hello, nonce)))
        if not hmac.compare_digest(self.receive(_Proof).signature, _sign(secret, "owner", hello, nonce)):
            raise TransferError("the owner's secret is not the reader's")
        self.key = _sign(secret, "key", hello, nonce)
        self._most_bytes = _PEER_BYTES

    def send(self, note: Note) -> None:
        data = msgspec.msgpack.encode(note)
        self._socket.sendall(len(data).to_bytes(4) + data)

    def receive(self, kind: type[Expected]) -> Expected:
        if (size := int.from_bytes(self._take(4))) > self._most_bytes:
            raise TransferError("the peer does not speak this protocol")
        try:
            note = msgspec.msgpack.decode(self._take(size), type=kind | Refusal)
        except (msgspec.DecodeError, RecursionError, UnicodeDecodeError):
            raise TransferError("the peer does not speak this protocol") from None
        if isinstance(note, Refusal):
            raise TransferError(f"the peer refuses: {note.reason:.300}")
        return note

    def send_buffers(self, buffers: Sequence[memoryview]) -> None:
        _move(self._socket.sendmsg, buffers)

    def fill_buffers(self, buffers: Sequence[memoryview]) -> None:
        _move(lambda some: self._socket.recvmsg_into(some)[0], buffers)

    def stirs(self, wait: bool) -> bool:
        """Whether the peer has said something or left."""
        poll = select.poll()
        poll.register(self._socket, select.POLLIN)
        return bool(poll.poll(None if wait else 0))

    def interrupt(self) -> None:
        """Make whoever waits on the connection fail. Safe from any thread."""
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self._socket.close()

    def _take(self, size: int) -> bytearray:
        data = bytearray(size)
        self.fill_buffers([memoryview(data)] if size else [])
        return data


def _sign(secret: bytes, purpose: str, hello: _Hello, nonce: bytes) -> bytes:
    return hmac.digest(secret, msgspec.msgpack.encode(("baton-kv 1", purpose, hello, nonce)), "sha256")


def _move(call: Callable[[list[memoryview]], int], buffers: Sequence[memoryview]) -> None:
    """Repeat a vectored call until it has been through all the buffers."""
    index = offset = 0
    while index < len(buffers):
        if not (moved := call([buffers[index][offset:], *buffers[index + 1 : index + _BUFFERS_A_CALL]])):
            raise ConnectionResetError("the peer has left")
        offset += moved
        while index < len(buffers) and offset >= len(buffers[index]):
            offset -= len(buffers[index])
            index += 1
