"""What a local batch and its workers' processes tell each other, as msgpack over a socket pair."""

import asyncio
import socket
from typing import Any, Self

import msgspec

from batonserve.messages import Role, WorkerReport
from batonserve.router.registry.prefix_index import Changes

_LENGTH_BYTES = 4


class RankStart(msgspec.Struct, frozen=True):
    settings: dict[str, Any]
    gpus: int
    role: Role
    rank: int
    card_share: float
    invitation: dict[str, Any] | None
    """From the first rank to a later one. The parent passes it on unread."""


class Publish(msgspec.Struct, frozen=True, tag=True):
    """The answer is the registry's."""

    report: WorkerReport
    arrivals: list[str]
    changes: Changes | None


class Invite(msgspec.Struct, frozen=True, tag=True):
    """Start this later rank."""

    rank: int
    invitation: dict[str, Any]


class Failed(msgspec.Struct, frozen=True, tag=True):
    cause: str


class Link:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._writer = writer

    @classmethod
    async def over(cls, end: socket.socket) -> Self:
        return cls(*await asyncio.open_unix_connection(sock=end))

    async def send(self, message: object) -> None:
        data = msgspec.msgpack.encode(message)
        self._writer.write(len(data).to_bytes(_LENGTH_BYTES) + data)
        await self._writer.drain()

    async def receive(self, kind: Any) -> Any:
        """Raises EOFError or ConnectionError once the other process has ended."""
        length = int.from_bytes(await self._reader.readexactly(_LENGTH_BYTES))
        return msgspec.msgpack.decode(await self._reader.readexactly(length), type=kind)

    def close(self) -> None:
        self._writer.close()
