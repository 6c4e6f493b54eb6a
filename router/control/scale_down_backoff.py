"""The sizes that a pool shrank to and soon had to leave. A load that comes in waves would tempt it at each trough."""

from dataclasses import dataclass

_SOON = 4
"""In downscale delays: growth within so long shows that a shrinking was a mistake."""
_KEPT = 20
"""In downscale delays: how long a mistake is remembered."""
_LOWER = 0.75
"""Of the need that misled it. Below that, the load has really changed."""


@dataclass(frozen=True)
class _ScaleDown:
    time: float
    size: int
    need: float


@dataclass(frozen=True)
class _Backoff:
    """A size is avoided until a time, while the need is above a level."""

    until: float
    above_need: float


class ScaleDownBackoff:
    def __init__(self) -> None:
        self._last: _ScaleDown | None = None
        self._backoffs: dict[int, _Backoff] = {}  # by size

    def shrank(self, now: float, size: int, need: float) -> None:
        self._last = _ScaleDown(now, size, need)

    def grew(self, now: float, delay: float) -> None:
        last = self._last
        self._last = None
        if last and now - last.time < _SOON * delay:
            self._backoffs[last.size] = _Backoff(now + _KEPT * delay, _LOWER * last.need)

    def floor(self, now: float, need: float) -> int:
        """The least size that is above all those to avoid."""
        avoided = [size for size, each in self._backoffs.items() if now < each.until and need > each.above_need]
        return max(avoided) + 1 if avoided else 0
