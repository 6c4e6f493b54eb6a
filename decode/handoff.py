"""The reader's side of one handoff.

    ASKED ──first offer──▶ QUEUED ──blocks reserved──▶ READING ──all read──▶ CONFIRMING ──pin held──▶ done

Each offer tells of more KV, which is read while the source computes the rest. Only live blocks are offered: of a
sliding window, those that the next token needs. A recurrent state changes with every token, so only the last offer has
it. Every way out but the last leaves the sequence to compute its own KV, which gives the same bits. A spill's sequence
computes nothing, and ends with its handoff.
"""

import enum
import itertools
import logging
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial

from batonserve.decode.background_read import BackgroundRead
from batonserve.engine.cache.copies import can_move, keep_as_snapshot, shared_blocks
from batonserve.engine.cache.spill_policy import has_room
from batonserve.engine.scheduler import Scheduler
from batonserve.engine.sequence import KVSequence, Sequence, State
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
    address: str
    """This worker's."""


class Phase(enum.Enum):
    ASKED = enum.auto()
    QUEUED = enum.auto()
    READING = enum.auto()
    ABANDONED = enum.auto()
    """Nothing read will be used, but until the reads end their blocks must not go to another sequence."""
    CONFIRMING = enum.auto()
    ENDED = enum.auto()


class Kind(enum.Enum):
    PREFILL = enum.auto()
    LOAN = enum.auto()
    """The source only lends what it has cached."""
    MIGRATION = enum.auto()
    SPILL = enum.auto()
    """A loan for the cache alone, which no request waits for."""


