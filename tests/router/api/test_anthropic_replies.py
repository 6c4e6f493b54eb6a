"""An answer's events as Anthropic's blocks, read back by the SDK's own accumulator."""

import itertools
import json
import random
from types import SimpleNamespace

import msgspec
import pydantic
import pytest
from anthropic import types
from anthropic.lib.streaming._messages import accumulate_event

from batonserve import SamplingParams
from batonserve.messages import PromptReport
from batonserve.router.api.anthropic.replies import PING_TOKENS, MessageReply
from batonserve.router.api.anthropic.requests import MessagesRequest
from batonserve.router.api.anthropic.tool_input import INVALID, MAX_DEPTH, ToolInput
from batonserve.router.api.openai.requests import ChatRequest
from batonserve.router.text.events import ReasoningDelta, TextDelta, ToolCallDelta
from batonserve.router.text.postprocessor import Delta

EVENT = pydantic.TypeAdapter(types.RawMessageStreamEvent)
ASK = {"role": "user", "content": "Why?"}
ARGUMENTS = r'{ "a": "x,\"}\\", "b" : [1, {"c": "]"}],"é": -1.5e3, "d": {} }'
TOO_LONG = f'"b": {"9" * 4400}}}'
TOO_DEEP = f'"b": {"[" * MAX_DEPTH}{"]" * MAX_DEPTH}}}'


def pieces(text, rng):
    cuts = sorted(rng.choices(range(len(text) + 1), k=rng.choice([0, 3, min(3 * len(text), 300)])))
    return [text[start:end] for start, end in itertools.pairwise([0, *cuts, len(text)])]


def tool_input(text, cut, rng):
    reader = ToolInput()
    return "".join(map(reader.feed, pieces(text, rng))) + reader.close(cut)


def new_reply(max_length=99, **fields):
    request = MessagesRequest.parse(json.dumps({"max_tokens": 9, "messages": [ASK]} | fields).encode())
    record = SimpleNamespace(params=SamplingParams(max_tokens=9, seed=1, stop=["END"]), prompt_length=40)
    counts = {"length": 9, "reasoning_length": 2, "prompt_report": PromptReport(32, [])}
    answer = SimpleNamespace(record=record, system_fingerprint="", **counts)
    return MessageReply(request, ChatRequest(), answer, "m", max_length)


def message_of(deltas, **fields):
    """The stream must add up to the whole reply."""
    reply = new_reply(**fields)
    snapshot = None
    buffers = {}
    for event in [event for delta in deltas for event in reply.events(delta) if event["type"] != "ping"]:
        parsed = EVENT.validate_json(msgspec.json.encode(event), strict=True)
        snapshot = accumulate_event(event=parsed, current_snapshot=snapshot, json_bufs=buffers)
    whole = types.Message.model_validate_json(msgspec.json.encode(reply.whole()), strict=True)
    assert snapshot.model_dump(exclude_none=True) == whole.model_dump(exclude_none=True)
    return whole


def cut_up(events, rng, finish):
    deltas = []
    for event in events:
        if isinstance(event, ToolCallDelta):
            names = itertools.chain([event.name], itertools.repeat(None))
            parts = [ToolCallDelta(event.index, next(names), piece) for piece in pieces(event.arguments, rng)]
        else:
            parts = [type(event)(piece) for piece in pieces(event.text, rng)]
        for part in parts:
            if not deltas or rng.random() < 0.5:
                deltas.append(Delta(tokens=[0]))
            deltas[-1].add(part)
    deltas[-1].finish = finish
    return deltas


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (ARGUMENTS, json.loads(ARGUMENTS)),
        ("", {}),
        (" {\n} ", {}),
        ('{"a": 1,}', {"a": 1}),
        ("[1]", {INVALID: "[1]"}),
        ('{"a": 1, "b": True, "c": 3}', {"a": 1, INVALID: '"b": True, "c": 3}'}),
        ('{"a": 1} or so', {"a": 1, INVALID: "or so"}),
        ('{"a": 1, "b": [2}', {"a": 1, INVALID: '"b": [2}'}),
        ('{"a": "two\nlines"}', {INVALID: '"a": "two\nlines"}'}),
        (r'{"a": "\ud800"}', {INVALID: r'"a": "\ud800"}'}),
        ('{"a": NaN}', {INVALID: '"a": NaN}'}),
        ('{"a": 1e999}', {INVALID: '"a": 1e999}'}),
        ("{" + TOO_LONG, {INVALID: TOO_LONG}),
        ("{" + TOO_DEEP, {INVALID: TOO_DEEP}),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_arguments_become_an_object_whatever_the_cut(text, expected):
    (written,) = {tool_input(text, False, random.Random(seed)) for seed in range(20)}
    assert json.loads(written) == expected


