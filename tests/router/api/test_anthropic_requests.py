"""Anthropic's requests as chats."""

import base64
import json
import re

import pytest
from chats import Chats, message
from tiny import config_for
from vision_models import image_part, picture, smolvlm

from batonserve.errors import RequestError
from batonserve.router.api.anthropic.effort import effort_levels
from batonserve.router.api.anthropic.history import chat_messages
from batonserve.router.api.anthropic.requests import CountTokensRequest, MessagesRequest
from batonserve.router.api.anthropic.signatures import sign
from batonserve.router.api.anthropic.translation import Translator, blaming
from batonserve.router.api.openai.requests import ChatRequest
from batonserve.router.api.wire_formats import ANTHROPIC
from batonserve.router.text.preprocessor import Preprocessor

ASK = message("user", "Why?")
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
TOOL = {"name": "weather", "description": "Tells it.", "input_schema": SCHEMA}
FUNCTION = {"type": "function", "function": {"name": "weather", "description": "Tells it.", "parameters": SCHEMA}}
FORMAT = {"type": "json_schema", "schema": SCHEMA}
CLEAR = {"type": "clear_thinking_20251015"}
BUDGET = {"type": "enabled", "budget_tokens": 31999}


def text(words):
    return {"type": "text", "text": words}


def thinking(words, signature="from elsewhere"):
    return {"type": "thinking", "thinking": words, "signature": signature}


def use(number):
    return {"type": "tool_use", "id": f"id{number}", "name": "weather", "input": {"city": "Å"}}


def call(number):
    return {"id": f"id{number}", "function": {"name": "weather", "arguments": '{"city": "Å"}'}}


def result(number, content="sunny", **fields):
    return {"type": "tool_result", "tool_use_id": f"id{number}", "content": content, **fields}


def user(*blocks):
    return message("user", list(blocks))


def assistant(*blocks):
    return message("assistant", list(blocks))


def parse(kind=MessagesRequest, **fields):
    return kind.parse(json.dumps({"max_tokens": 9, "messages": [ASK]} | fields).encode())


def translate(preprocessor, **fields):
    return Translator(preprocessor).chat(parse(**fields))


def job(preprocessor, chat):
    return preprocessor.chat(chat, chat.params({"seed": 1}))


def meaning(chat):
    """All that a template and the sampler get."""
    messages = [each.for_template() for each in chat.messages]
    return messages, chat.tools, chat.tool_choice, chat.one_call, chat.template_variables(), chat.params({})


@pytest.fixture(scope="module")
def reasoner(checkpoints):
    return Preprocessor(config_for(checkpoints.chatty(), reasoning_parser="qwen3"))


