"""`baton bench serve`: latency and goodput of a server under a trace or a synthetic load."""

import asyncio
import contextlib
import dataclasses
import gc
import re
import resource
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from rich.table import Table

from batonserve.bench.cluster.load import Target, Timing, send_load
from batonserve.bench.workloads.synthetic import draw_prompts
from batonserve.bench.workloads.traces import Arrival
from batonserve.errors import BatonError

_PERCENTILES = (50, 90, 99, 100)
_WORDS = re.findall(r" \w+", " the of and to in is it on for as at by we be or an")


@dataclasses.dataclass(frozen=True)
class Objective:
    first_token_ms: float
    gap_ms: float

    def met(self, timing: Timing) -> bool:
        first, longest = timing.chunks[0] - timing.sent, np.diff(timing.chunks).max(initial=0)
        return bool(first * 1e3 <= self.first_token_ms and longest * 1e3 <= self.gap_ms)


def pace(arrivals: list[Arrival], rate: float | None, speed: float) -> list[Arrival]:
    """Arrive at random at `rate` requests a second, or else at the trace's own times, `speed` times as fast."""
    if rate:
        times = np.cumsum(np.random.default_rng(0).exponential(1 / rate, len(arrivals)))
        return [dataclasses.replace(a, seconds=float(t - times[0])) for a, t in zip(arrivals, times, strict=True)]
    return [dataclasses.replace(arrival, seconds=arrival.seconds / speed) for arrival in arrivals]


def converse(arrivals: list[Arrival], turns: int) -> list[Arrival]:
    """Make a conversation of each, and mix their turns at random."""
    order = np.random.default_rng(0).permutation(len(arrivals) * turns) // turns
    return [Arrival(arrivals[index].prompt, arrivals[index].output, conversation=index) for index in order.tolist()]


def run(
    target: Target, arrivals: list[Arrival], concurrency: int | None, vocabulary: int | None, server: int | None
) -> tuple[list[Timing], dict[str, float]]:
    """Prompts are new at each run, so that no cache has them. Without a `vocabulary` they are text, a word a token.

    Also gives the CPU seconds that each kind of process under the `server` process took.
    """
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    drawn = draw_prompts(arrivals, vocabulary or len(_WORDS), np.random.default_rng())
    prompts = drawn if vocabulary else ["".join(_WORDS[index] for index in prompt) for prompt in drawn]
    before = _cpu_seconds(server)
    gc.freeze()  # a full collection would show as a gap in every answer
    timings = asyncio.run(send_load(target, arrivals, list(prompts), concurrency))
    if all(timing.error for timing in timings):
        raise BatonError(f"Every request failed. The first: {timings[0].error}")
    return timings, {name: seconds - before[name] for name, seconds in _cpu_seconds(server).items()}


def summarise(timings: list[Timing], objective: Objective, cpu_seconds: dict[str, float]) -> dict[str, Any]:
    served = [timing for timing in timings if not timing.error]
    seconds, chunks = max(timing.chunks[-1] for timing in served), sum(len(timing.chunks) for timing in served)
    met = sum(map(objective.met, served))
    latencies = {
        name: {f"p{p}": float(np.percentile(values, p)) for p in _PERCENTILES} if len(values) else None
        for name, values in _latencies(served).items()
    }
    return {
        "requests": len(timings),
        "errors": dict(Counter(timing.error for timing in timings if timing.error)),
        "seconds": seconds,
        "output_tokens_per_second": sum(timing.tokens for timing in served) / seconds,
        "tokens_per_chunk": sum(timing.tokens for timing in served) / chunks,
        "prompt_tokens": sum(timing.prompt_tokens for timing in served),
        "cached_tokens": sum(timing.cached_tokens for timing in served),
        **latencies,
        "objective": vars(objective),
        "share_meeting_objective": met / len(timings),
        "goodput_requests_per_second": met / seconds,
        "cpu_us_per_chunk": {name: used * 1e6 / chunks for name, used in cpu_seconds.items() if used > 0},
    }


def table(report: dict[str, Any]) -> Table:
    shown = Table("ms", "median", "90th", "99th", "most", box=None, min_width=96, caption_justify="left")
    for label, key in (("first token", "first_token_ms"), ("between chunks", "gap_ms")):
        shown.add_row(label, *(f"{value:,.1f}" for value in (report[key] or {}).values()))
    objective = report["objective"]
    lines = [
        f"{report['requests']} requests in {report['seconds']:.2f} s, {sum(report['errors'].values())} failed",
        f"{report['output_tokens_per_second']:,.1f} output tokens/s, {report['tokens_per_chunk']:.2f} in a chunk",
        f"{report['cached_tokens']:,} of {report['prompt_tokens']:,} prompt tokens were cached",
        f"Goodput {report['goodput_requests_per_second']:.2f} requests/s: {report['share_meeting_objective']:.0%} "
        f"began within {objective['first_token_ms']:g} ms and had no gap over {objective['gap_ms']:g} ms",
        *(f"{count} failed with {error!r}" for error, count in Counter(report["errors"]).most_common(3)),
        *(f"{name}: {used:.0f} µs of CPU a chunk" for name, used in report["cpu_us_per_chunk"].items() if used >= 0.5),
    ]
    shown.caption = "\n".join(lines)
    return shown


def plot(timings: list[Timing], objective: Objective, path: Path) -> None:
    from matplotlib.figure import Figure

    served = [timing for timing in timings if not timing.error]
    latencies, figure = _latencies(served), Figure((12, 3.6), layout="constrained")
    first, gaps, over_time = figure.subplots(1, 3)
    for axes, key, label in ((first, "first_token_ms", "First token, ms"), (gaps, "gap_ms", "Between chunks, ms")):
        if len(latencies[key]):
            axes.ecdf(latencies[key])
        axes.axvline(getattr(objective, key), color="grey", linestyle=":", label="objective")
        axes.set(xlabel=label, ylabel="Share at or below", xscale="log")
    first.legend()
    over_time.scatter([timing.sent for timing in served], latencies["first_token_ms"], s=6)
    over_time.set(xlabel="Sent at, s", ylabel="First token, ms", yscale="log")
    try:
        figure.savefig(path)
    except (OSError, ValueError) as error:
        raise BatonError(f"Cannot write the plot {path}: {error}") from None


def _latencies(served: list[Timing]) -> dict[str, np.ndarray]:
    return {
        "first_token_ms": 1e3 * np.array([timing.chunks[0] - timing.sent for timing in served]),
        "gap_ms": 1e3 * np.concatenate([np.diff(timing.chunks) for timing in served]),
    }


def _cpu_seconds(server: int | None) -> dict[str, float]:
    used: Any = Counter()
    if server and not psutil.pid_exists(server):
        raise BatonError(f"There is no process {server}.")
    for process in [psutil.Process(server), *psutil.Process(server).children(recursive=True)] if server else []:
        with contextlib.suppress(psutil.Error, IndexError):
            used[re.split(r"[. ]", Path(process.cmdline()[0]).name)[0]] += sum(process.cpu_times()[:2])
    return used
