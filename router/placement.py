"""Load scores, and the choice of workers for a request. Pure functions of a snapshot."""

from collections.abc import Iterable
from dataclasses import dataclass

from batonserve.router.registry import Member

_HORIZON = 256
"""Few requests run to their `max_tokens`, so no more than this many of a request's future tokens are counted."""


def tokens_ahead(to_prefill: int, to_generate: int) -> int:
    return to_prefill + min(to_generate, _HORIZON)


def load_score(tokens: int, token_ms: float, kv_pressure: float) -> float:
    """Estimated milliseconds of work ahead, up to five times that as the pool fills and preemption nears."""
    return tokens * token_ms * (1 + 4 * kv_pressure**4)


@dataclass(frozen=True)
class Share:
    """A worker's part of a request."""

    member: Member
    cost_ms: float


@dataclass(frozen=True)
class Placement:
    decode: Share
    prefill: Share | None

    @property
    def shares(self) -> list[Share]:
        return [self.decode, self.prefill] if self.prefill else [self.decode]


def place(members: Iterable[Member], known: int, to_generate: int, min_remote_tokens: int) -> Placement | None:
    """Choose for a request with `known` tokens. With no decode worker left, a prefill worker does the whole job."""
    members = list(members)
    decoders = [member for member in members if member.report.role == "decode"] or members
    if not decoders:
        return None
    decoder = min(decoders, key=_busyness)
    report = decoder.report
    sources = [
        m for m in members if m.report.role == "prefill" and m.report.model_fingerprint == report.model_fingerprint
    ]
    if not sources or report.role == "prefill" or known - 1 < min_remote_tokens:
        return Placement(Share(decoder, tokens_ahead(known, to_generate) * report.token_ms), None)
    source = min(sources, key=lambda m: (m.report.numerics_fingerprint != report.numerics_fingerprint, _busyness(m)))
    return Placement(
        Share(decoder, tokens_ahead(1, to_generate) * report.token_ms),
        Share(source, (known - 1) * source.report.token_ms),
    )


def is_exact(members: Iterable[Member]) -> bool:
    """Whether it makes no difference which of these workers computes a token."""
    reports = [member.report for member in members]
    return all(r.exact for r in reports) and len({(r.model_fingerprint, r.numerics_fingerprint) for r in reports}) <= 1


def _busyness(member: Member) -> tuple[float, int]:
    """Idle workers take turns."""
    return member.load, member.claims_made
