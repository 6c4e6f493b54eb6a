"""Asks that a request be moved to another worker, before the scheduler preempts one or all miss the gap objective."""

from collections.abc import Callable, Mapping

from batonserve.engine.scheduler import Scheduler
from batonserve.engine.sequence import GeneratingSequence, Sequence
from batonserve.engine.waiting_queue import by_order
from batonserve.messages import Message, Shed

SHED_SECONDS = 1.0
"""How long sequences that lack a block wait for a move. After one that came to nothing, none is asked for as long."""


class Shedding:
    def __init__(
        self,
        scheduler: Scheduler,
        requests: Mapping[str, tuple[str, Sequence]],
        post: Callable[[str, Message], None],
    ) -> None:
        """`requests` has the ingress and the sequence of each attempt, for as long as the worker does."""
        self.deadline: float | None = None
        self._scheduler = scheduler
        self._requests = requests
        self._post = post
        self._asked: str | None = None
        self._now = self._resting_until = 0.0

    @property
    def may_ask(self) -> bool:
        return not self._asked and self._now >= self._resting_until

    def refused(self, attempt: str) -> None:
        if attempt == self._asked:
            self.deadline = self._now

    def advance(self, now: float) -> bool:
        """True if the wait for a move has ended. A request's blocks stay pinned until its next worker has read them."""
        self._now = now
        if self.deadline is None:
            return False
        if self._asked in self._requests or self._scheduler.pinned:
            if now < self.deadline:
                return False
            self._resting_until = now + SHED_SECONDS
        self._asked = self.deadline = None
        return True

    def await_room(self) -> bool:
        """For the scheduler, before it preempts. True while a move has been asked for."""
        self.shed()
        return bool(self._asked)

    def shed(self) -> None:
        """Ask for the move of the last in the scheduler's order, unless one is under way or has just failed."""
        if self.may_ask:
            ours = (sequence for sequence in self._scheduler.running if isinstance(sequence, GeneratingSequence))
            if last := max(ours, key=by_order, default=None):
                self._asked = last.id
                self.deadline = self._now + SHED_SECONDS
                self._post(self._requests[last.id][0], Shed(last.id))
