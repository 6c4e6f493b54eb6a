"""Makes a line's reply a function of the line: the request is given what a server would draw or read off its clock,
and the reply loses what tells of one run."""

import datetime
import hashlib
from dataclasses import dataclass
from typing import Any

import msgspec

from batonserve.cluster.batch.input_file import CHAT_URLS, POOLING_URLS, SAMPLING_URLS, RequestLine
from batonserve.router.text.request_body import Json

_NULL = msgspec.Raw(b"null")
_TIMES = ("created", "created_at", "completed_at")


@dataclass(frozen=True)
class Defaults:
    """For the fields that a line leaves out."""

    model: str
    priority: int
    template_date: datetime.date | None


def request_body(line: RequestLine, defaults: Defaults) -> bytes:
    """The line's own values pass as they were written."""
    fields: dict[str, Any] = msgspec.json.decode(line.body, type=dict[str, msgspec.Raw])
    added: Json = {"model": defaults.model}
    if line.url in SAMPLING_URLS and not _has_seed_in_metadata(fields):
        added["seed"] = line.seed
    if line.url in CHAT_URLS and defaults.template_date:
        added["chat_template_date"] = defaults.template_date
    if line.url == "/v1/responses":
        added["store"] = False  # or a batch would push every conversation out of the store
    fields |= {name: value for name, value in added.items() if fields.get(name, _NULL) == _NULL}
    if line.url in (*SAMPLING_URLS, *POOLING_URLS):
        fields["priority"] = _priority(fields.get("priority", _NULL), defaults.priority)
    return msgspec.json.encode(fields)


def settle(reply: Json, line: RequestLine, date: datetime.date) -> None:
    """Give a reply the batch's date, and ids that follow from its line."""
    midnight = datetime.datetime.combine(date, datetime.time(), datetime.UTC)
    reply |= {name: int(midnight.timestamp()) for name in _TIMES if reply.get(name)}
    if reply.get("store"):  # the server knows it by these ids
        return
    calls = [call for choice in reply.get("choices", ()) for call in choice.get("message", {}).get("tool_calls", ())]
    for place, part in enumerate([reply, *calls, *reply.get("output", ()), *reply.get("content", ())]):
        for name in part.keys() & {"id", "call_id"}:
            part[name] = _redrawn(part[name], f"{line.token} {place} {name}")


def count_tokens(reply: Json) -> tuple[int, int, int]:
    """Those of the prompt, those of them that a cache had, and those that were generated."""
    usage = reply.get("usage") or {}
    details = usage.get("prompt_tokens_details") or usage.get("input_tokens_details") or {}
    read = usage.get("cache_read_input_tokens", 0)  # which Anthropic counts apart
    prompt = usage.get("prompt_tokens", usage.get("input_tokens", 0)) + read
    return prompt, details.get("cached_tokens", read), usage.get("completion_tokens", usage.get("output_tokens", 0))


def forget_cache_hits(reply: Json) -> None:
    """They depend on what ran before. A field that its API requires becomes 0."""
    usage = reply.get("usage") or {}
    if "prompt_tokens_details" in usage:
        usage["prompt_tokens_details"] = None
    if "input_tokens_details" in usage:
        usage["input_tokens_details"]["cached_tokens"] = 0
    if "cache_read_input_tokens" in usage:
        usage["input_tokens"] += usage["cache_read_input_tokens"]
        usage["cache_read_input_tokens"] = 0


def _has_seed_in_metadata(fields: dict[str, msgspec.Raw]) -> bool:
    """FastDeploy's older clients put it there."""
    metadata = _value(fields.get("metadata", _NULL))
    return isinstance(metadata, dict) and not isinstance(metadata.get("seed"), str | None)


def _priority(own: msgspec.Raw, batch: int) -> object:
    """A line may only go later than its batch. What is no integer is left for the server to refuse."""
    value = _value(own)
    if value is None:
        return batch
    return max(value, batch) if type(value) is int else own


def _value(raw: msgspec.Raw) -> object:
    """A number that is out of range stays as it was written."""
    try:
        return msgspec.json.decode(raw)
    except msgspec.DecodeError:
        return raw


def _redrawn(drawn: str, source: str) -> str:
    """With the same prefix, and as many digits."""
    prefix = drawn.rstrip("0123456789abcdef")
    return prefix + hashlib.sha256(source.encode()).hexdigest()[: len(drawn) - len(prefix)]
