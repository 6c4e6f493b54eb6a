"""A chat as a client sends it: messages, tools and the template's options."""

import datetime
import json
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

import pydantic_core
from pydantic import Discriminator, Field, PrivateAttr, Tag, field_validator, model_validator

from batonserve.errors import RequestError
from batonserve.router.text.request_body import Body, Json, parse_json

MAX_MESSAGES = 4096
MAX_TOOLS = 128
MAX_CALLS = 4096
"""In one message. An answer may call a tool many times."""
MAX_DOCUMENTS = 4096
MAX_ARGUMENT_VALUES = 2**18
"""In all of a chat's calls. Their JSON is within strings, so the limit on a body's objects does not see it."""

# Fields of a message that change the prompt in other servers or in some templates, and what to send instead.
_UNSUPPORTED = {
    "audio": "Send the transcript as content",
    "images": "Send them as parts of the content",
    "prefix": "Set continue_final_message in the request",
    "partial": "Set continue_final_message in the request",
    "tools": "Set tools in the request",
    "functions": "Set tools in the request",
    "function_calls": "Send tool_calls",
    "tool_responses": "Send messages of the role 'tool'",
}


class TextPart(Body):
    type: Literal["text"]
    text: str


class ImageUrl(Body):
    url: str
    detail: Literal["auto", "low", "high", "original"] = "auto"


class ImagePart(Body):
    type: Literal["image_url"]
    image_url: ImageUrl
    _fetched: bytes | None = PrivateAttr(None)
    """A remote image's file. No client can set it."""

    @property
    def is_missing(self) -> bool:
        return self._fetched is None and self.image_url.url[:5].lower() != "data:"


def _part_kind(part: Any) -> str | None:
    kind = part.get("type") if isinstance(part, dict) else getattr(part, "type", None)
    return "TextPart" if kind == "text" else "ImagePart" if kind == "image_url" else None


Part = Annotated[
    Annotated[TextPart, Tag("TextPart")] | Annotated[ImagePart, Tag("ImagePart")],
    Discriminator(
        _part_kind, "part_type", "A part's type should be 'text' or 'image_url'. Video and audio are not supported"
    ),
]


class CalledFunction(Body):
    name: str
    arguments: str | Json = "{}"


class ToolCall(Body):
    id: str | None = None
    function: CalledFunction

    def for_template(self) -> Json:
        """Templates expect the arguments as an object. Those of a call that was cut short stay text."""
        arguments = self.function.arguments
        try:
            arguments = parse_json(arguments or "{}") if isinstance(arguments, str) else arguments
        except RequestError:
            arguments = self.function.arguments
        return {"id": self.id, "type": "function", "function": {"name": self.function.name, "arguments": arguments}}


class ChatMessage(Body):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Annotated[list[Part], Field(fail_fast=True)] = ""
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    thinking: str | None = None
    refusal: str | None = None
    tool_calls: list[ToolCall] = Field([], max_length=MAX_CALLS, fail_fast=True)
    function_call: CalledFunction | None = None
    """OpenAI's older form of one call."""
    tool_call_id: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _refuse_unsupported(cls, fields: Any) -> Any:
        for name, cure in _UNSUPPORTED.items():
            if isinstance(fields, dict) and fields.get(name):
                raise pydantic_core.PydanticCustomError("unsupported", f"A message's {name} is not supported. {cure}")
        return fields

    @model_validator(mode="after")
    def _merge_reasoning(self) -> Self:
        given = [text for text in (self.reasoning_content, self.reasoning, self.thinking) if text is not None]
        if len(set(filter(None, given))) > 1:
            message = "reasoning_content, reasoning and thinking name one field, and differ. Send one"
            raise pydantic_core.PydanticCustomError("reasoning", message)
        self.reasoning_content = max(given, key=len, default=None)
        return self

    def for_template(self, image: str | None = None, boundary: str = "") -> Json:
        """A model that sees has a mark for an `image`, and a `boundary` between parts in the place of a line break."""
        message: Json = self.model_dump(include={"name", "reasoning_content", "tool_call_id"}, exclude_none=True)
        calls = self.tool_calls
        if self.function_call and all(call.function != self.function_call for call in calls):
            calls = [*calls, ToolCall(function=self.function_call)]
        if calls:
            message["tool_calls"] = [call.for_template() for call in calls]
        if isinstance(self.content, str):
            content = self.content
        else:
            texts = [part.text if isinstance(part, TextPart) else image or "" for part in self.content]
            content = boundary.join(filter(None, texts)) if image else "\n".join(texts)
        if self.refusal:
            content = f"{content}\n{self.refusal}" if content else self.refusal
        return {"role": "system" if self.role == "developer" else self.role, "content": content, **message}


class Function(Body):
    name: str = Field(pattern=r"^[A-Za-z0-9_.:-]{1,128}$")
    description: str | None = None
    parameters: Json | None = None
    strict: bool = False

    @property
    def arguments_schema(self) -> Json:
        return {"type": "object"} | (self.parameters or {"additionalProperties": False})


class Tool(Body):
    type: Literal["function"] = "function"
    function: Function

    def for_template(self) -> Json:
        return self.model_dump(exclude_none=True, exclude={"function": {"strict"}})


class FunctionName(Body):
    name: str


class NamedTool(Body):
    type: Literal["function"] = "function"
    function: FunctionName


