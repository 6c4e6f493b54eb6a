"""The queue of sequences that hold no blocks: by priority and then by arrival, but so that none starves."""

import bisect
import itertools
import math
from collections.abc import Iterator
from operator import attrgetter

from batonserve.engine.sequence import Sequence

MOST_OVERTAKES = 64
"""Once so many in a row have passed the longest waiter, it goes before every priority, and stays there if preempted."""
by_order = attrgetter("order")


class WaitingQueue:
    def __init__(self) -> None:
        self._ordered: list[Sequence] = []
        self._by_age: dict[Sequence, None] = {}
        self._arrivals = itertools.count()
        self._overtakes = 0

    def __len__(self) -> int:
        return len(self._ordered)

    def __iter__(self) -> Iterator[Sequence]:
        return iter(self._ordered)

    @property
    def first(self) -> Sequence:
        return self._ordered[0]

    def add(self, sequence: Sequence) -> None:
        """An answer that is under way counts as older than any that is not, as it would after a preemption."""
        sequence.order = sequence.priority, next(self._arrivals) - 2**62 * sequence.is_under_way
        self.put_back(sequence)

    def put_back(self, sequence: Sequence) -> None:
        bisect.insort(self._ordered, sequence, key=by_order)
        self._by_age[sequence] = None

    def discard(self, sequence: Sequence) -> None:
        if sequence in self._by_age:
            del self._ordered[bisect.bisect_left(self._ordered, sequence.order, key=by_order)]
            del self._by_age[sequence]

    def pop(self) -> Sequence:
        first = self.first
        eldest = next(iter(self._by_age))
        self.discard(first)
        self._overtakes = 0 if first is eldest else self._overtakes + 1
        if self._overtakes >= MOST_OVERTAKES:
            self.discard(eldest)
            eldest.order = -math.inf, eldest.order[1]
            self._overtakes = -1  # its own start is no overtake
            self.put_back(eldest)
        return first
