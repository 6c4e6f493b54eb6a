"""What a request must pass before its body is read: a key or else its origin, and the limits."""

import hmac
import time
from collections import Counter

from pydantic import SecretStr
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from batonserve.errors import RequestError
from batonserve.router.api import adapter_routes, rl_routes
from batonserve.router.api.admin_routes import PAGE
from batonserve.router.api.http import error_response
from batonserve.router.api.origins import foreign_caller
from batonserve.router.control.tenants import Tenants
from batonserve.router.tenant import Tenant
from batonserve.settings import Settings

TENANT = "tenant"
"""In a request's scope."""
_CROWDING = 4
"""Where there are several keys, none may hold so many times what an ingress has left."""
ABORT_PATH = "/api/extra/abort"
MAX_ABORTS = 64
"""Under way at once. They are counted apart from other requests, so that they get through a full ingress."""
_OPEN_PATHS = ("/health", "/ping", "/version", "/openapi.json", *PAGE)
_STORED_RESPONSES = "/v1/responses/"
"""Reading one can cost as much as reading a body."""
_ADMIN_PATHS = ("/v1/cluster/", *adapter_routes.PATHS, *rl_routes.PATHS)


class AuthMiddleware:
    """The admin key alone opens the routes that change the cluster, and also opens its reports."""

    def __init__(self, app: ASGIApp, settings: Settings, tenants: Tenants) -> None:
        self._app = app
        self._settings = settings
        self._tenants = tenants
        self._held = Counter[str | None]()
        self._most = {"requests": settings.max_concurrency, "aborts": MAX_ABORTS}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope[TENANT] = self._tenants.anyone
        if scope["type"] != "http" or scope["path"] in _OPEN_PATHS:
            return await self._app(scope, receive, send)
        costly = scope["method"] == "POST" or scope["path"].startswith(_STORED_RESPONSES)
        counts = costly and not scope["path"].startswith(_ADMIN_PATHS)
        kind = ("aborts" if scope["path"] == ABORT_PATH else "requests") if counts else None
        try:
            tenant = scope[TENANT] = self._authenticate(scope)
            self._check_limits(tenant, kind)
        except RequestError as refusal:
            return await error_response(refusal, scope["path"])(scope, receive, send)
        is_request = kind == "requests"
        tenant.usage.requests += is_request
        tenant.usage.open += is_request
        self._held[kind] += 1
        try:
            await self._app(scope, receive, send)
        finally:
            self._held[kind] -= 1
            tenant.usage.open -= is_request

    def _authenticate(self, scope: Scope) -> Tenant:
        tenants = self._tenants
        path = scope["path"]
        headers = dict(scope["headers"])
        scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
        bearer = token.strip() if scheme.lower() == b"bearer" else b""
        if f"{path}/".startswith((*_ADMIN_PATHS, "/metrics/")) and _is_key(bearer, self._settings.admin_key):
            return tenants.admin
        if not tenants.need_keys:
            named = Headers(scope=scope)
            if refusal := foreign_caller(self._settings, named.get("host"), named.get("origin")):
                raise refusal
        if path.startswith(_ADMIN_PATHS) and scope["method"] != "GET":
            message = "Changing the cluster needs the admin key, as 'Authorization: Bearer KEY'."
            raise RequestError(message, status=401, code="invalid_admin_key")
        if not tenants.need_keys:
            return tenants.anyone
        # Anthropic's clients may send both headers, one of them with a key for somewhere else.
        other = headers.get(b"x-api-key", b"")
        tenant = tenants.find(bearer) or tenants.find(other)
        if not tenant:
            wrong = "That API key is not valid. " if bearer or other else ""
            message = f"{wrong}Send the API key as 'Authorization: Bearer KEY', or as 'x-api-key: KEY'."
            raise RequestError(message, status=401, code="invalid_api_key")
        return tenant

    def _check_limits(self, tenant: Tenant, kind: str | None) -> None:
        if not kind:
            return
        free = self._most[kind] - self._held[kind]
        crowds_others = kind == "requests" and len(self._tenants) > 1 and tenant.usage.open >= _CROWDING * free
        if free <= 0 or crowds_others:
            raise RequestError(f"This ingress already holds {self._held[kind]} {kind}.", status=429)
        if kind == "requests":
            tenant.check_request(time.monotonic())


def _is_key(sent: bytes, key: SecretStr | None) -> bool:
    return bool(key and hmac.compare_digest(sent, key.get_secret_value().encode()))
