"""Load scores, the choice of workers for a request, and the choice of requests to move. Pure functions."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass

from batonserve.engine.cache.layout import CacheLayout
from batonserve.messages import Donor, Role, WorkerReport
from batonserve.router.registry.interface import Member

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
    """Of the worker that the ingress sends it to, whatever that one's role."""
    prefill: Share | None
    donor: Donor | None
    """It has cached more of the prompt than the worker that is to compute it."""
    prompt_ms: float = 0.0
    """Of the work, what computing the known tokens takes."""
    pooling: bool = False
    """The request ends with its prompt, and so keeps no seat and no blocks for long."""
    shared: int = 0
    """As in `Resume`."""

    @property
    def shares(self) -> list[Share]:
        return [self.decode, self.prefill] if self.prefill else [self.decode]

    def worker_for(self, role: Role) -> str:
        share = self.prefill if role == "prefill" else self.decode
        assert share, "a request that is not divided has no prefill worker"
        return share.member.report.id


PlacementFilter = Callable[[Placement], bool]


def accept_any(_: Placement) -> bool:
    return True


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
    """One worker is to do both prefill and decode."""
    room: bool = False
    """Only a decode worker will do, with a seat and blocks to spare once those that wait there have theirs."""
    pooling: bool = False
    """It is all prompt, so one prefill worker is to do it, or a decode worker if there is none."""


def place(members: Iterable[Member], known: int, to_generate: int, policy: Policy, needs: Needs) -> Placement | None:
    """Choose for a request with `known` tokens. With no decode worker left, a prefill worker does the whole job."""

    def missing(member: Member) -> int:
        return known - 1 - member.cached_blocks * policy.cache.block_size

    def cost(member: Member, weight: float = 1.0) -> tuple[float, int]:  # idle workers take turns
        return member.load + weight * missing(member) * member.report.token_ms, member.claims_made

    ready = [member for member in members if _serves(member.report, needs.weights)]
    decoders, prefillers = _candidates(ready, known, policy, needs)
    if not decoders:
        return None
    weight = _READ_COST if prefillers else 1.0
    decoder = min(decoders, key=lambda member: cost(member, weight))

    # KV passes only between workers that compute the same bits.
    arithmetic = _arithmetic(decoder)
    prefillers = [member for member in prefillers if _arithmetic(member) == arithmetic]
    best_cached = min((member for member in ready if _arithmetic(member) == arithmetic), key=missing)

    prefill = None
    prompt_worker = decoder
    decoder_prompt_tokens = 1 + missing(decoder)
    if prefillers and missing(best_cached) >= policy.min_remote_tokens:
        prompt_worker = min(prefillers, key=cost)
        prefill = Share(prompt_worker, missing(prompt_worker) * prompt_worker.report.token_ms)
        decoder_prompt_tokens = 1
    decode = Share(decoder, tokens_ahead(decoder_prompt_tokens, to_generate) * decoder.report.token_ms)

    donor = None
    if missing(best_cached) < missing(prompt_worker):
        donor = Donor(best_cached.report.address, best_cached.cached_blocks * policy.cache.block_size)
    seen_blocks = max(member.seen_blocks for member in ready)
    shared = seen_blocks * policy.cache.block_size if seen_blocks > best_cached.cached_blocks else 0
    prompt_ms = missing(prompt_worker) * prompt_worker.report.token_ms
    return Placement(decode, prefill, donor, prompt_ms, needs.pooling, shared)


def _serves(report: WorkerReport, weights: str | None) -> bool:
    return report.state == "ready" and weights in (None, report.model_fingerprint)


def _candidates(ready: list[Member], known: int, policy: Policy, needs: Needs) -> tuple[list[Member], list[Member]]:
    """The workers that may decode a request, and those that may prefill it for them."""
    usable = [member for member in ready if member.report.id not in needs.avoid]
    if needs.room:
        blocks = policy.cache.decoding_blocks(known + 1)
        usable = [member for member in usable if _has_room(member.report, blocks)]
    same_numerics = [member for member in usable if member.report.numerics_fingerprint == needs.numerics]
    usable = same_numerics or usable
    decoders = [member for member in usable if member.report.role == "decode"]
    prefillers = [member for member in usable if member.report.role == "prefill"]
    if needs.pooling:
        return prefillers or decoders, []
    if not decoders:
        return prefillers, []
    if needs.undivided:
        return decoders, []
    return decoders, prefillers


def _has_room(report: WorkerReport, blocks: int) -> bool:
    """Each running sequence is promised one more block, and each waiting one as many as a usual one holds."""
    if report.role != "decode" or report.running + report.waiting >= report.seats:
        return False
    usual_blocks = report.blocks_held / max(report.running, 1)
    promised = report.running + report.waiting * max(usual_blocks, blocks)
    return report.blocks_total - report.blocks_held - promised > blocks


def choose_moves(
    members: list[Member], stalled: Iterable[tuple[str, Placement]], policy: Policy
) -> list[tuple[str, Role]]:
    """Which of the `stalled` attempts, taken in order, should leave which queue for a worker that has none."""
    loads = {member.report.id: member.load for member in members}
    queued = {member.report.id: member.report.waiting for member in members}
    idle = [member.report for member in members if not member.report.waiting]
    moves: list[tuple[str, Role]] = []
    for attempt, placement in stalled:
        for share in reversed(placement.shares):
            source = share.member.report
            if not queued.get(source.id) or loads[source.id] <= policy.min_load_score:
                continue
            alike = (each.id for each in idle if each.role == source.role and _serves(each, source.model_fingerprint))
            target = min(alike, key=lambda worker: loads[worker], default=None)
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
