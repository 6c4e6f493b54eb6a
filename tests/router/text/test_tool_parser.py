"""Reasoning and tool calls in an answer, however its tokens arrive."""

import json
import random
import re

import pytest
import transformers
from tiny import SMOL

from batonserve.messages import Output, Record
from batonserve.models.loading.source import find_model
from batonserve.router.text.events import TextDelta, ToolCallDelta
from batonserve.router.text.postprocessor import Answer, Delta
from batonserve.router.text.reasoning import REASONING_FORMATS
from batonserve.router.text.tokenizer import Tokenizer
from batonserve.router.text.tool_formats import TOOL_FORMATS
from batonserve.router.text.tool_parser import Markup, ToolCallParser
from batonserve.router.text.tool_syntax.base import Call
from batonserve.router.text.tool_syntax.parameter_types import ParameterTypes
from batonserve.sampling_params import SamplingParams

FIRST, SECOND = '{"city": "Brno, \\"}\\" </tool> 鱻", "days": [1, {"a": null}]}', "{}"
CALLS = [("weather", FIRST), ("time", SECOND)]
HERMES = f'<tool_call>\n{{"name": "weather", "arguments": {FIRST}}}\n</tool_call>\n'
HERMES += '<tool_call>\n{"name": "time"}\n</tool_call>'
LLAMA = f'{{"name": "weather", "parameters": {FIRST}}}; {{"type": "function", "parameters": {{}}, "name": "time"}}'


@pytest.fixture(scope="module", params=["as text", "as tokens", "as special tokens"])
def tokenizer(request, tmp_path_factory):
    wrapper = transformers.AutoTokenizer.from_pretrained(find_model(SMOL, dummy=True).folder)
    tags = [] if request.param == "as text" else ["<tool_call>", "</tool_call>", "<|python_tag|>"]
    wrapper.add_tokens(["<think>", "</think>", *tags], special_tokens="special" in request.param)
    wrapper.save_pretrained(folder := tmp_path_factory.mktemp("tokenizer"))
    return Tokenizer(folder, len(wrapper), dummy=False)


def markup(parser, reasoning=None, one_call=False, schema=None):
    dropped = REASONING_FORMATS[reasoning][0].dropped if reasoning else ()
    functions = dict.fromkeys(["weather", "time"], ParameterTypes(schema))
    return Markup(dropped, parser and TOOL_FORMATS[parser][0], functions, one_call)


def read(tokenizer, text, parser=None, reasoning=None, at_once=1, finish="stop", one_call=False, **options):
    thinking = reasoning and REASONING_FORMATS[reasoning][0].thinking(tokenizer)
    record = Record([1], 1, SamplingParams(**options), thinking=thinking)
    answer, joined = Answer(tokenizer, record, markup(parser, reasoning, one_call)), Delta()
    outputs = [Output("", token) for token in tokenizer.encode(text) + [2] * (finish == "stop")]
    outputs[-1].finish = finish
    while not joined.finish:
        joined.absorb(answer.extend(outputs[answer.length :][:at_once]))
    return joined.reasoning, joined.text, [(call.name, call.arguments) for call in joined.calls], joined.finish


@pytest.mark.parametrize("at_once", [1, 2, 7, 999])
@pytest.mark.parametrize(
    ("parser", "reasoning", "text", "thought", "content"),
    [
        ("hermes", None, HERMES, "", ""),
        (
            "hermes",
            "qwen3",
            f"<think>\nA <tool_call>?</think>\n\nLet me see.\n{HERMES}",
            "A <tool_call>?",
            "Let me see.",
        ),
        ("llama3-json", None, LLAMA, "", ""),
        ("llama3-json", None, f"<|python_tag|>{LLAMA}", "", ""),
        ("ernie-x1", "ernie-x1", f"Hm.\n</think>\n<response>\nWait.\n</response>\n\n{HERMES}\n", "Hm.\n", "Wait."),
    ],
    ids=range(5),
)
def test_two_calls_at_any_pace(tokenizer, parser, reasoning, text, thought, content, at_once):
    found = read(tokenizer, text, parser, reasoning, at_once)
    assert (found[0].replace("<tool_call>", ""), *found[1:]) == (
        thought.replace("<tool_call>", ""),
        content,
        CALLS,
        "tool_calls",
    )


