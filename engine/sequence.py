"""A request as one engine sees it: the tokens known, and how many of them have KV."""

from __future__ import annotations

import enum
from array import array
from dataclasses import dataclass, field

from batonserve.kernels.draws import noise_key, pack_draw
from batonserve.messages import Record


class State(enum.Enum):
    WAITING = enum.auto()
    """Holds no blocks."""
    FILLING = enum.auto()
    """Holds blocks, into which KV is being read from elsewhere."""
    RUNNING = enum.auto()
    PINNED = enum.auto()
    """Has computed all the KV that was asked for, and keeps it for a reader."""
    DONE = enum.auto()


@dataclass(slots=True, eq=False)
class Sequence:
    id: str
    tokens: list[int]
    limit: int
    """The length at which generation ends."""
    draw: bytes | None = None
    """The packed sampling options. Without them, only the KV of `tokens` is wanted."""
    logprobs: int | None = None
    stop_tokens: frozenset[int] = frozenset()
    offered: int = 0
    """How many leading tokens' KV can be read from elsewhere."""

    state: State = State.WAITING
    computed: int = 0
    """Tokens whose KV exists, or will once the steps in flight end."""
    blocks: array[int] = field(default_factory=lambda: array("i"))
    keys: list[bytes] = field(default_factory=list)
    published: int = 0
    """Leading blocks that have been offered to the prefix cache."""
    writers: int = 0
    """Steps and reads in flight that write to `blocks`. The blocks are not released before they end."""
    awaited: int = 0
    """Tokens that steps in flight will draw."""
    result_row: int = 0
    """Where the latest of those steps leaves its token."""

    @classmethod
    def generating(cls, id: str, record: Record) -> Sequence:
        params = record.params
        assert params.seed is not None and params.max_tokens is not None, "a record's parameters are complete"
        temperature = params.temperature if params.top_p > 0 else 0.0
        key, top_k = noise_key(params.seed), max(params.top_k, 0)
        draw = pack_draw(key, temperature, top_k, params.top_p, params.min_p, params.logprobs)
        limit = record.prompt_length + params.max_tokens
        return cls(id, list(record.tokens), limit, draw, params.logprobs, frozenset(record.stop_tokens))

    @classmethod
    def kv_only(cls, id: str, tokens: list[int]) -> Sequence:
        return cls(id, tokens, len(tokens) + 1)
