"""A response and its typed events. An unstreamed one is made by the same steps, so the two have the same items."""

import itertools
import time
from collections.abc import Iterator
from dataclasses import dataclass

import msgspec

from batonserve.errors import RequestError
from batonserve.router.api.lazy_json import Lazy
from batonserve.router.api.openai.requests import ChatRequest
from batonserve.router.api.responses.ids import item_id
from batonserve.router.api.responses.logprobs import TextLogprobs
from batonserve.router.api.responses.output_items import (
    CustomCallOutput,
    FunctionCallOutput,
    MessageOutput,
    OutputItem,
    ReasoningOutput,
)
from batonserve.router.api.responses.requests import ResponsesRequest
from batonserve.router.api.responses.tools import Toolset
from batonserve.router.api.wire_formats import RESPONSES
from batonserve.router.call import current_call
from batonserve.router.text.events import TextDelta, ToolCallDelta
from batonserve.router.text.postprocessor import Answer, Delta
from batonserve.router.text.request_body import Json
from batonserve.router.text.tokenizer import Tokenizer

_PART_BYTES = 2**16


@dataclass(frozen=True)
class Turn:
    """A request that has been translated."""

    response_id: str
    request: ResponsesRequest
    items: list[Json]
    """The whole conversation before the answer."""
    toolset: Toolset
    chat: ChatRequest
    size: int
    """The bytes that it was read from: the body, and stored responses."""


