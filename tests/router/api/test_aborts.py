"""KoboldAI's routes on two ingresses whose only worker never answers."""

import asyncio
import contextlib
import json
from types import SimpleNamespace

import httpx
import pytest
from reports import report
from tiny import config_for

from batonserve.engine.cache.layout import CacheLayout
from batonserve.messages import Cancel, Ping, Resume, encode
from batonserve.router.api import auth
from batonserve.router.api.app import build_app
from batonserve.router.control.controller import Controller
from batonserve.router.control.role_assignment import Capacity
from batonserve.router.dispatch import aborts
from batonserve.router.dispatch.dispatcher import Dispatcher
from batonserve.router.dispatch.fleet import Fleet
from batonserve.router.dispatch.placement import Policy
from batonserve.router.registry.ingress_report import IngressReport
from batonserve.router.registry.memory_registry import MemoryRegistry
from batonserve.router.text.preprocessor import Preprocessor

GENERATE, STREAM, ABORT = "/api/v1/generate", "/api/extra/generate/stream", "/api/extra/abort"


@pytest.fixture
def run(checkpoints):
    async def serve(scenario, settings):
        engine_config = config_for(checkpoints.get(), cluster_secret="the secret of these two ingresses", **settings)
        registry, preprocessor, sent, clients = MemoryRegistry(600), Preprocessor(engine_config), asyncio.Queue(), []
        await registry.publish(report("decode-a", patience_seconds=600), [])

        line = SimpleNamespace(send=lambda m: isinstance(m, Ping) or sent.put_nowait(type(m)), close=lambda: None)
        serve = SimpleNamespace(read=asyncio.Event().wait)
        async with asyncio.timeout(120), contextlib.AsyncExitStack() as ending:
            for _ in range(2):
                dispatcher = Dispatcher(Fleet(registry, Policy(CacheLayout(16), 1, 500)), lambda *_: line)
                controller = Controller(dispatcher, serve, Capacity(), engine_config.settings)
                controller.declare(None)
                ending.callback(dispatcher.close)
                ending.callback(controller.close)
                transport = httpx.ASGITransport(build_app(engine_config.settings, preprocessor, controller))
                clients.append(httpx.AsyncClient(transport=transport, base_url="http://localhost"))
                clients[-1].controller = controller
            for client in clients * 2:
                await client.controller.sync()
            await scenario(*clients, sent.get, registry)

    return lambda scenario, **settings: asyncio.run(serve(scenario, settings))


async def begin(client, heard, path=GENERATE, **body):
    reply = asyncio.create_task(client.post(path, json={"prompt": "a"} | body))
    assert await heard() is Resume
    return reply


async def abort(client, **body):
    return (await client.post(ABORT, json=body or None)).json()["success"]


def test_an_abort_finds_its_generation_on_another_ingress_and_no_other_generation(run):
    async def scenario(here, there, heard, registry):
        stored, attend = [], registry.attend
        registry.attend = lambda name, report: stored.append(report) or attend(name, report)
        others = [await begin(here, heard), await begin(here, heard, genkey="KCPP1"), await begin(there, heard)]
        for client in (there, here):  # the second time, the key is one that was just aborted
            ours = await begin(here, heard, genkey="KCPP2", n=2)
            assert [await abort(client), await abort(client, genkey=""), await abort(client, genkey="K")] == [False] * 3
            assert not ours.done() and await abort(client, genkey="KCPP2")
            nothing = {"text": "", "finish_reason": "abort", "prompt_tokens": 1, "completion_tokens": 0}
            assert (await ours).json()["results"] == [nothing] * 2 and await heard() is Cancel
        assert not any(reply.done() for reply in others) and b"KCPP" not in b"".join(stored)
        for client in (here, there, there, here):
            await client.controller.sync()
        assert not any(report.aborts or report.aborted for report in here.controller.ingresses)
        assert here.controller.latency.report.outcomes == {"cancelled": 2}

    run(scenario)


def test_an_abort_gets_through_a_full_ingress(run):
    async def scenario(here, _, heard, __):
        stream = await begin(here, heard, STREAM, genkey="a")
        refusal = await here.post(GENERATE, json={"prompt": "a"})
        assert refusal.status_code == 429 and "holds 1 requests" in refusal.json()["detail"]["msg"]
        assert await abort(here, genkey="a")
        assert (await stream).text == 'event: message\ndata: {"token":"","finish_reason":"abort"}\n\n'

    run(scenario, max_concurrency=1)


def test_aborts_that_wait_for_a_silent_ingress_are_limited_in_number_and_time(run, monkeypatch):
    monkeypatch.setattr(auth, "MAX_ABORTS", 2)
    monkeypatch.setattr(aborts, "ANSWER_SECONDS", 0.2)

    async def scenario(here, _, __, registry):
        await registry.attend("silent", encode(IngressReport("silent")))
        replies = await asyncio.gather(*(here.post(ABORT, json={"genkey": "a"}) for _ in range(3)))
        assert [reply.status_code for reply in replies] == [200, 200, 429]
        assert replies[0].json() == {"success": False} and not here.controller.latency.report.aborts
        assert (await here.post(ABORT, content=json.dumps({"genkey": "a"}) + " " * 2**14)).status_code == 413

    run(scenario)


def test_a_generation_that_waits_too_long_gets_503(run):
    async def scenario(here, _, heard, __):
        reply = await (await begin(here, heard, STREAM, genkey="a"))
        assert reply.status_code == 503 and "within 0.2 s" in reply.json()["detail"]["msg"]
        assert await heard() is Cancel and not await abort(here, genkey="a")

    run(scenario, max_waiting_time=0.2)
