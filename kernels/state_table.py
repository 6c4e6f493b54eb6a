"""What a step tells a recurrent layer about a sequence's state. It has the place of the sequence's block table.

    snapshot position | own blocks | source blocks | snapshot blocks

A state is a fixed number of the pool's blocks, whose bytes only the layer's kernels understand. They go on from the
state in the source blocks, or from nothing at position 0, and leave the result in the sequence's own. The two lists
differ only in a step that starts from a snapshot, which is never written again.

A snapshot is the state before the token at its position. That is a multiple of the block size, from the position of
the sequence's first row to the one after its last, and never after a drafted row. 0 asks for none.

A sequence's drafted tokens are decoding rows that follow its first, with the same table. After such a step its own
blocks can go on from after any of those rows, so a rejected draft leaves no trace.
"""

from array import array
from collections.abc import Sequence

SNAPSHOT_POSITION, OWN_AT = 0, 1
MOST_DRAFTED = 8
"""Tokens of one sequence in one step."""


def state_table_words(blocks: int) -> int:
    return OWN_AT + 3 * blocks


def pack_state_table(
    own: Sequence[int], source: Sequence[int] = (), snapshot: Sequence[int] = (), snapshot_position: int = 0
) -> bytes:
    return array("i", [snapshot_position, *own, *(source or own), *(snapshot or own)]).tobytes()
