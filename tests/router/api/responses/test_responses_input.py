"""What a request for a response becomes: the record that the same chat has, or a refusal that names its field."""

import pytest
from responses_api import flat
from sampling_cases import SCHEMA, TOOLS
from tiny import config_for
from vision_models import image_part, picture, smolvlm

from batonserve.router.api.responses.items import MAX_ITEMS
from batonserve.router.text.preprocessor import Preprocessor

USER = {"role": "user", "content": "Hi"}
WEATHER = flat(TOOLS[0])
PICTURE = {"type": "input_image", "image_url": "data:image/png;base64,AAAA"}
PATCH = {"type": "custom", "name": "patch", "description": "Edits files."}
TEXT_PARAMETERS = {
    "type": "object",
    "properties": {"input": {"type": "string"}},
    "required": ["input"],
    "additionalProperties": False,
}


def says(text):
    return {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": text}]}


def thinks(text):
    return {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": text}]}


def calls(call_id):
    return {"type": "function_call", "call_id": call_id, "name": "weather", "arguments": '{"unit": "c"}'}


def gets(call_id, output):
    return {"type": "function_call_output", "call_id": call_id, "output": output}


def chat_call(call_id, name="weather", arguments='{"unit": "c"}'):
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def chat_tool(name, **fields):
    return {"type": "function", "function": {"name": name, **fields}}


def assistant(content, **fields):
    return {"role": "assistant", "content": content, **fields}


def tool(call_id, content):
    return {"role": "tool", "tool_call_id": call_id, "content": content}


def texts(kind, *given):
    return [{"type": kind, "text": text} for text in given]


SAME = {
    "text": ({"input": "Hi"}, {}),
    "instructions": ({"instructions": "Be brief."}, {"messages": [{"role": "system", "content": "Be brief."}, USER]}),
    "parts": (
        {"input": [{"role": "developer", "content": texts("input_text", "a", "b")}, USER]},
        {"messages": [{"role": "developer", "content": texts("text", "a", "b")}, USER]},
    ),
    "a loop": (
        {"input": [USER, thinks("Hm"), says("So"), calls("a"), says("on"), calls("b"), gets("a", "1"), gets("b", "2")]},
        {
            "messages": [
                USER,
                assistant("Soon", reasoning_content="Hm", tool_calls=[chat_call("a"), chat_call("b")]),
                tool("a", "1"),
                tool("b", "2"),
            ]
        },
    ),
    "two answers": (
        {"input": [USER, says("a"), assistant("b"), USER]},
        {"messages": [USER, assistant("a"), assistant("b"), USER]},
    ),
    "a refusal": (
        {"input": [USER, assistant([{"type": "refusal", "refusal": "No"}]), USER]},
        {"messages": [USER, assistant(None, refusal="No"), USER]},
    ),
    "empty reasoning": (
        {"input": [USER, {"type": "reasoning", "id": "rs_1", "summary": []}, USER]},
        {"messages": [USER, USER]},
    ),
    "a summary": (
        {"input": [USER, {"type": "reasoning", "summary": texts("summary_text", "Hm")}, calls("a"), gets("a", "1")]},
        {"messages": [USER, assistant(None, reasoning="Hm", tool_calls=[chat_call("a")]), tool("a", "1")]},
    ),
    "a begun answer": (
        {"input": [USER, says("Well")], "continue_final_message": True},
        {"messages": [USER, assistant("Well")], "continue_final_message": True},
    ),
    "tools": ({"tools": list(map(flat, TOOLS))}, {"tools": TOOLS}),
    "strict": ({"tools": [WEATHER | {"strict": True}]}, {"tools": [chat_tool(**TOOLS[0]["function"], strict=True)]}),
    "an output's schema": (
        {"tools": [{"type": "function", "name": "now", "description": "Time.", "output_schema": {"type": "object"}}]},
        {"tools": [chat_tool("now", description='Time.\n\nIts output is JSON of this schema: {"type": "object"}')]},
    ),
    "a named tool": (
        {"tools": list(map(flat, TOOLS)), "tool_choice": {"type": "function", "name": "grade"}},
        {"tools": TOOLS, "tool_choice": chat_tool("grade")},
    ),
    "allowed tools": (
        {
            "tools": list(map(flat, TOOLS)),
            "tool_choice": {"type": "allowed_tools", "mode": "required", "tools": [WEATHER]},
            "parallel_tool_calls": False,
        },
        {
            "tools": TOOLS,
            "tool_choice": {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": TOOLS[:1]}},
            "parallel_tool_calls": False,
        },
    ),
    "a custom tool": (
        {
            "tools": [PATCH],
            "input": [
                USER,
                {"type": "custom_tool_call", "call_id": "a", "name": "patch", "input": 'x "y"'},
                {"type": "custom_tool_call_output", "call_id": "a", "output": texts("input_text", "done")},
            ],
        },
        {
            "tools": [chat_tool("patch", description="Edits files.", parameters=TEXT_PARAMETERS)],
            "messages": [
                USER,
                assistant(None, tool_calls=[chat_call("a", "patch", r'{"input": "x \"y\""}')]),
                tool("a", "done"),
            ],
        },
    ),
    "a namespace": (
        {
            "tools": [{"type": "namespace", "name": "sky", "description": "Above.", "tools": [WEATHER]}],
            "tool_choice": {"type": "function", "name": "sky.weather"},
            "input": [USER, calls("a") | {"namespace": "sky"}, gets("a", "1")],
        },
        {
            "tools": [chat_tool("sky__weather", description="Above.", parameters=WEATHER["parameters"])],
            "tool_choice": chat_tool("sky__weather"),
            "messages": [USER, assistant(None, tool_calls=[chat_call("a", "sky__weather")]), tool("a", "1")],
        },
    ),
    "a schema": (
        {"text": {"format": {"type": "json_schema", "name": "pupil", "schema": SCHEMA, "strict": True}}},
        {"response_format": {"type": "json_schema", "json_schema": {"name": "pupil", "schema": SCHEMA}}},
    ),
    "an object": ({"text": {"format": {"type": "json_object"}}}, {"response_format": {"type": "json_object"}}),
    "limits": (
        {"max_output_tokens": 9, "include": ["message.output_text.logprobs"], "reasoning": {"effort": "none"}},
        {"max_completion_tokens": 9, "logprobs": True, "reasoning_effort": "none"},
    ),
    "extras": 2 * ({"top_k": 5, "stop": ["x"], "chat_template_kwargs": {"enable_thinking": False}, "top_p": 0.5},),
    "fields that change nothing": (
        {
            "background": False,
            "truncation": "auto",
            "text": {"format": {"type": "text"}, "verbosity": "medium"},
            "reasoning": {"summary": "auto"},
            "metadata": {"temperature": "hot"},
            "include": ["reasoning.encrypted_content"],
            "stream_options": {"include_obfuscation": False},
            **dict.fromkeys(("user", "prompt_cache_key", "safety_identifier", "service_tier"), "auto"),
            **dict.fromkeys(("conversation", "prompt", "previous_response_id", "tools", "tool_choice")),
        },
        {},
    ),
}


def test_a_request_has_the_record_of_the_same_chat(scripted):
    async def scenario(ingress):
        for name, (request, chat) in SAME.items():
            await ingress.respond(**{"input": [USER], "seed": 1} | request)
            reply = await ingress.post(path="/v1/chat/completions", **{"messages": [USER], "seed": 1} | chat)
            assert reply.status_code == 200, (name, reply.text)
            assert ingress.records[-2] == ingress.records[-1], name
            count = await ingress.post(path="/v1/responses/input_tokens", **{"input": [USER]} | request)
            assert count.json() == {"object": "response.input_tokens", "input_tokens": len(ingress.records[-1].tokens)}

    scripted(scenario)


def test_images_in_messages_and_outputs_are_the_chats_and_are_stored(scripted, tmp_path):
    wide, tall = image_part(picture(0, 150, 40)), image_part(picture(1, 60, 100, "JPEG"))

    def ours(part):
        return {"type": "input_image", "image_url": part["image_url"]["url"], "detail": "high"}

    async def scenario(ingress):
        shown = {"role": "user", "content": [*texts("input_text", "a"), ours(wide), *texts("input_text", "b")]}
        first = await ingress.respond(input=[shown])
        await ingress.respond(input=[gets("a", [ours(tall)])], previous_response_id=first["id"], seed=1)
        shown = {"role": "user", "content": [*texts("text", "a"), wide, *texts("text", "b")]}
        await ingress.post(path="/v1/chat/completions", messages=[shown, assistant("ok"), tool("a", [tall])], seed=1)
        assert ingress.records[1] == ingress.records[2] and len(ingress.records[1].images) == 2

    scripted(scenario, {"enable_responses_store": True}, preprocessor=Preprocessor(config_for(smolvlm(tmp_path))))


def content(part):
    return {"input": [{"role": "user", "content": [part]}]}


LARK = {"type": "grammar", "syntax": "lark", "definition": 'start: "a"'}
BAD_SCHEMA = {"format": {"type": "json_schema", "name": "a", "schema": {"$ref": "#/nowhere"}}}
REFUSED = [
    ({"input": None}, "input", "input: Field required"),
    ({"input": 5}, "input", "input: Input should be"),
    ({"input": ["Hi"]}, "input", "input.0: Input should be an object"),
    ({"input": [USER, {"type": "web_search_call"}]}, "input", "input.1: The type 'web_search_call' is not supported"),
    ({"input": [{"type": ["{a}"]}]}, "input", "input.0: The type ['{a}'] is not"),
    ({"input": [{"call_id": "a"}]}, "input", "input.0: It has no type"),
    ({"input": [tool("a", "1")]}, "input", "input.0.role: "),
    ({"input": [assistant("", tool_calls=[chat_call("a")])]}, "input", "Send items of the type function_call"),
    ({"input": [calls(None)]}, "input", "input.0.call_id: Field required"),
    ({"input": [{"type": "reasoning", "encrypted_content": "gAAAA"}]}, "input", "another server's"),
    ({"input": [USER] * (MAX_ITEMS + 1)}, "input", f"at most {MAX_ITEMS} items"),
    ({"input": [USER] * 4097}, "input", "input: List should have at most 4096"),
    ({"input": "a" * 3000}, "input", "must leave room for an answer"),
    ({"input": "a" * 3000, "truncation": "auto"}, "input", "Baton drops no items"),
    (content({"type": "input_file", "file_id": "a"}), "input", "input.0.content.0: The type 'input_file'"),
    (content({"type": "input_image", "file_id": "a"}), "input", "Send image_url"),
    (content(PICTURE), "input", "This model takes no images"),
    ({"tools": [WEATHER, {"type": "web_search"}]}, "tools", "tools.1: The type 'web_search' is not supported"),
    ({"tools": [{"type": "namespace", "name": "a", "tools": [{"type": "mcp"}]}]}, "tools", "no hosted tools"),
    ({"tools": TOOLS}, "tools", "not under 'function'"),
    ({"tools": [WEATHER | {"name": "a b"}]}, "tools", "tools.0.name: "),
    ({"tools": [WEATHER | {"defer_loading": True}]}, "tools", "defer_loading is not supported"),
    ({"tools": [WEATHER | {"allowed_callers": ["programmatic"]}]}, "tools", "must have 'direct'"),
    ({"tools": [WEATHER, WEATHER]}, "tools", "the same name"),
    ({"tools": [{"type": "namespace", "name": "a" * 128, "tools": [PATCH]}]}, "tools", "longer than 128"),
    ({"tools": [{"type": "namespace", "name": "a", "tools": [PATCH] * 128}, PATCH]}, "tools", "more than 128 tools"),
    ({"tools": [PATCH | {"format": LARK}]}, "tools", "Lark is not supported"),
    ({"tool_choice": {"type": "file_search"}}, "tool_choice", "no hosted tools"),
    ({"tool_choice": "any"}, "tool_choice", "'required' or an object"),
    ({"tool_choice": {"type": "function", "name": "a"}, "tools": [WEATHER]}, "tool_choice", "not in tools"),
    ({"text": {"verbosity": "low"}}, "text", "text.verbosity: "),
    ({"text": {"format": {"type": "json_schema"}}}, "text", "text.format: A format of the type json_schema needs"),
    ({"text": BAD_SCHEMA}, "text.format", "nowhere"),
    ({"text": BAD_SCHEMA, "guided_regex": "a"}, "text.format", "one of guided_regex and text.format"),
    ({"reasoning": {"context": "all_turns"}}, "reasoning", "reasoning.context: "),
    ({"max_output_tokens": 0}, "max_output_tokens", "max_output_tokens: "),
    ({"max_output_tokens": 1, "min_tokens": 2}, "min_tokens", "more than max_output_tokens"),
    ({"temperature": -1}, "temperature", "temperature must be"),
    ({"metadata": {"seed": 1}}, "metadata", "metadata"),
    ({"max_tokens": False}, "max_tokens", "Here it is max_output_tokens"),
    ({"messages": [USER]}, "messages", "Here it is input"),
    ({"previous_response_id": "resp_1"}, "previous_response_id", "--enable-responses-store"),
    ({"input": [{"id": "msg_1"}]}, "input", "--enable-responses-store"),
    *(
        ({name: value}, name, f"{name} is not supported")
        for name, value in {
            "background": True,
            "conversation": "conv_1",
            "prompt": {"id": "pmpt_1"},
            "context_management": [{"type": "compaction"}],
            "n": 2,
            "prompt_logprobs": 0,
            "use_beam_search": True,
        }.items()
    ),
]


@pytest.mark.parametrize("stream", [False, True])
def test_what_cannot_be_honoured_is_refused_by_its_name_before_any_work(scripted, stream):
    async def scenario(ingress):
        for body, param, words in REFUSED:
            error = await ingress.refusal(**{"input": "Hi", "stream": stream} | body)
            assert error["param"] == param and words in error["message"], (error, words)
        assert (await ingress.refusal(404, input="Hi", model="other"))["code"] == "model_not_found"
        assert "background" in (await ingress.refusal(path="/v1/responses/resp_1/cancel"))["message"]
        assert "does not compact" in (await ingress.refusal(path="/v1/responses/compact"))["message"]
        overflowing = await ingress.http.post("/v1/responses", content='{"input": "Hi", "temperature": 1e999}')
        assert overflowing.status_code == 400 and not ingress.records

    scripted(scenario)
