"""Drafts with a small model. It draws with each request's own noise, so it agrees wherever its logits nearly do.

Its KV is local and lazy: it is computed when a sequence is first worth drafting for, and never moves. A recurrent state
cannot take a token back, so drafts run on a fork of it, and it goes through those that were accepted afterwards.
"""

from collections import deque
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import NamedTuple

from batonserve.engine.cache.manager import KVCacheManager
from batonserve.engine.cache.states import Fork
from batonserve.engine.model_runner import Flight, ModelRunner
from batonserve.engine.rank import Rank
from batonserve.engine.sampling.sampler_state import Sampling
from batonserve.engine.sequence import GeneratingSequence, State
from batonserve.engine.speculation.drafter import Drafter, Drafts, Lengths
from batonserve.engine.step import Step
from batonserve.kernels.draws import TOKEN
from batonserve.kernels.interface import Dimensions

_NEAR = 8
"""A sequence that is no further ahead is caught up with in its draft's first step."""


class Chunk(NamedTuple):
    shadow: GeneratingSequence
    start: int
    tokens: list[int]


def _shadow_of(sequence: GeneratingSequence) -> GeneratingSequence:
    """The sequence as a drafter runs it: with its noise, and without edits or logprobs."""
    return GeneratingSequence("", [], 0, prompt_length=0, sampling=Sampling(sequence.sampling.draw))


class DraftModel(Drafter):
    def __init__(self, rank: Rank, dimensions: Dimensions, vocabulary: int, most: int) -> None:
        """`vocabulary` is the target's, which may be padded differently. A draft has at `most` so many tokens."""
        self._runner = rank.runner
        self._dimensions = dimensions
        self._most = most
        layout = replace(rank.cache_layout, lookahead=rank.cache_layout.lookahead + most + _NEAR)
        self._cache = KVCacheManager(layout, rank.memory.blocks)
        self._last_token = min(vocabulary, dimensions.vocabulary) - 1
        self._shadows: dict[GeneratingSequence, GeneratingSequence] = {}
        """Each has the tokens that it has KV for. The first `settled` are known to be its sequence's."""
        self._forks: dict[GeneratingSequence, Fork] = {}  # by shadow

    def ready(self, sequence: GeneratingSequence) -> bool:
        shadow = self._shadows.get(sequence)
        return bool(shadow and self._lag(sequence, shadow) <= _NEAR and self._house(sequence, shadow))

    def prepare(self, sequences: list[GeneratingSequence], adopting: bool) -> bool:
        """One step's worth."""
        for ended in [sequence for sequence in self._shadows if sequence.state is not State.RUNNING]:
            self._drop(self._shadows.pop(ended))
        chunks: list[Chunk] = []
        rows = self._dimensions.max_rows
        for sequence in sequences:
            if not rows or len(chunks) == self._dimensions.max_seqs:
                break
            shadow = self._shadows.get(sequence) or (self._adopt(sequence) if adopting else None)
            if shadow is None:
                continue
            count = min(self._lag(sequence, shadow) - 1, rows)
            if count > 0 and self._house(sequence, shadow):
                chunks.append(self._advance(sequence, shadow, count))
                rows -= count
        if chunks:
            self._runner.launch(_make_step(_singles_first(chunks), drawing=False)).wait()
        return bool(chunks)

    def propose(self, wanted: Lengths) -> Drafts:
        chunks: list[Chunk] = []
        owners = {}
        rows = self._dimensions.max_rows
        for sequence in wanted:
            shadow = self._shadows[sequence]
            lag = self._lag(sequence, shadow)
            if 0 < lag <= rows and len(chunks) < self._dimensions.max_seqs and self._house(sequence, shadow):
                chunks.append(self._advance(sequence, shadow, lag))
                owners[shadow] = sequence
                rows -= lag
        lengths = {shadow: wanted[sequence] for shadow, sequence in owners.items()}
        drafts = _draw_ahead(self._runner, _singles_first(chunks), lengths, self._forks)
        for shadow, tokens in drafts.items():
            if shadow not in self._forks:
                shadow.tokens += tokens[:-1]
        return {owners[shadow]: self._known(tokens) for shadow, tokens in drafts.items()}

    def _adopt(self, sequence: GeneratingSequence) -> GeneratingSequence | None:
        cache = self._cache
        if cache.pool.available < 2 * cache.layout.blocks_a_state:
            return None
        shadow = self._shadows[sequence] = _shadow_of(sequence)
        cache.allocate(shadow)  # it has no tokens yet, so it gets empty tables and no state
        if cache.states:
            shadow.allocation.state = cache.states.open(hit=None, computes=True, others=0)
            self._forks[shadow] = cache.states.fork(shadow.allocation.state)
        return shadow

    def _drop(self, shadow: GeneratingSequence) -> None:
        self._cache.free(shadow)
        if shadow in self._forks:
            self._cache.pool.release([self._forks.pop(shadow).own])

    def _lag(self, sequence: GeneratingSequence, shadow: GeneratingSequence) -> int:
        """The tokens that it has yet to compute, and whose last draws. Wrong guesses are dropped first."""
        ours = shadow.tokens
        theirs = sequence.tokens
        if shadow not in self._forks:
            shadow.settled = min(shadow.settled, len(theirs) - 1)
        while shadow.settled < min(len(ours), len(theirs) - 1) and ours[shadow.settled] == theirs[shadow.settled]:
            shadow.settled += 1
        del ours[shadow.settled :]
        self._cache.settle(shadow, shadow.settled)
        return len(theirs) - shadow.settled

    def _advance(self, sequence: GeneratingSequence, shadow: GeneratingSequence, count: int) -> Chunk:
        start = shadow.settled
        shadow.settled += count
        shadow.tokens += sequence.tokens[start : shadow.settled]
        return Chunk(shadow, start, self._known(shadow.tokens[start:]))

    def _house(self, sequence: GeneratingSequence, shadow: GeneratingSequence) -> bool:
        """Give it blocks for a whole draft, if it can have them."""
        length = min(len(sequence.tokens) + self._most, sequence.limit)
        return length <= self._dimensions.max_length and self._cache.try_extend(shadow, length)

    def _known(self, tokens: list[int]) -> list[int]:
        return [min(token, self._last_token) for token in tokens]


