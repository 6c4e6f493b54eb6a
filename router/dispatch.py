"""Sends requests to workers and brings their tokens back. If a worker leaves, its requests resume on another."""

import asyncio
import logging
import secrets
from collections.abc import AsyncGenerator

import msgspec
import zmq
import zmq.asyncio

from batonserve import messages
from batonserve.errors import RequestError
from batonserve.messages import Cancel, Message, Output, Outputs, Record, Refused, Resume, WorkerReport
from batonserve.router.fleet import Fleet

MAX_ATTEMPTS = 3
_log = logging.getLogger(__name__)


class _Inbox:
    """One attempt's tokens. A slow reader finds several at once, and never more than its `max_tokens`."""

    def __init__(self) -> None:
        self.failure: str | None = None
        self._outputs: list[Output] = []
        self._news = asyncio.Event()

    def put(self, output: Output) -> None:
        self._outputs.append(output)
        self._news.set()

    def fail(self, reason: str) -> None:
        self.failure = reason
        self._news.set()

    async def take(self) -> list[Output]:
        """Empty once the attempt has failed."""
        if not self.failure:
            await self._news.wait()
            self._news.clear()
        outputs, self._outputs = self._outputs, []
        return outputs


class _Connection:
    """The one channel between this ingress and one worker."""

    def __init__(self, context: zmq.asyncio.Context, address: str) -> None:
        self.inboxes: dict[str, _Inbox] = {}
        self._socket = context.socket(zmq.DEALER)
        self._socket.sndhwm = self._socket.linger = 0
        self._socket.connect(address)
        self._listener = asyncio.create_task(self._listen())

    def send(self, message: Message) -> None:
        if not self._socket.closed:
            self._socket.send(messages.encode(message), zmq.NOBLOCK)

    def close(self) -> None:
        self._listener.cancel()
        self._socket.close()
        for inbox in self.inboxes.values():
            inbox.fail("its worker left the cluster")

    async def _listen(self) -> None:
        while True:
            try:
                message = messages.decode(await self._socket.recv())
            except msgspec.DecodeError:
                _log.warning("Dropped a message that is not ours")
                continue
            if isinstance(message, Outputs):
                for output in message.outputs:
                    if inbox := self.inboxes.get(output.attempt):
                        inbox.put(output)
            elif isinstance(message, Refused) and (inbox := self.inboxes.get(message.attempt)):
                inbox.fail(message.reason)


class Dispatcher:
    def __init__(self, fleet: Fleet) -> None:
        """Needs a running event loop."""
        self.fleet = fleet
        self._context = zmq.asyncio.Context()
        self._connections: dict[str, _Connection] = {}
        self._watcher = asyncio.create_task(fleet.watch(self._disconnect))

    def close(self) -> None:
        self._watcher.cancel()
        for worker in list(self._connections):
            self._disconnect(worker)
        self._context.destroy()

    async def generate(self, record: Record) -> AsyncGenerator[list[Output], None]:
        """Yield tokens up to the one that finishes the request, adding them to `record`. Closing cancels the work."""
        tried: list[WorkerReport] = []
        cause = "no worker is available"

        def eligible(worker: WorkerReport) -> bool:  # an answer is finished on the weights that it began with
            return all(worker.id != w.id and worker.model_fingerprint == w.model_fingerprint for w in tried)

        while len(tried) < MAX_ATTEMPTS:
            attempt = secrets.token_hex(8)
            if not (placement := await self.fleet.place(attempt, record, eligible)):
                break
            tried.append(placement.decode.member.report)
            connection = self._connect(tried[-1])
            inbox = connection.inboxes[attempt] = _Inbox()
            connection.send(
                Resume(attempt, record, placement.prefill.member.report.address if placement.prefill else None)
            )
            finished = False
            try:
                while outputs := await inbox.take():
                    record.tokens += (output.token for output in outputs)
                    finished = outputs[-1].finish is not None
                    yield outputs
                    if finished:
                        return
            finally:
                del connection.inboxes[attempt]
                if not finished:
                    connection.send(Cancel(attempt))
            cause = inbox.failure or cause
            _log.warning("A request leaves %s: %s", tried[-1].id, cause)
        raise RequestError(f"The request could not be served: {cause}.", status=503)

    def _connect(self, worker: WorkerReport) -> _Connection:
        if worker.id not in self._connections:
            self._connections[worker.id] = _Connection(self._context, worker.address)
        return self._connections[worker.id]

    def _disconnect(self, worker: str) -> None:
        if connection := self._connections.pop(worker, None):
            connection.close()
