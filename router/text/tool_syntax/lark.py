"""Builds a grammar in llguidance's dialect of Lark, a rule at a time."""

import itertools
import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from llguidance import regex_to_lark

from batonserve.errors import RequestError
from batonserve.router.text.grammar.json_schema import Budget

MAX_GRAMMAR_CHARACTERS = 2**18
ANY_TEXT = "/(?s:.*)/"


@dataclass(frozen=True)
class Terminal:
    """An expression that llguidance's lexer matches by itself. It is always text, never a marker's token."""

    expression: str

    @classmethod
    def of_text(cls, text: str) -> "Terminal":
        return cls(string(text))

    @classmethod
    def of_regex(cls, regex: str) -> "Terminal":
        return cls(f"/{regex_to_lark(regex)}/")

    @classmethod
    def without(cls, tags: Iterable[str]) -> "Terminal":
        """Any text in which none of them occurs."""
        listed = " | ".join(map(string, tags))
        return cls(f"{ANY_TEXT} & ~({ANY_TEXT} ({listed}) {ANY_TEXT})")

    def __and__(self, other: "Terminal") -> "Terminal":
        return Terminal(f"({self.expression}) & ({other.expression})")

    def __invert__(self) -> "Terminal":
        return Terminal(f"~({self.expression})")


class Markers:
    """The tokens that a grammar must name by id, because it does not take them for text."""

    def __init__(self, ids: Mapping[str, int]) -> None:
        self.ids = ids
        self.pattern = re.compile(f"({'|'.join(map(re.escape, sorted(ids, key=len, reverse=True))) or '(?!)'})")


class Rules:
    def __init__(self, markers: Markers, budget: Budget | None = None) -> None:
        self.budget = budget or Budget()
        """That all of the grammar's JSON schemas share."""
        self._markers = markers
        self._names: dict[tuple[str, str], str] = {}
        self._size = 0

    def grammar(self, start: str) -> str:
        return "\n".join([f"start: {start}", *(f"{name}: {body}" for (_, body), name in self._names.items())])

    def rule(self, *alternatives: str) -> str:
        """Gives its name. Equal rules are one."""
        return self._named(" | ".join(alternatives), "rule")

    def terminal(self, terminal: Terminal) -> Terminal:
        """The same, by a short name."""
        return Terminal(self._named(terminal.expression, "TERMINAL"))

    def tag(self, text: str) -> str:
        """As an expression that names no rule, and so can stand in an inner grammar."""
        return f"<[{self._markers.ids[text]}]>" if text in self._markers.ids else string(text)

    def sequence(self, *parts: str | Terminal) -> str:
        """A string is markup, which may have markers in it.

        All that lies between two markers becomes one terminal: the lexer is greedy and never goes back, so free text
        would run on into the tag that follows it.
        """
        items: list[int | Terminal] = []
        for part in parts:
            pieces = [part] if isinstance(part, Terminal) else filter(None, self._markers.pattern.split(part))
            items += map(self._item, pieces)
        written = []
        for _, group in itertools.groupby(items, key=type):
            run = list(group)
            written += [f"<[{item}]>" for item in run if isinstance(item, int)]
            if texts := [f"({item.expression})" for item in run if isinstance(item, Terminal)]:
                written.append(self._named(" ".join(texts), "TERMINAL"))
        return " ".join(written)

    def _item(self, piece: str | Terminal) -> int | Terminal:
        if isinstance(piece, Terminal):
            return piece
        return self._markers.ids.get(piece, Terminal.of_text(piece))

    def _named(self, body: str, kind: str) -> str:
        if (kind, body) not in self._names:
            self._size += len(body)
            if self._size > MAX_GRAMMAR_CHARACTERS:
                raise RequestError(f"It makes a grammar of over {MAX_GRAMMAR_CHARACTERS} characters.")
            self._names[kind, body] = f"{kind}_{len(self._names)}"
        return self._names[kind, body]


def string(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")
