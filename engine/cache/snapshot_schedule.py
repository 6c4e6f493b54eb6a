"""Where a sequence takes snapshots of its recurrent state. They lie at the ends of blocks, and a step takes one.

Its prompt has one near the end, for the next turn, and one where it parts from earlier prompts, for the next that
shares as much. Its answer has one after every block, since nobody knows where it will end.
"""

import sys
from dataclasses import dataclass, field

NEVER = sys.maxsize
_TEMPLATE_TOKENS = 8
"""A chat template may spell so many of a prompt's last tokens otherwise in the next turn, as with `<think>`."""
_BLOCKS_BETWEEN_MILESTONES = 4


@dataclass(slots=True)
class SnapshotSchedule:
    block_size: int
    in_prompt: list[int] = field(default_factory=list)
    """The positions that are still to come, in order."""
    in_answer: int = NEVER
    """The next."""

    @classmethod
    def of(cls, block_size: int, start: int, shared: int, known: int, generates: bool) -> "SnapshotSchedule":
        """For a sequence that goes on from `start`, and has `shared` of its `known` tokens in common with others."""
        positions = {tokens - tokens % block_size for tokens in (shared, known - _TEMPLATE_TOKENS)}
        in_prompt = sorted(position for position in positions if position > start)
        last = max([start, *in_prompt])
        return cls(block_size, in_prompt, last - last % block_size + block_size if generates else NEVER)

    @property
    def next_position(self) -> int:
        return self.in_prompt[0] if self.in_prompt else self.in_answer

    def chunk_end(self, end: int) -> int:
        """A chunk stops at a second position, whose snapshot the next step takes before its first row."""
        return min(end, self.in_prompt[1]) if len(self.in_prompt) > 1 else end

    def pop(self, start: int, end: int) -> int:
        """The position for a step from `start` to `end`, or 0 for none."""
        if self.in_prompt:
            return self.in_prompt.pop(0) if self.in_prompt[0] <= end else 0
        position = max(self.in_answer, start + -start % self.block_size)  # accepted drafts pass over some
        if position > end:
            self.in_answer = position
            return 0
        self.in_answer = position + self.block_size
        return position

    def is_milestone(self, position: int) -> bool:
        """An answer keeps one of these behind its latest snapshot, which a stop string may have put past its end."""
        return position % (_BLOCKS_BETWEEN_MILESTONES * self.block_size) == 0

    def most_drafted(self, known: int) -> int:
        """No snapshot can follow a drafted row, so a draft ends at the next milestone."""
        if self.in_answer == NEVER:
            return NEVER
        spacing = _BLOCKS_BETWEEN_MILESTONES * self.block_size
        return spacing - known % spacing
