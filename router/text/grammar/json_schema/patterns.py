r"""Translates a schema's `pattern` into a terminal of llguidance's Lark, which has `&` and `~` but no look-ahead.

Validators disagree on classes: `\w` matches "é" in Python and Rust, and not in JavaScript. So a *narrow* terminal has
the strings that all of them match, and a *wide* one those that any does. Negation turns one into the other.
"""

from __future__ import annotations

import enum
import functools
import json
import re
import unicodedata
from dataclasses import dataclass

from batonserve.router.call import current_call

MAX_PATTERN = 8192
_MAX_TERMINAL = 2**16
_MAX_GROUP_DEPTH = 32
_MAX_UNROLLED = 2**14
"""llguidance works out all the text that must come next, in one go and without a limit."""

_ESCAPED = frozenset([*map(chr, range(32)), '"', "\\"])
"""The characters that JSON writes with a backslash."""
_UNESCAPED = r'[^"\\\x00-\x1f]'
_CONTROLS = {"n": "\n", "r": "\r", "t": "\t", "f": "\f", "v": "\v", "0": "\0"}
_POSIX = {
    "alpha": "A-Za-z",
    "digit": "0-9",
    "alnum": "0-9A-Za-z",
    "upper": "A-Z",
    "lower": "a-z",
    "xdigit": "0-9A-Fa-f",
    "word": "0-9A-Za-z_",
}

_QUANTIFIER = re.compile(r"(?:[*+?]|\{(?P<least>\d{1,9})(?:,\d{0,9})?\})")
_GROUP = re.compile(r"\((?:\?(?:(?P<look>[=!])|P?<\w+>|(?P<flags>[isu]*):))?")
_FLAGS = re.compile(r"\(\?([isu]+)\)")
_ANCHOR = re.compile(r"\^|\$|\\[AzZ]")
_PROPERTY = re.compile(r"\\([pP])(?:\{([\w=]+)\}|([A-Z]))", re.ASCII)
_SURROGATES = re.compile(r"\\u(d[89ab][0-9a-f]{2})\\u(d[c-f][0-9a-f]{2})", re.IGNORECASE)
_CODE = re.compile(r"\\(?:[ux]\{([0-9a-fA-F]{1,6})\}|u([0-9a-fA-F]{4})|x([0-9a-fA-F]{2})|U([0-9a-fA-F]{8}))")
_POSIX_CLASS = re.compile(r"\[:(\w+):\]")


class PatternError(ValueError):
    """Its message goes on from "The pattern ..."."""


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def any_character(quoted: bool) -> str:
    """As a regex. Each character has one spelling, that of `json.dumps`, so equal strings are equal texts."""
    return _spell(_UNESCAPED, _ESCAPED) if quoted else "(?s:.)"


def translate(pattern: str, quoted: bool, wide: bool) -> str:
    """The strings in which the pattern is found. `quoted` spells them as between JSON's quotes."""
    return _translate(pattern, quoted, wide, current_call().tenant.secret)


@functools.lru_cache(256)
def _translate(pattern: str, quoted: bool, wide: bool, _tenant: bytes) -> str:
    """Cached for each API key, or a quick answer would tell that another has sent the pattern."""
    tree = _Parser(pattern, quoted, wide).parse()
    writer = _TerminalWriter(quoted)
    at_start = writer.write(tree, writer.anything, _Position.START)
    later = writer.write(tree, writer.anything, _Position.LATER)
    if later is not None and later == at_start:
        return f"{writer.anything} {later}"
    options = [at_start, later and f"/{any_character(quoted)}+/ {later}"]
    return _either(options) or "/[a&&b]/"


