"""What a worker would mean for a request, predicted from its report and the costs of its steps."""

from dataclasses import dataclass
from functools import cached_property

from batonserve.engine.cache.layout import CacheLayout
from batonserve.engine.step_planner import GROWTH_TOKENS, MOST_WASTE, step_limit
from batonserve.messages import HANDOFF_STEPS, Objectives
from batonserve.router.registry.interface import Member
from batonserve.step_costs import Work

HORIZON = 256
"""Few requests run to their `max_tokens`, so no more than this many of a request's future tokens are counted."""
_READ_COST = 0.25
"""Of a token's KV that is read from another worker, against computing it."""
_MOST_SLOWDOWN = 100.0
"""Of a prompt on a worker whose steps have no room for it. Such workers are then still ranked by their queues."""


@dataclass(frozen=True)
class Request:
    known: int
    """Its tokens so far."""
    blocks: int
    objectives: Objectives
    layout: CacheLayout


class Forecast:
    def __init__(self, member: Member, request: Request, cached: int, borrowable: int) -> None:
        """Of the request's tokens, this worker has the KV of `cached`, and it or a peer that of `borrowable`."""
        report = member.report
        self.member = member
        self.report = report
        self.request = request
        self.cached = cached
        self.borrowable = borrowable
        self._costs = report.costs
        self._step_limit = step_limit(report.costs, request.objectives.gap, report.step_share)
        self._queued_seconds = report.queued_seconds + report.deferred_seconds + member.claimed_ms / 1e3
        self._streams = Work(report.streams + member.claimed_streams, report.stream_tokens + member.claimed_tokens)
        self._with_stream = Work(self._streams.rows + 1, self._streams.keys + request.known)
        self.holds_streams = self._streams.rows > 0
        self.decode_seconds = self._costs.of(self._streams)
        """Of a step that only decodes."""

    # The prompt

    @cached_property
    def prompt_seconds(self) -> float:
        """Alone, for what no worker has cached."""
        return self._costs.prompt_seconds(self.borrowable, self.request.known, self.report.prompt_rows)

    @cached_property
    def first_token(self) -> float:
        """Seconds until it would have computed the prompt."""
        computing = (self._queued_seconds + self.prompt_seconds) * self._slowdown()
        loan = self._read_seconds(self.borrowable) + self.handoff_seconds if self.cached < self.borrowable else 0.0
        return self._step_seconds + self.wait_for_room + loan + computing

    @property
    def handoff_seconds(self) -> float:
        """That its taking a prompt's KV from another worker would add to the first token."""
        return HANDOFF_STEPS * self._step_seconds

    # The stream

    @cached_property
    def has_slack(self) -> bool:
        """Whether, with the stream, steps within the gap objective would still be efficient for prompts."""
        return self._costs.waste(self._with_stream, 0, self.report.step_rows, self._step_limit) <= MOST_WASTE

    @property
    def answer_seconds(self) -> float:
        """From the end of a prefill elsewhere until the end of a usual answer."""
        reading = self._read_seconds(self.request.known)
        return self.wait_for_room + reading + HORIZON * self._costs.of(self._with_stream)

    @cached_property
    def wait_for_room(self) -> float:
        """Until enough streams have ended for it to have a seat, blocks, and time in its steps for one more."""
        seats = self._with_stream.rows / self.report.seats - 1
        must_end = max(seats, self._excess_blocks(), self._excess_time(), 0)
        return must_end * HORIZON * self._step_seconds

    def _excess_blocks(self) -> float:
        """As a share of the pool."""
        report = self.report
        layout = self.request.layout
        promised = self.member.claimed_tokens + int(self._streams.rows) * GROWTH_TOKENS
        taken = report.blocks_held + report.blocks_wanted + layout.blocks_for(promised) * len(layout.groups)
        return (taken + self.request.blocks) / report.blocks_total - 1 if taken else 0.0

    def _excess_time(self) -> float:
        """As the share of its streams whose end would bring its steps within the gap objective."""
        seconds = self._costs.of(self._with_stream)
        if seconds <= self._step_limit or not self.holds_streams:
            return 0.0
        rows, keys, _ = self._with_stream
        saved_by_half = seconds - self._costs.of(Work(rows / 2, keys / 2))
        return min((seconds - self._step_limit) / (2 * saved_by_half + 1e-9), rows)

    # What both depend on

    @cached_property
    def _step_seconds(self) -> float:
        """Of the steps that it is running. A message waits for the end of one."""
        if not self._queued_seconds:
            return self.decode_seconds
        if not self.holds_streams:
            return min(self._queued_seconds, self._costs.of(Work(self.report.prompt_rows)))
        return max(min(self.decode_seconds + self._queued_seconds, self._step_limit), self.decode_seconds)

    def _read_seconds(self, tokens: int) -> float:
        return _READ_COST * (tokens - self.cached) * self.report.token_ms / 1e3

    def _slowdown(self) -> float:
        """How many times longer the prompt would take beside the streams than alone."""
        if not self.holds_streams:
            return 1.0
        span = self.borrowable, self.request.known
        beside = self._costs.prompt_seconds_beside(self._streams, *span, self.report.step_rows, self._step_limit)
        return min(beside / self.prompt_seconds, _MOST_SLOWDOWN)
