"""A request's system text and turns as a chat's messages. A further turn only adds to them, so prefixes stay cached."""

import itertools
from typing import Any

from batonserve.router.api.anthropic.blocks import (
    TextBlock,
    ThinkingBlock,
    ToolResultBlock,
    ToolUseBlock,
    parts_of,
    text_part,
)
from batonserve.router.api.anthropic.requests import (
    CountTokensRequest,
    KeptTurns,
    Message,
    SystemMessage,
    UserMessage,
)
from batonserve.router.text.request_body import Json

_BILLING_LINE = "x-anthropic-billing-header:"
"""Claude Code begins its system text with such a line, for Anthropic's servers. It differs between requests."""


def chat_messages(request: CountTokensRequest, keeps_system_messages: bool) -> list[Json]:
    """Messages of one role that follow each other are one turn, as they are for Anthropic."""
    system = _system_parts(request.system)
    messages = [{"role": "system", "content": system}] if system else []
    for role, turn in itertools.groupby(_shown(request.messages), lambda message: message.role):
        contents = [message.content for message in turn]
        if role == "system":
            parts = [part for content in contents for part in _system_parts(content)]
            _add_system(messages, parts, keeps_system_messages)
            continue
        blocks = [block for content in contents for block in _blocks(content)]
        if role == "user":
            _add_user(messages, blocks)
        else:
            messages.append(_assistant(blocks))
    for edit in request.context_management.edits:
        if isinstance(edit.keep, KeptTurns):
            _clear_thinking(messages, edit.keep.value)
    return messages


def _shown(messages: list[Message]) -> list[Message]:
    """Without the system messages that have no text, or whose time is over."""
    last_user = max((place for place, message in enumerate(messages) if isinstance(message, UserMessage)), default=0)

    def is_shown(place: int, message: Message) -> bool:
        if not isinstance(message, SystemMessage):
            return True
        return bool(_system_parts(message.content)) and (message.clear_at == "never" or place >= last_user)

    return [message for place, message in enumerate(messages) if is_shown(place, message)]


def _blocks(content: str | list[Any]) -> list[Any]:
    return [TextBlock(type="text", text=content)] if isinstance(content, str) else content


def _system_parts(content: str | list[Any]) -> list[Json]:
    texts = (_without_billing_line(block.text) for block in _blocks(content))
    return [text_part(text) for text in texts if text]


def _without_billing_line(text: str) -> str:
    return text.partition("\n")[2].lstrip("\n") if text.startswith(_BILLING_LINE) else text


def _add_system(messages: list[Json], parts: list[Json], keeps_system_messages: bool) -> None:
    """Moving a later one to the top would change the whole prompt. So it joins the user's turn, if it cannot stay."""
    last = messages[-1] if messages else None
    if last and last["role"] == "system":
        last["content"] += parts
    elif not last or keeps_system_messages:
        messages.append({"role": "system", "content": parts})
    else:
        text = "\n".join(part["text"] for part in parts)
        reminder = [text_part(f"<system-reminder>\n{text}\n</system-reminder>")]
        if last["role"] == "tool":  # Some templates refuse a user after a tool, or take it for a new question.
            last["content"] += reminder
        else:
            _add_to_user(messages, reminder)


def _add_user(messages: list[Json], blocks: list[Any]) -> None:
    """Results come first, since templates expect them right after their calls."""
    results = [block for block in blocks if isinstance(block, ToolResultBlock)]
    others = [block for block in blocks if not isinstance(block, ToolResultBlock)]
    messages += [{"role": "tool", "tool_call_id": result.tool_use_id, "content": result.parts()} for result in results]
    if others or not results:
        _add_to_user(messages, parts_of(others))


def _add_to_user(messages: list[Json], parts: list[Json]) -> None:
    if messages and messages[-1]["role"] == "user":
        messages[-1]["content"] += parts
    else:
        messages.append({"role": "user", "content": parts})


def _assistant(blocks: list[Any]) -> Json:
    """Its texts are pieces of one answer, so nothing goes between them."""
    text = "".join(block.text for block in blocks if isinstance(block, TextBlock))
    message: Json = {"role": "assistant", "content": text}
    if thinking := "".join(block.text for block in blocks if isinstance(block, ThinkingBlock)):
        message["reasoning_content"] = thinking
    if calls := [block for block in blocks if isinstance(block, ToolUseBlock)]:
        message["tool_calls"] = [{"id": c.id, "function": {"name": c.name, "arguments": c.input}} for c in calls]
    return message


def _clear_thinking(messages: list[Json], kept_turns: int) -> None:
    """A turn is all that the assistant wrote between two of the user's messages, through any number of calls."""
    turns = 0
    counted = False
    for message in reversed(messages):
        if message["role"] == "user":
            counted = False
        elif "reasoning_content" in message:
            turns += not counted
            counted = True
            if turns > kept_turns:
                del message["reasoning_content"]
