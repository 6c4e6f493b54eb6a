"""Writes a reply as server-sent events, each with an id."""

import asyncio
import itertools
from collections.abc import Iterable, Iterator

from starlette.types import Scope, Send

from batonserve.errors import RequestError
from batonserve.router.api.event_ids import EventId, Progress
from batonserve.router.api.lazy_json import TURN_BYTES, encode_parts, in_blocks
from batonserve.router.api.wire_formats import WireFormat, wire_format
from batonserve.router.call import current_call
from batonserve.router.text.request_body import Json

# JSON may hold these as they are, but clients that read a stream with `splitlines` would cut an event there.
_LINE_BREAKS = {chr(code).encode(): b"\\u%04x" % code for code in (0x85, 0x2028, 0x2029)}
_HEADERS = {"content-type": "text/event-stream; charset=utf-8", "cache-control": "no-cache"}
_IN_SCOPE = "event_stream"


class EventStream:
    """Events gather until `flush`, since a write costs more than an event does. The status line waits for the first."""

    def __init__(self, scope: Scope, send: Send, last: EventId | None) -> None:
        scope[_IN_SCOPE] = self
        self.started = False
        self.error_fields: Json = {}
        """Those of an error's event that depend on the events before it."""
        self._form = wire_format(scope["path"])
        self._send = send
        self._last = last
        self._progress: Progress
        self._is_cut_short = False
        self._unsent = bytearray()
        self._has_ids = True
        self._id_line = b""
        self._sent_id_line = b""

    @staticmethod
    def of(scope: Scope) -> "EventStream | None":
        """None for a reply that is not streamed."""
        return scope.get(_IN_SCOPE)

    def begin(self, answers: int, with_ids: bool) -> Progress:
        """Once the request's records are known, and before any event."""
        self._has_ids = with_ids
        self._progress = Progress(current_call(), answers, self._last)
        return self._progress

    def cut_short(self) -> None:
        """The next events tell of a failure. They keep the last id, so that the stream can go on from before them."""
        self._is_cut_short = True

    async def write(self, body: Json) -> None:
        await self._write(_blocks(self._form, body))

    async def end(self) -> None:
        if self._form.ending:
            await self._write([self._form.ending])
        await self._close()

    async def fail(self, error: RequestError) -> None:
        await self.flush()
        self._unsent += self.error_event(error)
        await self._close()

    def error_event(self, error: RequestError) -> bytes:
        """To follow what has been sent."""
        blocks = _blocks(self._form, self._form.error_event(error) | self.error_fields)
        return self._sent_id_line + b"".join(blocks)

    def detach(self) -> None:
        """`send` leads back to the scope. Left to the collector, such cycles add up to a pause in every stream."""
        del self._send

    async def flush(self) -> None:
        if not self._unsent:
            return
        await self._start()
        body = bytes(self._unsent)
        self._unsent.clear()
        self._sent_id_line = self._id_line
        await self._send({"type": "http.response.body", "body": body, "more_body": True})

    async def _write(self, blocks: Iterable[bytes]) -> None:
        progress = self._progress
        is_new = self._is_cut_short or not progress.is_replaying
        if not self._is_cut_short:
            progress.begin_event()
            if is_new and self._has_ids:
                self._id_line = b"id: %s\n" % progress.id
        if is_new:
            self._unsent += self._id_line
        for block in blocks:
            progress.take(block)
            if is_new:
                self._unsent += block
            if len(block) >= TURN_BYTES:
                await self.flush()
                await asyncio.sleep(0)  # `send` yields only to a reader that is behind

    async def _start(self) -> None:
        if not self.started:
            self.started = True
            headers = [(name.encode(), value.encode()) for name, value in (_HEADERS | self._form.headers()).items()]
            await self._send({"type": "http.response.start", "status": 200, "headers": headers})

    async def _close(self) -> None:
        await self._start()
        await self._send({"type": "http.response.body", "body": bytes(self._unsent)})


def _blocks(form: WireFormat, body: Json) -> Iterator[bytes]:
    """All of an event but its id. That comes first, since KoboldAI Lite allows no line between the others."""
    name = form.event_name(body)
    head = b"event: %s\ndata: " % name.encode() if name else b"data: "
    for block in in_blocks(itertools.chain([head], encode_parts(body), [b"\n\n"])):
        if not block.isascii():
            for character, escape in _LINE_BREAKS.items():
                block = block.replace(character, escape)
        yield block
