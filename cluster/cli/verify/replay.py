"""Sends a saved request again, with its answers as the predictions, and compares what comes with what was saved."""

import contextlib
import secrets
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import msgspec

from batonserve.cluster.cli.client import Client
from batonserve.cluster.cli.verify.saved import Answer, Choice, Chunk, Json, Reply
from batonserve.errors import BatonError

_SHOWN_CHARACTERS = 30
_TEXTS = "reasoning", "text", "tool calls"
_OPTIONAL = "token ids", "logprobs"


@dataclass(frozen=True)
class Difference:
    part: str
    saved: list[Any]
    """From the first place that differs on."""
    replayed: list[Any]


class _Comparison:
    """Of one answer, as its tokens come."""

    def __init__(self, saved: Answer) -> None:
        self._saved = {name: part for name, part in saved.parts.items() if part or name not in _OPTIONAL}
        self._is_whole = bool(saved.parts["finish reason"])
        self._matched = dict.fromkeys(self._saved, 0)
        self.tokens = 0
        """Those that have agreed."""
        self.is_settled = False

    def take(self, choice: Choice) -> Difference | None:
        parts = choice.parts()
        for name, saved in self._saved.items():
            more = parts[name]
            start = self._matched[name]
            expected = saved[start:] if choice.finish_reason else saved[start : start + len(more)]
            if not self._is_whole:
                more = more[: len(expected)]
            if more != expected:
                return Difference(name, saved[start : start + max(len(more), _SHOWN_CHARACTERS)], more)
            self._matched[name] += len(more)
        self.tokens += len(parts["token ids"])
        self.is_settled = all(self._matched[name] == len(saved) for name, saved in self._saved.items())
        return None


class Verification:
    def __init__(self, client: Client, request: Json, reply: Reply) -> None:
        self._client = client
        self._request = request
        self._reply = reply
        self.tokens = 0
        """Those that have agreed."""
        self.system_fingerprint: str | None = None
        """The cluster's."""

    def find_difference(self) -> str | None:
        each = self._request.get("n", 1)
        if type(each) is not int or each < 1 or self._request.get("best_of", each) != each:
            raise BatonError("The request's n must be a count, and its best_of the same: a reply has only the best.")
        requests = list(_one_for_each_prompt(self._request))
        if sorted(self._reply.answers) != list(range(each * len(requests))):
            counts = f"{len(self._reply.answers)} answers, and the request asks for {each * len(requests)}"
            raise BatonError(f"The reply has {counts}.")
        for place, request in enumerate(requests):
            if difference := self._replay(request, range(place * each, (place + 1) * each)):
                return difference
        return None

    def _replay(self, request: Json, indices: range) -> str | None:
        answers = [self._reply.answers[index] for index in indices]
        comparisons = list(map(_Comparison, answers))
        path = "/v1/chat/completions" if "messages" in request else "/v1/completions"
        with contextlib.closing(self._client.stream(path, _as_replay(request, answers))) as events:
            for event in events:
                chunk = msgspec.convert(event, Chunk)
                self.system_fingerprint = chunk.system_fingerprint
                for choice in chunk.choices:
                    comparison = comparisons[choice.index]
                    if not comparison.is_settled and (difference := comparison.take(choice)):
                        return self._describe(indices[choice.index], comparison.tokens, difference)
                if all(comparison.is_settled for comparison in comparisons):
                    self.tokens += sum(comparison.tokens for comparison in comparisons)
                    return None
        raise BatonError("The cluster's stream has ended early. Try again.")

    def _describe(self, index: int, token: int, difference: Difference) -> str:
        saved = self._spell(difference.part, difference.saved)
        replayed = self._spell(difference.part, difference.replayed)
        place = f"Choice {index} differs at token {token}, counted from 0, in its {difference.part}"
        return f"{place}: the reply has {saved}, and the model gives {replayed}."

    def _spell(self, part: str, values: list[Any]) -> str:
        if not values:
            return "no more"
        if part in _TEXTS:
            return repr("".join(values))
        if part == "token ids":
            with contextlib.suppress(BatonError):  # a saved id may be outside the vocabulary
                return f"{values[0]} ({self._client.detokenize(values[:1])!r})"
        return repr(values[0])


def _one_for_each_prompt(request: Json) -> Iterator[Json]:
    """Without a seed, each prompt has drawn its own."""
    field = "prompt_token_ids" if request.get("prompt_token_ids") else "prompt"
    prompts = request.get(field)
    if isinstance(prompts, list) and prompts and isinstance(prompts[0], str | list):
        yield from (request | {field: prompt} for prompt in prompts)
    else:
        yield request


def _as_replay(request: Json, answers: list[Answer]) -> Json:
    """A salt of its own keeps it from cached KV, which may be what was wrong."""
    seed = request.get("seed", answers[0].seed)
    if seed is None and request.get("temperature") != 0:
        raise BatonError("Neither the request nor the reply has the seed. Save the whole reply, as the server sent it.")
    predictions = [answer.parts["token ids"] or "".join(answer.parts["text"]) for answer in answers]
    own = {"seed": seed, "predictions": predictions, "cache_salt": secrets.token_hex(16)}
    return request | own | {"stream": True, "return_token_ids": True}
