"""Where an answer's reasoning begins and ends. The engine and the ingress both follow it, token by token."""

from typing import Literal

import msgspec

Section = Literal["undecided", "reasoning", "answer"]


class Thinking(msgspec.Struct, frozen=True):
    """The tokens that enclose a model's reasoning. An undecided answer reasons if it begins with `start`."""

    start: int | None
    end: int
    first: Section

    def after(self, section: Section, token: int) -> Section:
        if section == "undecided":
            return "reasoning" if token == self.start else "answer"
        return "answer" if token == self.end else section
