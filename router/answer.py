"""Tokens to text. Tokens are taken one at a time, so the text and the stop do not depend on how they arrived."""

from dataclasses import dataclass, field

from tokenizers.decoders import DecodeStream

from batonserve.messages import FinishReason, Output, Record
from batonserve.router.tokenizer import Tokenizer

_CONTEXT_TOKENS = 4
"""Prompt tokens that the decoder sees first, so that it keeps a space at the answer's start."""


@dataclass(slots=True)
class Delta:
    text: str = ""
    outputs: list[Output] = field(default_factory=list)
    finish: FinishReason | None = None

    def absorb(self, later: "Delta") -> None:
        self.text += later.text
        self.outputs += later.outputs
        self.finish = later.finish


class Answer:
    def __init__(self, tokenizer: Tokenizer, record: Record) -> None:
        self.length = 0
        self._core = tokenizer.core
        self._stops = record.params.stop_strings
        context = record.tokens[: record.prompt_length][-_CONTEXT_TOKENS:]
        whole = not self._core.decode(context).endswith("\ufffd")
        self._stream = DecodeStream(context if whole else None, skip_special_tokens=True)
        self._undecoded: list[int] = []
        self._held = ""  # text that may turn out to begin a stop string

    def extend(self, outputs: list[Output]) -> Delta:
        """Tokens after the one that finishes the answer are dropped."""
        delta = Delta()
        for output in outputs:
            self.length += 1
            delta.outputs.append(output)
            text = self._held + self._decode(output)
            ends = [at for stop in self._stops if (at := text.find(stop)) >= 0]
            delta.finish = "stop" if ends else output.finish
            if delta.finish:
                delta.text += text[: min(ends, default=len(text))]
                break
            safe = self._safe_length(text)
            delta.text, self._held = delta.text + text[:safe], text[safe:]
        return delta

    def _decode(self, output: Output) -> str:
        text = None
        if output.finish != "stop":  # an end-of-sequence token is not text
            self._undecoded.append(output.token)
            try:
                text = self._stream.step(self._core, output.token)
            except Exception:  # noqa: BLE001 - raised bare when a token changes how earlier bytes decode
                self._stream = DecodeStream(skip_special_tokens=True)
                text = self._core.decode(self._undecoded)
        if text is None and output.finish:
            text = self._core.decode(self._undecoded)
        if text is not None:
            self._undecoded.clear()
        return text or ""

    def _safe_length(self, text: str) -> int:
        if not self._stops:
            return len(text)
        return next(at for at in range(len(text) + 1) if any(stop.startswith(text[at:]) for stop in self._stops))
