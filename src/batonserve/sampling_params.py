"""How a request wants its tokens chosen, and when it wants them to stop. Each field is also one of the HTTP API's."""

import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import msgspec

from batonserve.errors import RequestError
from batonserve.kernels.draws import MAX_LOGPROBS

MAX_CHOICES = 128
MAX_STOP_STRINGS = 32
MAX_STRING_LENGTH = 1024
MAX_LISTED = 1024
"""Of biases, bad words and stop tokens."""
MAX_BAD_WORD_LENGTH = 128
MAX_ALLOWED = 2**19
MAX_TRACE = 2**20
_MOST = 2**31 - 1
LAST_PRIORITY = _MOST
LogprobsMode = Literal["raw_logprobs", "processed_logprobs", "raw_logits", "processed_logits"]

# name: (type, least, greatest)
RANGES: dict[str, tuple[type, float, float]] = {
    "temperature": (float, 0, 100),
    "top_p": (float, 0, 1),
    "top_k": (int, -1, _MOST),
    "min_p": (float, 0, 1),
    "typical_p": (float, 0, 1),
    "top_a": (float, 0, 100),
    "tfs": (float, 0, 1),
    "smoothing_factor": (float, 0, 100),
    "smoothing_curve": (float, 1, 100),
    "mirostat_mode": (int, 0, 2),
    "mirostat_tau": (float, 0, 100),
    "mirostat_eta": (float, 0, 100),
    "seed": (int, -(2**63), 2**64 - 1),
    "n": (int, 1, MAX_CHOICES),
    "best_of": (int, 1, MAX_CHOICES),
    "presence_penalty": (float, -2, 2),
    "frequency_penalty": (float, -2, 2),
    "repetition_penalty": (float, 0.01, 100),
    "repetition_penalty_range": (int, 0, _MOST),
    "repetition_penalty_slope": (float, 0, 1),
    "max_tokens": (int, 1, 2**63 - 1),
    "min_tokens": (int, 0, _MOST),
    "reasoning_max_tokens": (int, 0, _MOST),
    "logprobs": (int, 0, MAX_LOGPROBS),
    "prompt_logprobs": (int, 0, MAX_LOGPROBS),
    "truncate_prompt_tokens": (int, -1, _MOST),
    "priority": (int, -(2**31), LAST_PRIORITY),
}
GUIDES = ("guided_json", "guided_regex", "guided_choice", "guided_grammar", "structural_tag")


class StructuredOutputsParams(msgspec.Struct, kw_only=True, omit_defaults=True):
    """vLLM's newer spelling of the `guided_` fields."""

    json: str | dict[str, Any] | None = None
    regex: str | None = None
    choice: Sequence[str] | None = None
    grammar: str | None = None
    structural_tag: str | dict[str, Any] | None = None
    json_object: bool | None = None

    def guides(self) -> dict[str, Any]:
        """As fields of `SamplingParams`."""
        values = self.json, self.regex, self.choice, self.grammar, self.structural_tag
        given = {name: value for name, value in zip(GUIDES, values, strict=True) if value is not None}
        return given or ({"guided_json": {"type": "object"}} if self.json_object else {})


