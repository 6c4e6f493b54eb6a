"""Formats that list a call's arguments one by one, and not as JSON: in tags as XML does, or as Python does."""

import abc
import functools
import json
from dataclasses import dataclass
from typing import Any

from batonserve.errors import RequestError
from batonserve.router.text.conversation import Function
from batonserve.router.text.grammar.json_schema import ANY_TEXT, Argument, argument_rules
from batonserve.router.text.tool_syntax.base import NAME, Call, Seal, ToolFormat
from batonserve.router.text.tool_syntax.cursor import EndOfText, MalformedError, Reading, words
from batonserve.router.text.tool_syntax.lark import Rules, Terminal
from batonserve.router.text.tool_syntax.literals import JSON_NUMBER, PYTHON, BareValue, Notation, has_next_item, quoted
from batonserve.router.text.tool_syntax.parameter_types import ParameterTypes, Types, type_name
from batonserve.router.text.tool_syntax.transcript import Transcript

_UNKNOWN_FUNCTION = ParameterTypes(None)
_FREE_OBJECT = {"type", "title", "description", "properties", "additionalProperties"}


@dataclass(frozen=True, kw_only=True, eq=False)
class ListedCalls(ToolFormat):
    before_name: str = ""
    after_name: str
    before_key: str = ""
    after_key: str
    after_value: str = ""
    between_arguments: str = ""
    after_arguments: str = ""

    @abc.abstractmethod
    def copy_arguments(self, transcript: Transcript, types: ParameterTypes) -> Reading[None]:
        """The members of the arguments' object, without its braces."""

    @abc.abstractmethod
    def write_value(self, value: Any, seal: Seal) -> str: ...

    @abc.abstractmethod
    def value_rule(self, argument: Argument, types: Types, rules: Rules) -> str:
        """With the markup after it."""

    def read_call(self, transcript: Transcript) -> Reading[None]:
        name = yield from self.read_name(transcript)
        transcript.begin_call(name)
        transcript.add_arguments("{")
        yield from self.copy_arguments(transcript, transcript.functions.get(name, _UNKNOWN_FUNCTION))
        transcript.add_arguments("}")

    def read_name(self, transcript: Transcript) -> Reading[str]:
        cursor = transcript.cursor
        yield from cursor.expect(self.before_name)
        yield from cursor.skip_space()
        name = yield from cursor.read_run(NAME)
        yield from cursor.expect(self.after_name)
        return name

    def write_call(self, call: Call, seal: Seal) -> str:
        arguments = call.arguments if isinstance(call.arguments, dict) else {}
        members = (
            seal(self.before_key) + key + seal(self.after_key) + self.write_value(value, seal) + seal(self.after_value)
            for key, value in arguments.items()
        )
        head = seal(self.before_name) + call.name + seal(self.after_name)
        return head + self.between_arguments.join(members) + seal(self.after_arguments)

    def call_rule(self, function: Function, rules: Rules) -> str:
        types = ParameterTypes(function.parameters)
        separator = rules.sequence(self.between_arguments)
        ways = []
        for arguments in argument_rules(function.arguments_schema, not function.strict, rules.budget):
            members = [(self._member_rule(argument, types, rules), argument.required) for argument in arguments]
            if not members and _takes_any_arguments(function):
                members = [(self._any_members_rule(separator, rules), False)]
            ways.append(_members_rule(members, separator, rules) or '""')
        head = rules.sequence(self.before_name, function.name, self.after_name)
        return f"{head} {rules.rule(*ways)} {rules.sequence(self.after_arguments)}"

    def can_write_key(self, key: str) -> bool:
        return self._key_end not in key

    @property
    def _key_end(self) -> str:
        return words(self.after_key)[0]

    def _member_rule(self, argument: Argument, types: ParameterTypes, rules: Rules) -> str:
        if argument.name != argument.name.strip() or not self.can_write_key(argument.name):
            raise RequestError(f"The format {self.name} cannot write the argument {quoted(argument.name):.80}.")
        key = rules.sequence(self.before_key, Terminal.of_text(argument.name), self.after_key)
        return rules.rule(f"{key} {self.value_rule(argument, types.of(argument.name), rules)}")

    def _any_members_rule(self, separator: str, rules: Rules) -> str:
        key = rules.sequence(self.before_key, Terminal.of_regex("[A-Za-z0-9_.-]+"), self.after_key)
        member = rules.rule(f"{key} {self.value_rule(_any_argument(), Types(), rules)}")
        return rules.rule(f"{member} ({separator} {member})*")


