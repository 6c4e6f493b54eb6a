"""The sizes that a pool shrank to and soon had to leave. A load that comes in waves would tempt it at each trough."""

_SOON, _KEPT = 4, 20
"""In downscale delays: how soon growth shows that a shrinking was a mistake, and how long that is remembered."""
_LOWER = 0.75
"""Of the need that misled it. Below that, the load has really changed."""


class Regrets:
    def __init__(self) -> None:
        self._last: tuple[float, int, float] | None = None  # when it shrank, to what size, and at what need
        self._sizes: dict[int, tuple[float, float]] = {}  # until when each is avoided, and above what need

    def shrank(self, now: float, size: int, need: float) -> None:
        self._last = now, size, need

    def grew(self, now: float, delay: float) -> None:
        if self._last:
            (time, size, need), self._last = self._last, None
            if now - time < _SOON * delay:
                self._sizes[size] = now + _KEPT * delay, _LOWER * need

    def floor(self, now: float, need: float) -> int:
        return max((size + 1 for size, (end, low) in self._sizes.items() if now < end and need > low), default=0)
