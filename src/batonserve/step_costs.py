"""How long a worker's steps take. Workers learn it, placement and the autoscaler read it, and a profile stores it."""

import bisect
import functools
import itertools
import math
from typing import NamedTuple

import msgspec


class Work(NamedTuple):
    """What a step computes."""

    rows: float = 0
    keys: float = 0
    """That its decoding rows read: the sum of their contexts."""
    pairs: float = 0
    """Of a query and a key, in its chunks of prompts."""

    def with_chunk(self, start: float, tokens: float) -> "Work":
        return Work(self.rows + tokens, self.keys, self.pairs + tokens * (start + tokens / 2))


class StepCosts(msgspec.Struct, frozen=True, dict=True):
    """In seconds. A step costs what its rows do, and then so much for each key and each pair.

    Rows follow a curve, since the first hide behind the reading of the weights, and in a mixture add experts to read.
    """

    rows: tuple[int, ...]
    """At least two, rising. Between them the curve is straight, and beyond them it goes on so."""
    seconds: tuple[float, ...]
    """Of a step with so many rows."""
    key: float
    pair: float

    def of(self, work: Work) -> float:
        rows, keys, pairs = work
        return self._curve(rows) + self.key * keys + self.pair * pairs if rows else 0.0

    def chunk_within(self, seconds: float, beside: Work, start: float, most: float) -> float:
        """How many tokens of a prompt, from `start` and up to `most`, can join a step that is to take no longer."""
        rows, keys, pairs = beside
        pair = self.pair
        for_rows = seconds - self.key * keys - pair * pairs
        for end, base, slope in self._lines:
            tokens = min(end - rows, most)
            if tokens <= 0:
                continue
            left = for_rows - base - slope * rows
            each = slope + pair * start
            if tokens * (each + pair * tokens / 2) > left:
                return 2 * left / (each + math.sqrt(each * each + 2 * pair * left)) if left > 0 else 0.0
            if tokens == most:
                break
        return most

    def prompt_seconds(self, start: int, end: int, step_rows: int) -> float:
        """For the tokens between two positions, alone on a worker."""
        whole, rest = divmod(end - start, step_rows)
        seconds = self.pair * (end * end - start * start) / 2
        if whole:
            seconds += whole * self._curve(step_rows)
        return seconds + self._curve(rest) if rest else seconds

    def prompt_seconds_beside(self, streams: Work, start: int, end: int, step_rows: int, step_seconds: float) -> float:
        """The same in steps that also decode, and take at most `step_seconds`. Infinite if those have no room."""
        tokens = end - start
        most = min(tokens, step_rows - streams.rows)
        chunk = self.chunk_within(step_seconds, streams, (start + end - most) / 2, most) if most > 0 else 0.0
        if chunk < 1:
            return math.inf if tokens else 0.0
        step = self._curve(streams.rows + chunk) + self.key * streams.keys
        return tokens / chunk * step + self.pair * (end * end - start * start) / 2

    def waste(self, streams: Work, start: int, step_rows: int, step_seconds: float) -> float:
        """Of a step that a prompt fills up to `step_seconds`, the share that its rows would not cost in full steps."""
        rows = streams.rows + self.chunk_within(step_seconds, streams, start, max(step_rows - streams.rows, 0))
        if rows < 1:
            return 1.0
        return (self._curve(rows) - rows * self._curve(step_rows) / step_rows) / step_seconds

    def _curve(self, rows: float) -> float:
        _, base, slope = self._lines[bisect.bisect_left(self.rows, rows, 1, len(self.rows) - 1) - 1]
        return base + slope * rows

    @functools.cached_property
    def _lines(self) -> list[tuple[float, float, float]]:
        """For each piece of the curve: the rows at which it ends, its seconds at no rows, and its slope."""
        lines = []
        for (rows, seconds), (end, later) in itertools.pairwise(zip(self.rows, self.seconds, strict=True)):
            slope = (later - seconds) / (end - rows)
            lines.append((end if end < self.rows[-1] else math.inf, seconds - slope * rows, slope))
        return lines
