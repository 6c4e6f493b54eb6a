"""How long the disk takes to read blocks, by its last reads. It is fast until it has been measured."""

import math

STALE_SECONDS = 10
"""A disk that was too slow is measured again after this long."""
_DECAY = 0.5


class ReadSpeed:
    """Reads go in rounds of a block for each thread, so a short one takes longer for each block than a long one."""

    def __init__(self, threads: int) -> None:
        self._threads = threads
        self._seconds = 0.0
        self._rounds = 0.0
        self._pace = 0.0
        self._measured_at = -math.inf

    def seconds(self, blocks: int) -> float:
        return math.ceil(blocks / self._threads) * self._pace if blocks else 0.0

    def is_stale(self, now: float) -> bool:
        return now - self._measured_at >= STALE_SECONDS

    def measured(self, blocks: int, seconds: float, now: float) -> None:
        kept = 0.0 if self.is_stale(now) else _DECAY
        self._seconds = kept * self._seconds + seconds
        self._rounds = kept * self._rounds + math.ceil(blocks / self._threads)
        self._pace = self._seconds / self._rounds if self._rounds else math.inf
        self._measured_at = now

    def gave_up(self, blocks: int, seconds: float, now: float) -> None:
        """After only so many blocks, or none. How fast the disk was before no longer counts."""
        self._measured_at = -math.inf
        self.measured(blocks, seconds, now)
