"""Schemas in the forms that clients' libraries write, and generators of random ones."""

import datetime
import decimal
import enum
import fractions
import ipaddress
import pathlib
import uuid
from typing import Annotated, Any, Literal, NamedTuple, Union

import pydantic
from pydantic import BaseModel, Field
from typing_extensions import TypedDict


class Colour(enum.Enum):
    RED = "red"
    GREEN = 'gr"ün'
    BLUE = "blue"


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"
    lives: int = 9


class Dog(BaseModel):
    kind: Literal["dog", "wolf"] = "dog"
    lives: str = "one"


class Sum(BaseModel):
    kind: Literal["sum"] = "sum"
    terms: list[Annotated[Union["Sum", Cat], Field(discriminator="kind")]] = Field(max_length=2)


class Tree(BaseModel, extra="forbid"):
    left: "Tree | None" = Field(None, description="A branch.")


class Point(NamedTuple):
    x: int
    y: int = 0


class Film(TypedDict, total=False):
    title: str
    year: int


Pet = Annotated[Cat | Dog, Field(discriminator="kind")]
_ID = "123e4567-e89b-42d3-a456-426614174000"

PYDANTIC_TYPES = [
    (str, 'a "b"\n\\ é 🚀\x01\x7f'),
    (int, -(10**30)),
    (pydantic.FiniteFloat, -1.5e-200),
    (bool, True),
    (None, None),
    (Any, {"a": [1, None, {"b": 2.5}]}),
    (Colour, 'gr"ün'),
    (Literal[1, "1", None], "1"),
    (pydantic.conint(gt=-13, lt=1001), 1000),
    (pydantic.conint(ge=0, multiple_of=7), 7007),
    (pydantic.conint(ge=0, le=86400, multiple_of=900), 2700),
    (pydantic.confloat(gt=0, le=0.55), 0.5),
    (pydantic.confloat(gt=0, lt=1), 3e-05),
    (pydantic.confloat(gt=-1.25, lt=-1), -1.2),
    (pydantic.confloat(ge=0, le=999, multiple_of=0.01), 19.9),
    (pydantic.confloat(ge=-500, le=500, multiple_of=0.25), -1.5),
    (pydantic.confloat(ge=0, le=7, multiple_of=0.07), 0.7),
    (Annotated[int | float, Field(gt=2)], 2.5),
    (pydantic.constr(min_length=2, max_length=3), "🚀\n"),
    (pydantic.constr(pattern=r"^\w+\W\S\D$"), "a_1-é!"),
    (pydantic.constr(pattern=r"(?i)^[a-c]{2}\s[α-ω]$", max_length=9), "aB\tλ"),
    (pydantic.conbytes(max_length=3), "abc"),
    (pydantic.Base64Bytes, "aGk="),
    (pydantic.Base64UrlBytes, "-_8="),
    (pydantic.SecretStr, "hush"),
    (pathlib.Path, "/a b/c"),
    (fractions.Fraction, "-1/3"),
    (Annotated[decimal.Decimal, pydantic.WithJsonSchema({"type": "number"})], 1.25),
    (datetime.date, "2024-02-29"),
    (datetime.time, "23:59:59+05:30"),
    (pydantic.AwareDatetime, "2000-02-29T12:00:00.250Z"),
    (datetime.timedelta, "P3DT1H30S"),
    (uuid.UUID, _ID),
    (pydantic.UUID4, _ID),
    (pydantic.IPvAnyAddress, "2001:db8::1"),
    (pydantic.IPvAnyInterface, "10.1.2.3/8"),
    (ipaddress.IPv4Network, "172.16.0.0/12"),
    (ipaddress.IPv6Network, "2001:db8:0:ff00::/56"),
    (pydantic.HttpUrl, "https://a-b.example.com:8080/x%20y?q=1&r=/#top"),
    (pydantic.AnyUrl, "mailto:a@example.com"),
    (set[Colour], ["blue", "red"]),
    (pydantic.conset(pydantic.conint(ge=1, le=7), min_length=2, max_length=3), [7, 1, 3]),
    (tuple[int, str], [1, "a"]),
    (tuple[()], []),
    (Point, [1]),
    (Film, {"year": 1927}),
    (dict[Colour, int], {"red": 1, "blue": 2}),
    (dict[uuid.UUID, int], {_ID: 1}),
    (dict[pydantic.constr(pattern="^a", max_length=4), int], {"ab": 1, "a": 2}),
    (Annotated[dict[str, int], Field(min_length=1, max_length=2)], {"b": 1, "a": 2}),
    (Pet, {"kind": "wolf"}),
    (Sum, {"terms": [{"kind": "sum", "terms": [{"kind": "cat"}]}]}),
    (Tree, {"left": {"left": None}}),
]
"""Each with an ordinary value, which its grammar must allow."""