@pytest.mark.parametrize(("parser", "text"), [("hermes", f"Hi <tool \n{HERMES} bye"), ("llama3-json", f" {LLAMA} bye")])
def test_the_reader_is_indifferent_to_where_text_is_cut(parser, text):
    def joined(*pieces):
        reader, reply = ToolCallParser(markup(parser)), Delta()
        for index, piece in enumerate(pieces):
            reply.add(*reader.feed(piece, last=index == len(pieces) - 1))
        return reply.text, reply.calls

    whole = joined(text)
    assert [(call.name, call.arguments) for call in whole[1]] == CALLS
    assert joined(*text) == whole and all(joined(text[:cut], text[cut:]) == whole for cut in range(len(text)))


@pytest.mark.parametrize("at_once", [1, 7, 999])
def test_a_call_cut_by_max_tokens_ends_with_length(tokenizer, at_once):
    text = f'{HERMES}\n<tool_call>\n{{"name": "weather", "arguments": {{"city": "Os'
    assert read(tokenizer, text, "hermes", None, at_once, "length")[2:] == (
        [*CALLS, ("weather", '{"city": "Os')],
        "length",
    )


def test_one_call_ends_the_answer_where_no_more_are_wanted(tokenizer):
    assert read(tokenizer, HERMES, "hermes", one_call=True)[2:] == (CALLS[:1], "tool_calls")


@pytest.mark.parametrize(
    ("parser", "text"),
    [
        ("hermes", "a < b, <tool\n  and so on \n"),
        ("hermes", "Write <tool_call> and then JSON."),
        ("hermes", '<tool_call>{"title": "x"}'),
        ("hermes", '<tool_call>{"na'),
        ("llama3-json", '{"name": "Ada", "parameters": {}}'),
        ("llama3-json", '{"age": 3, "name": "weather"}'),
        ("llama3-json", f"For example {LLAMA}"),
        (None, "{ no tools were offered }"),
    ],
)
def test_what_is_no_call_stays_content(tokenizer, parser, text):
    shown = tokenizer.decode(tokenizer.encode(text), skip_special_tokens=True)
    assert read(tokenizer, text, parser) == ("", shown, [], "stop")


@pytest.mark.parametrize(
    ("text", "arguments"),
    [
        ('<tool_call>{"arguments": "{\\"a\\": 1}", "name": "time"}</tool_call>', '{"a": 1}'),
        ('<tool_call>{"name": "time", "arguments": {"a": "</tool_call>"}}</tool_call>', '{"a": "</tool_call>"}'),
        ('<tool_call>{"name": "time", "arguments": {"a": 1}\n</tool_call>', '{"a": 1}'),
    ],
)
def test_slips_that_models_make(tokenizer, text, arguments):
    assert read(tokenizer, text, "hermes") == ("", "", [("time", arguments)], "tool_calls")


@pytest.mark.parametrize(
    ("reasoning", "text", "options", "expected"),
    [
        ("qwen3", "Plain answer", {}, ("", "Plain answer")),
        ("qwen3", "<think>\nnever done", {}, ("never done", "")),
        ("deepseek-r1", "so</think>\n\nthen", {}, ("so", "then")),
        ("deepseek-r1", "<think>so</think>then", {}, ("so", "then")),
        ("deepseek-r1", "so EN</think>D then END more", {"stop": "END"}, ("so EN", "D then ")),
        ("deepseek-r1", "Question: so</think>It is. Question: more", {"stop": "Question"}, ("Question: so", "It is. ")),
        ("ernie-x1", "so</think>\n<response>\na\n\nb\n</response>\n", {}, ("so", "a\n\nb")),
    ],
)
def test_reasoning_is_set_apart(tokenizer, reasoning, text, options, expected):
    assert read(tokenizer, text, None, reasoning, **options)[:2] == expected


