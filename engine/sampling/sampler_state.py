"""How one sequence's tokens are drawn, and what is reported with them."""

from __future__ import annotations

from dataclasses import dataclass

from batonserve.engine.sampling.logits_processors import Shaper, Steering
from batonserve.kernels.draws import noise_key, pack_draw
from batonserve.messages import Record


@dataclass(frozen=True, slots=True)
class Sampling:
    draw: bytes
    """The options that the sampling kernel reads."""
    stop_tokens: frozenset[int] = frozenset()
    steering: Steering | None = None
    logprobs: int | None = None
    """The alternatives to report with each token's logprob, if that is wanted."""
    routed_experts: bool = False

    @classmethod
    def of(cls, record: Record, steering: Steering | None) -> Sampling:
        params = record.params
        assert params.seed is not None, "a record's parameters are complete"
        key = noise_key(params.seed, record.choice)
        logprobs = 0 if record.scored and params.logprobs is None else params.logprobs
        if steering and steering.shaper:  # which applies the filters itself
            draw = pack_draw(key, steering.shaper.draw_temperature, 0, 1.0, 0.0, 0 if steering.mirostat else None)
        else:
            temperature = params.temperature if params.top_p > 0 else 0.0
            top_k = max(params.top_k, 0)
            # An edited row's logprobs come from a second look at its own logits.
            draw = pack_draw(key, temperature, top_k, params.top_p, params.min_p, None if steering else logprobs)
        return cls(draw, frozenset(record.stop_tokens), steering, logprobs, params.return_routed_experts)

    @property
    def shaper(self) -> Shaper | None:
        return self.steering.shaper if self.steering else None

    @property
    def mirostat(self) -> Shaper | None:
        return self.steering.mirostat if self.steering else None

    def stops_at(self, token: int, earlier: list[int]) -> bool:
        """Whether this token ends the answer."""
        return token in self.stop_tokens and (self.steering is None or self.steering.may_end(earlier))
