"""What the kernels read to score a row that has been drawn from, where raw logprobs are not what is wanted.

A row of scores has the layout of a row of results, but for `NOT_FINITE`.
"""

import struct

# The words of a request. ROW is that of the logits, the draws and the results. With PROCESSED, the draw's temperature
# divides the logits, and the tokens that its filters drop get -inf. A greedy draw has neither. With NORMALIZED the
# values are logprobs, and else logits.
ROW, ALTERNATIVES, PROCESSED, NORMALIZED = range(4)
SCORE_WORDS = 4

BANNED_GAP = 1e19
"""A ban is finite. A logit that is this far below the greatest has one, and is reported as -inf."""

pack_score = struct.Struct("<4i").pack
