"""Sends requests to workers and brings their tokens back. They resume elsewhere if theirs leaves or is too busy."""

import asyncio
import logging
import secrets
from collections.abc import AsyncGenerator

import msgspec
import zmq
import zmq.asyncio

from batonserve import messages
from batonserve.errors import RequestError
from batonserve.messages import (
    Cancel,
    Message,
    Output,
    Outputs,
    Recall,
    Recalled,
    Record,
    Refused,
    Resume,
    WorkerReport,
)
from batonserve.router.fleet import Fleet
from batonserve.router.placement import Placement, choose_moves

MAX_ATTEMPTS = 3
MAX_MOVES = 3
"""A move costs a request its place in the queue, so after this many it stays."""
MAX_BACKLOG = 1024
"""Tokens that may wait for a reader. Then the worker drops the request, which resumes once they have been read."""
_log = logging.getLogger(__name__)


class _Inbox:
    """One attempt's tokens. A slow reader finds several at once."""

    def __init__(self, placement: Placement, priority: int, movable: bool) -> None:
        self.placement = placement
        self.priority = priority
        self.movable = movable
        self.silent_beats = 0
        self.recalled_from: str | None = None
        """The worker whose queue it was last asked to leave."""
        self.moved = False
        self.failure: str | None = None
        self.full = False
        self._outputs: list[Output] = []
        self._news = asyncio.Event()

    def put(self, output: Output) -> None:
        self._outputs.append(output)
        self.silent_beats = 0
        self.full = len(self._outputs) >= MAX_BACKLOG
        self._news.set()

    def fail(self, reason: str) -> None:
        self.failure = reason
        self._news.set()

    def move(self) -> None:
        self.moved = True
        self._news.set()

    async def take(self) -> list[Output]:
        """Empty once the attempt has failed or moved, or was ended for being full."""
        if not (self.failure or self.moved or self.full):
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
            elif isinstance(message, Recalled) and (inbox := self.inboxes.get(message.attempt)):
                inbox.move()


class Dispatcher:
    def __init__(self, fleet: Fleet) -> None:
        """Needs a running event loop."""
        self.fleet = fleet
        self._context = zmq.asyncio.Context()
        self._connections: dict[str, _Connection] = {}
        self._watcher = asyncio.create_task(fleet.watch(self._disconnect, self._recall))

    def close(self) -> None:
        self._watcher.cancel()
        for worker in list(self._connections):
            self._disconnect(worker)
        self._context.destroy()

    async def generate(self, record: Record) -> AsyncGenerator[list[Output], None]:
        """Yield tokens up to the one that finishes the request, adding them to `record`. Closing cancels the work."""
        failed: set[str] = set()
        weights = left = None  # an answer is finished on the weights that it began with
        moves, cause = 0, "no worker is available"
        while len(failed) < MAX_ATTEMPTS:
            attempt, place = secrets.token_hex(8), self.fleet.place
            placement = await place(attempt, record, {*failed, left}, weights) if left else None
            if not (placement := placement or await place(attempt, record, failed, weights)):
                break
            worker, source = placement.decode.member.report, placement.prefill
            weights, connection = worker.model_fingerprint, self._connect(worker)
            inbox = connection.inboxes[attempt] = _Inbox(placement, record.params.priority, moves < MAX_MOVES)
            connection.send(Resume(attempt, record, source.member.report.address if source else None, placement.donor))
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
            left, moves = inbox.recalled_from if inbox.moved else None, moves + inbox.moved
            if inbox.failure:
                failed.add(worker.id)
                cause = inbox.failure
                _log.warning("A request leaves %s: %s", worker.id, cause)
        raise RequestError(f"The request could not be served: {cause}.", status=503)

    def _recall(self) -> None:
        """Ask for the requests that should move. The newest of a priority go first, since they would wait longest."""
        stalled: dict[str, tuple[_Inbox, _Connection]] = {}
        for connection in self._connections.values():
            for attempt, inbox in reversed(connection.inboxes.items()):
                inbox.silent_beats += 1
                if inbox.movable and inbox.silent_beats > 1:
                    stalled[attempt] = inbox, connection
        ordered = sorted(stalled, key=lambda attempt: stalled[attempt][0].priority)
        candidates = [(attempt, stalled[attempt][0].placement) for attempt in ordered]
        for attempt, queue in choose_moves(self.fleet.members, candidates, self.fleet.policy):
            inbox, connection = stalled[attempt]
            inbox.recalled_from = getattr(inbox.placement, queue).member.report.id
            connection.send(Recall(attempt, queue))

    def _connect(self, worker: WorkerReport) -> _Connection:
        if worker.id not in self._connections:
            self._connections[worker.id] = _Connection(self._context, worker.address)
        return self._connections[worker.id]

    def _disconnect(self, worker: str) -> None:
        if connection := self._connections.pop(worker, None):
            connection.close()
