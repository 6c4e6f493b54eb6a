"""Tokens to text. Tokens are taken one at a time, so the text and the stop do not depend on how they arrived."""

import math
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
from tokenizers.decoders import DecodeStream

from batonserve.messages import FinishReason, Opening, Output, Record
from batonserve.router.calls import CallDelta, CallReader, Markup
from batonserve.router.formats import THINK_END, THINK_START
from batonserve.router.tokenizer import Tokenizer
from batonserve.settings import EarlyStop

_CONTEXT_TOKENS = 4
"""Prompt tokens that the decoder sees first, so that it keeps a space at the answer's start."""
Finish = FinishReason | Literal["tool_calls"]


@dataclass(slots=True)
class Delta:
    text: str = ""
    reasoning: str = ""
    calls: list[CallDelta] = field(default_factory=list)
    outputs: list[Output] = field(default_factory=list)
    finish: Finish | None = None
    stop_reason: str | int | None = None

    def absorb(self, later: "Delta") -> None:
        self.text += later.text
        self.reasoning += later.reasoning
        self.add_calls(later.calls)
        self.outputs += later.outputs
        self.finish, self.stop_reason = later.finish, later.stop_reason

    def routes(self, shape: tuple[int, int]) -> np.ndarray:
        """[tokens, expert layers, top k]"""
        return np.frombuffer(b"".join(output.routes or b"" for output in self.outputs), np.uint8).reshape(-1, *shape)

    def add_calls(self, calls: list[CallDelta]) -> None:
        for call in calls:
            if self.calls and self.calls[-1].index == call.index:
                self.calls[-1].arguments += call.arguments
            else:
                self.calls.append(CallDelta(call.index, call.name, call.arguments))


class Answer:
    def __init__(
        self, tokenizer: Tokenizer, record: Record, markup: Markup | None = None, early_stop: EarlyStop | None = None
    ) -> None:
        self.record = record
        self.length = self.reasoning_length = 0
        self.opening = Opening(0, [])
        self._params = record.params
        self._core = tokenizer.core
        self._stops = record.params.stop_strings
        context = record.tokens[max(record.prompt_length - _CONTEXT_TOKENS, 0) : record.prompt_length]
        whole = not self._core.decode(context).endswith("\ufffd")
        self._stream = DecodeStream(context if whole else None, self._params.skip_special_tokens)
        self._undecoded: list[int] = []
        self._held = ""  # text that may turn out to begin a stop string

        self._section = record.thinking.first if record.thinking else "answer"
        self._section_is_new = self._section == "reasoning"
        self._reader = CallReader(markup) if markup and (markup.form or markup.dropped) else None
        self._tags = {
            tokenizer.markers[tag]: tag for tag in (markup.tags if markup else ()) if tag in tokenizer.markers
        }
        self._early_stop = early_stop
        self._certain = 0  # tokens in a row of which the model was all but certain

    def extend(self, outputs: list[Output]) -> Delta:
        """Tokens after the one that finishes the answer are dropped."""
        delta = Delta()
        self.opening = outputs[0].opening or self.opening
        for output in outputs:
            self.length += 1
            delta.outputs.append(output)
            delta.finish = output.finish
            if output.finish == "stop" and output.token in (self._params.stop_token_ids or ()):
                delta.stop_reason = output.token
            if self._early_stop and self._repeats(output, self._early_stop) and not delta.finish:
                delta.finish, delta.stop_reason = "stop", "repetition"
            self._take(output, delta)
            if delta.finish:
                break
        return delta

    def _take(self, output: Output, delta: Delta) -> None:
        thinking, before, marker = self.record.thinking, self._section, None
        if thinking and before != "answer":
            self._section = thinking.after(before, output.token)
            if output.token == thinking.start or (output.token == thinking.end and before == "reasoning"):
                marker = THINK_START if output.token == thinking.start else THINK_END
        reasoning = bool(marker) or self._section == "reasoning"
        self.reasoning_length += reasoning

        text = self._held + self._decode(output, last=bool(delta.finish)).removesuffix(marker or "")
        text = self._cut(text, delta, flush=bool(marker))
        if self._section_is_new:
            text = text.lstrip("\n")
        self._section_is_new = bool(marker) or (self._section_is_new and not text)
        if reasoning:
            delta.reasoning += text
            return
        if reader := self._reader:
            text, calls = reader.feed(text, last=bool(delta.finish))
            delta.add_calls(calls)
            if reader.done or (reader.calls and delta.finish == "stop"):
                delta.finish = "tool_calls"
        delta.text += text

    def _cut(self, text: str, delta: Delta, flush: bool) -> str:
        """End at a stop string, or else hold back what could be the start of one."""
        if not self._stops:
            return text
        found = [(at, stop) for stop in self._stops if (at := text.find(stop)) >= 0]
        if found and self.length > self._params.min_tokens:
            at, stop = min(found)
            delta.finish, delta.stop_reason = "stop", stop
            return text[: at + len(stop) * self._params.include_stop_str_in_output]
        safe = len(text)
        if not (flush or delta.finish):
            begun = (at for at in range(safe) if any(s.startswith(text[at:]) and s != text[at:] for s in self._stops))
            safe = next(begun, safe)
        self._held = text[safe:]
        return text[:safe]

    def _decode(self, output: Output, last: bool) -> str:
        text, skip = None, self._params.skip_special_tokens
        if output.finish != "stop" or self._params.include_stop_str_in_output:  # the token that stops is not text
            self._undecoded.append(output.token)
            try:
                text = self._stream.step(self._core, output.token)
            except Exception:  # noqa: BLE001 - raised bare when a token changes how earlier bytes decode
                self._stream = DecodeStream(skip_special_tokens=skip)
                text = self._core.decode(self._undecoded, skip)
            if (tag := self._tags.get(output.token)) and not text:  # a special token, which the reader must see
                return tag
        if text is None and last:
            text = self._core.decode(self._undecoded, skip)
        if text is not None:
            self._undecoded.clear()
        return text or ""

    def _repeats(self, output: Output, rule: EarlyStop) -> bool:
        self._certain = self._certain + 1 if math.exp(output.logprob or 0.0) > rule.threshold else 0
        return self._certain >= rule.window_size and self.length > self._params.min_tokens


def best(joined: list[Delta], count: int) -> list[int]:
    """Which of a prompt's answers to give: all in their order, or those with the greatest mean logprob."""
    if len(joined) == count:
        return list(range(count))
    means = [math.fsum(output.logprob or 0.0 for output in delta.outputs) / len(delta.outputs) for delta in joined]
    return sorted(range(len(joined)), key=lambda index: -means[index])[:count]
