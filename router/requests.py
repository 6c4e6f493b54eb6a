"""The bodies of OpenAI's two completion requests."""

from collections.abc import Iterable
from typing import Annotated, Any, Literal, Self

import pydantic_core
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from batonserve.errors import RequestError
from batonserve.sampling_params import SamplingParams

MAX_MESSAGES = 4096

# Fields that would change the answer and are not implemented, with the values at which they change nothing.
_NEUTRAL: dict[str, tuple[object, ...]] = {
    "n": (1,),
    "best_of": (1,),
    "echo": (False,),
    "suffix": ("",),
    "frequency_penalty": (0,),
    "presence_penalty": (0,),
    "repetition_penalty": (1,),
    "min_tokens": (0,),
    "logit_bias": ({},),
    "stop_token_ids": ([],),
    "tools": ([],),
    "functions": ([],),
    "tool_choice": ("none", "auto"),
    "response_format": ({"type": "text"},),
    **dict.fromkeys(("guided_json", "guided_regex", "guided_choice", "guided_grammar"), ()),
}


class _Body(BaseModel):
    model_config = ConfigDict(strict=True, allow_inf_nan=False)


class StreamOptions(_Body):
    include_usage: bool | None = None


class GenerationRequest(_Body):
    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    seed: int | None = None
    stop: str | Annotated[list[str], Field(fail_fast=True)] | None = None
    ignore_eos: bool = False
    return_token_ids: bool = False

    @classmethod
    def parse(cls, body: bytes) -> Self:
        """A field that is null counts as left out, and one that we do not know is ignored."""
        try:
            document = pydantic_core.from_json(body)  # refuses nesting deeper than 200
        except ValueError as error:
            raise RequestError(f"The body is not JSON: {error}.") from None
        if not isinstance(document, dict):
            raise RequestError("The body must be a JSON object.")
        fields = {name: value for name, value in document.items() if value is not None}
        for name, neutral in _NEUTRAL.items():
            if name in fields and fields[name] not in neutral:
                raise RequestError(f"{name} is not supported.", name, code="unsupported_parameter")
        return cls.check(fields)

    @classmethod
    def check(cls, fields: dict[str, Any]) -> Self:
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            problem = max(error.errors(include_input=False), key=lambda problem: len(problem["loc"]))
            path = ".".join(str(part) for part in problem["loc"] if part != "str" and "[" not in str(part))
            raise RequestError(f"{path}: {problem['msg']}.", str(problem["loc"][0])) from None

    def _params(self, max_tokens: int | None, logprobs: int | None) -> SamplingParams:
        shared = {name: getattr(self, name) for name in ("temperature", "top_p", "top_k", "min_p", "seed", "stop")}
        return SamplingParams(**shared, ignore_eos=self.ignore_eos, max_tokens=max_tokens, logprobs=logprobs)


class CompletionRequest(GenerationRequest):
    prompt: str | list[Any]
    max_tokens: int = 16
    logprobs: int | None = None

    def params(self) -> SamplingParams:
        return self._params(self.max_tokens, self.logprobs)

    def single_prompt(self) -> str | list[int]:
        if isinstance(self.prompt, str) or not self.prompt or not isinstance(self.prompt[0], str | list):
            return self.prompt
        if len(self.prompt) > 1:
            raise RequestError("Send one prompt in a request.", "prompt", code="unsupported_parameter")
        return self.prompt[0]


class TextPart(_Body):
    type: Literal["text"]
    text: str


class ChatMessage(_Body):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Annotated[list[TextPart], Field(fail_fast=True)] | None = None

    def for_template(self) -> dict[str, str]:
        content = "\n".join(part.text for part in self.content) if isinstance(self.content, list) else self.content
        return {"role": "system" if self.role == "developer" else self.role, "content": content or ""}


class ChatRequest(GenerationRequest):
    messages: list[ChatMessage] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    max_tokens: int | None = None
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=20)

    def params(self) -> SamplingParams:
        if self.top_logprobs and not self.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true.", "top_logprobs")
        return self._params(self.max_completion_tokens or self.max_tokens, self.top_logprobs if self.logprobs else None)

    def conversation(self) -> list[dict[str, str]]:
        return [message.for_template() for message in self.messages]


def parse_conversation(messages: Iterable[Any]) -> list[dict[str, str]]:
    return ChatRequest.check({"messages": list(messages)}).conversation()
