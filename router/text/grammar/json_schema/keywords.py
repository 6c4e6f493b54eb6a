"""The shapes that a subschema's own keywords allow, before `$ref`, `allOf` and the other applicators."""

import contextlib
from dataclasses import replace
from fractions import Fraction
from typing import Any

from batonserve.router.text.grammar.json_schema import string_formats
from batonserve.router.text.grammar.json_schema.limits import Unenforceable
from batonserve.router.text.grammar.json_schema.patterns import MAX_PATTERN
from batonserve.router.text.grammar.json_schema.set_operations import intersect_numbers, intersect_strings
from batonserve.router.text.grammar.json_schema.shapes import (
    ANY_OBJECT,
    ANYTHING,
    BOOLEANS,
    NOTHING,
    NULL,
    Arrays,
    Bound,
    Node,
    Numbers,
    Objects,
    Pattern,
    Shape,
    Strings,
    Values,
    exact,
)
from batonserve.router.text.grammar.json_schema.strings import StringTests
from batonserve.router.text.grammar.json_schema.subschema import Subschema, is_number

_TYPES = ("null", "boolean", "number", "string", "array", "object")
_LOOSE_TYPES = {
    "dict": "object",
    "list": "array",
    "str": "string",
    "int": "integer",
    "float": "number",
    "bool": "boolean",
}
"""Functions that are not strict are often described with Python's names."""
# pydantic writes its own names for the bounds of a union.
_LOWER_BOUNDS = {"minimum": False, "exclusiveMinimum": True, "ge": False, "gt": True}
_UPPER_BOUNDS = {"maximum": False, "exclusiveMaximum": True, "le": False, "lt": True}
_INTEGER_BITS = {"int32": 31, "int64": 63}
_HTTP_URL_LENGTH = 2083
_OBJECT_KEYWORDS = ("properties", "required", "additionalProperties", "patternProperties")
_COUNT_KEYWORDS = ("minProperties", "maxProperties")
_APPLICATORS = ("$ref", "allOf", "anyOf", "oneOf", "if", "dependentSchemas", "dependencies")

CONSTRAINTS = frozenset([
    "type", "enum", "const", "not", "dependentRequired", "$dynamicRef", "$recursiveRef", *_APPLICATORS,
    "minLength", "maxLength", "pattern", "format", "contentEncoding", "contentSchema",
    "multipleOf", *_LOWER_BOUNDS, *_UPPER_BOUNDS,
    "items", "prefixItems", "minItems", "maxItems", "uniqueItems", "contains", "unevaluatedItems",
    "propertyNames", "unevaluatedProperties", *_OBJECT_KEYWORDS, *_COUNT_KEYWORDS,
])  # fmt: skip
"""Any other keyword is an annotation, or has a meaning only beside one of these."""


def node_of(part: Subschema | None) -> Node:
    if part is None or not any(keyword in part.keywords for keyword in CONSTRAINTS):
        return ANYTHING
    return NOTHING if part.keywords.get("not") in ({}, True) else Node((part,))


