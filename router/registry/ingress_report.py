"""What an ingress reports of itself. Ingresses share these through the registry."""

import bisect
from collections import Counter

import msgspec

BOUNDS = tuple(round(step * 10.0**power, 6) for power in range(-3, 3) for step in (1, 1.5, 2, 3, 5, 7))
"""Of every histogram's buckets, in seconds. One more bucket takes what is longer."""
AUDIT_OUTCOMES = "agreed", "faulty", "undecided"
TIMES = {
    "queue": "From a request's arrival at the worker that computes its prompt until that starts",
    "prefill": "From then until its first token, but for the wait for KV",
    "transfer": "From when a prompt's KV was all computed until its decode worker had it all",
    "first_token": "From a request's arrival at the ingress until an answer's first token",
    "inter_token": "Between a request's tokens, at the ingress",
    "end_to_end": "From a request's arrival at the ingress until an answer's last token",
}


class Histogram(msgspec.Struct, array_like=True):
    counts: list[int] = msgspec.field(default_factory=lambda: [0] * (len(BOUNDS) + 1))
    total: float = 0.0

    def add(self, seconds: float, times: int = 1) -> None:
        self.counts[bisect.bisect_left(BOUNDS, seconds)] += times
        self.total += seconds * times


class Usage(msgspec.Struct):
    """Of one API key, on one ingress."""

    open: int = 0
    requests: int = 0
    refused: int = 0
    """Requests beyond its limits, which are not among the others."""
    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0

    @property
    def tokens(self) -> int:
        return self.prompt_tokens + self.generated_tokens


class IngressReport(msgspec.Struct):
    """Up to `desired_revision` and from `aborts`, how things stand. The rest count from the ingress's start."""

    id: str
    streams: int = 0
    weights_serial: int = 0
    """Of the weights that it gives new requests."""
    older_answers: int = 0
    """Those that are under way on others."""
    desired_revision: int = msgspec.field(default=0, name="goal")
    """The last revision of the desired state that it has read."""
    first_tokens: int = 0
    late_first_tokens: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    outcomes: dict[str, int] = msgspec.field(default_factory=Counter[str])
    resumes: dict[str, int] = msgspec.field(default_factory=Counter[str])
    """By how the attempt before ended."""
    times: dict[str, Histogram] = msgspec.field(default_factory=lambda: {name: Histogram() for name in TIMES})
    usage: dict[str, Usage] = {}
    """By the names of the API keys that it has seen."""
    aborts: dict[str, bytes] = {}
    """Those that wait here for the other ingresses' answers, by a random name. Each is the keyed hash of a genkey."""
    aborted: dict[str, bool] = {}
    """For each of the others' `aborts`, whether it ended a generation here."""
    problem: str = ""
    """Why it cannot take in the file of API keys."""
    audits: dict[str, int] = msgspec.field(default_factory=lambda: dict.fromkeys(AUDIT_OUTCOMES, 0))
    dispute: str = ""
    """Which workers an audit has found to differ, if it could not tell the wrong one."""
