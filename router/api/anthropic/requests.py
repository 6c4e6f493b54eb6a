"""The bodies of Anthropic's requests."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, field_validator

from batonserve.router.api.anthropic.blocks import AssistantBlock, TextBlock, UserBlock
from batonserve.router.api.anthropic.validation import OneOf, refusal
from batonserve.router.api.openai.requests import ChatRequest, Request
from batonserve.router.api.unsupported_fields import ON_OPENAI_ROUTES, Neutral
from batonserve.router.text.conversation import MAX_MESSAGES
from batonserve.router.text.request_body import Body, Json
from batonserve.sampling_params import MAX_STOP_STRINGS, MAX_STRING_LENGTH, SamplingParams

Texts = str | Annotated[list[Annotated[TextBlock, OneOf("A system block")]], Field(fail_fast=True)]
Effort = Literal["low", "medium", "high", "xhigh", "max"]
_Display = Literal["summarized", "omitted", "updates", "titles"]
"""The last two ask for notes on the thinking in its place. A model writes none, so they are like `omitted`."""
_StopSequence = Annotated[str, Field(min_length=1, max_length=MAX_STRING_LENGTH)]

_ANTHROPICS_SERVICES: Neutral = {
    "container": (),
    "mcp_servers": ([],),
    "compaction": (),
    "thread": (),
    "resumption": ({"type": "disabled"},),
}
_NO_PLACE_IN_A_REPLY: Neutral = {
    "n": (1,),
    "best_of": (1,),
    "logprobs": (False,),
    "top_logprobs": (0,),
    "prompt_logprobs": (),
    "return_routed_experts": (False,),
    "detokenize": (True,),
    "include_reasoning": (True,),
}
_TRANSLATED = {"model", "messages", "tools", "tool_choice", "max_tokens", "stream"}
EXTRAS = {*ChatRequest.model_fields, *SamplingParams.__struct_fields__} - _TRANSLATED - set(_NO_PLACE_IN_A_REPLY)
"""Fields that mean here what they mean in a chat, and go there as they are."""


class UserMessage(Body):
    role: Literal["user"]
    content: str | Annotated[list[UserBlock], Field(fail_fast=True)]


class AssistantMessage(Body):
    role: Literal["assistant"]
    content: str | Annotated[list[AssistantBlock], Field(fail_fast=True)]


class TurnConfig(Body):
    effort: Effort | None = None


class SystemMessage(Body):
    role: Literal["system"]
    content: Texts = ""
    clear_at: Literal["next_user_message", "never"] = "never"
    output_config: TurnConfig = TurnConfig()


Message = Annotated[UserMessage | AssistantMessage | SystemMessage, OneOf("A message", "role")]


class CustomTool(Body):
    type: str = Field("custom", json_schema_extra={"const": "custom"})
    name: str = Field(pattern=r"^[A-Za-z0-9_.:-]{1,128}$")
    description: str | None = None
    input_schema: Json
    input_examples: list[Json] = Field([], fail_fast=True)
    strict: bool = False
    defer_loading: bool = False
    allowed_callers: list[Literal["direct"]] = Field(["direct"], min_length=1, fail_fast=True)

    @field_validator("type")
    @classmethod
    def _refuse_built_in(cls, kind: str) -> str:
        if kind != "custom":
            raise refusal(
                f"Server tools and Anthropic's built-in tools, such as {kind!r:.60}, are not supported. "
                "Define a tool with a name and an input_schema, and run it in the client"
            )
        return kind


class ToolMode(Body):
    type: Literal["auto", "any", "none"]
    disable_parallel_tool_use: bool = False


class ChosenTool(Body):
    type: Literal["tool"]
    name: str
    disable_parallel_tool_use: bool = False


class AdaptiveThinking(Body):
    type: Literal["adaptive"]
    display: _Display = "summarized"


class BudgetedThinking(Body):
    type: Literal["enabled"]
    budget_tokens: int = Field(ge=0, lt=2**31)
    display: _Display = "summarized"


class NoThinking(Body):
    type: Literal["disabled", "between_tools"]


class OutputFormat(Body):
    type: Literal["json_schema"]
    json_schema: Json = Field(alias="schema")


class OutputConfig(TurnConfig):
    format: OutputFormat | None = None
    task_budget: None = None

    @field_validator("task_budget", mode="before")
    @classmethod
    def _refuse_task_budget(cls, _: Any) -> None:
        raise refusal("It is not supported, and would change the answer. Leave it out")


class KeptTurns(Body):
    type: Literal["thinking_turns"]
    value: int = Field(ge=1)


class AllTurns(Body):
    type: Literal["all"]


class ClearThinking(Body):
    type: Literal["clear_thinking_20251015"]
    keep: Literal["all"] | Annotated[KeptTurns | AllTurns, OneOf("What to keep")] = KeptTurns(
        type="thinking_turns", value=1
    )


class ContextManagement(Body):
    edits: list[Annotated[ClearThinking, OneOf("An edit")]] = Field([], fail_fast=True)


class CountTokensRequest(Request):
    unsupported: ClassVar[Neutral] = ON_OPENAI_ROUTES | _ANTHROPICS_SERVICES | _NO_PLACE_IN_A_REPLY
    messages: list[Message] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    system: Texts = ""
    tools: list[CustomTool] = Field([], fail_fast=True)
    tool_choice: Annotated[ToolMode | ChosenTool, OneOf("A choice")] = ToolMode(type="auto")
    thinking: Annotated[AdaptiveThinking | BudgetedThinking | NoThinking, OneOf("Thinking")] | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = None
    """The beta's name for `output_config.format`."""
    context_management: ContextManagement = ContextManagement(edits=[])

    @property
    def extras(self) -> Json:
        return {name: value for name, value in self._fields.items() if name in EXTRAS}


class MessagesRequest(CountTokensRequest):
    max_tokens: int = Field(ge=0, lt=2**63)
    """0 only puts the prompt into the prefix cache."""
    stop_sequences: list[_StopSequence] = Field([], max_length=MAX_STOP_STRINGS, fail_fast=True)
    stream: bool = False

    @property
    def hides_thinking(self) -> bool:
        return isinstance(self.thinking, AdaptiveThinking | BudgetedThinking) and self.thinking.display != "summarized"
