"""The shapes of OpenAI's replies. An unstreamed reply is made from the joined stream. What can be large is lazy."""

import io
import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from batonserve.engine.sampling.logprobs import unpack, unpack_chosen, unpack_prompt
from batonserve.messages import ORIGINAL_WEIGHTS, Output, PromptPiece
from batonserve.router.api.lazy_json import Lazy, lazy_base64, lazy_documents, lazy_list
from batonserve.router.api.openai.requests import ChatRequest, CompletionRequest, GenerationRequest
from batonserve.router.call import current_call
from batonserve.router.text.detokenizer import Echo
from batonserve.router.text.events import ToolCallDelta
from batonserve.router.text.logprobs import by_token_id, for_json
from batonserve.router.text.postprocessor import Answer, Delta, best
from batonserve.router.text.tokenizer import Tokenizer

Json = dict[str, Any]
_EXPERT_BYTES_A_PART = 2**16
_NO_ECHO = Echo("", ())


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
        routed_experts_type: np.dtype,
    ) -> None:
        self.request = request
        self.answers = answers
        self.params = answers[0].record.params
        self._head: Json = {
            "id": f"{self._prefix}-{current_call().new_hex('reply')}",
            "created": current_call().began,
            "model": model,
        }
        self._head["object"] = self._chunk_object if request.stream else self._whole_object
        shared = all(answer.record.params.seed == self.params.seed for answer in answers)
        self._head["seed"] = self.params.seed if shared else None
        self._tokenizer = tokenizer
        self._routed_experts_type = routed_experts_type
        self._begun: set[int] = set()
        self._lists_prompt_logprobs = self.params.prompt_logprobs is not None
        self._lists_token_ids = request.return_token_ids or not self.params.detokenize
        self._counts_answers = True

    @abstractmethod
    def _content(self, index: int, delta: Delta, first: bool) -> Json:
        """The parts of a choice in which chats and completions differ."""

    def whole(self, joined: list[Delta]) -> Json:
        each, kept = self.params.best_of or self.params.n, []
        for start in range(0, len(joined), each):
            kept += [start + index for index in best(joined[start : start + each], self.params.n)]
        choices = (self._choice(index, joined[index]) | {"index": place} for place, index in enumerate(kept))
        return self._body(lazy_documents(choices)) | {"usage": self._usage()}

    def chunk(self, index: int, delta: Delta) -> Json:
        body, options = self._body([self._choice(index, delta)]), self.request.stream_options
        if options.include_usage:
            body["usage"] = self._usage() if options.continuous_usage_stats else None
        return body

    def usage_chunk(self) -> Json:
        return self._body([]) | {"usage": self._usage()}

    def _body(self, choices: list[Json] | Lazy) -> Json:
        if "system_fingerprint" not in self._head:  # by now an answer has a token
            self._head["system_fingerprint"] = next(a.system_fingerprint for a in self.answers if a.length)
        return {**self._head, "choices": choices}

    def _choice(self, index: int, delta: Delta) -> Json:
        first = index not in self._begun
        self._begun.add(index)
        choice: Json = {"index": index, "finish_reason": delta.finish, "stop_reason": delta.stop_reason}
        choice |= self._content(index, delta, first)
        if first:
            choice["seed"] = self.answers[index].record.params.seed
        if self.params.return_routed_experts:
            choice["routed_experts"] = lazy_base64(self._routed_experts_file(index, delta, first))
        if first and self._lists_prompt_logprobs:
            scores = unpack_prompt(self._pieces(index), self.params.prompt_logprobs or 0)
            tokenizer = self._tokenizer if self.params.detokenize else None
            positions = (by_token_id(tokenizer, score) for score in scores)
            choice["prompt_logprobs"] = lazy_list(itertools.chain([None], positions))
        if delta.finish and (versions := self._weight_versions(index)):
            choice["weight_versions"] = versions
        if self._lists_token_ids:
            ids: Json = {"completion_token_ids": delta.tokens}
            if first:
                ids["prompt_token_ids"] = self._prompt(index)
            # vLLM's clients look for `token_ids` in the choice, and FastDeploy's for the longer name in its message.
            choice |= ids | {"token_ids": ids["completion_token_ids"]}
            message: Any = choice.get("delta" if self.request.stream else "message", {})
            message.update(ids)
        return choice

    def _weight_versions(self, index: int) -> list[Json]:
        """Which weights made which of an answer's tokens. A client that has no use for that is not told."""
        answer = self.answers[index]
        versions = {start: version for start, version in answer.weight_versions.items() if start < answer.length}
        is_plain = set(versions.values()) <= {ORIGINAL_WEIGHTS} and not self._lists_token_ids
        if is_plain or not self._counts_answers:
            return []
        spans = itertools.pairwise([*versions, answer.length])
        return [{"version": versions[start], "start": start, "end": end} for start, end in spans]

    def _prompt(self, index: int) -> list[int]:
        record = self.answers[index].record
        return record.tokens[: record.prompt_length]

    def _pieces(self, index: int) -> list[PromptPiece]:
        """The prompt's scores, which only its first answer has."""
        leader = self.answers[index - self.answers[index].record.choice]
        return leader.prompt_report.prompt

    def _generated(self, delta: Delta) -> Iterator[Output]:
        return unpack(delta.logprobs, self.params.logprobs or 0)

    def _routed_experts_file(self, index: int, delta: Delta, first: bool) -> Iterator[bytes]:
        """In NumPy's format: [tokens, expert layers, top k]."""
        prompt = [piece.routes for piece in self.answers[index].prompt_report.prompt] if first and delta.tokens else []
        one_token = self._routed_experts_type
        tokens = (sum(map(len, prompt)) + len(delta.routes)) // one_token.itemsize
        header = io.BytesIO()
        description = {"descr": one_token.base.str, "fortran_order": False, "shape": (tokens, *one_token.shape)}
        np.lib.format.write_array_header_1_0(header, description)
        yield header.getvalue()
        yield from prompt
        for start in range(0, len(delta.routes), _EXPERT_BYTES_A_PART):
            yield bytes(delta.routes[start : start + _EXPERT_BYTES_A_PART])

    def _name(self, token: int) -> str:
        if self.request.return_tokens_as_token_ids or not self.params.detokenize:
            return f"token_id:{token}"
        return self._tokenizer.spell(token).decode(errors="backslashreplace")

    def _usage(self) -> Json:
        leaders = [answer for answer in self.answers if answer.record.choice == 0]
        prompt = sum(answer.record.prompt_length for answer in leaders)
        generated = sum(answer.length for answer in self.answers) if self._counts_answers else 0
        return {
            "prompt_tokens": prompt,
            "completion_tokens": generated,
            "total_tokens": prompt + generated,
            "prompt_tokens_details": {"cached_tokens": sum(answer.prompt_report.cached_tokens for answer in leaders)},
            "completion_tokens_details": {"reasoning_tokens": sum(answer.reasoning_length for answer in self.answers)},
        }


