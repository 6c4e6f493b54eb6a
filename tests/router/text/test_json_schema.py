"""Schemas as grammars: random walks through llguidance's matcher, judged by jsonschema and by pydantic."""

import decimal
import itertools
import json
import re
from random import Random

import jsonschema
import numpy as np
import pydantic
import pytest
from json_schemas import (
    INTEGER,
    NUMBER,
    PYDANTIC_TYPES,
    TEXT,
    WRITTEN,
    Colour,
    Pet,
    closed,
    random_schema,
    random_type,
    text,
)
from llguidance import LLMatcher, LLTokenizer
from rig import BACKEND

from batonserve import LLM, RequestError, SamplingParams
from batonserve.engine.sampling.grammars import PARSER_LIMITS
from batonserve.router.text.grammar.json_schema import ANY_TEXT, Budget, argument_rules, json_rule
from batonserve.router.text.grammar.json_schema.keywords import CONSTRAINTS
from batonserve.router.text.grammar.pattern_sandbox import CPU_SECONDS, GrammarProbe
from batonserve.router.text.grammar.writer import MAX_GRAMMAR_CHARACTERS

BYTES = LLTokenizer("byte")


def weights(*groups):
    result = np.ones(BYTES.vocab_size)
    result[128:256] = 0.1
    for characters, weight in groups:
        result[list(characters.encode())] = weight
    return result


WANDERING = weights(('"]}', 12), ("abmzA09\\,.:/@[{", 6))
ENDING = weights(('"]}', 3000), ("amzA0.@", 300), ("[{,", 0.02))


def walks(rule, count, seed=0):
    """The texts of those that end. None may fail on the way."""
    random = np.random.default_rng(seed)
    start = LLMatcher(BYTES, f"start: {rule}", log_level=0, limits=PARSER_LIMITS)
    texts = []
    for _ in range(count):
        matcher = start.deep_copy()
        written = bytearray()
        patience = random.integers(80)
        for step, draw in enumerate(random.random(400)):
            allowed = np.frombuffer(matcher.compute_logit_bias(), np.uint8) > 0
            assert not matcher.is_error(), (matcher.get_error(), bytes(written))
            sums = np.cumsum(allowed * (WANDERING if step < patience else ENDING))
            token = int(np.searchsorted(sums, draw * sums[-1], side="right"))
            if token == BYTES.eos_token:
                texts.append(written.decode())
                break
            assert matcher.consume_token(token)
            written.append(token)
    return texts


def allows(rule, value):
    return GrammarProbe(f"start: {rule}").accepts(json.dumps(value, ensure_ascii=False).encode())


def is_multiple(validator, step, value, schema):
    """jsonschema's own divides doubles, and finds that 0.07 is no multiple of 0.01."""
    with decimal.localcontext(prec=1000):
        if validator.is_type(value, "number") and decimal.Decimal(repr(value)) % decimal.Decimal(repr(step)):
            yield jsonschema.ValidationError(f"{value} is not a multiple of {step}")


def validator(schema):
    draft = jsonschema.validators.validator_for(schema)
    formats = jsonschema.FormatChecker(["date", "email", "ipv4", "ipv6", "uuid"])
    return jsonschema.validators.extend(draft, {"multipleOf": is_multiple})(schema, format_checker=formats)


def check(schema, examples, count, seed=0):
    rule = json_rule(schema)
    texts = walks(rule, count, seed)
    judge = validator(schema)
    for value in [*examples, *map(json.loads, texts)]:
        judge.validate(value)
    assert [example for example in examples if not allows(rule, example)] == []
    return texts


@pytest.mark.parametrize(("kind", "example"), PYDANTIC_TYPES, ids=range(len(PYDANTIC_TYPES)))
def test_each_of_pydantics_types(kind, example):
    adapter = pydantic.TypeAdapter(kind)
    texts = check(adapter.json_schema(), [example], 20)
    assert len(texts) > 10
    for answer in texts:
        adapter.validate_json(answer)


