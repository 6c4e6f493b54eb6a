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
MAX_BACKLOG = 1024
"""Tokens that may wait for a reader. Then the worker drops the request, which resumes once they have been read."""
_log = logging.getLogger(__name__)


class _Inbox:
    """One attempt's tokens. A slow reader finds several at once."""

    def __init__(self) -> None:
        self.failure: str | None = None
        self.full = False
        self._outputs: list[Output] = []
        self._news = asyncio.Event()

    def put(self, output: Output) -> None:
        self._outputs.append(output)
        self.full = len(self._outputs) >= MAX_BACKLOG
        self._news.set()

    def fail(self, reason: str) -> None:
        self.failure = reason
        self._news.set()

    async def take(self) -> list[Output]:
        """Empty once the attempt has failed, or was ended for being full."""
        if not (self.failure or self.full):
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
                    if (inbox := self.inboxes.get(output.attempt)) and not inbox.full:
                        inbox.put(output)
                        if inbox.full:
                            self.send(Cancel(output.attempt))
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
        failed: set[str] = set()
        weights, cause = None, "no worker is available"

        def eligible(worker: WorkerReport) -> bool:  # an answer is finished on the weights that it began with
            return worker.id not in failed and weights in (None, worker.model_fingerprint)

        while len(failed) < MAX_ATTEMPTS:
            attempt = secrets.token_hex(8)
            if not (placement := await self.fleet.place(attempt, record, eligible)):
                break
            worker = placement.decode.member.report
            weights, connection = worker.model_fingerprint, self._connect(worker)
            inbox = connection.inboxes[attempt] = _Inbox()
            connection.send(
                Resume(attempt, record, placement.prefill.member.report.address if placement.prefill else None)
            )
            finished = False
            try:
                while outputs := await inbox.take():
                    if error := outputs[-1].error:
                        raise RequestError(error, code="invalid_grammar")
                    record.tokens += (output.token for output in outputs)
                    finished = outputs[-1].finish is not None
                    yield outputs
                    if finished:
                        return
            finally:
                del connection.inboxes[attempt]
                if not finished:
                    connection.send(Cancel(attempt))
            if inbox.failure:
                failed.add(worker.id)
                cause = inbox.failure
                _log.warning("A request leaves %s: %s", worker.id, cause)
        raise RequestError(f"The request could not be served: {cause}.", status=503)

    def _connect(self, worker: WorkerReport) -> _Connection:
        if worker.id not in self._connections:
            self._connections[worker.id] = _Connection(self._context, worker.address)
        return self._connections[worker.id]

    def _disconnect(self, worker: str) -> None:
        if connection := self._connections.pop(worker, None):
            connection.close()
