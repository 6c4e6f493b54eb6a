"""A request as one engine sees it: the tokens known, and how many of them have KV."""

from __future__ import annotations

import enum
import itertools
import math
from dataclasses import dataclass, field

from batonserve.engine.cache.allocation import Allocation
from batonserve.engine.pooling.accumulator import Accumulator
from batonserve.engine.sampling.sampler_state import Sampling
from batonserve.messages import Adapter, Image, Objectives, Owner, Prefill, Record, Spent

Order = tuple[float, bool, float, int]
"""Priority, whether it is out of turn, when it is due, and arrival."""
_NOBODY = Owner()
_MOST_CHECKED = 256
"""Predicted tokens in a step. They reach the ingress together, where only so many may wait for their reader."""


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


@dataclass(slots=True)
class Stats:
    """What is reported of a sequence. Nothing is decided by it."""

    arrived: float = 0.0
    spent: Spent = field(default_factory=Spent)
    cached_tokens: int | None = None
    """That a prefix cache had when it first started."""


@dataclass(slots=True, eq=False)
class Sequence:
    """A `GeneratingSequence`, a `PoolingSequence` or a `KVSequence`."""

    id: str
    tokens: list[int]
    limit: int
    """The length at which generation ends. Every token before that needs KV."""
    priority: int = 0
    cache_salt: str | None = None
    images: tuple[Image, ...] = ()
    adapter: Adapter | None = None
    owner: Owner = _NOBODY
    uses_cache: bool = True

    state: State = State.WAITING
    objectives: Objectives | None = None
    deadline: float = math.inf
    """For its first token here, on the worker's clock."""
    deferred: bool = False
    due: float = math.inf
    """Its deadline, or a later time once it is deferred."""
    expected_hit: int | None = None
    """Its tokens that were cached when its time was first predicted."""
    has_turn: bool = True
    """Among its request's answers."""
    order: Order = (0, False, 0, 0)
    """The lowest starts first, and is preempted last."""
    preemptions: int = 0
    offered: int = 0
    """How many leading tokens' KV can be read from elsewhere."""
    shared: int = 0
    """How many leading tokens it has in common with prompts that other workers have seen."""
    computed: int = 0
    """Tokens whose KV exists, or will once the steps in flight end."""
    settled: int = 0
    """While it runs, the tokens whose KV exists already."""
    awaited: int = 0
    """Tokens that steps in flight will draw."""
    writers: int = 0
    """Steps and copies in flight that write to its blocks. Those are not freed before they end."""
    allocation: Allocation = field(default_factory=Allocation)
    stats: Stats = field(default_factory=Stats)

    @property
    def reusable(self) -> int:
        """Tokens whose KV need not be computed here."""
        return len(self.tokens)

    @property
    def is_under_way(self) -> bool:
        """Whether a client has had some of its answer."""
        return False

    @property
    def is_future_stream(self) -> bool:
        """Whether it will come to decode step after step, and has not begun to."""
        return False

    @property
    def is_promoted(self) -> bool:
        return self.order[0] == -math.inf

    @property
    def is_urgent(self) -> bool:
        """Whether its prompt may hold up streams. Only its own key's are its to hold up."""
        return self.priority < 0 and self.owner.is_alone

    @property
    def is_background(self) -> bool:
        return not self.owner.weight

    @property
    def may_be_deferred(self) -> bool:
        """Only once, and only for its first token."""
        return bool(self.objectives) and not (self.deferred or self.is_under_way) and self.priority >= 0

    def aim_for(self, objectives: Objectives | None, now: float) -> None:
        """Before it is scheduled."""
        if objectives:
            self.objectives = objectives
            self.due = self.deadline = now + objectives.first_token - objectives.used

    def defer(self, seconds_needed: float) -> None:
        """It is next due in time to be done when it has given way for as long as it may."""
        assert self.objectives, "only a sequence with objectives has a deadline to miss"
        self.deferred = True
        self.due = self.deadline + max(self.objectives.defer - seconds_needed, 0)

    def lose_turn(self) -> None:
        """That defers it, in another way."""
        self.has_turn = False
        self.deferred = True

    def take_turn(self, now: float) -> None:
        self.has_turn = True
        if self.objectives:
            self.due = now + self.objectives.first_token

    def image_cut_at(self, end: int) -> Image | None:
        """The bidirectional image that forbids a chunk to end here, if there is one."""
        return next((image for image in self.images if image.bidirectional and image.start < end < image.stop), None)


@dataclass(slots=True, eq=False)
class KVSequence(Sequence):
    """Only the KV of its tokens is wanted, by another worker."""

    by_layers: bool = False
    """Whether its reader wants to hear of each group of layers."""
    next_token: int = 0
    """As in `Prefill`."""

    @classmethod
    def of(cls, asked: Prefill) -> KVSequence:
        return cls(
            asked.attempt,
            asked.tokens,
            len(asked.tokens) + 1,
            priority=asked.priority,
            cache_salt=asked.cache_salt,
            images=asked.images,
            adapter=asked.adapter,
            owner=asked.owner,
            shared=asked.shared,
            by_layers=asked.by_layers,
            next_token=asked.next_token,
        )


