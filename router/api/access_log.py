"""A line for each HTTP request. It has nothing of a body, a query or a header, and an API key only by name."""

import logging
import time
from collections.abc import Awaitable
from urllib.parse import quote

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from batonserve.router.api.auth import TENANT
from batonserve.router.api.call_middleware import CALL

_POLLED = ("/health", "/ping", "/metrics", "/v1/cluster", "/v1/cluster/config")
"""Reading these is logged only if it is refused."""
_PATH_LENGTH = 32
"""Of a path that no route has taken. That is too little of a stored response's id to find it."""
_CLIENT_LEFT = 499
_log = logging.getLogger(__name__)


class AccessLog:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        began = time.monotonic()
        status = _CLIENT_LEFT

        def watching(message: Message) -> Awaitable[None]:
            nonlocal status
            status = message.get("status", status)
            return send(message)

        try:
            await self._app(scope, receive, watching)
        except Exception:
            status = 500
            raise
        finally:
            is_poll = scope["method"] == "GET" and scope["path"] in _POLLED and status in (200, 503)
            if not is_poll:
                _log.info("%s", _line(scope, status, time.monotonic() - began))


def _line(scope: Scope, status: int, seconds: float) -> str:
    client = scope["client"][0] if scope.get("client") else "-"
    path = scope["route"].path if "route" in scope else quote(scope["path"][:_PATH_LENGTH], errors="replace")
    line = f'{quote(client, safe=":")} "{quote(scope["method"][:10])} {path}" {status} {seconds:.3f}s'
    if TENANT in scope and scope[TENANT].key:
        line += f' key="{scope[TENANT].name}"'
    if CALL in scope and scope[CALL].outcomes:
        call = scope[CALL]
        line += f" prompt_tokens={call.prompt_tokens} generated_tokens={call.generated_tokens}"
        line += f" finish={','.join(sorted(call.outcomes))}"
    return line
