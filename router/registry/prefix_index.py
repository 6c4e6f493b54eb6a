"""A worker's side of the prefix index: the changes of its cache, in numbered batches."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass

from batonserve.engine.cache.keys import is_snapshot_key

PREFIX_TOKENS = 512
"""What one hash id of a trace stands for."""
KEY_BYTES = 8
"""The index keeps this much of a block's key. It only guides placement, so a collision costs time and no more."""
BATCH = 2048


def snapshot_entry(key: bytes) -> bytes:
    """Under which the index has the snapshot that follows a block. `registry.lua` derives it in the same way."""
    return key[:KEY_BYTES][::-1]


@dataclass(frozen=True)
class Changes:
    number: int
    """Batch 0 replaces all that the index has of the worker. Any other is taken only after the one before it."""
    stored: list[bytes]
    evicted: list[bytes]


class PrefixFeed:
    def __init__(self) -> None:
        self._held: set[bytes] = set()
        self._untold: dict[bytes, None] = {}
        self._number = 0

    @property
    def behind(self) -> bool:
        return bool(self._untold)

    def note(self, changes: Mapping[bytes, bool]) -> None:
        """A key that comes and goes between two batches is in neither."""
        for whole, held in changes.items():
            key = snapshot_entry(whole) if is_snapshot_key(whole) else whole[:KEY_BYTES]
            if held != (key in self._held):
                self._held ^= {key}
                if self._untold.pop(key, True):
                    self._untold[key] = None

    def take(self) -> Changes:
        batch = Changes(self._number, [], [])
        for key in list(itertools.islice(self._untold, BATCH)):
            del self._untold[key]
            (batch.stored if key in self._held else batch.evicted).append(key)
        self._number += 1
        return batch

    def restart(self) -> None:
        """After a batch was refused, or may have been lost."""
        self._untold, self._number = dict.fromkeys(self._held), 0
