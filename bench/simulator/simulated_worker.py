"""One worker of a simulated cluster: the real scheduler, on steps that take as long as a profile says."""

from __future__ import annotations

import bisect
import heapq
import itertools
import math
from collections import Counter, deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from batonserve.bench.simulator.fast_forward import FastForwardScheduler, simulated_layout
from batonserve.bench.simulator.profile import Profile
from batonserve.cluster.worker.load import Load
from batonserve.decode.shedding import Shedding
from batonserve.engine.cache.manager import KVCacheManager
from batonserve.engine.model_runner import padded_sizes
from batonserve.engine.sequence import Sequence, State
from batonserve.engine.step_planner import StepPlanner
from batonserve.engine.step_predictor import StepPredictor, timed_rows
from batonserve.messages import Donor, Message, Role, Shed, WorkerReport
from batonserve.router.dispatch.forecast import HORIZON
from batonserve.router.registry.interface import Member
from batonserve.step_costs import Work

GRAIN = 4
"""Real blocks in a simulated one. It cuts the pools' bookkeeping, which is most of a simulation's work."""
REPORT_SECONDS = 0.05


class Clock:
    def __init__(self) -> None:
        self.now = 0.0
        self._events: list[tuple[float, int, Callable[..., None], tuple[Any, ...]]] = []
        self._serials = itertools.count()

    def at(self, time: float, event: Callable[..., None], *arguments: Any) -> None:
        heapq.heappush(self._events, (time, next(self._serials), event, arguments))

    def run(self, until: float) -> None:
        while self._events and self._events[0][0] <= until:
            self.now, _, event, arguments = heapq.heappop(self._events)
            event(*arguments)
        self.now = until


@dataclass(eq=False, slots=True)
class Part:
    """What a worker is to tell of one sequence."""

    on_token: Callable[[], None] | None = None
    """Of its first, and then of its last."""
    on_step: Callable[[], None] | None = None
    """For one that only wants KV."""
    on_blocks: Callable[[], None] | None = None
    """Once KV can be read into it."""
    last_step: int | None = None
    first_step: int = 0
    owner: Any = None


@dataclass
class Surroundings:
    clock: Clock
    profile: Profile
    gap_seconds: float
    start_seconds: float
    link_rate: float
    on_shed: Callable[[SimulatedWorker, Sequence], None]
    gaps: Counter[float] = field(default_factory=Counter)
    """How many tokens came after each step time."""

    def read_seconds(self, tokens: float) -> float:
        """For the KV of so many tokens, with a recurrent state."""
        profile = self.profile
        return (tokens + profile.state_blocks * profile.block_size) * profile.token_bytes / self.link_rate


