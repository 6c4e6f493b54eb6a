"""Times an ingress's answers."""

import contextlib
import secrets
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from batonserve.errors import RequestError
from batonserve.messages import Spent
from batonserve.router.answer import Answer
from batonserve.router.attempt import Attempt, Ending
from batonserve.router.readings import IngressReport
from batonserve.scaling import Scaling


@dataclass(eq=False)
class Timeline:
    """One answer's times, on the monotonic clock."""

    answer: Answer
    parent: dict[str, str]
    """The headers that name the client's trace."""
    began: float = field(default_factory=time.monotonic)
    attempts: list[tuple[float, Attempt]] = field(default_factory=list)
    first: float | None = None
    last: float = 0.0
    longest_gap: float = 0.0
    outcome: str = "cancelled"


class Meter:
    def __init__(self) -> None:
        self.report = IngressReport(f"ingress-{secrets.token_hex(4)}")
        self.scaling = Scaling()
        """For its objectives."""
        self.sinks: list[Callable[[Timeline], object]] = []
        """Each is given every answer's timeline, at its end."""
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
            self.report.outcomes[timeline.outcome] += 1
            for sink in self.sinks:
                sink(timeline)

    def attempt(self, timeline: Timeline, attempt: Attempt) -> None:
        if timeline.attempts:
            self.report.resumes[(timeline.attempts[-1][1].ending or Ending.DROPPED).name.lower()] += 1
        timeline.attempts.append((time.monotonic(), attempt))

    def tokens(self, timeline: Timeline, count: int) -> None:
        """Tokens that come together share the wait for them."""
        now = time.monotonic()
        if timeline.first is None:
            timeline.first = now
            self._opened(timeline, now - timeline.began)
            self._gaps.add(0.0, count - 1)
        else:
            self._gaps.add((gap := now - timeline.last) / count, count)
            timeline.longest_gap = max(timeline.longest_gap, gap)
        timeline.last = now

    def _opened(self, timeline: Timeline, seconds: float) -> None:
        report, answer = self.report, timeline.answer
        spent = answer.opening.spent or Spent()
        for name, value in (("first_token", seconds), ("queue", spent.queue), ("prefill", spent.prefill)):
            report.times[name].add(value)
        if spent.source:
            report.times["transfer"].add(spent.transfer)
        attempt = timeline.attempts[-1][1]
        alone = answer.record.prompt_length * attempt.placement.decode.member.report.token_ms / 1e3
        report.first_tokens += 1
        report.late_first_tokens += (late := seconds > self.scaling.first_token_limit(alone))
        report.found_late += late and not attempt.journey.deferred
        report.prompt_tokens += answer.record.prompt_length
        report.cached_tokens += answer.opening.cached_tokens