@dataclass(frozen=True)
class _Class:
    """A set of characters, as what stands between a Rust regex's brackets, with the members that JSON escapes."""

    javascript: str
    unicode: str
    javascript_escaped: frozenset[str] = frozenset()
    unicode_escaped: frozenset[str] = frozenset()

    @classmethod
    def plain(cls, text: str, escaped: frozenset[str] = frozenset()) -> _Class:
        return cls(text, text, escaped, escaped)

    @classmethod
    def between(cls, first: str, last: str) -> _Class:
        if first > last:
            raise PatternError("has a range that runs backwards")
        # A surrogate is no character, so a range ends beside them.
        first = "\ue000" if "\ud800" <= first <= "\udfff" else first
        last = "\ud7ff" if "\ud800" <= last <= "\udfff" else last
        if first > last:
            raise PatternError("has half of a surrogate pair")
        text = _code(first) if first == last else f"{_code(first)}-{_code(last)}"
        return cls.plain(text, frozenset(filter(lambda member: first <= member <= last, _ESCAPED)))

    @classmethod
    def union(cls, members: list[_Class]) -> _Class:
        return cls(
            "".join(member.javascript for member in members),
            "".join(member.unicode for member in members),
            frozenset().union(*(member.javascript_escaped for member in members)),
            frozenset().union(*(member.unicode_escaped for member in members)),
        )

    def inverse(self) -> _Class:
        escaped = _ESCAPED - self.javascript_escaped, _ESCAPED - self.unicode_escaped
        return _Class(f"[^{self.javascript}]", f"[^{self.unicode}]", *escaped)

    def regex(self, quoted: bool, wide: bool) -> str:
        if wide:
            members = self.javascript if self.javascript == self.unicode else self.javascript + self.unicode
            escaped = self.javascript_escaped | self.unicode_escaped
        else:
            # JavaScript's \d and \w are subsets of the others', unless they are negated.
            least = self.javascript == self.unicode or not ("^" in self.unicode or r"\s" in self.unicode)
            members = self.javascript if least else f"[{self.javascript}]&&[{self.unicode}]"
            escaped = self.javascript_escaped & self.unicode_escaped
        if not (quoted and (self.javascript_escaped or self.unicode_escaped)):
            return members if members.isalnum() and len(members) == 1 else f"[{members}]"
        return _spell(f"[[{members}]&&{_UNESCAPED}]", escaped)


_EVERY = _Class.plain(r"\x00-\x{10ffff}", _ESCAPED)
_DOT = _Class(r"\n\r\x{2028}\x{2029}", r"\n", frozenset("\n\r"), frozenset("\n")).inverse()
_SHORTHANDS = {
    "d": _Class("0-9", r"\d"),
    "w": _Class("0-9A-Za-z_", r"\w\p{N}"),
    "s": _Class(
        r"\t-\r\p{Zs}\x{2028}\x{2029}\x{feff}",
        r"\s\x1c-\x1f",
        frozenset("\t\n\v\f\r"),
        frozenset("\t\n\v\f\r\x1c\x1d\x1e\x1f"),
    ),
}


def _code(character: str) -> str:
    if character.isalnum():
        return character
    return f"\\x{ord(character):02x}" if character.isascii() else f"\\x{{{ord(character):x}}}"


@functools.lru_cache(256)
def _spell(unescaped: str, escaped: frozenset[str]) -> str:
    spellings = sorted(json.dumps(character)[2:-1] for character in escaped)
    endings: dict[str, str] = {}
    for spelling in spellings:
        endings[spelling[:-1]] = endings.get(spelling[:-1], "") + spelling[-1].replace("\\", r"\\")
    escapes = [rf"\\{start}[{last}]" for start, last in endings.items()]
    return f"(?:{'|'.join([unescaped, *escapes])})"


@dataclass(frozen=True)
class _Start:
    pass


@dataclass(frozen=True)
class _End:
    also: str | None
    """A regex for what may follow all the same: Python's `$` matches before a last newline."""


@dataclass(frozen=True)
class _LookAhead:
    body: _Tree
    negated: bool


@dataclass(frozen=True)
class _Sequence:
    parts: list[_Tree]


@dataclass(frozen=True)
class _Choice:
    options: list[_Tree]


@dataclass(frozen=True)
class _Avoiding:
    """The idiom `((?!word).)*`."""

    word: str
    repeated: str


_Tree = str | _Start | _End | _LookAhead | _Sequence | _Choice | _Avoiding
"""A part without anchors and look-aheads is a string: a regex that llguidance takes as it is."""


