"""A whole schema, or each argument of a function, as a rule that can stand anywhere in a Lark grammar."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from batonserve.router.text.grammar.json_schema.graph import Graph, Writable
from batonserve.router.text.grammar.json_schema.limits import MAX_CHARACTERS, Budget, SchemaError, Unenforceable
from batonserve.router.text.grammar.json_schema.notations import GemmaNotation, JsonNotation, Quote
from batonserve.router.text.grammar.json_schema.patterns import literal
from batonserve.router.text.grammar.json_schema.shapes import Objects, Strings, Values
from batonserve.router.text.grammar.json_schema.strings import StringTests, string_terminal
from batonserve.router.text.grammar.json_schema.subschema import Document
from batonserve.router.text.grammar.json_schema.writer import RuleWriter
from batonserve.router.text.grammar.pattern_sandbox import PatternSandbox
from batonserve.router.text.request_body import Json

ANY_TEXT = string_terminal(Strings(), quoted=False)
_MAX_OUTLINED = 64
_Result = TypeVar("_Result")


@dataclass(frozen=True)
class Argument:
    """For tool formats that write each argument between tags, and a string without quotes."""

    name: str
    required: bool
    json: str
    """The rule for all its values, as JSON."""
    text: str | None
    """The terminal for its strings, bare. It is `ANY_TEXT` if they are free."""
    other: str | None
    """The rule for its values that are not strings, as JSON."""


def json_rule(schema: Json, lenient: bool = False, budget: Budget | None = None, quote: Quote | None = None) -> str:
    """Only valid documents, or a RequestError. If `lenient`, what cannot be enforced is left out, and it never fails.

    All the schemas of one request share a `budget`. With a `quote`, values are written as Gemma does.
    """
    return _write(_Rules.whole, schema, lenient, budget or Budget(), quote)


def argument_rules(
    schema: Json, lenient: bool = False, budget: Budget | None = None, quote: Quote | None = None
) -> list[list[Argument]]:
    """The listed properties, once for each kind of object that the schema allows."""
    return _write(_Rules.arguments, schema, lenient, budget or Budget(), quote)


class _Rules:
    def __init__(self, document: Document, sandbox: PatternSandbox, notation: JsonNotation, room: int) -> None:
        self.used = 0
        """Characters."""
        self._graph = Graph(document, StringTests(document.budget, sandbox))
        self._lenient = document.lenient
        self._notation = notation
        self._budget = document.budget
        self._room = room

    def whole(self) -> str:
        rule = self._rule(self._graph.shapes(self._graph.root))
        self.used += len(rule)
        return rule

    def arguments(self) -> list[list[Argument]]:
        kinds = [shape for shape in self._graph.shapes(self._graph.root) if isinstance(shape, Objects)]
        if not kinds:
            raise Unenforceable("type", "#", "must allow an object")
        return list(map(self._arguments, kinds))

    def _arguments(self, objects: Objects) -> list[Argument]:
        possible = {name: node for name, node in objects.properties.items() if self._graph.is_possible(node)}
        too_many = objects.max_properties is not None and objects.max_properties < len(possible)
        if not self._lenient and (too_many or objects.min_properties > len(objects.required)):
            keyword = "maxProperties" if too_many else "minProperties"
            raise Unenforceable(keyword, objects.place, "cannot be enforced in this model's format for tool calls")
        required = set(objects.required)
        return [self._argument(name, name in required, self._graph.shapes(node)) for name, node in possible.items()]

    def _argument(self, name: str, required: bool, shapes: list[Writable]) -> Argument:
        rule = self._rule(shapes)
        self.used += len(name) + len(rule)
        texts = []
        others: list[Writable] = []
        for shape in shapes:
            if isinstance(shape, Strings):
                texts.append(string_terminal(shape, quoted=False))
            elif isinstance(shape, Values):
                texts += [literal(value) for value in shape if isinstance(value, str)]
                others += filter(None, [Values(value for value in shape if not isinstance(value, str))])
            else:
                others.append(shape)
        if not texts:
            return Argument(name, required, rule, None, rule)
        text = ANY_TEXT if ANY_TEXT in texts else " | ".join(texts)
        return Argument(name, required, rule, text, self._rule(others) if others else None)

    def _rule(self, shapes: list[Writable]) -> str:
        return RuleWriter(self._graph, self._notation, self._budget, self._room - self.used).write(shapes)


def _write(
    write: Callable[[_Rules], _Result], schema: Json, lenient: bool, budget: Budget, quote: Quote | None
) -> _Result:
    notation = GemmaNotation(quote) if quote else JsonNotation()

    def attempt(schema: Json, steps: Budget, room: int) -> _Result:
        sandbox = PatternSandbox()
        try:
            rules = _Rules(Document(schema, lenient, steps), sandbox, notation, room)
        finally:
            sandbox.close()
            budget.pattern_seconds += sandbox.cpu_seconds
        result = write(rules)
        budget.characters -= rules.used
        return result

    if not lenient:
        return attempt(schema, budget, budget.characters)
    # Each attempt leaves room for the simpler ones of the functions that follow.
    if not budget.outlines_only:
        with contextlib.suppress(SchemaError):
            return attempt(schema, budget, budget.characters - MAX_CHARACTERS * 3 // 8)
    with contextlib.suppress(SchemaError):
        return attempt(_outline(schema), Budget(), budget.characters - MAX_CHARACTERS * 5 // 16)
    return attempt({"type": "object"}, Budget(), MAX_CHARACTERS)


def _outline(schema: Json) -> Json:
    """The names and types of a function's arguments. Nothing in it can multiply."""
    properties = schema.get("properties")
    required = schema.get("required")
    if not isinstance(properties, dict) or len(properties) > _MAX_OUTLINED:
        properties = {}
    if not isinstance(required, list) or len(required) > _MAX_OUTLINED:
        required = []
    return {
        "type": "object",
        "properties": {name: _type(part) for name, part in properties.items()},
        "required": required,
    }


def _type(schema: Any) -> Json:
    return {"type": schema["type"]} if isinstance(schema, dict) and isinstance(schema.get("type"), str) else {}
