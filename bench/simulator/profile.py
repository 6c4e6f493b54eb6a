"""`baton bench profile`: what a step costs on one device, fitted to timed runs of the real engine.

The steps of a run whose requests are all submitted at once do not depend on their speed. So the scheduler can list them
afterwards, and a run's time is one linear equation in the costs. Only whole runs include the power limit.
"""

from collections.abc import Iterator
from importlib import resources
from pathlib import Path
from typing import Annotated, Any

import msgspec
import numpy as np

from batonserve.bench.simulator.fast_forward import FastForwardScheduler, simulated_layout
from batonserve.bench.workloads.synthetic import Workload, choose
from batonserve.bench.workloads.traces import Arrival
from batonserve.engine.cache.manager import KVCacheManager
from batonserve.engine.config import EngineConfig
from batonserve.engine.step_predictor import curve_rows, fit_costs, terms
from batonserve.errors import BatonError
from batonserve.step_costs import StepCosts

VERSION = 2
_Size = Annotated[int, msgspec.Meta(ge=1, le=2**24)]
_LONGEST_COST = 1e6
_INERTIA = 1e-4


class Profile(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    version: int = VERSION
    model: str
    device: str
    note: str = ""
    pipelined: bool
    block_size: _Size
    blocks: _Size
    token_bytes: Annotated[int, msgspec.Meta(ge=1)]
    state_blocks: Annotated[int, msgspec.Meta(ge=0, le=2**24)] = 0
    """That each sequence's recurrent state takes."""
    max_rows: _Size
    prompt_rows: _Size
    """In a step in which nothing decodes."""
    max_seqs: _Size
    max_length: Annotated[int, msgspec.Meta(ge=2)]
    runs: dict[str, float]
    """The seconds of each workload that the costs were fitted to."""
    costs: StepCosts

    def prefill_seconds(self, tokens: int) -> float:
        """Alone on a worker."""
        return self.costs.prompt_seconds(0, tokens, self.prompt_rows)


class _Version1Costs(msgspec.Struct):
    step: float
    early_row: float
    """For each of a step's first `early_rows`."""
    late_row: float
    key: float
    pair: float


class _Version1(msgspec.Struct):
    """The fields that version 2 changed."""

    max_rows: _Size
    early_rows: _Size
    costs: _Version1Costs


def measure(engine_config: EngineConfig) -> Profile:
    from batonserve.bench.engine.throughput import Bench

    bench = Bench(engine_config)
    dimensions = engine_config.dimensions
    engine = bench.engine
    layout = engine.cache.layout
    rows = curve_rows(engine_config.prompt_budget)
    unfitted = Profile(
        model=engine_config.settings.model,
        device=engine.kernels.backend.card().name if engine_config.gpus else "CPU",
        pipelined=bool(engine_config.gpus),
        block_size=dimensions.block_size,
        blocks=engine.cache.pool.total // len(layout.groups),
        token_bytes=engine.rank.memory.pool.nbytes // engine_config.tokens_in(engine.cache.pool.total),
        state_blocks=layout.blocks_a_state // len(layout.groups),
        max_rows=engine_config.step_budget,
        prompt_rows=engine_config.prompt_budget,
        max_seqs=dimensions.max_seqs,
        max_length=dimensions.max_length,
        runs={workload.name: bench.measure(workload)["seconds"] for workload in _workloads(engine_config)},
        costs=StepCosts(rows, (0.0,) * len(rows), 0, 0),
    )
    return fit(unfitted)


def fit(profile: Profile) -> Profile:
    """Only the rows at which the curve bends are taken from its costs."""
    rows = profile.costs.rows
    paid = []
    for workload in choose(list(profile.runs), None):
        steps = np.array(list(_steps(profile, workload.arrivals)), float)
        paid.append(steps[:, 0] @ terms(rows, steps[:, 1:]))
    nothing = StepCosts(rows, (0.0,) * len(rows), 0, 0)
    costs = fit_costs(nothing, np.array(paid), np.array(list(profile.runs.values())), _INERTIA)
    *seconds, key, pair = (float(f"{cost:.4g}") for cost in (*costs.seconds, costs.key, costs.pair))
    return msgspec.structs.replace(profile, costs=StepCosts(rows, tuple(seconds), key, pair))


def read_profile(name: str) -> Profile:
    """A file, or the name of one that comes with Baton."""
    shipped = {path.name[:-5]: path for path in (resources.files(__package__) / "profiles").iterdir()}
    try:
        fields = msgspec.json.decode(shipped.get(name.lower(), Path(name)).read_text(encoding="utf-8-sig"), type=dict)
        if (version := fields.get("version")) not in (1, VERSION):
            raise BatonError(f"The profile {name} has version {version!r:.20}, and this release reads 1 to {VERSION}.")
        profile = msgspec.convert(_from_version_1(fields) if version == 1 else fields, Profile)
    except (OSError, ValueError, RecursionError) as error:
        raise BatonError(
            f"Cannot read the profile {name}: {error}. Built in are {', '.join(sorted(shipped))}."
        ) from None
    tokens = (profile.blocks - profile.state_blocks) * profile.block_size
    if not profile.max_seqs <= profile.max_rows <= profile.prompt_rows or tokens < profile.max_length - 1:
        cause = "max_seqs, max_rows and prompt_rows are out of order, or the blocks hold no whole context"
        raise BatonError(f"In the profile {name}, {cause}.")
    if not _are_sound(profile.costs):
        raise BatonError(
            f"In the profile {name}, the costs need rising rows from 1, a time for each, and none below 0."
        )
    return profile


def write_profile(profile: Profile, path: Path) -> None:
    try:
        path.write_bytes(msgspec.json.format(msgspec.json.encode(profile)) + b"\n")
    except OSError as error:
        raise BatonError(f"Cannot write the profile {path}: {error}") from None


def _from_version_1(fields: dict[str, Any]) -> dict[str, Any]:
    """Its rows had two prices, which is a curve with one bend."""
    old = msgspec.convert(fields, _Version1)
    costs = old.costs
    rows = sorted({1, old.early_rows, max(old.max_rows, old.early_rows + 1)})
    early = [min(count, old.early_rows) for count in rows]
    seconds = [
        costs.step + costs.early_row * first + costs.late_row * (count - first)
        for count, first in zip(rows, early, strict=True)
    ]
    curve = {"rows": rows, "seconds": seconds, "key": costs.key, "pair": costs.pair}
    kept = {key: value for key, value in fields.items() if key != "early_rows"}
    return kept | {"version": VERSION, "prompt_rows": old.max_rows, "costs": curve}


def _are_sound(costs: StepCosts) -> bool:
    if not 2 <= len(costs.rows) == len(costs.seconds) or costs.rows[0] != 1 or costs.seconds[0] < 1e-6:
        return False
    rising = bool(min(np.diff(costs.rows)) > 0 and min(np.diff(costs.seconds)) >= 0)
    return rising and all(0 <= cost <= _LONGEST_COST for cost in (*costs.seconds, costs.key, costs.pair))


def _workloads(engine_config: EngineConfig) -> list[Workload]:
    """Batches of each size, long contexts, prompts beside answers and alone, and one long prompt."""
    dimensions = engine_config.dimensions
    rows = min(engine_config.step_budget, dimensions.max_length // 4)
    if rows < 32:
        raise BatonError("A profile needs steps of at least 32 tokens, and a context of 128.")
    crowd = 64 if engine_config.gpus else 16
    short = rows // 16
    batches = [size for size in curve_rows(dimensions.max_seqs) if size <= min(dimensions.max_seqs, rows // 4)]
    names = [f"{size}x{short}/{short}" for size in batches]
    names += f"{crowd // 4}x{2 * rows}/{rows // 8}", f"{crowd}x{rows}/4", f"{crowd}x{rows}/1"
    names.append(f"1x{min(crowd * rows // 4, dimensions.max_length - 16)}/16")
    return choose(names, None)


def _steps(profile: Profile, arrivals: list[Arrival]) -> Iterator[tuple[float, ...]]:
    layout = simulated_layout(profile.block_size, profile.state_blocks)
    cache = KVCacheManager(layout, profile.blocks)
    scheduler = FastForwardScheduler(cache, profile.max_rows, profile.max_seqs, profile.prompt_rows)
    for arrival in arrivals:
        scheduler.add(scheduler.sequence(arrival.prompt, arrival.prompt + arrival.output, []))
    while stretch := scheduler.next_stretch():
        yield stretch[0], *stretch[1]
        scheduler.run(stretch[0])
