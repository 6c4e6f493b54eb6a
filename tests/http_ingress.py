"""An ingress on a port of its own, before an `in_process_cluster.Cluster`."""

import asyncio
from unittest import mock

import httpx
import uvicorn
from controllers import ingress
from in_process_cluster import until
from tiny import config_for

from batonserve.cluster.local.processes import free_port
from batonserve.router.api.app import build_app
from batonserve.router.api.event_stream import EventStream
from batonserve.router.api.http import Generated
from batonserve.router.control.tenants import Tenants
from batonserve.router.registry.ingress_report import IngressReport
from batonserve.router.text.preprocessor import Preprocessor

KEY, ADMIN = "a key", "the key of the admin"


async def serve(cluster, dispatcher=None, **settings):
    """Gives its controller, and a client."""
    engine_config = config_for(
        cluster.folder, **{"api_key": KEY, "admin_key": ADMIN, "served_model_name": "m"} | settings
    )
    keys = {name: getattr(engine_config.settings, name) for name in ("api_key", "api_keys_file")}
    strict = {"strict_pools": True}
    controller = ingress(
        cluster, dispatcher or cluster.dispatcher, strict, cluster_secret="a long enough secret", **keys
    )
    app = build_app(engine_config.settings, Preprocessor(engine_config), controller)
    server = uvicorn.Server(uvicorn.Config(app, port=free_port(), log_level="warning", lifespan="off"))
    serving = asyncio.create_task(server.serve())
    await until(lambda: server.started)

    async def stop():
        server.should_exit = server.force_exit = True
        await serving

    cluster.ending.push_async_callback(stop)
    controller.stop_serving = stop
    url, headers = f"http://127.0.0.1:{server.config.port}", {"authorization": f"Bearer {KEY}"}
    http = httpx.AsyncClient(base_url=url, headers=headers, timeout=120, trust_env=False)
    return controller, await cluster.ending.enter_async_context(http)


def app_alone(settings, preprocessor):
    """For requests that reach no worker."""
    return build_app(settings, preprocessor, mock.Mock(tenants=Tenants(settings, IngressReport(""))))


def sse(text):
    """Each event's id, and its other lines."""
    events = [event.partition("\n") for event in text.split("\n\n")[:-1]]
    assert all(first.startswith("id: ") for first, _, _ in events) and (not text or text.endswith("\n\n"))
    return [(first.removeprefix("id: "), rest) for first, _, rest in events]


def stalled_reply(streamed, events, on_stall):
    """An app that sends these events, and then waits for ever."""

    async def bodies(scope):
        if stream := EventStream.of(scope):
            stream.begin(1, with_ids=True).began_on(None)
            for event in events:
                yield event
            await stream.flush()
        with on_stall():
            await asyncio.Event().wait()

    async def app(scope, receive, send):
        await Generated(lambda: bodies(scope), streamed)(scope, receive, send)

    return app
