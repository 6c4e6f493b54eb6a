"""Load scores, the choice of workers for a request, and the choice of requests to move. Pure functions."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from operator import attrgetter, itemgetter

from batonserve.engine.cache.layout import CacheLayout
from batonserve.messages import Donor, Objectives, Role, WorkerReport
from batonserve.router.dispatch.forecast import HORIZON, Forecast, Request
from batonserve.router.registry.interface import Member
from batonserve.scaling import Scaling

_DEFAULTS = Scaling()
_ABOUT_EQUAL = 1.1
"""Like workers' predictions differ by up to this factor, since each learns its own costs."""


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
    """Of the prompt's tokens that it is to compute."""
    stream_tokens: int = 0
    """The context of the answer, if it is to generate that."""


@dataclass(frozen=True)
class Placement:
    decode: Share
    """Of the worker that the ingress sends it to, whatever that one's role."""
    prefill: Share | None
    donor: Donor | None
    """It has cached more of the prompt than the worker that is to compute it."""
    objectives: Objectives | None = None
    shared: int = 0
    """As in `Resume`."""
    scores: bool = False
    """It is there to be scored, which should not happen beside streams."""
    moves_on: bool = False
    """Its worker was chosen for the prompt alone, so the answer should migrate once it has a token."""

    @property
    def shares(self) -> list[Share]:
        return [self.decode, self.prefill] if self.prefill else [self.decode]

    def worker_for(self, role: Role) -> str:
        share = self.prefill if role == "prefill" else self.decode
        assert share, "a request that is not divided has no prefill worker"
        return share.member.report.id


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
    weights_serial: int | None = None
    """Of the order that they must have carried out."""
    numerics: str | None = None
    """The numerics fingerprint that they should have."""
    undivided: bool = False
    """One worker is to do both prefill and decode."""
    room: bool = False
    """Only a worker will do that has room for the stream, and keeps the gap objective with it."""
    migrating: bool = False
    """Its KV comes with it."""
    pooling: bool = False
    """It is all prompt, and holds no stream."""
    scores_prompt: bool = False
    """Logits are neither cached nor handed off, so the worker that it is sent to computes the whole prompt."""
    only_scores: bool = False
    """It holds no stream after that, or after its trace."""
    sibling: WorkerReport | None = None
    """A worker that has just computed this prompt for another answer, of which the prefix index may not know yet."""
    scaling: Scaling = _DEFAULTS
    """The live settings, for the objectives and `strict_pools`."""


