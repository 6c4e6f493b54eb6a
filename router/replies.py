"""The shapes of OpenAI's replies. An unstreamed reply is made from the joined stream."""

import base64
import io
import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np

from batonserve.errors import RequestError
from batonserve.messages import Output
from batonserve.router.answer import Answer, Delta, best
from batonserve.router.calls import CallDelta
from batonserve.router.logprobs import by_token_id
from batonserve.router.requests import ChatRequest, CompletionRequest, GenerationRequest
from batonserve.router.tokenizer import Tokenizer

Json = dict[str, Any]
_ERROR_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    429: "rate_limit_error",
    500: "server_error",
    503: "server_error",
}


def error_body(error: RequestError) -> Json:
    kind = _ERROR_TYPES.get(error.status, "invalid_request_error")
    return {"error": {"message": str(error), "type": kind, "param": error.param, "code": error.code}}


class Reply(ABC):
    """`answers` has each prompt's choices in turn."""

    _prefix: str
    _whole_object: str
    _chunk_object: str

    def __init__(
        self,
        request: GenerationRequest,
        answers: list[Answer],
        tokenizer: Tokenizer,
        model: str,
        fingerprint: Callable[[], str],
        route_shape: tuple[int, int],
    ) -> None:
        self.request = request
        self.answers = answers
        self.params = answers[0].record.params
        self._head: Json = {
            "id": f"{self._prefix}-{secrets.token_hex(12)}",
            "created": int(time.time()),
            "model": model,
        }
        self._head |= {"object": self._chunk_object if request.stream else self._whole_object, "seed": self.params.seed}
        self._tokenizer = tokenizer
        self._fingerprint = fingerprint
        self._route_shape = route_shape
        self._begun: set[int] = set()
        self._lists_prompt_logprobs = self.params.prompt_logprobs is not None
        self._counts_answers = True

    @abstractmethod
    def _content(self, index: int, delta: Delta, first: bool) -> Json:
        """The parts of a choice in which chats and completions differ."""

    def whole(self, joined: list[Delta]) -> Json:
        each, kept = self.params.best_of or self.params.n, []
        for start in range(0, len(joined), each):
            kept += [start + index for index in best(joined[start : start + each], self.params.n)]
        choices = [self._choice(index, joined[index]) | {"index": place} for place, index in enumerate(kept)]
        return self._body(choices) | {"usage": self._usage()}

    def chunk(self, index: int, delta: Delta) -> Json:
        body, options = self._body([self._choice(index, delta)]), self.request.stream_options
        if options.include_usage:
            body["usage"] = self._usage() if options.continuous_usage_stats else None
        return body

    def usage_chunk(self) -> Json:
        return self._body([]) | {"usage": self._usage()}

    def _body(self, choices: list[Json]) -> Json:
        if "system_fingerprint" not in self._head:  # by now the fleet is known
            self._head["system_fingerprint"] = self._fingerprint()
        return {**self._head, "choices": choices}

    def _choice(self, index: int, delta: Delta) -> Json:
        first = index not in self._begun
        self._begun.add(index)
        choice: Json = {"index": index, "finish_reason": delta.finish, "stop_reason": delta.stop_reason}
        choice |= self._content(index, delta, first)
        if self.params.return_routed_experts:
            np.save(file := io.BytesIO(), delta.routes(self._route_shape))
            choice["routed_experts"] = base64.b64encode(file.getbuffer()).decode()
        if first and self._lists_prompt_logprobs:
            choice["prompt_logprobs"] = [None, *by_token_id(self._tokenizer, self._scores(index))]
        if self.request.return_token_ids:
            ids: Json = {"completion_token_ids": [output.token for output in delta.outputs]}
            if first:
                ids["prompt_token_ids"] = self._prompt(index)
            # vLLM's clients look for `token_ids` in the choice, and FastDeploy's for the longer name in its message.
            choice |= ids | {"token_ids": ids["completion_token_ids"]}
            message: Any = choice.get("delta" if self.request.stream else "message", {})
            message.update(ids)
        return choice

    def _prompt(self, index: int) -> list[int]:
        record = self.answers[index].record
        return record.tokens[: record.prompt_length]

    def _scores(self, index: int) -> list[Output]:
        return self.answers[index - self.answers[index].record.choice].opening.prompt

    def _usage(self) -> Json:
        leaders = [answer for answer in self.answers if answer.record.choice == 0]
        prompt = sum(answer.record.prompt_length for answer in leaders)
        generated = sum(answer.length for answer in self.answers) if self._counts_answers else 0
        return {
            "prompt_tokens": prompt,
            "completion_tokens": generated,
            "total_tokens": prompt + generated,
            "prompt_tokens_details": {"cached_tokens": sum(answer.opening.cached_tokens for answer in leaders)},
            "completion_tokens_details": {"reasoning_tokens": sum(answer.reasoning_length for answer in self.answers)},
        }


