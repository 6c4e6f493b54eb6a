"""Joins every dialect's routes, the admin routes and the middleware into an ingress's app."""

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect

from batonserve.errors import RequestError
from batonserve.messages import ROLES
from batonserve.router.api import openapi
from batonserve.router.api.adapter_routes import AdapterRoutes
from batonserve.router.api.admin_routes import AdminRoutes
from batonserve.router.api.auth import AuthMiddleware
from batonserve.router.api.generation import Generation
from batonserve.router.api.http import error_response, json_response
from batonserve.router.api.kobold.routes import KoboldRoutes
from batonserve.router.api.openai.routes import OpenAIRoutes
from batonserve.router.control.controller import Controller
from batonserve.router.text.preprocessor import Preprocessor
from batonserve.settings import Settings


def build_app(settings: Settings, preprocessor: Preprocessor, controller: Controller) -> FastAPI:
    generation = Generation(settings, preprocessor, controller)
    app = FastAPI(openapi_url=None)
    openai = OpenAIRoutes(generation)
    kobold = KoboldRoutes(generation, controller.aborts)
    posts = {**openai.posts, **kobold.posts}
    for path, (handler, _) in posts.items():
        app.post(path)(handler)
    openai.add_to(app)
    kobold.add_to(app)
    AdapterRoutes(generation.adapters).add_to(app)
    AdminRoutes(controller, generation.model, sum(map(settings.replicas.__getitem__, ROLES))).add_to(app)
    page = openapi.describe(app, {path: body for path, (_, body) in posts.items()})
    app.get("/openapi.json")(lambda: json_response(page))
    for kind in (RequestError, HTTPException, ClientDisconnect):
        app.add_exception_handler(kind, _refuse)
    app.add_middleware(AuthMiddleware, settings)
    if origins := settings.allowed_origins:
        app.add_middleware(CORSMiddleware, origins, ["GET", "POST"], ["*"], expose_headers=["retry-after"])
    return app


async def _refuse(http: Request, error: Exception) -> Response:
    path = http.scope["path"]
    if isinstance(error, HTTPException):
        refusal = error_response(RequestError(f"{error.detail}.", status=error.status_code), path)
        refusal.headers.update(error.headers or {})
        return refusal
    return error_response(error if isinstance(error, RequestError) else RequestError("The body was cut short."), path)
