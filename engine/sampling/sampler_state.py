"""How one sequence's tokens are drawn, and what is reported with them."""

from __future__ import annotations

from dataclasses import dataclass

from batonserve.engine.sampling.logits_processors import LogitsProcessors, SamplerFilters
from batonserve.kernels.draws import COLDEST, noise_key, pack_draw, with_token
from batonserve.messages import Record
from batonserve.sampling_params import LogprobsMode


@dataclass(frozen=True, slots=True)
class Sampling:
    draw: bytes
    """The options that the sampling kernel reads."""
    stop_tokens: frozenset[int] = frozenset()
    processors: LogitsProcessors | None = None
    logprobs: int | None = None
    """The alternatives to report with each token's logprob, if that is wanted."""
    routed_experts: bool = False
    mode: LogprobsMode = "raw_logprobs"
    """Of its answer's logprobs. Any other than this takes the `ModeScorer`."""
    prompt_mode: LogprobsMode = "raw_logprobs"
    """As in vLLM, a prompt's tokens pass through no sampler."""
    trace: tuple[int, ...] = ()
    """As in the record."""

    @classmethod
    def of(cls, record: Record, processors: LogitsProcessors | None) -> Sampling:
        params = record.params
        assert params.seed is not None, "a record's parameters are complete"
        key = noise_key(params.seed, record.choice)
        logprobs = 0 if record.scored and params.logprobs is None else params.logprobs
        if processors and processors.filters:  # which applies the filters itself
            draw = pack_draw(key, processors.filters.draw_temperature, 0, 1.0, 0.0, 0 if processors.mirostat else None)
        else:
            temperature = params.temperature if params.top_p > 0 else 0.0
            top_k = max(params.top_k, 0)
            # An edited row's logprobs come from a second look at its own logits.
            draw = pack_draw(key, temperature, top_k, params.top_p, params.min_p, None if processors else logprobs)
        return cls(
            draw,
            frozenset(() if record.trace else record.stop_tokens),
            processors,
            logprobs,
            params.return_routed_experts,
            _answer_mode(record, processors),
            "raw_logits" if record.logprobs_mode.endswith("logits") else "raw_logprobs",
            record.trace,
        )

    def draw_for(self, index: int) -> bytes:
        """The options for the answer's token of this index."""
        return with_token(self.draw, self.trace[index]) if index < len(self.trace) else self.draw

    @property
    def filters(self) -> SamplerFilters | None:
        return self.processors.filters if self.processors else None

    @property
    def mirostat(self) -> SamplerFilters | None:
        return self.processors.mirostat if self.processors else None

    def stops_at(self, token: int, earlier: list[int]) -> bool:
        """Whether this token ends the answer."""
        return token in self.stop_tokens and (self.processors is None or self.processors.may_end(earlier))


def _answer_mode(record: Record, processors: LogitsProcessors | None) -> LogprobsMode:
    """Where nothing changes the logits, processed values are the raw ones, and so have a scored prompt's bits."""
    params = record.params
    if params.logprobs is None:
        return "raw_logprobs"
    is_greedy = params.temperature < COLDEST or params.top_p == 0
    is_plain = params.temperature == 1 and params.top_k <= 0 and params.top_p == 1 and not params.min_p
    if processors or not (is_greedy or is_plain):
        return record.logprobs_mode
    return "raw_logits" if record.logprobs_mode.endswith("logits") else "raw_logprobs"
