"""Takes tool calls and other markup out of an answer as it arrives. The result does not depend on how it was cut."""

import contextlib
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from batonserve.router.text.events import Event, TextDelta, append_event
from batonserve.router.text.tool_syntax.base import ToolFormat
from batonserve.router.text.tool_syntax.cursor import EndOfText, Reading
from batonserve.router.text.tool_syntax.parameter_types import ParameterTypes
from batonserve.router.text.tool_syntax.transcript import Transcript


@dataclass(frozen=True)
class Markup:
    """What to look for in one request's answers."""

    dropped: tuple[str, ...] = ()
    form: ToolFormat | None = None
    functions: Mapping[str, ParameterTypes] = field(default_factory=dict)
    one_call: bool = False
    must_call: bool = False
    continues: bool = False
    """Whether the answer goes on from text that the client has begun."""
    separates_reasoning: bool = True
    """Whether a channel of reasoning is set apart, in a format that has channels."""

    @property
    def tags(self) -> tuple[str, ...]:
        return (*self.dropped, *(self.form.tags if self.form else ()))


class ToolCallParser:
    def __init__(self, markup: Markup, special: Collection[str] = ()) -> None:
        """The tags that are `special` tokens are never content."""
        self._markup = markup
        stray = markup.form.stray_tags if markup.form else ()
        hidden = (*markup.dropped, *stray, *(tag for tag in markup.tags if tag in special))
        self._transcript = Transcript(
            markup.functions,
            hidden,
            one_call=markup.one_call,
            is_open=markup.continues,
            has_reasoning=markup.separates_reasoning,
        )
        self._reading = self._read()

    @property
    def done(self) -> bool:
        """Whether the only call that is wanted has ended."""
        return self._transcript.is_done

    def feed(self, text: str, last: bool = False, is_cut: bool = False) -> list[Event]:
        """Gives what is certain by now. The `last` text `is_cut` if the model had more to write."""
        self._transcript.is_cut = is_cut
        self._transcript.cursor.extend(text, last)
        next(self._reading, None)
        events: list[Event] = []
        for event in self._transcript.take_events():
            if not (isinstance(event, TextDelta) and self._markup.must_call):  # that is the start of a cut call
                append_event(events, event)
        return events

    def _read(self) -> Reading[None]:
        with contextlib.suppress(EndOfText):
            if self._markup.form:
                yield from self._markup.form.read_answer(self._transcript)
            else:
                yield from self._transcript.read_text()
