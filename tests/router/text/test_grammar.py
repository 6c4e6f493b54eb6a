"""Grammars from each kind of request, enforced on a random model, which would follow none by itself."""

import json
import re
import shutil

import jsonschema
import pytest
from rig import BACKEND
from sampling_cases import SCHEMA, TOOLS, preprocessor_for
from tiny import MARKERS

from batonserve import LLM, BatonError, RequestError, SamplingParams
from batonserve.router.call import Call, serving
from batonserve.router.tenant import Tenant
from batonserve.router.text.grammar.json_schema import patterns

USER = [{"role": "user", "content": "hello"}]
SCHEMAS = {tool["function"]["name"]: tool["function"]["parameters"] for tool in TOOLS}
STRICT = [{"function": tool["function"] | {"strict": True}} for tool in TOOLS]


@pytest.fixture(scope="module")
def llm(checkpoints):
    return LLM(checkpoints.chatty(), device="cpu", backend=BACKEND, cpu_threads=1)


def answers(llm, chat=(), **options):
    params = SamplingParams(**{"seed": 0, "n": 12, "max_tokens": 400, "temperature": 3} | options)
    return llm.chat(USER, params, use_tqdm=False, **{"enable_thinking": False} | dict(chat))[0].outputs


def called(outputs):
    for call in (call for output in outputs if output.finish_reason == "tool_calls" for call in output.tool_calls):
        jsonschema.validate(json.loads(call.arguments), SCHEMAS[call.name])
    return [[call.name for call in output.tool_calls] for output in outputs if output.finish_reason != "length"]


@pytest.mark.parametrize("schema", [SCHEMA, json.dumps(SCHEMA)], ids=["object", "text"])
def test_json(llm, schema):
    for output in answers(llm, guided_json=schema):
        jsonschema.validate(json.loads(output.text), SCHEMA)


@pytest.mark.parametrize(
    ("options", "pattern"),
    [
        ({"guided_regex": r"^[0-9]{3}/[é鱻]{1,9}!$"}, r"\d{3}/[é鱻]+!"),
        ({"guided_choice": ['a "b"', "c\\\n", "🚀", "|"]}, r'a "b"|c\\\n|🚀|\|'),
        ({"guided_grammar": 'start: "(" D ("+" D)? ")"\nD: /[0-9]/'}, r"\(\d(\+\d)?\)"),
        ({"guided_grammar": 'root ::= "(" d ("+" d)? ")"\nd ::= [0-9]'}, r"\(\d(\+\d)?\)"),
    ],
    ids=["regex", "choice", "lark", "gbnf"],
)
def test_patterns(llm, options, pattern):
    outputs = answers(llm, **options)
    assert all(re.fullmatch(pattern, output.text) and output.finish_reason == "stop" for output in outputs)
    assert len({output.text for output in outputs}) > 1


@pytest.mark.parametrize(("trigger", "token", "end"), [("@", 64, ";"), ("<tool_call>", 512, "</tool_call>")])
def test_a_structural_tag_holds_from_its_trigger(llm, trigger, token, end):
    structures = [
        {"begin": f"{trigger}{name}=", "schema": {"enum": [number]}, "end": end} for number, name in enumerate("ab")
    ]
    tag = {"structures": structures, "triggers": [trigger]}
    outputs = answers(llm, structural_tag=tag, logit_bias={token: 12, MARKERS["<|end|>"]: 7})
    tails = [tail for output in outputs if output.finish_reason == "stop" for tail in output.text.split(trigger)[1:]]
    assert len(tails) > 9 and all(tail.startswith((f"a=0{end}", f"b=1{end}")) for tail in tails)


