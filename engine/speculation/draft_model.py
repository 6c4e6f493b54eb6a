"""Drafts with a small model. It draws with each request's own noise, so it agrees wherever its logits nearly do.

Its KV is local and lazy: it is computed when a sequence is first worth drafting for, and never moves.
"""

from collections import deque
from collections.abc import Iterable

from batonserve.engine.blocks import BlockPool
from batonserve.engine.rank import Rank
from batonserve.engine.runner import Flight, Runner
from batonserve.engine.scheduler import Step
from batonserve.engine.sequence import Sequence, State
from batonserve.engine.speculation.drafter import Drafter, Drafts, Lengths
from batonserve.kernels.draws import TOKEN
from batonserve.kernels.interface import Dimensions

Chunk = tuple[Sequence, int, list[int]]
"""A sequence, a position, and the tokens from there on."""
_NEAR = 8
"""A sequence that is no further ahead is caught up with in its draft's first step."""


class DraftModel(Drafter):
    def __init__(self, rank: Rank, dimensions: Dimensions, vocabulary: int, most: int) -> None:
        """`vocabulary` is the target's, which may be padded differently. A draft has at `most` so many tokens."""
        self._runner, self._dimensions, self._most = rank.runner, dimensions, most
        self._pool = BlockPool(rank.cache.shape[1])
        self._last_token = min(vocabulary, dimensions.vocabulary) - 1
        self._shadows: dict[Sequence, Sequence] = {}
        """Each has the tokens that it has KV for. The first `settled` are known to be its sequence's."""

    def ready(self, sequence: Sequence) -> bool:
        shadow = self._shadows.get(sequence)
        return bool(shadow and self._lag(sequence, shadow) <= _NEAR and self._house(sequence, shadow))

    def prepare(self, sequences: list[Sequence], adopting: bool) -> bool:
        """One step's worth."""
        for ended in [sequence for sequence in self._shadows if sequence.state is not State.RUNNING]:
            self._pool.release(self._shadows.pop(ended).blocks)
        chunks, rows = list[Chunk](), self._dimensions.max_rows
        for sequence in sequences:
            shadow = self._shadows.get(sequence) or (Sequence("", [], 0, sequence.draw) if adopting else None)
            if shadow and rows and len(chunks) < self._dimensions.max_seqs and self._house(sequence, shadow):
                self._shadows[sequence] = shadow
                if count := min(self._lag(sequence, shadow) - 1, rows):
                    chunks.append(self._advance(sequence, shadow, count))
                    rows -= count
        if chunks:
            self._runner.launch(make_step(sorted(chunks, key=lambda chunk: len(chunk[2])), drawing=False)).wait()
        return bool(chunks)

    def propose(self, wanted: Lengths) -> Drafts:
        chunks, owners, rows = list[Chunk](), dict[Sequence, Sequence](), self._dimensions.max_rows
        for sequence in wanted:
            lag = self._lag(sequence, shadow := self._shadows[sequence])
            if lag <= rows and len(chunks) < self._dimensions.max_seqs and self._house(sequence, shadow):
                chunks.append(self._advance(sequence, shadow, lag))
                owners[shadow], rows = sequence, rows - lag
        chunks.sort(key=lambda chunk: len(chunk[2]))
        drafts = draw_ahead(self._runner, chunks, {shadow: wanted[sequence] for shadow, sequence in owners.items()})
        for shadow, tokens in drafts.items():
            shadow.tokens += tokens[:-1]
        return {owners[shadow]: self._known(tokens) for shadow, tokens in drafts.items()}

    def _lag(self, sequence: Sequence, shadow: Sequence) -> int:
        """The tokens that it has yet to compute, the last always among them. Wrong guesses are dropped first."""
        ours, theirs = shadow.tokens, sequence.tokens
        shadow.settled = min(shadow.settled, len(theirs) - 1)
        while shadow.settled < min(len(ours), len(theirs) - 1) and ours[shadow.settled] == theirs[shadow.settled]:
            shadow.settled += 1
        del ours[shadow.settled :]
        return len(theirs) - shadow.settled

    def _advance(self, sequence: Sequence, shadow: Sequence, count: int) -> Chunk:
        start, shadow.settled = shadow.settled, shadow.settled + count
        shadow.tokens += sequence.tokens[start : shadow.settled]
        return shadow, start, self._known(shadow.tokens[start:])

    def _house(self, sequence: Sequence, shadow: Sequence) -> bool:
        """Give it blocks for a whole draft, if it can have them."""
        length = min(len(sequence.tokens) + self._most, sequence.limit)
        lacking = max(-(-length // self._dimensions.block_size) - len(shadow.blocks), 0)
        if fits := length <= self._dimensions.max_length and lacking <= self._pool.available:
            shadow.blocks.extend(self._pool.take([], lacking))
        return fits

    def _known(self, tokens: list[int]) -> list[int]:
        return [min(token, self._last_token) for token in tokens]


def make_step(chunks: Iterable[Chunk], drawing: bool = True) -> Step:
    step = Step()
    for sequence, start, tokens in chunks:
        step.sequences.append(sequence)
        step.starts.append(start)
        step.counts.append(len(tokens))
        step.tokens += tokens
    step.drawing = list(range(len(step.sequences) * drawing))
    return step


def draw_ahead(runner: Runner, chunks: list[Chunk], lengths: Lengths) -> Drafts:
    """Run the chunks, and go on from what each draws. Tokens stay on the device, so the steps overlap."""
    drafts: Drafts = {sequence: [] for sequence in lengths}
    flights: deque[Flight] = deque()
    for drawn in range(1, max(lengths.values(), default=0) + 1):
        flights.append(runner.launch(make_step(chunks)))
        chunks = [(s, at + len(run), [-1 - row]) for row, (s, at, run) in enumerate(chunks) if lengths[s] > drawn]
        while len(flights) > bool(chunks):
            flight = flights.popleft()
            for sequence, token in zip(flight.step.sequences, flight.wait()[:, TOKEN].tolist(), strict=False):
                drafts[sequence].append(token)
    return drafts
