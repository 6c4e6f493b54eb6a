"""What the first rank of a worker has every rank do with its part of the disk cache."""

from collections.abc import Iterable
from typing import NamedTuple

import msgspec


class Entry(NamedTuple):
    """A block, or a snapshot's bundle. It is one file on each rank."""

    key: bytes
    blocks: list[int]
    """Of the pool."""
    used_ns: int = 0


def blocks_of(entries: Iterable[Entry]) -> list[int]:
    return [block for entry in entries for block in entry.blocks]


class _Order(msgspec.Struct, tag=True):
    pass


class Load(_Order):
    """Read into the pool. It ends in time even if the disk hangs, and then nothing more is written to the blocks."""

    namespace: bytes
    entries: list[Entry]
    grace: float
    seconds: float
    """It stops once it is behind a pace at which it would take so long, by more than the `grace`."""
    is_trial: bool = False
    """Then the files are only read and checked, to time the disk. An entry's blocks only tell its size."""


class Stage(_Order):
    """Mark the entries' files as used, and copy the blocks of those that have none into a buffer."""

    buffer: int
    namespace: bytes
    entries: list[Entry]


class Commit(_Order):
    """Write what the buffer was last given."""

    buffer: int
    spoiled: list[bytes]
    """But for these keys, whose blocks were evicted before the copy had ended."""


class Erase(_Order):
    """Delete every file. A file's name does not tell whose it is, so other models' go too."""


Order = Load | Stage | Commit | Erase


class Outcome(msgspec.Struct):
    failed: list[bytes] = []
    """The keys that were not read, or not written."""
    nbytes: int = 0
    late: bool = False

    def __add__(self, other: "Outcome") -> "Outcome":
        return Outcome(list({*self.failed, *other.failed}), self.nbytes + other.nbytes, self.late or other.late)
