"""Reads a request and its reply from the files that a client has saved them to."""

import json
from pathlib import Path
from typing import Any

import msgspec

from batonserve.errors import BatonError

Json = dict[str, Any]


class _Function(msgspec.Struct):
    name: str | None = None
    arguments: str | None = None


class _Call(msgspec.Struct):
    function: _Function


class _Message(msgspec.Struct):
    content: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[_Call] | None = None


class _Logprob(msgspec.Struct):
    logprob: float


class _Logprobs(msgspec.Struct):
    content: list[_Logprob] | None = None
    token_logprobs: list[float | None] | None = None


class Choice(msgspec.Struct):
    index: int = 0
    text: str | None = None
    message: _Message | None = None
    delta: _Message | None = None
    token_ids: list[int] | None = None
    logprobs: _Logprobs | None = None
    finish_reason: str | None = None
    seed: int | None = None

    def parts(self) -> dict[str, list[Any]]:
        """What it adds to each part of its answer. Text is a list of characters."""
        message = self.message or self.delta or _Message()
        logprobs = self.logprobs or _Logprobs()
        functions = [call.function for call in message.tool_calls or ()]
        return {
            "token ids": self.token_ids or [],
            "reasoning": list(message.reasoning or message.reasoning_content or ""),
            "text": list(self.text or message.content or ""),
            "tool calls": list("".join(f"{each.name or ''}{each.arguments or ''}" for each in functions)),
            "logprobs": logprobs.token_logprobs or [each.logprob for each in logprobs.content or ()],
            "finish reason": [self.finish_reason] if self.finish_reason else [],
        }


class Chunk(msgspec.Struct):
    """Or a whole reply."""

    choices: list[Choice]
    seed: int | None = None
    system_fingerprint: str | None = None


class Answer:
    def __init__(self) -> None:
        self.parts = Choice().parts()
        self.seed: int | None = None

    def add(self, choice: Choice) -> None:
        for name, more in choice.parts().items():
            self.parts[name] += more
        if choice.seed is not None:
            self.seed = choice.seed


class Reply:
    def __init__(self, chunks: list[Chunk]) -> None:
        self.system_fingerprint = chunks[0].system_fingerprint
        self.answers: dict[int, Answer] = {}
        for chunk in chunks:
            for choice in chunk.choices:
                answer = self.answers.setdefault(choice.index, Answer())
                answer.seed = chunk.seed if answer.seed is None else answer.seed
                answer.add(choice)


def read_request(path: Path) -> Json:
    documents = _documents(path)
    request = documents[0] if len(documents) == 1 else None
    if not (isinstance(request, dict) and request.keys() & {"messages", "prompt", "prompt_token_ids"}):
        raise BatonError(f"{path} is not the body of one request to /v1/chat/completions or /v1/completions.")
    return {name: value for name, value in request.items() if value is not None}


def read_reply(path: Path) -> Reply:
    """A stream that an error has ended counts as far as it goes."""
    documents = [each for each in _documents(path) if not (isinstance(each, dict) and each.get("error"))]
    try:
        chunks = msgspec.convert(documents, list[Chunk])
    except msgspec.ValidationError as error:
        raise BatonError(f"{path} is not a reply of /v1/chat/completions or /v1/completions: {error}.") from None
    if not any(chunk.choices for chunk in chunks):
        raise BatonError(f"{path} has no answer.")
    return Reply(chunks)


def _documents(path: Path) -> list[Any]:
    """One JSON document, a list of them, one on each line, or server-sent events."""
    try:
        text = path.read_text("utf-8-sig")
        lines = [line for line in map(str.strip, text.split("\n")) if line]
        if any(line.startswith("data:") for line in lines):
            events = (line.removeprefix("data:").strip() for line in lines if line.startswith("data:"))
            return [json.loads(event) for event in events if event != "[DONE]"]
        if all(line.startswith("{") and line.endswith("}") for line in lines):
            return list(map(json.loads, lines))
        document = json.loads(text)
    except (OSError, ValueError, RecursionError) as error:
        raise BatonError(f"Cannot read {path} as JSON in UTF-8: {error}") from None
    return document if isinstance(document, list) else [document]
