"""The shape of Anthropic's reply, whole or as a stream's events. Both are made from the same deltas in the same way."""

from batonserve.router.api.anthropic.content import Content
from batonserve.router.api.anthropic.requests import MessagesRequest
from batonserve.router.api.lazy_json import lazy_list
from batonserve.router.api.openai.requests import ChatRequest
from batonserve.router.call import current_call
from batonserve.router.text.postprocessor import Answer, Delta
from batonserve.router.text.request_body import Json

PING_TOKENS = 16
"""After so many tokens that show nothing, a ping tells clients and proxies that the stream is alive."""


class MessageReply:
    def __init__(
        self, request: MessagesRequest, chat: ChatRequest, answer: Answer, model: str, max_length: int
    ) -> None:
        self.chat = chat
        self.answer = answer
        self._max_tokens = request.max_tokens
        self._room = max_length - answer.record.prompt_length
        self._head: Json = {
            "id": f"msg_{current_call().new_hex('reply')}",
            "type": "message",
            "role": "assistant",
            "model": model,
        }
        self._content = Content(request.hides_thinking)
        self._tokens: list[int] = []
        self._shown_tokens = 0
        self._stop: Json = {"stop_reason": None, "stop_sequence": None}

    def events(self, delta: Delta) -> list[Json]:
        """Takes the answer's next delta."""
        out: list[Json] = []
        if not self._tokens:  # Only now is it known how much of the prompt was cached.
            usage = self._prompt_usage() | {"output_tokens": 0}
            out.append({"type": "message_start", "message": self._message([], usage)})
        self._tokens += delta.tokens
        if self._max_tokens:
            for event in delta.events:
                self._content.add(event, out)
        if delta.finish:
            self._content.close(out, cut=delta.finish == "length")
            self._stop = self._stopped(delta)
            out.append({"type": "message_delta", "delta": self._stop, "usage": self._usage()} | self._token_ids())
            out.append({"type": "message_stop"})
        elif not out:
            if len(self._tokens) - self._shown_tokens < PING_TOKENS:
                return out
            out.append({"type": "ping"})
        self._shown_tokens = len(self._tokens)
        return out

    def whole(self) -> Json:
        """Once `events` has had every delta."""
        return self._message(self._content.whole(), self._usage()) | self._token_ids()

    def _message(self, content: list[Json], usage: Json) -> Json:
        record = self.answer.record
        message = self._head | {"content": content} | self._stop | {"usage": usage}
        message |= {"seed": record.params.seed, "system_fingerprint": self.answer.system_fingerprint}
        if self.chat.return_token_ids:
            message["prompt_token_ids"] = lazy_list(record.tokens[: record.prompt_length])
        return message

    def _token_ids(self) -> Json:
        return {"token_ids": self._tokens if self._max_tokens else []} if self.chat.return_token_ids else {}

    def _stopped(self, delta: Delta) -> Json:
        sequence = None
        if not self._max_tokens:
            reason = "max_tokens"
        elif delta.finish == "length":
            no_room = self.answer.length == self._room < self._max_tokens
            reason = "model_context_window_exceeded" if no_room else "max_tokens"
        elif delta.finish == "tool_calls":
            reason = "tool_use"
        elif delta.stop_reason in self.answer.record.params.stop_strings:
            reason = "stop_sequence"
            sequence = delta.stop_reason
        else:
            reason = "end_turn"
        return {"stop_reason": reason, "stop_sequence": sequence}

    def _prompt_usage(self) -> Json:
        """They add up to the prompt's length. Every prompt is cached unasked, so no token counts as creation."""
        cached = self.answer.prompt_report.cached_tokens
        uncached = self.answer.record.prompt_length - cached
        return {"input_tokens": uncached, "cache_creation_input_tokens": 0, "cache_read_input_tokens": cached}

    def _usage(self) -> Json:
        generated = self.answer.length if self._max_tokens else 0
        details = {"thinking_tokens": min(self.answer.reasoning_length, generated)}
        return self._prompt_usage() | {"output_tokens": generated, "output_tokens_details": details}
