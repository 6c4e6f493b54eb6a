"""How fast a worker's reads from each of its sources have been."""

from dataclasses import dataclass

from batonserve.kvtransfer import Receipt

_MEMORY_SECONDS = 60
"""A link that was slow is tried again after this long."""
_FADE = 0.75
"""What is left of the earlier handoffs' weight after each new one."""


@dataclass(frozen=True)
class _Reads:
    transport: str
    nbytes: float
    seconds: float
    time: float


class LinkSpeeds:
    """Handoffs count by their bytes. A small one is mostly latency, and alone would make its link seem slow."""

    def __init__(self) -> None:
        self._reads: dict[str, _Reads] = {}

    @property
    def sources(self) -> list[str]:
        return list(self._reads)

    def note(self, source: str, receipts: list[Receipt], now: float) -> None:
        nbytes: float = sum(receipt.nbytes for receipt in receipts)
        seconds = sum(receipt.seconds for receipt in receipts)
        if before := self._recent(source, now):
            nbytes += _FADE * before.nbytes
            seconds += _FADE * before.seconds
        self._reads[source] = _Reads(receipts[-1].transport, nbytes, seconds, now)

    def forget(self, source: str) -> None:
        self._reads.pop(source, None)

    def transport(self, source: str) -> str | None:
        return self._reads[source].transport if source in self._reads else None

    def seconds_for(self, source: str, nbytes: int, now: float) -> float:
        """A link is fast until it is measured."""
        reads = self._recent(source, now)
        return nbytes * reads.seconds / reads.nbytes if reads else 0.0

    def _recent(self, source: str, now: float) -> _Reads | None:
        reads = self._reads.get(source)
        return reads if reads and now - reads.time < _MEMORY_SECONDS else None