class ChatReply(Reply):
    _prefix, _whole_object, _chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"
    request: ChatRequest

    def _content(self, index: int, delta: Delta, first: bool) -> Json:
        streamed = self.request.stream
        message: Json = {"role": "assistant"} if first else {}
        message["content"] = delta.text if delta.text or streamed or not delta.calls else None
        if (delta.reasoning or first) and self.request.include_reasoning:
            message["reasoning_content"] = message["reasoning"] = delta.reasoning or None
        if delta.calls:
            message["tool_calls"] = [
                _call(call, index) | ({"index": call.index} if streamed else {}) for call in delta.calls
            ]
        logprobs = None
        if self.params.logprobs is not None:
            logprobs = {"content": lazy_list(map(self._logprobs, self._generated(delta)))}
        return {"delta" if streamed else "message": message, "logprobs": logprobs}

    def _logprobs(self, output: Output) -> Json:
        def entry(token: int, logprob: float | None) -> Json:
            spelling = list(self._tokenizer.spell(token)) if self.params.detokenize else None
            return {"token": self._name(token), "logprob": for_json(logprob), "bytes": spelling}

        return entry(output.token, output.logprob) | {"top_logprobs": [entry(*pair) for pair in output.top or ()]}


class CompletionReply(Reply):
    _prefix, _whole_object, _chunk_object = "cmpl", "text_completion", "text_completion"
    request: CompletionRequest

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._lists_prompt_logprobs = self.request.lists_prompt_logprobs
        self._counts_answers = not self.request.only_echoes
        self._each = self.params.best_of or self.params.n
        prompts = self.request.prompts(self.params) if self.request.echo else []
        self._echoes = [self._echo(prompt, place * self._each) for place, prompt in enumerate(prompts)]

    def _choice(self, index: int, delta: Delta) -> Json:
        return super()._choice(index, delta if self._counts_answers else Delta(finish="length"))

    def _content(self, index: int, delta: Delta, first: bool) -> Json:
        echo = self._echoes[index // self._each] if self._echoes else _NO_ECHO
        echoing = first and self.request.echo
        text = echo.text + delta.text if echoing else delta.text
        if self.params.logprobs is None:
            return {"text": text, "logprobs": None}

        def column(cell: Callable[[Output], Any], read: Callable[[bytes | bytearray, int], Iterator[Output]]) -> Lazy:
            positions = read(delta.logprobs, self.params.logprobs or 0)
            if echoing:
                unscored = Output("", self.answers[index].record.tokens[0])
                scored = (read(piece.logprobs, self.params.prompt_logprobs or 0) for piece in self._pieces(index))
                positions = itertools.chain([unscored], itertools.chain.from_iterable(scored), positions)
            return lazy_list(map(cell, positions))

        offsets = (len(echo.text) + offset for offset in delta.offsets)
        logprobs = {
            "tokens": column(lambda output: self._name(output.token), unpack_chosen),
            "token_logprobs": column(lambda output: for_json(output.logprob), unpack_chosen),
            "top_logprobs": column(self._alternatives, unpack),
            "text_offset": lazy_list(itertools.chain(echo.offsets if echoing else (), offsets)),
        }
        return {"text": text, "logprobs": logprobs}

    def _echo(self, given: Any, index: int) -> Echo:
        if not self.params.detokenize:
            return Echo("", [0] * self.answers[index].record.prompt_length)
        if not isinstance(given, str) or self.params.truncate_prompt_tokens:
            return Echo.of_tokens(self._tokenizer, self._prompt(index), self.params.skip_special_tokens)
        if self.params.logprobs is None:
            return Echo(given, ())
        return Echo.of_text(self._tokenizer, given, self.request.add_special_tokens)

    def _alternatives(self, output: Output) -> Json | None:
        """Of two tokens with one spelling, the likelier stands."""
        if output.logprob is None:
            return None
        alternatives: Json = {}
        for token, logprob in [*(output.top or ())[: self.params.logprobs], (output.token, output.logprob)]:
            alternatives.setdefault(self._name(token), for_json(logprob))
        return alternatives


def _call(call: ToolCallDelta, choice: int) -> Json:
    if call.name is None:
        return {"function": {"arguments": call.arguments}}
    function = {"name": call.name, "arguments": call.arguments}
    name = current_call().new_hex(f"call of {choice}")
    return {"id": f"call_{name}", "type": "function", "function": function}
