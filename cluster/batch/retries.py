"""Tells what is a line's own error from what is the server's, and tries again after the latter."""

import asyncio
import contextlib
import math
import random
import time
from collections.abc import Callable

import msgspec

from batonserve.cluster.batch.server import Reply, Server
from batonserve.errors import BatonError
from batonserve.router.text.request_body import Json

_FIRST_PAUSE_SECONDS = 0.1
_LONGEST_PAUSE_SECONDS = 10
_NOTICE_SECONDS = 30
_INTERNAL_ERRORS = 3
"""After so many from a server that is healthy, the line is to blame."""


class Unserved(BatonError):
    """The server keeps failing one request, and answers others."""


class Retrier:
    def __init__(self, server: Server, patience: float, say: Callable[[str], None]) -> None:
        self.was_interrupted = False
        """Whether the server has been away, and so may have been restarted."""
        self._server = server
        self._patience = patience
        self._say = say
        self._last_answer = -math.inf
        self._last_notice = -math.inf

    async def post(self, path: str, body: bytes) -> tuple[int, Json]:
        """Gives the status and the body of a reply that another try would not change."""
        failing_since = math.inf
        internal_errors = 0
        pause = _FIRST_PAUSE_SECONDS
        while True:
            try:
                reply = await self._server.send("POST", path, body)
            except ConnectionError as error:
                reply = Reply(503, str(error).encode())
            document = _document(reply)
            if reply.status == 500 and await self._is_healthy():
                internal_errors += 1
            if document is not None and (_is_lasting(reply.status) or internal_errors >= _INTERNAL_ERRORS):
                self._check_access(reply.status, document, body)
                self._last_answer = time.monotonic()
                return reply.status, document
            cause = document["error"]["message"] if document else "The reply is not a JSON object."
            if reply.status == 429:  # the server is well, so this may go on for as long as its limits ask
                failing_since = math.inf
            else:
                self.was_interrupted = True
                failing_since = min(failing_since, time.monotonic())
                self._check_patience(failing_since, cause)
            self._notify(cause)
            spread = random.uniform(0.5, 1)  # so that those which failed together do not come back together
            await asyncio.sleep(reply.retry_after + pause * spread)
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)

    async def _is_healthy(self) -> bool:
        with contextlib.suppress(ConnectionError):
            return (await self._server.send("GET", "/health", b"")).status == 200
        return False

    def _check_access(self, status: int, document: Json, body: bytes) -> None:
        """Raises for the errors that every line would get."""
        if status == 200:
            return
        error = document["error"]
        if status < 400 or status in (401, 403, 407):
            raise BatonError(f"The server refuses the batch, with status {status}. {error['message']}")
        if status == 404 and error.get("code") == "model_not_found":
            model = msgspec.json.decode(body, type=_Named).model
            if model in self._server.names:
                raise BatonError(f"The server no longer serves {model!r}.")

    def _check_patience(self, failing_since: float, cause: str) -> None:
        now = time.monotonic()
        if now - failing_since < self._patience:
            return
        if self._last_answer > failing_since and now - self._last_answer < self._patience / 2:
            raise Unserved(cause)
        raise BatonError(f"The server has been failing for {self._patience:g} s. {cause} The same command resumes.")

    def _notify(self, cause: str) -> None:
        now = time.monotonic()
        if now - self._last_notice > _NOTICE_SECONDS:
            self._last_notice = now
            self._say(f"Trying again. {cause}")


class _Named(msgspec.Struct):
    model: object = None


def _is_lasting(status: int) -> bool:
    return status < 500 and status not in (408, 429)


def _document(reply: Reply) -> Json | None:
    """An error always has a message, even if a proxy wrote it. None for a success that is none."""
    try:
        document = msgspec.json.decode(reply.body, type=Json)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        document = None
    if reply.status == 200:
        return document
    error = document and document.get("error")
    if document and isinstance(error, dict) and "message" in error:
        document.pop("request_id", None)  # Anthropic's errors have a new one each time
        return document
    message = " ".join(reply.body[:200].decode(errors="replace").split()) or f"Status {reply.status}."
    return {"error": {"message": message, "type": "server_error", "param": None, "code": None}}
