"""The `shift` workload, whose load changes in size and in kind every ten minutes."""

import dataclasses
import itertools
from collections.abc import Iterator

from batonserve.bench.workloads.traces import Arrival
from batonserve.errors import BatonError

PHASE_SECONDS = 600
_PHASES = ({"azure": 20}, {"mooncake": 3}, {"azure": 5}, {"azure": 15, "mooncake": 2})  # each trace's speed
_LONGEST_PROMPT = 32768


def shift(azure: list[Arrival], mooncake: list[Arrival]) -> list[Arrival]:
    traces, rounds = {"azure": azure, "mooncake": mooncake}, itertools.count()
    arrivals = [
        arrival
        for phase, speeds in enumerate(_PHASES)
        for name, speed in speeds.items()
        for arrival in _replay(traces[name], speed, phase * PHASE_SECONDS, rounds)
    ]
    return sorted(arrivals, key=lambda arrival: arrival.seconds)


def _replay(trace: list[Arrival], speed: float, start: float, rounds: Iterator[int]) -> Iterator[Arrival]:
    """From its beginning, and round again if it ends. Each round has prefixes of its own."""
    if (length := trace[-1].seconds * len(trace) / max(len(trace) - 1, 1)) < 60:
        raise BatonError("Each trace of the shift workload must span at least a minute.")
    for lap in itertools.count():
        salt = next(rounds) << 48
        for arrival in trace:
            if (seconds := (lap * length + arrival.seconds) / speed) >= PHASE_SECONDS:
                return
            prompt, prefixes = min(arrival.prompt, _LONGEST_PROMPT), tuple(salt + run for run in arrival.prefixes)
            yield dataclasses.replace(arrival, prompt=prompt, seconds=start + seconds, prefixes=prefixes)
