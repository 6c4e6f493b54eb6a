"""An ingress whose only worker never answers."""

import asyncio
import threading
from types import SimpleNamespace

import httpx
import pytest
from reports import report
from tiny import config_for

from batonserve.engine.cache.layout import CacheLayout
from batonserve.messages import Cancel, Ping, Resume
from batonserve.router.api import http
from batonserve.router.api.app import build_app
from batonserve.router.control.controller import Controller
from batonserve.router.control.role_assignment import Capacity
from batonserve.router.dispatch.dispatcher import Dispatcher
from batonserve.router.dispatch.fleet import Fleet
from batonserve.router.dispatch.placement import Policy
from batonserve.router.registry.memory_registry import MemoryRegistry
from batonserve.router.text.preprocessor import Preprocessor


@pytest.fixture
def run(checkpoints):
    async def serve(scenario, settings):
        engine_config, registry = config_for(checkpoints.get(), **settings), MemoryRegistry(600)
        preprocessor = Preprocessor(engine_config)
        await registry.publish(report("decode-a", patience_seconds=600), [])
        sent = asyncio.Queue()
        line = SimpleNamespace(send=lambda m: isinstance(m, Ping) or sent.put_nowait(type(m)), close=lambda: None)
        dispatcher = Dispatcher(Fleet(registry, Policy(CacheLayout(16), 1, 500)), lambda *_: line)
        controller = Controller(dispatcher, None, Capacity(), engine_config.settings)
        transport = httpx.ASGITransport(build_app(engine_config.settings, preprocessor, controller))
        async with httpx.AsyncClient(transport=transport, base_url="http://localhost") as client:
            await scenario(client, sent.get, preprocessor)
        dispatcher.close()

    return lambda scenario, **settings: asyncio.run(serve(scenario, settings))


@pytest.mark.parametrize("body", [{"stream": True}, {"n": 2}], ids=str)
def test_a_request_that_waits_too_long_gets_503_and_is_cancelled(run, body):
    async def scenario(client, heard, _):
        reply = await client.post("/v1/completions", json={"prompt": "a"} | body)
        assert (reply.status_code, reply.headers["retry-after"]) == (503, "1") and "within 0.3 s" in reply.text
        assert [await heard(), await heard()] == [Resume, Cancel]

    run(scenario, max_waiting_time=0.3)


def test_one_request_too_many_gets_429_until_another_leaves(run):
    async def scenario(client, heard, _):
        first = asyncio.create_task(client.post("/v1/completions", json={"prompt": "a"}))
        await heard()
        reply = await client.post("/tokenize", json={"prompt": "a"})
        assert (reply.status_code, reply.headers["retry-after"]) == (429, "1")
        assert (await client.get("/v1/models")).status_code == 200
        first.cancel()
        assert await heard() is Cancel
        assert (await client.post("/tokenize", json={"prompt": "a"})).status_code == 200

    run(scenario, max_concurrency=1)


def test_a_body_that_never_ends_or_has_no_stated_length(run, monkeypatch):
    async def body(blocks):
        for _ in range(blocks):
            yield b" " * 2**20
        await asyncio.Event().wait()

    async def scenario(client, *_):
        assert (await client.post("/v1/completions", content=body(9))).status_code == 413
        monkeypatch.setattr(http, "BODY_SECONDS", 0.1)
        assert (await client.post("/v1/completions", content=body(1))).status_code == 408

    run(scenario)


def test_huge_prompts_hold_up_no_small_one(run):
    async def scenario(client, _, preprocessor):
        encode, released = preprocessor.tokenizer.encode, threading.Event()
        preprocessor.tokenizer.encode = lambda text, special: (
            encode(text, special) if text == "a" or released.wait() else []
        )
        body = {"prompt": "b" * 2**17}
        huge = asyncio.gather(*(client.post("/tokenize", json=body) for _ in range(40)))
        await asyncio.sleep(0.2)
        try:
            assert (await client.post("/tokenize", json={"prompt": "a"})).json()["tokens"] == [97]
        finally:
            released.set()
        assert {reply.json()["count"] for reply in await huge} == {2**17}

    run(scenario)


@pytest.mark.parametrize(
    ("settings", "headers", "code"),
    [
        ({}, {"origin": "https://evil.example"}, "origin_not_allowed"),
        ({}, {"origin": "null"}, "origin_not_allowed"),
        ({}, {"origin": "http://localhost:3000"}, "origin_not_allowed"),
        ({}, {"host": "evil.example:8000", "origin": "http://evil.example:8000"}, "host_not_allowed"),
        ({}, {"host": "localhost.evil.example"}, "host_not_allowed"),
        ({"host": "0.0.0.0"}, {"host": "gpu-1", "origin": "https://evil.example"}, "origin_not_allowed"),
        ({}, {"host": "[::1]:8000", "origin": "http://[::1]:8000"}, None),
        ({"host": "0.0.0.0"}, {"host": "gpu-1"}, None),
        ({"allowed_origins": "https://llm.example"}, {"host": "llm.example", "origin": "https://llm.example"}, None),
        ({"allowed_origins": "*"}, {"origin": "https://any.example"}, None),
        ({"api_key": "k"}, {"host": "llm.example", "authorization": "Bearer k"}, None),
    ],
)
def test_a_web_page_reaches_only_a_server_that_allows_it(run, settings, headers, code):
    async def scenario(client, *_):
        sent = headers | {"content-type": "text/plain"}
        replies = [await client.post("/tokenize", content='{"prompt": "a"}', headers=sent)]
        replies += [await client.get(path, headers=sent) for path in ("/v1/models", "/api/v1/model")]
        found = {(reply.status_code, reply.json().get("error", {}).get("code")) for reply in replies}
        assert found == {(403 if code else 200, code)}

    run(scenario, **settings)
