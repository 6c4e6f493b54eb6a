"""HTTP plumbing: bodies of a bounded size, and responses whose work ends when the client leaves."""

import asyncio
import contextlib
import itertools
from collections.abc import AsyncGenerator, Callable, Iterable, Iterator
from typing import TypeVar

import msgspec
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from batonserve.errors import RequestError
from batonserve.router.api.lazy_json import encode_parts
from batonserve.router.api.wire_formats import WireFormat, wire_format
from batonserve.router.text.request_body import Json

MAX_BODY_BYTES = 2**23
BODY_SECONDS = 60
_ADMIN_BODY_BYTES = 2**14
_BLOCK_BYTES = 2**16
_TURN_BYTES = 2**12
"""After so much has been written at once, other requests get a turn."""
Body = TypeVar("Body")
_HEADERS = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}, 503: {"retry-after": "1"}}
# JSON may hold these as they are, but clients that read a stream with `splitlines` would cut an event there.
_LINE_BREAKS = {chr(code).encode(): b"\\u%04x" % code for code in (0x85, 0x2028, 0x2029)}
_JSON_HEADERS = {"content-type": "application/json"}
_EVENT_HEADERS = {"content-type": "text/event-stream; charset=utf-8", "cache-control": "no-cache"}


async def read_body(request: Request, most: int = MAX_BODY_BYTES) -> bytes:
    body, too_large = bytearray(), RequestError(f"The body is larger than {most} bytes.", status=413)
    if int(request.headers.get("content-length", 0)) > most:
        raise too_large
    try:
        async with asyncio.timeout(BODY_SECONDS):
            async for chunk in request.stream():
                body += chunk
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
    if form.names_requests:
        body["request_id"] = headers["request-id"]
    return json_response(body, error.status, headers)


def error_event(error: RequestError, path: str, fields: Json | None = None) -> bytes:
    """What ends a stream that has begun. `fields` are those that depend on the events before it."""
    form = wire_format(path)
    return b"".join(_event(form, form.error_event(error) | (fields or {})))


class LazyResponse(Response):
    """JSON that may have lazy values. A small body is sent whole, with its length."""

    def __init__(self, document: Json, headers: dict[str, str] | None = None) -> None:
        super().__init__()
        self._document = document
        self._own_headers = headers or {}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        blocks = _blocks(encode_parts(self._document))
        first = next(blocks)
        if len(first) < _BLOCK_BYTES:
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
        form = wire_format(scope["path"])
        ending = form.ending
        started = False
        try:
            async with contextlib.aclosing(self._bodies()) as bodies:
                async for body in bodies:
                    if not self._streamed:
                        return await LazyResponse(body, form.headers())(scope, receive, send)
                    if not started:
                        await _start(_EVENT_HEADERS | form.headers(), send)
                        started = True
                    await _send_blocks(_event(form, body), send)
        except RequestError as error:
            if not started:
                return await error_response(error, scope["path"])(scope, receive, send)
            ending = error_event(error, scope["path"])
        await send({"type": "http.response.body", "body": ending})


def _event(form: WireFormat, body: Json) -> Iterator[bytes]:
    name = form.event_name(body)
    head = b"event: %s\ndata: " % name.encode() if name else b"data: "
    for block in _blocks(itertools.chain([head], encode_parts(body), [b"\n\n"])):
        if not block.isascii():
            for character, escape in _LINE_BREAKS.items():
                block = block.replace(character, escape)
        yield block


def _blocks(parts: Iterable[bytes]) -> Iterator[bytes]:
    """All but the last have at least `_BLOCK_BYTES`."""
    gathered: list[bytes] = []
    size = 0
    for part in parts:
        gathered.append(part)
        size += len(part)
        if size >= _BLOCK_BYTES:
            yield b"".join(gathered)
            gathered.clear()
            size = 0
    if size:
        yield b"".join(gathered)


async def _start(headers: dict[str, str], send: Send) -> None:
    raw = [(name.encode(), value.encode()) for name, value in headers.items()]
    await send({"type": "http.response.start", "status": 200, "headers": raw})


async def _send_blocks(blocks: Iterable[bytes], send: Send) -> None:
    for block in blocks:
        await send({"type": "http.response.body", "body": block, "more_body": True})
        if len(block) >= _TURN_BYTES:  # `send` yields only to a reader that is behind
            await asyncio.sleep(0)


async def _disconnection(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