SAME = {
    "system blocks, without the billing line": (
        {"system": [text("x-anthropic-billing-header: cch=1;"), text("A") | {"cache_control": {}}, text("B")]},
        {"messages": [message("system", [text("A"), text("B")]), ASK]},
    ),
    "a billing line in a string": (
        {"system": "x-anthropic-billing-header: cch=2;\n\nA\nB"},
        {"messages": [message("system", "A\nB"), ASK]},
    ),
    "a user's billing line stays": ({"messages": [message("user", "x-anthropic-billing-header: 1")]},) * 2,
    "a round of calls": (
        {
            "tools": [TOOL],
            "messages": [
                ASK,
                assistant(thinking("Hm."), {"type": "redacted_thinking", "data": "x"}, text("A"), use(1), use(2)),
                user(text("And?"), result(2, [text("B"), text("C")]), result(1, "No city.", is_error=True)),
            ],
        },
        {
            "tools": [FUNCTION],
            "messages": [
                ASK,
                message("assistant", "A", reasoning_content="Hm.", tool_calls=[call(1), call(2)]),
                message("tool", "B\nC", tool_call_id="id2"),
                message("tool", "Error: No city.", tool_call_id="id1"),
                message("user", "And?"),
            ],
        },
    ),
    "turns of one role are joined": (
        {"messages": [ASK, ASK, assistant(text("A"), use(1)), message("assistant", "B"), user(result(1, []))]},
        {
            "messages": [
                message("user", "Why?\nWhy?"),
                message("assistant", "AB", tool_calls=[call(1)]),
                message("tool", "", tool_call_id="id1"),
            ]
        },
    ),
    "hidden thinking comes back, and so does an empty answer": (
        {"messages": [ASK, assistant(thinking("", sign("Hm, é.", hidden=True))), ASK, assistant(), ASK]},
        {"messages": [ASK, message("assistant", "", reasoning="Hm, é."), ASK, message("assistant", ""), ASK]},
    ),
    "documents": (
        {
            "messages": [
                user(
                    {"type": "document", "source": {"type": "text", "data": "A"}, "title": "T", "context": "C"},
                    {"type": "document", "source": {"type": "content", "content": [text("B")]}},
                    {"type": "search_result", "source": "S", "title": "T", "content": [text("D")]},
                )
            ]
        },
        {"messages": [message("user", "Title: T\nContext: C\n\nA\nB\nTitle: T\nSource: S\n\nD")]},
    ),
    "a prefill": (
        {"messages": [ASK, message("assistant", "As")]},
        {"messages": [ASK, message("assistant", "As")], "continue_final_message": True},
    ),
    "an empty prefill": ({"messages": [ASK, message("assistant", "")]}, {}),
    "later system messages": (
        {
            "messages": [
                ASK,
                message("system", "Gone.", clear_at="next_user_message"),
                message("system", "Stays.", output_config={"effort": "low"}),
                message("assistant", "A"),
                ASK,
                message("system", "Now.", clear_at="next_user_message"),
            ],
            "output_config": {"effort": "high"},
        },
        {
            "messages": [ASK, message("system", "Stays."), message("assistant", "A"), ASK, message("system", "Now.")],
            "reasoning_effort": "low",
        },
    ),
    "old thinking is cleared by whole turns": (
        {
            "messages": [
                *(ASK, assistant(thinking("1"), text("A"))),
                *(ASK, assistant(thinking("2"), use(1)), user(result(1)), assistant(thinking("3")), ASK),
            ],
            "context_management": {"edits": [CLEAR | {"keep": {"type": "thinking_turns", "value": 2}}, CLEAR]},
        },
        {
            "messages": [
                *(ASK, message("assistant", "A")),
                *(ASK, message("assistant", "", reasoning="2", tool_calls=[call(1)])),
                *(message("tool", "sunny", tool_call_id="id1"), message("assistant", "", reasoning="3"), ASK),
            ]
        },
    ),
    "a deferred tool waits for its reference": (
        {
            "tools": [TOOL | {"defer_loading": True}, TOOL | {"name": "other", "defer_loading": True}],
            "messages": [user(result(1, [{"type": "tool_reference", "tool_name": "weather"}]))],
        },
        {"tools": [FUNCTION], "messages": [message("tool", "The tool weather can now be called.", tool_call_id="id1")]},
    ),
    "a strict tool with examples": (
        {"tools": [{"name": "a", "input_schema": SCHEMA, "strict": True, "input_examples": [{"city": "Å"}]}]},
        {
            "tools": [
                {
                    "function": {
                        "name": "a",
                        "description": 'Examples of its input:\n{"city": "Å"}',
                        "parameters": SCHEMA,
                        "strict": True,
                    }
                }
            ]
        },
    ),
    "no calls": ({"tools": [TOOL], "tool_choice": {"type": "none"}}, {"tools": [FUNCTION], "tool_choice": "none"}),
    "a budget": ({"thinking": BUDGET}, {"enable_thinking": True, "reasoning_max_tokens": 31999}),
    "adaptive thinking": ({"thinking": {"type": "adaptive"}}, {"enable_thinking": True}),
    "no thinking": ({"thinking": {"type": "disabled"}}, {"enable_thinking": False, "reasoning_max_tokens": 0}),
    "the beta's format": ({"output_format": FORMAT}, {"guided_json": SCHEMA}),
    "extras": ({"min_p": 0.1, "top_k": 4, "seed": 7, "cache_salt": "a", "chat_template_kwargs": {"a": 1}},) * 2,
    "fields that change nothing": (
        {"metadata": {"user_id": "a"}, "service_tier": "auto", "cache_control": {}, "mcp_servers": [], "n": 1},
        {},
    ),
}


