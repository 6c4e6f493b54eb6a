"""The content blocks of a request, and the parts of a chat message that they stand for."""

from typing import Annotated, Any, Literal

from pydantic import Field, field_validator

from batonserve.router.api.anthropic.signatures import hidden_thinking
from batonserve.router.api.anthropic.validation import OneOf, refusal
from batonserve.router.text.request_body import Body, Json


def text_part(text: str) -> Json:
    return {"type": "text", "text": text}


def parts_of(content: str | list[Any]) -> list[Json]:
    if isinstance(content, str):
        return [text_part(content)]
    return [part for block in content for part in block.parts()]


def _heading(**labels: str | None) -> list[Json]:
    lines = [f"{label.title()}: {text}\n" for label, text in labels.items() if text]
    return [text_part("".join(lines))] if lines else []


class TextBlock(Body):
    type: Literal["text"]
    text: str

    def parts(self) -> list[Json]:
        return [text_part(self.text)]


class Base64Source(Body):
    type: Literal["base64"]
    data: str
    """Its `media_type` is not needed: the file tells its own."""

    @property
    def url(self) -> str:
        return f"data:;base64,{self.data}"


class UrlSource(Body):
    type: Literal["url"]
    url: str


class ImageTransformations(Body):
    oversized_image: Literal["downsize"] = "downsize"


class ImageBlock(Body):
    type: Literal["image"]
    source: Annotated[Base64Source | UrlSource, OneOf("An image's source")]
    transformations: ImageTransformations | None = None

    def parts(self) -> list[Json]:
        return [{"type": "image_url", "image_url": {"url": self.source.url}}]


class Citations(Body):
    enabled: bool = False

    @field_validator("enabled")
    @classmethod
    def _refuse(cls, enabled: bool) -> bool:
        if enabled:
            raise refusal("Citations are not supported. Leave them off")
        return enabled


class PlainTextSource(Body):
    type: Literal["text"]
    data: str


class BlocksSource(Body):
    type: Literal["content"]
    content: str | Annotated[list[Annotated[TextBlock | ImageBlock, OneOf("A block")]], Field(fail_fast=True)]


class DocumentBlock(Body):
    type: Literal["document"]
    source: Annotated[PlainTextSource | BlocksSource, OneOf("PDFs and files are not read. A document's source")]
    title: str | None = None
    context: str | None = None
    citations: Citations | None = None

    def parts(self) -> list[Json]:
        content = self.source.data if isinstance(self.source, PlainTextSource) else self.source.content
        return _heading(title=self.title, context=self.context) + parts_of(content)


class SearchResultBlock(Body):
    type: Literal["search_result"]
    source: str
    title: str
    content: list[TextBlock] = Field(fail_fast=True)
    citations: Citations | None = None

    def parts(self) -> list[Json]:
        return _heading(title=self.title, source=self.source) + parts_of(self.content)


class ToolReferenceBlock(Body):
    """A client's tool search answers with these. Each loads a tool that has `defer_loading`."""

    type: Literal["tool_reference"]
    tool_name: str

    def parts(self) -> list[Json]:
        return [text_part(f"The tool {self.tool_name} can now be called.")]


_Shown = TextBlock | ImageBlock | DocumentBlock | SearchResultBlock


class ToolResultBlock(Body):
    type: Literal["tool_result"]
    tool_use_id: str
    content: str | Annotated[list[Annotated[_Shown | ToolReferenceBlock, OneOf("A block")]], Field(fail_fast=True)] = ""
    is_error: bool = False
    status: Literal["completed", "failed"] = "completed"

    def parts(self) -> list[Json]:
        """No chat template has a flag for a failure, so the text tells of it."""
        parts = parts_of(self.content)
        if not (self.is_error or self.status == "failed"):
            return parts
        if parts and parts[0]["type"] == "text":
            return [text_part(f"Error: {parts[0]['text']}"), *parts[1:]]
        return [text_part("Error: "), *parts]


class ToolUseBlock(Body):
    type: Literal["tool_use"]
    id: str
    name: str
    input: Json


class ThinkingBlock(Body):
    type: Literal["thinking"]
    thinking: str = ""
    signature: str = ""

    @field_validator("signature")
    @classmethod
    def _check_signature(cls, signature: str) -> str:
        try:
            hidden_thinking(signature)
        except ValueError:
            raise refusal("It was altered. Send the thinking block back as it came") from None
        return signature

    @property
    def text(self) -> str:
        return self.thinking or hidden_thinking(self.signature)


class RedactedThinkingBlock(Body):
    """From a conversation that began on Anthropic's servers. No other can read it, so it adds nothing to a prompt."""

    type: Literal["redacted_thinking"]


UserBlock = Annotated[_Shown | ToolResultBlock, OneOf("A user's block")]
AssistantBlock = Annotated[
    TextBlock | ThinkingBlock | RedactedThinkingBlock | ToolUseBlock, OneOf("An assistant's block")
]
