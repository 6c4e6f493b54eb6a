"""What an ingress answers before any worker is needed, in each dialect's own shape."""

import asyncio
import contextlib
import json
import re
import time

import anthropic
import httpx2
import jsonschema
import pytest
from http_ingress import app_alone, stalled_reply
from tiny import config_for

import batonserve
from batonserve.cluster.serve.drain import Drain
from batonserve.cluster.serve.stop_order import StopOrder, write_stop_order
from batonserve.router.text.preprocessor import Preprocessor

KEY = {"x-api-key": "k"}
COUNT = "/v1/messages/count_tokens"
CHAT = {"model": "default", "messages": [{"role": "user", "content": "a"}]}


def client_of(app, **options):
    return httpx2.AsyncClient(transport=httpx2.ASGITransport(app), base_url="http://localhost", **options)


@pytest.fixture(scope="module")
def app(checkpoints):
    config = config_for(checkpoints.get(), api_key="k", max_concurrency=1, allowed_origins="https://a.example")
    return app_alone(config.settings, Preprocessor(config))


@pytest.fixture
def send(app):
    async def request(method, path, headers, options):
        async with client_of(app) as client:
            return await client.request(method, path, headers=headers, **options)

    return lambda method, path, headers=KEY, **options: asyncio.run(request(method, path, headers, options))


def anthropics_error(reply):
    body = reply.json()
    assert (body["type"], body["request_id"]) == ("error", reply.headers["request-id"])
    return reply.status_code, body["error"]["type"]


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        (KEY, 200),
        ({"authorization": "Bearer k"}, 200),
        ({"authorization": "Bearer another"} | KEY, 200),
        ({"authorization": "Bearer k", "x-api-key": "another"}, 200),
        ({"x-api-key": "K"}, 401),
        ({"x-api-key": "Bearer k"}, 401),
        ({}, 401),
    ],
    ids=str,
)
def test_the_api_key_comes_in_either_header(send, headers, status):
    assert [send("POST", path, headers, json=CHAT).status_code for path in (COUNT, "/tokenize")] == [status] * 2


def test_the_version_needs_no_key(send):
    assert send("GET", "/version", {}).json() == {"version": batonserve.__version__}


@pytest.mark.parametrize(
    ("method", "path", "status", "words"),
    [
        ("POST", "/v1/audio/speech", 404, "There is no route POST /v1/audio/speech. GET /openapi.json lists"),
        ("POST", "/v1/messages/batches", 404, "There is no route POST /v1/messages/batches."),
        ("POST", "/v1/v1/messages", 404, "leave it out of the base URL"),
        ("GET", "/v1/messages", 405, "There is no route GET /v1/messages. That path takes POST."),
        ("GET", "/v1/cluster/workers/a/drain", 405, "That path takes POST, DELETE."),
    ],
)
def test_an_unknown_route_is_named(send, method, path, status, words):
    reply = send(method, path)
    assert reply.status_code == status and words in reply.json()["error"]["message"]
    assert status != 405 or f"takes {reply.headers['allow']}." in words


def test_the_page_describes_each_posts_body_and_its_own_refusal(send):
    page = send("GET", "/openapi.json").json()
    references = set(re.findall(r'"\$ref": "([^"]*)"', json.dumps(page)))
    assert references and references <= {f"#/components/schemas/{name}" for name in page["components"]["schemas"]}
    schemas = page["components"]["schemas"]
    posts = {path: each["post"] for path, each in page["paths"].items() if "requestBody" in each.get("post", {})}
    assert {"/v1/chat/completions", "/v1/messages", COUNT, "/api/v1/generate"} <= set(posts)
    assert {"max_tokens", "thinking", "temperature", "seed"} <= set(schemas["MessagesRequest"]["properties"])
    for path, post in posts.items():
        refusal = post["responses"]["default"]["content"]["application/json"]["schema"]
        for headers, status in (({}, 401), (KEY, 400)):
            reply = send("POST", path, headers, content="[")
            assert reply.status_code == status, path
            jsonschema.validate(reply.json(), refusal)


def test_a_listed_origin_may_delete_and_read_the_request_id(send):
    origin = {"origin": "https://a.example"}
    assert send("OPTIONS", "/v1/responses/a", origin | {"access-control-request-method": "DELETE"}).status_code == 200
    assert "request-id" in send("POST", COUNT, origin | KEY, json=CHAT).headers["access-control-expose-headers"]


def test_the_limits_refuse_in_anthropics_shape(app, send):
    assert anthropics_error(send("POST", "/v1/messages", {})) == (401, "authentication_error")
    assert anthropics_error(send("POST", "/v1/messages/batches")) == (404, "not_found_error")
    assert anthropics_error(send("POST", "/v1/messages", content=b" " * (2**23 + 1))) == (413, "request_too_large")

    async def one_too_many():
        begun = asyncio.Event()

        async def endless():
            begun.set()
            yield await asyncio.Future()

        async with client_of(app, headers=KEY) as client:
            first = asyncio.create_task(client.post("/v1/messages", content=endless()))
            await begun.wait()
            reply = await client.post("/v1/messages", json=CHAT)
            assert (await client.get("/v1/responses/a")).status_code == 429
            first.cancel()
        return reply

    reply = asyncio.run(one_too_many())
    assert (anthropics_error(reply), reply.headers["retry-after"]) == ((429, "rate_limit_error"), "1")


@pytest.mark.parametrize(("begun", "status"), [(True, 200), (False, 503)])
def test_anthropics_sdk_raises_when_a_drain_ends_its_stream(tmp_path, begun, status):
    def stall():
        return contextlib.nullcontext(write_stop_order(tmp_path, StopOrder("Now.", time.monotonic())))

    async def scenario():
        http_client = client_of(Drain(tmp_path).middleware(stalled_reply(True, [{"type": "ping"}] * begun, stall)))
        async with anthropic.AsyncAnthropic(
            base_url="http://localhost", api_key="k", max_retries=0, http_client=http_client
        ) as client:
            return [event async for event in await client.messages.create(**CHAT, max_tokens=1, stream=True)]

    with pytest.raises(anthropic.APIStatusError) as caught:
        asyncio.run(scenario())
    error = anthropic.types.ErrorResponse.model_validate(caught.value.body).error
    assert (caught.value.status_code, error.type, error.message) == (status, "overloaded_error", "Now.")
    assert caught.value.request_id.startswith("req_")