class ChatReply(Reply):
    _prefix, _whole_object, _chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"
    request: ChatRequest

    def _content(self, index: int, delta: Delta, first: bool) -> Json:
        streamed = self.request.stream
        message: Json = {"role": "assistant"} if first else {}
        message["content"] = delta.text if delta.text or streamed or not delta.calls else None
        if delta.reasoning or first:
            message["reasoning_content"] = message["reasoning"] = delta.reasoning or None
        if delta.calls:
            message["tool_calls"] = [_call(call) | ({"index": call.index} if streamed else {}) for call in delta.calls]
        logprobs = None if self.params.logprobs is None else {"content": list(map(self._logprobs, delta.outputs))}
        return {"delta" if streamed else "message": message, "logprobs": logprobs}

    def _logprobs(self, output: Output) -> Json:
        def entry(token: int, logprob: float | None) -> Json:
            spelling = self._tokenizer.spell(token)
            return {"token": _readable(spelling), "logprob": logprob, "bytes": list(spelling)}

        return entry(output.token, output.logprob) | {"top_logprobs": [entry(*pair) for pair in output.top or ()]}


class CompletionReply(Reply):
    _prefix, _whole_object, _chunk_object = "cmpl", "text_completion", "text_completion"
    request: CompletionRequest

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._lists_prompt_logprobs = self.request.lists_prompt_logprobs
        self._counts_answers = not self.request.only_echoes
        self._offsets = [0] * len(self.answers)

    def _choice(self, index: int, delta: Delta) -> Json:
        return super()._choice(index, delta if self._counts_answers else Delta(finish="length"))

    def _content(self, index: int, delta: Delta, first: bool) -> Json:
        text, outputs = delta.text, delta.outputs
        if first and self.request.echo:
            text = self._echo(index) + text
            outputs = [Output("", self._prompt(index)[0]), *self._scores(index), *outputs]
        return {"text": text, "logprobs": None if self.params.logprobs is None else self._logprobs(index, outputs)}

    def _echo(self, index: int) -> str:
        given = self.request.prompts(self.params)[index // (self.params.best_of or self.params.n)]
        if isinstance(given, str) and not self.params.truncate_prompt_tokens:
            return given
        return self._tokenizer.decode(self._prompt(index), self.params.skip_special_tokens)

    def _logprobs(self, index: int, outputs: list[Output]) -> Json:
        spell, offsets = self._tokenizer.spell, []
        for output in outputs:
            offsets.append(self._offsets[index])
            self._offsets[index] += sum(byte & 0xC0 != 0x80 for byte in spell(output.token))  # characters begun
        return {
            "tokens": [_readable(spell(output.token)) for output in outputs],
            "token_logprobs": [output.logprob for output in outputs],
            "top_logprobs": [None if output.logprob is None else self._alternatives(output) for output in outputs],
            "text_offset": offsets,
        }

    def _alternatives(self, output: Output) -> Json:
        """Of two tokens with one spelling, the likelier stands."""
        alternatives: Json = {}
        for token, logprob in [*(output.top or ())[: self.params.logprobs], (output.token, output.logprob)]:
            alternatives.setdefault(_readable(self._tokenizer.spell(token)), logprob)
        return alternatives


def _call(call: CallDelta) -> Json:
    if call.name is None:
        return {"function": {"arguments": call.arguments}}
    function = {"name": call.name, "arguments": call.arguments}
    return {"id": f"call_{secrets.token_hex(12)}", "type": "function", "function": function}


def _readable(spelling: bytes) -> str:
    return spelling.decode(errors="backslashreplace")
