"""An ingress's connections to workers."""

import asyncio
from collections.abc import Callable
from typing import Protocol

import zmq
import zmq.asyncio

from batonserve import messages, sockets
from batonserve.messages import Message
from batonserve.router.background_tasks import BackgroundTasks

_LARGE_MESSAGE_BYTES = 2**14


class Connection(Protocol):
    def send(self, message: Message) -> None:
        """Never blocks. A message may be lost."""

    def close(self) -> None: ...


Dial = Callable[[str, Callable[[Message], None], Callable[[], None]], Connection]
"""Takes an address, what to tell each message, and what to tell when the connection fails or ends."""


class ZeroMqDialer:
    """Dials over ZeroMQ. Needs a running event loop."""

    def __init__(self, secret: bytes, timeout: float, tasks: BackgroundTasks) -> None:
        self._tasks = tasks
        self._secret = secret
        self._context = zmq.asyncio.Context()
        sockets.configure(self._context, timeout)

    def __call__(self, address: str, on_message: Callable[[Message], None], on_end: Callable[[], None]) -> Connection:
        connection, alarm = sockets.dial(self._context, address, self._secret)
        return _ZeroMqConnection(connection, alarm, on_message, on_end, self._tasks)


class _ZeroMqConnection:
    def __init__(
        self,
        connection: zmq.asyncio.Socket,
        alarm: zmq.asyncio.Socket,
        on_message: Callable[[Message], None],
        on_end: Callable[[], None],
        tasks: BackgroundTasks,
    ) -> None:
        self._connection = connection
        self._alarm = alarm
        self._tasks = [tasks.start(self._listen(on_message)), tasks.start(self._watch(on_end))]

    def send(self, message: Message) -> None:
        if not self._connection.closed:
            sent = asyncio.ensure_future(self._connection.send(messages.encode(message), zmq.NOBLOCK))
            sent.exception()  # it fails only after a failed handshake, which the alarm is about to tell

    def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        sockets.hang_up(self._connection, self._alarm)

    async def _listen(self, on_message: Callable[[Message], None]) -> None:
        while True:
            data = await self._connection.recv()
            message = sockets.read(data) if data else None
            if message:
                on_message(message)
            if len(data) > _LARGE_MESSAGE_BYTES:  # `recv` does not yield while messages are waiting
                await asyncio.sleep(0)

    async def _watch(self, on_end: Callable[[], None]) -> None:
        await self._alarm.recv_multipart()
        on_end()