def random_type(random, depth):
    """And a value of it."""
    if depth == 0:
        return random.choice(PYDANTIC_TYPES)
    first, value = random_type(random, depth - 1)
    second, other = random_type(random, random.randrange(depth))
    name = f"Model{random.getrandbits(32)}"
    match random.randrange(7):
        case 0:
            return Annotated[list[first], Field(min_length=1, max_length=3)], [value, value]
        case 1:
            return tuple[first, second], [value, other]
        case 2:
            return dict[str, first], {"k": value}
        case 3:
            return Union[first, second, None], other  # noqa: UP007
        case 4:
            left = pydantic.create_model(f"{name}L", tag=(Literal[1], 1), a=(first, ...))
            right = pydantic.create_model(f"{name}R", tag=(Literal[2], 2), a=(second | None if second else None, None))
            return Annotated[left | right, Field(discriminator="tag")], {"tag": 1, "a": value}
    config = pydantic.ConfigDict(extra=random.choice(["forbid", "ignore", "allow"]))
    fields = {"a": (first, Field(alias="a/é", description="Text.")), "b": (second, None)}
    return pydantic.create_model(name, __config__=config, **fields), {"a/é": value, "b": other}


def closed(properties, **keywords):
    return {"type": "object", "properties": properties, "additionalProperties": False} | keywords


def text(**keywords):
    return {"type": "string"} | keywords


TEXT = text()
NUMBER = {"type": "number"}
INTEGER = {"type": "integer"}
_DRAFT_7 = {"$schema": "http://json-schema.org/draft-07/schema#"}
_DRAFT_4 = {"$schema": "http://json-schema.org/draft-04/schema#"}


def _tagged(tag, **keywords):
    return {"type": "object", "properties": {"k": text(const=tag), "n": NUMBER}} | keywords


