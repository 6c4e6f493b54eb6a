"""Decides where a sequence's KV comes from: a prefill worker, a peer's cache, or this engine."""

import math
from collections.abc import Callable

from msgspec.structs import replace

from batonserve.decode.handoff import Handoff, Kind, Link, Phase
from batonserve.decode.link_speeds import LinkSpeeds
from batonserve.engine.sequence import GeneratingSequence, KVSequence, Sequence
from batonserve.messages import Donor, Offer, Prefill, Refused, Released

_LOAN_SECONDS = 0.002
"""What a loan's messages are taken to cost."""
_LEAST_PATIENCE = 2.0


class Imports:
    def __init__(
        self,
        link: Link,
        fingerprint: Callable[[], dict[str, str]],
        min_remote_tokens: int,
        prompt_seconds: Callable[[int, int], float],
    ) -> None:
        """`fingerprint` gives what a source must match. `prompt_seconds` is for computing between two positions."""
        self.handoffs: dict[str, Handoff] = {}
        self.bytes_received = 0
        self.seconds_waited = 0.0
        self.migrated = 0
        self._fingerprint = fingerprint
        self._link = link
        self._min_remote_tokens = min_remote_tokens
        self._prompt_seconds = prompt_seconds
        self._speeds = LinkSpeeds()
        self._relieved: list[tuple[str, int]] = []
        self._last_advance = -math.inf

    @property
    def deadline(self) -> float | None:
        return min((h.deadline for h in self.handoffs.values() if h.deadline is not None), default=None)

    def unscheduled(self) -> list[Handoff]:
        """Those whose requests wait for a first offer. The scheduler has not seen their sequences yet."""
        return [h for h in self.handoffs.values() if h.phase is Phase.ASKED and h.kind is not Kind.SPILL]

    def admit(self, sequence: Sequence, now: float, donor: Donor | None, prefill: str | None = None) -> None:
        link = self._link
        sequence.stats.arrived = now
        scoring = isinstance(sequence, GeneratingSequence) and sequence.is_scoring
        if scoring or not sequence.reusable or sequence.id in self.handoffs or not (prefill or donor):
            return link.scheduler.add(sequence)
        cached = link.scheduler.cache.cached_tokens(sequence)
        asked = self.request(sequence)
        if prefill and sequence.reusable - cached >= self._min_remote_tokens:
            donor = self._best_donor(donor, cached)
            asked = replace(asked, donor=donor, by_layers=not self._is_instant(prefill), images=sequence.images)
            asked.objectives = sequence.objectives and sequence.objectives.for_source()
            takes_over = self._is_quick(prefill, sequence.reusable, now)
            handoff = Handoff(link, sequence, Kind.PREFILL, prefill, now, link.patience, takes_over=takes_over)
        elif donor and donor.attempt:
            asked = replace(asked, cached_only=True, takes=donor.attempt)
            handoff = Handoff(link, sequence, Kind.MIGRATION, donor.address, now, link.patience, donor.tokens)
        elif donor and (saved := self._saving(cached, donor, now)) > 0:
            asked = replace(asked, cached_only=True)
            patience = min(max(saved, _LEAST_PATIENCE), link.patience)
            handoff = Handoff(link, sequence, Kind.LOAN, donor.address, now, patience, donor.tokens)
        else:
            if donor and donor.tokens <= cached:
                self._take_over(sequence, donor, now)
            return link.scheduler.add(sequence)
        self.handoffs[sequence.id] = handoff
        link.post(handoff.source, asked)

    def take_relieved(self) -> list[tuple[str, int]]:
        """The sources whose copies have become spare since the last call, each with the number of those blocks."""
        relieved = self._relieved
        self._relieved = []
        return relieved

    def quick_sources(self, tokens: int, now: float) -> list[str]:
        """Of the workers that it has read from, those from which it would borrow a prefix of this length."""
        return [source for source in self._speeds.sources if self._is_quick(source, tokens, now)]

    def may_borrow(self, asked: Prefill, source: str, now: float) -> bool:
        return asked.fingerprint == self._fingerprint() and self._is_quick(source, len(asked.tokens), now)

    def take_spill(self, asked: Prefill, source: str, now: float) -> Handoff | None:
        """Borrow a prefix for the cache alone."""
        link = self._link
        sequence = KVSequence.of(replace(asked, tokens=list(asked.tokens)))
        link.scheduler.cache.cached_tokens(sequence)
        if sequence.id in self.handoffs or not sequence.allocation.keys:  # a repeat, or there is no prefix cache
            return None
        self.handoffs[sequence.id] = handoff = Handoff(link, sequence, Kind.SPILL, source, now, link.patience)
        link.post(source, asked)
        return handoff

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
        self._speeds.forget(source)
        for handoff in self.handoffs.values():
            if handoff.source == source:
                handoff.give_up("it has gone")

    def give_up_all(self, reason: str) -> None:
        for handoff in self.handoffs.values():
            handoff.give_up(reason)

    def advance(self, now: float) -> bool:
        """True if a handoff ended. It is called before each step and after, and messages are read between steps.

        So a deadline counts only once the call before has seen it pass: the answer may have come during a long step.
        """
        for handoff in self.handoffs.values():
            handoff.expire(self._last_advance)
            handoff.advance(now)
        self._last_advance = now
        ended = [attempt for attempt, handoff in self.handoffs.items() if handoff.phase is Phase.ENDED]
        for handoff in map(self.handoffs.pop, ended):
            if nbytes := sum(receipt.nbytes for receipt in handoff.receipts):
                self.bytes_received += nbytes
                self.migrated += handoff.kind is Kind.MIGRATION
                self.seconds_waited += 0.0 if handoff.kind is Kind.SPILL else handoff.waited
                self._speeds.note(handoff.source, handoff.receipts, now)
                if handoff.takes_over and handoff.kind is not Kind.SPILL:
                    blocks = self._link.scheduler.cache.layout.decoding_blocks(len(handoff.sequence.tokens))
                    self._relieved.append((handoff.source, blocks))
        return bool(ended)

    def request(self, sequence: Sequence) -> Prefill:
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
            owner=sequence.owner,
            next_token=sequence.tokens[min(sequence.reusable, len(sequence.tokens) - 1)],
        )

    def spill_request(self, sequence: Sequence) -> Prefill:
        return replace(self.request(sequence), attempt=f"{sequence.id}/spill", cached_only=True, spill=True)

    def _take_over(self, sequence: Sequence, donor: Donor, now: float) -> None:
        """It goes on from a spare copy, of which the index knew nothing. A loan of no bytes makes the donor's spare.

        A `KVSequence` is on its way to a reader, which may be that donor.
        """
        if donor.address == self._link.address or isinstance(sequence, KVSequence):
            return
        if self._is_quick(donor.address, donor.tokens, now):
            self.take_spill(replace(self.spill_request(sequence), attempt=f"{sequence.id}/copy"), donor.address, now)

    def _best_donor(self, donor: Donor | None, cached: int) -> Donor | None:
        """The prefix index lags, so this worker may have more than the one that placement has named."""
        return Donor(self._link.address, cached) if cached > (donor.tokens if donor else 0) else donor

    def _saving(self, cached: int, donor: Donor, now: float) -> float:
        """Seconds gained by reading what the donor has instead of computing it."""
        if donor.tokens <= cached:
            return 0.0
        pool = self._link.endpoint.layout
        blocks = self._link.scheduler.cache.layout.blocks_between(cached, donor.tokens)
        reading = self._speeds.seconds_for(donor.address, blocks * pool.layers * pool.block_bytes, now)
        return self._prompt_seconds(cached, donor.tokens) - reading - _LOAN_SECONDS

    def _is_quick(self, source: str, tokens: int, now: float) -> bool:
        """Whether a prefix of this length would be borrowed over that link. If not, a copy there is of no use here."""
        return self._saving(0, Donor(source, tokens), now) > 0

    def _is_instant(self, source: str) -> bool:
        """CUDA IPC moves a step's KV in less time than the source would lose by reporting its layers."""
        endpoint = self._link.endpoint
        transport = self._speeds.transport(source) or next(iter(endpoint.transports))
        return transport == "cuda-ipc" and not endpoint.options.max_rate
