"""Gives each HTTP request its `Call`: a new one, or that of the stream which it continues."""

from starlette.types import ASGIApp, Receive, Scope, Send

from batonserve.errors import RequestError
from batonserve.router.api.auth import TENANT
from batonserve.router.api.event_ids import last_event_id
from batonserve.router.api.http import error_response
from batonserve.router.call import Call, serving

CALL = "call"
"""In a request's scope."""


class CallMiddleware:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        try:
            last = last_event_id(scope)
        except RequestError as error:
            return await error_response(error, scope["path"])(scope, receive, send)
        tenant = scope[TENANT]
        call = scope[CALL] = Call(tenant, last.nonce, last.began) if last else Call(tenant)
        call.sent.update(scope["path"].encode(errors="replace") + b"\0")
        with serving(call):
            await self._app(scope, receive, send)
