"""Finds out how much of what Anthropic's clients send unasked a model's chat template can take."""

import re
from typing import Any, get_args

from batonserve.errors import RequestError
from batonserve.router.api.anthropic.requests import Effort
from batonserve.router.text.conversation import Conversation
from batonserve.router.text.preprocessor import Preprocessor
from batonserve.router.text.request_body import Json


def keeps_system_messages(preprocessor: Preprocessor) -> bool:
    """Whether the chat template shows a system message in its place, after any role. Some refuse, drop or move it."""
    call_id = "123456789"
    call = {"id": call_id, "function": {"name": "greet"}}
    messages: list[Json] = [
        {"role": "system", "content": "word0"},
        {"role": "user", "content": "word1"},
        {"role": "system", "content": "word2"},
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "content": "word3", "tool_call_id": call_id},
        {"role": "system", "content": "word4"},
        {"role": "assistant", "content": "word5"},
        {"role": "system", "content": "word6"},
        {"role": "user", "content": "word7"},
    ]
    prompt = _render(preprocessor, messages=messages)
    return re.findall(r"word(\d)", prompt or "") == list("01234567")


def effort_levels(preprocessor: Preprocessor) -> dict[str, str]:
    """The template's level for each of Anthropic's: the same, or else the next above it, or else the highest."""
    levels: tuple[str, ...] = get_args(Effort)
    chat = {"messages": [{"role": "user", "content": "Hello"}], "enable_thinking": True}
    taken = [level for level in levels if _render(preprocessor, **chat, reasoning_effort=level) is not None]
    if not taken:  # The template's own refusal will say what it takes.
        return {level: level for level in levels}
    return {level: next((own for own in taken if own in levels[at:]), taken[-1]) for at, level in enumerate(levels)}


def _render(preprocessor: Preprocessor, **chat: Any) -> str | None:
    """None if the template refuses."""
    try:
        tokens, _ = preprocessor.encoder.chat(Conversation.check(chat))
    except RequestError:
        return None
    return preprocessor.tokenizer.decode(tokens)
