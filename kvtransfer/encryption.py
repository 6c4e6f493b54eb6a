"""AES-256-GCM for the blocks on a TCP connection, since a prompt can be learned from its KV.

Each piece has its own key. That follows from the connection's key, the piece's number and what the reader has asked
for, so no piece can be replayed, reordered or passed off as other blocks.
"""

import hmac
from collections.abc import Iterator, Sequence

import msgspec
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

from batonserve.kvtransfer.connection import Connection
from batonserve.kvtransfer.errors import TransferError
from batonserve.kvtransfer.stage import Wanted

_CHUNK_BYTES = 2**19
"""So much stays in a core's cache between the cipher and the socket, and holds the GIL only briefly."""
_TAG_BYTES = 16
_NONCE = bytes(12)
"""No key is used twice."""


class Encryption:
    """One side's, for all the pieces on one connection."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._pieces = 0
        self._chunk = memoryview(bytearray(_CHUNK_BYTES))

    def send(self, buffers: Sequence[memoryview], wanted: Wanted) -> None:
        encryptor = self._next_cipher(wanted).encryptor()
        for parts in _in_chunks(buffers):
            filled = 0
            for part in parts:
                filled += encryptor.update_into(part, self._chunk[filled:])
            self._connection.send_buffers([self._chunk[:filled]])
        encryptor.finalize()
        self._connection.send_buffers([memoryview(encryptor.tag)])

    def fill(self, buffers: Sequence[memoryview], wanted: Wanted) -> None:
        """If it raises, the buffers may hold anything."""
        decryptor = self._next_cipher(wanted).decryptor()
        for parts in _in_chunks(buffers):
            self._connection.fill_buffers([self._chunk[: sum(map(len, parts))]])
            taken = 0
            for part in parts:
                taken += decryptor.update_into(self._chunk[taken : taken + len(part)], part)
        tag = self._chunk[:_TAG_BYTES]
        self._connection.fill_buffers([tag])
        try:
            decryptor.finalize_with_tag(bytes(tag))
        except InvalidTag:
            raise TransferError("the bytes were changed on their way") from None

    def _next_cipher(self, wanted: Wanted) -> Cipher[modes.GCM]:
        self._pieces += 1
        key = hmac.digest(self._connection.key, msgspec.msgpack.encode((self._pieces, wanted)), "sha256")
        return Cipher(algorithms.AES(key), modes.GCM(_NONCE))


def _in_chunks(buffers: Sequence[memoryview]) -> Iterator[list[memoryview]]:
    """The same bytes, cut and gathered so that each list but the last fills a chunk."""
    parts: list[memoryview] = []
    room = _CHUNK_BYTES
    for buffer in buffers:
        rest = buffer
        while len(rest) >= room:
            yield [*parts, rest[:room]]
            rest = rest[room:]
            parts = []
            room = _CHUNK_BYTES
        if rest:
            parts.append(rest)
            room -= len(rest)
    if parts:
        yield parts
