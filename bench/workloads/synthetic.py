"""The named workloads of the benchmarks, and their random prompts."""

import re
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from batonserve.bench.workloads.traces import Arrival, read_trace
from batonserve.errors import BatonError
from batonserve.router.registry.prefix_index import PREFIX_TOKENS

_FIXED = {"single": "1x1024/256", "batch16": "16x1024/1024", "decode": "256x128/512", "prefill": "64x2048/1"}
_CHAT_REQUESTS = 512


@dataclass(frozen=True)
class Workload:
    name: str
    arrivals: list[Arrival]

    @property
    def lengths(self) -> list[tuple[int, int]]:
        return [(arrival.prompt, arrival.output) for arrival in self.arrivals]

    @property
    def warm_up(self) -> list[Arrival]:
        return [Arrival(arrival.prompt, min(arrival.output, 4)) for arrival in self.arrivals[:4]]

    @property
    def counts_input(self) -> bool:
        """A workload that only prefills is rated by its prompt tokens."""
        return all(arrival.output == 1 for arrival in self.arrivals)

    @property
    def counted_tokens(self) -> int:
        return sum(arrival.prompt if self.counts_input else arrival.output for arrival in self.arrivals)


def choose(names: list[str] | None, trace: Path | None) -> list[Workload]:
    if not names or names == ["all"]:
        names = [*_FIXED, "chat"] if trace else [*_FIXED]
        if not trace:
            print("Leaving out 'chat', which needs --trace.", file=sys.stderr)
    return [Workload(name, _arrivals(name, trace)) for name in names]


def draw_prompts(arrivals: list[Arrival], vocabulary: int, random: np.random.Generator) -> list[list[int]]:
    """Distinct, except where a trace says that they share a prefix."""
    salt = int(random.integers(2**63))

    def prompt(arrival: Arrival) -> list[int]:
        runs = [np.random.default_rng([salt, run]).integers(vocabulary, size=PREFIX_TOKENS) for run in arrival.prefixes]
        tokens: list[int] = np.concatenate([*runs, random.integers(vocabulary, size=arrival.prompt)]).tolist()
        return tokens[: arrival.prompt]

    return [prompt(arrival) for arrival in arrivals]


def _arrivals(name: str, trace: Path | None) -> list[Arrival]:
    if repeated := re.fullmatch(r"([1-9]\d{0,2})x([a-z]\w*)", name):
        return _arrivals(repeated[2], trace) * int(repeated[1])
    if name == "chat":
        if not trace:
            raise BatonError("The 'chat' workload needs --trace, the path of Azure's conversation trace.")
        return read_trace(trace, _CHAT_REQUESTS)
    if not (sizes := re.fullmatch(r"([1-9]\d{0,5})x([1-9]\d{0,6})/([1-9]\d{0,6})", _FIXED.get(name, name))):
        raise BatonError(
            f"Unknown workload {name!r}. Use {', '.join(_FIXED)}, chat, 10xchat, or sizes as in 8x512/128."
        )
    return [Arrival(int(sizes[2]), int(sizes[3]))] * int(sizes[1])
