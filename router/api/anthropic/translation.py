"""Anthropic's request as the chat request that means the same."""

import contextlib
import json
from collections.abc import Iterator

from batonserve.errors import RequestError
from batonserve.router.api.anthropic.blocks import ToolReferenceBlock, ToolResultBlock
from batonserve.router.api.anthropic.effort import effort_levels
from batonserve.router.api.anthropic.history import chat_messages
from batonserve.router.api.anthropic.requests import (
    BudgetedThinking,
    ChosenTool,
    CountTokensRequest,
    CustomTool,
    MessagesRequest,
    NoThinking,
    SystemMessage,
)
from batonserve.router.api.openai.requests import ChatRequest
from batonserve.router.text.preprocessor import Preprocessor
from batonserve.router.text.request_body import Json

_TOOL_MODES = {"auto": "auto", "any": "required", "none": "none"}
_SENT_AS = {
    "max_tokens": "max_tokens",
    "stop": "stop_sequences",
    "response_format": "output_config.format",
    "reasoning_effort": "output_config.effort",
    "enable_thinking": "thinking",
    "reasoning_max_tokens": "thinking",
    "parallel_tool_calls": "tool_choice.disable_parallel_tool_use",
}
"""A chat's field, and Anthropic's that sets it."""
_SYNONYMS = {"max_completion_tokens": "max_tokens", "thinking_token_budget": "reasoning_max_tokens"}


class Translator:
    def __init__(self, preprocessor: Preprocessor) -> None:
        self._effort_levels = effort_levels(preprocessor.encoder)
        self._reasons = preprocessor.reasons

    def chat(self, request: CountTokensRequest) -> ChatRequest:
        options = self._thinking(request) | self._effort(request) | _format(request) | _tools(request)
        if isinstance(request, MessagesRequest):
            options |= {"max_tokens": request.max_tokens or 1, "stream": request.stream}
            if request.stop_sequences:
                options["stop"] = request.stop_sequences
        extras = request.extras
        _refuse_clashes(options, extras)
        fields = {"model": request.model} | options | _conversation(request) | extras
        with blaming(request):
            chat = ChatRequest.check(fields)
        chat._fields = fields
        return chat

    def _thinking(self, request: CountTokensRequest) -> Json:
        thinking = request.thinking
        if thinking is None:
            return {}
        options: Json = {"enable_thinking": not isinstance(thinking, NoThinking)}
        if not self._reasons:  # Such a model keeps any budget.
            return options
        if isinstance(thinking, BudgetedThinking):
            options["reasoning_max_tokens"] = thinking.budget_tokens
        elif isinstance(thinking, NoThinking):  # Some templates have no switch.
            options["reasoning_max_tokens"] = 0
        return options

    def _effort(self, request: CountTokensRequest) -> Json:
        """A system message may change it, and the last word counts."""
        later = [message.output_config for message in request.messages if isinstance(message, SystemMessage)]
        efforts = [config.effort for config in (request.output_config, *later) if config.effort]
        return {"reasoning_effort": self._effort_levels[efforts[-1]]} if efforts else {}


@contextlib.contextmanager
def blaming(request: CountTokensRequest) -> Iterator[None]:
    """Make an error about the chat name the field that the client sent."""
    try:
        yield
    except RequestError as error:
        name = error.param or ""
        if name not in _SENT_AS or name in request.extras:
            raise
        sent = "output_format" if name == "response_format" and request.output_format else _SENT_AS[name]
        raise RequestError(str(error).replace(name, sent, 1), sent, error.status, error.code) from None


def _refuse_clashes(options: Json, extras: Json) -> None:
    """Neither of two values for one thing may win unseen."""
    variables = extras.get("chat_template_kwargs")
    given = list(extras.items())
    if isinstance(variables, dict):
        given += [(name, variables[name]) for name in ("enable_thinking", "reasoning_effort") if name in variables]
    for name, value in given:
        option = _SYNONYMS.get(name, name)
        if option in options and value != options[option]:
            raise RequestError(f"{name} and {_SENT_AS[option]} set the same thing, and differ. Give only one.", name)


def _conversation(request: CountTokensRequest) -> Json:
    """The answer goes on from a last message of the assistant's, unless the request's extras say otherwise."""
    messages = chat_messages(request)
    last = messages[-1] if messages else {}
    if last.get("role") != "assistant" or {"continue_final_message", "add_generation_prompt"} & set(request.extras):
        return {"messages": messages}
    if last == {"role": "assistant", "content": ""}:
        return {"messages": messages[:-1]}
    if "tool_calls" not in last:
        return {"messages": messages, "continue_final_message": True}
    if isinstance(request, MessagesRequest):
        raise RequestError("The last message has a tool_use, so a user's tool_result must follow it.", "messages")
    return {"messages": messages, "add_generation_prompt": False}


def _format(request: CountTokensRequest) -> Json:
    if request.output_config.format and request.output_format:
        raise RequestError("Give only one of output_format and output_config.format.", "output_format")
    form = request.output_config.format or request.output_format
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": form.json_schema}}} if form else {}


def _tools(request: CountTokensRequest) -> Json:
    choice = request.tool_choice
    loaded = _referenced_tools(request)
    options: Json = {}
    if isinstance(choice, ChosenTool):
        loaded.add(choice.name)
        options["tool_choice"] = {"function": {"name": choice.name}}
    else:
        options["tool_choice"] = _TOOL_MODES[choice.type]
    options["tools"] = [_function(tool) for tool in request.tools if not tool.defer_loading or tool.name in loaded]
    if choice.type == "any" and not options["tools"]:
        raise RequestError("tool_choice is 'any', and there are no tools.", "tool_choice")
    if choice.disable_parallel_tool_use:
        options["parallel_tool_calls"] = False
    return options


def _referenced_tools(request: CountTokensRequest) -> set[str]:
    blocks = (block for message in request.messages if isinstance(message.content, list) for block in message.content)
    results = (block.content for block in blocks if isinstance(block, ToolResultBlock))
    found = (block for content in results if isinstance(content, list) for block in content)
    return {block.tool_name for block in found if isinstance(block, ToolReferenceBlock)}


def _function(tool: CustomTool) -> Json:
    description = tool.description
    if tool.input_examples:
        examples = "\n".join(json.dumps(example, ensure_ascii=False) for example in tool.input_examples)
        description = f"{description or ''}\n\nExamples of its input:\n{examples}".lstrip("\n")
    function = {"name": tool.name, "description": description, "parameters": tool.input_schema, "strict": tool.strict}
    return {"type": "function", "function": function}
