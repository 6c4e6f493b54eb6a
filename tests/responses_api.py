"""Checks replies of /v1/responses against the `openai` SDK's own types, and a stream against itself."""

import json

import pydantic
from openai.types.responses import Response, ResponseStreamEvent

_EVENT = pydantic.TypeAdapter(ResponseStreamEvent)
_OURS = {"seed", "store", "system_fingerprint", "stop_reason", "token_ids", "prompt_token_ids"}
_TEXT_FIELDS = {"function_call": "arguments", "custom_tool_call": "input"}


def checked(response):
    parsed = Response.model_validate(response, strict=True)
    assert set(parsed.model_extra) <= _OURS
    assert all(set(item.model_extra) <= {"status"} for item in parsed.output)  # which a listed custom call must have
    return response


def read_events(body):
    events = []
    for block in body.removesuffix("\n\n").split("\n\n"):
        _id, name, data = block.split("\n")
        events.append(json.loads(data.removeprefix("data: ")))
        assert name == f"event: {events[-1]['type']}"
        _EVENT.validate_python(events[-1], strict=True)
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    return events


def follow(body):
    """The response with which a stream ends. Its items must be those that the events built, one after another."""
    created, in_progress, *events, last = read_events(body)
    assert (created["type"], in_progress["type"]) == ("response.created", "response.in_progress")
    assert (created["response"]["output"], created["response"]["id"]) == ([], last["response"]["id"])
    items = []
    while events:
        end = [event["type"] for event in events].index("response.output_item.done")
        items.append(_follow_item(events[: end + 1], len(items)))
        del events[: end + 1]
    assert last["type"] == f"response.{last['response']['status']}" and last["response"]["output"] == items
    return checked(last["response"])


def _follow_item(events, index):
    added, *inner, done = events
    item = done["item"]
    assert (added["type"], added["item"]["status"]) == ("response.output_item.added", "in_progress")
    assert {event["output_index"] for event in events} == {index}
    assert {added["item"]["id"], *(event["item_id"] for event in inner)} == {item["id"]}
    field = _TEXT_FIELDS.get(item["type"], "text")
    holder = item
    if field == "text":
        opened, *inner, closed = inner
        (holder,) = item["content"]
        assert (added["item"]["content"], opened["part"]["text"], closed["part"]) == ([], "", holder)
    *deltas, whole = inner
    assert "".join(delta["delta"] for delta in deltas) == whole[field] == holder[field]
    if item["type"] == "message":
        assert [entry for delta in deltas for entry in delta["logprobs"]] == whole["logprobs"] == holder["logprobs"]
    return item


def result(reply):
    """The response in an HTTP reply, streamed or not."""
    assert reply.status_code == 200, reply.text
    return follow(reply.text) if "event-stream" in reply.headers["content-type"] else checked(reply.json())


def without_ids(response):
    return [
        {name: value for name, value in item.items() if name not in ("id", "call_id")} for item in response["output"]
    ]


def flat(tool):
    """A chat's tool, as this API declares it."""
    return {"type": "function", **tool["function"]}
