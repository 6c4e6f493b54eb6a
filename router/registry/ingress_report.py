"""What an ingress reports of itself. Ingresses share these through the registry."""

import bisect
from collections import Counter

import msgspec

BOUNDS = tuple(round(step * 10.0**power, 6) for power in range(-3, 2) for step in (1, 1.5, 2, 3, 5, 7))
"""Of every histogram's buckets, in seconds. One more bucket takes what is longer."""
TIMES = {
    "queue": "From a request's arrival at the worker that computes its prompt until that starts",
    "prefill": "From then until its first token, but for the wait for KV",
    "transfer": "From when a prompt's KV was all computed until its decode worker had it all",
    "first_token": "From a request's placement until its first token, at the ingress",
    "inter_token": "Between a request's tokens, at the ingress",
}


class Histogram(msgspec.Struct, array_like=True):
    counts: list[int] = msgspec.field(default_factory=lambda: [0] * (len(BOUNDS) + 1))
    total: float = 0.0

    def add(self, seconds: float, times: int = 1) -> None:
        self.counts[bisect.bisect_left(BOUNDS, seconds)] += times
        self.total += seconds * times


class IngressReport(msgspec.Struct):
    """Up to `deferred_tokens` and from `aborts`, how things stand. The rest count from the ingress's start."""

    id: str
    streams: int = 0
    weights_serial: int = 0
    """Of the weights that it gives new requests."""
    older_answers: int = 0
    """Those that are under way on others."""
    desired_revision: int = msgspec.field(default=0, name="goal")
    """The last revision of the desired state that it has read."""
    deferred_tokens: int = 0
    """Of the prompts that wait here for slack."""
    deferrals: int = 0
    found_late: int = 0
    """Requests that were deferred, or else had a late first token. So a backlog counts as it grows, not as it goes."""
    first_tokens: int = 0
    late_first_tokens: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    outcomes: dict[str, int] = msgspec.field(default_factory=Counter[str])
    resumes: dict[str, int] = msgspec.field(default_factory=Counter[str])
    """By how the attempt before ended."""
    times: dict[str, Histogram] = msgspec.field(default_factory=lambda: {name: Histogram() for name in TIMES})
    aborts: dict[str, bytes] = {}
    """Those that wait here for the other ingresses' answers, by a random name. Each is the keyed hash of a genkey."""
    aborted: dict[str, bool] = {}
    """For each of the others' `aborts`, whether it ended a generation here."""
