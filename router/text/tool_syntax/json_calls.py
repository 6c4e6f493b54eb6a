"""Formats whose arguments are JSON. They are passed on as the model wrote them."""

import json
import re
from dataclasses import dataclass
from typing import Any, ClassVar

from batonserve.router.text.conversation import Function
from batonserve.router.text.grammar.json_schema import json_rule
from batonserve.router.text.tool_syntax.base import NAME, Call, Seal, ToolFormat
from batonserve.router.text.tool_syntax.cursor import Cursor, EndOfText, MalformedError, Reading, Sink, discard
from batonserve.router.text.tool_syntax.lark import Rules, string
from batonserve.router.text.tool_syntax.literals import quoted
from batonserve.router.text.tool_syntax.transcript import Transcript

_ARGUMENT_KEYS = ("arguments", "parameters")
_CALL_KEYS = ("name", "type", "id", *_ARGUMENT_KEYS)
_BETWEEN_MEMBERS = re.compile(r"[\s,]*")
_BETWEEN_BRACKETS = re.compile(r'[^"{}\[\]<`]*')
_IN_STRING = re.compile(r'[^"\\\x00-\x1f]*')
_SCALAR = re.compile(r"[\w.+-]*")


@dataclass(frozen=True, kw_only=True, eq=False)
class JsonObjectCalls(ToolFormat):
    """A call is one object, of a name and arguments."""

    arguments_key: str = "arguments"
    example_arguments: ClassVar[Any] = "{...}"

    def read_call(self, transcript: Transcript) -> Reading[None]:
        cursor = transcript.cursor
        early: list[str] = []  # arguments that come before the name
        has_arguments = False
        yield from cursor.expect("{")
        while True:
            yield from cursor.copy_run(_BETWEEN_MEMBERS, discard)
            if (yield from cursor.peek()) != '"':
                break
            key = yield from _read_string(cursor)
            if transcript.is_bare and not transcript.in_call and key not in _CALL_KEYS:
                raise MalformedError
            yield from cursor.expect(":")
            yield from cursor.skip_space()
            if key == "name" and not transcript.in_call:
                transcript.begin_call((yield from _read_string(cursor)))
                transcript.add_arguments("".join(early))
            elif key in _ARGUMENT_KEYS and not has_arguments:
                sink = transcript.add_arguments if transcript.in_call else early.append
                has_arguments = yield from _copy_arguments(cursor, sink)
            else:
                yield from _copy_value(cursor, discard)
        if not transcript.in_call:
            raise MalformedError
        yield from cursor.take("}")  # which models forget
        if not has_arguments:
            transcript.add_arguments("{}")

    def write_call(self, call: Call, seal: Seal) -> str:
        return f'{{"name": {quoted(call.name)}, "{self.arguments_key}": {arguments_text(call.arguments)}}}'

    def call_rule(self, function: Function, rules: Rules) -> str:
        # Cut as a schema's rule is. That may be the answer instead, and the lexer follows only the longest piece.
        name, key = (string(quoted(word)) for word in (function.name, self.arguments_key))
        head = rf'"\"name\"" /: ?/ {name} /, ?/ {key} /: ?/'
        return f'"{{" {head} {arguments_rule(function, rules)} {self.tail_rule(rules)}'

    def tail_rule(self, rules: Rules) -> str:
        return '"}"'


@dataclass(frozen=True, kw_only=True, eq=False)
class NamedJsonCalls(ToolFormat):
    """The name stands in markup, and the arguments follow it."""

    before_name: str = ""
    before_arguments: str
    after_arguments: str = ""
    example_arguments: ClassVar[Any] = "{...}"

    def read_call(self, transcript: Transcript) -> Reading[None]:
        cursor = transcript.cursor
        yield from cursor.expect(self.before_name)
        yield from cursor.skip_space()
        name = yield from self.read_name(cursor)
        yield from cursor.expect(self.before_arguments)
        transcript.begin_call(name)
        yield from read_arguments(transcript)
        yield from cursor.accept(self.after_arguments)

    def write_call(self, call: Call, seal: Seal) -> str:
        head = seal(self.before_name) + self.write_name(call) + seal(self.before_arguments)
        return head + arguments_text(call.arguments) + seal(self.after_arguments)

    def call_rule(self, function: Function, rules: Rules) -> str:
        head = self.head_rule(function.name, rules)
        return f"{head} {arguments_rule(function, rules)} {rules.sequence(self.after_arguments)}"

    def read_name(self, cursor: Cursor) -> Reading[str]:
        return cursor.read_run(NAME)

    def write_name(self, call: Call) -> str:
        return call.name

    def head_rule(self, name: str, rules: Rules) -> str:
        return rules.sequence(self.before_name, name, self.before_arguments)


def arguments_text(arguments: Any) -> str:
    return arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)


def arguments_rule(function: Function, rules: Rules) -> str:
    return rules.rule(json_rule(function.arguments_schema, not function.strict, rules.budget))


def read_arguments(transcript: Transcript) -> Reading[None]:
    """Of the call that has just begun. A model may write none for a function that takes none."""
    try:
        yield from transcript.cursor.skip_space()
    except EndOfText:
        transcript.add_arguments("" if transcript.is_cut else "{}")
        raise
    if not (yield from _copy_arguments(transcript.cursor, transcript.add_arguments)):
        transcript.add_arguments("{}")


def _copy_arguments(cursor: Cursor, sink: Sink) -> Reading[bool]:
    """False if there are none."""
    first = yield from cursor.peek()
    if first == '"':  # some models quote them
        text = yield from _read_string(cursor)
        sink(text)
        return bool(text)
    yield from _copy_value(cursor, sink if first in "{[" else discard)
    return first in "{["


def _copy_value(cursor: Cursor, sink: Sink) -> Reading[None]:
    """Follows the JSON only far enough to find its end."""
    if (yield from cursor.peek()) not in '"{[':
        yield from cursor.copy_run(_SCALAR, sink)
        return
    depth = 0
    while True:
        character = yield from cursor.peek()
        if character in "<`":  # the markup after a forgotten bracket
            raise MalformedError
        if character == '"':
            yield from _copy_string(cursor, sink)
        else:
            sink((yield from cursor.character()))
            depth += 1 if character in "{[" else -1
        if depth == 0:
            return
        yield from cursor.copy_run(_BETWEEN_BRACKETS, sink)


def _copy_string(cursor: Cursor, sink: Sink) -> Reading[None]:
    sink((yield from cursor.character()))
    while True:
        yield from cursor.copy_run(_IN_STRING, sink)
        character = yield from cursor.character()
        if character == '"':
            sink(character)
            return
        if character == "\\":
            sink(character + (yield from cursor.character()))
        else:  # a line break that the model did not escape
            sink(json.dumps(character)[1:-1])


def _read_string(cursor: Cursor) -> Reading[str]:
    if (yield from cursor.peek()) != '"':
        raise MalformedError
    pieces: list[str] = []
    yield from _copy_string(cursor, pieces.append)
    try:
        return str(json.loads("".join(pieces))).encode().decode()  # a lone surrogate raises
    except ValueError:
        raise MalformedError from None
