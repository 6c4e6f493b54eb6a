"""Collects what a tool format reads from one answer, as events."""

import json
from collections.abc import Mapping

from batonserve.router.text.events import Event, ReasoningDelta, TextDelta, ToolCallDelta
from batonserve.router.text.tool_syntax.cursor import (
    SPACE,
    Cursor,
    EndOfText,
    MalformedError,
    Reading,
    tag_search,
)
from batonserve.router.text.tool_syntax.parameter_types import ParameterTypes


class Transcript:
    def __init__(
        self,
        functions: Mapping[str, ParameterTypes],
        hidden: tuple[str, ...],
        one_call: bool,
        is_open: bool,
        has_reasoning: bool,
    ) -> None:
        """`hidden` tags are never content. An answer `is_open` if it goes on from text that the client has begun."""
        self.cursor = Cursor()
        self.functions = functions
        self.calls = 0
        self.in_call = False
        self.has_text = is_open
        self.is_done = False
        """Whether the only call that is wanted has ended."""
        self.is_cut = False
        """Whether the answer ended before the model was done."""
        self.is_bare = False
        """Whether no tag has announced the call that is being read, so that it may as well be an answer."""
        self._hidden = hidden
        self._one_call = one_call
        self._has_reasoning = has_reasoning
        self._events: list[Event] = []
        self._space: list[str] = []  # is content only if more content follows it
        self._after_markup = False

    def take_events(self) -> list[Event]:
        events, self._events = self._events, []
        return events

    def read_text(self, openers: tuple[str, ...] = (), bare: str = "") -> Reading[str]:
        """Up to one of the `openers`, which it gives, or to a `bare` character that begins the answer."""
        cursor = self.cursor
        try:
            while True:
                if bare and not self.has_text:
                    yield from cursor.copy_run(SPACE, self.add_text)
                    if (yield from cursor.peek()) == bare:
                        return ""
                tag = yield from cursor.copy_until((*openers, *self._hidden), self.add_text)
                if tag in openers:
                    return tag
                yield from cursor.take(tag)
                self.pass_markup()
        except EndOfText:
            if not self.is_cut:  # what looked like the start of a tag is text after all
                self.add_text(cursor.unread)
            self.end_text()
            raise

    def add_text(self, text: str) -> None:
        if self._after_markup:
            text = text.lstrip()
        body = text.rstrip()
        if body:
            self._events.append(TextDelta("".join(self._space) + body))
            self._space.clear()
            self._after_markup = False
            self.has_text = True
        if len(body) < len(text):
            self._space.append(text[len(body) :])

    def end_text(self) -> None:
        if not self._after_markup:
            self._events.append(TextDelta("".join(self._space)))
        self._space.clear()

    def end_paragraph(self) -> None:
        """More content, if any comes, is set off from what there is."""
        self._space = ["\n\n"] if self.has_text else []
        self._after_markup = True

    def add_reasoning(self, text: str) -> None:
        if self._has_reasoning:
            self._events.append(ReasoningDelta(text))
        else:
            self.add_text(text)

    def pass_markup(self) -> None:
        """The white space on both sides of it is dropped."""
        self._space.clear()
        self._after_markup = True

    def give_back(self, text: str) -> None:
        """It looked like the start of a call, and was none."""
        self.add_text(tag_search(self._hidden).whole.sub("", text))

    def begin_call(self, name: str) -> None:
        if not name or (self.is_bare and name not in self.functions):
            raise MalformedError
        self.cursor.stop_recording()
        self.pass_markup()
        self._events.append(ToolCallDelta(self.calls, name, ""))
        self.calls += 1
        self.in_call = True

    def add_arguments(self, text: str) -> None:
        if text:
            self._events.append(ToolCallDelta(self.calls - 1, None, text))

    def add_key(self, key: str, is_first: bool) -> None:
        self.add_arguments(f"{'' if is_first else ', '}{json.dumps(key, ensure_ascii=False)}: ")

    def end_call(self) -> None:
        self.in_call = False
        if self._one_call:
            self.is_done = True
            raise EndOfText