@pytest.mark.parametrize(("ours", "chat"), SAME.values(), ids=SAME)
def test_a_request_means_what_its_chat_means(reasoner, ours, chat):
    assert meaning(translate(reasoner, **ours)) == meaning(parse(ChatRequest, **chat))


def test_a_model_that_does_not_reason_keeps_any_budget(checkpoints):
    plain = Preprocessor(config_for(checkpoints.get()))
    assert job(plain, translate(plain, thinking=BUDGET)) == job(plain, translate(plain))


def test_calls_without_results_can_be_counted(reasoner):
    chat = Translator(reasoner).chat(parse(CountTokensRequest, messages=[ASK, assistant(use(1))]))
    assert reasoner.tokenizer.decode(reasoner.encoder.chat(chat)[0]).endswith("</tool_call>")


def test_images_in_a_turn_and_in_a_result_are_the_chats(tmp_path_factory):
    seer = Preprocessor(config_for(smolvlm(tmp_path_factory.getbasetemp())))
    wide, tall = picture(0, 150, 40), picture(1, 60, 100, "JPEG")
    inline = {"type": "image", "source": {"type": "base64", "data": base64.b64encode(wide).decode()}}
    linked = {"type": "image", "source": {"type": "url", "url": image_part(tall)["image_url"]["url"]}}
    ours = [user(inline, text("Why?")), assistant(use(1)), user(result(1, [linked], is_error=True))]
    chat = [
        user(image_part(wide), text("Why?")),
        message("assistant", "", tool_calls=[call(1)]),
        message("tool", [text("Error: "), image_part(tall)], tool_call_id="id1"),
    ]
    record = job(seer, translate(seer, messages=ours)).record
    assert record == job(seer, parse(ChatRequest, messages=chat)).record
    assert [image.file for image in record.images] == [wide, tall]


@pytest.mark.parametrize("template", ["qwen2_5", "gptoss", "gemma3", "qwen3_6", "mistral_medium_3_5"])
def test_reminders_after_each_result_reach_the_model_and_leave_the_prefix_alone(tmp_path, template):
    """Claude Code sends them as system messages."""
    chats = Chats.make(tmp_path, template)
    messages = [ASK, message("system", "Nudge 0.")]
    before = ""
    for turn in range(1, 4):
        request = parse(system="Be brief.", messages=messages)
        prompt = chats.text(chat_messages(request), add_generation_prompt=False)
        assert prompt.startswith(before) and prompt.count("Nudge") == turn
        before = prompt
        messages += [assistant(use(turn)), user(result(turn)), message("system", f"Nudge {turn}.")]


@pytest.mark.parametrize(
    ("template", "levels"),
    [
        ("qwen3", "low medium high xhigh max"),
        ("qwen3_8", "low medium xhigh xhigh xhigh"),
        ("mistral_medium_3_5", "high high high high high"),
    ],
)
def test_an_effort_that_the_template_refuses_becomes_its_nearest(tmp_path, template, levels):
    """Claude Code asks for `high` unless it is told otherwise."""
    assert list(effort_levels(Chats.make(tmp_path, template).encoder).values()) == levels.split()


