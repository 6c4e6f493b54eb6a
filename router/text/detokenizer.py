"""Tokens to text, one at a time, and the places of a prompt's tokens in its text."""

from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from tokenizers.decoders import DecodeStream

from batonserve.router.text.tokenizer import Tokenizer

CONTEXT_TOKENS = 4
"""Prompt tokens that the decoder sees first, so that it keeps a space at the answer's start."""
_MOST_PENDING = 256
"""So many tokens in a row that end within a character are not text. Each step decodes all that are pending."""


class Detokenizer:
    def __init__(self, tokenizer: Tokenizer, context: list[int], skip_special_tokens: bool) -> None:
        self._tokenizer = tokenizer
        self._core = tokenizer.core
        self._skipped = tokenizer.special_ids if skip_special_tokens else frozenset()
        context = [token for token in context if token not in self._skipped]
        whole = not self._core.decode(context, False).endswith("\ufffd")
        self._stream = DecodeStream(context if whole else None, False)
        self._pending: list[int] = []  # tokens whose text has not been given yet
        self._characters = 0

    def offset(self, token: int) -> int:
        """Where the next token begins in all the text: at the character that has its first byte."""
        if not self._pending:
            return self._characters
        pending = self._core.decode(self._pending, False)
        goes_on_with_character = b"\x80" <= self._tokenizer.spell(token) < b"\xc0"
        return self._characters + len(pending.rstrip("\ufffd") if goes_on_with_character else pending)

    def step(self, token: int, is_markup: bool = False) -> str:
        """The text that this token completes. One that `is_markup` is not skipped, since a parser must see it."""
        if token in self._skipped and not is_markup:
            return ""
        self._pending.append(token)
        try:
            text = self._stream.step(self._core, token)
        except Exception:  # noqa: BLE001 - raised bare when a token changes how earlier bytes decode
            return self.flush()
        if text is None:
            return self.flush() if len(self._pending) >= _MOST_PENDING else ""
        return self._give(text)

    def flush(self) -> str:
        """The pending tokens' text, with a replacement character for each one that is not whole."""
        self._stream = DecodeStream(skip_special_tokens=False)
        return self._give(self._core.decode(self._pending, False))

    def _give(self, text: str) -> str:
        self._pending.clear()
        self._characters += len(text)
        return text


@dataclass(frozen=True)
class Echo:
    """A prompt's text, and where each of its tokens begins there. One that has no text is where the next begins."""

    text: str
    offsets: Sequence[int]

    @classmethod
    def of_tokens(cls, tokenizer: Tokenizer, tokens: Iterable[int], skip_special_tokens: bool) -> "Echo":
        detokenizer = Detokenizer(tokenizer, [], skip_special_tokens)
        offsets = array("i")
        texts = []
        for token in tokens:
            offsets.append(detokenizer.offset(token))
            texts.append(detokenizer.step(token))
        return cls("".join(texts) + detokenizer.flush(), offsets)

    @classmethod
    def of_text(cls, tokenizer: Tokenizer, text: str, add_special_tokens: bool) -> "Echo":
        """Only the tokenizer knows these places, because it may have normalised the text."""
        (encoding,) = tokenizer.core.encode_batch([text], add_special_tokens=add_special_tokens)
        offsets = array("i")
        covered = 0
        for index in range(len(encoding)):
            start, end = encoding.token_to_chars(index) or (covered, covered)
            offsets.append(min(start, covered))  # some tokenizers leave a token's leading space out of its span
            covered = max(end, covered)
        return cls(text, offsets)
