"""HTTP plumbing: bodies of a bounded size, and responses whose work ends when the client leaves."""

import asyncio
import contextlib
import itertools
from collections.abc import AsyncGenerator, Callable, Iterable
from typing import TypeVar

import msgspec
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from batonserve.errors import RequestError
from batonserve.router.api.event_ids import HEADER, last_event_id
from batonserve.router.api.event_stream import EventStream
from batonserve.router.api.lazy_json import BLOCK_BYTES, TURN_BYTES, encode_parts, in_blocks
from batonserve.router.api.wire_formats import wire_format
from batonserve.router.call import current_call
from batonserve.router.text.request_body import Json

MAX_BODY_BYTES = 2**23
BODY_SECONDS = 60
_ADMIN_BODY_BYTES = 2**14
Body = TypeVar("Body")
_HEADERS = {401: {"www-authenticate": "Bearer"}}
_JSON_HEADERS = {"content-type": "application/json"}


async def read_body(request: Request, most: int = MAX_BODY_BYTES) -> bytes:
    body, too_large = bytearray(), RequestError(f"The body is larger than {most} bytes.", status=413)
    if int(request.headers.get("content-length", 0)) > most:
        raise too_large
    digest = current_call().sent
    try:
        async with asyncio.timeout(BODY_SECONDS):
            async for chunk in request.stream():
                body += chunk
                digest.update(chunk)
                if len(body) > most:
                    raise too_large
    except TimeoutError:
        raise RequestError(f"The body did not arrive within {BODY_SECONDS} s.", status=408) from None
    return bytes(body)


async def read_admin_body(http: Request, kind: type[Body]) -> Body:
    """The body of a route that changes the cluster."""
    try:
        return msgspec.json.decode(await read_body(http, _ADMIN_BODY_BYTES), type=kind)
    except (msgspec.DecodeError, RecursionError, UnicodeDecodeError) as error:
        raise RequestError(f"The body is not what this route takes: {error!s:.200}.") from None


def json_response(body: Json, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(msgspec.json.encode(body), status, _HEADERS.get(status, {}) | (headers or {}), "application/json")


def error_response(error: RequestError, path: str = "") -> Response:
    form = wire_format(path)
    body = form.error(error)
    headers = form.headers()
    if error.status in (429, 503):
        headers["retry-after"] = str(error.retry_after)
    if form.names_requests:
        body["request_id"] = headers["request-id"]
    return json_response(body, error.status, headers)


class LazyResponse(Response):
    """JSON that may have lazy values. A small body is sent whole, with its length."""

    def __init__(self, document: Json, headers: dict[str, str] | None = None) -> None:
        super().__init__()
        self._document = document
        self._own_headers = headers or {}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        blocks = in_blocks(encode_parts(self._document))
        first = next(blocks)
        if len(first) < BLOCK_BYTES:
            return await Response(first, 200, self._own_headers, "application/json")(scope, receive, send)
        await _start(_JSON_HEADERS | self._own_headers, send)
        await _send_blocks(itertools.chain([first], blocks), send)
        await send({"type": "http.response.body", "body": b""})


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
        last = last_event_id(scope)
        stream = EventStream(scope, send, last) if self._streamed else None
        try:
            if last and not stream:
                raise RequestError(f"{HEADER} continues a stream, and this request asks for none.", HEADER)
            async with contextlib.aclosing(self._bodies()) as bodies:
                async for body in bodies:
                    if not stream:
                        return await LazyResponse(body, wire_format(scope["path"]).headers())(scope, receive, send)
                    await stream.write(body)
            assert stream, "a reply that is not streamed has one body"
            await stream.end()
        except RequestError as error:
            if stream and stream.started:
                return await stream.fail(error)
            await error_response(error, scope["path"])(scope, receive, send)
        finally:
            if stream:
                stream.detach()


async def _start(headers: dict[str, str], send: Send) -> None:
    raw = [(name.encode(), value.encode()) for name, value in headers.items()]
    await send({"type": "http.response.start", "status": 200, "headers": raw})


async def _send_blocks(blocks: Iterable[bytes], send: Send) -> None:
    for block in blocks:
        await send({"type": "http.response.body", "body": block, "more_body": True})
        if len(block) >= TURN_BYTES:  # `send` yields only to a reader that is behind
            await asyncio.sleep(0)


async def _disconnection(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
