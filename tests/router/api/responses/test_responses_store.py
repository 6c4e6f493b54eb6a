"""Stored responses, through ingresses that share a registry."""

import asyncio
import json
import os
import zlib

import openai
import pytest
from openai.types.responses.response_item_list import ResponseItemList
from pydantic import SecretStr
from responses_api import checked, flat, read_events
from sampling_cases import TOOLS

from batonserve.errors import RequestError
from batonserve.router.api.responses import history, store
from batonserve.router.registry.interface import RegistryError
from batonserve.router.registry.memory_registry import MemoryRegistry

ON = {"enable_responses_store": True}
USER = {"role": "user", "content": "Hi"}
OFFERED = {"tools": [flat(TOOLS[0]), {"type": "custom", "name": "patch"}], "seed": 1}
ANSWER = (
    '<think>\nHm\n</think>\n\nSo\n<tool_call>\n{"name": "weather", "arguments": {"unit": "c"}}\n</tool_call>\n'
    '<tool_call>\n{"name": "patch", "arguments": {"input": "a"}}\n</tool_call>'
)


def outputs(response):
    calls = [item for item in response["output"] if "call_id" in item]
    return [{"type": f"{call['type']}_output", "call_id": call["call_id"], "output": "9"} for call in calls]


def references(response):
    return [{"type": "item_reference", "id": item["id"]} for item in response["output"]]


def test_every_way_to_give_a_history_gives_one_record(scripted):
    async def scenario(one, other):
        whole, referring, previous, new = [], [], None, [USER]
        for turn in range(3):
            fields = OFFERED | {"instructions": f"Turn {turn}.", "stream": turn == 1}
            response = await one.respond(ANSWER, input=new, previous_response_id=previous, **fields)
            await other.respond(input=whole + new, **fields)
            await other.respond(input=referring + new, **fields)
            assert other.records[-2:] == [one.records[-1]] * 2 and one.prompt.count("Turn ") == 1
            assert (response["store"], response["previous_response_id"]) == (True, previous)
            whole += new + response["output"]
            referring += new + references(response)
            previous, new = response["id"], outputs(response)
            one, other = other, one

    scripted(scenario, ON, ON)


def test_get_list_and_delete(scripted):
    async def scenario(one, other):
        twins = [USER | {"id": "same"}, USER | {"id": "same"}]
        first = await one.respond(ANSWER, input=twins, stream=True, **OFFERED)
        assert checked((await other.http.get(f"/v1/responses/{first['id']}")).json()) == first
        second = await one.respond(input=outputs(first), previous_response_id=first["id"], top_logprobs=1)
        assert (await other.client.responses.retrieve(second["id"])).output[0].content[0].logprobs == []

        await other.client.responses.delete(first["id"])
        for call in (one.client.responses.retrieve, one.client.responses.delete, one.client.responses.input_items.list):
            with pytest.raises(openai.NotFoundError, match="kept for 86400 s and among the latest 256 MiB"):
                await call(first["id"])
        assert (await one.refusal(previous_response_id=first["id"]))["code"] == "previous_response_not_found"
        assert (await one.refusal(input=references(first)))["code"] == "item_not_found"

        path = f"/v1/responses/{second['id']}"
        page = ResponseItemList.model_validate((await other.http.get(f"{path}/input_items")).json(), strict=True)
        paged = [item.id async for item in other.client.responses.input_items.list(second["id"], limit=3, order="asc")]
        assert paged == [item.id for item in reversed(page.data)] and len(set(paged)) == 8
        assert paged[2:6] == [item["id"] for item in first["output"]]
        await one.respond(input=[{"id": paged[-1]}])
        assert "<tool_response>\n9" in one.prompt
        queries = "?stream=true", "?include[]=message.output_text.logprobs"
        for query in (*queries, "/input_items?limit=0", "/input_items?order=up", "/input_items?after=none"):
            assert (await other.http.get(path + query)).status_code == 400

    scripted(scenario, ON, ON)


def test_nothing_is_kept_unless_the_operator_and_the_client_want_it(scripted):
    registry = MemoryRegistry(600)

    async def scenario(off, on):
        for ingress, asked in ((off, True), (off, None), (on, False)):
            response = await ingress.respond(input="Hi", store=asked)
            assert response["store"] is False
        await on.post(("ab", RequestError("Lost.", status=503)), input="Hi", stream=True)
        assert not registry._responses
        for method in ("GET", "DELETE"):
            reply = await off.http.request(method, f"/v1/responses/{response['id']}")
            assert reply.status_code == 404 and "--enable-responses-store" in reply.text

    scripted(scenario, {}, ON, registry=registry)


