"""One sequence's part of the cache. Only the `KVCacheManager` changes it."""

from __future__ import annotations

from array import array
from dataclasses import dataclass, field

NO_BLOCK = -1


@dataclass(slots=True)
class BlockTable:
    blocks: array[int]
    """By position. Those before `first` have left a window, and are `NO_BLOCK`."""
    first: int
    cached: int
    """Up to here, the blocks came from the prefix cache when the sequence started."""
    published: int
    """Up to here, they have been offered to it."""

    @classmethod
    def starting_at(cls, first: int, blocks: list[int]) -> BlockTable:
        return cls(array("i", [NO_BLOCK] * first + blocks), first, first, first)

    @property
    def held(self) -> array[int]:
        return self.blocks[self.first :]


@dataclass(slots=True)
class Allocation:
    tables: list[BlockTable] = field(default_factory=list)
    """One for each cache group, while the sequence holds blocks."""
    start: int = 0
    """The position from which it was to go on, when it got them."""
    capacity: int = 0
    """The tokens for which every table has room."""
    next_boundary: int = 0
    """The length at which its next block is full."""
    restores: list[tuple[int, int]] = field(default_factory=list)
    """Its blocks that are yet to be copied from the swap space, each with its slot there."""
    keys: list[bytes] = field(default_factory=list)
    """Of its full blocks, as far as they have been needed. They outlast a preemption."""
