"""HTTP plumbing: bodies of a bounded size, and responses whose work ends when the client leaves."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Callable

import msgspec
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from batonserve.errors import RequestError
from batonserve.router.replies import Json, error_body

MAX_BODY_BYTES = 2**23
_EVENT_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]


async def read_body(request: Request) -> bytes:
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > MAX_BODY_BYTES:
            raise RequestError(f"The body is larger than {MAX_BODY_BYTES} bytes.", status=413)
    return bytes(body)


def json_response(body: Json, status: int = 200) -> Response:
    headers = {"retry-after": "1"} if status in (429, 503) else None
    return Response(msgspec.json.encode(body), status, headers, "application/json")


def error_response(error: RequestError) -> Response:
    return json_response(error_body(error), error.status)


class Generated(Response):
    """Sends what `bodies` yields: as server-sent events if `streamed`, else its one item as JSON.

    The status line waits for the first item, so an error before that is an HTTP error even in a stream.
    """

    def __init__(self, bodies: Callable[[], AsyncGenerator[Json, None]], streamed: bool) -> None:
        super().__init__()
        self._bodies = bodies
        self._streamed = streamed

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        sending = asyncio.create_task(self._send(scope, receive, send))
        leaving = asyncio.create_task(_disconnection(receive))
        try:
            await asyncio.wait([sending, leaving], return_when=asyncio.FIRST_COMPLETED)
        finally:
            sending.cancel()
            leaving.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await sending

    async def _send(self, scope: Scope, receive: Receive, send: Send) -> None:
        started, ending = False, b"data: [DONE]\n\n"
        try:
            async with contextlib.aclosing(self._bodies()) as bodies:
                async for body in bodies:
                    if not self._streamed:
                        return await json_response(body)(scope, receive, send)
                    if not started:
                        await send({"type": "http.response.start", "status": 200, "headers": _EVENT_HEADERS})
                        started = True
                    await send({"type": "http.response.body", "body": _event(body), "more_body": True})
        except RequestError as error:
            if not started:
                return await error_response(error)(scope, receive, send)
            ending = _event(error_body(error))
        await send({"type": "http.response.body", "body": ending})


def _event(body: Json) -> bytes:
    return b"data: " + msgspec.json.encode(body) + b"\n\n"


async def _disconnection(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
