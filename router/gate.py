"""What a request must pass before its body is read: the API key, and the limit on concurrency."""

import hmac

from starlette.types import ASGIApp, Receive, Scope, Send

from batonserve.errors import RequestError
from batonserve.router.http import error_response

_OPEN_PATHS = ("/health", "/ping", "/openapi.json")


class Gate:
    def __init__(self, app: ASGIApp, api_key: str | None, max_concurrency: int) -> None:
        self._app = app
        self._key = api_key and api_key.encode()
        self._most = max_concurrency
        self._held = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["path"] in _OPEN_PATHS:
            return await self._app(scope, receive, send)
        counts = scope["method"] == "POST"
        if refusal := self._refusal(scope, counts):
            return await error_response(refusal)(scope, receive, send)
        self._held += counts
        try:
            await self._app(scope, receive, send)
        finally:
            self._held -= counts

    def _refusal(self, scope: Scope, counts: bool) -> RequestError | None:
        if self._key:
            scheme, _, key = dict(scope["headers"]).get(b"authorization", b"").partition(b" ")
            if scheme.lower() != b"bearer" or not hmac.compare_digest(key.strip(), self._key):
                message = "Send the API key as 'Authorization: Bearer KEY'."
                return RequestError(message, status=401, code="invalid_api_key")
        if counts and self._held >= self._most:
            return RequestError(f"This ingress already holds {self._held} requests.", status=429)
        return None