def test_a_response_is_only_for_the_key_that_made_it(scripted):
    registry = MemoryRegistry(600)

    async def scenario(maker, restarted, *others):
        response = await maker.respond(input="Hi")
        for other in others:
            for method in ("GET", "DELETE"):
                assert (await other.http.request(method, f"/v1/responses/{response['id']}")).status_code == 404
            await other.refusal(previous_response_id=response["id"])
            await other.refusal(input=references(response))
        path = f"/v1/responses/{response['id']}"
        assert (await maker.http.get(path, headers={"authorization": "Bearer second-key"})).status_code == 401
        assert (await restarted.http.get(path)).json() == response
        ((name, entry),) = registry._responses.items()
        assert "first-key" not in name + zlib.decompress(entry.value[5:]).decode()

    keys = [ON | {"api_key": (SecretStr(key),)} for key in ("first-key", "first-key", "second-key")]
    scripted(scenario, *keys, ON, registry=registry)


def test_format_1_stays_readable_and_a_later_one_is_named(scripted):
    registry = MemoryRegistry(600)
    response_id = "resp_" + "0" * 32
    asked = {"type": "message", "id": "a", "role": "user", "content": [{"type": "input_text", "text": "Who?"}]}
    told = {"type": "message", "id": "b", "role": "assistant", "content": [{"type": "output_text", "text": "Me."}]}
    text = json.dumps({"response": {"id": response_id, "output": [told]}, "input_items": [asked]}).encode()

    async def scenario(ingress):
        async def put(version):
            data = version + len(text).to_bytes(4) + zlib.compress(text)
            await registry.put_response("56c454bafa24ce789d5582be58fe653c", data, 600, 2**20)

        await put(b"\1")
        await ingress.respond(input="Why?", previous_response_id=response_id)
        assert ingress.prompt.index("Who?") < ingress.prompt.index("Me.") < ingress.prompt.index("Why?")
        await put(b"\2")
        assert "format 2" in (await ingress.refusal(409, previous_response_id=response_id))["message"]

    scripted(scenario, ON | {"api_key": (SecretStr("a key"),)}, registry=registry)


def test_the_limits_of_age_and_size(scripted, monkeypatch):
    now = [0]
    registry = MemoryRegistry(600, lambda: now[0])

    async def scenario(ingress):
        first = await ingress.respond(ANSWER, input="Hi", **OFFERED)
        following = {"input": "Hi", "previous_response_id": first["id"]}
        noise = {str(key): os.urandom(256).hex() for key in range(16)}
        assert (await ingress.respond(input="Hi", metadata=noise))["store"] is False
        assert "--responses-store-mib" in (await ingress.refusal(input="Hi", metadata=noise, store=True))["message"]
        assert "twice" in (await ingress.refusal(input=references(first) * 2))["message"]
        for module, limit, status, body, words in (
            (history, "MAX_BODY_BYTES", 413, following, "larger than a body"),
            (history, "MAX_ITEMS", 400, following, "has 6 items"),
            (history, "MAX_READ_BYTES", 400, {"input": references(first)}, "Send the items in full"),
            (store, "MAX_RESPONSE_BYTES", 400, following, "Set store to false"),
        ):
            with monkeypatch.context() as patch:
                patch.setattr(module, limit, 5)
                assert words in (await ingress.refusal(status, **body))["message"]
        now[0] = 59
        await ingress.respond(**following)
        now[0] = 60
        assert "kept for 60 s" in (await ingress.refusal(**following))["message"]

    scripted(scenario, ON | {"responses_store_mib": 0.004, "responses_store_seconds": 60}, registry=registry)


def test_the_last_event_waits_until_the_response_is_stored(scripted):
    class Slow(MemoryRegistry):
        async def put_response(self, *arguments):
            for _ in range(100):
                await asyncio.sleep(0)
            kept = await super().put_response(*arguments)
            happened.append("stored")
            return kept

    async def scenario(ingress):
        transport = ingress.http._transport
        app = transport.app

        async def watched(scope, receive, send):
            async def note(message):
                if b"response.completed" in message.get("body", b""):
                    happened.append("completed")
                await send(message)

            await app(scope, receive, note)

        transport.app = watched
        await ingress.respond(input="Hi", stream=True)
        assert happened == ["stored", "completed"]

    happened = []
    scripted(scenario, ON, registry=Slow(600))


def test_a_registry_that_is_away_fails_only_those_that_rely_on_it(scripted):
    async def away(*_):
        raise RegistryError("no answer within 5 s")

    async def scenario(ingress):
        response = await ingress.respond(input="Hi")
        registry.put_response = away
        assert (await ingress.respond(input="Hi", stream=True))["store"] is False
        await ingress.refusal(503, input="Hi", previous_response_id=response["id"])
        *_, error, last = read_events((await ingress.post(input="Hi", store=True, stream=True)).text)
        assert (error["code"], last["type"]) == ("responses_store_unavailable", "response.failed")

        registry.get_response = registry.delete_response = away
        generated = len(ingress.records)
        error = await ingress.refusal(503, input="Hi", previous_response_id=response["id"])
        assert "no answer within 5 s" in error["message"] and len(ingress.records) == generated
        for method in ("GET", "DELETE"):
            assert (await ingress.http.request(method, f"/v1/responses/{response['id']}")).status_code == 503

    registry = MemoryRegistry(600)
    scripted(scenario, ON, registry=registry)