@dataclass(frozen=True, kw_only=True, eq=False)
class TaggedCalls(ListedCalls):
    """A string stands bare between its tags, and any other value is JSON. Only the schema tells them apart."""

    padding: str = ""
    """On both sides of a value, and no part of it. `after_key` ends with it, and `after_value` begins with it."""
    slips: tuple[str, ...] = ()
    """What ends a value whose closing tag the model forgot."""

    @property
    def _value_ends(self) -> tuple[str, ...]:
        tag = self.after_value.strip()
        return (self.padding + tag, tag, *self.slips)

    def read_name(self, transcript: Transcript) -> Reading[str]:
        name = yield from super().read_name(transcript)
        if not self.after_name.strip():  # then only the next tag tells a name from a word
            yield from transcript.cursor.skip_space()
            if not (yield from transcript.cursor.sees(self.before_key, self.closer.strip())):
                raise MalformedError
        return name

    def copy_arguments(self, transcript: Transcript, types: ParameterTypes) -> Reading[None]:
        cursor = transcript.cursor
        is_first = True
        while (yield from self._has_next_argument(transcript)):
            key = (yield from cursor.read_until(self._key_end)).strip()
            yield from cursor.expect(self.after_key)
            yield from cursor.take(self.padding)
            transcript.add_key(key, is_first)
            value = BareValue(types.of(key), transcript.add_arguments)
            end = yield from cursor.copy_until(self._value_ends, value.add)
            value.end()
            if end not in self.slips:
                yield from cursor.take(end)
            is_first = False

    def _has_next_argument(self, transcript: Transcript) -> Reading[bool]:
        cursor = transcript.cursor
        try:
            if (yield from cursor.accept(self.before_key)):
                return True
            if self.after_arguments and (yield from cursor.accept(self.after_arguments)):
                return False
            if not (yield from cursor.sees(self.closer.strip())):
                raise MalformedError
        except EndOfText:
            if transcript.is_cut:
                raise
        return False

    def write_value(self, value: Any, seal: Seal) -> str:
        return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)

    def value_rule(self, argument: Argument, types: Types, rules: Rules) -> str:
        ways = []
        if argument.other:
            other = rules.rule(argument.other, *_python_constants(argument, types))
            ways.append(f"{other} {rules.sequence(self.after_value)}")
        if argument.text:
            text = rules.terminal(Terminal.without(self._value_ends))
            if argument.text != ANY_TEXT:
                text &= Terminal(argument.text)
            for mistakable in _mistakable(types):
                text &= ~mistakable
            ways.append(rules.sequence(text, self.after_value))
        return rules.rule(*ways)


@dataclass(frozen=True, kw_only=True, eq=False)
class PythonicCalls(ListedCalls):
    """`name(key="value", other=1)`. Values may be written as Python or as JSON."""

    after_name: str = "("
    after_key: str = "="
    between_arguments: str = ", "
    after_arguments: str = ")"

    @property
    def notation(self) -> Notation:
        return PYTHON

    def copy_arguments(self, transcript: Transcript, types: ParameterTypes) -> Reading[None]:
        cursor = transcript.cursor
        is_first = True
        while (yield from has_next_item(cursor, self.after_arguments, is_first)):
            key = yield from self.notation.read_key(cursor, self.after_key)
            transcript.add_key(key, is_first)
            yield from self.notation.copy_argument(cursor, types.of(key), transcript.add_arguments)
            is_first = False

    def can_write_key(self, key: str) -> bool:
        return bool(key) and not set(key) & set(f"{self.after_key},)}}<\"'")

    def write_value(self, value: Any, seal: Seal) -> str:
        return repr(value) if value is None or isinstance(value, bool) else json.dumps(value, ensure_ascii=False)

    def value_rule(self, argument: Argument, types: Types, rules: Rules) -> str:
        ways = [argument.json, *_python_constants(argument, types)]
        if argument.text == ANY_TEXT:
            ways.append(rules.sequence(Terminal.of_regex(r"""'([^'\\\n]|\\[\\'"nrt])*'""")))
        elif argument.text:
            ways.append(rules.sequence("'", Terminal(argument.text) & Terminal.of_regex(r"[^'\\\n]*"), "'"))
        return rules.rule(*ways)


def _takes_any_arguments(function: Function) -> bool:
    """Of a function that lists none. Where it does list some, the grammar allows no others."""
    schema = function.arguments_schema
    others = schema.get("additionalProperties", True)
    if not function.strict:
        return others is not False
    return others in (True, {}) and not schema.get("properties") and set(schema) <= _FREE_OBJECT


@functools.cache
def _any_argument() -> Argument:
    return argument_rules({"type": "object", "properties": {"any": {}}})[0][0]


def _python_constants(argument: Argument, types: Types) -> list[str]:
    """True, False and None as rules, each if the argument's own rule has JSON's spelling of it."""
    allowed = (constant for constant in (True, False, None) if type_name(constant) in types.names)
    return [quoted(repr(constant)) for constant in allowed if json.dumps(constant) in (argument.other or "")]


def _mistakable(types: Types) -> list[Terminal]:
    """Strings that would be read as another type, whose limits they need not keep."""
    regexes = {"number": rf"{JSON_NUMBER.pattern}([\n<](?s:.*))?", "array": r"\[(?s:.*)", "object": r"\{(?s:.*)"}
    return [Terminal.of_regex(regex) for name, regex in regexes.items() if name in types.names]


def _members_rule(members: list[tuple[str, bool]], separator: str, rules: Rules) -> str:
    """Each has its rule, and whether it is required. They keep their order."""
    first = next((index for index, (_, required) in enumerate(members) if required), None)
    if first is not None:
        before = [f"({rule} {separator})?" for rule, _ in members[:first]]
        after = [f"({separator} {rule}){'' if required else '?'}" for rule, required in members[first + 1 :]]
        return " ".join([*before, members[first][0], *after])
    if not (members and separator):
        return " ".join(f"{rule}?" for rule, _ in members)
    return f"{_some_of([rule for rule, _ in members], separator, rules)}?"


def _some_of(members: list[str], separator: str, rules: Rules) -> str:
    """At least one of them. Halving keeps the rules shallow."""
    if len(members) == 1:
        return members[0]
    half = len(members) // 2
    later = _some_of(members[half:], separator, rules)
    return rules.rule(f"{_some_of(members[:half], separator, rules)} ({separator} {later})?", later)