class SamplingParams(msgspec.Struct, kw_only=True, omit_defaults=True):
    temperature: float = 1.0
    """0 takes the likeliest token."""
    temperature_last: bool = False
    """Apply the temperature after the filters, and not before."""
    top_p: float = 1.0
    """Keep the likeliest tokens that together have this probability. 0 keeps only the likeliest."""
    top_k: int = 0
    """Keep this many of the likeliest tokens. 0 and -1 keep all."""
    min_p: float = 0.0
    """Keep the tokens whose probability is at least this share of the greatest."""
    typical_p: float = 1.0
    """Keep the tokens whose surprise is nearest to the entropy, while together they have less than this probability."""
    top_a: float = 0.0
    """Keep the tokens whose probability is at least this times the square of the greatest."""
    tfs: float = 1.0
    """Tail-free sampling: keep the likeliest tokens that have this share of the sorted probabilities' curvature."""
    smoothing_factor: float = 0.0
    """Quadratic smoothing: a logit's distance from the greatest becomes this times its square. 0 leaves it."""
    smoothing_curve: float = 1.0
    """Above 1, part of the square becomes a cube."""
    mirostat_mode: int = 0
    """2 holds the answer's mean surprise near `mirostat_tau` bits, with Mirostat 2."""
    mirostat_tau: float = 5.0
    mirostat_eta: float = 0.1
    """How fast Mirostat corrects itself."""
    seed: int | None = None
    """With None, a seed is drawn for the request."""
    n: int = 1
    best_of: int | None = None
    """Generate this many answers, and keep the `n` with the best mean logprob."""

    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    """Unlike the other two, it counts the prompt's tokens."""
    repetition_penalty_range: int = 0
    """It counts only the last so many tokens. 0 counts all."""
    repetition_penalty_slope: float = 1.0
    """The share of it that applies to a token which is only in the older half of those."""
    logit_bias: dict[int, float] | None = None
    bad_words: Sequence[str] | None = None
    bad_words_token_ids: Sequence[int] | None = None
    allowed_token_ids: Sequence[int] | None = None
    """Draw only these. The end-of-sequence token can come only if it is among them."""
    trace_decode_token_ids: Sequence[int] | None = None
    """Draw nothing, and score these as the whole answer, with the logprobs that they would have had if drawn."""

    max_tokens: int | None = None
    """With None, or more than fit, generate to the end of the context."""
    min_tokens: int = 0
    reasoning_max_tokens: int | None = None
    stop: str | Sequence[str] | None = None
    """End before the first of these strings."""
    stop_token_ids: Sequence[int] | None = None
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    detokenize: bool = True
    """If not, the answer has token ids and no text."""

    guided_json: str | dict[str, Any] | None = None
    guided_regex: str | None = None
    guided_choice: Sequence[str] | None = None
    guided_grammar: str | None = None
    """In Lark's syntax or GBNF."""
    structural_tag: str | dict[str, Any] | None = None
    structured_outputs: StructuredOutputsParams | None = None

    logprobs: int | None = None
    """Report each token's logprob, with this many of the likeliest alternatives."""
    prompt_logprobs: int | None = None
    return_routed_experts: bool = False
    """Report the experts that each token used in each layer."""
    truncate_prompt_tokens: int | None = None
    """Keep the prompt's last so many tokens. -1 keeps as many as leave room for the answer."""
    cache_salt: str | None = None
    """Only requests with the same salt share cached prefixes."""
    priority: int = 0
    """Lower goes first."""

    def __post_init__(self) -> None:
        for name, default in _DEFAULTS.items():
            if (value := getattr(self, name)) is not default:
                setattr(
                    self, name, _number(name, value, *RANGES[name]) if name in RANGES else _CHECKS[name](name, value)
                )
        if self.n > (self.best_of or self.n):
            raise RequestError(f"best_of is {self.best_of}, which is less than n.", "best_of")
        if self.min_tokens > (self.max_tokens or self.min_tokens):
            raise RequestError(f"min_tokens is {self.min_tokens}, which is more than max_tokens.", "min_tokens")
        if self.mirostat_mode == 1:
            raise RequestError("mirostat_mode must be 0 or 2: there is no Mirostat 1.", "mirostat_mode")
        if self.truncate_prompt_tokens == 0:
            raise RequestError("truncate_prompt_tokens must be -1 or positive.", "truncate_prompt_tokens")
        if len(guides := [name for name in (*GUIDES, "structured_outputs") if getattr(self, name) is not None]) > 1:
            raise RequestError(f"Give only one of {' and '.join(guides)}.", guides[-1])
        if self.stop and not self.detokenize:
            raise RequestError("stop needs the answer's text, and detokenize is false. Use stop_token_ids.", "stop")
        if self.trace_decode_token_ids and (self.best_of or self.n) > 1:
            raise RequestError("trace_decode_token_ids is one answer, so n and best_of must be 1.", "n")
        if self.trace_decode_token_ids and self.mirostat_mode:
            raise RequestError("Mirostat cannot follow trace_decode_token_ids, which it may rule out.", "mirostat_mode")

    @property
    def stop_strings(self) -> tuple[str, ...]:
        return (self.stop,) if self.stop and isinstance(self.stop, str) else tuple(self.stop or ())


