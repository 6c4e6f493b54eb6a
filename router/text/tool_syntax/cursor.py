"""Reads a text that is still arriving.

A parser is a generator, written as if it had the whole text. Where it needs more than has come, the cursor yields.
So no result depends on how the text was cut, and nothing is read twice.
"""

import functools
import re
from collections.abc import Callable, Generator
from typing import TypeVar

Result = TypeVar("Result")
Reading = Generator[None, None, Result]
Sink = Callable[[str], object]

SPACE = re.compile(r"\s*")


class EndOfText(Exception):
    """The parser needs more, and no more will come."""


class MalformedError(Exception):
    """The text is not what the parser expects here."""


def discard(text: str) -> None:
    """The sink for text that nobody wants."""


@functools.cache
def words(markup: str) -> list[str]:
    """Its parts, between which a model may put any white space or none."""
    return markup.replace("><", "> <").split()


class Cursor:
    def __init__(self) -> None:
        self._text = ""
        self._at = 0
        self._is_whole = False
        self._recording: list[str] | None = None

    def extend(self, text: str, last: bool) -> None:
        self._text = self.unread + text
        self._at = 0
        self._is_whole = last

    @property
    def unread(self) -> str:
        """While a parser waits, this is at most the start of a tag."""
        return self._text[self._at :]

    def start_recording(self) -> None:
        self._recording = []

    def stop_recording(self) -> str:
        """What has been read since the recording began."""
        text = "".join(self._recording or ())
        self._recording = None
        return text

    def peek(self) -> Reading[str]:
        """The next character, which stays unread."""
        while self._at == len(self._text):
            yield from self._wait()
        return self._text[self._at]

    def character(self) -> Reading[str]:
        yield from self.peek()
        return self._advance(self._at + 1)

    def sees(self, *tags: str) -> Reading[str]:
        """The longest of these that comes next, which stays unread. Empty if none does."""
        while True:
            found = max((tag for tag in tags if self._text.startswith(tag, self._at)), key=len, default="")
            left = len(self._text) - self._at
            may_grow = any(left < len(tag) and tag.startswith(self.unread) for tag in tags)
            if not may_grow or (found and self._is_whole):
                return found
            yield from self._wait()

    def take(self, *tags: str) -> Reading[str]:
        """As `sees`, and reads it."""
        found = yield from self.sees(*tags)
        return self._advance(self._at + len(found))

    def accept(self, markup: str) -> Reading[bool]:
        """Read this markup, with any white space before and within it."""
        for word in words(markup):
            yield from self.skip_space()
            if not (yield from self.take(word)):
                return False
        return True

    def expect(self, markup: str) -> Reading[None]:
        if not (yield from self.accept(markup)):
            raise MalformedError

    def copy_run(self, run: re.Pattern[str], sink: Sink) -> Reading[None]:
        """`run` matches any number of the characters of one class."""
        while True:
            match = run.match(self._text, self._at)
            if match and match.end() > self._at:
                sink(self._advance(match.end()))
            if self._at < len(self._text):
                return
            yield from self._wait()

    def read_run(self, run: re.Pattern[str]) -> Reading[str]:
        pieces: list[str] = []
        yield from self.copy_run(run, pieces.append)
        return "".join(pieces)

    def skip_space(self) -> Reading[None]:
        return self.copy_run(SPACE, discard)

    def copy_until(self, tags: tuple[str, ...], sink: Sink) -> Reading[str]:
        """Gives the first of the tags to come, which stays unread."""
        search = tag_search(tags)
        while True:
            found = search.whole.search(self._text, self._at)
            end = search.partial_start(self._text, self._at)
            if found and (found.start() < end or self._is_whole):
                sink(self._advance(found.start()))
                return found[0]
            sink(self._advance(end))
            yield from self._wait()

    def read_until(self, *tags: str) -> Reading[str]:
        pieces: list[str] = []
        yield from self.copy_until(tags, pieces.append)
        return "".join(pieces)

    def _advance(self, end: int) -> str:
        text = self._text[self._at : end]
        self._at = end
        if self._recording is not None:
            self._recording.append(text)
        return text

    def _wait(self) -> Reading[None]:
        if self._is_whole:
            raise EndOfText
        yield


class TagSearch:
    def __init__(self, tags: tuple[str, ...]) -> None:
        starts = {tag[:length] for tag in tags for length in range(1, len(tag))}
        self.whole = re.compile("|".join(map(re.escape, sorted(tags, key=len, reverse=True))) or "(?!)")
        self._partial = re.compile(rf"(?:{'|'.join(map(re.escape, starts)) or '(?!)'})\Z")
        self._longest = max(map(len, tags), default=0)

    def partial_start(self, text: str, start: int = 0) -> int:
        """Where the longest tail begins that more text could make a tag. The text's length if none could."""
        partial = self._partial.search(text, max(start, len(text) - self._longest))
        return partial.start() if partial else len(text)


tag_search = functools.cache(TagSearch)
"""Tags come from formats and never from clients, so there are few."""
