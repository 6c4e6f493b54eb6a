"""What a request must pass before its body is read: a key or else its origin, and the limit on concurrency."""

import hmac
from collections import Counter

from pydantic import SecretStr
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from batonserve.errors import RequestError
from batonserve.router.api import adapter_routes
from batonserve.router.api.admin_routes import PAGE
from batonserve.router.api.http import error_response
from batonserve.router.api.origins import foreign_caller
from batonserve.settings import Settings

ABORT_PATH = "/api/extra/abort"
MAX_ABORTS = 64
"""Under way at once. They are counted apart from other requests, so that they get through a full ingress."""
_OPEN_PATHS = ("/health", "/ping", "/version", "/openapi.json", *PAGE)
_STORED_RESPONSES = "/v1/responses/"
"""Reading one can cost as much as reading a body."""
_ADMIN_PATHS = ("/v1/cluster/", *adapter_routes.PATHS)


class AuthMiddleware:
    """The admin key alone opens the routes that change the cluster, and also opens its reports."""

    def __init__(self, app: ASGIApp, settings: Settings) -> None:
        self._app = app
        self._settings = settings
        self._held = Counter[str | None]()
        self._most = {"requests": settings.max_concurrency, "aborts": MAX_ABORTS}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["path"] in _OPEN_PATHS:
            return await self._app(scope, receive, send)
        costly = scope["method"] == "POST" or scope["path"].startswith(_STORED_RESPONSES)
        counts = costly and not scope["path"].startswith(_ADMIN_PATHS)
        kind = ("aborts" if scope["path"] == ABORT_PATH else "requests") if counts else None
        if refusal := self._refusal(scope, kind):
            return await error_response(refusal, scope["path"])(scope, receive, send)
        self._held[kind] += 1
        try:
            await self._app(scope, receive, send)
        finally:
            self._held[kind] -= 1

    def _refusal(self, scope: Scope, kind: str | None) -> RequestError | None:
        settings, path = self._settings, scope["path"]
        if f"{path}/".startswith((*_ADMIN_PATHS, "/metrics/")) and _bears(scope, settings.admin_key):
            return None
        if not settings.api_key:
            headers = Headers(scope=scope)
            if refusal := foreign_caller(settings, headers.get("host"), headers.get("origin")):
                return refusal
        if path.startswith(_ADMIN_PATHS) and scope["method"] != "GET":
            message = "Changing the cluster needs the admin key, as 'Authorization: Bearer KEY'."
            return RequestError(message, status=401, code="invalid_admin_key")
        if settings.api_key and not _has_api_key(scope, settings.api_key):
            message = "Send the API key as 'Authorization: Bearer KEY', or as 'x-api-key: KEY'."
            return RequestError(message, status=401, code="invalid_api_key")
        if kind and self._held[kind] >= self._most[kind]:
            return RequestError(f"This ingress already holds {self._held[kind]} {kind}.", status=429)
        return None


def _has_api_key(scope: Scope, key: SecretStr) -> bool:
    """Anthropic's clients may send both headers, one of them with a key for somewhere else."""
    return _bears(scope, key) or _is_key(dict(scope["headers"]).get(b"x-api-key", b""), key)


def _bears(scope: Scope, key: SecretStr | None) -> bool:
    scheme, _, sent = dict(scope["headers"]).get(b"authorization", b"").partition(b" ")
    return bool(key and scheme.lower() == b"bearer" and _is_key(sent, key))


def _is_key(sent: bytes, key: SecretStr) -> bool:
    return hmac.compare_digest(sent.strip(), key.get_secret_value().encode())
