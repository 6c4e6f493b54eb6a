"""Anthropic's Messages API, through the split, with its own SDK and LangChain."""

import json

import anthropic
import jsonschema
import pydantic
import pytest
from anthropic import types
from sampling_cases import SCHEMA, TOOLS
from served import eventually
from tiny import MARKERS

TEXT = "A prompt that is longer than two blocks, so that it goes to the prefill pool."
USER = [{"role": "user", "content": TEXT}]
END = MARKERS["<|end|>"]
OURS = [
    {"input_schema" if name == "parameters" else name: value for name, value in tool["function"].items()}
    for tool in TOOLS
]
OFF = {"type": "disabled"}
MANY_CALLS = {"min_tokens": 120, "logit_bias": {END: 100}}
EVENT = pydantic.TypeAdapter(types.RawMessageStreamEvent)


@pytest.fixture(scope="module")
def client(featured):
    with anthropic.Anthropic(
        base_url=featured.url, api_key=featured.client.api_key, max_retries=0, timeout=300
    ) as made:
        yield made


def arguments(extras=None, **fields):
    extra_body = {"seed": 1, "return_token_ids": True} | (extras or {})
    return {"model": "default", "max_tokens": 300, "messages": USER, "extra_body": extra_body} | fields


def create(client, extras=None, **fields):
    """Unlike the SDK's own lenient reading, this checks every field against its types."""
    reply = client.messages.with_raw_response.create(**arguments(extras, **fields))
    assert reply.request_id.startswith("req_")
    return types.Message.model_validate_json(reply.http_response.read(), strict=True)


def stream(client, extras=None, **fields):
    with client.messages.stream(**arguments(extras, **fields)) as events:
        assert events.request_id.startswith("req_")
        return events.get_final_message()


def outcome(message):
    blocks = [block.model_dump(exclude={"id"}, exclude_none=True) for block in message.content]
    return blocks, message.stop_reason, message.stop_sequence, message.usage.output_tokens, message.seed


def prompt_tokens(usage):
    return usage.input_tokens + usage.cache_creation_input_tokens + usage.cache_read_input_tokens


