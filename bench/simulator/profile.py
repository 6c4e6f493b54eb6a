"""`baton bench profile`: what a step costs on one device, fitted to timed runs of the real engine.

The steps of a run whose requests are all submitted at once do not depend on their speed. So the scheduler can list them
afterwards, and a run's time is one linear equation in the costs. Only whole runs include the power limit.
"""

from collections.abc import Iterator
from importlib import resources
from pathlib import Path
from typing import Annotated

import msgspec
import numpy as np

from batonserve.bench.simulator.fast_forward import FastForwardScheduler, Work
from batonserve.bench.workloads.synthetic import choose
from batonserve.bench.workloads.traces import Arrival
from batonserve.engine.config import EngineConfig
from batonserve.errors import BatonError

VERSION = 1
_Size = Annotated[int, msgspec.Meta(ge=1, le=2**24)]
_Cost = Annotated[float, msgspec.Meta(ge=0, le=1e3)]


class Costs(msgspec.Struct, frozen=True):
    """Seconds."""

    step: Annotated[float, msgspec.Meta(ge=1e-6, le=1e3)]
    early_row: _Cost
    """For each of a step's first `early_rows`. On a GPU, reading the weights hides them in part."""
    late_row: _Cost
    key: _Cost
    """For each token of a decoding sequence's context."""
    pair: _Cost
    """For each query and key of a prompt."""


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
    early_rows: _Size
    max_seqs: _Size
    max_length: Annotated[int, msgspec.Meta(ge=2)]
    runs: dict[str, float]
    """The seconds of each workload that the costs were fitted to."""
    costs: Costs

    def seconds(self, work: Work) -> float:
        costs, early = self.costs, min(work[0], self.early_rows)
        rows = costs.early_row * early + costs.late_row * (work[0] - early)
        return costs.step + rows + costs.key * work[1] + costs.pair * work[2]

    def prefill_seconds(self, tokens: int) -> float:
        """Alone on a worker."""
        whole, rest = divmod(tokens, self.max_rows)
        steps = whole * self.seconds((self.max_rows, 0, 0)) + (self.seconds((rest, 0, 0)) if rest else 0)
        return steps + self.costs.pair * tokens**2 / 2


def measure(engine_config: EngineConfig) -> Profile:
    from batonserve.bench.engine.throughput import Bench

    bench, dimensions = Bench(engine_config), engine_config.dimensions
    rows, crowd = min(engine_config.step_budget, dimensions.max_length // 2), 64 if engine_config.gpus else 16
    if rows < 64:
        raise BatonError("A profile needs steps of at least 64 tokens, and a context of 128.")
    names = [
        f"1x{rows // 2}/{rows // 8}",
        f"{crowd // 4}x{rows // 2}/{rows // 2}",
        f"{rows // 8}x{rows // 16}/{rows // 4}",
        f"{crowd}x{rows}/1",
        f"1x{min(crowd * rows // 4, dimensions.max_length - 16)}/16",
    ]
    engine = bench.engine
    layout = engine.cache.layout
    unfitted = Profile(
        model=engine_config.settings.model,
        device=engine.kernels.backend.card().name if engine_config.gpus else "CPU",
        pipelined=bool(engine_config.gpus),
        block_size=dimensions.block_size,
        blocks=engine.cache.pool.total // len(layout.groups),
        token_bytes=engine.rank.memory.pool.nbytes // engine_config.tokens_in(engine.cache.pool.total),
        state_blocks=layout.blocks_a_state // len(layout.groups),
        max_rows=engine_config.step_budget,
        early_rows=rows // 8,
        max_seqs=dimensions.max_seqs,
        max_length=dimensions.max_length,
        runs={workload.name: bench.measure(workload)["seconds"] for workload in choose(names, None)},
        costs=Costs(0, 0, 0, 0, 0),
    )
    return fit(unfitted)


def fit(profile: Profile) -> Profile:
    """Least squares of the relative errors, with no cost below zero."""
    totals = np.array([_totals(profile, workload.arrivals) for workload in choose(list(profile.runs), None)])
    totals /= np.array(list(profile.runs.values()))[:, None]
    scale, free = totals.max(0).clip(1e-30), np.ones(totals.shape[1], bool)
    while (costs := np.linalg.lstsq(totals / scale * free, np.ones(len(totals)), rcond=1e-9)[0] * free).min() < 0:
        free[costs.argmin()] = False
    step, *rest = (float(f"{abs(cost):.4g}") for cost in costs / scale)  # a dropped cost may be -0.0
    return msgspec.structs.replace(profile, costs=Costs(max(step, 1e-6), *rest))


def read_profile(name: str) -> Profile:
    """A file, or the name of one that comes with Baton."""
    shipped = {path.name[:-5]: path for path in (resources.files(__package__) / "profiles").iterdir()}
    try:
        data = shipped.get(name.lower(), Path(name)).read_text(encoding="utf-8-sig")
        if (version := msgspec.json.decode(data, type=dict).get("version")) != VERSION:
            raise BatonError(f"The profile {name} has version {version!r:.20}, and this release reads {VERSION}.")
        profile = msgspec.json.decode(data, type=Profile)
    except (OSError, ValueError, RecursionError) as error:
        raise BatonError(
            f"Cannot read the profile {name}: {error}. Built in are {', '.join(sorted(shipped))}."
        ) from None
    tokens = (profile.blocks - profile.state_blocks) * profile.block_size
    if profile.max_seqs > profile.max_rows or tokens < profile.max_length - 1:
        raise BatonError(f"In the profile {name}, max_seqs is above max_rows, or the blocks hold no whole context.")
    return profile


def write_profile(profile: Profile, path: Path) -> None:
    try:
        path.write_bytes(msgspec.json.format(msgspec.json.encode(profile)) + b"\n")
    except OSError as error:
        raise BatonError(f"Cannot write the profile {path}: {error}") from None


def _totals(profile: Profile, arrivals: list[Arrival]) -> np.ndarray:
    """What each cost is paid for, over a whole run."""
    steps = np.array(list(_steps(profile, arrivals)), float)
    count, rows, keys, pairs = steps.T
    early = rows.clip(max=profile.early_rows)
    return np.stack([np.ones_like(rows), early, rows - early, keys, pairs]) @ count


def _steps(profile: Profile, arrivals: list[Arrival]) -> Iterator[tuple[float, ...]]:
    scheduler = FastForwardScheduler(
        profile.blocks, profile.block_size, profile.max_rows, profile.max_seqs, False, profile.state_blocks
    )
    for arrival in arrivals:
        scheduler.add(scheduler.sequence(arrival.prompt, arrival.prompt + arrival.output, []))
    while stretch := scheduler.next_stretch():
        yield stretch[0], *stretch[1]
        scheduler.run(stretch[0])
