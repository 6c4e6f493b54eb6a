"""How much later than expected a token may come. One late token makes its answer miss the gap objective."""

from collections import deque

ANSWER_STEPS = 256
"""Of a usual answer."""
_ANSWERS_KEPT = 16
_SHARE = 0.8


class Jitter:
    def __init__(self) -> None:
        self.seconds = 0.0
        """That the worst delay of most answers stays under. A rare stall does not count: no margin would cover it."""
        self._worst_of_each = deque([0.0], maxlen=_ANSWERS_KEPT)
        self._worst = 0.0
        self._steps = 0

    def add(self, delay: float, steps: int = 1) -> None:
        self._worst = max(self._worst, delay)
        self._steps += steps
        if self._steps >= ANSWER_STEPS:
            self._worst_of_each.append(self._worst)
            self.seconds = sorted(self._worst_of_each)[int(_SHARE * (len(self._worst_of_each) - 1))]
            self._worst = 0.0
            self._steps = 0
