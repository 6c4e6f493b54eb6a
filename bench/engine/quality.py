"""`baton bench quality`: perplexity, KL divergence from the unquantised model, size and speed, for each format."""

import gc
import math
import time
from pathlib import Path
from typing import Any

import numpy as np
from rich.table import Table

from batonserve.bench.engine.throughput import device_name
from batonserve.engine.builder import build_engine
from batonserve.engine.calibration import short_context
from batonserve.engine.config import EngineConfig, make_engine_config
from batonserve.engine.core import Engine
from batonserve.engine.teacher_forcing import read_logits, read_windows
from batonserve.errors import BatonError
from batonserve.kernels.tensor import convert
from batonserve.messages import Record
from batonserve.models.loading.quantized.formats import FORMATS
from batonserve.sampling_params import SamplingParams
from batonserve.settings import make_settings

_TIMED_TOKENS = 48


def run(given: dict[str, Any], text: Path, tokens: int, variants: list[str]) -> dict[str, Any]:
    """A variant is a format that is applied while loading, `kv-fp8`, `kv-int8`, or a quantised checkpoint."""
    given = {"dtype": "bfloat16"} | given | {"enable_prefix_caching": False}
    engine_configs = [
        short_context(make_engine_config(make_settings(**given | change))) for change in [{}, *map(_settings, variants)]
    ]
    if len({engine_config.dimensions.vocabulary for engine_config in engine_configs}) > 1:
        raise BatonError("A checkpoint has another vocabulary than the model.")
    windows, reference, results = read_windows(text, engine_configs[0], tokens), list[np.ndarray](), []
    for name, engine_config in zip([engine_configs[0].dtype, *variants], engine_configs, strict=True):
        results.append({"format": name} | _measure(engine_config, windows, reference))
        gc.collect()
    scored = sum(len(window) - 1 for window in windows)
    return {"model": given["model"], "device": device_name(engine_configs[0]), "tokens": scored, "results": results}


def table(report: dict[str, Any]) -> Table:
    shown = Table("format", "perplexity", "change", "KL", "layers, MB", "KV, kB a token", "tokens/s", box=None)
    shown.title = f"{report['model']} on {report['device']}, {report['tokens']:,} tokens"
    for row in report["results"]:
        change = row["perplexity"] / report["results"][0]["perplexity"] - 1
        sizes = f"{row['layer_bytes'] / 1e6:,.0f}", f"{row['kv_bytes'] / 1e3:.1f}", f"{row['tokens_per_second']:.1f}"
        shown.add_row(row["format"], f"{row['perplexity']:.2f}", f"{change:+.1%}", f"{row['kl']:.4f}", *sizes)
    return shown


def _settings(variant: str) -> dict[str, str]:
    if variant in FORMATS:
        return {"quantization": variant}
    return {"kv_cache_dtype": variant[3:]} if variant in ("kv-fp8", "kv-int8") else {"model": variant}


def _measure(engine_config: EngineConfig, windows: list[list[int]], reference: list[np.ndarray]) -> dict[str, float]:
    """The first model's logits become the `reference`."""
    engine, surprise, divergence, rows = build_engine(engine_config, pipelined=False), 0.0, 0.0, 0
    for index, window in enumerate(windows):
        logits = np.concatenate(list(read_logits(engine, window)))
        if index == len(reference):
            reference.append(logits)
        ours, theirs = _logprobs(logits), _logprobs(reference[index])
        surprise -= float(ours[np.arange(len(ours)), window[1:]].sum())
        divergence += float((np.exp(theirs) * (theirs - ours)).sum())
        rows += len(ours)
    sizes = {
        "layer_bytes": engine.runner.model.layer_bytes,
        "kv_bytes": engine.rank.memory.pool.nbytes / engine_config.tokens_in(engine.cache.pool.total),
    }
    if engine_config.gpus:
        del engine
        gc.collect()
        engine = build_engine(engine_config)
    speed = _tokens_per_second(engine, windows[0][:16])
    return {"perplexity": math.exp(surprise / rows), "kl": divergence / rows, **sizes, "tokens_per_second": speed}


def _logprobs(logits: np.ndarray) -> np.ndarray:
    shifted = (values := convert(logits, "float32")) - values.max(1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(1, keepdims=True))


def _tokens_per_second(engine: Engine, prompt: list[int]) -> float:
    """For one request, by the median gap between its tokens."""
    params = SamplingParams(temperature=0, seed=0, max_tokens=_TIMED_TOKENS)
    times = [time.perf_counter() for _ in engine.run([engine.prepare("", Record(prompt, len(prompt), params))])]
    return 1 / float(np.median(np.diff(times)))
