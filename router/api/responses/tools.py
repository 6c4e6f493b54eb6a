"""Tools as this API declares them. A model knows only functions, so custom tools and namespaces become functions."""

import contextlib
import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

import pydantic_core
from pydantic import Field, model_validator

from batonserve.errors import RequestError
from batonserve.router.api.responses.kinds import by_type, refusal
from batonserve.router.text.conversation import MAX_TOOLS
from batonserve.router.text.request_body import Body, Json

CUSTOM_ARGUMENT = "input"
"""The one parameter of the function that stands for a custom tool."""
_MAX_NAME_LENGTH = 128
_HOSTED = "It runs no hosted tools: declare a function, and run it in the client"
Name = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.:-]+$", max_length=_MAX_NAME_LENGTH)]


class _CallableTool(Body):
    name: Name
    description: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _refuse_unsupported(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        if "function" in fields and "name" not in fields:
            raise refusal("The name and parameters belong in the tool itself here, and not under 'function'")
        for name in ("defer_loading", "async"):
            if fields.get(name):
                raise refusal(f"A tool's {name} is not supported")
        callers = fields.get("allowed_callers")
        if isinstance(callers, list) and "direct" not in callers:
            raise refusal("allowed_callers must have 'direct': only the model itself calls tools")
        return fields

    def describe(self) -> str | None:
        return self.description


class FunctionTool(_CallableTool):
    type: Literal["function"]
    parameters: Json | None = None
    strict: bool = False
    """As in a chat. OpenAI turns it on where it can, which would give other tokens than the same chat has."""
    output_schema: Json | None = None

    def describe(self) -> str | None:
        """Chat templates have no other place for the output's schema."""
        if not self.output_schema:
            return self.description
        schema = json.dumps(self.output_schema, ensure_ascii=False)
        return _paragraphs(self.description, f"Its output is JSON of this schema: {schema}")

    def signature(self) -> Json:
        return {"parameters": self.parameters, "strict": self.strict}


class CustomFormat(Body):
    type: Literal["text", "grammar"] = "text"
    syntax: Literal["regex", "lark"] | None = None
    definition: str | None = None

    @model_validator(mode="after")
    def _refuse_lark(self) -> Self:
        if self.type == "grammar" and (self.syntax != "regex" or self.definition is None):
            raise refusal("A custom tool's grammar must be a definition in the syntax 'regex'. Lark is not supported")
        return self


class CustomTool(_CallableTool):
    type: Literal["custom"]
    format: CustomFormat = CustomFormat()

    def signature(self) -> Json:
        is_guided = self.format.type == "grammar"
        text = {"type": "string"} | ({"pattern": f"^(?:{self.format.definition})$"} if is_guided else {})
        parameters = {"type": "object", "properties": {CUSTOM_ARGUMENT: text}, "required": [CUSTOM_ARGUMENT]}
        return {"parameters": parameters | {"additionalProperties": False}, "strict": is_guided}


_CALLABLE: dict[str, type[Body]] = {"function": FunctionTool, "custom": CustomTool}


class NamespaceTool(Body):
    type: Literal["namespace"]
    name: Name
    description: str = ""
    tools: list[Annotated[FunctionTool | CustomTool, by_type(_CALLABLE, _HOSTED)]] = Field(
        max_length=MAX_TOOLS, fail_fast=True
    )


AnyTool = Annotated[
    FunctionTool | CustomTool | NamespaceTool, by_type(_CALLABLE | {"namespace": NamespaceTool}, _HOSTED)
]


class ChosenTool(Body):
    type: Literal["function", "custom"]
    name: str
    namespace: str | None = None


_CHOSEN: dict[str, type[Body]] = {"function": ChosenTool, "custom": ChosenTool}


class ChosenTools(Body):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"] = "auto"
    tools: list[Annotated[ChosenTool, by_type(_CHOSEN, _HOSTED)]] = Field(
        min_length=1, max_length=MAX_TOOLS, fail_fast=True
    )


ToolChoice = Annotated[
    Literal["none", "auto", "required"] | ChosenTool | ChosenTools,
    by_type(_CHOSEN | {"allowed_tools": ChosenTools}, _HOSTED, words=("none", "auto", "required")),
]


@dataclass(frozen=True)
class Callee:
    """What the client calls a function that the model has called."""

    name: str
    namespace: str | None = None
    is_custom: bool = False


class Toolset:
    def __init__(self, tools: list[AnyTool]) -> None:
        self.for_chat: list[Json] = []
        self._callees: dict[str, Callee] = {}
        for namespace, tool, description in _flatten(tools):
            name = function_name(tool.name, namespace)
            if len(name) > _MAX_NAME_LENGTH:
                raise RequestError(f"The name {name} is longer than {_MAX_NAME_LENGTH} characters.", "tools")
            if len(self.for_chat) == MAX_TOOLS:
                raise RequestError(f"There are more than {MAX_TOOLS} tools, with those in namespaces.", "tools")
            function = {"name": name, "description": description} | tool.signature()
            self.for_chat.append({"type": "function", "function": function})
            self._callees[name] = Callee(tool.name, namespace, isinstance(tool, CustomTool))

    def callee(self, function: str) -> Callee:
        """A model may call a function that was not offered."""
        return self._callees.get(function) or Callee(function)

    def choice_for_chat(self, choice: ToolChoice) -> str | Json:
        if isinstance(choice, ChosenTools):
            allowed = {"mode": choice.mode, "tools": [self.choice_for_chat(tool) for tool in choice.tools]}
            return {"type": "allowed_tools", "allowed_tools": allowed}
        if isinstance(choice, ChosenTool):
            return {"type": "function", "function": {"name": self._chosen_function(choice)}}
        return choice

    def _chosen_function(self, choice: ChosenTool) -> str:
        """A tool in a namespace may be chosen as `namespace.name`, or by its own name if no other has that."""
        name = function_name(choice.name, choice.namespace)
        if name in self._callees:
            return name
        found = [
            function
            for function, callee in self._callees.items()
            if name in (callee.name, f"{callee.namespace}.{callee.name}")
        ]
        return found[0] if len(found) == 1 else name


def function_name(name: str, namespace: str | None) -> str:
    """Some tool formats give a dot a meaning of their own."""
    return f"{namespace.removesuffix('__')}__{name}" if namespace else name


def custom_input(arguments: str) -> str:
    """The text in a call's arguments, which may have been cut short. If it has none, they are themselves the text."""
    with contextlib.suppress(ValueError):
        document = pydantic_core.from_json(arguments, allow_partial="trailing-strings")
        if isinstance(document, dict) and isinstance(document.get(CUSTOM_ARGUMENT), str):
            return str(document[CUSTOM_ARGUMENT])
    return arguments


def _flatten(tools: list[AnyTool]) -> Iterator[tuple[str | None, FunctionTool | CustomTool, str | None]]:
    """Each with its namespace and description. A namespace's own description goes before its first tool's."""
    for tool in tools:
        if not isinstance(tool, NamespaceTool):
            yield None, tool, tool.describe()
            continue
        for place, member in enumerate(tool.tools):
            yield tool.name, member, _paragraphs(None if place else tool.description, member.describe())


def _paragraphs(*texts: str | None) -> str | None:
    return "\n\n".join(filter(None, texts)) or None
