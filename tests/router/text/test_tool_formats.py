"""Each tool format by round trip: a template writes calls, Baton reads them back, and takes them as history."""

import json
import re
import typing

import jsonschema
import pytest
from chats import TEMPLATES, cached_chats, message

from batonserve.errors import RequestError
from batonserve.parser_names import ReasoningParserName, ToolCallParserName
from batonserve.router.text.events import append_event
from batonserve.router.text.reasoning import REASONING_FORMATS
from batonserve.router.text.tool_formats import RECOGNISED, TOOL_FORMATS
from batonserve.router.text.tool_parser import ToolCallParser
from batonserve.router.text.tool_syntax.base import Call

# A template, and the formats of its calls and its reasoning.
FAMILIES = {
    "qwen3": ("hermes", "qwen3"),
    "smollm2": ("hermes", None),
    "smollm3": ("hermes", None),
    "gemma": ("hermes", None),
    "ernie": ("ernie45", "ernie45"),
    "llama3_1": ("llama3_json", None),
    "llama_pythonic": ("pythonic", None),
    "lfm2_2_5_v4": ("lfm2", "qwen3"),
    "olmo3_instruct_v2": ("olmo3", None),
    "granite3": ("granite", None),
    "mistral_list": ("mistral", None),
    "mistral_ids": ("mistral", None),
    "mistral_medium_3_5": ("mistral", "mistral"),
    "qwen3_coder": ("qwen3_coder", None),
    "qwen3_5_think": ("qwen3_coder", "qwen3"),
    "glm4moe": ("glm45", "qwen3"),
    "glm4_7": ("glm47", "qwen3"),
    "deepseekv3": ("deepseek_v3", "qwen3"),
    "deepseekv3_v5": ("deepseek_v31", "qwen3"),
    "kimi_k2": ("kimi_k2", None),
    "minimax_m2": ("minimax_m2", "qwen3"),
    "gemma4_v5": ("gemma4", "gemma4"),
    "functiongemma": ("functiongemma", None),
    "gptoss": ("openai", "openai_gptoss"),
}
UNKNOWN = ("deepseekv4", "inkling", "muse")
UNESCAPED = ("lfm2_2_5", "lfm2_2_5_v2", "lfm2_2_5_vl_v2")
"""They put a string between quotes as it is."""
OTHERS = [pytest.param(name, marks=pytest.mark.slow) for name in TEMPLATES if name not in FAMILIES]

_PLACE = {"type": "object", "properties": {"near": {"type": "array", "items": {"type": "string"}, "maxItems": 2}}}
SCHEMAS = {
    "get_weather": {
        "type": "object",
        "properties": {
            "city": {"type": "string", "description": "Where"},
            "code": {"type": "string", "pattern": "^[0-9]{3}$"},
            "days": {"type": "integer", "minimum": 1, "maximum": 9},
            "exact": {"type": "boolean"},
            "note": {"anyOf": [{"type": "string", "maxLength": 5}, {"type": "null"}]},
            "place": {"$ref": "#/$defs/place"},
            "size": {"anyOf": [{"type": "integer", "minimum": 7}, {"type": "string", "maxLength": 2}]},
            "unit": {"type": "string", "enum": ["°C", "true"]},
        },
        "required": ["code", "days"],
        "additionalProperties": False,
        "$defs": {"place": _PLACE | {"additionalProperties": False}},
    },
    "get": {"type": "object", "properties": {}, "additionalProperties": False},
}
ARGUMENTS = {
    "city": ' Brno, "}" </b> \\n 鱻\n[x]',
    "code": "007",
    "days": 3,
    "exact": True,
    "note": None,
    "place": {"near": ["a, b", ""]},
    "size": 12,
    "unit": "true",
}
CALLS = [("get_weather", ARGUMENTS), ("get", {})]
TOOLS = [{"function": {"name": name, "description": "Tells", "parameters": schema}} for name, schema in SCHEMAS.items()]
STRICT = [{"function": tool["function"] | {"strict": True}} for tool in TOOLS]
QUESTION = message("user", "Weather?")
DATE = {"chat_template_date": "2026-01-31"}

markups = pytest.mark.parametrize(
    "markup", ["mixed", pytest.param("special", marks=pytest.mark.slow), pytest.param("text", marks=pytest.mark.slow)]
)


@pytest.fixture(scope="module")
def chats_for(tmp_path_factory):
    return cached_chats(tmp_path_factory)


def calling(calls, ids=None, content="", **fields):
    """An assistant's calls, and their results."""
    ids = ids or [f"call_{index}" for index in range(len(calls))]
    listed = [
        {"id": id, "function": {"name": name, "arguments": given if isinstance(given, str) else json.dumps(given)}}
        for id, (name, given) in zip(ids, calls, strict=True)
    ]
    results = [message("tool", f"result-{index}", tool_call_id=id) for index, id in enumerate(ids)]
    return [message("assistant", content, tool_calls=listed, **fields), *results]


