"""A request and its conversation as the chat that says the same, so that both routes give the same tokens."""

import contextlib
import re
from collections.abc import Iterator

import pydantic_core

from batonserve.errors import RequestError
from batonserve.router.api.openai.requests import ChatRequest
from batonserve.router.api.responses.requests import CHAT_NAMES, ResponsesRequest
from batonserve.router.api.responses.tools import CUSTOM_ARGUMENT, Toolset, function_name
from batonserve.router.text.request_body import Json

_PARAMS = CHAT_NAMES | {"prompt": "input"}
# The names with an underscore are never plain words of a sentence.
_CHAT_NAME = re.compile(rf"^messages[.\w]*|\b({'|'.join(name for name in CHAT_NAMES if '_' in name)})\b")


def to_chat(request: ResponsesRequest, items: list[Json], toolset: Toolset) -> ChatRequest:
    """It is read as a chat's body is, so the limits of one hold for a conversation that was stored too."""
    system = [{"role": "system", "content": request.instructions}] if request.instructions else []
    messages = system + to_messages(items)
    if not messages:
        raise RequestError("input: Field required, unless there are instructions or a previous response.", "input")
    form = request.text.format
    fields = request.extras | {
        "model": request.model,
        "messages": messages,
        "tools": toolset.for_chat,
        "tool_choice": toolset.choice_for_chat(request.tool_choice),
        "parallel_tool_calls": request.parallel_tool_calls,
        "reasoning_effort": request.reasoning.effort,
        "max_completion_tokens": request.max_output_tokens,
        "logprobs": request.wants_logprobs,
        "top_logprobs": request.top_logprobs,
    }
    if form.type != "text":
        fields["response_format"] = {"type": form.type, "json_schema": {"schema": form.json_schema}}
    return ChatRequest.parse(pydantic_core.to_json(fields))


def to_messages(items: list[Json]) -> list[Json]:
    messages: list[Json] = []
    turn: list[Json] = []  # the assistant's items since anyone else's
    for item in items:
        is_assistants = item.get("role") == "assistant" or item["type"].endswith(("reasoning", "_call"))
        # No answer has two messages in a row, so they are two turns, as they would be in a chat.
        if not is_assistants or (turn and turn[-1]["type"] == item["type"] == "message"):
            messages += _assistant_message(turn)
            turn = []
        if is_assistants:
            turn.append(item)
        elif item["type"] == "message":
            messages.append({"role": item["role"], "content": _content(item["content"])})
        else:
            messages.append({"role": "tool", "tool_call_id": item["call_id"], "content": _content(item["output"])})
    return messages + _assistant_message(turn)


@contextlib.contextmanager
def blaming(request: ResponsesRequest) -> Iterator[None]:
    """Make an error about the chat name the fields that the client sent."""
    try:
        yield
    except RequestError as error:
        message = _CHAT_NAME.sub(lambda found: CHAT_NAMES[found[1] or "messages"], str(error))
        if error.code == "context_length_exceeded" and request.truncation == "auto":
            message += " Baton drops no items, even if truncation is 'auto'."
        raise RequestError(message, _PARAMS.get(error.param or "", error.param), error.status, error.code) from None


def _assistant_message(turn: list[Json]) -> list[Json]:
    """One, or none if the items say nothing. Text that calls came between is joined, as a chat's reply has it."""
    contents = [item["content"] for item in turn if item["type"] == "message"]
    reasoning = "".join(part["text"] for item in turn if item["type"] == "reasoning" for part in item["content"])
    calls = [_call(item) for item in turn if item["type"].endswith("_call")]
    if not (contents or reasoning or calls):
        return []
    message: Json = {"role": "assistant", "content": _content(_join(contents))}
    if reasoning:
        message["reasoning_content"] = reasoning
    if calls:
        message["tool_calls"] = calls
    return [message]


def _join(contents: list[list[Json]]) -> str | list[Json]:
    parts = [part for content in contents for part in content]
    if len(contents) == 1 or any("text" not in part for part in parts):
        return parts
    return "".join("\n".join(part["text"] for part in content) for content in contents)


def _call(item: Json) -> Json:
    arguments = item["arguments"] if item["type"] == "function_call" else {CUSTOM_ARGUMENT: item["input"]}
    name = function_name(item["name"], item.get("namespace"))
    return {"id": item["call_id"], "function": {"name": name, "arguments": arguments}}


def _content(content: str | list[Json]) -> str | list[Json]:
    if isinstance(content, str):
        return content
    if len(content) == 1 and "text" in content[0]:
        return str(content[0]["text"])
    return [_part(part) for part in content]


def _part(part: Json) -> Json:
    if part["type"] == "input_image":
        return {"type": "image_url", "image_url": {"url": part["image_url"], "detail": part["detail"]}}
    return {"type": "text", "text": part["text"]}