def test_a_stop_string_applies_to_the_content_and_not_to_a_call(tokenizer):
    found = read(tokenizer, f"So {HERMES} the name is", "hermes", stop="name")
    assert found[1:] == ("Sothe ", CALLS, "tool_calls")


def test_text_that_waits_for_a_stop_string_stays_before_a_call(tokenizer):
    record = Record([1], 1, SamplingParams(stop="Sorry"))
    outputs = [Output("", token) for token in tokenizer.encode(f"So{HERMES}rry")]
    events = Answer(tokenizer, record, markup("hermes")).extend(outputs).events
    assert [type(event) for event in events] == [TextDelta, ToolCallDelta, ToolCallDelta, TextDelta]


def feed(parser, text, schema=None, last=True):
    """A character at a time, which must be the same as all at once."""
    replies = []
    for pieces in ([text], text):
        reader, reply = ToolCallParser(markup(parser, schema=schema)), Delta()
        for piece in pieces:
            reply.add(*reader.feed(piece))
        reply.add(*reader.feed("", last))
        replies.append(reply)
    assert replies[0] == replies[1]
    return replies[0]


def xml(value):
    return f"<tool_call>\n<function=time>\n<parameter=a>\n{value}\n</parameter>\n</function>\n</tool_call>"


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, "12", "12"),
        ({"type": "string"}, "null", "null"),
        ({"type": "string"}, '\n "a"\n', '\n "a"\n'),
        ({"type": "string"}, "", ""),
        ({"type": ["string", "null"]}, "None", None),
        ({"type": "string", "nullable": True}, "null", None),
        ({"type": ["string", "null"]}, "nullable", "nullable"),
        ({"type": "integer"}, " 123456789012345678901234567890 ", 123456789012345678901234567890),
        ({"type": "number"}, ".5", 0.5),
        ({"type": "number"}, "NaN", "NaN"),
        ({"type": "integer"}, "many", "many"),
        ({"type": "boolean"}, "False", False),
        ({"type": "object"}, "{'k': ['v', (None, 1.)]}", {"k": ["v", [None, 1.0]]}),
        ({"type": "array"}, "[" * 500, "[" * 500),
        ({"oneOf": [{"type": "integer"}, {"type": "string"}]}, "007", "007"),
        ({"enum": ["1", 2]}, "1", "1"),
        ({"enum": ["1", 2]}, "2", 2),
        ({"allOf": [{"$ref": "#/$defs/text"}]}, "[1]", "[1]"),
        ({"$ref": "#/properties/a"}, "[1]", [1]),
        ({"type": {"no": "schema"}, "anyOf": 3, "$ref": 4}, '"a"', '"a"'),
    ],
    ids=range(20),
)
def test_a_bare_value_gets_its_schemas_type(schema, text, value):
    reply = feed("qwen3-coder", xml(text), {"properties": {"a": schema}, "$defs": {"text": {"type": "string"}}})
    assert repr(json.loads(reply.calls[0].arguments)) == repr({"a": value})


_TYPED = {"properties": {"n": {"type": "integer"}, "s": {"type": "string"}}}
_CALL = '{"name": "time", "arguments": {"n": 1}}'
_HARMONY = "<|start|>assistant<|channel|>commentary to=functions.time <|constrain|>json<|message|>"


