"""Proposes prefixes to peers, and borrows those that peers propose. A proposal awaits no answer."""

import math
from array import array
from dataclasses import dataclass

from msgspec.structs import replace

from batonserve.decode.handoff import Handoff, Link, Phase
from batonserve.decode.imports import Imports
from batonserve.engine.cache.copies import can_move, prompt_snapshot
from batonserve.engine.cache.spill_policy import SpillPolicy
from batonserve.engine.sequence import GeneratingSequence, KVSequence, Sequence
from batonserve.messages import Prefill, Spill


@dataclass(frozen=True, slots=True)
class _Prefix:
    loan: Prefill
    """Without its tokens, which take a tenth of the memory when packed."""
    tokens: "array[int]"
    earlier: int
    """As in `Spill`."""


class Spills:
    def __init__(self, link: Link, imports: Imports) -> None:
        self._link = link
        self._cache = link.scheduler.cache
        self._imports = imports
        self._policy = SpillPolicy[_Prefix](link.scheduler)
        self._turn = 0
        self._following: dict[Handoff, Prefill] = {}  # the loan to ask for once this one has ended

    def finished(self, sequence: Sequence, now: float) -> None:
        """Remember its prefix. A peer that gets no requests has room too, so each known one is tried in its turn."""
        if not (isinstance(sequence, GeneratingSequence) and can_move(self._cache.layout, sequence.reusable)):
            return
        if not sequence.uses_cache:
            return
        loan = self._imports.spill_request(sequence)
        earlier = prompt_snapshot(self._cache, sequence.prompt_length)
        prefix = _Prefix(replace(loan, tokens=[]), array("i", loan.tokens), earlier)
        self._policy.finished(prefix, sequence.allocation.keys)
        if peers := self._imports.quick_sources(sequence.reusable, now):
            self._turn += 1
            self._propose(peers[self._turn % len(peers)], self._cache.layout.decoding_blocks(sequence.reusable))

    def hand_on_snapshot(self, reader: str, sequence: Sequence) -> None:
        """The reader has the rest of this prefix. With the snapshot too, it lets this worker drop all of it."""
        if self._policy.age() < math.inf:
            self._link.post(reader, Spill(self._imports.spill_request(sequence), self._link.address, age=0.0))

    def proposed(self, spill: Spill, now: float) -> None:
        loan = spill.loan
        if not self._imports.may_borrow(loan, spill.address, now):
            return
        blocks = self._cache.layout.blocks_between(self._cache.cached_tokens(KVSequence.of(loan)), len(loan.tokens))
        if not self._policy.accepts(blocks, spill.age):
            return
        if not spill.earlier:
            self._imports.take_spill(loan, spill.address, now)
            return
        first = replace(loan, attempt=f"{loan.attempt}/earlier", tokens=loan.tokens[: spill.earlier])
        if handoff := self._imports.take_spill(first, spill.address, now):
            self._following[handoff] = loan

    def advance(self, now: float) -> None:
        self._policy.set_time(now)
        for source, blocks in self._imports.take_relieved():
            self._propose(source, blocks)
        for handoff in [handoff for handoff in self._following if handoff.phase is Phase.ENDED]:
            self._imports.take_spill(self._following.pop(handoff), handoff.source, now)

    def _propose(self, peer: str, blocks: int) -> None:
        for prefix in self._policy.proposals(blocks):
            loan = replace(prefix.loan, tokens=prefix.tokens.tolist())
            self._link.post(peer, Spill(loan, self._link.address, self._policy.age(), prefix.earlier))
