"""Fits Anthropic's levels of effort to a chat template's. Claude Code sends one to every model, and some refuse it."""

from typing import get_args

from batonserve.errors import RequestError
from batonserve.router.api.anthropic.requests import Effort
from batonserve.router.text.conversation import Conversation
from batonserve.router.text.prompt_encoder import PromptEncoder


def effort_levels(encoder: PromptEncoder) -> dict[str, str]:
    """The template's level for each of Anthropic's: the same, or else the next above it, or else the highest."""
    levels: tuple[str, ...] = get_args(Effort)
    taken = [level for level in levels if _takes(encoder, level)]
    if not taken:  # The template's own refusal will say what it takes.
        return {level: level for level in levels}
    return {level: next((own for own in taken if own in levels[at:]), taken[-1]) for at, level in enumerate(levels)}


def _takes(encoder: PromptEncoder, level: str) -> bool:
    messages = [{"role": "user", "content": "Hello"}]
    try:
        encoder.chat(Conversation.check({"messages": messages, "enable_thinking": True, "reasoning_effort": level}))
    except RequestError:
        return False
    return True
