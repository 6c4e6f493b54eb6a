"""Takes tool calls and other markup out of an answer as it arrives. The result does not depend on how it was cut."""

import contextlib
import json
import re
from dataclasses import dataclass

from batonserve.router.text.events import ToolCallDelta
from batonserve.router.text.output_formats import ToolFormat

_ARGUMENT_KEYS = ('"arguments"', '"parameters"')
_CALL_KEYS = ('"name"', '"type"', *_ARGUMENT_KEYS)


@dataclass(frozen=True)
class Markup:
    """What to look for in one request's answers."""

    dropped: tuple[str, ...] = ()
    form: ToolFormat | None = None
    names: frozenset[str] = frozenset()
    one_call: bool = False
    continues: bool = False
    """Whether the answer goes on from text that the client has begun."""

    @property
    def tags(self) -> list[str]:
        form = self.form
        return [tag for tag in (*self.dropped, *((form.opener, form.closer, *form.dropped) if form else ())) if tag]


class ToolCallParser:
    def __init__(self, markup: Markup) -> None:
        self.calls = 0
        self.done = False
        """Whether the only call that is wanted has ended."""
        self._markup = markup
        self._tags = markup.tags
        self._opener = markup.form.opener if markup.form else ""
        # Whether a call may begin here, with its brace.
        self._bare = bool(markup.form and not self._opener and not markup.continues)
        self._pattern = re.compile("|".join(map(re.escape, self._tags)) or "(?!)")
        self._held = ""  # may turn out to be markup, or the space next to it
        self._after_markup = False
        self._call: _Call | None = None

    def feed(self, text: str, last: bool) -> tuple[str, list[ToolCallDelta]]:
        """Gives the content, and the calls' parts, that are certain by now."""
        content: list[str] = []
        deltas: list[ToolCallDelta] = []
        while text and not self.done:
            text = self._in_call(self._call, text, content, deltas) if self._call else self._in_text(text, content)
        if last:
            content.append(self._call.source if self._call and not self._call.announced else self._held)
        return "".join(content), deltas

    def _in_text(self, text: str, content: list[str]) -> str:
        if text.isspace() and self._held[-1:].isspace():  # a long run of it is not searched again for each token
            self._held += text
            return ""
        text, self._held = self._held + text, ""
        if self._after_markup:
            text = text.lstrip(" \t\r\n;," if self._bare and self.calls else None)
        if self._bare and text.lstrip().startswith("{"):
            self._call = _Call("")
            return text
        if found := self._pattern.search(text):
            before = text[: found.start()].rstrip()
            self._bare &= not before
            if found[0] == self._opener:
                self._call = _Call(text[len(before) : found.end()])
            content.append(before)
            self._after_markup = True
            return text[found.end() :]
        starts = range(max(len(text) - max(map(len, self._tags), default=0), 0), len(text))
        end = next((at for at in starts if any(tag.startswith(text[at:]) for tag in self._tags)), len(text))
        if safe := text[:end].rstrip():
            content.append(safe)
            self._after_markup = self._bare = False
        self._held = text[len(safe) :]
        return ""

    def _in_call(self, call: "_Call", text: str, content: list[str], deltas: list[ToolCallDelta]) -> str:
        used = 0
        while used < len(text) and not (call.ended or call.broken):
            used += call.take(text[used])
            # Bare JSON may as well be an answer, so it is a call only if it looks like one in every way.
            foreign = call.key not in (None, *_CALL_KEYS) or (call.name and call.name not in self._markup.names)
            call.broken |= bool(foreign and not self._opener and not call.announced)
            if call.name and not (call.broken or call.announced):
                call.announced = True
                deltas.append(ToolCallDelta(self.calls, call.name, ""))
                self.calls += 1
        if call.announced and (arguments := call.take_arguments()):
            if deltas and deltas[-1].index == self.calls - 1:
                deltas[-1].arguments += arguments
            else:
                deltas.append(ToolCallDelta(self.calls - 1, None, arguments))
        if call.ended or call.broken:
            self._call, self._after_markup = None, call.announced
            self.done = call.announced and self._markup.one_call
            if not call.announced:
                self._bare = False
                content.append(call.source)
        return text[used:]


class _Call:
    """Follows one JSON object a character at a time, far enough to tell its members apart."""

    def __init__(self, source: str) -> None:
        self.source = source
        """All of its text, until it is known to be a call."""
        self.name: str | None = None
        self.key: str | None = None
        self.announced = self.ended = self.broken = False
        self._depth = 0
        self._quoted = self._escaped = self._had_arguments = False
        self._member = ""  # the key or value being read, unless it is passed on as it comes
        self._arguments = ""

    def take(self, character: str) -> bool:
        """False if the character is no part of it, such as the tag that follows a forgotten brace."""
        if not (self._quoted or character.isspace()) and (character == "<" if self._depth else character != "{"):
            self.broken = True
            return False
        if not self.announced:
            self.source += character
        if self._quoted:
            self._quoted = self._escaped or character != '"'
            self._escaped = character == "\\" and not self._escaped
            self._keep(character)
            if not self._quoted and self._depth == 1:
                self._end_string()
        elif self._depth <= 1 and character.isspace():
            pass
        elif self._depth == 0:
            self._depth = 1
        elif self._depth == 1 and character == ":":
            self.key, self._member = self._member, ""
        elif self._depth == 1 and character in ",}":
            self._had_arguments |= self.key in _ARGUMENT_KEYS
            self.key, self._member, self.ended = None, "", character == "}"
            if self.ended and not self._had_arguments:
                self._arguments = "{}"
        else:
            self._quoted = character == '"'
            self._depth += character in "{["
            self._keep(character)
            self._depth -= character in "}]"
            self.broken = self._depth == 0
        return True

    def take_arguments(self) -> str:
        arguments, self._arguments = self._arguments, ""
        return arguments

    def _keep(self, character: str) -> None:
        if self._depth == 1:
            self._member += character
        elif self.key in _ARGUMENT_KEYS and not self._had_arguments:
            self._arguments += character

    def _end_string(self) -> None:
        with contextlib.suppress(ValueError):
            text = json.loads(self._member).encode().decode()  # a lone surrogate raises
            if self.key == '"name"':
                self.name = self.name or text
            elif self.key in _ARGUMENT_KEYS and not self._had_arguments:  # some models quote the arguments
                self._arguments += text
