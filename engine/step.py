"""What one step of the model computes."""

from dataclasses import dataclass, field
from typing import NamedTuple

from batonserve.engine.cache.allocation import StateStep
from batonserve.engine.sequence import GeneratingSequence, Sequence
from batonserve.step_costs import Work


class LogitsRow(NamedTuple):
    """A row whose logits are wanted."""

    sequence: GeneratingSequence
    chunk: int
    """Which of the step's chunks it is in."""
    position: int


@dataclass(slots=True)
class Step:
    """Chunk `i` is `counts[i]` tokens of `sequences[i]`, from position `starts[i]`. Those of one token come first."""

    sequences: list[Sequence] = field(default_factory=list)
    starts: list[int] = field(default_factory=list)
    counts: list[int] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)
    """As `Batch.tokens`."""
    drawing: list[LogitsRow] = field(default_factory=list)
    """The rows that draw the next token."""
    scoring: list[LogitsRow] = field(default_factory=list)
    """The rows that score the known token after them."""
    checking: list[LogitsRow] = field(default_factory=list)
    """The rows that draw a token which has been predicted. Their results follow the others'."""
    guesses: dict[int, int] = field(default_factory=dict)
    """The drafted tokens, by their places among the drawing. Each follows the row of its sequence's token before.

    A head's are references, as in `Batch.tokens`, until the step has been launched.
    """
    forced: list[int] = field(default_factory=list)
    """The places that draw the guess after them, whatever their logits. Only for timing with dummy weights."""
    states: dict[Sequence, StateStep] = field(default_factory=dict)
    """For the sequences whose recurrent state it does more with than update it."""
    scheduled_at: float = 0.0

    @property
    def first_check(self) -> int:
        """The place among the step's results of the first of the `checking`."""
        return len(self.drawing) + len(self.scoring)

    def work(self) -> Work:
        singles = self.counts.count(1)
        work = Work(singles, sum(self.starts[:singles]))
        for start, count in zip(self.starts[singles:], self.counts[singles:], strict=True):
            work = work.with_chunk(start, count)
        return work

    def tables(self) -> list[bytes]:
        """Each chunk's in turn, one for each cache group."""
        if not self.sequences[0].allocation.state:
            return [table.blocks.tobytes() for sequence in self.sequences for table in sequence.allocation.tables]
        tables = []
        for sequence in self.sequences:
            for table in sequence.allocation.tables:
                tables.append(table.blocks.tobytes())
            state = self.states.get(sequence) or sequence.allocation.state
            assert state, "every sequence of a recurrent model has a state"
            tables += state.packed
        return tables

    def add_chunk(self, sequence: Sequence, start: int, tokens: list[int]) -> None:
        self.sequences.append(sequence)
        self.starts.append(start)
        self.counts.append(len(tokens))
        self.tokens += tokens

    def draw_after_chunk(self, sequence: GeneratingSequence) -> None:
        """From the last row of the chunk that was added last."""
        self.drawing.append(LogitsRow(sequence, len(self.starts) - 1, self.starts[-1] + self.counts[-1] - 1))
