"""Where an answer's reasoning begins and ends. The engine and the ingress both follow it, token by token."""

from collections.abc import Callable
from typing import Literal

import msgspec

Section = Literal["undecided", "reasoning", "answer"]
Spell = Callable[[int], bytes]


class Thinking(msgspec.Struct, frozen=True):
    """The markers that enclose a model's reasoning. An undecided answer reasons if it begins with `start`.

    White space may come before that. A marker of one token counts only as that token. One of several counts however
    the model spells its text, and these are the tokens with which Baton spells it.
    """

    start: tuple[int, ...]
    end: tuple[int, ...]
    first: Section


class Marker:
    def __init__(self, tokens: tuple[int, ...], spell: Spell) -> None:
        self.tokens = tokens
        self.token = tokens[0] if len(tokens) == 1 else None
        pieces = list(map(spell, tokens))
        # SentencePiece puts a space first.
        self._starts = [b"".join(pieces[:count]).lstrip() for count in range(len(tokens))]
        self.spelling = b"".join(pieces).lstrip()

    def rest_after(self, begun: bytes) -> tuple[int, ...]:
        """The tokens that complete it. Empty if it was begun with other tokens than its own."""
        places = [count for count, start in enumerate(self._starts) if start == begun]
        return self.tokens[places[-1] :] if places else ()