class _Parser:
    def __init__(self, pattern: str, quoted: bool, wide: bool) -> None:
        self._pattern = pattern
        self._quoted = quoted
        self._wide = wide
        self._at = 0
        self._flags = ""
        self._size = 0
        self._unrolled = 0
        """The characters so far, with each repetition written out as often as it must come."""

    def parse(self) -> _Tree:
        if flags := self._match(_FLAGS):
            self._flags = flags[1]
        tree = self._choice(0)
        if self._at < len(self._pattern):
            raise PatternError("has an unmatched )")
        return tree

    def _choice(self, depth: int) -> _Tree:
        if depth > _MAX_GROUP_DEPTH:
            raise PatternError(f"nests groups more than {_MAX_GROUP_DEPTH} deep")
        options = [self._sequence(depth)]
        while self._take("|"):
            options.append(self._sequence(depth))
        plain = [option for option in options if isinstance(option, str)]
        if len(plain) == len(options):
            return f"(?:{'|'.join(plain)})"
        return options[0] if len(options) == 1 else _Choice(options)

    def _sequence(self, depth: int) -> _Tree:
        parts: list[_Tree] = [""]
        while self._pattern[self._at : self._at + 1] not in ("", "|", ")"):
            part = self._piece(depth)
            if isinstance(part, str) and isinstance(parts[-1], str):
                parts[-1] += part
            else:
                parts.append(part)
        return parts[0] if len(parts) == 1 else _Sequence([part for part in parts if part != ""])

    def _piece(self, depth: int) -> _Tree:
        """An atom, with its quantifier."""
        before = self._unrolled
        atom = self._atom(depth)
        quantifier = self._match(_QUANTIFIER)
        if not quantifier:
            return atom
        self._unrolled = before + (self._unrolled - before) * max(int(quantifier["least"] or 1), 1)
        if self._unrolled > _MAX_UNROLLED:
            raise PatternError(f"has repetitions that add up to more than {_MAX_UNROLLED} characters")
        self._take("?")  # laziness does not change whether there is a match
        match atom:
            case str():
                return atom + quantifier[0]
            case _ if quantifier[0] == "?":
                return _Choice([atom, ""])
            case _Sequence([_LookAhead(str() as word, negated=True), str() as step]) if not self._wide:
                return _Avoiding(word, f"(?:{step}){quantifier[0]}")
        raise PatternError("repeats a group that has an anchor or a look-ahead")

    def _atom(self, depth: int) -> _Tree:
        if anchor := self._match(_ANCHOR):
            if anchor[0] in ("^", r"\A"):
                return _Start()
            return _End(_Class.between("\n", "\n").regex(self._quoted, False) if self._wide else None)
        if group := self._match(_GROUP):
            return self._group(group["look"], group["flags"] or "", depth)
        if _QUANTIFIER.match(self._pattern, self._at) or self._pattern.startswith("{,", self._at):
            raise PatternError("has a quantifier that is possessive, has no lower bound, or repeats nothing")
        if self._take("."):
            members = _EVERY if "s" in self._flags else _DOT
        elif self._take("["):
            members = self._brackets()
        else:
            member = self._member()
            members = _Class.between(member, member) if isinstance(member, str) else member
        regex = members.regex(self._quoted, self._wide)
        self._unrolled += 1
        self._size += len(regex)
        if self._size > _MAX_TERMINAL:
            raise PatternError("is too complex")
        if "i" not in self._flags:
            return regex
        return "(?i:" + regex.replace(r"|\\", r"|(?-i)\\", 1) + ")"  # JSON's escapes keep their case

    def _group(self, look: str | None, flags: str, depth: int) -> _Tree:
        if self._pattern.startswith("?", self._at):
            raise PatternError("has a look-behind, a flag or another kind of group that a grammar cannot hold")
        outer = self._wide, self._flags
        self._wide ^= look == "!"
        self._flags += flags
        body = self._choice(depth + 1)
        self._wide, self._flags = outer
        if not self._take(")"):
            raise PatternError("has an unclosed group")
        return _LookAhead(body, negated=look == "!") if look else body

    def _brackets(self) -> _Class:
        negated = self._take("^")
        if negated and self._pattern.startswith("]", self._at) and "]" not in self._pattern[self._at + 1 :]:
            self._at += 1
            return _EVERY
        members: list[_Class] = []
        while not (members and self._take("]")):
            if self._pattern.startswith("&&", self._at):
                raise PatternError("has && in a class, which validators read in different ways")
            members.append(self._bracketed())
        union = _Class.union(members)
        return union.inverse() if negated else union

    def _bracketed(self) -> _Class:
        if posix := self._match(_POSIX_CLASS):
            if posix[1] not in _POSIX:
                raise PatternError(f"has the class {posix[0]:.20}, which a grammar cannot hold")
            return _Class.plain(_POSIX[posix[1]])
        first = self._member()
        if isinstance(first, _Class):
            return first
        if self._pattern.startswith("-]", self._at) or not self._take("-"):
            return _Class.between(first, first)
        last = self._member()
        if isinstance(last, _Class):  # as in [a-\d], where the dash stands for itself
            return _Class.union([_Class.between(first, first), _Class.between("-", "-"), last])
        return _Class.between(first, last)

    def _member(self) -> str | _Class:
        """One character, or a class that is written with a backslash."""
        if not self._pattern.startswith("\\", self._at):
            return self._next()
        if named := self._match(_PROPERTY):
            name = named[2] or named[3]
            escaped = frozenset(filter(lambda member: _has_property(member, name), _ESCAPED))
            members = _Class.plain(rf"\p{{{name}}}", escaped)
            return members.inverse() if named[1] == "P" else members
        if pair := self._match(_SURROGATES):
            return bytes.fromhex(pair[1] + pair[2]).decode("utf-16-be")
        if code := self._match(_CODE):
            return chr(min(int(next(filter(None, code.groups())), 16), 0x10FFFF))
        self._at += 1
        letter = self._next()
        if letter in "dwsDWS":
            return _SHORTHANDS[letter] if letter.islower() else _SHORTHANDS[letter.lower()].inverse()
        if letter in _CONTROLS:
            return _CONTROLS[letter]
        if letter.isascii() and letter.isalnum():
            raise PatternError(f"has \\{letter}, which a grammar cannot hold")
        return letter

    def _next(self) -> str:
        if self._at == len(self._pattern):
            raise PatternError("ends within a class or an escape")
        self._at += 1
        return self._pattern[self._at - 1]

    def _take(self, text: str) -> bool:
        found = self._pattern.startswith(text, self._at)
        self._at += len(text) * found
        return found

    def _match(self, token: re.Pattern[str]) -> re.Match[str] | None:
        found = token.match(self._pattern, self._at)
        if found:
            self._at = found.end()
        return found


