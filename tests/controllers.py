"""A real controller and its routes over an `in_process_cluster.Cluster`. Serve's part is a dict."""

from types import SimpleNamespace

import httpx
from fastapi import FastAPI

from batonserve.errors import RequestError
from batonserve.router.api.admin_routes import AdminRoutes
from batonserve.router.api.http import error_response
from batonserve.router.control.controller import Controller
from batonserve.router.control.role_assignment import Capacity
from batonserve.settings import make_settings


def ingress(cluster, dispatcher=None, user_config=None, capacity=None, **settings):
    settings = make_settings(model="m", **{"decode": 2} | settings)
    counts = vars(cluster).setdefault("counts", settings.replicas)

    async def read():
        return dict(counts)

    async def write(new):
        counts.update(new)

    replicas = SimpleNamespace(read=read, write=write)
    controller = Controller(dispatcher or cluster.another_dispatcher(), replicas, capacity or Capacity(), settings)
    controller.declare(user_config)
    cluster.ending.callback(controller.close)
    app = FastAPI(exception_handlers={RequestError: lambda _, error: error_response(error)})
    AdminRoutes(controller, "m", 1).add_to(app)
    controller.http = httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://ingress/v1/cluster")
    return controller
