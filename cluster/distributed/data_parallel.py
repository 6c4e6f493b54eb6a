"""Data parallelism. Each rank is a worker with requests of its own. They share the experts, so they step together.

They agree by votes, which the first rank counts. The result of a vote is the greatest of each of its numbers.
"""

import hashlib
import queue
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from batonserve.cluster.distributed.rendezvous import Rendezvous
from batonserve.engine.rank_group import RankGroup
from batonserve.errors import BatonError
from batonserve.kvtransfer.connection import Note
from batonserve.messages import Role

_CONSENT_SECONDS = 120


class _Vote(Note):
    topic: str
    numbers: list[int]


class _Result(Note):
    topic: str
    numbers: list[int]


class _Knock(Note):
    """Some rank has a step to take."""


class _Lead(Note):
    role: Role
    stopping: bool


class DataParallelGroup(RankGroup):
    def __init__(self, rendezvous: Rendezvous, rank: int, wake: Callable[[], None]) -> None:
        super().__init__(rendezvous.group, rendezvous.graphs, wake)
        self.awaited = False
        """Whether the others wait for this rank to take a step."""
        self._first, self._wires = rank == 0, rendezvous.wires
        self._lead: _Lead | None = None
        self._votes: dict[str, list[list[int]]] = defaultdict(list)
        self._results = {topic: queue.SimpleQueue[list[int] | None]() for topic in ("step", "load", "leave")}
        self._counting = threading.RLock()
        self._leaving = False
        self._loss: str | None = None
        for wire in self._wires:
            wire.listen(_Vote | _Result | _Knock | _Lead, self._hear, self._lose)

    def agree(self, rows: int, mixed: bool) -> tuple[int, bool]:
        most, any_mixed = self._vote("step", rows, int(mixed))
        return most, bool(any_mixed)

    def consent(self, order: str | None) -> bool:
        number = int.from_bytes(hashlib.sha256((order or "").encode()).digest()[:7])
        greatest, negated_least = self._vote("load", number, -number, seconds=_CONSENT_SECONDS)
        return order is not None and greatest == -negated_least

    @contextmanager
    def loading(self) -> Iterator[None]:
        """Every rank is told to load, and none may step until all have."""
        yield
        self._vote("load")

    def heed(self, role: Role, stopping: bool) -> tuple[Role, bool]:
        """The first rank's role and wish to stop, which are the whole parallel group's."""
        if self._first and self._lead != (lead := _Lead(role, stopping)):
            self._tell(lead)
        return (self._lead.role, self._lead.stopping or stopping) if self._lead else (role, stopping)

    def may_leave(self) -> bool:
        """For a rank that has drained. Until all have, they need its experts."""
        if not self._leaving:
            self._leaving = True
            self._cast(_Vote("leave", []))
        return not self._results["leave"].empty()

    def check(self) -> None:
        if self._loss and not (self._leaving and self.may_leave()):
            raise BatonError(self._loss)

    def close(self) -> None:
        for wire in self._wires:
            wire.close()

    def _vote(self, topic: str, *numbers: int, seconds: float | None = None) -> list[int]:
        self.check()
        self._cast(_Vote(topic, list(numbers)))
        with suppress(queue.Empty):
            if (result := self._results[topic].get(timeout=seconds)) is not None:
                return result
        raise BatonError(self._loss or f"The other ranks did not come to {topic}.")

    def _cast(self, vote: _Vote) -> None:
        self._hear(vote) if self._first else self._wires[0].send(vote)

    def _tell(self, note: _Result | _Knock | _Lead) -> None:
        with self._counting:
            for wire in self._wires:
                with suppress(OSError):  # its listener will tell of the loss
                    wire.send(note)
            self._hear(note)

    def _hear(self, note: _Vote | _Result | _Knock | _Lead) -> None:
        match note:
            case _Vote():
                with self._counting:
                    (votes := self._votes[note.topic]).append(note.numbers)
                    if len(votes) > len(self._wires):
                        self._tell(_Result(note.topic, list(map(max, zip(*self._votes.pop(note.topic), strict=True)))))
                    elif len(votes) == 1 and note.topic == "step":
                        self._tell(_Knock())
                return
            case _Result():
                self.awaited &= note.topic != "step"
                self._results[note.topic].put(note.numbers)
            case _Knock():
                self.awaited = True
            case _Lead():
                self._lead = note
        self._wake()

    def _lose(self, cause: str) -> None:
        self._loss = self._loss or f"A rank of the parallel group was lost: {cause}."
        for topic in ("step", "load"):
            self._results[topic].put(None)
        self.close()
        self._wake()
