"""What a layer keeps of the tokens before the one that it computes."""

from dataclasses import dataclass

from batonserve.kernels.recurrence import StateShape


@dataclass(frozen=True)
class CacheSpec:
    """It is all that the cache knows of a layer. What a prefix hit needs, and what a handoff moves, follow from it."""

    history: int | None = None
    """The earlier positions whose entries a token reads. None is all of them."""
    state: StateShape | None = None
    """A recurrent layer keeps this instead of any token's entries."""

    @classmethod
    def for_window(cls, window: int) -> "CacheSpec":
        """A sliding window counts the token itself. 0 is none."""
        return cls(window - 1) if window else FULL

    def oldest_needed(self, position: int) -> int:
        return 0 if self.history is None else max(position - self.history, 0)


FULL = CacheSpec()
