"""The real scheduler without a device, for simulations.

A sequence that decodes asks nothing of the scheduler until it needs a block or ends. Until then it is *parked*: it
keeps its blocks, its seat and its row, and is only counted. Steps in which all are parked pass in bulk.
"""

import heapq
import itertools
from collections.abc import Callable
from typing import Any

from batonserve.engine.cache.allocation import Allocation
from batonserve.engine.cache.layout import CacheLayout
from batonserve.engine.cache.manager import KVCacheManager
from batonserve.engine.sampling.sampler_state import Sampling
from batonserve.engine.scheduler import Scheduler
from batonserve.engine.sequence import GeneratingSequence, KVSequence, Sequence, State
from batonserve.engine.step import Step
from batonserve.engine.step_builder import Chunk
from batonserve.engine.step_planner import StepPlanner
from batonserve.step_costs import Work

_LONGEST_COAST = 64
_SAMPLING = Sampling(b"")
_names = itertools.count()


def simulated_layout(block_size: int, state_blocks: int) -> CacheLayout:
    return CacheLayout(block_size, state_groups=int(state_blocks > 0), state_blocks=state_blocks)


class FastForwardScheduler(Scheduler):
    def __init__(self, cache: KVCacheManager, max_rows: int, max_seqs: int, prompt_rows: int = 0) -> None:
        super().__init__(cache, max_rows, max_seqs, prompt_rows=prompt_rows)
        self.steps = 0
        self.parked: dict[Sequence, int] = {}  # the step at which each was
        self.step: Step | None = None
        self.parked_tokens = 0
        self._alarms: list[tuple[int, int, int, Sequence]] = []  # step, serial, step when parked, sequence
        self._serials = itertools.count()

    @staticmethod
    def sequence(known: int, limit: int | None, keys: list[Any], answered: int = 0) -> Sequence:
        """Its tokens are zeros, so `keys` must have one for each block. Without a `limit`, only its KV is wanted."""
        tokens: Any = bytearray(known)
        allocation = Allocation(keys=keys)
        name = str(next(_names))
        if limit is None:
            return KVSequence(name, tokens, known + 1, allocation=allocation)
        prompt = known - answered
        return GeneratingSequence(name, tokens, limit, allocation=allocation, prompt_length=prompt, sampling=_SAMPLING)

    def next_stretch(
        self, now: float = 0.0, planner: StepPlanner | None = None, await_room: Callable[[], bool] = lambda: False
    ) -> tuple[int, Work] | None:
        """How many steps are alike from here, and the work of the middle one. None if there is nothing to do."""
        while self._alarms and self._alarms[0][0] <= self.steps:
            _, _, since, sequence = heapq.heappop(self._alarms)
            if self.parked.get(sequence) == since:
                self._wake(sequence)
        self.step = None
        if self.running or self.waiting:
            self.step = self.schedule(None, now, lambda: self.wake_all() or await_room(), planner)
        step = self.step
        rows = len(self.parked)
        keys = self.parked_tokens
        if not step:
            count = min(self._alarms[0][0] - self.steps, _LONGEST_COAST) if rows else 0
            return (count, Work(rows, keys + rows * (count - 1) / 2)) if count else None
        work = step.work()
        return 1, Work(rows + work.rows, keys + work.keys, work.pairs)

    def run(self, count: int) -> list[Sequence]:
        """End so many of the planned steps. Gives the sequences that drew a token, but for the parked."""
        self.steps += count
        self.parked_tokens += count * len(self.parked)
        self.generated_tokens += count * len(self.parked)
        if not (step := self.step):
            return []
        drawing: list[Sequence] = [row.sequence for row in step.drawing]
        outputs = self.complete(step, [0] * len(drawing))
        for sequence in drawing:
            if sequence.state is State.RUNNING:
                self._park(sequence)
        return list(itertools.compress(drawing, outputs))

    def wake_all(self) -> bool:
        """Before a preemption, so that any may be its victim."""
        for sequence in list(self.parked):
            self._wake(sequence)
        return False

    def _decoding(self, singles: list[Chunk]) -> Work:
        awake = super()._decoding(singles)
        return Work(awake.rows + len(self.parked), awake.keys + self.parked_tokens)

    def _park(self, sequence: Sequence) -> None:
        room = sequence.allocation.capacity - sequence.computed
        if (steps := min(room, sequence.limit - len(sequence.tokens) - 1)) > 0:
            del self.running[sequence]
            self.parked[sequence] = self.steps
            heapq.heappush(self._alarms, (self.steps + steps, next(self._serials), self.steps, sequence))
            self._reserve(sequence, 1)

    def _wake(self, sequence: Sequence) -> None:
        passed = self.steps - self.parked.pop(sequence)
        sequence.tokens += bytes(passed)
        sequence.settled = sequence.computed = sequence.computed + passed
        self.running[sequence] = None
        self._reserve(sequence, -1)

    def _reserve(self, sequence: Sequence, sign: int) -> None:
        self.parked_tokens += sign * sequence.computed
        self.max_rows -= sign
        self._max_seqs -= sign