def _draw_ahead(
    runner: ModelRunner, chunks: list[Chunk], lengths: Lengths, forks: Mapping[GeneratingSequence, Fork]
) -> Drafts:
    """Run the chunks, and go on from what each draws. Tokens stay on the device, so the steps overlap."""
    drafts: Drafts = {shadow: [] for shadow in lengths}
    flights: deque[Flight] = deque()
    for drawn in range(1, max(lengths.values(), default=0) + 1):
        step = _make_step(chunks, drawing=True)
        if forks and drawn > 1:
            for shadow, _, _ in chunks:
                step.states[shadow] = forks[shadow].first_step if drawn == 2 else forks[shadow].later_step
        flights.append(runner.launch(step))
        chunks = [
            Chunk(shadow, start + len(tokens), [-1 - row])
            for row, (shadow, start, tokens) in enumerate(chunks)
            if lengths[shadow] > drawn
        ]
        while len(flights) > (1 if chunks else 0):
            flight = flights.popleft()
            for row, token in zip(flight.step.drawing, flight.wait()[:, TOKEN].tolist(), strict=False):
                drafts[row.sequence].append(token)
    return drafts


def _singles_first(chunks: list[Chunk]) -> list[Chunk]:
    return sorted(chunks, key=lambda chunk: len(chunk.tokens))


def _make_step(chunks: Iterable[Chunk], drawing: bool) -> Step:
    step = Step()
    for chunk in chunks:
        step.add_chunk(*chunk)
        if drawing:
            step.draw_after_chunk(chunk.shadow)
    return step
