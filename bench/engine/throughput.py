"""`baton bench engine`: all requests are submitted at once, and timed until the last finishes."""

import contextlib
import itertools
import platform
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
from rich.table import Table

from batonserve.bench.engine.beside_vllm import Vllm
from batonserve.bench.kernels.limits import Ceilings, least_seconds, measure_ceilings
from batonserve.bench.workloads.adapters import write_adapter
from batonserve.bench.workloads.synthetic import Workload, draw_prompts
from batonserve.bench.workloads.traces import Arrival
from batonserve.cluster.distributed.follower import start_engine
from batonserve.engine.builder import load_kernels
from batonserve.engine.config import EngineConfig
from batonserve.engine.core import Engine
from batonserve.engine.model_runner import Flight
from batonserve.errors import BatonError
from batonserve.kernels.cuda_driver import CudaEvent, card
from batonserve.messages import Adapter, Record
from batonserve.sampling_params import SamplingParams


class Bench:
    def __init__(self, engine_config: EngineConfig) -> None:
        self.engine_config = engine_config = engine_config.for_rank("decode", 0)
        kernels = load_kernels(engine_config)
        self.ceilings = measure_ceilings(kernels) if engine_config.gpus else None
        self.engine = start_engine(engine_config, kernels)
        self.adapters: list[Adapter] = []
        """Requests take them in turn."""
        self._random = np.random.default_rng(0)

    def measure(self, workload: Workload, top_p: float | None = None) -> dict[str, Any]:
        """Greedy without `top_p`. No token ends a request early."""
        engine_config, backend = self.engine_config, self.engine.kernels.backend
        self._time(workload.warm_up, top_p)
        self._time([Arrival(1, 1)] * len(self.adapters), top_p)  # which brings each into a slot
        with _launch_times(self.engine) as launches:
            elapsed = self._time(workload.arrivals, top_p)
        row = _row(workload, elapsed)
        quantized = engine_config.format or engine_config.source.config.quantized
        if self.ceilings and not (quantized or engine_config.settings.speculative_config):
            least = least_seconds(
                engine_config.source.config, engine_config.dimensions, workload.lengths, self.ceilings
            )
            row["share_of_limit"] = least / min(engine_config.ranks, engine_config.gpus) / elapsed
        if self.ceilings:
            row["gpu_busy"] = _busy_seconds(launches) / elapsed
            row["gpu_memory"] = 1 - backend.memory_free() / backend.card().memory
        return row

    def _time(self, arrivals: list[Arrival], top_p: float | None) -> float:
        records, adapters = [], itertools.cycle(self.adapters)
        for seed, prompt in enumerate(draw_prompts(arrivals, self.engine_config.dimensions.vocabulary, self._random)):
            temperature, output = float(top_p is not None), arrivals[seed].output
            params = SamplingParams(temperature=temperature, top_p=top_p or 1.0, seed=seed, max_tokens=output)
            records.append(Record(prompt, len(prompt), params, adapter=next(adapters, None)))
        started = time.perf_counter()
        for _ in self.engine.run([self.engine.prepare(str(index), record) for index, record in enumerate(records)]):
            pass
        return time.perf_counter() - started


def run(
    engine_config: EngineConfig,
    workloads: list[Workload],
    top_p: float | None,
    with_transformers: bool,
    peers: Sequence[Vllm] = (),
) -> dict[str, Any]:
    for workload in workloads:
        if (longest := max(map(sum, workload.lengths))) > engine_config.dimensions.max_length:
            raise BatonError(
                f"{workload.name} needs a context of {longest}, not {engine_config.dimensions.max_length}."
            )
        if with_transformers and (len(set(workload.lengths)) > 1 or engine_config.settings.load_format == "dummy"):
            raise BatonError("--transformers needs --load-format auto, and workloads whose requests are of one size.")
    their_seconds = dict(peer.measure(engine_config, workloads, top_p) for peer in peers)
    bench = Bench(engine_config)
    with tempfile.TemporaryDirectory() as folder:
        settings, config = engine_config.settings, engine_config.source.config
        for seed in range(settings.max_loras if settings.enable_lora else 0):
            bench.adapters.append(write_adapter(Path(folder, str(seed)), config, settings.max_lora_rank, seed))
        results = [bench.measure(workload, top_p) for workload in workloads]
    if with_transformers:
        from batonserve.bench.engine.transformers_generate import time_generate

        their_seconds["transformers"] = [time_generate(engine_config, workload) for workload in workloads]
    our_seconds = [row["seconds"] for row in results]
    for name, seconds in their_seconds.items():
        for workload, ours, theirs in zip(workloads, our_seconds, seconds, strict=True):
            results.append(_row(workload, theirs) | {"workload": f"{workload.name}, {name}", "ratio": theirs / ours})
    speculative = engine_config.settings.speculative_config
    return {
        "shape": engine_config.settings.model,
        "forced_tokens_a_step": speculative and speculative.synthetic_acceptance_length,
        "dtype": engine_config.dimensions.dtype,
        "card": device_name(engine_config),
        "ceilings": bench.ceilings and vars(bench.ceilings),
        "results": results,
    }


def device_name(engine_config: EngineConfig) -> str:
    return card().name if engine_config.gpus else f"CPU ({platform.machine()})"


def table(report: dict[str, Any]) -> Table:
    shown = Table("workload", "tokens/s", "counted", "seconds", "Baton's ratio", "of limit", "busy", "memory", box=None)
    shown.title = f"{report['shape']}, {report['dtype']}, on {report['card']}"
    if forced := report["forced_tokens_a_step"]:
        shown.caption = f"Acceptance is forced to {forced} tokens a step, so the answers are not the model's."
    if report["ceilings"]:
        shown.title += f"; ceilings {Ceilings(**report['ceilings'])}"
    for row in report["results"]:
        shares = (f"{row[name]:.0%}" if name in row else "-" for name in ("share_of_limit", "gpu_busy", "gpu_memory"))
        figures = f"{row['tokens_per_second']:,.1f}", row["counted"], f"{row['seconds']:.2f}"
        shown.add_row(row["workload"], *figures, f"{row['ratio']:.2f}" if "ratio" in row else "-", *shares)
    return shown


def _row(workload: Workload, seconds: float) -> dict[str, Any]:
    return {
        "workload": workload.name,
        "requests": len(workload.arrivals),
        "counted": "input" if workload.counts_input else "output",
        "seconds": seconds,
        "tokens_per_second": workload.counted_tokens / seconds,
    }


@contextlib.contextmanager
def _launch_times(engine: Engine) -> Iterator[list[tuple[CudaEvent, CudaEvent]]]:
    """For each step, when the host had finished queueing it, and when the GPU had finished running it."""
    backend, launch, events = engine.kernels.backend, engine.runner.launch, []

    def timed(*arguments: Any) -> Flight:
        flight = launch(*arguments)
        with backend.aside():
            queued = CudaEvent(backend.stream(), timed=True)
        events.append((queued, CudaEvent(backend.stream(), timed=True)))
        return flight

    with mock.patch.object(engine.runner, "launch", timed if backend.device == "cuda" else launch):
        yield events


def _busy_seconds(launches: list[tuple[CudaEvent, CudaEvent]]) -> float:
    """A lower bound: a step counts from when it was wholly queued and the step before had ended."""
    for event in launches[-1]:
        event.synchronize()
    ends = [launches[0][0], *(ended for _, ended in launches)]
    spans = zip(launches, ends, strict=False)
    return sum(max(min(ended.seconds_since(queued), ended.seconds_since(last)), 0) for (queued, ended), last in spans)
