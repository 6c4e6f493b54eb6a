"""Turns values in Python's or Gemma's notation, and bare text, into JSON as they arrive."""

import json
import math
import re
from dataclasses import dataclass

import pydantic_core

from batonserve.router.text.tool_syntax.cursor import Cursor, EndOfText, MalformedError, Reading, Sink
from batonserve.router.text.tool_syntax.parameter_types import Types, type_name

MAX_DEPTH = 100
MAX_PYTHON_CHARACTERS = 2**14
"""Of a bare value that is Python and not JSON. It is converted at once, on the ingress's loop."""
PYTHON_CONSTANTS = {"True": "true", "False": "false", "None": "null"}
_CONSTANTS = PYTHON_CONSTANTS | {word: word for word in PYTHON_CONSTANTS.values()}
JSON_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_LOOSE_NUMBER = re.compile(r"[+-]?([0-9]{1,99}\.[0-9]{0,99}|\.[0-9]{1,99})([eE][+-]?[0-9]{1,9})?")
_WORD = re.compile(r"[^,()\]}<=]*")
_CLOSERS = {"[": "]", "(": ")", "{": "}"}
_ESCAPES = dict(zip("ntrbfv0a\\'\"/", "\n\t\r\b\f\v\0\a\\'\"/", strict=True)) | {"\n": ""}
_HEX_DIGITS = {"x": 2, "u": 4, "U": 8}


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


@dataclass(frozen=True)
class Notation:
    quotes: tuple[str, ...]
    """Of strings with Python's or JSON's escapes."""
    raw_quotes: tuple[str, ...] = ()

    @property
    def _quotes(self) -> tuple[str, ...]:
        return self.quotes + self.raw_quotes

    def copy_argument(self, cursor: Cursor, types: Types, write: Sink) -> Reading[None]:
        """A scalar gets the type that the schema asks for, as when a model quotes a number."""
        yield from cursor.skip_space()
        start = yield from cursor.sees(*self._quotes, *_CLOSERS)
        if not start:
            write(typed((yield from _read_word(cursor)), types))
        elif start in self._quotes and not types.allows("string"):
            write(typed((yield from self._read_string(cursor)), types))
        else:
            yield from self.copy_value(cursor, write)

    def copy_value(self, cursor: Cursor, write: Sink, depth: int = 0) -> Reading[None]:
        if depth > MAX_DEPTH:
            raise MalformedError
        yield from cursor.skip_space()
        start = yield from cursor.take(*self._quotes, *_CLOSERS)
        if start in self._quotes:
            write('"')
            yield from self._copy_string(cursor, start, lambda text: write(quoted(text)[1:-1]))
            write('"')
        elif start:
            yield from self._copy_items(cursor, start, write, depth)
        else:
            word = yield from _read_word(cursor)
            write(_scalar(word) or _loose_number(word) or quoted(word))

    def read_key(self, cursor: Cursor, assignment: str) -> Reading[str]:
        if (yield from cursor.sees(*self._quotes)):
            key = yield from self._read_string(cursor)
        else:
            key = (yield from cursor.read_until(assignment, ",", ")", "}", "<")).strip()
        yield from cursor.expect(assignment)
        return key

    def _copy_items(self, cursor: Cursor, opener: str, write: Sink, depth: int) -> Reading[None]:
        is_object = opener == "{"
        write("{" if is_object else "[")
        is_first = True
        while (yield from has_next_item(cursor, _CLOSERS[opener], is_first)):
            write("" if is_first else ", ")
            if is_object:
                write(quoted((yield from self.read_key(cursor, ":"))) + ": ")
            yield from self.copy_value(cursor, write, depth + 1)
            is_first = False
        write("}" if is_object else "]")

    def _read_string(self, cursor: Cursor) -> Reading[str]:
        pieces: list[str] = []
        quote = yield from cursor.take(*self._quotes)
        yield from self._copy_string(cursor, quote, pieces.append)
        return "".join(pieces)

    def _copy_string(self, cursor: Cursor, quote: str, sink: Sink) -> Reading[None]:
        ends = (quote, "\\") if quote in self.quotes else (quote,)
        while (yield from cursor.copy_until(ends, sink)) != quote:
            sink((yield from _read_escape(cursor)))
        yield from cursor.take(quote)


