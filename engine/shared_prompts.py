"""Lets sequences with one prompt share its prefill: the first computes it, and the rest wait for the prefix cache."""

from batonserve.engine.cache.manager import KVCacheManager
from batonserve.engine.sequence import GeneratingSequence, Sequence, State
from batonserve.engine.waiting_queue import WaitingQueue


class SharedPrompts:
    def __init__(self, cache: KVCacheManager, waiting: WaitingQueue) -> None:
        self._cache = cache
        self._waiting = waiting
        self._computing: dict[bytes, Sequence] = {}  # by the key of the prompt's last full block

    def started(self, sequence: Sequence) -> None:
        key = self._key(sequence)
        if key and self._is_computing(sequence):
            self._computing[key] = sequence

    def drop_finished(self) -> None:
        self._computing = {key: sequence for key, sequence in self._computing.items() if self._is_computing(sequence)}

    def should_wait(self, sequence: Sequence) -> bool:
        """Only for one that is served before it anyway, so the wait ends a step after that one's prompt."""
        length = self._length(sequence)
        if not self._computing or sequence.offered or sequence.reusable < length:
            return False
        first = self._computing.get(self._key(sequence))
        if not first or self._waiting.place(first) > self._waiting.place(sequence):
            return False
        return self._cache.cached_tokens(sequence) < length

    def _is_computing(self, sequence: Sequence) -> bool:
        return sequence.state is State.RUNNING and sequence.settled < self._length(sequence)

    def _key(self, sequence: Sequence) -> bytes:
        """Empty if none of the prompt can be cached."""
        keys = self._cache.keys(sequence, self._length(sequence))
        return keys[-1] if keys else b""

    def _length(self, sequence: Sequence) -> int:
        """Of the prompt's full blocks that another could take from the cache."""
        tokens = max(sequence.prompt_length - 1, 0) if isinstance(sequence, GeneratingSequence) else sequence.reusable
        return tokens - tokens % self._cache.layout.block_size