@pytest.mark.parametrize(
    "parser", ["hermes", *(pytest.param(name, marks=pytest.mark.slow) for name in ("llama3_json", "ernie_x1"))]
)
def test_every_tool_choice(checkpoints, parser):
    llm = LLM(checkpoints.chatty(), device="cpu", backend=BACKEND, cpu_threads=1, tool_call_parser=parser)
    required = called(answers(llm, {"tools": TOOLS, "tool_choice": "required"}))
    assert all(required) and max(map(len, required)) > 1 and set().union(*required) == {"weather", "grade"}
    single = called(answers(llm, {"tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False}))
    assert {len(names) for names in single} == {1}
    named = {"type": "function", "function": {"name": "grade"}}
    assert called(answers(llm, {"tools": TOOLS, "tool_choice": named})) == [["grade"]] * 12
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [named]}}
    assert set().union(*called(answers(llm, {"tools": TOOLS, "tool_choice": allowed}))) == {"grade"}

    eager = {"logit_bias": {MARKERS["<tool_call>"]: 14, ord("{"): 15, MARKERS["<|end|>"]: 14}, "n": 24}
    assert {bool(names) for names in called(answers(llm, {"tools": STRICT}, **eager))} == {True, False}
    assert not any(called(answers(llm, {"tools": STRICT, "tool_choice": "none"}, **eager)))
    either = answers(llm, {"tools": TOOLS}, guided_json={"const": [1]}, n=24)
    assert {output.text for output in either} == {"", "[1]"} and any(called(either))


def test_a_grammar_waits_for_the_reasoning_and_its_budget(llm):
    for output in answers(llm, {"enable_thinking": True}, guided_choice=["yes", "no"], reasoning_max_tokens=20):
        assert output.text in ("yes", "no") and output.reasoning_content
        assert len([t for t in output.token_ids[: output.token_ids.index(511)] if t != 510]) <= 20
    undecided = answers(llm, {"enable_thinking": None}, guided_choice=["yes"], reasoning_max_tokens=0, n=40)
    assert {tuple(output.token_ids) for output in undecided} == {(510, 511, *b"yes", 514), (*b"yes", 514)}


_CHAIN = "start: r0\n" + "".join(f"r{i}: r{i + 1}\n" for i in range(9000)) + 'r9000: "a"'


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"guided_json": {"$ref": "#/nowhere"}}, "nowhere"),
        ({"guided_json": "{"}, "not JSON"),
        ({"guided_json": "[]"}, "JSON object"),
        ({"guided_regex": "(a"}, "unclosed group"),
        ({"guided_regex": "a" * 2**18}, "over 262144 characters"),
        ({"guided_choice": []}, "empty"),
        ({"guided_grammar": "start: missing"}, "missing"),
        ({"guided_grammar": "root ::= ("}, "GBNF"),
        ({"guided_grammar": _CHAIN}, "nested too deeply"),
        ({"structural_tag": {"structures": [{"begin": "a", "end": ""}], "triggers": ["b"]}}, "No trigger"),
        ({"structural_tag": {"triggers": ["b"]}}, "structures"),
    ],
    ids=range(11),
)
def test_a_grammar_that_cannot_be_enforced_is_refused(llm, options, words):
    with pytest.raises(RequestError, match=words) as caught:
        answers(llm, **options)
    assert [caught.value.param] == list(options)


def test_huge_bounds_are_enforced_as_they_are(llm):
    outputs = answers(llm, guided_json={"type": "array", "items": {"const": 1}, "minItems": 10**9}, max_tokens=30)
    assert all(re.fullmatch(r"\[(1, ?)+1?", output.text) and output.finish_reason == "length" for output in outputs)


@pytest.mark.slow
def test_a_tokenizer_in_another_format(checkpoints, tmp_path):
    folder = shutil.copytree(checkpoints.get(), tmp_path / "model")
    vocabulary = json.loads((folder / "tokenizer.json").read_text())["model"]["vocab"]
    (folder / "tokenizer.json").unlink()
    (folder / "vocab.json").write_text(json.dumps({piece: id for piece, id in vocabulary.items() if id < 500}))
    (folder / "merges.txt").write_text("")
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "Qwen2Tokenizer"}')
    llm = LLM(folder, device="cpu", backend=BACKEND, cpu_threads=1)
    assert llm.generate("a", SamplingParams(guided_choice=["é x"]), use_tqdm=False)[0].outputs[0].text == "é x"


def test_a_reasoning_parser_needs_its_token(checkpoints):
    with pytest.raises(BatonError, match="needs the token </think>"):
        LLM(checkpoints.get(), device="cpu", reasoning_parser="deepseek_r1")


def test_no_api_key_finds_anothers_grammar_in_a_cache(checkpoints):
    preprocessor = preprocessor_for(checkpoints.chatty())
    params = SamplingParams(guided_json={"type": "string", "pattern": "^a secret [0-9]+$"})
    misses = []
    for secret in (b"one", b"one", b"another"):
        with serving(Call(Tenant(None, secret))):
            preprocessor.prompts([[1]], params)
        misses.append([cached.cache_info().misses for cached in (preprocessor.sandbox._verdict, patterns._translate)])
    assert misses[0] == misses[1] and all(after > before for before, after in zip(*misses[1:], strict=True))