def _number(name: str, value: Any, kind: type, least: float, greatest: float) -> Any:
    accepted, noun = (numbers.Integral, "an integer") if kind is int else (numbers.Real, "a number")
    if isinstance(value, bool) or not isinstance(value, accepted) or not least <= value <= greatest:  # type: ignore[operator]
        raise RequestError(f"{name} must be {noun} from {least} to {greatest}, not {value!r:.40}.", name.split()[0])
    return kind(value)


def _instance(kinds: type | tuple[type, ...], noun: str) -> Callable[[str, Any], Any]:
    def check(name: str, value: Any) -> Any:
        if not isinstance(value, kinds):
            raise RequestError(f"{name} must be {noun}, not {value!r:.40}.", name)
        return value

    return check


def _strings(most: int, longest: int) -> Callable[[str, Any], Any]:
    def check(name: str, value: Any) -> Any:
        fits = isinstance(value, list | tuple) and len(value) <= most
        if not (fits and all(isinstance(item, str) and 0 < len(item) <= longest for item in value)):
            raise RequestError(f"{name} takes up to {most} strings of 1 to {longest} characters.", name)
        return value

    return check


def _stop(name: str, value: Any) -> Any:
    _strings(MAX_STOP_STRINGS, MAX_STRING_LENGTH)(name, [value] * bool(value) if isinstance(value, str) else value)
    return value


def _salt(name: str, value: Any) -> Any:
    if not (isinstance(value, str) and len(value) <= MAX_STRING_LENGTH):
        raise RequestError(f"{name} must be a string of up to {MAX_STRING_LENGTH} characters.", name)
    return value


def _token_ids(name: str, value: Any) -> list[int]:
    if not (isinstance(value, list | tuple | set) and len(value) <= MAX_LISTED):
        raise RequestError(f"{name} takes up to {MAX_LISTED} token ids.", name)
    return [_number(f"{name} has a token id that", token, int, 0, _MOST) for token in value]


def _many_token_ids(most: int) -> Callable[[str, Any], Any]:
    """The preprocessor checks each id, since it knows the vocabulary."""

    def check(name: str, value: Any) -> Any:
        if not (isinstance(value, list | tuple | range) and 0 < len(value) <= most):
            raise RequestError(f"{name} takes a list of 1 to {most} token ids.", name)
        return value

    return check


def _biases(name: str, value: Any) -> dict[int, float]:
    if not (isinstance(value, Mapping) and len(value) <= MAX_LISTED):
        raise RequestError(f"{name} maps up to {MAX_LISTED} token ids to numbers.", name)
    keys = [int(key) if isinstance(key, str) and key.isdecimal() and len(key) < 40 else key for key in value]
    biases = [_number(f"{name} has a value that", bias, float, -100, 100) for bias in value.values()]
    return dict(zip(_token_ids(name, keys), biases, strict=True))


_DEFAULTS = {field.name: field.default for field in msgspec.structs.fields(SamplingParams)}
_CHECKS: dict[str, Callable[[str, Any], Any]] = {
    "logit_bias": _biases,
    "bad_words": _strings(MAX_LISTED, MAX_BAD_WORD_LENGTH),
    "allowed_token_ids": _many_token_ids(MAX_ALLOWED),
    "trace_decode_token_ids": _many_token_ids(MAX_TRACE),
    "structured_outputs": _instance(StructuredOutputsParams, "a StructuredOutputsParams"),
    "stop": _stop,
    "cache_salt": _salt,
    "guided_choice": _strings(16384, 16384),
    **dict.fromkeys(("bad_words_token_ids", "stop_token_ids"), _token_ids),
    **dict.fromkeys(("guided_regex", "guided_grammar"), _instance(str, "a string")),
    **dict.fromkeys(("guided_json", "structural_tag"), _instance((str, dict), "an object, or JSON text")),
    **{name: _instance(bool, "true or false") for name, default in _DEFAULTS.items() if isinstance(default, bool)},
}
