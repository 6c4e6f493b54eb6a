"""`baton plan`: the cheapest fleets that meet the objectives on a trace, by simulation."""

import dataclasses
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np
from rich.table import Table

from batonserve.bench.simulator.simulation import Conditions, Simulation
from batonserve.bench.workloads.traces import Arrival
from batonserve.errors import BatonError
from batonserve.scaling import Counts, Scaling, flatten
from batonserve.step_costs import Work

Row = dict[str, Any]
_SPEED_STEP = 1.03
"""The highest speed is found to within this factor."""
_MOST_SPEED_STEPS = 300
_OF_FIXED_FLEETS = "_ms", "defer_s"


class Fleet(NamedTuple):
    prefill: int
    decode: int
    strict: bool
    step_rows: int | None = None
    """Its `--max-num-batched-tokens`, if that is not the profile's."""

    @property
    def kind(self) -> str:
        if not self.strict:
            return "flexible"
        return "strict pools" if self.prefill else "undivided"

    @property
    def name(self) -> str:
        size = f"{self.prefill} prefill + {self.decode} decode" if self.prefill else str(self.decode)
        return f"{self.kind}, {size}" + (f", steps of {self.step_rows}" if self.step_rows else "")


class Study:
    def __init__(
        self, arrivals: list[Arrival], conditions: Conditions, changes: object, most: int, say: Callable[[str], None]
    ) -> None:
        """`changes` are live settings, and `most` is the largest fleet to try."""
        longest = conditions.profile.max_length
        self.cut = sum(arrival.prompt + arrival.output > longest for arrival in arrivals)
        self._arrivals = [_within(arrival, longest) for arrival in arrivals]
        self._conditions = conditions
        self._changes = flatten(changes)
        self._most = most
        self._say = say
        self._rows: dict[Fleet, Row] = {}
        self.strict_pools = self._scaling({"prefill": 1, "decode": 1, "ingress": 1}, most).strict_pools

    def fixed(self, fleet: Fleet, give_up: bool = False) -> Row:
        if fleet not in self._rows or not (give_up or self._rows[fleet]["whole"]):
            self._rows[fleet] = self._run(fleet, None, give_up)
        return self._rows[fleet]

    def autoscaled(self, start: Fleet) -> Row:
        return self._run(start, self._most, False)

    def at_highest_speed(self, fleet: Fleet) -> Row:
        """A faster replay is taken never to help. Speeds are powers of `_SPEED_STEP`."""
        rows: dict[int, Row] = {}
        guess = (fleet.prefill + fleet.decode) / sum(self._loads())
        power = round(math.log(guess, _SPEED_STEP))
        stride = 4
        passing = failing = None
        while passing is None or failing is None or failing - passing > 1:
            if abs(power) > _MOST_SPEED_STEPS:
                raise BatonError(
                    f"The fleet {fleet.name} {'passes at any' if failing is None else 'passes at no'} speed."
                )
            rows[power] = self._run(fleet, None, give_up=True, speed=_SPEED_STEP**power)
            if rows[power]["passed"]:
                passing = power
            else:
                failing = power
            if passing is None or failing is None:
                power += stride if failing is None else -stride
                stride *= 2
            else:
                power = (passing + failing) // 2
        return rows[passing]

    def cheapest(self) -> list[Fleet]:
        """Of each kind that has one."""
        fleets = [self._cheapest_alike(strict=False), self._cheapest_pools(), self._cheapest_alike(strict=True)]
        return [fleet for fleet in fleets if fleet]

    @property
    def tried(self) -> list[Row]:
        return list(self._rows.values())

    def _cheapest_pools(self) -> Fleet | None:
        """More workers are taken never to hurt. So it walks along the edge of the fleets that pass."""

        def passes(prefill: int, decode: int) -> bool:
            return bool(self.fixed(Fleet(prefill, decode, strict=True), give_up=True)["passed"])

        prefill, decode = (min(math.ceil(1.4 * load), max(self._most // 2, 1)) for load in self._loads())
        while not passes(prefill, decode):
            if prefill + decode >= self._most:
                return None
            decode += min(math.ceil(decode / 4), self._most - prefill - decode - 1)
            prefill += min(math.ceil(prefill / 4), self._most - prefill - decode)
        while True:
            fewer = [(prefill - 1, decode), (prefill, decode - 1), (prefill + 1, decode - 2), (prefill - 2, decode + 1)]
            if not (found := next((fleet for fleet in fewer if min(fleet) > 0 and passes(*fleet)), None)):
                return Fleet(prefill, decode, strict=True)
            prefill, decode = found

    def _cheapest_alike(self, strict: bool) -> Fleet | None:
        """With no prefill pool."""
        failing = max(math.ceil(self._loads()[0]) - 1, 0)
        passing = self._most + 1
        count = min(math.ceil(1.25 * sum(self._loads())), self._most)
        while failing < count < passing:
            if self.fixed(Fleet(0, count, strict), give_up=True)["passed"]:
                passing = count
            else:
                failing = count
            count = (failing + passing) // 2 if passing <= self._most else min(2 * count, self._most)
        return Fleet(0, passing, strict) if passing <= self._most else None

    def _loads(self) -> tuple[float, float]:
        """A first guess: the workers that the busiest window's prompts and answers would keep busy."""
        profile = self._conditions.profile
        seconds = self._conditions.window_seconds
        row_seconds = profile.costs.of(Work(profile.max_seqs)) / profile.max_seqs
        windows = [int(arrival.seconds // seconds) for arrival in self._arrivals]
        prompts = [profile.prefill_seconds(arrival.prompt) for arrival in self._arrivals]
        answers = [a.output * (row_seconds + profile.costs.key * a.prompt) for a in self._arrivals]
        span = max(min(self._arrivals[-1].seconds, seconds), 1)
        _, places = np.unique(windows, return_inverse=True)
        prefill, decode = (max(np.bincount(places, work).max() / span, 1e-3) for work in (prompts, answers))
        return prefill, decode

    def _scaling(self, start: Counts, most: int | None) -> Scaling:
        """It autoscales up to `most`, or else is fixed."""
        if most is None:
            objectives = {key: value for key, value in self._changes.items() if key.endswith(_OF_FIXED_FLEETS)}
            return Scaling.around(start, objectives)
        bounds = {"prefill.min_replicas": min(start["prefill"], 1), "decode.min_replicas": 1, "gpu_budget": most}
        bounds |= {"prefill.max_replicas": most, "decode.max_replicas": most}
        no_prefill_pool = {"prefill.min_replicas": 0, "prefill.max_replicas": 0, "prefill.schedule": None}
        return Scaling.around(start, bounds | self._changes | ({} if start["prefill"] else no_prefill_pool))

    def _run(self, fleet: Fleet, most: int | None, give_up: bool, speed: float = 1.0) -> Row:
        start: Counts = {"prefill": fleet.prefill, "decode": fleet.decode, "ingress": 1}
        scaling = self._scaling(start, most).edited({"strict_pools": fleet.strict})
        profile = self._conditions.profile
        if fleet.step_rows:
            profile = msgspec.structs.replace(profile, max_rows=fleet.step_rows, prompt_rows=fleet.step_rows)
        simulation = Simulation(dataclasses.replace(self._conditions, profile=profile), scaling, scaling.within(start))
        outcome = simulation.run(sped_up(self._arrivals, speed), give_up)
        name = f"autoscaled from {fleet.name}" if most else fleet.name
        name += f", {speed:.3g} times as fast" if speed != 1 else ""
        self._say(f"{name}: {'passes' if outcome.passed else 'fails'}")
        row = {"fleet": name, "kind": fleet.kind, "prefill": fleet.prefill, "decode": fleet.decode, "speed": speed}
        if not outcome.whole:
            return row | {"passed": False, "whole": False}
        return row | {
            "passed": outcome.passed,
            "whole": True,
            "gpu_seconds": outcome.gpu_seconds,
            "shares_meeting_objectives": outcome.shares,
            "share_split": outcome.splits / len(self._arrivals),
            "output_tokens_per_second": outcome.output_tokens / outcome.seconds,
            "first_token_ms": {f"p{p}": 1e3 * float(np.percentile(outcome.first_tokens, p)) for p in (50, 99)},
            "gap_ms": {f"p{p}": 1e3 * outcome.gap(p) for p in (50, 99)},
            "decisions": [{"seconds": t, "wanted": wanted, "reason": why} for t, wanted, why in outcome.decisions],
        }


def sped_up(arrivals: list[Arrival], speed: float) -> list[Arrival]:
    return [dataclasses.replace(arrival, seconds=arrival.seconds / speed) for arrival in arrivals]


def run(
    study: Study, conditions: Conditions, fleets: list[Fleet], autoscale: bool, highest_speed: bool
) -> dict[str, Any]:
    """Without `fleets`, it finds the cheapest of each kind."""
    fleets = fleets or study.cheapest()
    if not fleets:
        raise BatonError("No fleet within --max-gpus meets the objectives. Raise that, or loosen them with --set.")
    if highest_speed:
        rows = [study.at_highest_speed(fleet) for fleet in fleets]
    else:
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
    columns = "fleet", "GPU-seconds", "worst window", "split", "tokens/s", "first token, ms", "99th", "gap, ms", "99th"
    shown = Table(*columns, title=f"Simulated: {report['model']} on {report['device']}", box=None)
    for row in report["fleets"]:
        times = (f"{ms:,.1f}" for name in ("first_token_ms", "gap_ms") for ms in row[name].values())
        worst = f"{min(row['shares_meeting_objectives']):.1%}, {'passes' if row['passed'] else 'fails'}"
        figures = f"{row['share_split']:.0%}", f"{row['output_tokens_per_second']:,.1f}"
        shown.add_row(row["fleet"], f"{row['gpu_seconds']:,.0f}", worst, *figures, *times)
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