def test_random_models_of_pydantics_types():
    ended = 0
    for seed in range(60):
        kind, example = random_type(Random(seed), depth=1 + seed % 3)
        adapter = pydantic.TypeAdapter(kind)
        for answer in check(adapter.json_schema(), [example], 4, seed):
            adapter.validate_json(answer)
            ended += 1
    assert ended > 200


@pytest.mark.parametrize("name", WRITTEN)
def test_what_clients_write(name):
    assert len(check(*WRITTEN[name], 20)) > 10


def test_any_schema_is_enforced_or_refused_and_never_refused_if_lenient():
    enforced = 0
    for seed in range(200):
        schema = random_schema(Random(seed), depth=1 + seed % 3)
        walks(json_rule(schema, lenient=True), 1, seed)
        try:
            enforced += bool(check(schema, [], 6, seed))
        except RequestError as error:
            assert " at #" in str(error), seed
    assert enforced > 100


def test_any_value_in_any_keyword_gets_a_rule_or_a_clear_error():
    junk = [None, True, -1, 0, 1e308, 1.5, 10**400, "", "#", "(", "integer", [], [1], ["a"], [[]], [{}], {}, {"a": 1}]
    junk += [{"a": {}}, {"a": ["b"]}, {"propertyName": []}, "#/%zz/0", "http://[", float("inf")]
    keywords = [*sorted(CONSTRAINTS), "$id", "$anchor", "then", "else", "discriminator", "nullable", "additionalItems"]
    for seed in range(500):
        random = Random(seed)
        schema = {keyword: random.choice(junk) for keyword in random.sample(keywords, 1 + seed % 5)}
        GrammarProbe(f"start: {json_rule(schema, lenient=True)}")
        try:
            rule = json_rule(schema)
        except RequestError as error:
            assert " at #" in str(error), schema
        else:
            assert not GrammarProbe(f"start: {rule}").is_empty, schema


class Order(pydantic.BaseModel):
    pet: Pet = pydantic.Field(description="Whose it is.")
    colour: Colour = pydantic.Field(description="What it looks like.")
    count: int | None = None


def test_the_strict_schemas_of_the_sdks():
    from agents.strict_schema import ensure_strict_json_schema
    from langchain_core.utils.function_calling import convert_to_openai_tool
    from openai import pydantic_function_tool

    example = {"pet": {"kind": "cat", "lives": 1}, "colour": "red", "count": 2}
    for schema in (
        pydantic_function_tool(Order)["function"]["parameters"],
        ensure_strict_json_schema(Order.model_json_schema()),
        convert_to_openai_tool(Order, strict=True)["function"]["parameters"],
    ):
        assert [Order.model_validate_json(answer) for answer in check(schema, [example], 10)]


def test_a_range_has_exactly_its_numbers():
    random = Random(0)
    spellings = [f"{sign}{whole}{part}" for sign in ("", "-") for whole in (0, 1, 9, 10, 99, 100, 105)
                 for part in ("", ".0", ".05", ".1", ".5", ".50", ".55", ".551", ".9")]  # fmt: skip
    spellings = [spelling for spelling in spellings if not re.fullmatch(r"-0\.?0*", spelling)]
    for _ in range(80):
        low, high = sorted(map(float, random.sample(spellings, 2)))
        keywords = random.choice(["minimum", "exclusiveMinimum"]), random.choice(["maximum", "exclusiveMaximum"])
        bounds = list(zip(keywords, (low, high), strict=True))
        schema = NUMBER | dict(random.sample(bounds, random.randint(1, 2)))
        probe = GrammarProbe(f"start: {json_rule(schema)}")
        judge = validator(schema)
        assert [s for s in spellings if probe.accepts(s.encode()) != judge.is_valid(float(s))] == [], schema


