"""An answer as every dialect reads it: pieces of reasoning, text and tool calls, in the order they were written."""

from dataclasses import dataclass


@dataclass(slots=True)
class ReasoningDelta:
    text: str


@dataclass(slots=True)
class TextDelta:
    text: str


@dataclass(slots=True)
class ToolCallDelta:
    index: int
    name: str | None
    """In a call's first delta only."""
    arguments: str
    """The next piece of their JSON."""


Event = ReasoningDelta | TextDelta | ToolCallDelta


def append_event(events: list[Event], event: Event) -> None:
    """Joins it to the last if it continues that, so that the list does not depend on how the answer was cut."""
    last = events[-1] if events else None
    if isinstance(event, ToolCallDelta):
        if isinstance(last, ToolCallDelta) and last.index == event.index:
            last.arguments += event.arguments
        else:
            events.append(ToolCallDelta(event.index, event.name, event.arguments))
    elif isinstance(last, ReasoningDelta | TextDelta) and type(last) is type(event):
        last.text += event.text
    elif event.text:
        events.append(type(event)(event.text))
