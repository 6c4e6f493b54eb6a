"""A response has logprobs only for the tokens of its messages. They stay packed until they are sent."""

from batonserve.engine.sampling.logprobs import unpack
from batonserve.messages import Output
from batonserve.router.api.lazy_json import Lazy, lazy_list
from batonserve.router.text.events import TextDelta
from batonserve.router.text.logprobs import for_json
from batonserve.router.text.postprocessor import Answer, Delta
from batonserve.router.text.request_body import Json
from batonserve.router.text.tokenizer import Tokenizer


class TextLogprobs:
    def __init__(self, answer: Answer, tokenizer: Tokenizer, as_token_ids: bool) -> None:
        self._answer = answer
        self._tokenizer = tokenizer
        self._as_token_ids = as_token_ids
        self._reasoning_length = 0
        self._waiting = bytearray()  # of tokens that have shown nothing yet, such as the first bytes of a character

    def of_text(self, delta: Delta) -> bytes:
        """Those that go with a delta's text. It must have one token, so that the cut makes no difference."""
        answer = self._answer
        is_reasoning = answer.reasoning_length > self._reasoning_length
        self._reasoning_length = answer.reasoning_length
        is_end = bool(delta.finish) and delta.tokens[-1] in answer.record.stop_tokens
        if not (is_reasoning or is_end):
            self._waiting += delta.logprobs
        if not delta.events:
            return b""
        packed = bytes(self._waiting)
        self._waiting.clear()
        return packed if any(isinstance(event, TextDelta) for event in delta.events) else b""

    def listed(self, packed: bytes | bytearray) -> Lazy:
        return lazy_list(map(self._position, unpack(packed, self._answer.record.params.logprobs or 0)))

    def _position(self, output: Output) -> Json:
        alternatives = [self._entry(*pair) for pair in output.top or ()]
        return self._entry(output.token, output.logprob) | {"top_logprobs": alternatives}

    def _entry(self, token: int, logprob: float | None) -> Json:
        spelling = self._tokenizer.spell(token)
        name = f"token_id:{token}" if self._as_token_ids else spelling.decode(errors="backslashreplace")
        return {"token": name, "logprob": for_json(logprob), "bytes": list(spelling)}