def test_arguments_that_a_limit_cuts_keep_their_whole_members():
    members = list(json.loads(ARGUMENTS).items())
    found = [json.loads(tool_input(ARGUMENTS[:end], True, random.Random(end))) for end in range(len(ARGUMENTS) + 1)]
    assert [key for key, _ in itertools.groupby(found)] == [dict(members[:count]) for count in range(5)]


def test_any_arguments_give_an_input_that_can_be_sent_back():
    rng = random.Random(0)
    marks = [*'{}[],:"\\ \n1é\0', '"a":', '"b": 2,', r"\u00", "9" * 30]
    for _ in range(1000):
        text = "{" + "".join(rng.choices(marks, k=rng.randrange(12)))
        cut = rng.random() < 0.5
        (written,) = {tool_input(text, cut, rng) for _ in range(3)}
        block = f'{{"type": "tool_use", "id": "a", "name": "a", "input": {written}}}'
        body = f'{{"max_tokens": 1, "messages": [{{"role": "assistant", "content": [{block}]}}]}}'
        assert MessagesRequest.parse(body.encode()).messages[0].content[0].input == json.loads(written)


@pytest.mark.parametrize(
    ("events", "finish", "expected"),
    [
        ([TextDelta("")], "stop", []),
        (
            [
                *(ReasoningDelta("Hm, so."), TextDelta("Let me see."), ToolCallDelta(0, "a", ARGUMENTS)),
                *(TextDelta("And"), ToolCallDelta(1, "b", ""), ToolCallDelta(2, "a", "{'a'}"), TextDelta("Done.")),
            ],
            "tool_calls",
            ["Hm, so.", "Let me see.", json.loads(ARGUMENTS), "And", {}, {INVALID: "'a'}"}, "Done."],
        ),
        (
            [ToolCallDelta(0, "a", '{"a": 1'), TextDelta("EN"), ToolCallDelta(0, None, '2, "b": "cut sh')],
            "length",
            [{"a": 12}, "EN"],
        ),
    ],
    ids=["nothing", "every kind", "text within a call that is cut"],
)
def test_the_blocks_do_not_depend_on_the_cut(events, finish, expected):
    field = {"thinking": "thinking", "text": "text", "tool_use": "input"}
    for seed in range(12):
        message = message_of(cut_up(events, random.Random(seed), finish))
        assert [getattr(block, field[block.type]) for block in message.content] == expected


def test_hidden_thinking_sends_only_pings_and_comes_back_in_its_signature():
    hiding = {"thinking": {"type": "adaptive", "display": "omitted"}}
    deltas = [Delta([ReasoningDelta("é")], [0]) for _ in range(2 * PING_TOKENS + 1)]
    reply = new_reply(**hiding)
    names = [event["type"] for delta in deltas for event in reply.events(delta)]
    assert names == ["message_start", "content_block_start", "ping", "ping"]
    (block,) = message_of([*deltas, Delta(tokens=[0], finish="length")], **hiding).content
    history = {"max_tokens": 1, "messages": [{"role": "assistant", "content": [block.model_dump()]}]}
    assert (block.thinking, MessagesRequest.check(history).messages[0].content[0].text) == ("", "é" * len(deltas))


@pytest.mark.parametrize(
    ("finish", "reason", "limits", "expected"),
    [
        ("stop", None, {}, ("end_turn", None)),
        ("stop", 7, {}, ("end_turn", None)),
        ("stop", "repetition", {}, ("end_turn", None)),
        ("stop", "END", {}, ("stop_sequence", "END")),
        ("tool_calls", "END", {}, ("tool_use", None)),
        ("length", None, {}, ("max_tokens", None)),
        ("length", None, {"max_length": 49}, ("max_tokens", None)),
        ("length", None, {"max_tokens": 20}, ("max_tokens", None)),  # the server's own limit
        ("length", None, {"max_tokens": 20, "max_length": 49}, ("model_context_window_exceeded", None)),
    ],
)
def test_stop_reasons_and_usage(finish, reason, limits, expected):
    message = message_of([Delta(tokens=[0], finish=finish, stop_reason=reason)], **limits)
    usage = message.usage
    assert (message.stop_reason, message.stop_sequence) == expected
    assert (usage.input_tokens, usage.cache_read_input_tokens, usage.output_tokens) == (8, 32, 9)
