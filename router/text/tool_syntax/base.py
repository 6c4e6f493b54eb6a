"""What every tool format has: calls stand in a section, between an opener and a closer."""

import abc
import functools
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, ClassVar

from batonserve.router.text.conversation import Function
from batonserve.router.text.tool_syntax.cursor import EndOfText, MalformedError, Reading, discard
from batonserve.router.text.tool_syntax.lark import ANY_TEXT, Rules, Terminal, string
from batonserve.router.text.tool_syntax.transcript import Transcript

NAME = re.compile(r"[\w.:-]*")
Seal = Callable[[str], str]
_TAG = re.compile(r"<[^<>\s]+>|\[[A-Z_]+\]")


@dataclass(frozen=True)
class Call:
    id: str
    name: str
    arguments: Any
    """An object, or the text of a call that was cut short."""


@dataclass(frozen=True, kw_only=True, eq=False)
class ToolFormat(abc.ABC):
    name: str
    """As --tool-call-parser takes it."""
    openers: Mapping[str, str]
    """Each tag that begins a section, and what follows it before the first call. Baton writes the first."""
    bare: str = ""
    """The character with which an answer may begin a section without any tag. The opener "" stands for it."""
    separator: str | None = None
    """Between a section's calls. None if each call has a section of its own."""
    closer: str = ""
    gap: str = ""
    """Between sections."""
    dropped: tuple[str, ...] = ()
    """Other markup that is no part of the content."""
    stops: tuple[str, ...] = field(default=(), metadata={"is_markup": False})
    """Tokens with which the model hands over to the tools. Not every checkpoint lists them as ends."""
    signs: tuple[str, ...] = field(default=(), metadata={"is_markup": False})
    """A template that does not write calls itself asks for this format if its source has all of these."""

    example_arguments: ClassVar[Any] = {"ARGUMENT": "VALUE"}
    """For the prompt of a model that has to be told the format."""
    frames_text: ClassVar[bool] = False
    """Whether even an answer without tools has this format's markup."""

    @abc.abstractmethod
    def read_call(self, transcript: Transcript) -> Reading[None]:
        """Begins a call in the transcript, and gives it its arguments."""

    @abc.abstractmethod
    def write_call(self, call: Call, seal: Seal) -> str:
        """Its markup goes through `seal`, and a client's text does not."""

    @abc.abstractmethod
    def call_rule(self, function: Function, rules: Rules) -> str:
        """The grammar of one call."""

    def call_id(self, index: int, name: str) -> str:
        """What a template is given for a chat's `index`th call. Mistral's insist on nine letters and digits."""
        return f"call{index:05x}"

    @property
    def opener(self) -> str:
        return next(iter(self.openers))

    @functools.cached_property
    def tags(self) -> tuple[str, ...]:
        """All in its markup that a tokenizer may have as tokens."""
        markup: list[str] = []
        for each in fields(self):
            value = getattr(self, each.name)
            if each.metadata.get("is_markup", True) and isinstance(value, str | tuple | Mapping):
                markup += [value] if isinstance(value, str) else value
        return tuple(dict.fromkeys(_TAG.findall(" ".join(markup))))

    @functools.cached_property
    def stray_tags(self) -> tuple[str, ...]:
        """Those that are dropped from the content, even where they are text."""
        return (*self.dropped, *_TAG.findall(self.closer))

    def write(self, calls: Sequence[Call], seal: Seal = str) -> str:
        start = seal(self.opener + self.openers[self.opener])
        end = seal(self.closer)
        between = end + self.gap + start if self.separator is None else self.separator
        return start + between.join(self.write_call(call, seal) for call in calls) + end

    def read_answer(self, transcript: Transcript) -> Reading[None]:
        """Ends with `EndOfText`."""
        cursor = transcript.cursor
        tags = tuple(filter(None, self.openers))
        while True:
            opener = yield from transcript.read_text(tags, self.bare)
            transcript.is_bare = not opener
            cursor.start_recording()
            calls_before = transcript.calls
            try:
                yield from cursor.take(opener)
                yield from cursor.expect(self.openers[opener])
                yield from self._read_section(transcript)
            except MalformedError:
                transcript.give_back(cursor.stop_recording())
            except EndOfText:
                begun = cursor.stop_recording() + cursor.unread
                if transcript.calls == calls_before and not self._is_cut_call(transcript, begun):
                    transcript.give_back(begun)
                    transcript.end_text()
                raise

    def _read_section(self, transcript: Transcript) -> Reading[None]:
        cursor = transcript.cursor
        while True:
            try:
                yield from self.read_call(transcript)
            except MalformedError:
                if not transcript.in_call:
                    raise
                # Its arguments stay unfinished, so that no client runs it with half of them.
                ends = tuple(filter(None, (*self.openers, *self.closer.split()[-1:])))
                yield from cursor.copy_until(ends, discard)
            transcript.end_call()
            if self.closer.strip() and (yield from cursor.accept(self.closer)):
                return
            if self.separator is None:
                return
            yield from cursor.accept(self.separator)
            yield from cursor.skip_space()
            cursor.start_recording()

    def _is_cut_call(self, transcript: Transcript, begun: str) -> bool:
        """Whether the answer was cut within a call, before the function's name was whole."""
        if not (transcript.is_cut and transcript.is_bare):
            return transcript.is_cut
        written = (self.write_call(Call("", name, {}), str) for name in transcript.functions)
        return any(_squeezed(self.openers[""] + call).startswith(_squeezed(begun)) for call in written)

    def calls_rule(self, call: str, one_call: bool, rules: Rules) -> str:
        """An answer of nothing but calls, each by the rule `call`."""
        section = rules.rule(f"{self._opening(self.opener, rules)} {self._section_rule(call, one_call, rules)}")
        if one_call or self.separator is not None:
            return section
        return f"{section} ({rules.sequence(self.gap)} {section})*"

    def text_or_calls_rule(self, call: str, one_call: bool, rules: Rules) -> str:
        """Free text, in which all that the parser would take for a section must be one."""
        tags = [tag for tag in self.openers if tag]
        text = Terminal.without(tags)
        if self.bare:
            text &= ~Terminal(rf"/\s*/ {string(self.bare)} {ANY_TEXT}")
        text = rules.terminal(text)
        body = self._section_rule(call, one_call, rules)
        section = f"{rules.rule(*(self._opening(tag, rules, text) for tag in tags))} {body}"
        if self.separator is None:
            return f"({section})* {text.expression}"
        bare = [f"{self._opening('', rules)} {body}"] if self.bare else []
        return rules.rule(text.expression, section, *bare)

    def answer_rule(self, answer: str, rules: Rules) -> str:
        """An answer whose content follows the rule `answer`."""
        return answer

    def _opening(self, opener: str, rules: Rules, *text: Terminal) -> str:
        lead = self.openers[opener]
        # SentencePiece's models write a space between a tag and a list.
        space = [Terminal("/ ?/")] if opener and lead == "[" else []
        return rules.sequence(*text, opener, *space, lead)

    def _section_rule(self, call: str, one_call: bool, rules: Rules) -> str:
        more = "" if one_call or self.separator is None else f"({rules.sequence(self.separator)} {call})*"
        return f"{call} {more} {rules.sequence(self.closer)}"


def _squeezed(text: str) -> str:
    return "".join(text.split())