def test_a_pattern_has_exactly_its_strings():
    atoms = ["a", "b", '"', r"\\", ".", "[^a]", r"[\"a-b]", r"\w", r"\W", "(a|b$)", "(?=.b)", "(?!a)", "(?!.*b$)", "$"]
    strings = ["".join(letters) for size in range(4) for letters in itertools.product('ab"\\', repeat=size)]
    for seed in range(150):
        random = Random(seed)
        parts = random.choices(atoms, k=random.randint(1, 4))
        parts = [part if part[0] in "($" else part + random.choice(["", "", "*", "+?", "{1,2}"]) for part in parts]
        pattern = random.choice(["", "^", "^b|^", "(^|a)"]) + "".join(parts)
        for schema, wanted in [({"pattern": pattern}, True), ({"not": {"pattern": pattern}}, False)]:
            probe = GrammarProbe(f"start: {json_rule({'anyOf': [{'const': 0}, TEXT | schema]}, lenient=False)}")
            accepted = [string for string in strings if probe.accepts(json.dumps(string).encode())]
            assert accepted == [string for string in strings if bool(re.search(pattern, string)) == wanted], schema


@pytest.mark.parametrize(
    ("schema", "invalid"),
    [
        ({"type": "object", "properties": {"a": TEXT}}, r'{"a":"","\u0061":1}'),
        (NUMBER | {"exclusiveMaximum": 1}, "0.99999999999999999999"),
        (NUMBER | {"exclusiveMinimum": 0}, f"0.{'0' * 400}1"),
        (NUMBER, "1e999"),
        (NUMBER | {"multipleOf": 1.5}, "7320449990180978000001"),
        (text(format="date"), '"1900-02-29"'),
        (text(pattern=r"^\W$"), '"é"'),
        (text(pattern=r"^\w$"), '"é"'),
        (text(pattern="^.$"), '"\u2028"'),
        (text(pattern=r"(?i)^[\n]$"), r'"\N"'),
        ({"enum": [1, True], "type": "integer"}, "true"),
    ],
)
def test_what_some_validator_would_refuse_cannot_be_written(schema, invalid):
    assert not GrammarProbe(f"start: {json_rule(schema)}").accepts(invalid.encode())


def test_a_set_of_the_most_values():
    schema = {"type": "array", "uniqueItems": True, "items": INTEGER | {"minimum": 1, "maximum": 64}, "minItems": 64}
    assert check(schema, [list(range(64, 0, -1))], 1)


def test_a_property_in_a_pattern():
    rule = json_rule(text(pattern=r"^\p{Greek}\P{L}\ud83d\ude80$"))
    assert [allows(rule, value) for value in ("λ\n🚀", "a\n🚀", "λa🚀")] == [True, False, False]


def test_openapis_nullable():
    assert allows(json_rule(text(enum=["a"], nullable=True)), None)


def chain(length, link):
    definitions = {str(i): link({"$ref": f"#/$defs/{i + 1}"}) for i in range(length)}
    return {"$ref": "#/properties/x/$defs/0"} | json.loads(
        json.dumps({"$defs": definitions | {str(length): TEXT}}).replace("#/", "#/properties/x/")
    )


