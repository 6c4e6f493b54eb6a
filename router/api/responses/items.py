"""The items of a request's input. Each has one plain form, in which it is stored, listed and translated."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from batonserve.router.api.responses.kinds import by_type, refusal
from batonserve.router.text.request_body import Body, Json

MAX_ITEMS = 8192
"""In a conversation, with those that are stored."""
REASONING_MARK = "baton.1:"
"""Begins `encrypted_content`. The rest is the reasoning's text, which some clients send back in no other field."""
Id = Annotated[str, Field(max_length=256)]


class TextContent(Body):
    type: Literal["input_text", "output_text", "text"]
    text: str

    def plain(self, role: str) -> Json:
        return output_text(self.text) if role == "assistant" else {"type": "input_text", "text": self.text}


class RefusalContent(Body):
    type: Literal["refusal"]
    refusal: str

    def plain(self, role: str) -> Json:
        return TextContent(type="text", text=self.refusal).plain(role)


class ImageContent(Body):
    type: Literal["input_image"]
    image_url: str
    detail: Literal["auto", "low", "high", "original"] = "auto"

    @model_validator(mode="before")
    @classmethod
    def _refuse_file(cls, fields: Any) -> Any:
        if isinstance(fields, dict) and fields.get("file_id"):
            raise refusal("file_id is not supported, since Baton keeps no files. Send image_url")
        return fields

    def plain(self, role: str) -> Json:
        return self.model_dump()


_CONTENTS: dict[str, type[Body]] = {
    "input_text": TextContent,
    "output_text": TextContent,
    "text": TextContent,
    "refusal": RefusalContent,
    "input_image": ImageContent,
}
Content = Annotated[TextContent | RefusalContent | ImageContent, by_type(_CONTENTS)]
Contents = str | Annotated[list[Content], Field(fail_fast=True)]


class MessageItem(Body):
    type: Literal["message"] = "message"
    id: Id | None = None
    role: Literal["system", "developer", "user", "assistant"]
    content: Contents

    @model_validator(mode="before")
    @classmethod
    def _refuse_chat_fields(cls, fields: Any) -> Any:
        for name, kind in (("tool_calls", "function_call"), ("reasoning_content", "reasoning")):
            if isinstance(fields, dict) and fields.get(name):
                raise refusal(f"A message's {name} is for chat completions. Send items of the type {kind}")
        return fields

    def plain(self) -> Json:
        parts = [TextContent(type="text", text=self.content)] if isinstance(self.content, str) else self.content
        content = [part.plain(self.role) for part in parts]
        return {"type": "message", "id": self.id, "status": "completed", "role": self.role, "content": content}


class ReasoningText(Body):
    text: str


class ReasoningItem(Body):
    type: Literal["reasoning"]
    id: Id | None = None
    content: list[ReasoningText] = Field([], fail_fast=True)
    summary: list[ReasoningText] = Field([], fail_fast=True)
    encrypted_content: str = ""

    @model_validator(mode="after")
    def _refuse_unreadable(self) -> Self:
        if self.encrypted_content and not (self.content or self.encrypted_content.startswith(REASONING_MARK)):
            raise refusal("Its encrypted_content is another server's, which Baton cannot read. Leave the item out")
        return self

    def plain(self) -> Json:
        if self.encrypted_content and not self.content:
            text = self.encrypted_content.removeprefix(REASONING_MARK)
        else:
            text = "\n".join(part.text for part in self.content or self.summary)
        return {"type": "reasoning", "id": self.id, "summary": [], "content": [reasoning_text(text)]}


class _CallItem(Body):
    id: Id | None = None
    call_id: Id
    name: str
    namespace: str | None = None

    def plain(self) -> Json:
        return self.model_dump(exclude_none=True) | {"id": self.id, "status": "completed"}


class FunctionCallItem(_CallItem):
    type: Literal["function_call"]
    arguments: str


class CustomCallItem(_CallItem):
    type: Literal["custom_tool_call"]
    input: str


class CallOutputItem(Body):
    type: Literal["function_call_output", "custom_tool_call_output"]
    id: Id | None = None
    call_id: Id
    output: Contents

    def plain(self) -> Json:
        output = self.output if isinstance(self.output, str) else [part.plain("tool") for part in self.output]
        return {"type": self.type, "id": self.id, "status": "completed", "call_id": self.call_id, "output": output}


class ItemReference(Body):
    type: Literal["item_reference"] = "item_reference"
    id: Id


def _default_type(fields: Json) -> str | None:
    if "role" in fields or "content" in fields:
        return "message"
    return "item_reference" if fields.keys() <= {"id", "type"} else None


_ITEMS: dict[str, type[Body]] = {
    "message": MessageItem,
    "reasoning": ReasoningItem,
    "function_call": FunctionCallItem,
    "function_call_output": CallOutputItem,
    "custom_tool_call": CustomCallItem,
    "custom_tool_call_output": CallOutputItem,
    "item_reference": ItemReference,
}
Item = Annotated[
    MessageItem | ReasoningItem | FunctionCallItem | CustomCallItem | CallOutputItem | ItemReference,
    by_type(_ITEMS, default=_default_type),
]


def output_text(text: str) -> Json:
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}


def reasoning_text(text: str) -> Json:
    return {"type": "reasoning_text", "text": text}
