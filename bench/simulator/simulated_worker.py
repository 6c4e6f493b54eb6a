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

from batonserve.bench.simulator.fast_forward import FastForwardScheduler
from batonserve.bench.simulator.profile import Profile
from batonserve.engine.sequence import Sequence, State
from batonserve.messages import Role, WorkerReport
from batonserve.router.dispatch.placement import HORIZON, load_score
from batonserve.router.registry.interface import Member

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
    gaps: Counter[float] = field(default_factory=Counter)
    """How many tokens came after each step time."""


class SimulatedWorker:
    def __init__(self, name: str, role: Role, around: Surroundings) -> None:
        profile, self._around, self._clock = around.profile, around, around.clock
        # A sequence's last block is half empty, so larger blocks need more room for the same sequences.
        blocks = math.ceil((profile.blocks + profile.max_seqs * (GRAIN - 1) / 2) / GRAIN)
        block_size = profile.block_size * GRAIN
        state_blocks = math.ceil(profile.state_blocks / GRAIN)
        blocks = max(blocks, math.ceil((profile.max_length - 1) / block_size) + state_blocks)
        self.scheduler = FastForwardScheduler(
            blocks, block_size, profile.max_rows, profile.max_seqs, state_blocks=state_blocks
        )
        self.parts: dict[Sequence, Part] = {}
        self.slow_step = -1
        """The last that took longer than the objective."""
        self.link_free_at = 0.0
        self.pending_tokens = 0
        """To generate, for requests that are still with a prefill worker."""
        self.pending = self.pending_blocks = 0
        probed = min(600 if profile.pipelined else 24, profile.max_length)
        names = dict.fromkeys(("host", "model_fingerprint", "numerics_fingerprint"), "")
        counters = "pid load_score running waiting blocks_held prefill_tokens generated_tokens kv_bytes_received"
        fields: dict[str, Any] = names | dict.fromkeys(counters.split(), 0) | {"id": name, "address": name}
        fields |= {"token_ms": 1e3 * profile.prefill_seconds(probed) / probed, "seats": profile.max_seqs}
        self.report = WorkerReport(role=role, home=role, exact=True, blocks_total=blocks, **fields)
        self.member = Member(self.report)
        self._reported_at = 0.0
        self._last_steps: list[int] = []  # of those that decode, in order
        self._unbegun: dict[Sequence, None] = {}
        self._inbox: deque[tuple[float, Callable[..., None], tuple[Any, ...]]] = deque()
        self._answers: list[tuple[Callable[..., None], tuple[Any, ...]]] = []
        self._count, self._began, self._seconds, self._turn = 0, 0.0, 0.0, 0

    def add(self, sequence: Sequence, part: Part) -> None:
        self.parts[sequence], self._unbegun[sequence] = part, None
        self.tell(self._admit, sequence)

    def remove(self, sequence: Sequence) -> None:
        if (part := self.parts.pop(sequence, None)) and part.last_step is not None:
            del self._last_steps[bisect.bisect_left(self._last_steps, part.last_step)]
        self._unbegun.pop(sequence, None)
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
        scheduler, report, ends = self.scheduler, self.report, self._last_steps
        queued, ahead = 0, self.pending_tokens
        for sequence in self._unbegun:
            queued += max(len(sequence.tokens) - max(sequence.computed, sequence.offered) - 1, 0)
            ahead += min(sequence.limit - len(sequence.tokens), HORIZON)
        near = bisect.bisect_left(ends, scheduler.steps + HORIZON)
        ahead += max(sum(ends[:near]) - near * scheduler.steps, 0) + HORIZON * (len(ends) - near)
        report.blocks_held, report.queued_tokens = scheduler.cache.pool.held, queued
        report.blocks_wanted = self.pending_blocks + sum(
            scheduler.cache.layout.most_blocks(len(s.tokens)) for s in scheduler.waiting
        )
        report.running = len(scheduler.running) + len(scheduler.parked)
        report.waiting = len(self.parts) + self.pending - report.running
        report.load_score = load_score(queued + ahead, report.token_ms, report.blocks_held / report.blocks_total)
        report.prefill_tokens, report.generated_tokens = scheduler.prefill_tokens, scheduler.generated_tokens
        self.member.claimed_ms, self._reported_at = 0.0, self._clock.now
        return self.member

    def _admit(self, sequence: Sequence) -> None:
        if sequence.state is not State.DONE:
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
            stretch = scheduler.next_stretch()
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
            self._seconds = self._around.profile.seconds(stretch[1])
            self._clock.at(now + self._count * self._seconds, self._end, self._turn)
        elif self._inbox or self._answers:
            self._clock.at(now, self._end, self._turn)

    def _land(self, count: int) -> None:
        scheduler, around, step = self.scheduler, self._around, self.scheduler.step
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
                del self._unbegun[sequence]
            if part.on_token and (fresh or sequence.state is State.DONE):
                part.on_token()
        self._offer(step.sequences if step else ())

    def _offer(self, sequences: Iterable[Sequence]) -> None:
        for sequence in sequences:
            if (part := self.parts.get(sequence)) and (on_step := part.on_step):
                part.on_step = None if sequence.state is State.PINNED else on_step
                on_step()
