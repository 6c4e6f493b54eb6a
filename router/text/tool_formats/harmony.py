"""gpt-oss's Harmony. An answer is a run of messages, each on a channel, and one with a recipient is a call.

<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>commentary to=functions.name<|message|>{}<|call|>
"""

import contextlib
import re
from dataclasses import dataclass
from typing import Any, ClassVar

from batonserve.router.text.conversation import Function
from batonserve.router.text.tool_syntax.base import Call, Seal, ToolFormat
from batonserve.router.text.tool_syntax.cursor import EndOfText, MalformedError, Reading, Sink, discard
from batonserve.router.text.tool_syntax.json_calls import arguments_rule, arguments_text, read_arguments
from batonserve.router.text.tool_syntax.lark import Rules, Terminal
from batonserve.router.text.tool_syntax.transcript import Transcript

_START = "<|start|>"
_CHANNEL = "<|channel|>"
_MESSAGE = "<|message|>"
_ENDS = ("<|end|>", "<|call|>", "<|return|>")
_NEXT_MESSAGE = "<|start|>assistant"
_RECIPIENT = re.compile(r"\bto=(?:functions\.)?([\w.:-]+)")


@dataclass(frozen=True, kw_only=True, eq=False)
class Harmony(ToolFormat):
    example_arguments: ClassVar[Any] = "{...}"
    frames_text: ClassVar[bool] = True

    def read_answer(self, transcript: Transcript) -> Reading[None]:
        cursor = transcript.cursor
        try:
            # Without a header, the prompt has opened the message.
            has_header = yield from cursor.sees(_START, _CHANNEL, " to=", "to=")
            while True:
                if has_header:
                    yield from self.read_call(transcript)
                else:
                    yield from self._read_body(transcript, transcript.add_text)
                has_header = _START
        except EndOfText:
            transcript.end_text()
            raise

    def read_call(self, transcript: Transcript) -> Reading[None]:
        """Or any other message, since only its header tells."""
        cursor = transcript.cursor
        header = yield from cursor.read_until(_MESSAGE)
        yield from cursor.take(_MESSAGE)
        recipient = _RECIPIENT.search(header)
        if recipient and transcript.functions:
            transcript.begin_call(recipient[1])
            with contextlib.suppress(MalformedError):
                yield from read_arguments(transcript)
            transcript.end_call()
            yield from self._read_body(transcript, discard)
        elif recipient or f"{_CHANNEL}analysis" in header:
            yield from self._read_body(transcript, transcript.add_reasoning)
        else:
            yield from self._read_body(transcript, transcript.add_text)

    def _read_body(self, transcript: Transcript, sink: Sink) -> Reading[None]:
        cursor = transcript.cursor
        try:
            yield from cursor.copy_until((*_ENDS, _START, _CHANNEL), sink)
        except EndOfText:
            if not transcript.is_cut:
                sink(cursor.unread)
            raise
        transcript.end_paragraph()

    def write_call(self, call: Call, seal: Seal) -> str:
        header = f" to=functions.{call.name}" + seal(f"{_CHANNEL}commentary json{_MESSAGE}")
        return header + arguments_text(call.arguments)

    def call_rule(self, function: Function, rules: Rules) -> str:
        """The model names the recipient after the channel, and the template before it."""
        recipient = f" to=functions.{function.name}"
        headers = (
            rules.sequence(header, kind, _MESSAGE)
            for header in (f"{_CHANNEL}commentary{recipient}", f"{recipient}{_CHANNEL}commentary")
            for kind in (" <|constrain|>json", " json")
        )
        return f"{rules.rule(*headers)} {arguments_rule(function, rules)}"

    def calls_rule(self, call: str, one_call: bool, rules: Rules) -> str:
        """A call ends the answer."""
        return f"({rules.sequence(_NEXT_MESSAGE)})? {call}"

    def text_or_calls_rule(self, call: str, one_call: bool, rules: Rules) -> str:
        text = rules.terminal(Terminal.without([*_ENDS, _START, _CHANNEL]))
        preamble = rules.sequence(f"{_CHANNEL}commentary{_MESSAGE}", text, f"<|end|>{_NEXT_MESSAGE}")
        final = rules.sequence(f"{_CHANNEL}final{_MESSAGE}", text)
        return f"({rules.sequence(_NEXT_MESSAGE)})? {rules.rule(final, f'({preamble})? {call}')}"

    def answer_rule(self, answer: str, rules: Rules) -> str:
        return f"({rules.sequence(_NEXT_MESSAGE)})? {rules.sequence(f'{_CHANNEL}final{_MESSAGE}')} {answer}"


HARMONY = Harmony(
    name="openai",
    openers={"": ""},
    gap="\n",
    dropped=(_START, _CHANNEL, _MESSAGE, "<|constrain|>", *_ENDS),
    stops=("<|call|>",),
    signs=(_CHANNEL, _MESSAGE, _START),
)