class ResponseReply:
    def __init__(self, turn: Turn, answer: Answer, tokenizer: Tokenizer, model: str, stored: bool) -> None:
        self.turn = turn
        self.answer = answer
        self.stored = stored
        """What the response tells its client. It turns false if the store does not take it."""
        self.begun = False
        self._head = _head(turn, answer, model)
        self._echoed = _echoed(turn.request)
        self._outcome: Json = {"status": "in_progress"}
        self._items: list[OutputItem] = []
        self._calls: dict[int, OutputItem] = {}
        self._tokens: list[int] = []
        self._events: list[Json] = []  # made, and not yet handed out
        self._sequence = itertools.count()
        self._logprobs = None
        if turn.request.wants_logprobs:
            self._logprobs = TextLogprobs(answer, tokenizer, turn.chat.return_tokens_as_token_ids)

    @property
    def one_by_one(self) -> bool:
        """Whether each delta that it is given must have one token."""
        return bool(self._logprobs)

    def take(self, delta: Delta) -> list[Json]:
        """The events that a delta makes."""
        if not self.begun:
            self._begin()
        self._tokens += delta.tokens
        packed = self._logprobs.of_text(delta) if self._logprobs else b""
        for event in delta.events:
            if isinstance(event, TextDelta):
                self._emit(self._message().add(event.text, packed))
                packed = b""
            elif isinstance(event, ToolCallDelta):
                self._emit(self._call(event).add(event.arguments))
            elif self.turn.chat.include_reasoning:
                self._emit(self._reasoning().add(event.text))
        if delta.finish:
            self._finish(delta)
        return self._flush()

    def end(self) -> list[Json]:
        self._emit([{"type": f"response.{self._outcome['status']}", "response": self.response()}])
        return self._flush()

    def fail(self, error: RequestError) -> list[Json]:
        """OpenAI's SDK raises for the first of these two events, and some clients look only for the second."""
        code = "server_error" if error.status >= 500 else "invalid_prompt"
        self._outcome = {"status": "failed", "error": {"code": code, "message": str(error)}, "usage": self._usage()}
        self.stored = False
        self._emit([RESPONSES.error_event(error)])
        return self.end()

    def response(self, for_store: bool = False) -> Json:
        """The store's has no lazy values, nor logprobs and token ids, which may be many times as large as the rest."""
        response = self._head | self._outcome
        for name, encoded in self._echoed.items():
            response[name] = msgspec.Raw(encoded) if for_store else Lazy(_parts(encoded))
        response["output"] = [item.document(with_logprobs=not for_store) for item in self._items]
        response["store"] = self.stored
        response["system_fingerprint"] = self.answer.system_fingerprint
        if self.turn.chat.return_token_ids and self._tokens and not for_store:
            record = self.answer.record
            response["prompt_token_ids"] = record.tokens[: record.prompt_length]
            response["token_ids"] = self._tokens
        return response

    def _begin(self) -> None:
        self.begun = True
        self._emit(
            [{"type": kind, "response": self.response()} for kind in ("response.created", "response.in_progress")]
        )

    def _message(self) -> MessageOutput:
        """The one that is open, or else a new one."""
        item = self._items[-1] if self._items else None
        if not isinstance(item, MessageOutput):
            item = MessageOutput(*self._next_place(MessageOutput.kind), self._logprobs)
            self._open(item)
        return item

    def _reasoning(self) -> OutputItem:
        if not (self._items and isinstance(self._items[-1], ReasoningOutput)):
            self._open(ReasoningOutput(*self._next_place(ReasoningOutput.kind)))
        return self._items[-1]

    def _call(self, call: ToolCallDelta) -> OutputItem:
        if call.name is not None:
            callee = self.turn.toolset.callee(call.name)
            kind = CustomCallOutput if callee.is_custom else FunctionCallOutput
            self._calls[call.index] = kind(*self._next_place(kind.kind), callee)
            self._open(self._calls[call.index])
        return self._calls[call.index]

    def _next_place(self, kind: str) -> tuple[str, int]:
        """An item's id and index."""
        index = len(self._items)
        return item_id(self.turn.response_id, kind, len(self.turn.items) + index), index

    def _open(self, item: OutputItem) -> None:
        if self._items:
            self._emit(self._items[-1].close("completed"))
        self._items.append(item)
        self._emit(item.open())

    def _finish(self, delta: Delta) -> None:
        is_cut = delta.finish == "length"
        status = "incomplete" if is_cut else "completed"
        # Agents take a response that has neither a message nor a call for one that is to go on.
        only_reasoned = all(isinstance(item, ReasoningOutput) for item in self._items)
        if only_reasoned and not (is_cut and self._items):
            self._message()
        self._emit(self._items[-1].close(status))
        self._outcome = {"status": status, "usage": self._usage(), "stop_reason": delta.stop_reason}
        if is_cut:
            self._outcome["incomplete_details"] = {"reason": "max_output_tokens"}
        else:
            self._outcome["completed_at"] = int(time.time())

    def _emit(self, events: list[Json]) -> None:
        for event in events:
            event["sequence_number"] = next(self._sequence)
        self._events += events

    def _flush(self) -> list[Json]:
        events = self._events
        self._events = []
        return events

    def _usage(self) -> Json:
        answer = self.answer
        return {
            "input_tokens": answer.record.prompt_length,
            "input_tokens_details": {"cached_tokens": answer.prompt_report.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": answer.length,
            "output_tokens_details": {"reasoning_tokens": answer.reasoning_length},
            "total_tokens": answer.record.prompt_length + answer.length,
        }


def _head(turn: Turn, answer: Answer, model: str) -> Json:
    """The fields that are known before the answer: mostly the request's, with their defaults."""
    request = turn.request
    params = answer.record.params
    return {
        "id": turn.response_id,
        "object": "response",
        "created_at": current_call().began,
        "model": model,
        **dict.fromkeys(("completed_at", "error", "incomplete_details", "usage")),
        **request.model_dump(include={"previous_response_id", "max_output_tokens", "metadata"}),
        **request.model_dump(include={"parallel_tool_calls", "top_logprobs", "truncation"}),
        "reasoning": {"effort": request.reasoning.effort, "summary": None},
        "background": False,
        "temperature": params.temperature,
        "top_p": params.top_p,
        "seed": params.seed,
    }


def _echoed(request: ResponsesRequest) -> dict[str, bytes]:
    """The JSON of the request's fields that may be large. It is made once, off the loop, and sent in three events."""
    fields = request.model_dump(include={"tools", "tool_choice", "text"}, exclude_none=True, by_alias=True)
    fields["instructions"] = request.instructions
    return {name: msgspec.json.encode(value) for name, value in fields.items()}


def _parts(encoded: bytes) -> Iterator[bytes]:
    """Each has whole characters, since a stream's writer looks in it for those that break lines."""
    start = 0
    while start < len(encoded):
        end = start + _PART_BYTES
        while end < len(encoded) and encoded[end] & 0xC0 == 0x80:  # UTF-8's continuation bytes
            end += 1
        yield encoded[start:end]
        start = end