PYTHON = Notation(('"', "'", '"""', "'''"))


def has_next_item(cursor: Cursor, closer: str, is_first: bool) -> Reading[bool]:
    """Reads the comma before it, or else the list's end."""
    has_comma = is_first or (yield from cursor.accept(","))
    if (yield from cursor.accept(closer)):
        return False
    if not has_comma:
        raise MalformedError
    return True


def typed(text: str, types: Types) -> str:
    """The JSON for an argument that was written as bare text."""
    if not types.allows("string"):
        value = text.strip()
        document = _scalar(value) or _loose_number(value) or (value if _json_type(value) else _from_python(value))
        return document or quoted(text)
    document = _scalar(text) or text
    name = _json_type(document) if text[:1] in "[{" or _scalar(text) else None
    return document if name and types.allows(name) and text not in types.words else quoted(text)


class BareValue:
    """Takes an argument's bare text in pieces. It is passed on as soon as it can only be a string."""

    _LONGEST_NULL = 4

    def __init__(self, types: Types, write: Sink) -> None:
        self._types = types
        self._write = write
        self._is_text = "string" in types.names and types.names <= {"string", "null"}
        self._held: list[str] = []
        self._length = 0

    @property
    def _is_streaming(self) -> bool:
        return self._is_text and self._length > self._LONGEST_NULL

    def add(self, text: str) -> None:
        was_streaming = self._is_streaming
        self._length += len(text)
        self._held.append(text)
        if self._is_streaming:
            self._write(quoted("".join(self._held))[1 if was_streaming else 0 : -1])
            self._held.clear()

    def end(self) -> None:
        self._write('"' if self._is_streaming else typed("".join(self._held), self._types))


def _read_word(cursor: Cursor) -> Reading[str]:
    word = (yield from cursor.read_run(_WORD)).strip()
    if not word:
        raise MalformedError
    return word


def _read_escape(cursor: Cursor) -> Reading[str]:
    yield from cursor.take("\\")
    letter = yield from cursor.character()
    if letter not in _HEX_DIGITS:
        return _ESCAPES.get(letter, "\\" + letter)
    digits = yield from _read_hex(cursor, _HEX_DIGITS[letter])
    if len(digits) < _HEX_DIGITS[letter]:  # as in a Windows path
        return "\\" + letter + digits
    code = int(digits, 16)
    if 0xD800 <= code < 0xDC00 and (yield from cursor.take("\\u")):  # JSON's pair of surrogates
        low = yield from _read_hex(cursor, 4)
        return bytes.fromhex(f"{code:04x}{low:0>4}").decode("utf-16-be", "replace")
    return chr(code) if code < 0xD800 or 0xE000 <= code <= 0x10FFFF else "\ufffd"


def _read_hex(cursor: Cursor, most: int) -> Reading[str]:
    digits = ""
    while len(digits) < most and (yield from cursor.peek()) in "0123456789abcdefABCDEF":
        digits += yield from cursor.character()
    return digits


def _scalar(word: str) -> str | None:
    """A constant or a number, as JSON spells it."""
    return word if JSON_NUMBER.fullmatch(word) else _CONSTANTS.get(word)


def _loose_number(word: str) -> str | None:
    """Such as `.5`, which Python reads and JSON does not."""
    return repr(float(word)) if _LOOSE_NUMBER.fullmatch(word) and math.isfinite(float(word)) else None


def _json_type(document: str) -> str | None:
    try:
        return type_name(pydantic_core.from_json(document, allow_inf_nan=False))
    except ValueError:
        return None


def _from_python(text: str) -> str:
    """Empty unless it is a list, a tuple or a dictionary."""
    if len(text) > MAX_PYTHON_CHARACTERS or not text.startswith(tuple(_CLOSERS)):
        return ""
    cursor = Cursor()
    cursor.extend(text, last=True)
    pieces: list[str] = []
    try:
        next(PYTHON.copy_value(cursor, pieces.append), None)
    except (EndOfText, MalformedError):
        return ""
    return "" if cursor.unread else "".join(pieces)
