"""Tokens to text. Tokens are taken one at a time, so the text and the stop do not depend on how they arrived."""

import math
from dataclasses import dataclass, field
from typing import Literal

from batonserve.engine.sampling.logprobs import pack
from batonserve.messages import FinishReason, Output, PromptReport, Record
from batonserve.router.text.detokenizer import CONTEXT_TOKENS, Detokenizer
from batonserve.router.text.events import Event, ReasoningDelta, TextDelta, ToolCallDelta, append_event
from batonserve.router.text.reasoning_parser import NO_TOKEN, ReasoningParser
from batonserve.router.text.tokenizer import Tokenizer
from batonserve.router.text.tool_parser import Markup, ToolCallParser
from batonserve.settings import EarlyStop

Finish = FinishReason | Literal["tool_calls", "abort"]


@dataclass(slots=True)
class Delta:
    events: list[Event] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)
    logprobs: bytearray = field(default_factory=bytearray)
    """Packed, if the request has any use for them."""
    logprob_sum: float = 0.0
    """Of the model's own logprobs, from the answer's first token to this delta's last."""
    offsets: list[int] = field(default_factory=list)
    """Where each token begins in the answer's text, if logprobs were asked for."""
    routes: bytearray = field(default_factory=bytearray)
    """The experts of the token before each."""
    finish: Finish | None = None
    stop_reason: str | int | None = None
    is_followed: bool = False
    """Whether its answer's next delta is ready too."""

    @property
    def text(self) -> str:
        return "".join([event.text for event in self.events if isinstance(event, TextDelta)])

    @property
    def reasoning(self) -> str:
        return "".join([event.text for event in self.events if isinstance(event, ReasoningDelta)])

    @property
    def calls(self) -> list[ToolCallDelta]:
        return [event for event in self.events if isinstance(event, ToolCallDelta)]

    def add(self, *events: Event) -> None:
        for event in events:
            append_event(self.events, event)

    def absorb(self, later: "Delta") -> None:
        self.add(*later.events)
        self.tokens += later.tokens
        self.logprobs += later.logprobs
        self.logprob_sum = later.logprob_sum
        self.offsets += later.offsets
        self.routes += later.routes
        self.finish = later.finish
        self.stop_reason = later.stop_reason

    def stop(self, reason: str) -> None:
        self.finish = "stop"
        self.stop_reason = reason