@dataclass(slots=True, eq=False, kw_only=True)
class PoolingSequence(Sequence):
    """Its hidden states are wanted. What it has pooled outlives a preemption."""

    accumulator: Accumulator

    @classmethod
    def of(cls, id: str, record: Record, accumulator: Accumulator) -> PoolingSequence:
        return cls(
            id,
            list(record.tokens),
            len(record.tokens) + 1,
            priority=record.params.priority,
            cache_salt=record.params.cache_salt,
            adapter=record.adapter,
            owner=record.owner,
            uses_cache=record.uses_cache,
            accumulator=accumulator,
        )

    @property
    def reusable(self) -> int:
        """Hidden states are not cached, so a token that is still to be pooled is computed here."""
        return self.accumulator.position


@dataclass(slots=True)
class PromptScores:
    """The logprobs of a prompt's tokens from the second on. The positions that check a prediction follow them."""

    wanted: int = 0
    """Leading positions whose logits are needed, to score the tokens that follow them."""
    alternatives: int = 0
    launched: int = 0
    """Positions that have been scored, or will be once the steps in flight end."""
    packed: bytearray = field(default_factory=bytearray)


@dataclass(slots=True)
class Prediction:
    """The last of a sequence's tokens, which it has been told will come. Each counts once it has been drawn too."""

    first: int
    """The position that draws the first of them."""
    context: list[int]
    """The tokens up to the latest position whose logits have been edited."""


@dataclass(slots=True)
class DraftHistory:
    """What speculation remembers of a sequence."""

    spelled: str = ""
    """Its leading tokens as characters, for the drafter that searches them."""
    hits: float = 0.0
    trials: float = 0.0
    """Its drafted tokens that were right, and all that were put to the test, the older ones counting less."""


@dataclass(slots=True, eq=False, kw_only=True)
class GeneratingSequence(Sequence):
    prompt_length: int
    sampling: Sampling
    scores: PromptScores = field(default_factory=PromptScores)
    prediction: Prediction | None = None
    drafts: DraftHistory = field(default_factory=DraftHistory)
    result_row: int = 0
    """Where the latest step in flight leaves its token."""

    @classmethod
    def of(cls, id: str, record: Record, sampling: Sampling) -> GeneratingSequence:
        params = record.params
        assert params.max_tokens is not None, "a record's parameters are complete"
        scores = PromptScores()
        if params.prompt_logprobs is not None and len(record.tokens) == record.prompt_length:
            scores = PromptScores(record.prompt_length - 1, params.prompt_logprobs)
        known = len(record.tokens)
        predicted = _checkable(record, params.max_tokens)
        if predicted:
            scores.launched = 0 if scores.wanted else known - 1
            scores.wanted = known - 1 + len(predicted)
        return cls(
            id,
            record.tokens + predicted,
            record.prompt_length + params.max_tokens,
            priority=params.priority,
            cache_salt=params.cache_salt,
            images=record.images,
            adapter=record.adapter,
            owner=record.owner,
            uses_cache=record.uses_cache,
            prompt_length=record.prompt_length,
            sampling=sampling,
            scores=scores,
            prediction=Prediction(known - 1, list(record.tokens)) if predicted else None,
        )

    def draw_at(self, position: int) -> bytes:
        """The sampling kernel's options for the token of this position."""
        return self.sampling.draw_for(position - self.prompt_length)

    @property
    def is_scoring(self) -> bool:
        return self.scores.launched < self.scores.wanted

    @property
    def scoring_end(self) -> int:
        """Up to where one step may score. Mirostat's draw depends on the one before, so it checks a token a step."""
        if not self.prediction:
            return self.limit
        return max(self.scores.launched, self.prediction.first) + (1 if self.sampling.mirostat else _MOST_CHECKED)

    @property
    def reusable(self) -> int:
        """Logits are not cached, so a token that draws or scores is computed here."""
        return self.scores.launched if self.is_scoring else len(self.tokens) - 1

    @property
    def is_under_way(self) -> bool:
        if self.prediction and self.is_scoring:
            return self.scores.launched >= self.prompt_length
        return len(self.tokens) > self.prompt_length

    @property
    def is_future_stream(self) -> bool:
        return len(self.tokens) + self.awaited == self.prompt_length < self.limit - 1


def _checkable(record: Record, max_tokens: int) -> list[int]:
    """The predicted tokens that are still to come, up to one that could end the answer."""
    to_come = slice(len(record.tokens) - record.prompt_length, max_tokens - 1)
    if record.trace:
        return list(record.trace[to_come])
    return list(itertools.takewhile(lambda token: token not in record.stop_tokens, record.prediction[to_come]))