REFUSED = {
    "type at #/properties/x is not one of JSON's: 'strung'": {"type": "strung"},
    "required at #/properties/x must be an array": {"required": True},
    "minLength at #/properties/x must be at most": text(minLength=10**18),
    "maximum at #/properties/x must be a finite number": NUMBER | {"maximum": "9"},
    "subschema at #/properties/x/items must be": {"items": "string"},
    "pattern at #/properties/x has a look-behind": text(pattern="(?<!a)b"),
    r"pattern at #/properties/x has \1": text(pattern=r"(a)\1"),
    "pattern at #/properties/x has an unclosed": text(pattern="(a"),
    "pattern at #/properties/x cannot be enforced": text(pattern=r"\p{Nonsense}"),
    "pattern at #/properties/x is too complex": text(pattern="((?=a)|(?=b))" * 40),
    "pattern at #/properties/x has repetitions": text(pattern="^(a{99999}){99999}$"),
    "patternProperties at #/properties/x has": {"patternProperties": {r"\bx": TEXT}},
    "format at #/properties/x is regex": text(format="regex"),
    "contentSchema at #/properties/x": pydantic.TypeAdapter(pydantic.Json[int]).json_schema(),
    "uniqueItems at #/properties/x can be enforced only": pydantic.TypeAdapter(set[str]).json_schema(),
    "minProperties at #/properties/x needs several keys": {"type": "object", "minProperties": 2},
    "multipleOf at #/properties/x needs bounds": INTEGER | {"multipleOf": 86401},
    "contains at #/properties/x": {"contains": TEXT},
    "unevaluatedProperties at #/properties/x": {"allOf": [{}], "unevaluatedProperties": False},
    "oneOf at #/properties/x cannot be enforced": {"oneOf": [INTEGER, NUMBER]},
    "not at #/properties/x cannot be enforced": NUMBER | {"not": INTEGER},
    "$ref at #/properties/x leads to nothing": {"$ref": "#/nowhere"},
    "leads to nothing within the schema: 'other.json'": {"$ref": "other.json"},
    "$ref at #/properties/x leads back to itself": {"$ref": "#/properties/x"},
    "it requires itself without end": {"$ref": "#"},
    "at #/properties/x, with its type, pattern, maxLength": text(pattern="^a{3}$", maxLength=2),
    "at #/properties/x, with its type, minimum, maximum": INTEGER | {"minimum": 0.2, "maximum": 0.8},
    "at #/properties/x, with its type, exclusiveMinimum": NUMBER | {"exclusiveMinimum": 1.7976931348623157e308},
    "nested too deeply at": chain(5000, lambda reference: reference),
    "nested too deeply: over": chain(2000, lambda reference: {"type": "array", "items": reference}),
    "too complex": {"allOf": [{"anyOf": [{"required": [f"a{i}"]}, {"required": [f"b{i}"]}]} for i in range(40)]},
    "properties at #/properties/x are too many": closed(dict.fromkeys(map(str, range(1100)), TEXT)),
    "over 262144 characters": {"enum": [f"{i:060}" for i in range(100_000)]},
}


@pytest.mark.parametrize("words", REFUSED)
def test_what_cannot_be_enforced_is_named_or_if_lenient_left_out(words):
    schema = closed({"x": REFUSED[words], "y": INTEGER}, required=["x", "y"])
    with pytest.raises(RequestError, match=re.escape(words)):
        json_rule(schema)
    calls = list(map(json.loads, walks(json_rule(schema, lenient=True), 4)))
    assert calls and all("x" in call and isinstance(call["y"], int) for call in calls)


def test_a_pattern_that_takes_too_long_costs_only_its_own_request():
    budget = Budget()
    slow = text(pattern=r"((.*(.?\w+\S*)+){2,99999}.{3}){1,200}b$", enum=["a" * 3000])
    with pytest.raises(RequestError, match="pattern at # cannot be enforced"):
        json_rule(slow, budget=budget)
    assert not allows(json_rule(text(pattern="^a$")), "b")
    budget.pattern_seconds = CPU_SECONDS
    assert allows(json_rule(text(pattern="^a$"), True, budget), "b")


def test_a_lenient_schema_keeps_what_can_be_enforced():
    rule = json_rule({"type": "dict", "properties": {"a": {"type": "STRING", "pattern": r"\b", "maxLength": 1}}}, True)
    assert [allows(rule, value) for value in ({"a": "x"}, {"a": "xy"}, {"a": 1}, [])] == [True, False, False, False]


def test_references_that_double_at_each_level_are_written_once():
    for link in (lambda ref: {"anyOf": [ref, ref]}, lambda ref: closed({"a": ref, "b": ref})):
        assert len(json_rule(closed({"x": chain(22, link)}))) < 5000


def test_lenient_functions_always_fit_one_grammar():
    budget = Budget()
    schema = closed({"x": {"enum": [f"{i:030}" for i in range(500)]}} | dict.fromkeys(map(str, range(40)), TEXT))
    rules = [json_rule(schema, True, budget) for _ in range(128)]
    assert sum(map(len, rules)) < MAX_GRAMMAR_CHARACTERS - 128 * 100
    assert not allows(rules[0], {"x": ""}) and allows(rules[-1], {"x": ""})


