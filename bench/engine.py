"""`baton bench engine`: all requests are submitted at once, and timed until the last finishes."""

import platform
import time
from typing import Any

import numpy as np
from rich.table import Table

from batonserve.bench.limits import Ceilings, least_seconds, measure_ceilings
from batonserve.bench.workloads import Workload
from batonserve.engine.assembly import build_engine, load_kernels
from batonserve.engine.core import Engine
from batonserve.engine.plan import make_plan
from batonserve.engine.sequence import Sequence
from batonserve.errors import BatonError
from batonserve.messages import Record
from batonserve.sampling_params import SamplingParams
from batonserve.settings import Settings


def run(settings: Settings, workloads: list[Workload]) -> dict[str, Any]:
    plan = make_plan(settings)
    for workload in workloads:
        if (longest := max(map(sum, workload.lengths))) > plan.dimensions.max_length:
            raise BatonError(f"{workload.name} needs a context of {longest}, not {plan.dimensions.max_length}.")
    kernels = load_kernels(plan)
    ceilings = measure_ceilings(kernels) if plan.gpus else None
    engine = build_engine(plan, kernels)
    random, results = np.random.default_rng(0), []
    for workload in workloads:
        time_requests(engine, [(prompt, min(output, 4)) for prompt, output in workload.lengths[:4]], random)
        elapsed = time_requests(engine, workload.lengths, random)
        least = least_seconds(plan.source.config, plan.dimensions, workload.lengths, ceilings) if ceilings else 0
        results.append(
            {
                "workload": workload.name,
                "requests": len(workload.lengths),
                "counted": "input" if workload.counts_input else "output",
                "seconds": elapsed,
                "tokens_per_second": workload.counted_tokens / elapsed,
                "share_of_limit": least / elapsed if ceilings else None,
            }
        )
    card = kernels.backend.card().name if plan.gpus else f"CPU ({platform.machine()})"
    return {
        "shape": settings.model,
        "dtype": plan.dimensions.dtype,
        "card": card,
        "ceilings": ceilings and vars(ceilings),
        "results": results,
    }


def time_requests(engine: Engine, lengths: list[tuple[int, int]], random: np.random.Generator, **options: Any) -> float:
    """Distinct random prompts, greedy unless `options` say otherwise, with no end-of-sequence token."""
    records = []
    for index, (prompt, output) in enumerate(lengths):
        params = SamplingParams(seed=index, max_tokens=output, **options or {"temperature": 0})
        records.append(
            Record(random.integers(engine.kernels.dimensions.vocabulary, size=prompt).tolist(), prompt, params)
        )
    started = time.perf_counter()
    for _ in engine.run([Sequence.generating(str(index), record) for index, record in enumerate(records)]):
        pass
    return time.perf_counter() - started


def table(report: dict[str, Any]) -> Table:
    shown = Table("workload", "tokens/s", "counted", "seconds", "of limit", "card", box=None)
    shown.title = f"{report['shape']}, {report['dtype']}"
    if report["ceilings"]:
        shown.title += f"; ceilings {Ceilings(**report['ceilings'])}"
    for row in report["results"]:
        share = f"{row['share_of_limit']:.0%}" if row["share_of_limit"] else "-"
        figures = f"{row['tokens_per_second']:,.1f}", row["counted"], f"{row['seconds']:.2f}"
        shown.add_row(row["workload"], *figures, share, report["card"])
    return shown
