"""Seeded synthetic traces, whose rate of requests has bursts, waves or steps.

A pattern gives the requests a second at each time. To mix patterns, add them: `lambda t: day(t) + spikes(t)`.
"""

import itertools
import json
import math
import random
from collections.abc import Callable, Sequence
from pathlib import Path

from batonserve.bench.workloads.traces import Arrival

Pattern = Callable[[float], float]


def steps(*levels: tuple[float, float]) -> Pattern:
    """Each level is the second from which it holds, and its rate. They are in order."""
    return lambda seconds: next((rate for since, rate in reversed(levels) if since <= seconds), 0.0)


def wave(low: float, high: float, period: float, peak_at: float = 0.0) -> Pattern:
    return lambda seconds: low + (high - low) * (1 + math.cos(math.tau * (seconds - peak_at) / period)) / 2


def bursts(rate: float, length: float, every: float, seed: int = 0) -> Pattern:
    """One burst of `length` seconds in each stretch of `every`, at a random time, and nothing between them."""

    def pattern(seconds: float) -> float:
        stretch, within = divmod(seconds, every)
        begins = random.Random(f"{seed} {stretch:.0f}").uniform(0, every - length)
        return rate if begins <= within < begins + length else 0.0

    return pattern


def draw(pattern: Pattern, seconds: int, prompt: int, output: int, seed: int = 0, spread: float = 0.5) -> list[Arrival]:
    """Poisson arrivals. Lengths are log-normal around these means, and `spread` is their logarithms' deviation."""
    pick = random.Random(seed)

    def length(mean: int) -> int:
        return max(round(mean * pick.lognormvariate(-(spread**2) / 2, spread)), 1)

    arrivals = []
    for second in range(seconds):
        rate = pattern(second)
        if rate > 0:
            offsets = itertools.accumulate(pick.expovariate(rate) for _ in itertools.count())
            for offset in itertools.takewhile(lambda offset: offset < 1, offsets):
                arrivals.append(Arrival(length(prompt), length(output), second + offset))
    return arrivals


def write_trace(arrivals: Sequence[Arrival], path: str | Path) -> None:
    """As Mooncake's JSON lines, for `baton plan` and `baton bench serve`."""
    with open(path, "w", encoding="utf-8") as file:
        for arrival in arrivals:
            row = {"timestamp": 1e3 * arrival.seconds, "input_length": arrival.prompt, "output_length": arrival.output}
            file.write(json.dumps(row | {"hash_ids": arrival.prefixes}) + "\n")
