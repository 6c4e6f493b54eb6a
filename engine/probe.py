"""A short run at start-up that fingerprints an engine's arithmetic, checks its exactness, and times it."""

import hashlib
import time
from dataclasses import dataclass

from batonserve.engine.core import Activity, Engine
from batonserve.engine.step_predictor import timed_rows
from batonserve.errors import BatonError
from batonserve.messages import Output, PoolingTask, Record, encode
from batonserve.sampling_params import SamplingParams


@dataclass(frozen=True)
class Probe:
    numerics: str
    """Equal for engines that give the same bits."""
    exact: bool
    """Whether a token had the same logprobs, or the same hidden state, decoded as prefilled."""
    token_ms: float
    step_seconds: dict[int, float]
    """Of a few steps, by their rows."""


def probe(engine: Engine) -> Probe:
    dimensions, scheduler = engine.kernels.dimensions, engine.scheduler
    counted = scheduler.prefill_tokens, scheduler.generated_tokens
    # On a GPU, long enough to cross a segment of keys and to be limited by arithmetic.
    on_gpu = engine.kernels.backend.device == "cuda"
    prompt = _prompt(engine, min(600 if on_gpu else 24, dimensions.max_length - 2) + 1)
    found = _probe_pooling(engine, prompt) if engine.pooler else _probe_generation(engine, prompt)
    sizes = timed_rows(min(scheduler.max_rows, dimensions.max_length - 1), on_gpu)
    step_seconds = {rows: min(_time_step(engine, rows), _time_step(engine, rows)) for rows in sizes}
    scheduler.prefill_tokens, scheduler.generated_tokens = counted
    return Probe(*found, step_seconds)


def _prompt(engine: Engine, length: int) -> list[int]:
    return [(7919 * position + 13) % engine.kernels.dimensions.vocabulary for position in range(length)]


def _time_step(engine: Engine, rows: int) -> float:
    task = PoolingTask(rows - 1) if engine.pooler else None
    record = Record(_prompt(engine, rows), rows, SamplingParams(seed=0, max_tokens=1), pooling=task)
    sequence = engine.prepare_pooling("probe", record) if task else engine.prepare("probe", record)
    started = time.perf_counter()
    engine.scheduler.add(sequence)
    _step_until_stalled(engine)
    seconds = time.perf_counter() - started
    engine.cache.forget()
    return seconds


def _probe_generation(engine: Engine, prompt: list[int]) -> tuple[str, bool, float]:
    """The first three fields of a `Probe`."""
    length = len(prompt) - 1

    def run(tokens: list[int], count: int) -> list[tuple[int, object, object]]:
        params = SamplingParams(seed=0, max_tokens=count, logprobs=min(20, engine.kernels.dimensions.vocabulary))
        outputs = list(engine.run([engine.prepare("probe", Record(tokens, len(tokens), params))]))
        engine.cache.forget()
        _check(outputs[-1])
        return [(output.token, output.logprob, output.top) for output in outputs]

    decoded = run(prompt[:-1], 2) if length else []
    whole = [*prompt[:-1], decoded[0][0]] if length else prompt
    started = time.perf_counter()
    prefilled = run(whole, 1)
    token_ms = (time.perf_counter() - started) * 1e3 / len(whole)
    return hashlib.sha256(encode(prefilled)).hexdigest()[:16], decoded[1:] in ([], prefilled), token_ms


def _probe_pooling(engine: Engine, prompt: list[int]) -> tuple[str, bool, float]:
    """A chunk of one token runs as a decoding row, so the prompt is pooled once with its last token held back."""

    def run(known: int) -> bytes:
        record = Record(prompt, len(prompt), SamplingParams(), pooling=PoolingTask(len(prompt) - 1))
        sequence = engine.prepare_pooling("probe", record)
        del sequence.tokens[known:]
        engine.scheduler.add(sequence)
        outputs = _step_until_stalled(engine)
        sequence.tokens[known:] = prompt[known:]
        (output,) = outputs + _step_until_stalled(engine)
        engine.cache.forget()
        _check(output)
        assert output.prompt_report, "a pooled prompt's result is in its report"
        return output.prompt_report.pooled

    decoded = run(max(len(prompt) - 1, 1))
    started = time.perf_counter()
    prefilled = run(len(prompt))
    token_ms = (time.perf_counter() - started) * 1e3 / len(prompt)
    return hashlib.sha256(prefilled).hexdigest()[:16], decoded == prefilled, token_ms


def _step_until_stalled(engine: Engine) -> list[Output]:
    outputs = engine.step()
    while engine.activity is not Activity.STALLED:
        outputs += engine.step()
    return outputs


def _check(output: Output) -> None:
    if output.error:
        raise BatonError(f"The model failed on a trial prompt. {output.error.message}")