WRITTEN = {
    "zod record": ({"type": "object", "propertyNames": TEXT, "additionalProperties": NUMBER}, [{"b": 1, "a": 2}]),
    "zod record of an enum": (
        {"type": "object", "propertyNames": text(enum=["a", "b"]), "additionalProperties": NUMBER, "required": ["a"]},
        [{"a": 1}, {"a": 1, "b": 2}],
    ),
    "zod record of numbers": (
        {"type": "object", "propertyNames": text(pattern=r"^-?\d+(?:\.\d+)?$"), "additionalProperties": TEXT},
        [{"-1.5": "a"}],
    ),
    "zod 3 tuple": (
        _DRAFT_7 | {"type": "array", "items": [TEXT], "additionalItems": NUMBER, "minItems": 1},
        [["a", 1]],
    ),
    "zod 4 tuple": ({"type": "array", "prefixItems": [TEXT, NUMBER], "items": False, "minItems": 2}, [["a", 1]]),
    "zod optional": ({"type": "array", "items": {"anyOf": [{"not": {}}, TEXT]}}, [["a"]]),
    "zod never": (closed({"a": {"not": {}}, "b": {}}), [{"b": [1]}]),
    "zod union with a tag": ({"oneOf": [_tagged(tag, required=["k"]) for tag in "abc"]}, [{"k": "c", "n": 1}]),
    "zod xor": (
        {"oneOf": [{"type": "object", "properties": {name: TEXT}, "required": [name]} for name in "abcdefghijkl"]},
        [{"a": ""}, {"l": "", "z": 1}],
    ),
    "zod intersection": (
        {"allOf": [{"type": "object", "properties": {name: TEXT}, "required": [name]} for name in "ab"]},
        [{"a": "", "b": ""}],
    ),
    "zod 3 reuse": (closed({"a": closed({"x": TEXT}), "b": {"$ref": "#/properties/a"}}), [{"b": {"x": ""}}]),
    "zod recursion": (closed({"c": {"type": "array", "items": {"$ref": "#"}}}, required=["c"]), [{"c": [{"c": []}]}]),
    "zod int": (INTEGER | {"minimum": 1 - 2**53, "maximum": 2**53 - 1}, [2**53 - 1, -7, 0]),
    "zod float64": (NUMBER | {"minimum": -1.7976931348623157e308, "maximum": 1.7976931348623157e308}, [-1.5, 2e30]),
    "zod price": (_DRAFT_4 | NUMBER | {"minimum": 0, "exclusiveMinimum": True, "multipleOf": 0.01}, [0.07, 12, 1.5]),
    "zod affixes": (text(format="includes", allOf=[{"pattern": p} for p in (r"^a\..*", ".*z$", "m")]), ["a.mz"]),
    "zod 3 ip": (text(anyOf=[{"format": "ipv4"}, {"format": "ipv6"}]), ["1.2.3.4", "::1"]),
    "zod email": (
        text(
            format="email", pattern=r"^(?!\.)(?!.*\.\.)([\w'+\-\.]*)[\w+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$"
        ),
        ["o'neil.x+y@mail.example.org"],
    ),
    "zod time without a zone": (text(format="time", pattern=r"^(?:[01]\d|2[0-3]):[0-5]\d$"), ["09:30"]),
    "zod duration": (
        text(format="duration", pattern=r"^P(?:(\d+W)|(?!.*W)(?=\d|T\d)(\d+Y)?(\d+D)?(T(?=\d)(\d+H)?(\d+S)?)?)$"),
        ["P2W", "P1DT5S"],
    ),
    "zod hostname": (
        text(format="hostname", pattern=r"^(?=.{1,253}\.?$)[a-z0-9](?:[a-z0-9-]{0,61}[a-z0-9])?(?:\.[a-z]{1,63})*\.?$"),
        ["a-1.example.org"],
    ),
    "zod base64": (
        text(format="base64", contentEncoding="base64", pattern="^$|^(?:[0-9a-zA-Z+/=]{4})+$"),
        ["", "aGk="],
    ),
    "zod 3 jwt": (text(pattern=r"^[A-Za-z0-9-_]+\.[A-Za-z0-9-_]+\.[A-Za-z0-9-_]*$"), ["a-_.b."]),
    "pydantic 2.12 Decimal": (
        {"anyOf": [NUMBER, text(pattern=r"^(?!^[-+.]*$)[+-]?0*(?:\d{0,3}|(?=[\d.]{1,6}0*$)\d{0,3}\.\d{0,2}0*$)")]},
        [1.5, "-123.45"],
    ),
    "tags with defaults": ({"oneOf": [_tagged("a"), _tagged("b"), {"type": "null"}]}, [{"k": "b"}, None]),
    "a password": (text(pattern=r"^(?=.*[a-z])(?=.*[A-Z])(?=.*\d).{8,}$", maxLength=64), ['pa"ssWord1']),
    "a word kept out": (text(pattern="^((?!ab).)*$"), ["ba", ""]),
    "a pattern for a listed key alone": (closed({"a": INTEGER}, patternProperties={"^a$": {"minimum": 3}}), [{"a": 3}]),
    "patterns that overlap": (
        closed({}, patternProperties={"^a": INTEGER, "z$": {"enum": [1, "x"]}}),
        [{"az": 1, "a": 2, "z": "x"}],
    ),
    "a branch that cannot end": (
        closed({"a": {"$ref": "#/$defs/a"}, "b": NUMBER})
        | {"$defs": {"a": closed({"a": {"$ref": "#/$defs/a"}}, required=["a"])}},
        [{"b": 1}],
    ),
    "one of two arguments": (
        closed({"path": TEXT, "url": TEXT}, oneOf=[{"required": ["path"]}, {"required": ["url"]}]),
        [{"path": ""}, {"url": ""}],
    ),
    "titled choices": ({"oneOf": [{"const": n, "title": str(n)} for n in range(900)]}, [899]),
    "many tags": ({"oneOf": [_tagged(f"t{n}") for n in range(500)]}, [{"k": "t499"}]),
    "sizes": ({"anyOf": [INTEGER | {"multipleOf": 1024, "minimum": 1}, NUMBER | {"multipleOf": 2.5}]}, [3072, -7.5]),
    "one or many": ({"oneOf": [TEXT, {"type": "array", "items": TEXT}]}, ["a", [], ["a"]]),
    "not": (text(**{"not": {"anyOf": [{"enum": ["", "null"]}, {"pattern": "^_"}]}}), ["nul", "a_"]),
    "conditions": (
        closed({"k": {"enum": [*"abcdefghij"]}} | dict.fromkeys("abcdefghi", TEXT), required=["k"])
        | {"allOf": [{"if": {"properties": {"k": {"const": k}}}, "then": {"required": [k]}} for k in "abcdefghi"]},
        [{"k": "j"}, {"k": "c", "a": "", "c": ""}],
    ),
    "dependencies": (closed({"a": TEXT, "b": TEXT}, dependentRequired={"a": ["b"]}), [{"b": ""}, {"a": "", "b": ""}]),
    "a patch": (closed(dict.fromkeys("abcd", NUMBER), minProperties=2, maxProperties=3), [{"b": 1, "d": 2}]),
    "anchors": (
        {"$id": "https://example.com/root", "type": "array", "prefixItems": [{"$ref": "#n"}, {"$ref": "other"}]}
        | {
            "$defs": {"n": INTEGER | {"$anchor": "n"}, "o": {"$id": "other", "$ref": "#/$defs/n", "$defs": {"n": TEXT}}}
        },
        [[1, "a"]],
    ),
    "names that are keywords": (
        closed({"type": TEXT, "$ref": NUMBER, "": {"const": {"not": [1]}}}),
        [{"": {"not": [1]}}],
    ),
}
"""Each with values that its grammar must allow."""

