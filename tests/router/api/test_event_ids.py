"""A stream of any dialect goes on from any of its events, on another ingress."""

import itertools
import json
import random
import re
import time

import pytest
from http_ingress import sse

from batonserve.errors import RequestError

CALL = '<tool_call>\n{"name": "add", "arguments": {"a": 1}}\n</tool_call>'
ANSWER = f"<think>\nHm, é.\n</think>\n\nSo{CALL}\n{CALL}"
USER = [{"role": "user", "content": "Hi"}]
ADD = {"name": "add", "parameters": {"type": "object"}}
CHAT = {"messages": USER, "tools": [{"type": "function", "function": ADD}], "stream_options": {"include_usage": True}}
BODIES = {
    "/v1/chat/completions": CHAT | {"stream": True, "logprobs": True},
    "/v1/completions": {"prompt": "Hi", "max_tokens": 20, "stream": True},
    "/v1/responses": {"input": "Hi", "tools": [{"type": "function"} | ADD], "stream": True},
    "/v1/messages": {
        "messages": USER,
        "max_tokens": 200,
        "tools": [{"name": "add", "input_schema": {"type": "object"}}],
        "stream": True,
    },
    "/api/extra/generate/stream": {"prompt": "Hi", "max_length": 20},
}
PATH = "/v1/chat/completions"
dialects = pytest.mark.parametrize("path", BODIES)


async def post(ingress, path, last=None, answers=(ANSWER,), **changes):
    ingress.script = list(answers)
    headers = {} if last is None else {"last-event-id": last}
    return await ingress.http.post(path, json=BODIES[path] | changes, headers=headers)


async def events(*arguments, **options):
    reply = await post(*arguments, **options)
    assert reply.status_code == 200, reply.text
    return sse(re.sub(r'"completed_at":\d+', '"completed_at":0', reply.text))


def failure(reply):
    return reply.status_code, reply.json()["error"]["message"]


@dialects
def test_the_rest_is_the_same_after_any_event_however_tokens_come_together(scripted, path, monkeypatch):
    async def scenario(first, second):
        whole = await events(first, path)
        assert len(dict(whole)) == len(whole) > 15
        pick, later = random.Random(0), time.time() + 86400
        monkeypatch.setattr(time, "time", lambda: later)
        second.cuts = (pick.choice([1, 2, 7, 100]) for _ in itertools.count())
        for place in {*range(4), *range(4, len(whole), 7), *range(len(whole) - 4, len(whole))}:
            assert await events(second, path, whole[place][0]) == whole[place + 1 :]
        assert {record.params.seed for record in second.records} == {first.records[0].params.seed}
        await events(second, path, "")
        assert second.records[-1].params.seed != first.records[0].params.seed

    scripted(scenario, {}, {})


@dialects
def test_an_error_keeps_the_id_before_it_and_a_lasting_one_becomes_a_status(scripted, path):
    broken = [(ANSWER[:14], RequestError("Gone.", status=503))]

    async def scenario(ingress):
        cut = await events(ingress, path, answers=broken)
        good = [event for event in cut if "Gone." not in event[1]]
        assert len(good) < len(cut) and cut[-1][0] == good[-1][0]
        assert failure(await post(ingress, path, cut[-1][0], broken)) == (503, "Gone.")
        assert good[1:] + await events(ingress, path, cut[-1][0]) == await events(ingress, path, good[0][0])

    scripted(scenario)


def test_answers_that_interleave_otherwise_each_go_on_from_their_own_place(scripted):
    def by_choice(stream):
        chunks = [json.loads(data.removeprefix("data: ")) for _, data in stream[:-1]]
        return sorted(chunks, key=lambda chunk: chunk["choices"][0]["index"] if chunk["choices"] else 3)

    async def scenario(ingress):
        options = {"answers": [ANSWER, "Short.", ANSWER], "n": 3}
        whole = await events(ingress, PATH, **options)
        ingress.cuts = itertools.cycle([50, 1, 2])
        for place in (0, 5, 40, len(whole) - 3):
            rest = await events(ingress, PATH, whole[place][0], **options)
            assert by_choice(whole[: place + 1] + rest) == by_choice(whole)
            more = await events(ingress, PATH, rest[0][0], **options)
            assert by_choice(whole[: place + 1] + rest[:1] + more) == by_choice(whole)
        assert len(set(re.findall(r"call_\w+", str(whole)))) == 4

    scripted(scenario)


def test_what_cannot_be_continued_is_refused_with_its_cause(scripted):
    async def scenario(ingress, limited):
        last = (await events(ingress, PATH))[12][0]
        _, head, checksum, *_ = last.split(".")
        for reply, status, cause in [
            (await post(ingress, PATH, last, temperature=0.5), 409, "the body, the route or the API key"),
            (await post(ingress, "/v1/completions", last), 409, "the body, the route or the API key"),
            (await post(ingress, PATH, last, [ANSWER.replace("Hm", "Ah")]), 409, "other events"),
            (await post(ingress, PATH, last, ["No."]), 409, "has ended before"),
            (await post(ingress, PATH, f"1.{head}.{checksum}.999999999.0"), 409, "has ended before"),
            (await post(ingress, PATH, f"{last}.0"), 409, "cannot be continued"),
            (await post(ingress, PATH, f"2{last[1:]}"), 409, "version 2"),
            (await post(ingress, PATH, "17"), 400, "not the id"),
            (await post(ingress, PATH, last + ".1" * 300), 400, "not the id"),
            (await post(ingress, PATH, last, stream=False, stream_options=None), 400, "asks for none"),
        ]:
            assert failure(reply)[0] == status and cause in failure(reply)[1]
        assert "id: " not in (await post(limited, PATH)).text.replace('"id":', "")

    scripted(scenario, {}, {"event_ids": False})


def test_a_chosen_id_cannot_take_the_place_of_another_stored_response(scripted):
    async def scenario(ingress):
        whole = await events(ingress, "/v1/responses")
        (name,) = set(re.findall(r"resp_\w+", str(whole)))
        assert (await ingress.http.delete(f"/v1/responses/{name}")).status_code == 200
        assert (await post(ingress, "/v1/responses", whole[3][0], input="Other")).status_code == 409
        assert (await ingress.http.get(f"/v1/responses/{name}")).status_code == 404
        await events(ingress, "/v1/responses", whole[3][0])
        assert (await ingress.http.get(f"/v1/responses/{name}")).json()["status"] == "completed"

    scripted(scenario, {"enable_responses_store": True})
