"""A chat as a client sends it: messages, tools and the template's options."""

import json
from typing import Annotated, Any, Literal

from pydantic import Discriminator, Field, PrivateAttr, Tag

from batonserve.errors import RequestError
from batonserve.router.body import Body, Json, parse_json

MAX_MESSAGES = 4096
MAX_TOOLS = 128


class TextPart(Body):
    type: Literal["text"]
    text: str


class ImageUrl(Body):
    url: str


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
    Discriminator(_part_kind, "part_type", "A part's type should be 'text' or 'image_url'"),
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
    tool_calls: list[ToolCall] = Field([], max_length=MAX_TOOLS, fail_fast=True)
    tool_call_id: str | None = None

    @property
    def texts(self) -> list[str]:
        content = self.content
        return [content] if isinstance(content, str) else [part.text for part in content if isinstance(part, TextPart)]

    def for_template(self, image: str | None = None) -> Json:
        """A model that sees has a mark for an `image`, and its processor puts nothing between parts."""
        message: Json = self.model_dump(include={"name", "reasoning_content", "tool_call_id"}, exclude_none=True)
        if self.tool_calls:
            message["tool_calls"] = [call.for_template() for call in self.tool_calls]
        if image and not isinstance(self.content, str):
            content = "".join(part.text if isinstance(part, TextPart) else image for part in self.content)
        else:
            content = "\n".join(self.texts)
        return {"role": "system" if self.role == "developer" else self.role, "content": content, **message}


class Function(Body):
    name: str = Field(pattern=r"^[A-Za-z0-9_.:-]{1,128}$")
    description: str | None = None
    parameters: Json | None = None
    strict: bool = False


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
    chat_template_kwargs: Json = Field({}, max_length=64)
    enable_thinking: bool | None = None
    reasoning_effort: str | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    add_special_tokens: bool = False
    disable_chat_template: bool = False
    prompt_token_ids: list[Any] = Field([], json_schema_extra={"items": {"type": "integer"}})

    @property
    def images(self) -> list[ImagePart]:
        lists = (message.content for message in self.messages if isinstance(message.content, list))
        return [part for parts in lists for part in parts if isinstance(part, ImagePart)]

    def template_variables(self) -> Json:
        named = {"enable_thinking", "reasoning_effort", "add_generation_prompt", "continue_final_message"}
        return self.model_dump(include=named, exclude_none=True) | self.chat_template_kwargs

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
