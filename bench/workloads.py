"""The named workloads of `baton bench engine`."""

import re
import sys
from dataclasses import dataclass
from pathlib import Path

from batonserve.bench.traces import read_lengths
from batonserve.errors import BatonError

_FIXED = {"single": "1x1024/256", "batch16": "16x1024/1024", "decode": "256x128/512", "prefill": "64x2048/1"}
_CHAT_REQUESTS = 512


@dataclass(frozen=True)
class Workload:
    name: str
    lengths: list[tuple[int, int]]
    """For each request, its prompt and output tokens."""

    @property
    def counts_input(self) -> bool:
        """A workload that only prefills is rated by its prompt tokens."""
        return all(output == 1 for _, output in self.lengths)

    @property
    def counted_tokens(self) -> int:
        return sum(pair[0 if self.counts_input else 1] for pair in self.lengths)


def choose(names: list[str] | None, trace: Path | None) -> list[Workload]:
    if not names or names == ["all"]:
        names = [*_FIXED, "chat"] if trace else [*_FIXED]
        if not trace:
            print("Leaving out 'chat', which needs --trace.", file=sys.stderr)
    return [_workload(name, trace) for name in names]


def _workload(name: str, trace: Path | None) -> Workload:
    if name == "chat":
        if not trace:
            raise BatonError("The 'chat' workload needs --trace, the path of Azure's conversation trace.")
        return Workload(name, read_lengths(trace, _CHAT_REQUESTS))
    if not (sizes := re.fullmatch(r"([1-9]\d{0,5})x([1-9]\d*)/([1-9]\d*)", _FIXED.get(name, name))):
        raise BatonError(f"Unknown workload {name!r}. Use {', '.join(_FIXED)}, chat, or a size such as 8x512/128.")
    return Workload(name, [(int(sizes[2]), int(sizes[3]))] * int(sizes[1]))
