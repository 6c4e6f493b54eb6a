"""/v1/responses through the split, with the real clients."""

import asyncio
import base64
import enum
import json
import os
import re
import shutil

import agents
import openai
import pydantic
import pytest
import redis
from langchain_core.messages import HumanMessage
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI
from responses_api import flat, result, without_ids
from sampling_cases import SCHEMA, TOOLS
from served import ENVIRONMENT, Served, eventually
from tiny import MARKERS

agents.set_tracing_disabled(True)
TEXT = "A prompt that is longer than two blocks, so that it goes to the prefill pool."
USER = [{"role": "user", "content": TEXT}]
BRIEF = {"seed": 1, "logit_bias": {MARKERS["<|end|>"]: 100}}
"""An answer that ends as soon as its grammar lets it."""


class Unit(enum.Enum):
    CELSIUS = "c"
    FAHRENHEIT = "f"


class Reading(pydantic.BaseModel):
    unit: Unit


def weather(unit: Unit) -> str:
    """The temperature outside."""
    return f"9 {unit.value}"


def respond(served, **body):
    return result(served.http.post("/v1/responses", json=body))


def joined(response, kind):
    return "".join(item["content"][0]["text"] for item in response["output"] if item["type"] == kind)


@pytest.mark.parametrize(
    ("request_fields", "chat_fields", "shared"),
    [
        ({"top_logprobs": 2}, {"logprobs": True, "top_logprobs": 2}, {"model": "First"}),
        ({}, {}, {"enable_thinking": True, "reasoning_max_tokens": 9}),
        ({"tools": list(map(flat, TOOLS))}, {"tools": TOOLS}, {"tool_choice": "required"}),
        (
            {"text": {"format": {"type": "json_schema", "name": "pupil", "schema": SCHEMA}}},
            {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}},
            {},
        ),
    ],
    ids=["logprobs of an adapter", "reasoning", "calls", "schema"],
)
@pytest.mark.usefixtures("one_decoder")
def test_a_response_has_the_chats_bits_streamed_or_not(featured, request_fields, chat_fields, shared):
    shared = shared | {"return_token_ids": True, "seed": 1}
    body = {"input": TEXT, "max_output_tokens": 70} | request_fields | shared
    response = respond(featured, **body)
    streamed = respond(featured, **body, stream=True)
    assert without_ids(streamed) == without_ids(response)
    assert streamed["usage"]["input_tokens_details"]["cached_tokens"]

    chat = featured.chat(USER, max_tokens=70, **chat_fields | shared)
    (choice,) = chat.choices
    assert (response["prompt_token_ids"], response["token_ids"]) == (choice.prompt_token_ids, choice.token_ids)
    assert (response["model"], response["system_fingerprint"]) == (chat.model, chat.system_fingerprint)
    assert (response["status"] == "incomplete") == (choice.finish_reason == "length")
    assert joined(response, "message") == (choice.message.content or "")
    assert joined(response, "reasoning") == (choice.message.reasoning or "")
    calls = [(item["name"], item["arguments"]) for item in response["output"] if item["type"] == "function_call"]
    assert calls == [(call.function.name, call.function.arguments) for call in choice.message.tool_calls or ()]
    if choice.logprobs:
        entries = response["output"][-1]["content"][0]["logprobs"]
        assert entries and entries == [entry.to_dict() for entry in choice.logprobs.content][: len(entries)]


@pytest.mark.usefixtures("one_decoder")
def test_a_response_counts_its_cached_tokens_streamed_or_not(featured):
    body = {"input": TEXT, "max_output_tokens": 2, "cache_salt": "a response's own"}
    usages = [respond(featured, **body, stream=stream)["usage"] for stream in (False, True, False)]
    whole_blocks = (usages[0]["input_tokens"] - 1) // 16 * 16
    assert [usage["input_tokens_details"]["cached_tokens"] for usage in usages] == [0, whole_blocks, whole_blocks]


def test_a_custom_tools_input_follows_its_pattern(featured):
    form = {"type": "grammar", "syntax": "regex", "definition": r"[ab]{3}\n\"|c{5}"}
    custom = {"type": "custom", "name": "note"}
    response = respond(featured, input=TEXT, tools=[custom | {"format": form}], tool_choice=custom, **BRIEF)
    (call,) = response["output"]
    assert re.fullmatch(form["definition"], call["input"])


def test_a_client_that_leaves_a_stream_ends_the_work(featured):
    def cancelled():
        return featured.request_log.read_text().count('"cancelled"')

    before = cancelled()
    with featured.client.responses.create(input=TEXT, stream=True, extra_body={"ignore_eos": True}) as stream:
        assert next(stream).type == "response.created"
    assert eventually(lambda: cancelled() > before) and eventually(featured.clean)


