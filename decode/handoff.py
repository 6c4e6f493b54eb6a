"""The reader's side of one handoff.

    ASKED ──offer──▶ QUEUED ──blocks reserved──▶ READING ──read ended──▶ CONFIRMING ──pin held──▶ done

Every way out but the last leaves the sequence to compute its own KV, which gives the same bits.
"""

import enum
import logging
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass

from batonserve.engine.scheduler import Scheduler
from batonserve.engine.sequence import Sequence, State
from batonserve.kvtransfer.transport import Transport
from batonserve.messages import Message, Offer, Release

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Link:
    """What all of a worker's handoffs share."""

    scheduler: Scheduler
    transport: Transport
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
    _read: Future[int]

    def __init__(self, link: Link, sequence: Sequence, source: str, now: float) -> None:
        self.sequence = sequence
        self.source = source
        self.phase = Phase.ASKED
        self.deadline: float | None = now + link.patience
        self.bytes_received = 0
        self._link = link

    def offered(self, offer: Offer) -> None:
        if self.phase is not Phase.ASKED:
            return
        scheduler, length = self._link.scheduler, len(self.sequence.tokens) - 1
        if len(offer.blocks) != scheduler.blocks_for(length):
            self.give_up(f"it offered {len(offer.blocks)} blocks for {length} tokens")
            return
        self._offer, self.sequence.offered = offer, length
        self.phase, self.deadline = Phase.QUEUED, None
        scheduler.add(self.sequence)

    def released(self, held: bool) -> None:
        if self.phase is Phase.CONFIRMING and held:
            self.bytes_received = self._read.result()
            self.sequence.reused = max(self.sequence.reused or 0, self._offer.cached_tokens)
            self._link.scheduler.filled(self.sequence, valid=True)
            self.phase = Phase.ENDED
        elif self.phase is Phase.CONFIRMING:
            self.give_up("its lease ended before the read did")

    def advance(self, now: float) -> None:
        sequence, link = self.sequence, self._link
        if self.phase is Phase.QUEUED and sequence.state is State.FILLING:
            cached = sequence.computed // link.scheduler.block_size
            pairs = list(zip(sequence.blocks[cached:], self._offer.blocks[cached:], strict=False))
            self.phase, self._read = Phase.READING, link.transport.read(self._offer.pool, pairs)
            self._read.add_done_callback(lambda _: link.wake())
        if self.phase is Phase.READING:
            # Even a cancelled read is waited for: until it ends, its blocks must not go to another sequence.
            if self._read.done():
                link.post(self.source, Release(sequence.id))
                self.phase, self.deadline = Phase.CONFIRMING, now + link.patience
                if error := self._read.exception():
                    self.give_up(str(error))
        elif self.phase is Phase.QUEUED and sequence.state is not State.WAITING:
            self._leave()  # it was cancelled, or the local cache has come to hold all that was offered
        if self.phase in (Phase.ASKED, Phase.CONFIRMING):
            if sequence.state is State.DONE:
                self._leave()
            elif self.deadline is not None and self.deadline <= now:
                self.give_up(f"it did not answer within {link.patience:g} s")

    def give_up(self, reason: str) -> None:
        if self.phase in (Phase.ASKED, Phase.CONFIRMING):
            _log.warning("Computing KV here instead of taking it from %s: %s", self.source, reason)
            self._leave()

    def _leave(self) -> None:
        sequence, scheduler = self.sequence, self._link.scheduler
        if self.phase is Phase.CONFIRMING:
            scheduler.filled(sequence, valid=False)
        else:
            self._link.post(self.source, Release(sequence.id))
        if self.phase is Phase.ASKED and sequence.state is not State.DONE:
            scheduler.add(sequence)
        self.phase = Phase.ENDED
