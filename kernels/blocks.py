"""Block lists, and their copy in host memory. A pool is [layers, blocks, ...], and a pair is (to, from)."""

from collections.abc import Iterable, Sequence

import numpy as np

Pairs = Sequence[tuple[int, int]]


def runs(pairs: Iterable[tuple[int, int]]) -> list[list[int]]:
    """Join neighbours into [to, from, count]."""
    joined: list[list[int]] = []
    for to, origin in pairs:
        if joined and to - joined[-1][0] == origin - joined[-1][1] == joined[-1][2]:
            joined[-1][2] += 1
        else:
            joined.append([to, origin, 1])
    return joined


def copy_host_blocks(target: np.ndarray, source: np.ndarray, pairs: Pairs) -> None:
    for to, origin, count in runs(pairs):
        target[:, to : to + count] = source[:, origin : origin + count]
