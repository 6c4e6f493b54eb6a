"""The command `baton plan`."""

import gc
import re
import sys
import time
from pathlib import Path
from typing import Annotated

import typer

from batonserve.bench.cli import show
from batonserve.cluster.cli.flags import AsJson
from batonserve.errors import BatonError

_LONGEST_SECONDS = 7 * 86400
_FLEET = "PREFILL+DECODE, or N with no prefill pool, and /TOKENS for smaller steps. Default: the cheapest of each kind."


def plan(
    trace: Annotated[Path, typer.Argument(help="Azure's CSV, Mooncake's JSON lines, or a --request-log.")],
    profile: Annotated[str, typer.Option(help="h100, h200, or a file from `baton bench profile`.")] = "h100",
    fleet: Annotated[list[str] | None, typer.Option(help=_FLEET)] = None,
    autoscale: Annotated[bool, typer.Option(help="Also let the autoscaler go on from each fleet.")] = True,
    changes: Annotated[
        list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="A live setting, such as an objective.")
    ] = None,
    speed: Annotated[float, typer.Option(min=1e-3, max=1e9, help="Replay the trace this many times as fast.")] = 1.0,
    highest_speed: Annotated[
        bool, typer.Option("--highest-speed", help="Find the fastest replay that each --fleet passes.")
    ] = False,
    begins: Annotated[
        str | None, typer.Option(metavar="TIME", help="Of the first request, for a schedule. Default: the trace's.")
    ] = None,
    requests: Annotated[int | None, typer.Option(min=1, help="Take only this many.")] = None,
    shift_with: Annotated[Path | None, typer.Option(help="Mix this trace in, as the shift workload does.")] = None,
    max_gpus: Annotated[int, typer.Option(min=2, max=1024)] = 64,
    share: Annotated[float, typer.Option(min=0, max=1, help="Of each window's requests, which must be on time.")] = 0.9,
    window_seconds: Annotated[float, typer.Option(min=1, max=_LONGEST_SECONDS)] = 600,
    start_seconds: Annotated[float, typer.Option(min=0, max=3600, help="How long a new worker takes.")] = 60,
    kv_rate: Annotated[float, typer.Option(min=1e-3, max=1e6, help="GB/s of KV into a worker.")] = 40,
    plot: Annotated[Path | None, typer.Option(help="Write a picture, such as plan.png.")] = None,
    as_json: AsJson = False,
) -> None:
    """Find how many GPUs a trace needs, flexible, in strict pools or undivided, by simulation."""
    from batonserve.bench.simulator import capacity_plan, simulation
    from batonserve.bench.simulator.profile import read_profile
    from batonserve.bench.workloads import shift
    from batonserve.bench.workloads.traces import read_dated_trace, read_time, read_trace

    if any(number != number for number in (speed, share, window_seconds, start_seconds, kv_rate)):
        raise BatonError("An option that takes a number was given nan.")
    if highest_speed and (plot or not fleet):
        raise BatonError("--highest-speed needs a --fleet, and draws no --plot.")
    first, arrivals = read_dated_trace(trace, requests)
    if begins:
        first = read_time(begins, "--begins")
    elif not 0 <= first <= time.time():  # its timestamps are no dates
        first = 0
    conditions = simulation.Conditions(
        read_profile(profile), kv_rate * 1e9, start_seconds, window_seconds, share, begins=first
    )
    sizes = [_fleet(text, conditions.profile.max_seqs, conditions.profile.max_rows) for text in fleet or ()]
    if shift_with:
        arrivals = shift.shift(arrivals, read_trace(shift_with, None, timed=True))
    arrivals = capacity_plan.sped_up(arrivals, speed)
    if arrivals[-1].seconds > _LONGEST_SECONDS:
        raise BatonError(f"{trace} spans {arrivals[-1].seconds / 86400:,.0f} days, and at most 7 can be simulated.")
    settings = dict(change.partition("=")[::2] for change in changes or ())
    study = capacity_plan.Study(arrivals, conditions, settings, max_gpus, lambda line: print(line, file=sys.stderr))
    fleets = [capacity_plan.Fleet(prefill, decode, study.strict_pools, rows) for prefill, decode, rows in sizes]
    gc.freeze()
    report = capacity_plan.run(study, conditions, fleets, autoscale, highest_speed)
    show(report, capacity_plan.table, as_json)
    if plot:
        capacity_plan.plot(report, arrivals, plot)


def _fleet(text: str, least_rows: int, most_rows: int) -> tuple[int, int, int | None]:
    parts = re.fullmatch(r"(?:(\d{1,3})[+:])?([1-9]\d{0,2})(?:/(\d{1,5}))?", text.replace(" ", ""))
    if not parts or not least_rows <= int(parts[3] or most_rows) <= most_rows:
        raise BatonError(f"--fleet is like 3+2, 5 or 5/{most_rows}, with steps of {least_rows} to {most_rows} tokens.")
    return int(parts[1] or 0), int(parts[2]), int(parts[3]) if parts[3] else None