class AllowedSet(Body):
    mode: Literal["auto", "required"] = "auto"
    tools: list[NamedTool] = Field(min_length=1, max_length=MAX_TOOLS, fail_fast=True)


class AllowedTools(Body):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedSet


class Conversation(Body):
    messages: list[ChatMessage] = Field([], min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    tools: list[Tool] = Field([], max_length=MAX_TOOLS, fail_fast=True)
    tool_choice: Literal["none", "auto", "required"] | NamedTool | AllowedTools = "auto"
    parallel_tool_calls: bool = True
    documents: list[Json] = Field([], max_length=MAX_DOCUMENTS, fail_fast=True)
    chat_template_kwargs: Json = Field({}, max_length=64)
    chat_template_date: str | None = None
    mm_processor_kwargs: Json = Field({})
    media_io_kwargs: Json = Field({})
    enable_thinking: bool | None = None
    reasoning_effort: str | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    add_special_tokens: bool = False
    disable_chat_template: bool = False
    prompt_token_ids: list[Any] = Field([], json_schema_extra={"items": {"type": "integer"}})

    @field_validator("chat_template_date")
    @classmethod
    def _check_date(cls, text: str) -> str:
        try:
            datetime.datetime.fromisoformat(text)
        except ValueError:
            message = "Input should be a date in ISO 8601, such as 2026-01-31 or 2026-01-31T09:30:00+01:00"
            raise pydantic_core.PydanticCustomError("date", message) from None
        return text

    @property
    def date(self) -> datetime.datetime | None:
        """What the template is to take for now, if the request fixes that."""
        if self.chat_template_date is None:
            return None
        date = datetime.datetime.fromisoformat(self.chat_template_date)
        return date if date.tzinfo else date.replace(tzinfo=datetime.UTC)

    @property
    def images(self) -> list[ImagePart]:
        lists = (message.content for message in self.messages if isinstance(message.content, list))
        return [part for parts in lists for part in parts if isinstance(part, ImagePart)]

    @property
    def begun_answer(self) -> str | None:
        """The text from which the answer goes on. None if the client made the prompt, so only its tokens can tell."""
        if self.prompt_token_ids or self.disable_chat_template:
            return None
        if not (self.messages and self.template_variables().get("continue_final_message")):
            return ""
        return str(self.messages[-1].for_template()["content"])

    def template_variables(self) -> Json:
        named = {"enable_thinking", "reasoning_effort", "add_generation_prompt", "continue_final_message"}
        documents = {"documents": self.documents} if self.documents else {}
        switch = {"enable_thinking": False} if self.reasoning_effort == "none" else {}
        return switch | self.model_dump(include=named, exclude_none=True) | documents | self.chat_template_kwargs

    def check_arguments(self) -> None:
        """Parsing and printing millions of values would hold the GIL."""
        functions = [call.function for message in self.messages for call in message.tool_calls]
        functions += [message.function_call for message in self.messages if message.function_call]
        texts = (function.arguments for function in functions if isinstance(function.arguments, str))
        if sum(text.count(mark) for text in texts for mark in "{[,") > MAX_ARGUMENT_VALUES:
            message = f"The calls' arguments have more than {MAX_ARGUMENT_VALUES} brackets and commas in all."
            raise RequestError(message, "messages")

    def check_unicode(self) -> None:
        """JSON with a lone surrogate is refused as it is parsed, but a Python caller's strings may have one."""
        for field in ("messages", "tools", "documents", "chat_template_kwargs", "reasoning_effort"):
            if not _is_unicode(getattr(self, field)):
                raise RequestError(f"{field} has a lone surrogate, which is not Unicode text.", field)

    def callable_functions(self) -> list[Function]:
        """Those that `tool_choice` leaves to the model."""
        offered, choice = {tool.function.name: tool.function for tool in self.tools}, self.tool_choice
        if len(offered) < len(self.tools):
            raise RequestError("Two tools have the same name.", "tools")
        if choice == "required" and not offered:
            raise RequestError("tool_choice is 'required', and there are no tools.", "tool_choice")
        if isinstance(choice, str):
            return [] if choice == "none" else list(offered.values())
        names = [
            tool.function.name for tool in ([choice] if isinstance(choice, NamedTool) else choice.allowed_tools.tools)
        ]
        if unknown := [name for name in names if name not in offered]:
            raise RequestError(
                f"tool_choice names {json.dumps(unknown[0]):.130}, which is not in tools.", "tool_choice"
            )
        return [offered[name] for name in dict.fromkeys(names)]

    @property
    def must_call(self) -> bool:
        choice = self.tool_choice
        return (
            choice.allowed_tools.mode == "required"
            if isinstance(choice, AllowedTools)
            else choice not in ("none", "auto")
        )

    @property
    def one_call(self) -> bool:
        return isinstance(self.tool_choice, NamedTool) or not self.parallel_tool_calls


def _is_unicode(value: Any) -> bool:
    if isinstance(value, str):
        try:
            return value.isascii() or bool(value.encode())
        except UnicodeEncodeError:
            return False
    if isinstance(value, Body):
        return all(map(_is_unicode, vars(value).values()))
    if isinstance(value, Mapping):
        return all(map(_is_unicode, value.items()))
    return not isinstance(value, list | tuple) or all(map(_is_unicode, value))
