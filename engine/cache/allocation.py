"""One sequence's part of the cache. Only this package changes it."""

from __future__ import annotations

from array import array
from dataclasses import dataclass, field
from typing import NamedTuple

from batonserve.engine.cache.snapshot_schedule import SnapshotSchedule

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
class StateTable:
    """A sequence's recurrent state. Its own, and each snapshot, is a bundle of the pool."""

    own: int
    packed: list[bytes]
    """For each state group, the table of a step that only updates its own."""
    schedule: SnapshotSchedule
    source: int | None = None
    """The snapshot that it starts from, until its first step. Till then its own holds nothing."""
    slot: int | None = None
    """The swap space's bundle that is yet to be copied into its own."""
    due: int = 0
    """A step that reaches this length may need another table than the `packed`."""
    snapshots: dict[int, bytes] = field(default_factory=dict)
    """The keys of those that it has put in the prefix cache, by position."""


class StateStep(NamedTuple):
    """A step's use of one sequence's snapshots. It holds them until it ends."""

    packed: list[bytes]
    source: int | None = None
    snapshot: int | None = None
    position: int = 0
    in_answer: bool = False


@dataclass(slots=True)
class Allocation:
    tables: list[BlockTable] = field(default_factory=list)
    """One for each cache group of attention layers, while the sequence holds blocks."""
    state: StateTable | None = None
    start: int = 0
    """The position from which it was to go on, when it got them."""
    capacity: int = 0
    """The tokens for which every table has room."""
    next_boundary: int = 0
    """The length at which its next block is full."""
    restores: list[tuple[int, int]] = field(default_factory=list)
    """Its blocks that are yet to be copied from the swap space, each with its slot there."""
    on_disk: frozenset[bytes] | None = None
    """While it waits, those of its keys that the disk is thought to have. None until they have been looked for."""
    loads: dict[bytes, list[int]] = field(default_factory=dict)
    """By key, its blocks that are yet to be read from the disk."""
    start_without_disk: int = 0
    """From where it would compute, if they were not."""
    used_ns: int = 0
    """The time with which its files are marked as used."""
    keys: list[bytes] = field(default_factory=list)
    """Of its full blocks, as far as they have been needed. They outlast a preemption."""

    @property
    def awaits_restore(self) -> bool:
        return bool(self.restores or self.loads or (self.state and self.state.slot is not None))


class Use(NamedTuple):
    """A sequence has put a block or a snapshot in the prefix cache, or found it there."""

    allocation: Allocation
    key: bytes
    depth: int
    """The blocks before it in its prefix."""
