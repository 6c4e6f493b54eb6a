"""A request as one engine sees it: the tokens known, and how many of them have KV."""

from __future__ import annotations

import enum
from array import array
from dataclasses import dataclass, field

from batonserve.engine.steering import Shaper, Steering
from batonserve.kernels.draws import noise_key, pack_draw
from batonserve.messages import Adapter, Image, Record, Spent


class State(enum.Enum):
    WAITING = enum.auto()
    """Holds no blocks."""
    RESTORING = enum.auto()
    """Holds blocks, into which a prefix is coming back from host memory."""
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
    cache_salt: str | None = None
    priority: int = 0
    steering: Steering | None = None
    opens: bool = False
    """Whether its next token is the answer's first."""
    prompt_logprobs: int | None = None
    to_score: int = 0
    """Leading positions whose logits are wanted, to score the tokens that follow them."""
    by_layers: bool = False
    """Whether its reader wants to hear of each group of layers."""
    routed: bool = False
    """Whether its tokens' experts are wanted."""
    resumed: bool = False
    """Whether its answer began elsewhere."""
    images: tuple[Image, ...] = ()
    adapter: Adapter | None = None

    order: tuple[float, int] = (0, 0)
    """The lowest starts first, and is preempted last."""
    arrived: float = 0.0
    spent: Spent = field(default_factory=Spent)
    preemptions: int = 0
    reused: int | None = None
    """Tokens that a prefix cache had when it first started."""
    scored: int = 0
    """Positions that have been scored, or will be once the steps in flight end."""
    scores: bytearray = field(default_factory=bytearray)
    """Their logprobs, packed."""
    state: State = State.WAITING
    computed: int = 0
    """Tokens whose KV exists, or will once the steps in flight end."""
    settled: int = 0
    """While it runs, the tokens whose KV exists already."""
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
    spelled: str = ""
    """Its leading tokens as characters, for the drafter that searches them."""
    hits: float = 0.0
    trials: float = 0.0
    """Its drafted tokens that were right, and all that were put to the test, the older ones counting less."""

    @property
    def reusable(self) -> int:
        """Tokens whose KV need not be computed here. Logits are not cached, so a token that draws or scores is."""
        return self.scored if self.scored < self.to_score else len(self.tokens) - (self.draw is not None)

    def stops_at(self, token: int) -> bool:
        """Whether this token, as its next, ends the answer."""
        return token in self.stop_tokens and (self.steering is None or self.steering.may_end(self.tokens))

    @property
    def shaper(self) -> Shaper | None:
        return self.steering.shaper if self.steering else None

    @property
    def mirostat(self) -> Shaper | None:
        return self.steering.mirostat if self.steering else None

    @classmethod
    def generating(cls, id: str, record: Record, steering: Steering | None) -> Sequence:
        params = record.params
        assert params.seed is not None and params.max_tokens is not None, "a record's parameters are complete"
        temperature = params.temperature if params.top_p > 0 else 0.0
        key, top_k = noise_key(params.seed, record.choice), max(params.top_k, 0)
        logprobs = 0 if record.scored and params.logprobs is None else params.logprobs
        opens = len(record.tokens) == record.prompt_length
        if steering and steering.shaper:  # which applies the filters itself
            draw = pack_draw(key, steering.shaper.draw_temperature, 0, 1.0, 0.0, 0 if steering.mirostat else None)
        else:
            draw = pack_draw(key, temperature, top_k, params.top_p, params.min_p, None if steering else logprobs)
        return cls(
            id,
            list(record.tokens),
            record.prompt_length + params.max_tokens,
            draw,
            logprobs,
            frozenset(record.stop_tokens),
            cache_salt=params.cache_salt,
            priority=params.priority,
            steering=steering,
            opens=opens,
            routed=params.return_routed_experts,
            resumed=not opens,
            images=record.images,
            adapter=record.adapter,
            prompt_logprobs=params.prompt_logprobs,
            to_score=record.prompt_length - 1 if opens and params.prompt_logprobs is not None else 0,
        )

    @classmethod
    def kv_only(cls, id: str, tokens: list[int], cache_salt: str | None = None, priority: int = 0) -> Sequence:
        return cls(id, tokens, len(tokens) + 1, cache_salt=cache_salt, priority=priority)
