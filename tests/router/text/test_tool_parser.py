"""Reasoning and tool calls in an answer, however its tokens arrive."""

import pytest
import transformers
from tiny import SMOL

from batonserve.messages import Output, Record
from batonserve.models.loading.source import find_model
from batonserve.router.text.events import TextDelta
from batonserve.router.text.output_formats import REASONING_FORMATS, TOOL_FORMATS, spell_out_tools, tool_format
from batonserve.router.text.postprocessor import Answer, Delta
from batonserve.router.text.tokenizer import Tokenizer
from batonserve.router.text.tool_parser import Markup, ToolCallParser
from batonserve.sampling_params import SamplingParams
from batonserve.thinking import Thinking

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


def markup(parser, reasoning=None, one_call=False):
    dropped = REASONING_FORMATS[reasoning].dropped if reasoning else ()
    return Markup(dropped, TOOL_FORMATS.get(parser), frozenset(["weather", "time"]), one_call)


def read(tokenizer, text, parser=None, reasoning=None, at_once=1, finish="stop", one_call=False, **options):
    markers = map(tokenizer.core.token_to_id, ["<think>", "</think>"])
    thinking = reasoning and Thinking(*markers, REASONING_FORMATS[reasoning].first)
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
        reader, said, called = ToolCallParser(markup(parser)), Delta(), Delta()
        for index, piece in enumerate(pieces):
            content, calls = reader.feed(piece, last=index == len(pieces) - 1)
            said.add(TextDelta(content))
            called.add(*calls)
        return said.text, called.calls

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
    assert read(tokenizer, text, parser) == ("", text, [], "stop")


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


def test_the_format_is_told_from_the_template():
    found = [tool_format("auto", template) for template in ("ipython", "<response><tool_call>", "<tool_call>")]
    assert found == [TOOL_FORMATS[name] for name in ("llama3-json", "ernie-x1", "hermes")]


def test_tools_are_spelled_out_for_a_template_without_them():
    call = {"function": {"name": "time", "arguments": {"zone": "CET"}}}
    messages = [{"role": "assistant", "content": "", "tool_calls": [call]}, {"role": "tool", "content": "noon"}]
    system, assistant, result = spell_out_tools(messages, [{"function": {"name": "time"}}], TOOL_FORMATS["hermes"])
    assert system["role"] == "system" and '{"name": "time"}' in system["content"]
    assert assistant["content"] == '<tool_call>\n{"name": "time", "arguments": {"zone": "CET"}}\n</tool_call>'
    assert result == {"role": "user", "content": "<tool_response>\nnoon\n</tool_response>"}
