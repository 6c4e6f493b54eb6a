"""Audits one of an ingress's answers at a time, and drains the workers that it proves wrong.

1. A like worker computes the answer again, in slack. If every bit agrees, that is all.
2. Otherwise the other like workers do too, each without its cache. What most of them find is the truth.
3. A worker that finds anything else computes wrongly. If there is none, the answer came from damaged KV or a passing
   error, and the first of its workers whose cache still gives a wrong answer is to blame, or else the last.
"""

import asyncio
import contextlib
import logging
import random
from collections import Counter
from collections.abc import Iterator

from batonserve.messages import Purge, Quarantine
from batonserve.router.background_tasks import BackgroundTasks
from batonserve.router.dispatch.audit.rescoring import Rescored, Rescorer
from batonserve.router.dispatch.audit.sample import Sample
from batonserve.router.dispatch.fleet import Fleet
from batonserve.router.dispatch.ingress_state import IngressState
from batonserve.router.dispatch.request_state import RequestState
from batonserve.router.dispatch.worker_client import TICK_SECONDS
from batonserve.router.dispatch.worker_manager import WorkerManager
from batonserve.router.registry.interface import Member

_MOST_VOTERS = 64
_TELLINGS = 40
"""After so many ticks, a worker that has not heard of its verdict is dead or frozen."""
_log = logging.getLogger(__name__)