def test_the_agents_sdk_calls_a_tool_and_gives_a_typed_output(featured):
    settings = agents.ModelSettings(tool_choice="weather", extra_body=BRIEF)
    tools = [agents.function_tool(weather)]
    agent = agents.Agent("a", model=featured.model, tools=tools, model_settings=settings, output_type=Reading)

    async def scenario():
        client = openai.AsyncOpenAI(base_url=f"{featured.url}/v1", api_key=featured.client.api_key, max_retries=0)
        config = agents.RunConfig(model_provider=agents.OpenAIProvider(openai_client=client))
        whole = await agents.Runner.run(agent, TEXT, run_config=config)
        streamed = agents.Runner.run_streamed(agent, TEXT, run_config=config)
        assert "tool_output" in [getattr(event, "name", None) async for event in streamed.stream_events()]
        assert isinstance(whole.final_output, Reading) and streamed.final_output == whole.final_output

    asyncio.run(scenario())


def test_langchain_gets_the_same_answers_in_both_modes(featured):
    def converse(use_responses_api):
        model = ChatOpenAI(
            model=featured.model,
            base_url=f"{featured.url}/v1",
            api_key=featured.client.api_key,
            use_responses_api=use_responses_api,
            max_tokens=90,
            extra_body={"seed": 1},
        )
        function = tool(weather)
        messages = [HumanMessage(TEXT)]
        messages.append(model.bind_tools([function], tool_choice="weather", strict=True).invoke(messages))
        messages += map(function.invoke, messages[-1].tool_calls)
        return messages[-1].text, "".join(chunk.text for chunk in model.bind_tools([function]).stream(messages))

    output, answer = converse(True)
    assert (output, answer) == converse(False) and output in ("9 c", "9 f") and answer


@pytest.mark.slow
def test_a_stored_conversation_goes_on_at_once_on_either_ingress(two_of_each):
    """Each turn is sent on a new connection, as soon as the last has its final event."""
    options = {"model": two_of_each.model, "max_output_tokens": 3, "extra_body": {"seed": 1, "return_token_ids": True}}
    responses = two_of_each.client.with_options(default_headers={"connection": "close"}).responses
    messages = []
    previous = None
    for turn in range(6):
        messages.append({"role": "user", "content": f"Count to {turn}."})
        with responses.create(input=messages[-1:], previous_response_id=previous, stream=True, **options) as stream:
            response = next(event.response for event in stream if event.type.endswith(("completed", "incomplete")))
        previous = response.id
        messages.append({"role": "assistant", "content": response.output_text})
    (choice,) = two_of_each.chat(messages[:-1], max_tokens=3, **options["extra_body"]).choices
    assert (response.prompt_token_ids, response.token_ids) == (choice.prompt_token_ids, choice.token_ids)
    assert responses.retrieve(previous).output == response.output
    assert len(list(responses.input_items.list(previous, limit=4))) == 11

    bodies = redis.Redis.from_url(two_of_each.redis).keys("*:responses:body:*")
    responses.delete(previous)
    assert len(redis.Redis.from_url(two_of_each.redis).keys("*:responses:body:*")) == len(bodies) - 1
    with pytest.raises(openai.NotFoundError):
        responses.retrieve(previous)


@pytest.mark.slow
def test_without_redis_more_is_stored_than_rays_object_store_holds(checkpoints, tmp_path):
    folders = [path for path in ENVIRONMENT["PATH"].split(os.pathsep) if not shutil.which("redis-server", path=path)]
    (tmp_path / "bash").symlink_to(shutil.which("bash"))
    environment = ENVIRONMENT | {"PATH": os.pathsep.join([*folders, str(tmp_path)])}
    flags = "--device", "cpu", "--prefill", 0, "--enable-responses-store", "--responses-store-mib", 100
    unseen = base64.b64encode(os.urandom(5 * 2**20)).decode()  # the template shows no reasoning
    items = [*USER, {"type": "reasoning", "content": [{"type": "reasoning_text", "text": unseen}]}, *USER]
    body = json.dumps({"input": items, "store": True, "max_output_tokens": 1})
    with Served(checkpoints.chatty(), *flags, environment=environment) as served:
        assert served.cluster()["registry"] == "memory"
        ids = [result(served.http.post("/v1/responses", content=body))["id"] for _ in range(21)]
        assert served.http.get(f"/v1/responses/{ids[0]}").status_code == 404
        following = respond(served, input="More.", previous_response_id=ids[5], max_output_tokens=1)
        assert served.client.responses.input_items.list(following["id"], order="asc").data[1].content[0].text == unseen
        assert served.http.delete(f"/v1/responses/{following['id']}").json()["deleted"]
        assert "pill" not in served.log  # Ray says so if it spills objects to the disk
