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


def chat_messages(request: CountTokensRequest) -> list[Json]:
    """The user's messages in a row are one turn, as they are for Anthropic, and so are the assistant's."""
    system = _system_parts(request.system)
    messages: list[Json] = [{"role": "system", "content": system}] if system else []
    for role, turn in itertools.groupby(_shown(request.messages), lambda message: message.role):
        contents = [message.content for message in turn]
        blocks = [block for content in contents for block in _blocks(content)]
        if role == "system":
            messages += [{"role": "system", "content": _system_parts(content)} for content in contents]
        elif role == "user":
            messages += _results_and_user(blocks)
        else:
            messages.append(_assistant(blocks))
    kept_turns = [edit.keep.value for edit in request.context_management.edits if isinstance(edit.keep, KeptTurns)]
    if kept_turns:
        _clear_thinking(messages, min(kept_turns))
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


def _results_and_user(blocks: list[Any]) -> list[Json]:
    """Results come first, since templates expect them right after their calls."""
    results = [block for block in blocks if isinstance(block, ToolResultBlock)]
    others = [block for block in blocks if not isinstance(block, ToolResultBlock)]
    messages = [{"role": "tool", "tool_call_id": result.tool_use_id, "content": result.parts()} for result in results]
    if others or not results:
        messages.append({"role": "user", "content": parts_of(others)})
    return messages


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
