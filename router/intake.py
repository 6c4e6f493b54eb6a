"""Makes a request's record from its prompt, or refuses it. Nothing is validated after this."""

import numbers
import secrets
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from batonserve.engine.plan import Plan
from batonserve.errors import RequestError
from batonserve.messages import Record
from batonserve.router.tokenizer import Tokenizer
from batonserve.sampling_params import SamplingParams

MAX_CHARACTERS_PER_TOKEN = 64
"""Text longer than this many characters for each token of the context is refused without being tokenised."""


class Intake:
    def __init__(self, plan: Plan) -> None:
        config = plan.source.config
        self.tokenizer = Tokenizer(plan.source.folder, config.vocabulary, plan.settings.load_format == "dummy")
        self.max_length = plan.dimensions.max_length
        self._vocabulary = config.vocabulary
        self._eos_tokens = tuple(token for token in {*config.eos_tokens, self.tokenizer.eos_token} if token is not None)

    def prompt(self, prompt: str | Sequence[int], params: SamplingParams) -> Record:
        tokens = self._encode(prompt, "prompt", add_special_tokens=True) if isinstance(prompt, str) else prompt
        return self._record(tokens, params, "prompt")

    def chat(self, messages: Sequence[Mapping[str, Any]], params: SamplingParams) -> Record:
        text = self.tokenizer.render(messages)
        return self._record(self._encode(text, "messages", add_special_tokens=False), params, "messages")

    def _encode(self, text: str, field: str, add_special_tokens: bool) -> list[int]:
        if len(text) > MAX_CHARACTERS_PER_TOKEN * self.max_length:
            raise self._too_long(f"{len(text)} characters", field)
        return self.tokenizer.encode(text, add_special_tokens)

    def _record(self, tokens: Sequence[int], params: SamplingParams, field: str) -> Record:
        if len(tokens) == 0:
            raise RequestError("The prompt is empty.", field)
        if len(tokens) >= self.max_length:
            raise self._too_long(f"{len(tokens)} tokens", field)
        for token in tokens:
            if not (isinstance(token, int | numbers.Integral) and 0 <= token < self._vocabulary):
                raise RequestError(
                    f"{field} has the token id {token!r:.40}; ids run from 0 to {self._vocabulary - 1}.", field
                )
        if (params.logprobs or 0) > self._vocabulary:
            raise RequestError(f"logprobs exceeds the vocabulary of {self._vocabulary}.", "logprobs")
        room = self.max_length - len(tokens)
        seed = secrets.randbits(63) if params.seed is None else params.seed
        params = msgspec.structs.replace(params, seed=seed, max_tokens=min(params.max_tokens or room, room))
        params.__post_init__()  # the caller may have changed a field since it was checked
        return Record(list(map(int, tokens)), len(tokens), params, () if params.ignore_eos else self._eos_tokens)

    def _too_long(self, size: str, field: str) -> RequestError:
        message = f"The prompt has {size}, and must leave room for an answer in a context of {self.max_length} tokens."
        return RequestError(message, field, code="context_length_exceeded")
