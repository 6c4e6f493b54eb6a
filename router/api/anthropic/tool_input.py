"""Makes a JSON object of whatever a model wrote as a call's arguments.

OpenAI's clients get the arguments as text. Anthropic's parse them as they arrive, and raise if that fails.
"""

import re
from collections.abc import Iterator

import msgspec

INVALID = "INVALID_JSON"
"""The key for text that is not JSON. Anthropic's guide uses it to show a model such a mistake."""
MAX_DEPTH = 128
"""Less than a body's, so that the input can come back in one."""
_MARKS = re.compile(r'[][{}",\\]')
_SPACE = " \t\r\n"


class ToolInput:
    """Passes on each member once it is whole and valid. The result does not depend on how the text was cut."""

    def __init__(self) -> None:
        self.ended = False
        """Whether the object's closing brace has come."""
        self._held: list[str] = []  # since the last member that was passed on
        self._members = 0
        self._depth = 0
        self._quoted = False
        self._escaped = False  # the next piece begins with the character after a backslash
        self._broken = False

    def feed(self, text: str) -> str:
        """Gives the next piece of the object's JSON."""
        if not (self._depth or self.ended or self._broken):
            text = self._open(text)
        if self.ended or self._broken:
            self._held.append(text)
            return ""
        if not text:
            return ""
        pieces = []
        start = 0
        for end in self._member_ends(text):
            member = "".join([*self._held, text[start:end]]).strip(_SPACE)
            if member and not _is_member(member):
                self._broken = True
                break
            pieces.append(self._write(member) if member else "")
            self._held.clear()
            start = end + 1
        self._held.append(text[start:])
        return "".join(pieces)

    def close(self, cut: bool) -> str:
        """Gives the last piece. A member that a limit has `cut` short is no mistake, and is only dropped."""
        rest = "".join(self._held).strip(_SPACE)
        last = ""
        if rest and (self._broken or self.ended or not cut):
            last = self._write(f'"{INVALID}": {msgspec.json.encode(rest).decode()}')
        return f"{last}}}" if self._members else "{}"

    def _open(self, text: str) -> str:
        """Gives what follows the opening brace."""
        text = text.lstrip(_SPACE)
        if text.startswith("{"):
            self._depth = 1
            return text[1:]
        self._broken = bool(text)
        return text

    def _member_ends(self, text: str) -> Iterator[int]:
        """The places of the commas between members, and of the closing brace."""
        literal = 0 if self._escaped else -1  # the place of the character after a backslash
        for found in _MARKS.finditer(text):
            mark = found[0]
            place = found.start()
            if place == literal:
                continue
            if mark == '"':
                self._quoted = not self._quoted
            elif self._quoted:
                literal = place + 1 if mark == "\\" else literal
            elif mark in "{[":
                self._depth += 1
                self._broken = self._depth > MAX_DEPTH
            elif self._depth > 1:
                self._depth -= mark in "}]"
            elif mark in ",}":
                self.ended = mark == "}"
                yield place
            if self.ended or self._broken:
                return
        self._escaped = literal == len(text)

    def _write(self, member: str) -> str:
        self._members += 1
        return f"{{{member}" if self._members == 1 else f", {member}"


def _is_member(text: str) -> bool:
    try:
        msgspec.json.decode(f"{{{text}}}")
    except ValueError:
        return False
    return True