class Auditor:
    def __init__(
        self, fleet: Fleet, workers: WorkerManager, ingress: IngressState, tasks: BackgroundTasks, share: float
    ) -> None:
        """Audits that agree compute at most this `share` of the tokens that the ingress's requests do."""
        self._fleet = fleet
        self._workers = workers
        self._report = ingress.report
        self._rescorer = Rescorer(workers, ingress)
        self._tasks = tasks
        self._share = share
        self._credit = 0.0  # tokens that may be computed
        self._is_free = share > 0
        self._disputants: set[str] = set()

    @contextlib.contextmanager
    def sampling(self, request_state: RequestState) -> Iterator[Sample | None]:
        """Around one answer. The sample is the first to begin after an audit, so it is as likely long as short."""
        sample = None
        if self._is_free and len(self._fleet.members) > 1 and not request_state.is_under_way:
            self._is_free = False
            sample = Sample(request_state.record, self._fleet.cache_epoch)
        try:
            yield sample
        finally:
            self._credit += self._share * request_state.computed_tokens
            if sample:
                self._tasks.start(self._audit(sample))

    async def _audit(self, sample: Sample) -> None:
        try:
            witness = await self._wait_for_witness(sample)
            if witness:
                self._credit = 0.0  # none is saved up, so audits never come in a burst
                await self._compare(sample, witness)
        finally:
            self._is_free = True
            self._forget_dispute()

    async def _wait_for_witness(self, sample: Sample) -> Member | None:
        """Until the audit has been earned and a worker has slack. None if no worker is left that could tell."""
        while sample.is_exact and not self._is_stale(sample):
            like = self._like_workers(sample)
            contributors = sample.contributors()
            others = [member for member in like if member.report.id not in contributors]
            others = others or [member for member in like if member.report.id != contributors[-1]]
            if not others:
                return None
            idle = [member for member in others if _has_slack(member, self._blocks_for(sample))]
            if idle and self._credit >= sample.tokens:
                return random.choice(idle)
            await asyncio.sleep(TICK_SECONDS)
        return None

    async def _compare(self, sample: Sample, witness: Member) -> None:
        second = await self._rescorer.in_slack(sample, witness)
        if second is None:
            return
        if sample.first_difference(second) is None:
            self._report.audits["agreed"] += 1
            return
        votes = {witness.report.id: second} | await self._canvass(sample, witness)
        truth, count = Counter(votes.values()).most_common(1)[0]
        is_decided = count >= 2 and 2 * count > len(votes)
        faults = await self._find_faults(sample, votes, truth) if is_decided else {}
        await self._fleet.refresh()
        if self._is_stale(sample):
            return
        self._report.audits["faulty" if faults else "undecided"] += 1
        if not is_decided:
            self._note_dispute({*votes, *sample.contributors()})
            return
        await self._condemn(faults, sample.cache_epoch + 1)

    async def _canvass(self, sample: Sample, witness: Member) -> dict[str, Rescored]:
        """Not only the answer's own workers, since any may have computed a prefix that those had cached."""
        contributors = sample.contributors()
        voters = [member for member in self._like_workers(sample) if member.report.id != witness.report.id]
        voters = sorted(voters, key=lambda member: (member.report.id not in contributors, member.load))[:_MOST_VOTERS]
        found = await asyncio.gather(*(self._rescorer.at_once(sample, member) for member in voters))
        return {member.report.id: vote for member, vote in zip(voters, found, strict=True) if vote is not None}

    async def _find_faults(self, sample: Sample, votes: dict[str, Rescored], truth: Rescored) -> dict[str, str]:
        """By the worker. Empty if the one to blame has left."""
        agreeing = sum(vote == truth for vote in votes.values())
        odd = [worker for worker, vote in votes.items() if vote != truth]
        if odd:
            return dict.fromkeys(odd, f"It computes other bits than {agreeing} workers that agree.")
        token = sample.first_difference(truth)
        assert token is not None, "all agree with the witness, which differs"
        contributors = sample.contributors(token)
        like = {member.report.id: member for member in self._like_workers(sample)}
        for worker in filter(like.__contains__, contributors):
            if await self._rescorer.at_once(sample, like[worker], uses_cache=True) not in (truth, None):
                return {worker: f"Its cached KV gives other bits than {agreeing} workers compute."}
        if not all(worker in like for worker in contributors):
            return {}
        return {contributors[-1]: f"It gave an answer's token {token} other bits than {agreeing} workers compute."}

    async def _condemn(self, faults: dict[str, str], epoch: int) -> None:
        """No worker knows where all its KV has come from, so every cache goes."""
        if not faults:
            _log.error("An audit has found an answer wrong, and its worker has left. All cached KV is dropped.")
        for worker, fault in faults.items():
            _log.error("An audit has found %s faulty. %s It is drained, and all cached KV is dropped.", worker, fault)
        for _ in range(_TELLINGS):
            at_large = [report for report in self._fleet.reports if report.id in faults and not report.fault]
            if not at_large:
                break
            for report in at_large:
                self._workers.tell(report, Quarantine(f"An audit has found it faulty. {faults[report.id]}"))
                self._workers.connect(report).probe()
            await asyncio.sleep(TICK_SECONDS)
        for report in self._fleet.reports:  # only now, or the faulty could spoil the fresh caches
            self._workers.tell(report, Purge(epoch, erases_disk=True))

    def _note_dispute(self, workers: set[str]) -> None:
        dispute = f"An audit has found {' and '.join(sorted(workers))} to differ, and no further worker can decide."
        if dispute != self._report.dispute:
            _log.error("%s", dispute)
        self._report.dispute = dispute
        self._disputants = workers

    def _forget_dispute(self) -> None:
        """A fault may show in only some answers, so a dispute stands while all its workers serve."""
        if not self._disputants <= self._fleet.ready_workers():
            self._report.dispute = ""

    def _is_stale(self, sample: Sample) -> bool:
        """After another audit's verdict, the answer may be wrong by a worker that has been dealt with."""
        faulty = {report.id for report in self._fleet.reports if report.fault}
        return self._fleet.cache_epoch != sample.cache_epoch or not faulty.isdisjoint(sample.contributors())

    def _like_workers(self, sample: Sample) -> list[Member]:
        return [each for each in self._fleet.members if each.report.state == "ready" and sample.is_like(each.report)]

    def _blocks_for(self, sample: Sample) -> int:
        return self._fleet.policy.cache.decoding_blocks(sample.tokens)


def _has_slack(member: Member, blocks: int) -> bool:
    report = member.report
    has_queue = report.waiting or report.queued_tokens or member.claimed_ms
    return not has_queue and report.running < report.seats and report.blocks_held + blocks <= report.blocks_total
