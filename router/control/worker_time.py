"""Prices what a worker has computed: the time that it would take on a worker that is as full as the settings allow.

A worker with one stream is as busy as one with a hundred, so its busy time says little. But the rows, keys and pairs
that requests need are the same on any number of workers. On fewer, they only come in fewer and larger steps.
"""

from enum import Enum
from typing import NamedTuple

from batonserve.messages import WorkerReport
from batonserve.scaling import DecodeScaling
from batonserve.step_costs import Work

_BISECTIONS = 10


class Limit(Enum):
    """What keeps steps from being larger, as operators are told."""

    COMPUTE = "to compute the requests that arrive"
    GAP = "to keep steps within decode.inter_token_ms"
    CACHE = "to keep the KV caches within decode.kv_pressure"
    SEATS = "to keep the batches within decode.kv_pressure"


class Totals(NamedTuple):
    """A worker's counters, or what they have gained."""

    steps: float
    busy_seconds: float
    prefill_tokens: float
    generated_tokens: float
    rows: float
    keys: float
    pairs: float

    @classmethod
    def of(cls, worker: WorkerReport) -> "Totals":
        return cls(worker.steps, worker.busy_seconds, worker.prefill_tokens, worker.generated_tokens, *worker.work_done)

    def since(self, earlier: "Totals") -> "Totals":
        return Totals(*(max(new - old, 0) for new, old in zip(self, earlier, strict=True)))


def seconds_needed(worker: WorkerReport, done: Totals, objectives: DecodeScaling) -> tuple[float, Limit]:
    """For what it has `done` since its last report."""
    if not (done.steps and done.keys and done.generated_tokens):  # prompts alone wait for nothing, and fill their steps
        return done.busy_seconds, Limit.COMPUTE

    def step_seconds(scale: float) -> float:
        """Of a step that is so many times its mean one."""
        share = scale / done.steps
        return worker.costs.of(Work(share * done.rows, share * done.keys, share * done.pairs))

    scales = {
        Limit.COMPUTE: max(worker.step_rows * done.steps / done.rows, 1),
        Limit.CACHE: objectives.kv_pressure * worker.blocks_total / max(worker.blocks_held, 1),
        Limit.SEATS: objectives.kv_pressure * worker.seats / max(worker.running, 1),
    }
    limit = min(scales, key=scales.__getitem__)
    one_stream = min(done.steps / done.generated_tokens, 1)  # no step is smaller, however many workers there are
    scale = max(scales[limit], one_stream)

    longest = _longest_step(worker, done, objectives)
    if step_seconds(scale) > longest:
        limit = Limit.GAP
        too_large = scale
        scale = one_stream
        for _ in range(_BISECTIONS):
            middle = (scale * too_large) ** 0.5
            if step_seconds(middle) > longest:
                too_large = middle
            else:
                scale = middle
    seconds = done.steps / scale * step_seconds(scale)
    if scale < 1:  # it is beyond a limit, and a busy host may have made it slower than its costs say
        seconds *= max(done.busy_seconds / (done.steps * step_seconds(1)), 1)
    return seconds, limit


def _longest_step(worker: WorkerReport, done: Totals, objectives: DecodeScaling) -> float:
    """If one stream alone misses the objective, no number of workers meets it. Steps may then take twice as long."""
    planned = worker.step_share * objectives.inter_token_ms / 1e3
    alone = worker.costs.of(Work(1, done.keys / done.generated_tokens))
    return planned if alone < planned else 2 * alone
