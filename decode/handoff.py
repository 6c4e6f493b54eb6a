"""The reader's side of one handoff.

    ASKED ──first offer──▶ QUEUED ──blocks reserved──▶ READING ──all read──▶ CONFIRMING ──pin held──▶ done

Each offer tells of more KV, which is read while the source computes the rest. Every way out but the last leaves the
sequence to compute its own KV, which gives the same bits.
"""

import enum
import itertools
import logging
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass

from batonserve.engine.scheduler import Scheduler
from batonserve.engine.sequence import Sequence, State
from batonserve.kvtransfer import Endpoint, Receipt
from batonserve.kvtransfer.sharded import ShardedEndpoint
from batonserve.messages import Message, Offer, Release, Released, Spent

_tickets = itertools.count(1)
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Link:
    """What all of a worker's handoffs share."""

    scheduler: Scheduler
    endpoint: Endpoint | ShardedEndpoint
    post: Callable[[str, Message], None]
    wake: Callable[[], None]
    """Called from any thread when a read ends."""
    patience: float
    """Seconds to wait for each answer of the source."""


class Phase(enum.Enum):
    ASKED = enum.auto()
    QUEUED = enum.auto()
    READING = enum.auto()
    CONFIRMING = enum.auto()
    ENDED = enum.auto()


class Handoff:
    _offer: Offer

    def __init__(
        self,
        link: Link,
        sequence: Sequence,
        source: str,
        now: float,
        patience: float,
        loan: int,
        migration: bool = False,
    ) -> None:
        """`loan` is the tokens hoped for if the source only lends what it has cached, and else 0."""
        self.sequence = sequence
        self.source = source
        self.loan = loan
        self.migration = migration
        self.phase = Phase.ASKED
        self.deadline: float | None = now + patience
        self.receipts: list[Receipt] = []
        """Once it has succeeded."""
        self.waited = 0.0
        """Seconds from when all of the KV could be read until it could be used."""
        self._link = link
        self._patience = patience
        self._reads: list[Future[Receipt]] = []
        self._requested: list[int] = []  # for each layer, the blocks that are here or on their way
        self._complete_at: float | None = None
        self._lease, self._ticket = 0, next(_tickets)
        self._failed = self._released = False

    def offered(self, offer: Offer, now: float) -> None:
        sequence, scheduler = self.sequence, self._link.scheduler
        if self.phase is Phase.ASKED and sequence.state is not State.DONE:
            fits = 0 <= offer.length <= sequence.reusable and len(offer.blocks) == scheduler.blocks_for(offer.length)
            if not fits:
                self.give_up(f"it offered {len(offer.blocks)} blocks for {offer.length} tokens")
                return
            self._offer, self._lease, sequence.offered = offer, offer.lease, offer.length
            self.phase, self.deadline = Phase.QUEUED, None
            scheduler.add(sequence)
        elif self.phase in (Phase.QUEUED, Phase.READING):
            last = self._offer
            if (offer.pool, offer.lease, offer.blocks) != (last.pool, last.lease, last.blocks):
                self.give_up("its blocks changed")
            elif (offer.ready, offer.layers) > (last.ready, last.layers):
                self._offer = offer
                if self.phase is Phase.READING:
                    self._read_more(now)
            elif self.deadline is not None:  # nothing new, but the source is still at work
                self.deadline = now + self._patience

    def released(self, message: Released, now: float) -> None:
        if self.phase is not Phase.CONFIRMING or message.ticket != self._ticket:
            return
        if message.held:
            assert self._complete_at is not None
            self.receipts, self.waited = [read.result() for read in self._reads], now - self._complete_at
            self.sequence.reused = max(self.sequence.reused or 0, self._offer.cached_tokens)
            self.sequence.spent = Spent(self._offer.queued, 0.0, self.waited, self._offer.pool.name)
            self._link.scheduler.filled(self.sequence, valid=True)
            self.phase = Phase.ENDED
        else:
            self.give_up("its lease ended before the read did")

    def advance(self, now: float) -> None:
        sequence, link = self.sequence, self._link
        if self.phase is Phase.QUEUED and sequence.state is State.FILLING:
            self.phase, self._requested = Phase.READING, [sequence.published] * link.endpoint.layout.layers
            self._read_more(now)
        if self.deadline is not None and self.deadline <= now:
            self.give_up(f"it did not answer within {self._patience:g} s")
        if self.phase is Phase.READING:
            if sequence.state is State.DONE:
                self._release()  # the source can stop at once, since nothing read will be used
            # Even a cancelled read is waited for: until it ends, its blocks must not go to another sequence.
            if all(read.done() for read in self._reads):
                self._after_reads(now)
        elif self.phase is Phase.QUEUED:
            if sequence.state not in (State.WAITING, State.RESTORING):
                self._leave()  # it was cancelled, or the local cache has come to hold all that was offered
        elif self.phase is not Phase.ENDED and sequence.state is State.DONE:
            self._leave()

    def give_up(self, reason: str) -> None:
        if self.phase is Phase.ENDED or self._failed:
            return
        _log.warning("Computing KV here instead of taking it from %s: %s", self.source, reason)
        self._failed, self.deadline = True, None
        if self.phase is not Phase.READING:
            self._leave()

    def _read_more(self, now: float) -> None:
        offer, sequence, link = self._offer, self.sequence, self._link
        if self._failed or sequence.state is State.DONE:
            return
        if offer.ready < offer.length:
            self.deadline = now + self._patience
        else:
            self.deadline, self._complete_at = None, now

        def gap(layer: int) -> tuple[int, int]:
            """A block that is partly filled is read only when no more will be written to it."""
            tokens = max(offer.ready, offer.ahead if layer < offer.layers else 0)
            blocks = len(offer.blocks) if tokens >= offer.length else tokens // link.scheduler.block_size
            return self._requested[layer], blocks

        gaps = [(span, list(layers)) for span, layers in itertools.groupby(range(len(self._requested)), gap)]
        for (start, end), layers in gaps:
            if start < end:
                pairs = zip(sequence.blocks[start:end], offer.blocks[start:end], strict=True)
                self._reads.append(link.endpoint.read(offer.pool, pairs, range(layers[0], layers[-1] + 1)))
                self._reads[-1].add_done_callback(lambda _: link.wake())
                self._requested[layers[0] : layers[-1] + 1] = [end] * len(layers)

    def _after_reads(self, now: float) -> None:
        if error := next(filter(None, (read.exception() for read in self._reads)), None):
            self.give_up(str(error))
        if self._failed or self.sequence.state is State.DONE:
            self._leave()
        elif self._complete_at is not None:
            self._release()
            self.phase, self.deadline = Phase.CONFIRMING, now + self._link.patience

    def _release(self) -> None:
        if not self._released:
            self._released = True
            self._link.post(self.source, Release(self.sequence.id, self._lease, self._ticket))

    def _leave(self) -> None:
        sequence, scheduler = self.sequence, self._link.scheduler
        self._release()
        if sequence in scheduler.filling:
            scheduler.filled(sequence, valid=False)
        elif self.phase is Phase.ASKED and sequence.state is not State.DONE:
            scheduler.add(sequence)
        self.phase, self.deadline, sequence.offered = Phase.ENDED, None, 0
