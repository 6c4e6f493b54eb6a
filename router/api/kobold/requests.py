"""The bodies of KoboldAI's requests, and what their fields are in `SamplingParams`."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, ClassVar

from pydantic import Field

from batonserve.errors import RequestError
from batonserve.router.api.kobold.sampler_order import temperature_is_last
from batonserve.router.api.openai.requests import Request
from batonserve.router.api.unsupported_fields import ON_KOBOLD_ROUTES, Neutral
from batonserve.router.text.preprocessor import Preprocessor
from batonserve.router.text.request_body import Json
from batonserve.sampling_params import MAX_STRING_LENGTH, SamplingParams

DEFAULT_LENGTH = 80
_RENAMED = {
    "max_length": "max_tokens",
    "rep_pen": "repetition_penalty",
    "rep_pen_range": "repetition_penalty_range",
    "rep_pen_slope": "repetition_penalty_slope",
    "typical": "typical_p",
    "mirostat": "mirostat_mode",
    "sampler_seed": "seed",
    "stop_sequence": "stop",
    "banned_tokens": "bad_words",
    "bypass_eos": "ignore_eos",
    "grammar": "guided_grammar",
}
SPELLINGS = {name: name for name in SamplingParams.__struct_fields__ if name not in ON_KOBOLD_ROUTES} | _RENAMED
"""Each field's name in `SamplingParams`. Some clients send both spellings, and then the later here stands."""
_Genkey = Annotated[str, Field(max_length=MAX_STRING_LENGTH)]


class KoboldRequest(Request):
    unsupported: ClassVar[Neutral] = ON_KOBOLD_ROUTES
    prompt: str
    memory: str = Field("", description="Goes before the prompt, and is kept when that is truncated.")
    max_context_length: int | None = Field(None, ge=2, lt=2**63)
    genkey: _Genkey = ""
    use_default_badwordsids: bool = False
    sampler_order: list[int] = Field([], max_length=7)
    singleline: bool = False
    trim_stop: bool = True
    render_special: bool = False
    images: list[Any] = Field([], max_length=0)

    @contextlib.contextmanager
    def blaming(self) -> Iterator[None]:
        """Make an error name the field as the client spelled it."""
        try:
            yield
        except RequestError as error:
            if not (sent := self._sent().get(error.param or "")):
                raise
            raise RequestError(str(error).replace(error.param or "", sent, 1), sent, error.status, error.code) from None

    def params(self, defaults: Json, end_tokens: Sequence[int]) -> SamplingParams:
        given = {name: self._fields[sent] for name, sent in self._sent().items()}
        for name, unset in (("seed", -1), ("guided_grammar", ""), ("repetition_penalty_slope", 0)):
            if given.get(name) == unset:
                del given[name]
        for name in ("stop", "bad_words"):
            if isinstance(given.get(name), list):  # a client's blank boxes
                given[name] = [text for text in given[name] if text != ""]
        own: Json = {"max_tokens": DEFAULT_LENGTH, "skip_special_tokens": not self.render_special}
        own["include_stop_str_in_output"] = not self.trim_stop
        params = SamplingParams(**defaults | own | given)
        if self.max_context_length and given.get("max_tokens", 0) > self.max_context_length:
            raise RequestError(
                f"max_tokens is {params.max_tokens}, which is more than max_context_length.", "max_tokens"
            )
        if self.sampler_order:
            params.temperature_last = temperature_is_last(self.sampler_order, params)
        if self.singleline and "\n" not in params.stop_strings:
            params.stop = [*params.stop_strings, "\n"]
        if self.use_default_badwordsids:
            params.bad_words_token_ids = [*(params.bad_words_token_ids or ()), *end_tokens]
        return params

    def fit(self, preprocessor: Preprocessor, params: SamplingParams) -> list[int]:
        """The prompt's tokens, cut from the left. An answer that would leave it none is shortened, in `params`."""
        context = min(self.max_context_length or preprocessor.max_length, preprocessor.max_length)
        wanted = params.max_tokens or 1
        room = context - wanted if wanted < context else context // 2
        memory = preprocessor.encoder.text(self.memory, "memory", True) if self.memory else []
        tokens = preprocessor.encoder.text(self.memory + self.prompt, "prompt", True)
        if len(tokens) > room:
            kept = memory[: room - 1]
            tokens = kept + tokens[len(kept) - room :]
        params.max_tokens = min(wanted, context - len(tokens))
        params.min_tokens = min(params.min_tokens, params.max_tokens)
        return tokens

    def _sent(self) -> dict[str, str]:
        return {name: sent for sent, name in SPELLINGS.items() if sent in self._fields}


class AbortRequest(Request):
    genkey: _Genkey = ""


class TokenCountRequest(Request):
    prompt: str
    special: bool = True
