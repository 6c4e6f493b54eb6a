"""Times an ingress's answers."""

import contextlib
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from batonserve.errors import RequestError
from batonserve.messages import PromptReport, Record, Spent
from batonserve.router.call import Call, current_call
from batonserve.router.dispatch.attempt import Attempt, Ending
from batonserve.router.dispatch.ingress_state import IngressState


class Answer(Protocol):
    """A generated one, or a pooled prompt."""

    record: Record
    prompt_report: PromptReport
    length: int
    """Its generated tokens so far."""


@dataclass(eq=False)
class Timeline:
    """One answer's times, on the monotonic clock."""

    answer: Answer
    parent: dict[str, str]
    """The headers that name the client's trace."""
    call: Call = field(default_factory=current_call)
    began: float = field(default_factory=time.monotonic)
    attempts: list[tuple[float, Attempt]] = field(default_factory=list)
    first: float | None = None
    last: float = 0.0
    longest_gap: float = 0.0
    outcome: str = "cancelled"


TimelineSink = Callable[[Timeline], object]
"""Is given every answer's timeline, at its end."""


class LatencyTracker:
    def __init__(self, ingress: IngressState, sinks: Sequence[TimelineSink]) -> None:
        self.report = ingress.report
        self._ingress = ingress
        self._sinks = sinks
        self._gaps = self.report.times["inter_token"]

    @contextlib.contextmanager
    def watch(self, answer: Answer, parent: dict[str, str]) -> Iterator[Timeline]:
        timeline = Timeline(answer, parent)
        self.report.streams += 1
        try:
            yield timeline
        except RequestError:
            timeline.outcome = "error"
            raise
        finally:
            self.report.streams -= 1
            self._record_end(timeline)
            for sink in self._sinks:
                sink(timeline)

    def attempt(self, timeline: Timeline, attempt: Attempt) -> None:
        if timeline.attempts:
            _, previous = timeline.attempts[-1]
            ending = previous.ending or Ending.DROPPED
            self.report.resumes[ending.name.lower()] += 1
        timeline.attempts.append((time.monotonic(), attempt))

    def tokens(self, timeline: Timeline, count: int) -> None:
        """Tokens that come together share the wait for them."""
        now = time.monotonic()
        if timeline.first is None:
            timeline.first = now
            self._record_first_token(timeline, now)
            self._gaps.add(0.0, count - 1)
        else:
            gap = now - timeline.last
            self._gaps.add(gap / count, count)
            timeline.longest_gap = max(timeline.longest_gap, gap)
        timeline.last = now
        if not timeline.answer.record.pooling:
            timeline.call.tenant.usage.generated_tokens += count

    def _record_end(self, timeline: Timeline) -> None:
        call = timeline.call
        record = timeline.answer.record
        self.report.outcomes[timeline.outcome] += 1
        if timeline.outcome not in ("cancelled", "abort", "error"):
            self.report.times["end_to_end"].add(timeline.last - call.arrived)
        call.outcomes.add(timeline.outcome)
        call.prompt_tokens += 0 if record.choice else record.prompt_length
        call.generated_tokens += timeline.answer.length

    def _record_first_token(self, timeline: Timeline, now: float) -> None:
        """Lateness counts from the placement, since the autoscaler cures it with workers."""
        report = self.report
        answer = timeline.answer
        spent = answer.prompt_report.spent or Spent()
        report.times["first_token"].add(now - timeline.call.arrived)
        report.times["queue"].add(spent.queue)
        report.times["prefill"].add(spent.prefill)
        if spent.source:
            report.times["transfer"].add(spent.transfer)
        _, attempt = timeline.attempts[-1]
        prefill_seconds = attempt.worker.costs.prompt_seconds(
            0, answer.record.prompt_length, attempt.worker.prompt_rows
        )
        report.first_tokens += 1
        if now - timeline.began > self._ingress.scaling.first_token_limit(prefill_seconds):
            report.late_first_tokens += 1
        report.prompt_tokens += answer.record.prompt_length
        report.cached_tokens += answer.prompt_report.cached_tokens
        if not answer.record.choice:
            timeline.call.tenant.usage.cached_tokens += answer.prompt_report.cached_tokens
