"""How strings, keys and separators are spelled: in JSON, and in the near-JSON of Gemma's tool calls."""

import json
import re
from collections.abc import Collection, Iterable

from batonserve.router.text.grammar.json_schema.patterns import literal
from batonserve.router.text.grammar.json_schema.shapes import Scalar, Strings
from batonserve.router.text.grammar.json_schema.strings import string_terminal

Quote = tuple[str, str]
"""Its expression in Lark, which is a string or a token's id, and its text."""
_BARE_KEY = r"[\w$@.-]+( [\w$@.-]+)*"


class JsonNotation:
    """On one line, since free white space could go on for ever."""

    comma = "/, ?/"
    colon = "/: ?/"
    has_tokens = False
    """Whether a string has a token in it. Then it must be a rule, and cannot be a terminal."""

    def quoted(self, inside: str) -> str:
        return rf'"\"" {inside} "\""'

    def inside(self, strings: Strings) -> str:
        return string_terminal(strings)

    def values(self, values: Collection[Scalar]) -> str:
        texts = [self._spelling(value) for value in values if isinstance(value, str)]
        options = [literal(json.dumps(value)) for value in values if not isinstance(value, str)]
        if texts:
            options.append(self.quoted(f"({'|'.join(map(literal, texts))})"))
        return " | ".join(options)

    def key(self, name: str) -> str:
        return literal(json.dumps(name, ensure_ascii=False))

    def bare_keys(self, keys: Strings) -> str | None:
        """Those of them that may stand without quotes."""
        return None

    def in_order(self, names: Collection[str]) -> Iterable[str]:
        return names

    def _spelling(self, text: str) -> str:
        return json.dumps(text, ensure_ascii=False)[1:-1]


class GemmaNotation(JsonNotation):
    """`{a:[<|"|>x<|"|>,1],b:true}`: bare keys in sorted order, no spaces, and strings without escapes."""

    comma = '","'
    colon = '":"'

    def __init__(self, quote: Quote) -> None:
        self._quote, self._quote_text = quote
        self.has_tokens = not self._quote.startswith('"')

    def quoted(self, inside: str) -> str:
        return f"{self._quote} {inside} {self._quote}"

    def inside(self, strings: Strings) -> str:
        return f"{string_terminal(strings, quoted=False)} & ~(/(?s:.)*/ {literal(self._quote_text)} /(?s:.)*/)"

    def key(self, name: str) -> str:
        return literal(name) if re.fullmatch(_BARE_KEY, name) else self.quoted(literal(name))

    def bare_keys(self, keys: Strings) -> str | None:
        return f"{string_terminal(keys, quoted=False)} & /{_BARE_KEY}/"

    def in_order(self, names: Collection[str]) -> Iterable[str]:
        return sorted(names, key=str.lower)

    def _spelling(self, text: str) -> str:
        return text