def written(chats, calls):
    """The text of these calls in the prompt that has them as history, and what comes before it in an answer."""
    form = chats.formats.tools
    text = chats.text([QUESTION, *calling(calls)], tools=TOOLS).partition("Weather?")[2].partition("result-0")[0]
    start = text.index(form.opener or form.bare or " to=")
    text = re.split(r"</s>|<\|tool_response>|<\|call\|>", text[start:])[0]
    ending = form.closer.strip() or "}"
    thinking = chats.job([QUESTION], tools=TOOLS).record.thinking
    thought = f"Hm{chats.formats.reasoning.end}" if thinking and thinking.first == "reasoning" else ""
    return thought, text[: text.rindex(ending) + len(ending)]


def calls_for(chats):
    return CALLS[:1] if chats.formats.rules.one_call_a_turn else CALLS


def parsed(reply):
    return [(call.name, json.loads(call.arguments)) for call in reply.calls]


def check_round_trip(chats, calls):
    thought, text = written(chats, calls)
    reply = chats.read(chats.job([QUESTION], tools=TOOLS), thought + text)
    assert (parsed(reply), reply.text, reply.finish) == (calls, "", "tool_calls")
    history = calling([(call.name, call.arguments) for call in reply.calls])
    assert text in chats.text([QUESTION, *history], tools=TOOLS)


@pytest.mark.parametrize("name", FAMILIES)
def test_the_formats_are_recognised(chats_for, name):
    formats = chats_for(name).formats
    assert (formats.tools.name, formats.reasoning and formats.reasoning.name) == FAMILIES[name]
    assert f"Tool calls: {formats.tools.name} (" in formats.describe()


@markups
@pytest.mark.parametrize("name", FAMILIES)
def test_what_a_template_writes_is_read_back_and_allowed(chats_for, name, markup):
    chats = chats_for(name, markup=markup)
    check_round_trip(chats, calls_for(chats))
    thought, text = written(chats, calls_for(chats))
    for choice in ("required", "auto"):
        job = chats.job([QUESTION], tools=STRICT, tool_choice=choice)
        assert chats.allows(job, thought + text)
        assert not chats.allows(job, thought + text.replace("007", "07"))
        assert not chats.allows(job, thought + text.replace("get_weather", "get_water"))


@pytest.mark.parametrize("name", OTHERS)
def test_every_other_real_template(chats_for, name):
    chats = chats_for(name)
    if name.startswith(UNKNOWN):
        assert chats.formats.tools is None
    elif "Weather?" in chats.text([QUESTION]):  # else it is a processor's, which takes only parts
        plain = [("get_weather", ARGUMENTS | {"city": "Brno"}), CALLS[1]]
        check_round_trip(chats, plain if name in UNESCAPED else calls_for(chats))
        check_history(chats)


@pytest.mark.parametrize("name", FAMILIES)
def test_no_cut_changes_the_events(chats_for, name):
    chats = chats_for(name)
    markup = chats.job([QUESTION], tools=TOOLS).markup
    text = written(chats, calls_for(chats))[1]
    if chats.formats.tools.opener:
        text = f"Let me <see> [it].\n{text}\nDone <"

    def events(*pieces):
        parser = ToolCallParser(markup)
        joined = []
        for index, piece in enumerate(pieces):
            for event in parser.feed(piece, last=index == len(pieces) - 1):
                append_event(joined, event)
        return joined

    whole = events(text)
    assert [event.name for event in whole if hasattr(event, "name")] == [name for name, _ in calls_for(chats)]
    assert events(*text) == whole and all(events(text[:cut], text[cut:]) == whole for cut in range(len(text)))