def test_arguments_have_rules_for_bare_strings():
    properties = {"free": TEXT, "code": text(pattern='^"\\d\n$'), "size": {"enum": ["a\\", 1]}, "never": False}
    schema = {"$ref": "#/$defs/a", "$defs": {"a": closed(properties | {"n": INTEGER}, required=["size"])}}
    [[free, code, size, n]] = argument_rules(schema)
    assert (free.text, free.other, free.required) == (ANY_TEXT, None, False)
    assert {re.sub(r"\d", "0", answer) for answer in walks(f"CODE\nCODE: {code.text}", 9)} == {'"0\n'}
    assert (walks(size.text, 1), walks(size.other, 1), size.required) == (["a\\"], ["1"], True)
    assert set(walks(size.json, 20)) == {r'"a\\"', "1"}
    assert (n.name, n.text, n.other) == ("n", None, n.json)
    with pytest.raises(RequestError, match="minProperties at #"):
        argument_rules(closed(properties, minProperties=1))


@pytest.mark.parametrize("quote", ['"<q>"', "<[256]>"], ids=["text", "token"])
def test_gemmas_notation(quote):
    schema = closed({"B": {"type": "object"}, "a": {"type": "array", "items": {"enum": ['"', None]}}, "c:": TEXT})
    start = LLMatcher(BYTES, f"start: {json_rule(schema, quote=(quote, '<q>'))}", log_level=0)

    def accepts(answer):
        mark = list(b"<q>") if quote == '"<q>"' else [256]
        tokens = [token for byte in answer.encode() for token in (mark if byte == ord("`") else [byte])]
        matcher = start.deep_copy()
        return matcher.consume_tokens(tokens) and matcher.is_accepting()

    assert accepts('{a:[`"`,null],B:{my key:1,`x:y`:``,z:[true]},`c:`:`\n\\`}')
    assert not any(map(accepts, ["{B:{},a:[]}", "{a: []}", '{"a":[]}', "{a:[`x`]}", "{`c:`:`<q>`}"]))


@pytest.fixture(scope="module")
def llm(checkpoints):
    return LLM(checkpoints.chatty(), device="cpu", backend=BACKEND, cpu_threads=1)


def answers(llm, chat=(), **options):
    params = SamplingParams(seed=0, n=6, max_tokens=200, temperature=3, **options)
    messages = [{"role": "user", "content": "hello"}]
    return llm.chat(messages, params, use_tqdm=False, enable_thinking=False, **dict(chat))[0].outputs


def test_a_model_answers_within_the_schema(llm):
    names = ["a pattern for a listed key alone", "zod record of an enum", "tags with defaults"]
    schema = closed({str(i): WRITTEN[name][0] for i, name in enumerate(names)}, required=["0", "1", "2"])
    outputs = answers(llm, guided_json=schema, logit_bias={ord("}"): 30, ord('"'): 20})
    assert [validator(schema).is_valid(json.loads(output.text)) for output in outputs] == [True] * 6


def test_only_a_strict_function_is_refused(llm):
    parameters = closed({"a": text(pattern="^(?=a)(?<!b).$", maxLength=1)}, required=["a"])
    chat = {"tool_choice": "required", "parallel_tool_calls": False}
    function = {"name": "f", "parameters": parameters}
    outputs = answers(llm, chat | {"tools": [{"function": function}]})
    assert [list(json.loads(output.tool_calls[0].arguments)) for output in outputs] == [["a"]] * 6
    with pytest.raises(RequestError, match="pattern at #/properties/a has a look-behind"):
        answers(llm, chat | {"tools": [{"function": function | {"strict": True}}]})


def test_deep_and_wide_schemas_pass_the_sandbox(llm):
    wide = closed(dict.fromkeys(map(str, range(1000)), INTEGER))
    deep = closed({"x": chain(50, lambda ref: closed({"a": INTEGER, "b": {"anyOf": [ref, TEXT]}, "c": INTEGER}))})
    for schema in (wide, deep):
        assert all(output.text.startswith("{") for output in answers(llm, guided_json=schema))
