"""What an ingress remembers of a request from one attempt to the next, and when it gives up on it.

A request that kills workers takes its neighbours down with it, so deaths alone do not tell it from them. Whoever has
seen two deaths with little progress between them is a *suspect*. An ingress runs its suspects one at a time, and fails
only the one whose worker dies again during that trial.
"""

from dataclasses import dataclass, field

from batonserve.errors import RequestError
from batonserve.messages import Output, Record, WorkerReport
from batonserve.router.placement import Needs
from batonserve.router.weights_pin import WeightsPin

MAX_DEATHS = 3
PROBATION_TOKENS = 8
"""So many tokens since its last worker died clear a request."""
MAX_REFUSALS = 3
MAX_MOVES = 3
"""A move for load's sake costs a request time, so after this many it stays."""


@dataclass(eq=False)
class Journey:
    record: Record
    pin: WeightsPin
    moves: int = 0
    deferred: bool = False
    refusals: dict[str, str] = field(default_factory=dict)
    """Each worker's reason."""
    _deaths: int = 0
    _length_at_death: int = 0

    @property
    def deaths(self) -> int:
        return self._deaths if len(self.record.tokens) < self._length_at_death + PROBATION_TOKENS else 0

    @property
    def suspect(self) -> bool:
        return self.deaths >= MAX_DEATHS - 1

    def take(self, outputs: list[Output]) -> None:
        self.record.tokens += (output.token for output in outputs)
        self.record.mu = outputs[-1].mu

    def needs(self, leaving: str | None = None, like: WorkerReport | None = None) -> Needs:
        """An answer is finished on the weights that it began with. After a death, one worker is at risk, not two."""
        first, avoid = self.pin.worker or like, {*self.refusals, leaving} if leaving else set(self.refusals)
        weights, numerics = (first.model_fingerprint, first.numerics_fingerprint) if first else (None, None)
        return Needs(avoid, weights, numerics, undivided=bool(self.deaths))

    def died(self, on_trial: bool) -> None:
        if on_trial and self.suspect:
            message = f"{MAX_DEATHS} workers in a row died while they ran this request, so it is not tried again."
            raise RequestError(message, status=422, code="request_kills_workers")
        self._deaths, self._length_at_death = self.deaths + 1, len(self.record.tokens)

    def refused(self, worker: str, reason: str) -> None:
        self.refusals[worker] = reason
        if len(self.refusals) >= MAX_REFUSALS:
            raise self.unserved()

    def unserved(self, waited: float = 0) -> RequestError:
        which = "with the weights that it began on " if self.pin.served else ""
        cause = next(reversed(self.refusals.values()), f"no worker {which}was available for {waited:g} s")
        return RequestError(f"The request could not be served: {cause}.", status=503)