def _document(source, **fields):
    return {"messages": [user({"type": "document", "source": source, **fields})]}


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"max_tokens": None}, "^max_tokens: Field required"),
        ({"max_tokens": -1}, "^max_tokens: "),
        ({"messages": []}, "^messages: "),
        ({"messages": [ASK, message("tool", "a")]}, "^messages.1: A message of the role 'tool' .* user, assistant"),
        ({"messages": [user({"type": "text", "text": 5})]}, "^messages.0.content.0.text: "),
        ({"messages": [user({"type": ["text"]})]}, "^messages.0.content.0: A user's block"),
        ({"messages": [user("a")]}, "^messages.0.content.0: A user's block must be an object with a type"),
        ({"messages": [user(use(1))]}, "^messages.0.content.0: A user's block of the type 'tool_use'"),
        ({"messages": [assistant({"type": "server_tool_use"})]}, "^messages.0.content.0: .* 'server_tool_use'"),
        ({"messages": [assistant(use(1) | {"input": "{}"})]}, "^messages.0.content.0.input: "),
        ({"messages": [ASK, assistant(use(1))]}, "tool_result must follow"),
        ({"messages": [user(result(1, status="running"))]}, "^messages.0.content.0.status: "),
        ({"messages": [assistant(thinking("", sign("é", True)[:-1]))]}, "^messages.0.content.0.signature: "),
        ({"messages": [user({"type": "image", "source": {"type": "file"}})]}, "^messages.0.content.0.source: .*'file'"),
        ({"messages": [user({"type": "image", "source": {"type": "base64", "data": ""}})]}, "takes no images"),
        (_document({"type": "base64", "media_type": "application/pdf", "data": ""}), "content.0.source: PDFs"),
        (_document({"type": "text", "data": ""}, citations={"enabled": True}), "content.0.citations.enabled: "),
        ({"system": [{"type": "image"}]}, "^system.0: A system block of the type 'image'"),
        ({"tools": [TOOL, {"type": "bash_20250124", "name": "bash"}]}, "^tools.1.type: Server tools .*bash_20250124"),
        ({"tools": [{"type": "mcp_toolset"}]}, "^tools.0.type: Server tools"),
        ({"tools": [{"name": "a"}]}, "^tools.0.input_schema: Field required"),
        ({"tools": [TOOL | {"name": "a b"}]}, "^tools.0.name: "),
        ({"tools": [TOOL | {"allowed_callers": ["code_execution_20250825"]}]}, "^tools.0.allowed_callers.0: "),
        ({"tools": [TOOL, TOOL]}, "tools have the same name"),
        ({"tools": [TOOL | {"name": f"a{number}"} for number in range(129)]}, "^tools: .* 128"),
        ({"tool_choice": "auto"}, "^tool_choice: A choice must be an object"),
        ({"tool_choice": {"type": "any"}}, "^tool_choice is 'any', and there are no tools"),
        ({"tools": [TOOL], "tool_choice": {"type": "tool", "name": "a"}}, "^tool_choice names"),
        ({"thinking": {"type": "enabled"}}, "^thinking.budget_tokens: Field required"),
        ({"stop_sequences": ["a", ""]}, "^stop_sequences.1: "),
        ({"output_config": {"task_budget": {"total": 9}}}, "^output_config.task_budget: .*not supported"),
        ({"output_config": {"format": FORMAT | {"schema": {"type": "x"}}}}, "^output_config.format"),
        ({"output_format": FORMAT | {"schema": {"type": "x"}}}, "^output_format"),
        ({"output_config": {"format": FORMAT}, "output_format": FORMAT}, "only one of output_format and"),
        ({"output_config": {"format": FORMAT}, "guided_regex": "a"}, "guided_regex and output_config.format"),
        ({"context_management": {"edits": [{"type": "compact_20260112"}]}}, "^context_management.edits.0: .*compact"),
        ({"mcp_servers": [{"name": "a"}]}, "^mcp_servers is not supported"),
        ({"thread": {"type": "create"}}, "^thread is not supported"),
        ({"n": 2}, "^n is not supported"),
        ({"logprobs": True}, "^logprobs is not supported"),
        ({"dry_multiplier": 0.8}, "^dry_multiplier is not supported"),
        ({"stop": [""]}, "^stop takes"),
        ({"stop": "a", "stop_sequences": ["b"]}, "^stop and stop_sequences"),
        ({"max_completion_tokens": 5}, "^max_completion_tokens and max_tokens"),
        ({"thinking": BUDGET, "thinking_token_budget": 5}, "^thinking_token_budget and thinking"),
        ({"thinking": BUDGET, "chat_template_kwargs": {"enable_thinking": False}}, "^enable_thinking and thinking"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refusal_names_the_field_as_it_was_sent(reasoner, fields, words):
    try:
        request = parse(**fields)
        chat = Translator(reasoner).chat(request)
        with blaming(request), chat.blaming():
            job(reasoner, chat)
    except RequestError as error:
        assert error.status == 400 and re.search(words, ANTHROPIC.error(error)["error"]["message"]), error
    else:
        pytest.fail("It was accepted.")