@pytest.mark.parametrize(
    ("parser", "text", "content", "arguments"),
    [
        ("hermes", '<tool_call>{"name": "time", "arguments": {"s": "a\nb"}}', "", {"s": "a\nb"}),
        ("hermes", '<tool_call>{"name": "time", "arguments": null}</tool_call>', "", {}),
        ("granite", f"<tool_call>[{_CALL}]", "", {"n": 1}),
        ("granite", f" [\n  {_CALL}\n]", "", {"n": 1}),
        ("granite", "[a link](to.md)", "[a link](to.md)", None),
        ("granite", '[{"name": "Ada"}]', '[{"name": "Ada"}]', None),
        ("mistral", "So.[TOOL_CALLS]time[ARGS]", "So.", {}),
        ("kimi-k2", "<|tool_calls_section_begin|> <|tool_call_begin|> time:7 <|tool_call_argument_begin|> {}", "", {}),
        ("qwen3-coder", "So.\n<function=time><parameter=n>1</parameter></function></tool_call>", "So.", {"n": 1}),
        ("qwen3-coder", "<function=time>\n<parameter=n>\n1\n<parameter=s>\n2\n</parameter>", "", {"n": 1, "s": "2"}),
        ("glm47", "Write <tool_call> and more.", "Write <tool_call> and more.", None),
        ("pythonic", "[time(n='1', s=2,)]", "", {"n": 1, "s": "2"}),
        ("pythonic", r"[time(s='\x41\'\ud83d\ude80\ud800 C:\users\d')]", "", {"s": "A'🚀\ufffd C:\\users\\d"}),
        ("pythonic", '<|python_start|>[time(s="""a"b""", t={1: ()})]<|python_end|>', "", {"s": 'a"b', "t": {"1": []}}),
        ("pythonic", "[print(x=1)]", "[print(x=1)]", None),
        ("pythonic", "[time] is a word", "[time] is a word", None),
        ("gemma4", '<|tool_call>call:time{ s: <|"|>a\\n<|"|>, t: {"k": "v"} }', "", {"s": "a\\n", "t": {"k": "v"}}),
        ("openai", f'<|channel|>commentary<|message|>So.<|end|>{_HARMONY}{{"n": 1}}', "So.", {"n": 1}),
        ("openai", "<|channel|>final<|message|>So. <", "So. <", None),
    ],
    ids=range(19),
)
def test_each_formats_slips_and_lookalikes(parser, text, content, arguments):
    reply = feed(parser, text, _TYPED)
    calls = [(call.name, json.loads(call.arguments)) for call in reply.calls]
    assert (reply.text, calls) == (content, [] if arguments is None else [("time", arguments)])


@pytest.mark.parametrize("text", ["[time(1, n=2)] So.", "[time(n=1 s=(2))] So.", f"[time(n={'(' * 200})] So."])
def test_a_broken_call_has_no_whole_arguments(text):
    reply = feed("pythonic", text)
    assert reply.text.endswith("So.")
    with pytest.raises(json.JSONDecodeError):
        json.loads(reply.calls[0].arguments)


def test_a_long_string_is_passed_on_as_it_comes():
    reply = feed("qwen3-coder", "<function=time>\n<parameter=s>\nline 1\nline 2\n</par", _TYPED, last=False)
    assert reply.calls[0].arguments == '{"s": "line 1\\nline 2'


PARSERS = sorted({forms[0].name.replace("_", "-") for forms in TOOL_FORMATS.values()})


@pytest.mark.parametrize("parser", PARSERS)
def test_garbled_calls_give_orderly_events_at_any_cut(parser):
    rng = random.Random(parser)
    call = Call("functions.time:0", "time", {"s": "a\\\n", "n": 1, "t": [{"k": None}]})
    pieces = re.findall(r"<[^<>]*>|\w+|\W", TOOL_FORMATS[parser][0].write([call, call]))
    for _ in range(40):
        garbled = list(pieces)
        for _ in range(3):
            place = rng.randrange(len(garbled))
            garbled[place : place + rng.randrange(3)] = rng.choices([*pieces, "'", "\\u"], k=rng.randrange(3))
        calls = feed(parser, "".join(garbled), _TYPED).calls
        assert [call.index for call in calls] == list(range(len(calls))) and all(call.name for call in calls)


@pytest.mark.parametrize("parser", PARSERS)
def test_a_parser_never_looks_at_more_than_a_tag_again(parser):
    """So its work is linear in the answer's length."""
    form = TOOL_FORMATS[parser][0]
    whole = form.write([Call("functions.time:0", "time", {"s": "a", "t": [{"k": 1}]})])
    for cut in range(len(whole)):
        for filler in (" ", "a", "<", "[", '"'):
            reader = ToolCallParser(markup(parser))
            reader.feed(whole[:cut] + filler * 60)
            assert len(reader._transcript.cursor.unread) < 30
