"""Decides which prefixes move to a peer's cache, so that no worker loses one while another has room or far older ones.

A source's copy is spare once it has been handed over, so by itself a prefill worker would cache nothing. A worker whose
cache is full therefore proposes the prefixes that it is about to lose, after each handoff and each request. Only those
of requests that ended on it are proposed, and each once, so nothing moves back and forth.
"""

import math
from collections import deque
from dataclasses import dataclass
from typing import Generic, TypeVar

from batonserve.engine.cache.copies import shared_blocks
from batonserve.engine.scheduler import Scheduler

Prefix = TypeVar("Prefix")

_BUFFER = 16
"""A worker spills until one block in so many is free or spare, for what comes before its next spill has ended."""
_PASSING_STATES = 3
"""A request takes so many for a while, and then frees most: its own, and snapshots. So that room is not to spare."""
_MUCH_OLDER = 2
"""Caches whose ages are within this factor would gain less from a spill than its second copy costs meanwhile."""
_KEPT_CLEAR = 4
"""A spill leaves one block in so many to the requests that come while it lasts."""
_TRIAL = 16
"""Where spills have been of no use, one proposed block in so many is still taken. A block that is, earns so many."""
_MOST_REMEMBERED = 16
"""Prefixes share blocks, so their tokens could outnumber the pool's by far. So many times those are remembered."""


def lacks_room(scheduler: Scheduler) -> bool:
    """Whether the next step may want more blocks than there are. A spill's source then takes its own back."""
    cache = scheduler.cache
    wanted = len(scheduler.running) * len(cache.layout.groups)
    if scheduler.waiting and scheduler.free_seats:
        wanted += cache.layout.most_blocks(len(scheduler.waiting.first.tokens))
    return wanted > cache.pool.available


def has_room(scheduler: Scheduler, blocks: int) -> bool:
    """Whether a spill's reader may hold so many blocks. It cannot take them back while they are being written."""
    if scheduler.free_seats <= len(scheduler.filling) + len(scheduler.restoring) + 1:
        return False
    cache = scheduler.cache
    left = cache.pool.available - blocks - cache.pool.total // _KEPT_CLEAR
    for sequence in scheduler.waiting:
        left -= cache.layout.most_blocks(len(sequence.tokens))
        if left < 0:
            break
    return left >= 0


@dataclass(frozen=True, slots=True)
class _Finished(Generic[Prefix]):
    prefix: Prefix
    time: float
    last_key: bytes
    length: int
    """In blocks."""
    own_blocks: int
    """That no other prompt shared."""


class SpillPolicy(Generic[Prefix]):
    """One worker's decisions. A `Prefix` is whatever its caller needs to propose one.

    Spills are of use only if prefixes are asked for at about the age at which they are lost. So hits on old blocks
    earn the *allowance* that a reader spends. With roomy caches, or prompts that never return, it soon runs out.
    """

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._cache = cache = scheduler.cache
        self._tiers = (cache.pool, cache.swap_pool)
        self._buffer = cache.pool.total // _BUFFER + _PASSING_STATES * cache.layout.blocks_a_state
        self._finished = deque[_Finished[Prefix]]()
        self._remembered = 0  # the sum of their lengths
        self._most_allowance = cache.pool.total + cache.swap_pool.total
        self._allowance: float = self._most_allowance
        self._old_hits = 0

    def set_time(self, now: float) -> None:
        """Call this before each step, and after."""
        for tier in self._tiers:
            tier.now = now

    def age(self, blocks: int = 0) -> float:
        """Since the last use of what the cache will soon lose, if it takes so many blocks. Infinite with room."""
        return max(tier.age(blocks + self._buffer) for tier in self._tiers)

    # The source's

    def finished(self, prefix: Prefix, keys: list[bytes]) -> None:
        """A request has ended here, and left the blocks with these keys."""
        cache = self._cache
        while self._finished and not self._is_unused(self._finished[0]):
            self._take_oldest()
        if keys and self._remembered < _MOST_REMEMBERED * cache.pool.total:
            size = cache.layout.block_size
            own_blocks = cache.layout.blocks_between(shared_blocks(cache, keys) * size, len(keys) * size)
            self._finished.append(_Finished(prefix, cache.pool.now, keys[-1], len(keys), own_blocks))
            self._remembered += len(keys)

    def proposals(self, room: int) -> list[Prefix]:
        """For a peer that may have room for so many blocks. A recent prefix stays: its next turn is near."""
        pool = self._cache.pool
        wanted = min(room, self._buffer + 1 - pool.disposable) if self.age() < math.inf else 0
        old_since = pool.now - pool.age(self._buffer) / 2
        chosen = []
        while wanted > 0 and self._finished and self._finished[0].time <= old_since:
            oldest = self._take_oldest()
            if self._is_unused(oldest):
                chosen.append(oldest.prefix)
                wanted -= oldest.own_blocks
        return chosen

    def _take_oldest(self) -> _Finished[Prefix]:
        self._remembered -= self._finished[0].length
        return self._finished.popleft()

    def _is_unused(self, finished: _Finished[Prefix]) -> bool:
        """Whether it is still here, and no later turn has gone on from it or borrowed it."""
        pool = self._cache.pool
        return pool.keeps(finished.last_key) and not pool.leads_elsewhere(finished.last_key, None)

    # The reader's

    def accepts(self, blocks: int, their_age: float) -> bool:
        """Whether to read so many blocks from a cache of that age. It is 0 for a snapshot whose blocks are here."""
        old_age = (their_age or self.age()) / 2
        for tier in self._tiers:
            tier.old_age = old_age
        if self.age(blocks) <= their_age * _MUCH_OLDER or not has_room(self._scheduler, blocks):
            return False
        old_hits = sum(tier.old_hits for tier in self._tiers)
        earned = (old_hits - self._old_hits) * _TRIAL + blocks / _TRIAL
        self._old_hits = old_hits
        self._allowance = min(self._allowance + earned, self._most_allowance)
        if self._allowance < blocks:
            return False
        self._allowance -= blocks
        return True
