"""What the kernels read to change a row of logits before its draw: a mask of allowed tokens, and sparse entries."""

from dataclasses import dataclass

from batonserve.kernels.tensor import Tensor

# The words of an edit. MASK is -1 where every token is allowed; REPETITION is a float.
ROW, MASK, FIRST_ENTRY, ENTRIES, REPETITION = range(5)
EDIT_WORDS = 8

REPEATED = 1 << 24
"""Added to an entry's token if the repetition penalty applies to it."""


@dataclass(frozen=True)
class Edits:
    table: Tensor
    """[rows, EDIT_WORDS]"""
    masks: Tensor
    """[any, vocabulary / 32], with a set bit for each allowed token."""
    entries: Tensor
    """Pairs of words: a token, and the float to add to its logit. A row names a token at most once."""
    shapes: Tensor | None = None
    """[leading rows, SHAPE_WORDS]. Those rows are then changed as `shapes.py` describes."""
