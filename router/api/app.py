"""Joins every dialect's routes, the admin routes and the middleware into an ingress's app."""

from collections.abc import Callable
from typing import Any, Protocol

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect
from starlette.routing import Match

from batonserve import __version__
from batonserve.errors import RequestError
from batonserve.messages import ROLES
from batonserve.router.api import openapi
from batonserve.router.api.access_log import AccessLog
from batonserve.router.api.adapter_routes import AdapterRoutes
from batonserve.router.api.admin_routes import AdminRoutes
from batonserve.router.api.anthropic.routes import AnthropicRoutes
from batonserve.router.api.auth import AuthMiddleware
from batonserve.router.api.call_middleware import CallMiddleware
from batonserve.router.api.generation import Generation
from batonserve.router.api.http import error_response, json_response
from batonserve.router.api.kobold.routes import KoboldRoutes
from batonserve.router.api.openai.routes import OpenAIRoutes
from batonserve.router.api.pooling.routes import PoolingRoutes
from batonserve.router.api.responses.routes import ResponsesRoutes
from batonserve.router.control.controller import Controller
from batonserve.router.text.preprocessor import Preprocessor
from batonserve.settings import Settings

_METHODS = ("GET", "POST", "DELETE")


class Dialect(Protocol):
    posts: dict[str, tuple[Callable[..., Any], Any]]
    """Each path's handler, and the class of its body."""

    def add_to(self, app: FastAPI) -> None:
        """Add its other routes."""


def build_app(settings: Settings, preprocessor: Preprocessor, controller: Controller) -> FastAPI:
    generation = Generation(settings, preprocessor, controller)
    app = FastAPI(openapi_url=None)
    dialects: list[Dialect] = [
        AnthropicRoutes(generation),  # before OpenAI's, whose /v1/models it takes over for its own clients
        OpenAIRoutes(generation),
        ResponsesRoutes(generation, settings, controller),
        PoolingRoutes(generation, controller),
        KoboldRoutes(generation, controller.aborts),
    ]
    posts = {path: post for dialect in dialects for path, post in dialect.posts.items()}
    for path, (handler, _) in posts.items():
        app.post(path)(handler)
    for dialect in dialects:
        dialect.add_to(app)
    AdapterRoutes(generation.adapters).add_to(app)
    AdminRoutes(controller, generation.model, sum(map(settings.replicas.__getitem__, ROLES))).add_to(app)
    app.get("/version")(version)
    page = openapi.describe(app, {path: body for path, (_, body) in posts.items()})
    app.get("/openapi.json")(lambda: json_response(page))
    for kind in (RequestError, HTTPException, ClientDisconnect):
        app.add_exception_handler(kind, _refuse)
    app.add_middleware(CallMiddleware)
    app.add_middleware(AuthMiddleware, settings, controller.tenants)
    if origins := settings.allowed_origins:
        app.add_middleware(CORSMiddleware, origins, _METHODS, ["*"], expose_headers=["retry-after", "request-id"])
    if not settings.disable_uvicorn_access_log:
        app.add_middleware(AccessLog)
    return app


async def version() -> Response:
    return json_response({"version": __version__})


async def _refuse(http: Request, error: Exception) -> Response:
    path = http.scope["path"]
    if isinstance(error, RequestError):
        return error_response(error, path)
    if not isinstance(error, HTTPException):
        return error_response(RequestError("The body was cut short."), path)
    if error.status_code in (404, 405):
        return _refuse_route(http)
    return error_response(RequestError(f"{error.detail}.", status=error.status_code), path)


def _refuse_route(http: Request) -> Response:
    path = http.scope["path"]
    message = f"There is no route {http.method:.20} {path:.200}."
    allowed = ", ".join(method for method in _METHODS if _has_route(http, method))
    if allowed:
        refusal = error_response(RequestError(f"{message} That path takes {allowed}.", status=405), path)
        refusal.headers["allow"] = allowed
        return refusal
    if path.startswith("/v1/v1/"):
        cure = "This client adds /v1 itself, so leave it out of the base URL."
    else:
        cure = "GET /openapi.json lists the routes."
    return error_response(RequestError(f"{message} {cure}", status=404), path)


def _has_route(http: Request, method: str) -> bool:
    scope = {**http.scope, "method": method}
    return any(route.matches(scope)[0] == Match.FULL for route in http.app.routes)