class Handoff:
    _offer: Offer

    def __init__(
        self,
        link: Link,
        sequence: Sequence,
        kind: Kind,
        source: str,
        now: float,
        patience: float,
        hoped: int = 0,
        takes_over: bool = True,
    ) -> None:
        """`hoped` is the tokens that the source is thought to have already.

        If it `takes_over` the prefix, the source's copy becomes spare.
        """
        self.sequence = sequence
        self.kind = kind
        self.source = source
        self.hoped = hoped
        self.takes_over = takes_over and can_move(link.scheduler.cache.layout, sequence.reusable)
        self.phase = Phase.ASKED
        self.deadline: float | None = now + patience
        self.receipts: list[Receipt] = []
        """Once it has succeeded."""
        self.waited = 0.0
        """Seconds from when all of the KV could be read until it could be used."""
        self._link = link
        self._layout = link.scheduler.cache.layout
        self._patience = patience
        self._background: list[BackgroundRead] = []
        self._reads: list[Future[Receipt]] = []
        self._requested: list[int] = []  # for each level of the pool, how far the tables' blocks have been asked for
        self._complete_at: float | None = None
        self._lease = 0
        self._ticket = next(_tickets)

    def offered(self, offer: Offer, now: float) -> None:
        if self.phase is Phase.ASKED and self.sequence.state is not State.DONE:
            self._take_first(offer)
        elif self.phase in (Phase.QUEUED, Phase.READING):
            self._take_later(offer, now)

    def released(self, message: Released, now: float) -> None:
        if self.phase is not Phase.CONFIRMING or message.ticket != self._ticket:
            return
        if not message.held:
            return self.give_up("its lease ended before the read did")
        assert self._complete_at is not None
        self.receipts = [read.result() for read in self._reads]
        self.waited = now - self._complete_at
        stats = self.sequence.stats
        stats.cached_tokens = max(stats.cached_tokens or 0, self._offer.cached_tokens)
        stats.spent = Spent(self._offer.queued, 0.0, self.waited, self._offer.pool.name)
        scheduler = self._link.scheduler
        scheduler.filled(self.sequence, valid=True)
        if self.kind is Kind.SPILL:
            keep_as_snapshot(scheduler.cache, self.sequence)
            scheduler.remove(self.sequence)
        self.phase = Phase.ENDED

    def expire(self, heard_until: float) -> None:
        """All that the source had said by that time has been taken in."""
        if self.deadline is not None and self.deadline <= heard_until:
            self.give_up(f"it did not answer within {self._patience:.3g} s")

    def advance(self, now: float) -> None:
        state = self.sequence.state
        if self.phase is Phase.QUEUED and state is State.FILLING:
            self.phase = Phase.READING
            self._requested = [0] * self._layout.depth
            self._read_more(now)
        if state is State.DONE:
            self._abandon()
        elif self.phase is Phase.QUEUED and state not in (State.WAITING, State.RESTORING):
            self._abandon(has_it=True)  # the local cache has come to hold all that was offered
        if self.phase is Phase.READING and self._reads_have_ended():
            self._after_reads(now)
        if self.phase is Phase.ABANDONED and self._reads_have_ended():
            self._end()

    def give_up(self, reason: str) -> None:
        if self.phase not in (Phase.ABANDONED, Phase.ENDED):
            if self.kind is not Kind.SPILL:
                _log.warning("Computing KV here instead of taking it from %s: %s", self.source, reason)
            self._abandon()

    def _take_first(self, offer: Offer) -> None:
        if not (0 <= offer.length <= self.sequence.reusable and self._names_its_blocks(offer)):
            return self.give_up(f"it offered {sum(map(len, offer.blocks))} blocks for {offer.length} tokens")
        self._offer = offer
        self._lease = offer.lease
        self.sequence.offered = offer.length
        self.phase = Phase.QUEUED
        self.deadline = None
        if self.kind is Kind.SPILL:
            self._start_spill(offer.length)
        else:
            self._link.scheduler.add(self.sequence)

    def _start_spill(self, length: int) -> None:
        assert isinstance(self.sequence, KVSequence)
        scheduler = self._link.scheduler
        del self.sequence.tokens[length:]
        is_whole = length > 0 and length % self._layout.block_size == 0
        if is_whole and has_room(scheduler, self._layout.decoding_blocks(length)):
            scheduler.start_at_once(self.sequence)
        else:
            self._abandon()

    def _take_later(self, offer: Offer, now: float) -> None:
        last = self._offer
        same_job = (offer.pool, offer.lease, offer.length) == (last.pool, last.lease, last.length)
        if not (same_job and self._names_its_blocks(offer) and all(map(_agree, offer.blocks, last.blocks))):
            self.give_up("its blocks changed")
        elif (offer.ready, offer.levels) > (last.ready, last.levels):
            self._offer = offer
            if self.phase is Phase.READING:
                self._read_more(now)
        elif self.deadline is not None:  # nothing new, but the source is still at work
            self.deadline = now + self._patience

    def _names_its_blocks(self, offer: Offer) -> bool:
        """All the live ones that it has written to, and no more than are live."""
        state_blocks = self._layout.blocks_a_state if 0 < offer.length <= offer.ready else 0
        if len(offer.blocks) != len(self._layout.groups) or len(offer.state) != state_blocks:
            return False
        written = self._layout.blocks_for(max(offer.ready, offer.ahead))
        spans = (self._layout.live_blocks(group, offer.length) for group in range(len(offer.blocks)))
        return all(
            written - live.start <= len(blocks) <= len(live) for live, blocks in zip(spans, offer.blocks, strict=True)
        )

    def _read_more(self, now: float) -> None:
        offer = self._offer
        if offer.ready < offer.length:
            self.deadline = now + self._patience
        else:
            self.deadline = None
            self._complete_at = now
        gaps = [(start, self._readable(level)) for level, start in enumerate(self._requested)]
        self._requested = [max(gap) for gap in gaps]
        first = 0
        for (start, end), alike in itertools.groupby(gaps):
            levels = range(first, first + len(list(alike)))
            first = levels.stop
            self._read(self._pairs(start, end), levels)
        if offer.state:
            ours = self._link.scheduler.cache.state_blocks(self.sequence)
            self._read(list(zip(ours, offer.state, strict=True)), range(self._layout.depth))

    def _read(self, pairs: list[tuple[int, int]], levels: range) -> None:
        if not pairs:
            return
        endpoint = self._link.endpoint
        start = partial(endpoint.read, self._offer.pool, layers=levels)
        if self.kind is Kind.SPILL:
            self._background.append(BackgroundRead(start, pairs, len(levels) * endpoint.layout.block_bytes))
            read = self._background[-1].whole
        else:
            read = start(pairs)
        read.add_done_callback(lambda _: self._link.wake())
        self._reads.append(read)

    def _readable(self, level: int) -> int:
        """How far along the tables. A block that is partly filled is read only when no more will be written to it."""
        offer = self._offer
        tokens = max(offer.ready, offer.ahead if level < offer.levels else 0)
        return self._layout.blocks_for(offer.length) if tokens >= offer.length else tokens // self._layout.block_size

    def _pairs(self, start: int, end: int) -> list[tuple[int, int]]:
        """Our block and the source's, for this part of every table, but for those that our own cache had."""
        pairs = []
        for table, theirs in zip(self.sequence.allocation.tables, self._offer.blocks, strict=True):
            for index in range(max(start, table.cached), end):
                pairs.append((table.blocks[index], theirs[index - table.first]))
        return pairs

    def _reads_have_ended(self) -> bool:
        return all(read.done() for read in self._reads)

    def _after_reads(self, now: float) -> None:
        errors = [error for read in self._reads if (error := read.exception())]
        if errors:
            self.give_up(str(errors[0]))
        elif self._complete_at is not None:
            self._release(has_it=True)
            self.phase = Phase.CONFIRMING
            self.deadline = now + self._link.patience

    def _release(self, has_it: bool) -> None:
        keys = self.sequence.allocation.keys  # there are none without a prefix cache
        spare_from = shared_blocks(self._link.scheduler.cache, keys) if has_it and self.takes_over and keys else None
        self._link.post(self.source, Release(self.sequence.id, self._lease, self._ticket, spare_from))

    def _abandon(self, has_it: bool = False) -> None:
        """The source can stop at once."""
        if self.phase in (Phase.ABANDONED, Phase.ENDED):
            return
        if self.phase is not Phase.CONFIRMING:
            self._release(has_it)
        for read in self._background:
            read.stop()
        if self.kind is Kind.SPILL:
            self._link.scheduler.remove(self.sequence)
        if self.phase is Phase.ASKED and self.sequence.state is not State.DONE:
            self._link.scheduler.add(self.sequence)
        self.phase = Phase.ABANDONED
        self.deadline = None
        if self._reads_have_ended():
            self._end()

    def _end(self) -> None:
        scheduler = self._link.scheduler
        if self.sequence in scheduler.filling:
            scheduler.filled(self.sequence, valid=False)
        else:
            scheduler.withdraw_offer(self.sequence)
        self.phase = Phase.ENDED


def _agree(one: list[int], other: list[int]) -> bool:
    """As far as both go. A window's later blocks are named only once the source has taken them."""
    common = min(len(one), len(other))
    return one[:common] == other[:common]
