"""What the kernels read to change a row of logits before its draw: a mask of allowed tokens, and sparse entries."""

from dataclasses import dataclass

from batonserve.kernels.tensor import Tensor

# The words of an edit. MASK is -1 where every token is allowed.
ROW, MASK, FIRST_ENTRY, ENTRIES = range(4)
EDIT_WORDS = 4

# The words of an entry: a token, and two floats. Its logit is divided by PENALTY if positive and else multiplied, and
# then SHIFT is added.
TOKEN, PENALTY, SHIFT = range(3)
ENTRY_WORDS = 3


@dataclass(frozen=True)
class Edits:
    table: Tensor
    """[rows, EDIT_WORDS]"""
    masks: Tensor
    """[any, vocabulary / 32], with a set bit for each allowed token."""
    entries: Tensor
    """[any, ENTRY_WORDS]. A row names a token at most once."""
    filters: Tensor | None = None
    """[leading rows, FILTER_WORDS]. Those rows are then changed as `filters.py` describes."""