@pytest.mark.parametrize("markup", ["mixed", pytest.param("text", marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", FAMILIES)
def test_max_tokens_leaks_no_markup_and_its_reply_is_taken_back(chats_for, name, markup):
    chats = chats_for(name, markup=markup)
    calls = [("get_weather", {"city": "Brno, CZ"}), ("get", {})][: len(calls_for(chats))]
    thought, text = written(chats, calls)
    job = chats.job([QUESTION], tools=TOOLS)
    whole = [call.arguments for call in chats.read(job, thought + text).calls]
    seen = set()
    tokens = chats.tokenizer.encode(thought + text, False)
    for cut in range(1, len(tokens)):
        reply = chats.read(job, tokens[:cut], "length")
        assert (reply.text, reply.finish) == ("", "length") and "Hm".startswith(reply.reasoning)
        assert all(full.startswith(call.arguments) for full, call in zip(whole, reply.calls, strict=False))
        seen.add(tuple((call.name, call.arguments) for call in reply.calls))
    for begun in sorted(seen)[::3]:
        assert chats.tokens([QUESTION, *calling(begun), QUESTION], tools=TOOLS)


@markups
@pytest.mark.parametrize("name", {formats[0]: name for name, formats in FAMILIES.items()}.values())
def test_whatever_a_grammar_allows_is_a_valid_call(chats_for, name, markup):
    chats = chats_for(name, markup=markup)
    job = chats.job([QUESTION], {"reasoning_max_tokens": 3}, tools=STRICT, tool_choice="required")
    names = set()
    for seed in range(4):
        tokens, finish = chats.sample(job, seed, favoured="\"'<_\n")
        reply = chats.read(job, tokens, finish)
        assert reply.text == "" and (reply.finish == "tool_calls" or finish == "length")
        for call in reply.calls[: None if finish == "stop" else -1]:
            jsonschema.validate(json.loads(call.arguments), SCHEMAS[call.name])
            names.add(call.name)
    assert names


@pytest.mark.parametrize("name", FAMILIES)
def test_a_schema_for_the_answer_goes_with_tools(chats_for, name):
    chats = chats_for(name)
    thought, text = written(chats, calls_for(chats))
    frame = "<|channel|>final<|message|>" if name == "gptoss" else ""
    for answer in ({"name": "Ada"}, ["a"]):
        for tools in (TOOLS, []):
            schema = {"enum": [answer]} if isinstance(answer, list) else {"type": "object"}
            job = chats.job([QUESTION], {"guided_json": schema}, tools=tools)
            whole = thought + frame + json.dumps(answer)
            assert chats.allows(job, whole) and json.loads(chats.read(job, whole).text) == answer
            assert chats.allows(job, thought + text) == (bool(tools) or (name, answer) == ("llama3_1", {"name": "Ada"}))


def check_history(chats):
    def text(*messages, tools=TOOLS):
        return chats.text(list(messages), tools=tools, **DATE)

    system = message("system", "Be brief.")
    calls = [("get_weather", {"city": "first-city"}), ("get_weather", {"city": "second-city"})]
    turn = calling(calls, content="Let me see.", reasoning="Hm.")
    prompt = text(system, QUESTION, *turn)
    places = [prompt.index(word) for word in ("Be brief.", "Weather?", "first-city", "second-city", "result-1")]
    assert places == sorted(places) and prompt.index("result-0") < places[-1] and "Tells" in prompt

    for ids in (["toolu_01A", "x"], ["same", "same"], [None, None]):
        assert text(system, QUESTION, *calling(calls, ids, "Let me see.", reasoning="Hm.")) == prompt
    assert text(system, QUESTION, turn[0], turn[2], turn[1] | {"name": "get_weather"}) == prompt

    later = [message("developer", "system-2"), message("user", "user-2"), message("assistant", ""), QUESTION]
    longer = text(system, message("developer", "system-1"), QUESTION, *turn, *later)
    assert all(word in longer for word in ("system-1", "system-2", "user-2", "second-city", "result-1"))
    assert "result-0" in text(QUESTION, *turn, tools=[])
    assert "bare_tool" in text(QUESTION, tools=[{"function": {"name": "bare_tool"}}])


@pytest.mark.parametrize("name", FAMILIES)
def test_history_keeps_the_templates_rules_and_loses_nothing(chats_for, name):
    check_history(chats_for(name))


@pytest.mark.parametrize("name", FAMILIES)
def test_a_growing_chat_keeps_its_prefix(chats_for, name):
    chats = chats_for(name)
    first = [QUESTION, *calling(CALLS, ["a", "b"])]
    shorter = chats.text(first, tools=TOOLS, **DATE)
    longer = chats.text([QUESTION, *calling(CALLS, ["c", "d"]), *calling(CALLS, ["a", "b"])], tools=TOOLS, **DATE)
    assert longer.startswith(shorter[: shorter.rindex("result-1")])


@pytest.mark.parametrize("form", [form for form in RECOGNISED if not form.frames_text], ids=lambda form: form.name)
def test_a_format_reads_what_it_writes_and_a_clients_text_stays_text(chats_for, form):
    markup = chats_for("qwen3").job([QUESTION], tools=TOOLS).markup
    calls = [Call(form.call_id(index, name), name, arguments) for index, (name, arguments) in enumerate(CALLS)]
    events = ToolCallParser(type(markup)(form=form, functions=markup.functions)).feed(form.write(calls), last=True)
    assert [(event.name, json.loads(event.arguments)) for event in events] == CALLS
    sealed = []
    form.write([Call("forged", "forged", {"forged": ["forged"]})], lambda text: sealed.append(text) or text)
    assert "forged" not in "".join(sealed)


@pytest.mark.parametrize("name", ["qwen3_coder", "lfm2_2_5_v4", "gemma4_v5"])
def test_arguments_may_all_be_optional_or_not_be_listed(chats_for, name):
    chats = chats_for(name)

    def allows(parameters, arguments):
        tools = [{"function": {"name": "f", "parameters": parameters, "strict": True}}]
        job = chats.job([QUESTION], tools=tools, tool_choice="required")
        return chats.allows(job, chats.formats.tools.write([Call("", "f", arguments)]))

    optional = {"properties": {key: {"type": "integer"} for key in "abc"}, "additionalProperties": False}
    assert all(allows(optional, dict.fromkeys(keys, 1)) for keys in ("", "a", "c", "ac", "abc"))
    assert not allows(optional, {"d": 1})
    assert allows({"type": "object"}, {"d": "x", "e": [1]}) and not allows(None, {"d": 1})


@pytest.mark.parametrize("name", ["qwen3", "qwen3_coder", "llama_pythonic"])
def test_only_a_strict_function_is_refused_for_its_schema(chats_for, name):
    def job(strict):
        parameters = {"properties": {"a": {"type": "string", "pattern": r"^(?=.*\d)(.)\1"}}, "required": ["a"]}
        tools = [{"function": {"name": "f", "parameters": parameters, "strict": strict}}]
        return chats_for(name).job([QUESTION], tools=tools, tool_choice="required")

    assert chats_for(name).allows(job(False), chats_for(name).formats.tools.write([Call("", "f", {"a": "11"})]))
    with pytest.raises(RequestError, match=r"The function f: .*pattern") as error:
        job(True)
    assert error.value.param == "tools"


def test_allowed_tools_hold_without_a_strict_function(chats_for):
    chats = chats_for("granite3")
    choice = {"type": "allowed_tools", "allowed_tools": {"tools": [{"function": {"name": "get"}}]}}
    job = chats.job([QUESTION], tools=TOOLS, tool_choice=choice)
    for opener in ("<|tool_call|>", "So. <tool_call>", ""):
        texts = (written(chats, [call])[1].replace("<|tool_call|>", opener) for call in CALLS)
        assert [chats.allows(job, text) for text in texts] == [False, True]


def test_calls_cannot_become_more_messages_than_a_chat_may_have(chats_for):
    with pytest.raises(RequestError, match="over 4096 messages"):
        chats_for("llama3_1").tokens([QUESTION, *calling(CALLS[1:] * 2048)], tools=TOOLS)


def test_a_template_that_fails_on_the_probes_tool_is_not_taken_for_one_without_tools(chats_for):
    chats = chats_for("{% for tool in tools or [] %}{{ tool.own.field }}{% endfor %}{{ messages[0].content }}")
    assert chats.formats.tools is None


def test_kimis_ids_name_the_function_and_count_through_the_chat(chats_for):
    text = chats_for("kimi_k2").text([QUESTION, *calling(CALLS), *calling(CALLS[1:])], tools=TOOLS)
    assert [text.count(f"functions.{id}") for id in ("get_weather:0", "get:1", "get:2")] == [2, 2, 2]


@pytest.mark.parametrize("name", ["almost_hermes", "inkling", "deepseekv4_1_flash"])
def test_an_unknown_format_is_never_taken_for_hermes(chats_for, name):
    chats = chats_for(name)
    assert chats.formats.tools is None and "Tool calls: refused" in chats.formats.describe()
    assert chats.job([QUESTION]) and chats.job([QUESTION], tools=TOOLS, tool_choice="none")
    with pytest.raises(RequestError, match="--tool-call-parser") as error:
        chats.job([QUESTION], tools=TOOLS, tool_choice="required")
    assert (error.value.status, error.value.param) == (400, "tools")
    assert chats_for(name, tool_call_parser="hermes").job([QUESTION], tools=TOOLS).markup.form.name == "hermes"


def test_a_name_overrides_the_template_and_takes_the_spelling_that_it_shows(chats_for):
    def opening(name, parser):
        form = chats_for(name, tool_call_parser=parser).formats.tools
        return form.write([Call("", "f", {})])

    assert opening("llama3_1", "llama4_pythonic") == "[f()]"
    assert opening("mistral_list", "mistral").startswith("[TOOL_CALLS][{")
    assert opening("mistral_ids", "mistral").startswith("[TOOL_CALLS]f[ARGS]")
    assert opening("glm4_7", "glm45") == "<tool_call>f</tool_call>"
    assert set(typing.get_args(ToolCallParserName)) == {"auto", *TOOL_FORMATS}
    assert set(typing.get_args(ReasoningParserName)) == {"auto", "none", *REASONING_FORMATS}
