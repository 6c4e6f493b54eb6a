"""A short run at start-up that fingerprints an engine's arithmetic, checks its exactness, and times it."""

import hashlib
import time
from dataclasses import dataclass

from batonserve.engine.core import Engine
from batonserve.errors import BatonError
from batonserve.messages import Record, encode
from batonserve.sampling_params import SamplingParams


@dataclass(frozen=True)
class Probe:
    numerics: str
    """Equal for engines that give the same bits."""
    exact: bool
    """Whether a token had the same logprobs decoded as prefilled."""
    token_ms: float


def probe(engine: Engine) -> Probe:
    dimensions, scheduler = engine.kernels.dimensions, engine.scheduler
    counted = scheduler.prefill_tokens, scheduler.generated_tokens
    # On a GPU, long enough to cross a segment of keys and to be limited by arithmetic.
    length = min(600 if engine.kernels.backend.device == "cuda" else 24, dimensions.max_length - 2)
    prompt = [(7919 * position + 13) % dimensions.vocabulary for position in range(length + 1)]

    def run(tokens: list[int], count: int) -> list[tuple[int, object, object]]:
        params = SamplingParams(seed=0, max_tokens=count, logprobs=min(20, dimensions.vocabulary))
        outputs = list(engine.run([engine.prepare("probe", Record(tokens, len(tokens), params))]))
        engine.cache.forget()
        if error := outputs[-1].error:
            raise BatonError(f"The model failed on a trial prompt. {error.message}")
        return [(output.token, output.logprob, output.top) for output in outputs]

    decoded = run(prompt[:-1], 2) if length else []
    whole = [*prompt[:-1], decoded[0][0]] if length else prompt
    started = time.perf_counter()
    prefilled = run(whole, 1)
    token_ms = (time.perf_counter() - started) * 1e3 / len(whole)
    scheduler.prefill_tokens, scheduler.generated_tokens = counted
    return Probe(hashlib.sha256(encode(prefilled)).hexdigest()[:16], decoded[1:] in ([], prefilled), token_ms)
