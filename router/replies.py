"""The shapes of OpenAI's replies. An unstreamed reply is made from the joined stream."""

import secrets
import time
from abc import ABC, abstractmethod
from typing import Any

from batonserve.errors import RequestError
from batonserve.messages import Output, Record
from batonserve.router.answer import Delta
from batonserve.router.tokenizer import Tokenizer

Json = dict[str, Any]
_ERROR_TYPES = {404: "not_found_error", 429: "rate_limit_error", 500: "server_error", 503: "server_error"}


def error_body(error: RequestError) -> Json:
    kind = _ERROR_TYPES.get(error.status, "invalid_request_error")
    return {"error": {"message": str(error), "type": kind, "param": error.param, "code": error.code}}


class Reply(ABC):
    _prefix: str
    _whole_object: str
    _chunk_object: str

    def __init__(self, model: str, tokenizer: Tokenizer, record: Record, with_ids: bool) -> None:
        self._head = {"id": f"{self._prefix}-{secrets.token_hex(12)}", "created": int(time.time()), "model": model}
        self._tokenizer = tokenizer
        self._record = record
        self._with_ids = with_ids
        self._first = True

    @abstractmethod
    def _content(self, text: str, streamed: bool) -> Json: ...

    @abstractmethod
    def _logprobs(self, outputs: list[Output]) -> Json: ...

    def whole(self, delta: Delta) -> Json:
        choices = [self._choice(delta, streamed=False)]
        return {
            **self._head,
            "object": self._whole_object,
            "choices": choices,
            "usage": self._usage(len(delta.outputs)),
        }

    def chunk(self, delta: Delta) -> Json:
        return {**self._head, "object": self._chunk_object, "choices": [self._choice(delta, streamed=True)]}

    def usage_chunk(self, generated: int) -> Json:
        return {**self._head, "object": self._chunk_object, "choices": [], "usage": self._usage(generated)}

    def _choice(self, delta: Delta, streamed: bool) -> Json:
        logprobs = None if self._record.params.logprobs is None else self._logprobs(delta.outputs)
        choice = {
            "index": 0,
            **self._content(delta.text, streamed),
            "logprobs": logprobs,
            "finish_reason": delta.finish,
        }
        if self._with_ids:
            ids: Json = {"completion_token_ids": [output.token for output in delta.outputs]}
            if self._first:
                ids["prompt_token_ids"] = self._record.tokens[: self._record.prompt_length]
            # vLLM's clients look for `token_ids` in the choice, and FastDeploy's for the longer name in its message.
            choice |= ids | {"token_ids": ids["completion_token_ids"]}
            choice.get("delta" if streamed else "message", {}).update(ids)
        self._first = False
        return choice

    def _usage(self, generated: int) -> Json:
        prompt = self._record.prompt_length
        return {"prompt_tokens": prompt, "completion_tokens": generated, "total_tokens": prompt + generated}


class ChatReply(Reply):
    _prefix, _whole_object, _chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def _content(self, text: str, streamed: bool) -> Json:
        message = {"role": "assistant", "content": text} if self._first else {"content": text}
        return {"delta" if streamed else "message": message}

    def _logprobs(self, outputs: list[Output]) -> Json:
        def entry(token: int, logprob: float | None) -> Json:
            spelling = self._tokenizer.spell(token)
            return {"token": _readable(spelling), "logprob": logprob, "bytes": list(spelling)}

        return {
            "content": [entry(o.token, o.logprob) | {"top_logprobs": [entry(*t) for t in o.top or ()]} for o in outputs]
        }


class CompletionReply(Reply):
    _prefix, _whole_object, _chunk_object = "cmpl", "text_completion", "text_completion"
    _offset = 0

    def _content(self, text: str, streamed: bool) -> Json:
        return {"text": text}

    def _logprobs(self, outputs: list[Output]) -> Json:
        spell, offsets = self._tokenizer.spell, []
        for output in outputs:
            offsets.append(self._offset)
            self._offset += sum(byte & 0xC0 != 0x80 for byte in spell(output.token))  # characters begun
        return {
            "tokens": [_readable(spell(output.token)) for output in outputs],
            "token_logprobs": [output.logprob for output in outputs],
            "top_logprobs": [
                {_readable(spell(t)): p for t, p in [*(o.top or ()), (o.token, o.logprob)]} for o in outputs
            ],
            "text_offset": offsets,
        }


def _readable(spelling: bytes) -> str:
    return spelling.decode(errors="backslashreplace")