@pytest.mark.parametrize(
    ("fields", "extras", "chat", "kinds", "stop_reason"),
    [
        ({"max_tokens": 30}, {"temperature": 1.3, "top_k": 9, "ignore_eos": True}, {}, ["text"], "max_tokens"),
        ({}, {"min_tokens": 9, "logit_bias": {END: 100}}, {}, ["text"], "end_turn"),
        ({"stop_sequences": ["aa"]}, {"guided_regex": "bcaad"}, {"stop": ["aa"]}, ["text"], "stop_sequence"),
        (
            {"thinking": {"type": "enabled", "budget_tokens": 15}, "output_format": SCHEMA},
            {},
            {"enable_thinking": True, "reasoning_max_tokens": 15, "guided_json": SCHEMA},
            ["thinking", "text"],
            "end_turn",
        ),
        (
            {"thinking": {"type": "adaptive"}, "tools": OURS, "tool_choice": {"type": "tool", "name": "grade"}},
            {"reasoning_max_tokens": 9},
            {"enable_thinking": True, "tools": TOOLS, "tool_choice": {"function": {"name": "grade"}}},
            ["thinking", "tool_use"],
            "tool_use",
        ),
        (
            {"thinking": OFF, "tools": OURS, "tool_choice": {"type": "any", "disable_parallel_tool_use": True}},
            MANY_CALLS,
            {"enable_thinking": False, "tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False},
            ["tool_use"],
            "tool_use",
        ),
        (
            {"messages": [*USER, {"role": "assistant", "content": "It is"}], "max_tokens": 9},
            {"ignore_eos": True},
            {"continue_final_message": True},
            ["text"],
            "max_tokens",
        ),
    ],
    ids=["sampled", "ended", "stopped", "thinking and a schema", "a chosen tool", "one call", "prefilled"],
)
def test_a_message_has_the_chats_tokens_streamed_or_not(featured, client, fields, extras, chat, kinds, stop_reason):
    fields = dict(fields)
    if "output_format" in fields:
        fields["output_config"] = {"format": {"type": "json_schema", "schema": fields.pop("output_format")}}
    message = create(client, extras, **fields)
    options = {"seed": 1, "return_token_ids": True, "max_tokens": fields.get("max_tokens", 300)} | extras | chat
    completion = featured.chat(fields.get("messages", USER), **options)
    choice = completion.choices[0]
    assert (message.prompt_token_ids, message.token_ids) == (choice.prompt_token_ids, choice.token_ids)
    assert ([block.type for block in message.content], message.stop_reason) == (kinds, stop_reason)
    assert message.stop_sequence == (choice.stop_reason if stop_reason == "stop_sequence" else None)

    found = {block.type: block for block in message.content}
    assert getattr(found.get("text"), "text", None) == choice.message.content
    assert getattr(found.get("thinking"), "thinking", None) == choice.message.reasoning
    calls = [(call.function.name, json.loads(call.function.arguments)) for call in choice.message.tool_calls or ()]
    assert [(block.name, block.input) for block in message.content if block.type == "tool_use"] == calls

    usage, theirs = message.usage, completion.usage
    assert (prompt_tokens(usage), usage.output_tokens) == (theirs.prompt_tokens, theirs.completion_tokens)
    assert usage.output_tokens_details.thinking_tokens == theirs.completion_tokens_details.reasoning_tokens
    counted = {name: value for name, value in fields.items() if name not in ("max_tokens", "stop_sequences")}
    assert (
        client.messages.count_tokens(**{"model": "", "messages": USER} | counted).input_tokens == theirs.prompt_tokens
    )
    assert outcome(stream(client, extras, **fields)) == outcome(message)


def test_the_events_are_anthropics(featured):
    body = {"messages": USER, "max_tokens": 300, "stream": True, "seed": 1, "max_streaming_response_tokens": 1}
    body |= {"thinking": {"type": "enabled", "budget_tokens": 9}, "tools": OURS, "tool_choice": {"type": "any"}}
    reply = featured.http.post("/v1/messages", json=body | MANY_CALLS)
    assert reply.headers["content-type"].startswith("text/event-stream") and reply.text.endswith("\n\n")
    names = []
    for event in reply.text.split("\n\n")[:-1]:
        _id, name, data = (line.split(": ", 1)[1] for line in event.split("\n"))
        if name != "ping":
            assert EVENT.validate_json(data, strict=True).type == name
        if name not in ("ping", *names[-1:]):
            names.append(name)
    block = ["content_block_start", "content_block_delta", "content_block_stop"]
    blocks = names.count("content_block_start")
    assert blocks > 2 and names == ["message_start", *block * blocks, "message_delta", "message_stop"]


@pytest.mark.usefixtures("one_decoder")
def test_a_tool_loop_as_claude_code_sends_it_reuses_its_prefix(featured, client):
    def ask(turn, messages):
        system = [
            {"type": "text", "text": f"x-anthropic-billing-header: cc_version=2.1.150; cch={turn};"},
            {"type": "text", "text": "You are a coding agent.", "cache_control": {"type": "ephemeral", "ttl": "1h"}},
        ]
        fields = {
            "system": system,
            "messages": messages,
            "max_tokens": 32000,
            "tools": OURS,
            "tool_choice": {"type": "tool", "name": "weather"},
            "thinking": {"type": "enabled", "budget_tokens": 5, "display": "omitted"},
            "output_config": {"effort": "high"},
            "metadata": {"user_id": json.dumps({"session_id": str(turn)})},
            "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
            "extra_query": {"beta": "true"},
            "betas": ["claude-code-20250219", "context-management-2025-06-27"],
        }
        with client.beta.messages.stream(**arguments({"cache_salt": "an agent"}, **fields)) as events:
            return events.get_final_message()

    messages = list(USER)
    before = 0
    for turn in range(3):
        reply = ask(turn, messages)
        thinking, call = reply.content
        assert (thinking.thinking, call.name, reply.stop_reason) == ("", "weather", "tool_use")
        assert before - 32 <= reply.usage.cache_read_input_tokens <= before + 32 * turn
        assert prompt_tokens(reply.usage) == len(reply.prompt_token_ids) > before
        before = len(reply.prompt_token_ids)
        messages += [
            {"role": "assistant", "content": reply.content},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": call.id, "content": "sunny"}]},
            {"role": "system", "content": f"{9 - turn} turns are left."},
        ]
    rendered = featured.http.post("/detokenize", json={"tokens": reply.prompt_token_ids}).json()["prompt"]
    assert "tool: sunnysystem: 8 turns are left." in rendered and "billing" not in rendered


def test_a_call_that_is_cut_short_parses_and_can_be_sent_back(client):
    fields = {"thinking": OFF, "tools": OURS, "tool_choice": {"type": "tool", "name": "grade"}}
    whole = create(client, **fields)
    jsonschema.validate(whole.content[0].input, SCHEMA)
    fields["max_tokens"] = whole.usage.output_tokens - 4
    cut = create(client, **fields)
    (call,) = cut.content
    assert (cut.stop_reason, call.input) == ("max_tokens", {"name": whole.content[0].input["name"]})
    assert outcome(stream(client, **fields)) == outcome(cut)
    result = {"type": "tool_result", "tool_use_id": call.id, "content": "scores is missing", "is_error": True}
    history = [*USER, cut.to_param(), {"role": "user", "content": [result]}]
    assert create(client, tools=OURS, messages=history, max_tokens=1).usage.output_tokens == 1


def test_the_end_of_the_context_and_a_prompt_past_it(client):
    extras = {"ignore_eos": True}
    full = create(client, extras, messages=[{"role": "user", "content": "a" * 2020}], max_tokens=64000)
    assert full.stop_reason == "model_context_window_exceeded"
    assert prompt_tokens(full.usage) + full.usage.output_tokens == 2048
    too_long = [{"role": "user", "content": "a" * 3000}]
    with pytest.raises(anthropic.BadRequestError, match=r"prompt is too long: 30\d\d tokens > 2047 maximum"):
        create(client, messages=too_long)
    assert client.messages.count_tokens(model="default", messages=too_long).input_tokens > 3000


@pytest.mark.usefixtures("one_decoder")
def test_no_tokens_only_warms_the_cache_and_a_reply_tells_its_seed(client):
    extras = {"cache_salt": "warmed", "seed": None}
    warming = create(client, extras, max_tokens=0)
    assert outcome(warming)[:4] == ([], "max_tokens", None, 0) and not warming.usage.cache_read_input_tokens
    first = create(client, extras, max_tokens=9)
    assert first.usage.cache_read_input_tokens == (len(first.prompt_token_ids) - 1) // 16 * 16
    assert create(client, {"seed": first.seed}, max_tokens=9).token_ids == first.token_ids


def test_the_sdks_own_parsing_and_an_adapter(featured, client):
    class Verdict(pydantic.BaseModel):
        guilty: bool

    assert isinstance(client.messages.parse(**arguments(thinking=OFF), output_format=Verdict).parsed_output, Verdict)
    adapted = create(client, model="First", max_tokens=9)
    assert adapted.model == "First" and adapted.token_ids != create(client, max_tokens=9).token_ids


def test_each_sdk_gets_its_own_list_of_models(featured, client):
    names = [model.id for model in featured.client.models.list()]
    listed = client.models.with_raw_response.list().http_response.json()["data"]
    assert [types.ModelInfo.model_validate(model).id for model in listed] == names
    assert [model.id for model in client.models.list()] == names and "First" in names
    assert client.models.retrieve("First").max_input_tokens == 2047
    with pytest.raises(anthropic.NotFoundError) as caught:
        client.models.retrieve("another")
    assert caught.value.body["type"] == "error"


@pytest.mark.parametrize(
    ("fields", "kind", "words"),
    [
        ({"model": "claude-haiku-4-5"}, anthropic.NotFoundError, "is not served here"),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, anthropic.BadRequestError, "Server tools"),
        (
            {"output_config": {"format": {"type": "json_schema", "schema": {"type": "x"}}}},
            anthropic.BadRequestError,
            "output_config.format",
        ),
        ({"extras": {"top_p": 2}}, anthropic.BadRequestError, "top_p must be"),
        ({"extra_headers": {"Authorization": "Bearer a keY"}}, anthropic.AuthenticationError, "x-api-key"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refusal_comes_before_any_stream_in_anthropics_shape(client, fields, kind, words):
    with pytest.raises(kind, match=words) as caught:
        stream(client, **fields)
    assert types.ErrorResponse.model_validate(caught.value.body, strict=True).request_id == caught.value.request_id


def test_a_client_that_leaves_cancels_its_request(featured, client):
    def cancelled():
        return featured.request_log.read_text().count('"cancelled"')

    before = cancelled()
    with client.messages.stream(**arguments({"ignore_eos": True}, max_tokens=2000)) as events:
        next(iter(events.text_stream))
    assert eventually(lambda: cancelled() > before) and eventually(featured.clean)


def test_langchain_runs_a_tool_loop_and_parses_a_schema(featured):
    from langchain_anthropic import ChatAnthropic
    from langchain_core.messages import HumanMessage, SystemMessage, ToolMessage

    class Verdict(pydantic.BaseModel):
        """Gives the verdict."""

        guilty: bool

    def chat(**options):
        own = {"base_url": featured.url, "api_key": featured.client.api_key, "max_retries": 0}
        return ChatAnthropic(model="default", model_kwargs={"extra_body": {"seed": 1}}, **own | options)

    model = chat(thinking=OFF, temperature=0.5)
    history = [SystemMessage("Be fair."), HumanMessage(TEXT)]
    bound = model.bind_tools([Verdict], tool_choice="Verdict")
    whole = bound.invoke(history)
    first, *rest = bound.stream(history)
    streamed = sum(rest, first)
    (call,) = streamed.tool_calls
    assert (call["name"], call["args"]) == ("Verdict", whole.tool_calls[0]["args"]) and Verdict(**call["args"])
    counted = model.get_num_tokens_from_messages(history, tools=[Verdict], thinking=OFF)
    assert streamed.usage_metadata["input_tokens"] == whole.usage_metadata["input_tokens"] == counted

    thinker = chat(thinking={"type": "enabled", "budget_tokens": 5}, max_tokens=20)
    history += [streamed, ToolMessage("Noted.", tool_call_id=call["id"])]
    first, *rest = thinker.stream(history)
    thought = sum(rest, first)
    assert [block["type"] for block in thought.content] == ["thinking", "text"]
    assert thinker.invoke([*history, thought, HumanMessage("Go on.")]).usage_metadata["output_tokens"]
    assert isinstance(model.with_structured_output(Verdict, method="json_schema").invoke(TEXT), Verdict)
