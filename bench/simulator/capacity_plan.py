"""`baton plan`: the cheapest fleets that meet the objectives on a trace, by simulation."""

import dataclasses
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from rich.table import Table

from batonserve.bench.simulator.simulation import Conditions, Simulation
from batonserve.bench.workloads.traces import Arrival
from batonserve.errors import BatonError
from batonserve.scaling import Counts, Scaling, flatten

Row = dict[str, Any]
Fleet = tuple[int, int, int]
"""Prefill workers, decode workers, and the tokens in a step."""


class Study:
    def __init__(
        self, arrivals: list[Arrival], conditions: Conditions, changes: object, most: int, say: Callable[[str], None]
    ) -> None:
        """`changes` are live settings, and `most` is the largest fleet to try."""
        longest = conditions.profile.max_length
        self.cut = sum(arrival.prompt + arrival.output > longest for arrival in arrivals)
        self._arrivals = [_within(arrival, longest) for arrival in arrivals]
        self._conditions, self._changes, self._most, self._say = conditions, flatten(changes), most, say
        self._rows: dict[Fleet, Row] = {}
        self._scaling({"prefill": 1, "decode": 1, "ingress": 1}, most)

    def fixed(self, fleet: Fleet, give_up: bool = False) -> Row:
        if fleet not in self._rows or not (give_up or self._rows[fleet]["whole"]):
            self._rows[fleet] = self._run(fleet, None, give_up)
        return self._rows[fleet]

    def autoscaled(self, start: Fleet) -> Row:
        return self._run(start, self._most, False)

    def cheapest_split(self) -> Fleet | None:
        """More workers are taken never to hurt. So it walks along the edge of the fleets that pass."""
        rows = self._conditions.profile.max_rows

        def passes(prefill: int, decode: int) -> bool:
            return bool(self.fixed((prefill, decode, rows), give_up=True)["passed"])

        prefill, decode = (min(math.ceil(1.4 * load), max(self._most // 2, 1)) for load in self._loads())
        while not passes(prefill, decode):
            if prefill + decode >= self._most:
                return None
            decode += min(math.ceil(decode / 4), self._most - prefill - decode - 1)
            prefill += min(math.ceil(prefill / 4), self._most - prefill - decode)
        while True:
            fewer = [(prefill - 1, decode), (prefill, decode - 1), (prefill + 1, decode - 2), (prefill - 2, decode + 1)]
            if not (found := next((fleet for fleet in fewer if min(fleet) > 0 and passes(*fleet)), None)):
                return prefill, decode, rows
            prefill, decode = found

    def cheapest_undivided(self) -> Fleet | None:
        """Here a step's prompts hold up its answers, so smaller steps are tried too."""
        profile, best = self._conditions.profile, None
        for rows in sorted({max(profile.max_rows >> shift, profile.max_seqs) for shift in range(3)}):
            failing, passing = max(math.ceil(self._loads()[0]) - 1, 0), best[1] if best else self._most + 1
            count = passing - 1 if best else min(2 * math.ceil(sum(self._loads())), self._most)
            while failing < count < passing:
                if self.fixed((0, count, rows), give_up=True)["passed"]:
                    best, passing = (0, count, rows), count
                else:
                    failing = count
                count = (failing + passing) // 2 if best else min(2 * count, self._most)
        return best

    @property
    def tried(self) -> list[Row]:
        return list(self._rows.values())

    def _loads(self) -> tuple[float, float]:
        """A first guess: the workers that the busiest window's prompts and answers would keep busy."""
        profile, seconds = self._conditions.profile, self._conditions.window_seconds
        windows = [int(arrival.seconds // seconds) for arrival in self._arrivals]
        prompts = [profile.prefill_seconds(arrival.prompt) for arrival in self._arrivals]
        answers = [a.output * (profile.costs.early_row + profile.costs.key * a.prompt) for a in self._arrivals]
        span = max(min(self._arrivals[-1].seconds, seconds), 1)
        _, places = np.unique(windows, return_inverse=True)
        prefill, decode = (max(np.bincount(places, work).max() / span, 1e-3) for work in (prompts, answers))
        return prefill, decode

    def _scaling(self, start: Counts, most: int | None) -> Scaling:
        if most is None:
            objectives = {key: value for key, value in self._changes.items() if key.endswith(("_ms", "defer_s"))}
            return Scaling.around(start, objectives)
        bounds = {"prefill.min_replicas": min(start["prefill"], 1), "decode.min_replicas": 1, "gpu_budget": most}
        bounds |= {"prefill.max_replicas": most, "decode.max_replicas": most}
        undivided = {} if start["prefill"] else {"prefill.min_replicas": 0, "prefill.max_replicas": 0}
        return Scaling.around(start, bounds | self._changes | undivided)

    def _run(self, fleet: Fleet, most: int | None, give_up: bool) -> Row:
        start: Counts = {"prefill": fleet[0], "decode": fleet[1], "ingress": 1}
        profile, scaling = (
            msgspec.structs.replace(self._conditions.profile, max_rows=fleet[2]),
            self._scaling(start, most),
        )
        simulation = Simulation(dataclasses.replace(self._conditions, profile=profile), scaling, scaling.within(start))
        outcome = simulation.run(self._arrivals, give_up)
        name = f"{fleet[0]} prefill + {fleet[1]} decode" if fleet[0] else f"{fleet[1]} undivided, steps of {fleet[2]}"
        row = {"fleet": f"autoscaled from {name}" if most else name, "prefill": fleet[0], "decode": fleet[1]}
        self._say(f"{row['fleet']}: {'passes' if outcome.passed else 'fails'}")
        if not outcome.whole:
            return row | {"passed": False, "whole": False}
        return row | {
            "passed": outcome.passed,
            "whole": True,
            "gpu_seconds": outcome.gpu_seconds,
            "shares_meeting_objectives": outcome.shares,
            "output_tokens_per_second": outcome.output_tokens / outcome.seconds,
            "first_token_ms": {f"p{p}": 1e3 * float(np.percentile(outcome.first_tokens, p)) for p in (50, 99)},
            "gap_ms": {f"p{p}": 1e3 * outcome.gap(p) for p in (50, 99)},
            "decisions": [{"seconds": t, "wanted": wanted, "reason": why} for t, wanted, why in outcome.decisions],
        }


def run(study: Study, conditions: Conditions, fleets: list[Fleet], autoscale: bool) -> dict[str, Any]:
    """Without `fleets`, it finds the cheapest of each kind."""
    if not (fleets := fleets or [fleet for fleet in (study.cheapest_split(), study.cheapest_undivided()) if fleet]):
        raise BatonError("No fleet within --max-gpus meets the objectives. Raise that, or loosen them with --set.")
    rows = [study.fixed(fleet) for fleet in fleets] + [study.autoscaled(fleet) for fleet in fleets if autoscale]
    best = min((row for row in rows if row["passed"]), key=lambda row: row["gpu_seconds"], default=None)
    return {
        "simulated": True,
        "model": conditions.profile.model,
        "device": conditions.profile.device,
        "share": conditions.share,
        "window_seconds": conditions.window_seconds,
        "requests_cut_to_the_context": study.cut,
        "cheapest": best and best["fleet"],
        "fleets": rows,
        "failed": [row["fleet"] for row in study.tried if not row["passed"]],
    }


def table(report: dict[str, Any]) -> Table:
    columns = "fleet", "GPU-seconds", "worst window", "tokens/s", "first token, ms", "99th", "gap, ms", "99th"
    shown = Table(*columns, title=f"Simulated: {report['model']} on {report['device']}", box=None)
    for row in report["fleets"]:
        times = (f"{ms:,.1f}" for name in ("first_token_ms", "gap_ms") for ms in row[name].values())
        worst = f"{min(row['shares_meeting_objectives']):.1%}, {'passes' if row['passed'] else 'fails'}"
        shown.add_row(
            row["fleet"], f"{row['gpu_seconds']:,.0f}", worst, f"{row['output_tokens_per_second']:,.1f}", *times
        )
    rule = f"{report['share']:.0%} of the requests meet the objectives in every {report['window_seconds']:g} s"
    lines = [f"Cheapest for which {rule}: {report['cheapest'] or 'none of these'}."]
    if cut := report["requests_cut_to_the_context"]:
        lines.append(f"{cut:,} requests were cut to fit the context.")
    shown.caption, shown.caption_justify = "\n".join(lines), "left"
    return shown


def plot(report: dict[str, Any], arrivals: list[Arrival], path: Path) -> None:
    from matplotlib.figure import Figure

    figure, end = Figure((10, 8), layout="constrained"), max(arrivals[-1].seconds, 1)
    load, sizes, shares = figure.subplots(3, 1, sharex=True)
    minutes = [arrival.seconds / 60 for arrival in arrivals]
    for name in ("prompt", "output"):
        rates = [getattr(arrival, name) * 100 / end for arrival in arrivals]
        load.hist(minutes, 100, (0, end / 60), weights=rates, histtype="step", label=name)
    for row in report["fleets"]:
        counts = [d["wanted"]["prefill"] + d["wanted"]["decode"] for d in row["decisions"]]
        sizes.stairs(
            counts, [d["seconds"] / 60 for d in row["decisions"]] + [end / 60], baseline=None, label=row["fleet"]
        )
        windows = sorted({arrival.seconds // report["window_seconds"] for arrival in arrivals})
        edges = [window * report["window_seconds"] / 60 for window in windows] + [end / 60]
        shares.stairs(row["shares_meeting_objectives"], edges, baseline=None)
    shares.axhline(report["share"], color="grey", linestyle=":")
    load.set(ylabel="Tokens a second", title=f"Simulated: {report['model']} on {report['device']}")
    sizes.set(ylabel="GPUs", ylim=(0, None))
    shares.set(ylabel="Share meeting the objectives", xlabel="Minutes")
    load.legend()
    sizes.legend()
    try:
        figure.savefig(path)
    except (OSError, ValueError) as error:
        raise BatonError(f"Cannot write the plot {path}: {error}") from None


def _within(arrival: Arrival, longest: int) -> Arrival:
    if arrival.prompt + arrival.output <= longest:
        return arrival
    output = min(arrival.output, max(longest - arrival.prompt, longest // 8, 1))
    return dataclasses.replace(arrival, prompt=min(arrival.prompt, longest - output), output=output)
