"""The kernels that lead a head from a verification to its drafts, and from each draft to the next, without the host.

A *pass* drafts one token for each of some sequences, in a batch of decoding rows. The host packs that batch once, for
the furthest position that each row can reach. These kernels then put in its real tokens and positions. A row keeps
its number of key segments, and repeats its last in place of those that it has not reached.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from batonserve.kernels.batch import Batch, Draws
from batonserve.kernels.tensor import Tensor

# The words of a sequence's plan. The first three are of its first row that draws in the model's step.
PLAN_WORDS = 5
PLACE, ROW, POSITION, SEGMENTS, NEXT_DRAFT = range(PLAN_WORDS)
"""SEGMENTS is 0 for padding. NEXT_DRAFT is the row of the drafts that its next token goes to."""
NO_GUESS = -1


@dataclass(frozen=True)
class Pass:
    plans: Tensor
    batch: Batch
    draws: Draws
    """Its `rows` are those whose states the pass goes on from."""


class DraftingKernels(ABC):
    @abstractmethod
    def accept(self, results: Tensor, guesses: Tensor, first: Pass) -> None:
        """Start each sequence from the last of its rows that counts, and the token that this row drew.

        `guesses` has the drafted token that each row of the `results` was computed for. That is `NO_GUESS` for a
        sequence's first row, and for the one after the last of all.
        """

    @abstractmethod
    def advance(self, drawn: Tensor, drafts: Tensor, ended: Pass) -> None:
        """Keep the tokens that a pass has `drawn`, and make it the next pass. Both tensors have rows of results."""

    @abstractmethod
    def spread(self, logits: Tensor, columns: Tensor, out: Tensor) -> None:
        """`out = logits[:, columns]`, but -inf where the column is negative."""
