"""`baton bench placement`: the time to place a request, in a real Redis that holds the reports of made-up workers."""

import asyncio
import contextlib
import dataclasses
import secrets
import shutil
import tempfile
import time
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import uvloop
from rich.table import Table

from batonserve.cluster.local.processes import start_redis
from batonserve.engine.cache.keys import extend_keys, root_key
from batonserve.engine.cache.layout import CacheLayout
from batonserve.errors import BatonError
from batonserve.messages import Record, WorkerReport
from batonserve.router.dispatch.fleet import Fleet
from batonserve.router.dispatch.placement import Policy
from batonserve.router.registry.interface import RegistryError
from batonserve.router.registry.prefix_index import PrefixFeed
from batonserve.router.registry.redis_registry import RedisRegistry
from batonserve.sampling_params import SamplingParams
from batonserve.step_costs import StepCosts

_BLOCK = 64
_SHARED = 256
_REQUESTS = 2000
_COSTS = StepCosts((1, 256, 2048), (0.0055, 0.0075, 0.045), 5e-8, 1e-9)


@dataclasses.dataclass
class _Worker:
    report: WorkerReport
    prompts: list[np.ndarray]


def run(url: str | None, workers: int, prompts: int, tokens: int) -> dict[str, Any]:
    """Every prompt begins alike. Half of the requests go on from one that some worker has cached."""
    with contextlib.ExitStack() as ending:
        if not url:
            if not (program := shutil.which("redis-server")):
                raise BatonError("Give --redis, or put redis-server on PATH.")
            process, url = start_redis(program, Path(ending.enter_context(tempfile.TemporaryDirectory())))
            ending.enter_context(process)
            ending.callback(process.kill)
        try:
            runner = ending.enter_context(asyncio.Runner(loop_factory=uvloop.new_event_loop))  # as Ray gives an ingress
            times, hits, size = runner.run(_measure(url, workers, prompts, tokens))
        except (RegistryError, ValueError) as error:
            raise BatonError(f"Cannot use that Redis: {error}") from None
    milliseconds = {f"p{p}": float(np.percentile(times, p)) * 1e3 for p in (50, 90, 99)}
    return {"workers": workers, "prompt_tokens": tokens, "indexed_blocks": size, "found": hits, "ms": milliseconds}


def table(report: dict[str, Any]) -> Table:
    shown = Table("workers", "indexed blocks", "prefixes found", "median, ms", "90th", "99th", box=None)
    counts = f"{report['workers']:,}", f"{report['indexed_blocks']:,}", f"{report['found']:.0%}"
    shown.add_row(*counts, *(f"{value:.3f}" for value in report["ms"].values()))
    return shown


async def _measure(url: str, count: int, prompts: int, tokens: int) -> tuple[list[float], float, int]:
    random, workers, size = np.random.default_rng(0), [], 0

    def prompt() -> np.ndarray:
        return np.concatenate([np.arange(_SHARED), random.integers(10**5, size=tokens)], dtype=np.int32)[:tokens]

    async with contextlib.aclosing(RedisRegistry(url, f"bench-{secrets.token_hex(4)}", ttl=120)) as registry:
        for index in range(count):
            workers.append(
                worker := _Worker(_report(index, random.uniform(0, 200)), [prompt() for _ in range(prompts)])
            )
            feed = PrefixFeed()
            for each in worker.prompts:
                keys: list[bytes] = []
                extend_keys(keys, root_key("model"), each.tolist(), tokens * 3 // 4, _BLOCK)
                feed.note(dict.fromkeys(keys, True))
            while feed.behind:
                size += len((batch := feed.take()).stored)
                await registry.publish(worker.report, [], batch)

        fleet, times, found = Fleet(registry, Policy(CacheLayout(_BLOCK), _BLOCK, 0)), [], 0
        await fleet.refresh()
        for request in range(_REQUESTS):
            known = workers[random.integers(count)].prompts[request // 2 % prompts] if request % 2 else prompt()
            record, started = Record(known.tolist(), tokens, SamplingParams(max_tokens=256)), time.perf_counter()
            placement = await fleet.place(str(request), record)
            times.append(time.perf_counter() - started)
            assert placement
            cached = (placement.prefill or placement.decode).member.cached_blocks * _BLOCK
            found += max(cached, placement.donor.tokens if placement.donor else 0) > _SHARED
            for share in placement.shares:
                report = msgspec.structs.replace(share.member.report, load_score=random.uniform(0, 200))
                await registry.publish(report, [str(request)])
    return times, found / (_REQUESTS // 2), size


def _report(index: int, load: float) -> WorkerReport:
    role = "prefill" if index % 4 == 3 else "decode"
    counts = {field.name: 0 for field in msgspec.structs.fields(WorkerReport) if field.required}
    fields = {"id": f"{role}-{index:08x}", "role": role, "host": "host", "address": f"tcp://{index}"}
    kinds = {"model_fingerprint": "model", "numerics_fingerprint": "numerics", "exact": True}
    sizes = {"step_rows": 2048, "prompt_rows": 2048, "seats": 256, "blocks_total": 6000}
    speed = {"costs": _COSTS, "token_ms": 0.025}
    work = {"load_score": load, "queued_seconds": load / 1e3, "streams": int(load), "stream_tokens": int(1000 * load)}
    values: dict[str, Any] = {**counts, **fields, **kinds, **sizes, **speed, **work}
    return WorkerReport(**values)