_SCALARS = [None, True, False, 0, 1, 2, -3, 1.5, "", "a", "b", "ab", "é\n"]
_TYPES = ["null", "boolean", "integer", "number", "string", "array", "object"]
_PATTERNS = ["^a", "b$", "^(a|b)$", r"^\w*$", "^(?!a)", "a.", r"^\S+$"]


def random_schema(random, depth):
    """Any keyword beside any other, over so few names and values that they meet."""

    def inner():
        return random_schema(random, depth - 1)

    def some(items):
        return random.sample(list(items), random.randint(1, 2))

    makers = {
        "type": lambda: some(_TYPES),
        "enum": lambda: random.sample([*_SCALARS, [1], {"a": 1}], 4),
        "pattern": lambda: random.choice(_PATTERNS),
        "multipleOf": lambda: random.choice([2, 3, 0.5, 1.5]),
        "required": lambda: some("abc"),
        "uniqueItems": lambda: True,
        "dependentRequired": lambda: {"a": some("bc")},
    }
    for bound in ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"):
        makers[bound] = lambda: random.choice([-3, 0, 1, 1.5, 20])
    for count in ("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties"):
        makers[count] = lambda: random.randrange(3)
    nested = {
        "properties": lambda: {name: random.choice([inner(), inner(), {"$ref": "#"}]) for name in some("abc")},
        "patternProperties": lambda: {pattern: inner() for pattern in some(_PATTERNS)},
        "dependentSchemas": lambda: {"b": inner()},
    }
    nested |= dict.fromkeys(["items", "additionalProperties", "propertyNames", "not", "if"], inner)
    nested |= dict.fromkeys(["prefixItems", "allOf", "anyOf", "oneOf"], lambda: [inner(), inner()])
    if random.random() < 0.05:
        return {"allOf": [random.random() < 0.5]}
    schema = {"type": random.choice([*_TYPES[2:], "object"])} if random.random() < 0.5 else {}
    schema |= {keyword: makers[keyword]() for keyword in some(makers)}
    schema |= {keyword: nested[keyword]() for keyword in (some(nested) if depth else ())}
    return schema | {"then": inner(), "else": inner()} if "if" in schema else schema