class SimulatedWorker:
    def __init__(self, name: str, role: Role, around: Surroundings) -> None:
        profile, self._around, self._clock = around.profile, around, around.clock
        # A sequence's last block is half empty, so larger blocks need more room for the same sequences.
        blocks = math.ceil((profile.blocks + profile.max_seqs * (GRAIN - 1) / 2) / GRAIN)
        block_size = profile.block_size * GRAIN
        state_blocks = math.ceil(profile.state_blocks / GRAIN)
        blocks = max(blocks, math.ceil((profile.max_length - 1) / block_size) + state_blocks)
        cache = KVCacheManager(simulated_layout(block_size, state_blocks), blocks, b"")
        self.scheduler = FastForwardScheduler(cache, profile.max_rows, profile.max_seqs, profile.prompt_rows)
        probed = timed_rows(profile.prompt_rows, profile.pipelined)
        timed = {rows: profile.costs.of(Work().with_chunk(0, rows)) for rows in probed}
        sizes = padded_sizes(1, profile.prompt_rows) if profile.pipelined else []
        self.planner = StepPlanner(StepPredictor(profile.prompt_rows, timed), sizes)
        self.planner.gap = around.gap_seconds
        self.parts: dict[Sequence, Part] = {}
        self._requests: dict[str, tuple[str, Sequence]] = {}
        self.shedding = Shedding(self.scheduler, self._requests, self._post)
        self.slow_step = -1
        """The last that took longer than the objective."""
        self._link_free_at = 0.0
        self.pending: dict[Sequence, None] = {}
        """Those that are still with a prefill worker."""
        names = dict.fromkeys(("host", "model_fingerprint", "numerics_fingerprint"), "")
        counters = "pid running waiting prefill_tokens generated_tokens kv_bytes_received"
        fields: dict[str, Any] = names | dict.fromkeys(counters.split(), 0) | {"id": name, "address": name}
        fields |= self._load().fields() | {"seats": profile.max_seqs, "start_seconds": around.start_seconds}
        self.report = WorkerReport(role=role, home=role, exact=True, **fields)
        self.member = Member(self.report)
        self._reported_at = 0.0
        self._last_steps: list[int] = []  # of those that decode, in order
        self._unseen: dict[Sequence, None] = {}  # by the scheduler, until the next step
        self._work = Work()
        self._inbox: deque[tuple[float, Callable[..., None], tuple[Any, ...]]] = deque()
        self._answers: list[tuple[Callable[..., None], tuple[Any, ...]]] = []
        self._count, self._began, self._seconds, self._turn = 0, 0.0, 0.0, 0

    def add(self, sequence: Sequence, part: Part) -> None:
        self.parts[sequence] = part
        self._requests[sequence.id] = "", sequence
        self._unseen[sequence] = None
        self.tell(self._admit, sequence)

    def borrow(self, sequence: Sequence, part: Part, donor: Donor | None) -> None:
        """Add it, with a loan if that is faster than computing."""

        def read() -> None:
            ended = self.read(sequence.offered - sequence.computed)
            self._clock.at(ended, self.tell, self.scheduler.filled, sequence, True)

        if donor and (donor.attempt or self._around.read_seconds(donor.tokens) < self._prompt_seconds(donor.tokens)):
            sequence.offered = donor.tokens
            part.on_blocks = read
        self.add(sequence, part)

    def read(self, tokens: int) -> float:
        """Gives when it ends."""
        self._link_free_at = max(self._link_free_at, self._clock.now) + self._around.read_seconds(tokens)
        return self._link_free_at

    def remove(self, sequence: Sequence) -> None:
        if (part := self.parts.pop(sequence, None)) and part.last_step is not None:
            del self._last_steps[bisect.bisect_left(self._last_steps, part.last_step)]
        self._unseen.pop(sequence, None)
        self._requests.pop(sequence.id, None)
        self.scheduler.remove(sequence)

    def tell(self, event: Callable[..., None], *arguments: Any) -> None:
        """It happens before the next step is scheduled. A pipelined engine schedules a step ahead."""
        self._inbox.append((self._clock.now, event, arguments))
        self._interrupt(self._around.profile.pipelined)

    def ask(self, event: Callable[..., None], *arguments: Any) -> None:
        """It happens at the end of this step."""
        self._answers.append((event, arguments))
        self._interrupt(0)

    def refresh(self) -> Member:
        """As often as a real worker reports. Until then, claims count."""
        if self._clock.now - self._reported_at < REPORT_SECONDS:
            return self.member
        scheduler = self.scheduler
        report = self.report
        load = self._load()
        unparked = itertools.chain(scheduler.running, scheduler.waiting, scheduler.filling, self._unseen)
        load.add((sequence, max(sequence.computed, sequence.offered)) for sequence in unparked)
        load.add((sequence, sequence.reusable) for sequence in self.pending)
        load.streams += len(scheduler.parked)
        load.stream_tokens += scheduler.parked_tokens
        load.tokens_ahead += self._parked_tokens_ahead()
        for name, value in load.fields().items():
            setattr(report, name, value)
        report.running = len(scheduler.running) + len(scheduler.parked)
        report.waiting = len(self.parts) + len(self.pending) - report.running
        report.prefill_tokens = scheduler.prefill_tokens
        report.generated_tokens = scheduler.generated_tokens
        self.member.forget_claims()
        self._reported_at = self._clock.now
        return self.member

    def _post(self, _ingress: str, message: Message) -> None:
        assert isinstance(message, Shed)
        self._clock.at(self._clock.now, self._around.on_shed, self, self._requests[message.attempt][1])

    def _prompt_seconds(self, tokens: int) -> float:
        return self.planner.predictor.costs.prompt_seconds(0, tokens, self._around.profile.prompt_rows)

    def _load(self) -> Load:
        profile = self._around.profile
        return Load(self.planner, self.scheduler.cache, profile.max_rows, profile.prompt_rows, self._clock.now)

    def _parked_tokens_ahead(self) -> int:
        steps = self.scheduler.steps
        ends = self._last_steps
        near = bisect.bisect_left(ends, steps + HORIZON)
        return max(sum(ends[:near]) - near * steps, 0) + HORIZON * (len(ends) - near)

    def _admit(self, sequence: Sequence) -> None:
        if sequence.state is not State.DONE:
            del self._unseen[sequence]
            self.scheduler.add(sequence)

    def _interrupt(self, more: int) -> None:
        """Cut a stretch of steps short."""
        count = int((self._clock.now - self._began) / self._seconds) + 1 + more if self._count else 0
        if count < self._count or not self._count:
            self._count, self._turn = count, self._turn + 1
            self._clock.at(max(self._began + count * self._seconds, self._clock.now), self._end, self._turn)

    def _end(self, turn: int) -> None:
        if turn != self._turn:
            return
        now, scheduler, horizon = self._clock.now, self.scheduler, math.inf
        if count := self._count:
            self._land(count)
            horizon = now - self._seconds if self._around.profile.pipelined else now
        for before in (horizon, math.inf):
            while self._answers or (self._inbox and self._inbox[0][0] <= before):
                event, arguments = self._answers.pop() if self._answers else self._inbox.popleft()[1:]
                event(*arguments)
            self.shedding.advance(now)
            stretch = scheduler.next_stretch(now, self.planner, self.shedding.await_room)
            for sequence in scheduler.filling:
                if (part := self.parts.get(sequence)) and (on_blocks := part.on_blocks):
                    part.on_blocks = None
                    on_blocks()
            self._offer(scheduler.pinned)
            if stretch:
                break
        self._count, self._began, self._turn = 0, now, self._turn + 1
        if stretch:
            self._count = 1 if self._inbox or self._answers else stretch[0]
            self._work = stretch[1]
            self._seconds = self._around.profile.costs.of(self._work)
            self._clock.at(now + self._count * self._seconds, self._end, self._turn)
        elif self._inbox or self._answers:
            self._clock.at(now, self._end, self._turn)
        elif self.shedding.deadline is not None:
            self._clock.at(self.shedding.deadline, self._end, self._turn)

    def _land(self, count: int) -> None:
        scheduler, around, step = self.scheduler, self._around, self.scheduler.step
        self.planner.observe(self._work, self._seconds, count)
        self.report.steps += count
        self.report.busy_seconds += count * self._seconds
        around.gaps[round(self._seconds, 4)] += count * len(self._last_steps)
        if self._seconds > around.gap_seconds:
            self.slow_step = scheduler.steps + count
        for sequence in scheduler.run(count):
            part = self.parts[sequence]
            if fresh := part.last_step is None:
                part.first_step, part.last_step = (
                    scheduler.steps,
                    scheduler.steps + sequence.limit - len(sequence.tokens),
                )
                bisect.insort(self._last_steps, part.last_step)
            if part.on_token and (fresh or sequence.state is State.DONE):
                part.on_token()
        self._offer(step.sequences if step else ())
        if self.planner.streams_at_risk and self.shedding.may_ask:
            scheduler.wake_all()
            self.shedding.shed()

    def _offer(self, sequences: Iterable[Sequence]) -> None:
        for sequence in sequences:
            if (part := self.parts.get(sequence)) and (on_step := part.on_step):
                part.on_step = None if sequence.state is State.PINNED else on_step
                on_step()
