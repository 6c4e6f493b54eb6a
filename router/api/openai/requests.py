"""The bodies of requests. Their sampling fields are those of `SamplingParams`, which checks them."""

import contextlib
from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, PrivateAttr, SkipValidation

from batonserve.errors import RequestError
from batonserve.router.api.unsupported_fields import (
    IN_STRUCTURED_OUTPUTS,
    ON_OPENAI_ROUTES,
    Neutral,
    refuse_unsupported,
)
from batonserve.router.text.conversation import Conversation
from batonserve.router.text.request_body import MAX_TOKEN_IDS, Body, Json, parse_json
from batonserve.sampling_params import GUIDES, MAX_LOGPROBS, SamplingParams

MAX_ANSWERS = 256
"""Prompts times `best_of`."""
Prompts = SkipValidation[str | list[str] | list[int] | list[list[int]] | None]
_TOKEN_FIELDS = "prompt", "prompt_token_ids", "tokens", "predictions", "allowed_token_ids", "trace_decode_token_ids"

# What FastDeploy's older clients send in `metadata`. OpenAI's clients put only strings there, which stay labels.
_IN_METADATA = {
    *SamplingParams.__struct_fields__,
    *("enable_thinking", "chat_template_kwargs", "max_streaming_response_tokens"),
    *("return_token_ids", "prompt_token_ids", "disable_chat_template"),
}


class StreamOptions(Body):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class NamedSchema(Body):
    json_schema: Json = Field({"type": "object"}, alias="schema")


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema", "structural_tag"]
    json_schema: NamedSchema | None = None
    structures: SkipValidation[list[Json] | None] = None
    triggers: SkipValidation[list[str] | None] = None

    def guide(self) -> Json:
        if self.type == "json_schema" and not self.json_schema:
            raise RequestError("response_format of type json_schema needs json_schema.", "response_format")
        if self.type == "structural_tag":
            return {"structural_tag": {"structures": self.structures, "triggers": self.triggers}}
        schema = self.json_schema.json_schema if self.json_schema and self.type == "json_schema" else {"type": "object"}
        return {} if self.type == "text" else {"guided_json": schema}


class StructuredOutputs(Body):
    """vLLM's newer spelling of the `guided_` fields."""

    guided_json: str | Json | None = Field(None, alias="json")
    guided_regex: str | None = Field(None, alias="regex")
    guided_choice: SkipValidation[list[str] | None] = Field(None, alias="choice")
    guided_grammar: str | None = Field(None, alias="grammar")
    structural_tag: str | Json | None = None
    json_object: bool = False

    def guide(self) -> Json:
        given = {name: getattr(self, name) for name in GUIDES if getattr(self, name) is not None}
        return given or ({"guided_json": {"type": "object"}} if self.json_object else {})


class Request(Body):
    unsupported: ClassVar[Neutral] = ON_OPENAI_ROUTES
    model: str | None = None
    _fields: Json = PrivateAttr()

    @classmethod
    def parse(cls, body: bytes) -> Self:
        document = parse_json(body, token_fields=_TOKEN_FIELDS)
        if not isinstance(document, dict):
            raise RequestError("The body must be a JSON object.")
        metadata = document["metadata"] if isinstance(document.get("metadata"), dict) else {}
        fields = {
            name: value
            for name, value in metadata.items()
            if (name in _IN_METADATA or name in cls.unsupported) and not isinstance(value, str | None)
        }
        fields |= {name: value for name, value in document.items() if value is not None}
        refuse_unsupported(fields, cls.unsupported)
        if isinstance(fields.get("structured_outputs"), dict):
            refuse_unsupported(fields["structured_outputs"], IN_STRUCTURED_OUTPUTS)
        request = cls.check(fields)
        request._fields = fields
        return request


class GenerationRequest(Request):
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    max_streaming_response_tokens: int | None = Field(None, ge=1)
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    thinking_token_budget: int | None = Field(None, ge=-1, lt=2**31)
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    predictions: list[SkipValidation[str | list[int]]] | None = Field(None, max_length=MAX_ANSWERS)

    @contextlib.contextmanager
    def blaming(self) -> Iterator[None]:
        """Make an error name the field that the client sent, where that stands for the one at fault."""
        try:
            yield
        except RequestError as error:
            sent = next((name for name in ("response_format", "structured_outputs") if name in self._fields), None)
            if not (sent and error.param in GUIDES and error.param not in self._fields):
                raise
            raise RequestError(str(error).replace(error.param or "", sent, 1), sent, error.status, error.code) from None

    def _params(self, defaults: Json, **own: Any) -> SamplingParams:
        given = {name: self._fields[name] for name in SamplingParams.__struct_fields__ if name in self._fields}
        given.pop("structured_outputs", None)  # this body's own field has read it
        if self.thinking_token_budget not in (None, -1):  # vLLM's name
            given["reasoning_max_tokens"] = self.thinking_token_budget
        for name in ("response_format", "structured_outputs"):
            if guide := getattr(self, name) and getattr(self, name).guide():
                if clash := next((field for field in GUIDES if field in given), None):
                    raise RequestError(f"Give only one of {clash} and {name}.", name)
                given |= guide
        params = SamplingParams(**defaults | given | own)
        if self.stream and (params.best_of or 0) > params.n:
            raise RequestError("best_of cannot be streamed: the best is known only at the end.", "best_of")
        return params


class CompletionRequest(GenerationRequest):
    prompt: Prompts = None
    prompt_token_ids: SkipValidation[list[int] | list[list[int]] | None] = None
    echo: bool = False
    add_special_tokens: bool = True

    @property
    def only_echoes(self) -> bool:
        return self.echo and type(self._fields.get("max_tokens")) is int and self._fields["max_tokens"] == 0

    @property
    def lists_prompt_logprobs(self) -> bool:
        return "prompt_logprobs" in self._fields

    def params(self, defaults: Json) -> SamplingParams:
        params = self._params(defaults | {"max_tokens": 16}, **{"max_tokens": 1} if self.only_echoes else {})
        if self.echo and params.prompt_logprobs is None:
            params.prompt_logprobs = params.logprobs
        return params

    def prompts(self, params: SamplingParams) -> list[Any]:
        given = self.prompt_token_ids or self.prompt
        if given is None:
            raise RequestError("prompt: Field required.", "prompt")
        listed: list[Any] = given if given and isinstance(given, list) and isinstance(given[0], str | list) else [given]
        if (count := len(listed) * (params.best_of or params.n)) > MAX_ANSWERS:
            raise RequestError(f"The request asks for {count} answers, and the most is {MAX_ANSWERS}.", "prompt")
        return listed


class ChatRequest(GenerationRequest, Conversation):
    max_completion_tokens: int | None = Field(None, ge=1, lt=2**63)
    include_reasoning: bool = True
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_LOGPROBS)
    echo: Annotated[Literal[False], Field(description="For completions only.")] = False

    def params(self, defaults: Json) -> SamplingParams:
        if self.top_logprobs and not self.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true.", "top_logprobs")
        limit = {"max_tokens": self.max_completion_tokens} if self.max_completion_tokens else {}
        return self._params(defaults, logprobs=self.top_logprobs if self.logprobs else None, **limit)


class TokenizeRequest(Request, Conversation):
    prompt: str | None = None
    return_token_strs: bool = False


class DetokenizeRequest(Request):
    tokens: Annotated[list[Any], Field(max_length=MAX_TOKEN_IDS, json_schema_extra={"items": {"type": "integer"}})]