class Answer:
    def __init__(
        self, tokenizer: Tokenizer, record: Record, markup: Markup | None = None, early_stop: EarlyStop | None = None
    ) -> None:
        self.record = record
        self.length = 0
        self.prompt_report = PromptReport(0, [])
        self.system_fingerprint = ""
        self.weight_versions: dict[int, str] = {}
        """By the first of its tokens that each has made."""
        params = record.params
        self._params = params
        self._stops = params.stop_strings
        self._held = ""  # content that may turn out to begin a stop string
        self._has_calls = False

        markup = markup or Markup()
        special = [tag for tag in markup.tags if tokenizer.markers.get(tag) in tokenizer.special_ids]
        self._special_tags = {tokenizer.markers[tag] for tag in special}
        self._tool_parser = ToolCallParser(markup, special) if markup.form or markup.dropped else None
        self._reasoning_parser = None
        if thinking := record.thinking:
            is_exact = record.grammar is not None and not markup.functions
            self._reasoning_parser = ReasoningParser(tokenizer, thinking, markup.continues, is_exact)
        context = record.tokens[max(record.prompt_length - CONTEXT_TOKENS, 0) : record.prompt_length]
        self._detokenizer = Detokenizer(tokenizer, context, params.skip_special_tokens)
        self._logprob_sum = 0.0
        self._early_stop = None if record.trace else early_stop
        self._certain = 0  # tokens in a row of which the model was all but certain

    @property
    def reasoning_length(self) -> int:
        return self._reasoning_parser.length if self._reasoning_parser else 0

    def extend(self, outputs: list[Output]) -> Delta:
        """Tokens after the one that finishes the answer are dropped."""
        delta = Delta()
        self.prompt_report = outputs[0].prompt_report or self.prompt_report
        for output in outputs:
            self.length += 1
            self._record(output, delta)
            delta.finish = output.finish
            if output.finish == "stop" and output.token in (self._params.stop_token_ids or ()):
                delta.stop_reason = output.token
            if self._early_stop and self._repeats(output, self._early_stop) and not delta.finish:
                delta.stop("repetition")
            if self._params.detokenize:
                self._take(output, delta)
            if delta.finish:
                break
        return delta

    def abort(self) -> Delta:
        """End with the tokens so far, as at `max_tokens`. The text that was held back comes now."""
        delta = Delta(finish="abort", logprob_sum=self._logprob_sum)
        self._parse(NO_TOKEN, self._detokenizer.flush(), delta, is_cut=True)
        return delta

    def note_version(self, version: str) -> None:
        """Of the weights that are to make its next token."""
        self.weight_versions.pop(self.length, None)
        if version != next(reversed(self.weight_versions.values()), None):
            self.weight_versions[self.length] = version

    def _record(self, output: Output, delta: Delta) -> None:
        delta.tokens.append(output.token)
        if output.logprob is not None:
            delta.logprobs += pack(output)
            self._logprob_sum += output.model_logprob
            delta.logprob_sum = self._logprob_sum
        if self._params.logprobs is not None:
            delta.offsets.append(self._detokenizer.offset(output.token) if self._params.detokenize else 0)
        if output.routes:
            delta.routes += output.routes

    def _take(self, output: Output, delta: Delta) -> None:
        last = delta.finish is not None
        self._parse(output.token, self._decode(output, last), delta, is_cut=last and output.finish != "stop")

    def _parse(self, token: int, text: str, delta: Delta, is_cut: bool) -> None:
        last = delta.finish is not None
        if is_cut and self._tool_parser:  # half a character may be part of a tag, as in DeepSeek's
            text = text.rstrip("\ufffd")
        if self._reasoning_parser:
            thought, text = self._reasoning_parser.feed(token, text)
            if last:
                held_thought, held_text = self._reasoning_parser.flush(is_cut)
                thought += held_thought
                text += held_text
            if thought:
                delta.add(ReasoningDelta(thought))
        if self._tool_parser:
            self._read_calls(self._tool_parser, self._tool_parser.feed(text, last, is_cut), delta)
        else:
            delta.add(TextDelta(self._cut(text, delta, last)))

    def _read_calls(self, parser: ToolCallParser, events: list[Event], delta: Delta) -> None:
        finish = delta.finish
        delta.finish = None
        for event in events:
            if isinstance(event, TextDelta):
                delta.add(TextDelta(self._cut(event.text, delta, last=False)))
            else:  # no stop string reaches across it
                delta.add(TextDelta(self._held), event)
                self._held = ""
                self._has_calls |= isinstance(event, ToolCallDelta)
            if delta.finish:
                break
        else:
            delta.finish = "tool_calls" if parser.done else finish
            if delta.finish:
                delta.add(TextDelta(self._held))
        if self._has_calls and delta.finish == "stop":
            delta.finish = "tool_calls"

    def _cut(self, content: str, delta: Delta, last: bool) -> str:
        """End at a stop string, or else hold back what could be the start of one."""
        if not self._stops:
            return content
        text = self._held + content
        found = [(text.find(stop), stop) for stop in self._stops if stop in text]
        if found and self.length > self._params.min_tokens:
            at, stop = min(found)
            delta.stop(stop)
            return text[:at] + stop if self._params.include_stop_str_in_output else text[:at]
        safe = len(text) if last else self._partial_stop_start(text)
        self._held = text[safe:]
        return text[:safe]

    def _partial_stop_start(self, text: str) -> int:
        """Where the longest tail begins that more text could make a stop string. The text's length if none could."""
        for at in range(len(text)):
            tail = text[at:]
            if any(stop.startswith(tail) and stop != tail for stop in self._stops):
                return at
        return len(text)

    def _decode(self, output: Output, last: bool) -> str:
        text = ""
        if output.finish != "stop" or self._params.include_stop_str_in_output:  # the token that stops is not text
            is_marker = self._reasoning_parser is not None and self._reasoning_parser.awaits(output.token)
            text = self._detokenizer.step(output.token, is_marker or output.token in self._special_tags)
        return text + self._detokenizer.flush() if last else text

    def _repeats(self, output: Output, rule: EarlyStop) -> bool:
        probability = math.exp(output.model_logprob)
        self._certain = self._certain + 1 if probability > rule.threshold else 0
        return self._certain >= rule.window_size and self.length > self._params.min_tokens


def best(joined: list[Delta], count: int) -> list[int]:
    """Which of a prompt's answers to give: all in their order, or those with the greatest mean logprob."""
    if len(joined) == count:
        return list(range(count))
    means = [delta.logprob_sum / len(delta.tokens) if delta.tokens else -math.inf for delta in joined]
    return sorted(range(len(joined)), key=lambda index: -means[index])[:count]
