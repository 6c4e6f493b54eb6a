"""The body of a request for a response. Fields that it does not have are the chat route's, and are passed on."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, field_validator, model_validator

from batonserve.errors import RequestError
from batonserve.router.api.openai.requests import Request
from batonserve.router.api.responses.items import MAX_ITEMS, Item
from batonserve.router.api.responses.kinds import refusal
from batonserve.router.api.responses.tools import AnyTool, ToolChoice
from batonserve.router.api.unsupported_fields import ON_OPENAI_ROUTES, Neutral
from batonserve.router.text.conversation import MAX_TOOLS
from batonserve.router.text.request_body import Body, Json
from batonserve.sampling_params import MAX_LOGPROBS

LOGPROBS = "message.output_text.logprobs"
_UNSUPPORTED: Neutral = {
    "background": (False,),
    "conversation": (),
    "prompt": (),
    "context_management": ([],),
    "moderation": (),
    "personality": (),
    "image": ({}, {"context_compression": "auto"}, {"context_compression": "disabled"}),
    # A response has one answer, and no place for the others.
    "n": (1,),
    "best_of": (1,),
    "prompt_logprobs": (),
    "return_routed_experts": (False,),
    "detokenize": (True,),
    "prompt_token_ids": ([],),
}
CHAT_NAMES = {
    "messages": "input",
    "max_tokens": "max_output_tokens",
    "max_completion_tokens": "max_output_tokens",
    "response_format": "text.format",
    "reasoning_effort": "reasoning.effort",
    "logprobs": "top_logprobs",
}
"""The chat route's names for fields that this one has under another."""


class TextFormat(Body):
    type: Literal["text", "json_object", "json_schema"] = "text"
    name: str | None = None
    description: str | None = None
    json_schema: Json | None = Field(default=None, alias="schema")
    strict: bool | None = None

    @model_validator(mode="after")
    def _check_schema(self) -> Self:
        if self.type == "json_schema" and self.json_schema is None:
            raise refusal("A format of the type json_schema needs a schema")
        if self.type == "json_schema" and self.name is None:
            self.name = "response"
        return self


class TextOptions(Body):
    format: TextFormat = TextFormat()
    verbosity: Literal["medium"] = "medium"
    """An open model has no such control."""


class ReasoningOptions(Body):
    effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None
    summary: Literal["auto", "concise", "detailed", "none"] | None = None
    """A reply has the reasoning itself, and no summary."""
    context: Literal["auto"] = "auto"
    """The chat template decides which turns' reasoning the model sees."""
    mode: Literal["standard"] = "standard"
    experimental: Json = Field(default={}, max_length=0)


class PromptCacheOptions(Body):
    prewarm: Literal[False] = False


class ResponsesRequest(Request):
    unsupported: ClassVar[Neutral] = ON_OPENAI_ROUTES | _UNSUPPORTED
    input: list[Item] = Field([], max_length=MAX_ITEMS, fail_fast=True)
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool | None = None
    stream: bool = False
    stream_options: Json = Field({})
    tools: list[AnyTool] = Field([], max_length=MAX_TOOLS, fail_fast=True)
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    reasoning: ReasoningOptions = ReasoningOptions()
    max_output_tokens: int | None = Field(None, ge=1, lt=2**63)
    truncation: Literal["auto", "disabled"] = "disabled"
    """Either is honoured while the input fits. One that does not fit is refused."""
    include: list[str] = Field([], max_length=64, fail_fast=True)
    top_logprobs: int = Field(0, ge=0, le=MAX_LOGPROBS)
    prompt_cache_options: PromptCacheOptions = PromptCacheOptions()
    metadata: dict[Annotated[str, Field(max_length=64)], Annotated[str, Field(max_length=512)]] = Field(
        {}, max_length=16
    )

    @classmethod
    def parse(cls, body: bytes) -> Self:
        request = super().parse(body)
        for theirs, ours in CHAT_NAMES.items():
            is_off = theirs == "logprobs" and request._fields.get(theirs) is False
            if theirs in request._fields and not is_off:
                message = f"{theirs} is a field of chat completions. Here it is {ours}."
                raise RequestError(message, theirs, code="unsupported_parameter")
        return request

    @field_validator("input", mode="before", json_schema_input_type=str | list[Item])
    @classmethod
    def _text_as_message(cls, given: Any) -> Any:
        if not isinstance(given, str | list):
            raise refusal("Input should be a string or a list of items")
        return [{"role": "user", "content": given}] if isinstance(given, str) else given

    @property
    def wants_logprobs(self) -> bool:
        return LOGPROBS in self.include or self.top_logprobs > 0

    @property
    def relies_on_store(self) -> bool:
        """Most clients that leave `store` out send their history again, and lose nothing if it is not kept."""
        return bool(self.store or self.previous_response_id)

    @property
    def extras(self) -> Json:
        """The sampling options, the template's variables, and the like."""
        return {name: value for name, value in self._fields.items() if name not in type(self).model_fields}
