"""What a worker has ahead of it, as its report tells placement and the autoscaler."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from batonserve.engine.cache.manager import KVCacheManager
from batonserve.engine.sequence import GeneratingSequence, Sequence, State
from batonserve.engine.step_planner import StepPlanner
from batonserve.router.dispatch.placement import load_score, tokens_ahead


@dataclass(slots=True)
class Load:
    planner: StepPlanner
    cache: KVCacheManager
    step_rows: int
    prompt_rows: int
    now: float
    streams: int = 0
    stream_tokens: int = 0
    tokens_ahead: int = 0
    _blocks_wanted: int = 0
    _queued_tokens: int = 0
    _queued_seconds: float = 0.0
    _deferred_seconds: float = 0.0

    def add(self, sequences: Iterable[tuple[Sequence, int]]) -> None:
        """Each with the number of its tokens whose KV it has, or will be given."""
        for sequence, have in sequences:
            if sequence.is_background:
                continue
            known = len(sequence.tokens)
            generates = isinstance(sequence, GeneratingSequence)
            self.tokens_ahead += tokens_ahead(max(known - have, 0), sequence.limit - known if generates else 0)
            if known - have > 1:
                self._add_prompt(sequence, have)
            if sequence.computed + 1 < known and self._gives_way(sequence):
                continue
            if generates:
                self.streams += 1
                self.stream_tokens += known
            if sequence.state is State.WAITING:
                self._blocks_wanted += self.cache.layout.most_blocks(known)

    def fields(self) -> dict[str, Any]:
        """Of a `WorkerReport`."""
        planner = self.planner
        costs = planner.predictor.costs
        pool = self.cache.pool
        token_ms = 1e3 * costs.prompt_seconds(0, self.step_rows, self.step_rows) / self.step_rows
        return {
            "costs": costs,
            "step_rows": self.step_rows,
            "prompt_rows": self.prompt_rows,
            "step_share": planner.step_share,
            "token_ms": token_ms,
            "load_score": load_score(self.tokens_ahead, token_ms, pool.held / pool.total),
            "blocks_total": pool.total,
            "blocks_held": pool.held,
            "blocks_wanted": self._blocks_wanted,
            "queued_tokens": self._queued_tokens,
            "queued_seconds": self._queued_seconds,
            "deferred_seconds": self._deferred_seconds,
            "deferrals": planner.deferrals,
            "streams": self.streams,
            "stream_tokens": self.stream_tokens,
            "work_done": planner.done,
        }

    def _add_prompt(self, sequence: Sequence, have: int) -> None:
        known = len(sequence.tokens)
        seconds = self.planner.predictor.costs.prompt_seconds(have, known, self.prompt_rows)
        self._queued_tokens += known - have
        if sequence.deferred:
            self._deferred_seconds += seconds
        else:
            self._queued_seconds += seconds

    def _gives_way(self, sequence: Sequence) -> bool:
        """Whether a new request would take a seat and blocks before it, here or on its prefill worker."""
        return not sequence.is_under_way and (sequence.deferred or sequence.deadline < self.now)