def _has_property(character: str, name: str) -> bool:
    """Only for the characters that JSON escapes."""
    name = name.rpartition("=")[2]
    category = unicodedata.category(character)
    long_names = ("Control", "Other") if category == "Cc" else ("Punctuation", "Other_Punctuation")
    spaces = ("White_Space",) if character in "\t\n\v\f\r" else ()
    return name in (category, category[0], *long_names, *spaces, "ASCII", "Any", "Assigned", "Common")


class _Position(enum.Enum):
    START = enum.auto()
    LATER = enum.auto()
    UNKNOWN = enum.auto()


class _TerminalWriter:
    """Writes from right to left, since a look-ahead is an intersection with all that follows it."""

    def __init__(self, quoted: bool) -> None:
        self.anything = f"/{any_character(quoted)}*/"

    def write(self, tree: _Tree, rest: str | None, position: _Position) -> str | None:
        """The tree and then `rest`. None stands for no string at all."""
        if rest is None:
            return None
        if len(rest) > _MAX_TERMINAL:
            raise PatternError("is too complex")
        match tree:
            case str():
                return f"/{tree}/ {rest}" if tree else rest
            case _Start():
                if position is _Position.UNKNOWN:
                    raise PatternError("has a ^ that is not at its start")
                return rest if position is _Position.START else None
            case _End(also):
                end = f"/{also}?/" if also else '""'
                return end if rest == self.anything else f"({end} & {rest})"
            case _LookAhead(body, negated):
                ahead = self.write(body, self.anything, position)
                if ahead is None:
                    return rest if negated else None
                return f"({rest} & ~({ahead}))" if negated else f"({rest} & {ahead})"
            case _Avoiding(word, repeated):  # the word is kept out of the rest too, which only narrows
                return f"(/{repeated}/ {rest} & ~({self.anything} /{word}/ {self.anything}))"
            case _Choice(options):
                return self._choice(options, rest, position)
            case _Sequence(parts):
                leading = next((i for i, part in enumerate(parts) if not isinstance(part, _Start | _LookAhead)), None)
                written: str | None = rest
                for index in reversed(range(len(parts))):
                    moved = leading is not None and index > leading and position is _Position.START
                    written = self.write(parts[index], written, _Position.UNKNOWN if moved else position)
                return written

    def _choice(self, options: list[_Tree], rest: str, position: _Position) -> str | None:
        written: list[str | None] = []
        size = 0
        for option in options:
            written.append(self.write(option, rest, position))
            size += len(written[-1] or "")
            if size > _MAX_TERMINAL:
                raise PatternError("is too complex")
        return _either(written)


def _either(options: list[str | None]) -> str | None:
    possible = [option for option in options if option is not None]
    return f"({' | '.join(possible)})" if len(possible) > 1 else next(iter(possible), None)
