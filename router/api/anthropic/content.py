"""An answer's events as content blocks, and as the stream's events that build them."""

import msgspec

from batonserve.router.api.anthropic.signatures import sign
from batonserve.router.api.anthropic.tool_input import ToolInput
from batonserve.router.call import current_call
from batonserve.router.text.events import Event, ReasoningDelta, TextDelta, ToolCallDelta
from batonserve.router.text.request_body import Json


class _Text:
    def __init__(self) -> None:
        self._pieces: list[str] = []

    def start(self) -> Json:
        return {"type": "text", "text": ""}

    def add(self, text: str) -> Json | None:
        self._pieces.append(text)
        return {"type": "text_delta", "text": text}

    def close(self, cut: bool) -> Json | None:
        return None

    def whole(self) -> Json:
        return {"type": "text", "text": "".join(self._pieces)}


class _Thinking:
    def __init__(self, hidden: bool) -> None:
        self._hidden = hidden
        self._pieces: list[str] = []

    def start(self) -> Json:
        return {"type": "thinking", "thinking": "", "signature": ""}

    def add(self, text: str) -> Json | None:
        self._pieces.append(text)
        return None if self._hidden else {"type": "thinking_delta", "thinking": text}

    def close(self, cut: bool) -> Json | None:
        return {"type": "signature_delta", "signature": self.whole()["signature"]}

    def whole(self) -> Json:
        text = "".join(self._pieces)
        return {"type": "thinking", "thinking": "" if self._hidden else text, "signature": sign(text, self._hidden)}


class _ToolUse:
    def __init__(self, name: str) -> None:
        self.input = ToolInput()
        self._head = {"type": "tool_use", "id": f"toolu_{current_call().new_hex('call')}", "name": name}
        self._pieces: list[str] = []

    def start(self) -> Json:
        return {**self._head, "input": {}}

    def add(self, text: str) -> Json | None:
        return self._delta(self.input.feed(text))

    def close(self, cut: bool) -> Json | None:
        return self._delta(self.input.close(cut))

    def whole(self) -> Json:
        return {**self._head, "input": msgspec.Raw("".join(self._pieces))}

    def _delta(self, piece: str) -> Json | None:
        if not piece:
            return None
        self._pieces.append(piece)
        return {"type": "input_json_delta", "partial_json": piece}


_Block = _Text | _Thinking | _ToolUse


class Content:
    """Only the last block is open. Each method adds the stream's events to `out`."""

    def __init__(self, hides_thinking: bool) -> None:
        self._hides_thinking = hides_thinking
        self._blocks: list[_Block] = []
        self._open: _Block | None = None
        self._waiting: list[ReasoningDelta | TextDelta] = []

    def add(self, event: Event, out: list[Json]) -> None:
        block = self._open
        if isinstance(event, ToolCallDelta):
            if event.name is not None:
                self.close(out)
                block = self._begin(_ToolUse(event.name), out)
            if isinstance(block, _ToolUse):
                self._send(block.add(event.arguments), out)
        elif isinstance(block, _ToolUse) and (self._waiting or not block.input.ended):
            # Text that was held back for a stop sequence may come out in the middle of a call.
            self._waiting.append(event)
        elif isinstance(event, TextDelta):
            if not isinstance(block, _Text):
                block = self._begin(_Text(), out)
            self._send(block.add(event.text), out)
        else:
            if not isinstance(block, _Thinking):
                block = self._begin(_Thinking(self._hides_thinking), out)
            self._send(block.add(event.text), out)

    def close(self, out: list[Json], cut: bool = False) -> None:
        """`cut` is whether a limit on tokens has ended the answer."""
        self._stop(out, cut)
        waiting, self._waiting = self._waiting, []
        for event in waiting:
            self.add(event, out)
        self._stop(out, cut)

    def whole(self) -> list[Json]:
        return [block.whole() for block in self._blocks]

    def _begin(self, block: _Block, out: list[Json]) -> _Block:
        self._stop(out, cut=False)
        out.append({"type": "content_block_start", "index": len(self._blocks), "content_block": block.start()})
        self._blocks.append(block)
        self._open = block
        return block

    def _send(self, delta: Json | None, out: list[Json]) -> None:
        if delta:
            out.append({"type": "content_block_delta", "index": len(self._blocks) - 1, "delta": delta})

    def _stop(self, out: list[Json], cut: bool) -> None:
        if self._open:
            self._send(self._open.close(cut), out)
            out.append({"type": "content_block_stop", "index": len(self._blocks) - 1})
            self._open = None
