"""The items of a response's output. Each gives the events that open it, add to it and close it."""

from abc import ABC, abstractmethod

from batonserve.router.api.responses.items import REASONING_MARK, output_text, reasoning_text
from batonserve.router.api.responses.logprobs import TextLogprobs
from batonserve.router.api.responses.tools import Callee, custom_input
from batonserve.router.call import current_call
from batonserve.router.text.request_body import Json


class OutputItem(ABC):
    kind: str

    def __init__(self, item_id: str, index: int) -> None:
        self._id = item_id
        self._index = index
        self._status = "in_progress"
        self._pieces: list[str] = []

    @abstractmethod
    def add(self, text: str) -> list[Json]: ...

    @abstractmethod
    def _fields(self, text: str, with_logprobs: bool) -> Json:
        """Those that only this kind has."""

    @abstractmethod
    def _ending(self, text: str) -> list[Json]:
        """The events between its last delta and its end."""

    def open(self) -> list[Json]:
        return [{"type": "response.output_item.added", "output_index": self._index, "item": self.document()}]

    def close(self, status: str) -> list[Json]:
        self._status = status
        done = {"type": "response.output_item.done", "output_index": self._index, "item": self.document()}
        return [*self._ending("".join(self._pieces)), done]

    def document(self, with_logprobs: bool = True) -> Json:
        head = {"type": self.kind, "id": self._id, "status": self._status}
        return head | self._fields("".join(self._pieces), with_logprobs)

    def _event(self, kind: str, **fields: object) -> Json:
        return {"type": kind, "item_id": self._id, "output_index": self._index, **fields}


class MessageOutput(OutputItem):
    kind = "message"

    def __init__(self, item_id: str, index: int, logprobs: TextLogprobs | None) -> None:
        super().__init__(item_id, index)
        self._logprobs = logprobs
        self._packed = bytearray()

    def open(self) -> list[Json]:
        return [*super().open(), self._event("response.content_part.added", content_index=0, part=output_text(""))]

    def add(self, text: str, packed: bytes = b"") -> list[Json]:
        self._pieces.append(text)
        self._packed += packed
        logprobs = self._listed(packed)
        return [self._event("response.output_text.delta", content_index=0, delta=text, logprobs=logprobs)]

    def _fields(self, text: str, with_logprobs: bool) -> Json:
        part = self._part(text) if with_logprobs else output_text(text)
        return {"role": "assistant", "content": [part] if self._pieces or self._status != "in_progress" else []}

    def _ending(self, text: str) -> list[Json]:
        return [
            self._event("response.output_text.done", content_index=0, text=text, logprobs=self._listed(self._packed)),
            self._event("response.content_part.done", content_index=0, part=self._part(text)),
        ]

    def _part(self, text: str) -> Json:
        return output_text(text) | {"logprobs": self._listed(self._packed)}

    def _listed(self, packed: bytes | bytearray) -> object:
        return self._logprobs.listed(packed) if self._logprobs and packed else []


class ReasoningOutput(OutputItem):
    kind = "reasoning"

    def open(self) -> list[Json]:
        return [*super().open(), self._event("response.content_part.added", content_index=0, part=reasoning_text(""))]

    def add(self, text: str) -> list[Json]:
        self._pieces.append(text)
        return [self._event("response.reasoning_text.delta", content_index=0, delta=text)]

    def _fields(self, text: str, with_logprobs: bool) -> Json:
        if not text:
            return {"summary": [], "content": []}
        return {"summary": [], "content": [reasoning_text(text)], "encrypted_content": REASONING_MARK + text}

    def _ending(self, text: str) -> list[Json]:
        return [
            self._event("response.reasoning_text.done", content_index=0, text=text),
            self._event("response.content_part.done", content_index=0, part=reasoning_text(text)),
        ]


class CallOutput(OutputItem):
    def __init__(self, item_id: str, index: int, callee: Callee) -> None:
        super().__init__(item_id, index)
        self._call = {"call_id": f"call_{current_call().new_hex('call')}", "name": callee.name}
        if callee.namespace:
            self._call["namespace"] = callee.namespace


class FunctionCallOutput(CallOutput):
    kind = "function_call"

    def add(self, text: str) -> list[Json]:
        self._pieces.append(text)
        return [self._event("response.function_call_arguments.delta", delta=text)] if text else []

    def _fields(self, text: str, with_logprobs: bool) -> Json:
        return self._call | {"arguments": text}

    def _ending(self, text: str) -> list[Json]:
        return [self._event("response.function_call_arguments.done", name=self._call["name"], arguments=text)]


class CustomCallOutput(CallOutput):
    """Its input comes in one delta, since only the whole arguments tell where in them it is."""

    kind = "custom_tool_call"

    def add(self, text: str) -> list[Json]:
        self._pieces.append(text)
        return []

    def _fields(self, text: str, with_logprobs: bool) -> Json:
        return self._call | {"input": custom_input(text)}

    def _ending(self, text: str) -> list[Json]:
        given = custom_input(text)
        return [
            self._event("response.custom_tool_call_input.delta", delta=given),
            self._event("response.custom_tool_call_input.done", input=given),
        ]