class KeywordReader:
    def __init__(self, tests: StringTests, lenient: bool, superset: bool) -> None:
        """For a `superset`, what cannot be read exactly is left out. Otherwise it is narrowed, or refused."""
        self._tests = tests
        self._lenient = lenient
        self._superset = superset

    def typed(self, part: Subschema) -> list[Shape]:
        for keyword in ("$dynamicRef", "$recursiveRef"):
            if part.has(keyword):
                self._refuse(part, keyword, "is not supported. Use $ref")
        shapes: list[Shape] = []
        for name in self._types(part):
            match name:
                case "null":
                    shapes.append(NULL)
                case "boolean":
                    shapes.append(BOOLEANS)
                case "integer" | "number":
                    shapes.append(self._numbers(part, name == "integer"))
                case "string":
                    shapes.append(self._strings(part))
                case "array":
                    shapes.append(self._arrays(part))
                case "object":
                    shapes.append(self._objects(part))
        return shapes

    def constants(self, part: Subschema, keyword: str, values: list[Any]) -> list[Shape]:
        scalars = []
        shapes: list[Shape] = []
        for value in values:
            if value is None or isinstance(value, str | bool) or is_number(value):
                scalars.append(value)
            elif isinstance(value, list | tuple):
                items = tuple(node_of(part.part({"const": item}, keyword)) for item in value)
                shapes.append(Arrays(items, NOTHING, len(items), len(items)))
            elif isinstance(value, dict):
                members = {str(name): node_of(part.part({"const": item}, keyword)) for name, item in value.items()}
                shapes.append(Objects(members, tuple(members), others=()))
            else:
                part.refuse(keyword, "has a value that is not JSON")
        return [Values(scalars), *shapes] if scalars else shapes

    def _relaxing(self) -> contextlib.AbstractContextManager[None]:
        """A lenient reader goes on after the block if it cannot be enforced."""
        return contextlib.suppress(Unenforceable) if self._lenient else contextlib.nullcontext()

    def _refuse(self, part: Subschema, keyword: str, reason: str) -> None:
        if not self._superset:
            part.refuse(keyword, reason)

    def _types(self, part: Subschema) -> tuple[str, ...]:
        given = part.keywords.get("type")
        names = part.names("type", [given] if isinstance(given, str) else given)
        if self._lenient:
            names = tuple(_LOOSE_TYPES.get(name.lower(), name.lower()) for name in names)
        for name in names:
            if name not in (*_TYPES, "integer"):
                part.refuse("type", f"is not one of JSON's: {name!r:.40}")
                return _TYPES
        return names or _TYPES

    def _numbers(self, part: Subschema, integer: bool) -> Numbers:
        numbers = Numbers(step=Fraction(1)) if integer else Numbers()
        for keyword in (*_LOWER_BOUNDS, *_UPPER_BOUNDS):
            if bound := self._bound(part, keyword):
                side = Numbers(low=bound) if keyword in _LOWER_BOUNDS else Numbers(high=bound)
                numbers = intersect_numbers(numbers, side)
        step = part.number("multipleOf")
        if step is not None and not 1e-30 <= step <= 1e30:
            part.refuse("multipleOf", "must be between 1e-30 and 1e30")
        elif step is not None:
            numbers = intersect_numbers(numbers, Numbers(step=exact(step), place=part.place))
        bits = _INTEGER_BITS.get(part.get("format", str))
        if bits and integer and not self._superset:
            numbers = intersect_numbers(numbers, Numbers(Bound(Fraction(-(2**bits))), Bound(Fraction(2**bits - 1))))
        return numbers

    def _bound(self, part: Subschema, keyword: str) -> Bound | None:
        given = part.keywords.get(keyword)
        if given is None or (len(keyword) == 2 and (self._superset or not is_number(given))):
            return None
        if keyword.startswith("exclusive") and isinstance(given, bool):  # draft 4 and OpenAPI 3.0
            value = part.number(keyword.removeprefix("exclusive").lower()) if given else None
        else:
            value = part.number(keyword)
        return None if value is None else Bound(exact(value), (_LOWER_BOUNDS | _UPPER_BOUNDS)[keyword])

    def _strings(self, part: Subschema) -> Strings:
        max_length = part.count("maxLength")
        given = part.get("pattern", str)
        patterns = [None if given is None else self._pattern(part, "pattern", given)]
        if not self._superset:
            patterns.append(self._format(part, max_length))
        if part.has("contentSchema"):
            self._refuse(part, "contentSchema", "cannot be enforced. Put that schema in the string's place")
        return Strings(part.count("minLength") or 0, max_length, tuple(filter(None, patterns)))

    def _format(self, part: Subschema, max_length: int | None) -> Pattern | None:
        name = part.get("format", str) or part.get("contentEncoding", str)
        if name in string_formats.UNENFORCEABLE and not part.has("pattern", "enum", "const"):
            part.refuse("format", f"is {name}, which cannot be enforced. Give a pattern or an enum")
        source = string_formats.PATTERNS.get(name)
        if name == "uri" and max_length == _HTTP_URL_LENGTH:  # the only mark that pydantic's HttpUrl leaves
            source = string_formats.HTTP_URL
        elif name == "binary" and max_length is not None:  # pydantic counts bytes
            source = string_formats.ASCII
        return None if source is None else Pattern(source, "format", part.place)

    def _pattern(self, part: Subschema, keyword: str, source: str) -> Pattern | None:
        if len(source) > MAX_PATTERN:
            part.refuse(keyword, f"has more than {MAX_PATTERN} characters")
            return None
        pattern = Pattern(source, keyword, part.place)
        with self._relaxing():
            self._tests.is_empty(Strings(patterns=(pattern,)))  # raises, unless it can be enforced
            return pattern
        return None

    def _arrays(self, part: Subschema) -> Arrays:
        if isinstance(part.keywords.get("items"), list | tuple):  # a tuple, up to draft 2019-09
            prefix = part.children("items")
            rest = part.child("additionalItems")
        else:
            prefix = part.children("prefixItems")
            rest = part.child("items")
        if part.has("contains"):
            self._refuse(part, "contains", "cannot be enforced. Use prefixItems")
        return Arrays(
            tuple(map(node_of, prefix)),
            node_of(rest or self._unevaluated(part, "unevaluatedItems")),
            part.count("minItems") or 0,
            part.count("maxItems"),
            part.place if part.get("uniqueItems", bool) else None,
        )

    def _unevaluated(self, part: Subschema, keyword: str) -> Subschema | None:
        """Without an applicator beside it, it means what `items` or `additionalProperties` would."""
        rest = part.child(keyword)
        if node_of(rest) != ANYTHING and part.has(*_APPLICATORS, "contains"):
            self._refuse(part, keyword, "cannot be enforced beside $ref, allOf or another applicator")
            return None
        return rest

    def _objects(self, part: Subschema) -> Objects:
        if not part.has(*_OBJECT_KEYWORDS, *_COUNT_KEYWORDS, "unevaluatedProperties"):
            return ANY_OBJECT
        additional = part.child("additionalProperties") or self._unevaluated(part, "unevaluatedProperties")
        rest = node_of(additional)
        objects = Objects(
            {name: node_of(member) for name, member in part.members("properties").items()},
            part.names("required", part.keywords.get("required")),
            () if rest == NOTHING else ((Strings(), rest),),
            part.count("minProperties") or 0,
            part.count("maxProperties"),
            part.place,
        )
        if not part.get("patternProperties", dict):
            return objects
        if not self._superset:
            with self._relaxing():
                # pydantic writes a dict's pattern for keys so, and means that there are no other keys.
                return self._with_patterns(objects, part, rest if additional else None)
        return replace(objects, others=ANY_OBJECT.others)

    def _with_patterns(self, objects: Objects, part: Subschema, rest: Node | None) -> Objects:
        """Splits the keys by which patterns they match."""
        properties = dict(objects.properties)
        matched: list[tuple[Strings, Node]] = []
        unmatched = Strings()
        for source, member in part.members("patternProperties").items():
            pattern = self._pattern(part, "patternProperties", source)
            if pattern is None:
                return replace(objects, others=ANY_OBJECT.others)
            node = node_of(member)
            inside = Strings(patterns=(pattern,))
            outside = Strings(patterns=(replace(pattern, negated=True),))
            for name in properties:
                if not self._tests.contains(outside, name):
                    properties[name] &= node
            split = [(intersect_strings(unmatched, inside), node)]
            for keys, value in matched:
                both = intersect_strings(keys, inside)
                split += [(both, value & node), (intersect_strings(keys, outside), value)]
            matched = [(keys, value) for keys, value in split if not self._tests.is_empty(keys)]
            unmatched = intersect_strings(unmatched, outside)
        if rest is not None:
            matched.append((unmatched, rest))
        else:
            unlisted = (name for name in objects.required if name not in properties)
            properties |= {name: ANYTHING for name in unlisted if self._tests.contains(unmatched, name)}
        return replace(objects, properties=properties, others=tuple(matched))