def place(members: Iterable[Member], known: int, to_generate: int, policy: Policy, needs: Needs) -> Placement | None:
    """Choose for a request with `known` tokens."""
    scaling = needs.scaling
    ready = [member for member in members if _serves(member.report, needs.weights)]
    if needs.weights_serial is not None:
        ready = [member for member in ready if member.report.weights_serial == needs.weights_serial]
    usable = [member for member in ready if member.report.id not in needs.avoid]
    usable = [member for member in usable if member.report.numerics_fingerprint == needs.numerics] or usable
    if not usable:
        return None
    some = usable[0].report
    objectives = scaling.objectives(some.costs.prompt_seconds(0, known, some.prompt_rows))

    size = policy.cache.block_size
    request = Request(known, policy.cache.decoding_blocks(known + 1), objectives, policy.cache)
    prefixes = _best_prefixes(ready, needs.sibling, (known - 1) // size)
    workers = []
    for member in usable:
        blocks, lender = prefixes[_arithmetic(member.report)]
        cached = blocks if lender.id == member.report.id else member.cached_blocks
        borrowable = known - 1 if needs.migrating else blocks * size
        if needs.scores_prompt:
            cached = borrowable = 0
        workers.append(Forecast(member, request, cached * size, borrowable))
    if needs.only_scores:
        workers = _scorers(workers, scaling.strict_pools)
    if needs.room:
        role = "prefill" if needs.only_scores else "decode"
        workers = [
            each
            for each in workers
            if not each.wait_for_room and (each.report.role == role or not scaling.strict_pools)
        ]
        if not workers:
            return None

    def may_split(worker: Forecast) -> bool:
        return not needs.undivided and known - 1 - worker.borrowable >= policy.min_remote_tokens

    if needs.only_scores or (to_generate <= 1 and not scaling.strict_pools):
        source = decoder = _soonest(workers)
    elif scaling.strict_pools:
        source, decoder = _choose_by_role(workers, needs.pooling, may_split)
    else:
        source, decoder = _choose_by_time(workers, may_split)
    moves_on = needs.scores_prompt and source is not decoder
    if moves_on:
        decoder = source

    prompt_ms = 1e3 * source.prompt_seconds
    prefill = Share(source.member, prompt_ms) if source is not decoder else None
    decode = Share(decoder.member, 0.0 if prefill else prompt_ms, 0 if needs.pooling or needs.only_scores else known)
    blocks, lender = prefixes[_arithmetic(source.report)]
    donor = Donor(lender.address, blocks * size) if blocks * size > source.cached and not needs.scores_prompt else None
    seen_blocks = max(member.seen_blocks for member in ready)
    shared = seen_blocks * size if seen_blocks > blocks else 0
    return Placement(decode, prefill, donor, objectives, shared, needs.only_scores or moves_on, moves_on)


def _best_prefixes(
    ready: list[Member], sibling: WorkerReport | None, prompt_blocks: int
) -> dict[tuple[str, str], tuple[int, WorkerReport]]:
    """The most cached blocks, and who has them. KV passes only between workers that compute the same bits."""
    prefixes = [(member.cached_blocks, member.report) for member in ready]
    if sibling:
        prefixes.insert(0, (prompt_blocks, sibling))
    return {_arithmetic(report): (blocks, report) for blocks, report in sorted(prefixes, key=itemgetter(0))}


def _scorers(workers: list[Forecast], strict_pools: bool) -> list[Forecast]:
    """The prefill pool, joined by the workers without streams if it is empty, or is flexible and would be late."""
    prefillers = [each for each in workers if each.report.role == "prefill"]
    is_on_time = any(each.first_token <= each.request.objectives.first_token for each in prefillers)
    if prefillers and (strict_pools or is_on_time):
        return prefillers
    return [each for each in workers if each.report.role == "prefill" or not each.holds_streams] or workers


def _choose_by_role(
    workers: list[Forecast], pooling: bool, may_split: Callable[[Forecast], bool]
) -> tuple[Forecast, Forecast]:
    """The workers for the prompt and for the answer, in strict pools. If one pool is empty, the other does all."""
    prefillers = [each for each in workers if each.report.role == "prefill"]
    decoders = [each for each in workers if each.report.role == "decode"]
    if prefillers and decoders and not pooling:
        decoder = _least(decoders, attrgetter("answer_seconds"))
        sources = _peers(decoder, prefillers)
        if sources and may_split(decoder):
            return _soonest(sources), decoder
    whole = _soonest((prefillers or decoders) if pooling else (decoders or prefillers))
    return whole, whole


def _choose_by_time(workers: list[Forecast], may_split: Callable[[Forecast], bool]) -> tuple[Forecast, Forecast]:
    """The same where any worker may do either. The one that is soonest with the prompt keeps the answer, if it can."""
    source = _soonest(workers)
    if source.has_slack and not source.wait_for_room:
        return source, source
    decoder = _best_for_stream(source, _peers(source, workers))
    if not may_split(source) or decoder.first_token <= source.first_token + decoder.handoff_seconds:
        return decoder, decoder
    return source, decoder


def _best_for_stream(source: Forecast, workers: list[Forecast]) -> Forecast:
    """Streams that leave a worker unfit for prompts are packed together, so that other workers stay free for those."""
    roomy = [each for each in workers if not each.wait_for_room]
    with_slack = [each for each in roomy if each.has_slack]
    if with_slack:
        return _soonest(with_slack)
    if source.has_slack:
        return source
    packable = [each for each in roomy if each.holds_streams]
    if packable:
        return max(packable, key=attrgetter("decode_seconds"))
    free = [each for each in workers if not each.holds_streams]
    nearest = min((each for each in workers if each.holds_streams), key=attrgetter("wait_for_room"), default=None)
    if nearest and (len(free) < 2 or _is_worth_the_wait(nearest, source)):
        return nearest
    return min(free, key=lambda each: (each.report.role != "decode", each is source, each.first_token))


def _is_worth_the_wait(decoder: Forecast, source: Forecast) -> bool:
    """Rather than take a worker from the prompts: they queue longer than the streams, or it will be on time anyway."""
    spare = source.request.objectives.first_token - source.first_token - decoder.handoff_seconds
    return decoder.wait_for_room <= max(source.first_token, spare)


def _soonest(workers: list[Forecast]) -> Forecast:
    return _least(workers, attrgetter("first_token"))


def _least(workers: list[Forecast], seconds: Callable[[Forecast], float]) -> Forecast:
    """Of those that are about equal, the one with the most of the prompt, and else each in its turn."""
    near = min(map(seconds, workers)) * _ABOUT_EQUAL
    equals = (each for each in workers if seconds(each) <= near)
    return min(equals, key=lambda each: (-each.cached, each.member.claims_made))


def _peers(worker: Forecast, among: list[Forecast]) -> list[Forecast]:
    return [each for each in among if _arithmetic(each.report) == _arithmetic(worker.report)]


def _serves(report: WorkerReport, weights: str | None) -> bool:
    return report.state == "ready" and weights in (None, report.model_fingerprint)


def choose_moves(
    members: list[Member], stalled: Iterable[tuple[str, Placement]], policy: Policy, strict_pools: bool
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
            in_pool = [each for each in idle if each.role == source.role or not strict_pools]
            if placement.scores:
                in_pool = [each for each in in_pool if each.role == "prefill" or not each.streams]
            alike = (each.id for each in in_pool if _serves(each, source.model_fingerprint))
            cost_ms = share.cost_ms or HORIZON * source.token_ms
            target = min(alike, key=lambda worker: loads[worker], default=None)
            if target and 2 * loads[target] < loads[source.id] - cost_ms:  # a move must at least halve the wait
                loads[target] += cost_ms
                loads[source.id] -= cost_ms
                queued[source.id] -= 1
                moves.append((attempt, "prefill" if share is placement.prefill else "decode"))
                break
    return moves


def is_exact(members: Iterable[Member]) -> bool:
    """Whether it makes no difference which of these workers computes a token."""
    members = list(members)
    return all(member.report.exact for member in members) and len({_arithmetic(each.report) for each in members}) <= 1


def _arithmetic(report: WorkerReport) -> tuple[str, str]:
    return report.model_fingerprint, report.numerics_fingerprint
