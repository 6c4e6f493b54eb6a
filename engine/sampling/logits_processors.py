"""What changes a sequence's logits before its draw. A resume replays it from the tokens, all but Mirostat's mu."""

from __future__ import annotations

import copy
import itertools
import math

from batonserve.engine.sampling.grammars import Grammars
from batonserve.engine.sampling.guide import Guide
from batonserve.engine.sampling.penalties import Penalties
from batonserve.errors import RequestError
from batonserve.kernels.draws import COLDEST
from batonserve.kernels.filters import pack_filters
from batonserve.messages import Record


class LogitsProcessors:
    def __init__(self, record: Record, grammars: Grammars) -> None:
        self.penalties = Penalties(record)
        self.guide = Guide(record, grammars)
        self.filters = SamplerFilters(record) if SamplerFilters.wanted(record) else None
        self._followed = record.prompt_length
        self.follow(record.tokens)

    @classmethod
    def of(cls, record: Record, grammars: Grammars) -> LogitsProcessors | None:
        """A sequence has them in all its steps or in none, since the sampler's sums depend on the logits' type."""
        params, thinking = record.params, record.thinking
        penalised = params.presence_penalty or params.frequency_penalty or params.repetition_penalty != 1
        guided = record.grammar is not None or (thinking and params.reasoning_max_tokens is not None)
        if not (
            penalised
            or guided
            or params.logit_bias
            or params.min_tokens
            or record.banned
            or record.allowed
            or SamplerFilters.wanted(record)
        ):
            return None
        markers = (*thinking.start, *thinking.end) if thinking else ()
        named = itertools.chain(params.logit_bias or (), record.stop_tokens, markers, *record.banned)
        if not (all(record.banned) and all(0 <= token < grammars.vocabulary for token in named)):
            raise RequestError(f"a token id is outside the vocabulary of {grammars.vocabulary}")
        if record.allowed and len(record.allowed) != 4 * -(-grammars.vocabulary // 32):
            raise RequestError(f"the allowed tokens are not those of a vocabulary of {grammars.vocabulary}")
        return cls(record, grammars)

    @property
    def mirostat(self) -> SamplerFilters | None:
        """Its next draw depends on the last one's surprise, so no drafted token can be verified in the same step."""
        return self.filters if self.filters and self.filters.mu is not None else None

    def fork(self) -> LogitsProcessors:
        """One that can follow a drafted token, and leave this as it is."""
        twin = copy.copy(self)
        twin.penalties = self.penalties.fork()
        twin.guide = self.guide.fork()
        return twin

    def follow(self, tokens: list[int]) -> None:
        """Take in the tokens generated since the last call."""
        for token in tokens[self._followed :]:
            self.guide.take(token)
        self._followed = len(tokens)
        self.penalties.follow(tokens)

    def may_end(self, tokens: list[int]) -> bool:
        """Whether a stop token would end the answer after these tokens."""
        self.follow(tokens)
        return self.guide.may_end


class SamplerFilters:
    """The samplers that a plain draw lacks, and Mirostat's state."""

    def __init__(self, record: Record) -> None:
        self._params = params = record.params
        self.mu: float | None = None
        if params.mirostat_mode:
            self.mu = 2 * params.mirostat_tau if record.mu is None else record.mu

    @staticmethod
    def wanted(record: Record) -> bool:
        params = record.params
        used = params.top_a or params.tfs < 1 or params.typical_p < 1 or params.smoothing_factor or params.mirostat_mode
        used = used or (params.temperature_last and params.temperature != 1 and (params.top_p < 1 or params.min_p))
        return bool(used) and params.temperature >= COLDEST and params.top_p > 0

    @property
    def draw_temperature(self) -> float:
        """That is left for the draw to apply."""
        return self._params.temperature if self._params.temperature_last else 1.0

    @property
    def words(self) -> bytes:
        params = self._params
        filters = params.top_k, params.top_p, params.top_a, params.min_p, params.tfs, params.typical_p
        first = 1.0 if params.temperature_last else params.temperature
        smoothing = params.smoothing_factor, params.smoothing_curve
        return pack_filters(first, filters, *smoothing, self.mu, self.draw_temperature)

    def learn(self, logprob: float) -> float:
        """Take in a token's logprob among those that were left to draw from, and give the new mu."""
        assert self.mu is not None
        self.mu -= self._params.mirostat_eta * (-logprob / math.log(2) - self._params.mirostat_tau)
        return self.mu
