"""Decides where a sequence's KV comes from: a prefill worker, a peer's cache, or this engine."""

from collections.abc import Callable
from dataclasses import dataclass

from msgspec.structs import replace

from batonserve.decode.handoff import Handoff, Kind, Link, Phase
from batonserve.engine.sequence import GeneratingSequence, Sequence
from batonserve.messages import Donor, Offer, Prefill, Refused, Released

_LOAN_SECONDS = 0.002
"""What a loan's messages are taken to cost."""
_LEAST_PATIENCE = 2.0
_LAST_READ_SECONDS = 60
"""A link that was slow is tried again after this long."""


@dataclass(frozen=True)
class _LastRead:
    """How the last handoff from a worker went."""

    transport: str
    seconds_per_byte: float
    time: float


class Imports:
    def __init__(
        self, link: Link, fingerprint: Callable[[], dict[str, str]], min_remote_tokens: int, token_ms: float
    ) -> None:
        """`fingerprint` gives what a source must match."""
        self.handoffs: dict[str, Handoff] = {}
        self.bytes_received = 0
        self.seconds_waited = 0.0
        self.migrated = 0
        self._fingerprint = fingerprint
        self._link = link
        self._min_remote_tokens = min_remote_tokens
        self._token_seconds = token_ms / 1e3
        self._last_reads: dict[str, _LastRead] = {}

    @property
    def deadline(self) -> float | None:
        return min((h.deadline for h in self.handoffs.values() if h.deadline is not None), default=None)

    def unscheduled(self) -> list[Handoff]:
        """Those that wait for a first offer. The scheduler has not seen their sequences yet."""
        return [handoff for handoff in self.handoffs.values() if handoff.phase is Phase.ASKED]

    def admit(self, sequence: Sequence, now: float, donor: Donor | None, prefill: str | None = None) -> None:
        link = self._link
        sequence.stats.arrived = now
        scoring = isinstance(sequence, GeneratingSequence) and sequence.is_scoring
        if scoring or not sequence.reusable or sequence.id in self.handoffs or not (prefill or donor):
            return link.scheduler.add(sequence)
        cached = link.scheduler.cache.cached_tokens(sequence)
        asked = self._request(sequence)
        if prefill and sequence.reusable - cached >= self._min_remote_tokens:
            asked = replace(asked, donor=donor, by_layers=not self._is_instant(prefill), images=sequence.images)
            handoff = Handoff(link, sequence, Kind.PREFILL, prefill, now, link.patience)
        elif donor and donor.attempt:
            asked = replace(asked, cached_only=True, takes=donor.attempt)
            handoff = Handoff(link, sequence, Kind.MIGRATION, donor.address, now, link.patience, donor.tokens)
        elif donor and (saved := self._saving(cached, donor, now)) > 0:
            asked = replace(asked, cached_only=True)
            patience = min(max(saved, _LEAST_PATIENCE), link.patience)
            handoff = Handoff(link, sequence, Kind.LOAN, donor.address, now, patience, donor.tokens)
        else:
            return link.scheduler.add(sequence)
        self.handoffs[sequence.id] = handoff
        link.post(handoff.source, asked)

    def answer(self, message: Offer | Released | Refused, now: float) -> None:
        """Take in what a source said. It may be late, about a handoff that is over."""
        if not (handoff := self.handoffs.get(message.attempt)):
            return
        if isinstance(message, Refused):
            handoff.give_up(message.reason)
        elif isinstance(message, Released):
            handoff.released(message, now)
        else:
            handoff.offered(message, now)

    def abandon(self, source: str) -> None:
        self._last_reads.pop(source, None)
        for handoff in self.handoffs.values():
            if handoff.source == source:
                handoff.give_up("it has gone")

    def advance(self, now: float) -> bool:
        """True if a handoff ended."""
        for handoff in self.handoffs.values():
            handoff.advance(now)
        ended = [attempt for attempt, handoff in self.handoffs.items() if handoff.phase is Phase.ENDED]
        for handoff in map(self.handoffs.pop, ended):
            if nbytes := sum(receipt.nbytes for receipt in handoff.receipts):
                self.bytes_received += nbytes
                self.migrated += handoff.kind is Kind.MIGRATION
                self.seconds_waited += handoff.waited
                pace = sum(receipt.seconds for receipt in handoff.receipts) / nbytes
                self._last_reads[handoff.source] = _LastRead(handoff.receipts[-1].transport, pace, now)
        return bool(ended)

    def _request(self, sequence: Sequence) -> Prefill:
        """A peer that only lends needs the images' digests, and not their files."""
        return Prefill(
            sequence.id,
            sequence.tokens[: sequence.reusable],
            self._fingerprint(),
            sequence.cache_salt,
            sequence.priority,
            images=tuple(replace(image, file=b"") for image in sequence.images),
            adapter=sequence.adapter,
            shared=sequence.shared,
            next_token=sequence.tokens[min(sequence.reusable, len(sequence.tokens) - 1)],
        )

    def _saving(self, cached: int, donor: Donor, now: float) -> float:
        """Seconds gained by reading what the donor has instead of computing it. A link is fast until it is measured."""
        last_read = self._last_reads.get(donor.address)
        pace = last_read.seconds_per_byte if last_read and now - last_read.time < _LAST_READ_SECONDS else 0.0
        layout = self._link.scheduler.cache.layout
        lacking = layout.blocks_for(max(donor.tokens - cached, 0))
        blocks = sum(min(len(layout.live_blocks(group, donor.tokens)), lacking) for group in range(len(layout.groups)))
        pool = self._link.endpoint.layout
        reading = pace * (blocks + layout.blocks_a_state) * pool.layers * pool.block_bytes
        return max(donor.tokens - cached, 0) * self._token_seconds - reading - _LOAN_SECONDS

    def _is_instant(self, source: str) -> bool:
        """CUDA IPC moves a step's KV in less time than the source would lose by reporting its layers."""
        endpoint, last_read = self._link.endpoint, self._last_reads.get(source)
        transport = last_read.transport if last_read else next(iter(endpoint.transports))
        return transport == "cuda-ipc" and not endpoint.options.max_rate
