"""Graceful shutdown of an ingress of `baton serve`: it refuses new requests, and finishes the open ones."""

import asyncio
import contextlib
import fcntl
import time
from collections.abc import Awaitable
from pathlib import Path

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from batonserve.cluster.serve.stop_order import StopOrder, ingress_lock, read_stop_order
from batonserve.errors import RequestError
from batonserve.router.api.auth import ABORT_PATH
from batonserve.router.api.event_stream import EventStream
from batonserve.router.api.http import error_response

_POLL_SECONDS = 0.05
_LINGER_SECONDS = 0.3
"""For the end of the last reply to pass a proxy."""
_NEVER_REFUSED = ("/metrics", "/v1/cluster", ABORT_PATH)


class Drain:
    """Follows the stop order in `folder`. It must be made on the loop that serves the requests."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._lock = ingress_lock(folder)
        fcntl.flock(self._lock, fcntl.LOCK_SH)
        self._order = read_stop_order(folder)
        self._open: set[asyncio.Timeout] = set()
        self._last_reply = 0.0
        self._following = asyncio.create_task(self._follow())

    def middleware(self, app: ASGIApp) -> ASGIApp:
        async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
            if scope["type"] != "http" or scope["path"] in _NEVER_REFUSED:
                await app(scope, receive, send)
            elif self._order:
                await error_response(_refusal(self._order), scope["path"])(scope, receive, send)
            else:
                await self._serve(app, scope, receive, send)

        return guarded

    async def _serve(self, app: ASGIApp, scope: Scope, receive: Receive, send: Send) -> None:
        reply = _Reply(send)
        limit = asyncio.timeout(None)
        self._open.add(limit)
        try:
            try:
                async with limit:
                    await app(scope, receive, reply.send)
            except TimeoutError:
                if not (self._order and limit.expired()):
                    raise
                await reply.end_with(_refusal(self._order), scope, receive)
            if self._order and reply.ended:
                # Serve's proxy may be far behind the replica. It reports a disconnection once it has sent everything.
                while (await receive())["type"] != "http.disconnect":
                    pass
        finally:
            self._open.remove(limit)
            self._last_reply = time.monotonic()

    async def _follow(self) -> None:
        while not self._order or self._open or time.monotonic() < self._last_reply + _LINGER_SECONDS:
            await asyncio.sleep(_POLL_SECONDS)
            self._order = read_stop_order(self._folder) or self._order
            if self._order and time.monotonic() >= self._order.deadline:
                for limit in self._open:
                    with contextlib.suppress(RuntimeError):  # its reply has ended, or is being ended
                        limit.reschedule(0)
        self._lock.close()


class _Reply:
    """Notes how far a reply has got, so that it can be ended with an error from any point."""

    def __init__(self, send: Send) -> None:
        self._send = send
        self._started = False
        self._last_body = b""
        self.ended = False

    def send(self, message: Message) -> Awaitable[None]:
        if message["type"] == "http.response.start":
            self._started = True
        else:
            self._last_body = message.get("body", b"")
            self.ended = not message.get("more_body")
        return self._send(message)

    async def end_with(self, error: RequestError, scope: Scope, receive: Receive) -> None:
        """Half of a JSON body or event cannot take an error. It is left unfinished, so its client sees a failure."""
        stream = EventStream.of(scope)
        if not self._started:
            await error_response(error, scope["path"])(scope, receive, self.send)
        elif stream and not self.ended and self._last_body.endswith(b"\n\n"):  # between two events
            await self.send({"type": "http.response.body", "body": stream.error_event(error)})


def _refusal(order: StopOrder) -> RequestError:
    return RequestError(order.reason, status=503, code="shutting_down")
