"""The queue of sequences that hold no blocks: by API key, priority, deadline and arrival, but so that none starves."""

import bisect
import itertools
import math
from collections.abc import Container, Iterator
from operator import attrgetter

from batonserve.engine.sequence import Order, Sequence

MOST_OVERTAKES = 64
"""Once so many in a row have passed the longest waiter, it is promoted."""
by_order = attrgetter("order")
"""Among one key's sequences."""


class WaitingQueue:
    def __init__(self) -> None:
        self.served: dict[str, float] = {}
        """How far each API key is ahead of the one that has been served least."""
        self._by_key: dict[str, list[Sequence]] = {}
        self._by_age: dict[Sequence, None] = {}
        self._arrivals = itertools.count()
        self._overtakes = 0

    def __len__(self) -> int:
        return len(self._by_age)

    def __iter__(self) -> Iterator[Sequence]:
        return itertools.chain.from_iterable(self._by_key.values())

    @property
    def first(self) -> Sequence:
        return min(self.heads(1), key=self.place)

    def first_but(self, passed: Container[Sequence]) -> Sequence | None:
        heads = (next((each for each in ordered if each not in passed), None) for ordered in self._by_key.values())
        return min(filter(None, heads), key=self.place, default=None)

    def heads(self, count: int) -> list[Sequence]:
        """The first so many of each key."""
        return [sequence for ordered in self._by_key.values() for sequence in ordered[:count]]

    def place(self, sequence: Sequence) -> tuple[float, Order]:
        """The lowest is served first. It need not be waiting."""
        if sequence.is_background:
            return math.inf, sequence.order
        return -math.inf if sequence.is_promoted else self.served.get(sequence.owner.key, 0.0), sequence.order

    def add(self, sequence: Sequence) -> None:
        """An answer that is under way goes before any that is not. So does KV that only has to be read."""
        due = -math.inf if sequence.is_under_way or sequence.offered else sequence.due
        sequence.order = sequence.priority, not sequence.has_turn, due, next(self._arrivals)
        self.put_back(sequence)

    def reorder(self, sequence: Sequence) -> None:
        """After its `due` or its turn has changed, or its KV has been read. It need not be waiting."""
        waits = sequence in self._by_age
        if waits:
            self._unlist(sequence)
        priority, _, _, arrival = sequence.order
        due = -math.inf if sequence.is_under_way else sequence.due
        sequence.order = priority, not sequence.has_turn, due, arrival
        if waits:
            self.put_back(sequence)

    def promote(self, sequence: Sequence) -> None:
        """It goes before every key and priority, and stays there if it is preempted."""
        self.discard(sequence)
        sequence.order = -math.inf, *sequence.order[1:]
        self.put_back(sequence)

    def demote(self, sequence: Sequence) -> None:
        """Undo any promotion of one that is not waiting."""
        sequence.order = sequence.priority, *sequence.order[1:]

    def put_back(self, sequence: Sequence) -> None:
        bisect.insort(self._by_key.setdefault(sequence.owner.key, []), sequence, key=by_order)
        self._by_age[sequence] = None

    def discard(self, sequence: Sequence) -> None:
        if sequence in self._by_age:
            self._unlist(sequence)
            del self._by_age[sequence]

    def take(self, first: Sequence, passed: Container[Sequence]) -> None:
        """It starts. Those that are `passed` wait of their own accord, and so are not overtaken."""
        eldest = next((each for each in self._by_age if not (each.is_background or each in passed)), first)
        self.discard(first)
        self._overtakes = 0 if first is eldest else self._overtakes + 1
        if self._overtakes >= MOST_OVERTAKES:
            self._overtakes = -1  # its own start is no overtake
            self.promote(eldest)

    def _unlist(self, sequence: Sequence) -> None:
        ordered = self._by_key[sequence.owner.key]
        del ordered[bisect.bisect_left(ordered, sequence.order, key=by_order)]
        if not ordered:
            del self._by_key[sequence.owner.key]
