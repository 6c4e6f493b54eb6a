"""What an ingress remembers of a request from one attempt to the next, and when it gives up on it.

A request that kills workers takes its neighbours down with it, so deaths alone do not tell it from them. Whoever has
seen two deaths with little progress between them is a *suspect*. An ingress runs its suspects one at a time, and fails
only the one whose worker dies again during that trial.
"""

import asyncio
from dataclasses import dataclass, field, replace

from batonserve.errors import RequestError
from batonserve.messages import Output, Record, WorkerReport
from batonserve.router.dispatch.ingress_state import IngressState
from batonserve.router.dispatch.placement import Needs
from batonserve.router.dispatch.weights_binding import WeightsBinding

MAX_DEATHS = 3
PROBATION_TOKENS = 8
"""So many tokens since its last worker died clear a request."""
MAX_REFUSALS = 3
MAX_MOVES = 3
"""A move for load's sake costs a request time, so after this many it stays."""


def _now() -> float:
    return asyncio.get_running_loop().time()


@dataclass(eq=False)
class RequestState:
    record: Record
    binding: WeightsBinding
    ingress: IngressState
    moves: int = 0
    refusals: dict[str, str] = field(default_factory=dict)
    """Each worker's reason."""
    sibling: WorkerReport | None = None
    """As in `Needs`."""
    _cached_tokens: int = 0
    _arrived: float = field(default_factory=_now)
    _deaths: int = 0
    _length_at_death: int = 0

    @property
    def deaths(self) -> int:
        """Those of its workers that still count against it."""
        is_cleared = len(self.record.tokens) >= self._length_at_death + PROBATION_TOKENS
        return 0 if is_cleared else self._deaths

    @property
    def is_suspect(self) -> bool:
        return self.deaths >= MAX_DEATHS - 1

    @property
    def may_move(self) -> bool:
        return self.moves < MAX_MOVES

    @property
    def is_under_way(self) -> bool:
        """Whether its answer has a token."""
        return len(self.record.tokens) > self.record.prompt_length

    @property
    def scores_prompt(self) -> bool:
        return self.record.params.prompt_logprobs is not None and not self.is_under_way

    @property
    def only_scores(self) -> bool:
        return bool(self.record.trace) or (self.scores_prompt and self.record.params.max_tokens == 1)

    @property
    def computed_tokens(self) -> int:
        """Those that workers have computed for it, once it has begun. Work that a failure has wasted is left out."""
        return len(self.record.tokens) - self._cached_tokens if self.is_under_way else 0

    def seconds_waited(self) -> float:
        """For its first token, or 0 once that has come."""
        return 0.0 if self.is_under_way else _now() - self._arrived

    def append(self, outputs: list[Output]) -> None:
        self.record.tokens += (output.token for output in outputs)
        self.record.mu = outputs[-1].mu
        if report := outputs[0].prompt_report:
            self._cached_tokens = report.cached_tokens

    def needs(self, leaving: str | None = None, like: WorkerReport | None = None) -> Needs:
        """An answer is finished on the weights that it began with. After a death, one worker is at risk, not two."""
        avoid = set(self.refusals)
        if leaving:
            avoid.add(leaving)
        record = self.record
        needs = Needs(
            avoid,
            undivided=self.deaths > 0 or bool(record.prediction),
            pooling=record.pooling is not None,
            scores_prompt=self.scores_prompt,
            only_scores=self.only_scores,
            sibling=None if self.is_under_way or self.deaths else self.sibling,  # by then it may be gone
            scaling=self.ingress.scaling,
        )
        first = self.binding.worker or like
        if not first:
            return needs
        return replace(needs, weights=first.model_fingerprint, numerics=first.numerics_fingerprint)

    def record_death(self, on_trial: bool) -> None:
        """Raises if the request is to blame."""
        if on_trial and self.is_suspect:
            message = f"{MAX_DEATHS} workers in a row died while they ran this request, so it is not tried again."
            raise RequestError(message, status=422, code="request_kills_workers")
        self._deaths = self.deaths + 1
        self._length_at_death = len(self.record.tokens)

    def record_refusal(self, worker: str, reason: str) -> None:
        """Raises once enough workers have refused."""
        self.refusals[worker] = reason
        if len(self.refusals) >= MAX_REFUSALS:
            raise self.unserved_error()

    def unserved_error(self, waited: float = 0) -> RequestError:
        if self.refusals:
            cause = list(self.refusals.values())[-1]
        elif self.binding.served:
            cause = f"no worker with the weights that it began on was available for {waited:g} s"
        else:
            cause = f"no worker was available for {waited:g} s"
        return RequestError(f"The request could not be served: {cause}.", status=503)
