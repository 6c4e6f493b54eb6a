"""How a request wants its tokens chosen, and when it wants them to stop."""

import numbers
from collections.abc import Sequence

import msgspec

from batonserve.errors import RequestError
from batonserve.kernels.draws import MAX_LOGPROBS

MAX_STOP_STRINGS = 32
MAX_STOP_LENGTH = 1024

# name: (type, least, greatest)
_RANGES: dict[str, tuple[type, float, float]] = {
    "temperature": (float, 0, 100),
    "top_p": (float, 0, 1),
    "top_k": (int, -1, 2**31 - 1),
    "min_p": (float, 0, 1),
    "seed": (int, -(2**63), 2**64 - 1),
    "max_tokens": (int, 1, 2**63 - 1),
    "logprobs": (int, 0, MAX_LOGPROBS),
}
_OPTIONAL = ("seed", "max_tokens", "logprobs")


class SamplingParams(msgspec.Struct, kw_only=True, omit_defaults=True):
    temperature: float = 1.0
    """0 takes the likeliest token."""
    top_p: float = 1.0
    """Keep the likeliest tokens that together have this probability. 0 keeps only the likeliest."""
    top_k: int = 0
    """Keep this many of the likeliest tokens. 0 and -1 keep all."""
    min_p: float = 0.0
    """Keep the tokens whose probability is at least this share of the greatest."""
    seed: int | None = None
    """With None, a seed is drawn for the request."""
    max_tokens: int | None = None
    """With None, or more than fit, generate to the end of the context."""
    stop: str | Sequence[str] | None = None
    """End before the first of these strings."""
    ignore_eos: bool = False
    logprobs: int | None = None
    """Report each token's logprob, with this many of the likeliest alternatives."""

    def __post_init__(self) -> None:
        for name, (kind, least, greatest) in _RANGES.items():
            value = getattr(self, name)
            if value is None and name in _OPTIONAL:
                continue
            accepted, noun = (numbers.Integral, "an integer") if kind is int else (numbers.Real, "a number")
            if not isinstance(value, accepted) or not least <= kind(value) <= greatest:
                raise RequestError(f"{name} must be {noun} from {least} to {greatest}, not {value!r:.40}.", name)
            setattr(self, name, kind(value))
        stops = self.stop_strings
        if len(stops) > MAX_STOP_STRINGS or not all(isinstance(s, str) and 0 < len(s) <= MAX_STOP_LENGTH for s in stops):
            raise RequestError(f"stop takes up to {MAX_STOP_STRINGS} strings of 1 to {MAX_STOP_LENGTH} characters.", "stop")

    @property
    def stop_strings(self) -> tuple[str, ...]:
        return (self.stop,) if self.stop and isinstance(self.stop, str) else tuple(self.stop or ())
