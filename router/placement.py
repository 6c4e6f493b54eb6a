"""Load scores, the choice of workers for a request, and the choice of requests to move. Pure functions."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass

from batonserve.engine.cache.layout import CacheLayout
from batonserve.messages import Donor, Role, WorkerReport
from batonserve.router.registry import Member

HORIZON = 256
"""Few requests run to their `max_tokens`, so no more than this many of a request's future tokens are counted."""
_READ_COST = 0.25
"""Of a token's KV that is read from a prefill worker, against computing it. It counts the second copy's room too."""


def tokens_ahead(to_prefill: int, to_generate: int) -> int:
    return to_prefill + min(to_generate, HORIZON)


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
    donor: Donor | None
    """It has cached more of the prompt than the worker that is to compute it."""
    prompt_ms: float = 0.0
    """Of the work, what computing the known tokens takes."""

    @property
    def shares(self) -> list[Share]:
        return [self.decode, self.prefill] if self.prefill else [self.decode]


@dataclass(frozen=True)
class Policy:
    cache: CacheLayout
    min_remote_tokens: int
    min_load_score: float


@dataclass(frozen=True)
class Needs:
    avoid: Collection[str] = ()
    """Workers that get no share, but may lend their cache."""
    weights: str | None = None
    """The model fingerprint that the workers must have."""
    numerics: str | None = None
    """The numerics fingerprint that they should have."""
    undivided: bool = False
    room: bool = False
    """Only a decode worker will do, with a seat and blocks to spare once those that wait there have theirs."""


def place(members: Iterable[Member], known: int, to_generate: int, policy: Policy, needs: Needs) -> Placement | None:
    """Choose for a request with `known` tokens. With no decode worker left, a prefill worker does the whole job."""

    def missing(member: Member) -> int:
        return known - 1 - member.cached_blocks * policy.cache.block_size

    def cost(member: Member, weight: float = 1.0) -> tuple[float, int]:  # idle workers take turns
        return member.load + weight * missing(member) * member.report.token_ms, member.claims_made

    def has_room(report: WorkerReport) -> bool:
        blocks = policy.cache.decoding_blocks(known + 1)
        promised = report.running + report.waiting * max(report.blocks_held / max(report.running, 1), blocks)
        spare, seated = report.blocks_total - report.blocks_held - promised, report.running + report.waiting
        return report.role == "decode" and seated < report.seats and spare > blocks

    members = [m for m in members if m.report.state == "ready" and needs.weights in (None, m.report.model_fingerprint)]
    usable = [m for m in members if m.report.id not in needs.avoid and (not needs.room or has_room(m.report))]
    usable = [member for member in usable if member.report.numerics_fingerprint == needs.numerics] or usable
    sources = [member for member in usable if member.report.role == "prefill"]
    if not (decoders := [member for member in usable if member.report.role == "decode"]):
        decoders, sources = sources, []
    if not decoders:
        return None
    if needs.undivided:
        sources = []
    decoder = min(decoders, key=lambda member: cost(member, _READ_COST if sources else 1.0))
    report = decoder.report
    sources = [member for member in sources if _arithmetic(member) == _arithmetic(decoder)]
    richest = min((member for member in members if _arithmetic(member) == _arithmetic(decoder)), key=missing)
    source = None
    if sources and missing(richest) >= policy.min_remote_tokens:
        source = min(sources, key=cost)
    donor = None
    if missing(richest) < missing(source or decoder):
        donor = Donor(richest.report.address, richest.cached_blocks * policy.cache.block_size)
    return Placement(
        Share(decoder, tokens_ahead(1 if source else 1 + missing(decoder), to_generate) * report.token_ms),
        Share(source, missing(source) * source.report.token_ms) if source else None,
        donor,
        missing(source or decoder) * (source or decoder).report.token_ms,
    )


def choose_moves(
    members: list[Member], stalled: Iterable[tuple[str, Placement]], policy: Policy
) -> list[tuple[str, Role]]:
    """Which of the `stalled` attempts, taken in order, should leave which queue for a worker that has none."""
    loads = {member.report.id: member.load for member in members}
    queued = {member.report.id: member.report.waiting for member in members}
    idle = [member for member in members if not member.report.waiting and member.report.state == "ready"]
    moves: list[tuple[str, Role]] = []
    for attempt, placement in stalled:
        for share in reversed(placement.shares):
            source = share.member.report
            if not queued.get(source.id) or loads[source.id] <= policy.min_load_score:
                continue
            kind = source.role, source.model_fingerprint
            alike = (m.report.id for m in idle if (m.report.role, m.report.model_fingerprint) == kind)
            target = min(alike, key=loads.__getitem__, default=None)
            if target and 2 * loads[target] < loads[source.id] - share.cost_ms:  # a move must at least halve the wait
                loads[target] += share.cost_ms
                loads[source.id] -= share.cost_ms
                queued[source.id] -= 1
                moves.append((attempt, "prefill" if share is placement.prefill else "decode"))
                break
    return moves


def is_exact(members: Iterable[Member]) -> bool:
    """Whether it makes no difference which of these workers computes a token."""
    members = list(members)
    return all(member.report.exact for member in members) and len(set(map(_arithmetic, members))) <= 1


def _arithmetic(member: Member) -> tuple[str, str]:
    return member.report.model_fingerprint, member.report.numerics_fingerprint
