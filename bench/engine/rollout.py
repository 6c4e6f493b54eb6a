"""`baton bench rollout`: the times of an update from tensors, of a sleep and of waking, and what is freed."""

import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import closing
from functools import partial
from typing import Any

import torch
from rich.table import Table

from batonserve.bench.engine.throughput import device_name
from batonserve.cluster.distributed.follower import start_engine
from batonserve.cluster.weights.offline import OfflineWeights
from batonserve.engine.builder import load_kernels
from batonserve.engine.config import EngineConfig
from batonserve.engine.core import Engine
from batonserve.kernels import cuda_driver
from batonserve.messages import Record
from batonserve.sampling_params import SamplingParams


def run(engine_config: EngineConfig, rounds: int) -> dict[str, Any]:
    """The first round also pins host memory, so it is shown apart."""
    idle = _memory_used(engine_config)
    seconds: defaultdict[str, list[float]] = defaultdict(list)
    freed = []
    same_bits = True

    def timed(name: str, work: Callable[[], None]) -> None:
        started = time.perf_counter()
        work()
        seconds[name].append(time.perf_counter() - started)

    with closing(start_engine(engine_config, load_kernels(engine_config))) as engine:
        held = _memory_used(engine_config) - idle
        weights = OfflineWeights(engine, engine_config.ranks)
        tensors = _trainer_tensors(engine, engine_config)
        for _ in range(1 + rounds):
            timed("update from tensors", lambda: weights.update(tensors))
            expected = _answer(engine)
            for level in (1, 2):
                awake = _memory_used(engine_config)
                timed(f"sleep, level {level}", partial(weights.sleep, level))
                freed.append(awake - _memory_used(engine_config))
                timed(f"wake from level {level}", lambda: weights.wake_up(None))
                if level == 2:
                    weights.update(tensors)
                same_bits &= _answer(engine) == expected
    results = [
        {"step": name, "first_seconds": first, "seconds": statistics.median(later)}
        for name, (first, *later) in seconds.items()
    ]
    return {
        "shape": engine_config.settings.model,
        "card": device_name(engine_config),
        "weight_bytes": sum(tensor.nbytes for tensor in tensors.values()),
        "share_freed": min(freed) / held if held else None,
        "same_bits": same_bits,
        "results": results,
    }


def table(report: dict[str, Any]) -> Table:
    facts = [
        f"{report['weight_bytes'] / 1e9:.2f} GB of tensors",
        "the same bits" if report["same_bits"] else "OTHER BITS",
    ]
    if report["share_freed"] is not None:
        facts.append(f"a sleep frees {report['share_freed']:.1%} of the engine's GPU memory")
    shown = Table(
        "step", "first, s", "later, s", title=f"{report['shape']} on {report['card']}", caption=", ".join(facts)
    )
    for row in report["results"]:
        shown.add_row(row["step"], f"{row['first_seconds']:.2f}", f"{row['seconds']:.2f}")
    return shown


def _trainer_tensors(engine: Engine, engine_config: EngineConfig) -> dict[str, torch.Tensor]:
    dtype = getattr(torch, engine_config.dtype)
    return {
        name: torch.empty(shape, dtype=dtype, device=engine_config.device).normal_(float(len(shape) == 1), 0.02)
        for name, shape in engine.rank.shapes.items()
    }


def _answer(engine: Engine) -> list[object]:
    record = Record(list(range(100)), 100, SamplingParams(temperature=0, seed=0, max_tokens=8, logprobs=5))
    return [(output.token, output.logprob, output.top) for output in engine.run([engine.prepare("0", record)])]


def _memory_used(engine_config: EngineConfig) -> int:
    """Of the card."""
    free, total = cuda_driver.memory() if engine_config.gpus else (0, 0)
    return total - free
