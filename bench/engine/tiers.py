"""`baton bench tiers`: the first token's time after a long prefix, from each tier of the cache and computed."""

import os
import shutil
import statistics
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from rich.table import Table

from batonserve.bench.engine.throughput import device_name
from batonserve.cluster.distributed.follower import start_engine
from batonserve.engine.builder import load_kernels
from batonserve.engine.cache.disk.folder import BLOCKS, check_folder, own_folder
from batonserve.engine.cache.memory import GIB, block_bytes
from batonserve.engine.config import EngineConfig, make_engine_config
from batonserve.engine.core import Engine
from batonserve.errors import BatonError
from batonserve.messages import Record
from batonserve.sampling_params import SamplingParams
from batonserve.settings import make_settings

_QUESTION_TOKENS = 8
_ANSWER_TOKENS = 4
_SNAPSHOTS = 3
_HOUR = 3600.0
_FLUSHES = 10
"""One is as patient as a worker that stops, which is too little for a slow disk."""


class _Run(NamedTuple):
    seconds: float
    cached_tokens: int
    answer: list[object]


def run(given: dict[str, Any], tokens: int, rounds: int, folder: Path | None) -> dict[str, Any]:
    try:
        scratch = tempfile.TemporaryDirectory(prefix="baton-tiers-", dir=folder)
    except OSError as error:
        raise BatonError(f"--disk-cache-dir {folder} cannot be used: {error.strerror}.") from None
    with scratch as disk:
        engine_config = _sized_config(given, tokens, disk)
        prompt = np.random.default_rng(0).integers(engine_config.dimensions.vocabulary, size=tokens + _QUESTION_TOKENS)
        params = SamplingParams(temperature=0, seed=0, max_tokens=_ANSWER_TOKENS, logprobs=5)
        record = Record(prompt.tolist(), len(prompt), params)
        runs: dict[str, list[_Run]] = {}
        with closing(start_engine(engine_config, load_kernels(engine_config))) as engine:
            for _ in range(rounds):
                for source in _prepare_each_source(engine, disk):
                    runs.setdefault(source, []).append(_time(engine, record))
    computed = runs["computed"][0].answer
    results = [
        {
            "source": source,
            "seconds": statistics.median(each.seconds for each in alike),
            "all_seconds": [each.seconds for each in alike],
            "cached_tokens": min(each.cached_tokens for each in alike),
            "same_bits": all(each.answer == computed for each in alike),
        }
        for source, alike in runs.items()
    ]
    return {
        "shape": engine_config.settings.model,
        "card": device_name(engine_config),
        "tokens": tokens,
        "bytes": engine_config.cache_layout.decoding_blocks(tokens) * block_bytes(engine_config) * engine_config.ranks,
        "results": results,
    }


def passed(report: dict[str, Any]) -> bool:
    return all(row["same_bits"] for row in report["results"])


def table(report: dict[str, Any]) -> Table:
    shown = Table("prefix", "first token, ms", "range", "times faster", "cached tokens", "same bits", box=None)
    size = f"{report['tokens']:,} tokens ({report['bytes'] / 1e9:.3g} GB)"
    shown.title = f"{report['shape']}, a prefix of {size}, on {report['card']}"
    computing = report["results"][0]["seconds"]
    for row in report["results"]:
        spread = f"{1e3 * min(row['all_seconds']):,.1f} to {1e3 * max(row['all_seconds']):,.1f}"
        figures = f"{1e3 * row['seconds']:,.1f}", spread, f"{computing / row['seconds']:.2f}"
        shown.add_row(row["source"], *figures, f"{row['cached_tokens']:,}", "yes" if row["same_bits"] else "NO")
    return shown


def _sized_config(given: dict[str, Any], tokens: int, disk: str) -> EngineConfig:
    """Every tier holds the prefix. The swap space is twice the pool, so that it copies all that the pool caches."""
    length = tokens + _QUESTION_TOKENS + _ANSWER_TOKENS
    given = given | {"max_model_len": length, "disk_cache_dir": disk}
    plain = make_engine_config(make_settings(**given)).for_rank("decode", 0)
    layout = plain.cache_layout
    if tokens % layout.block_size:
        raise BatonError(f"--tokens must be whole blocks of {layout.block_size}.")
    groups = plain.dimensions.cache_groups
    blocks = layout.blocks_for(length) * len(layout.groups) + (1 + _SNAPSHOTS) * layout.blocks_a_state + groups
    gib = blocks * block_bytes(plain) / GIB
    sizes = {"num_gpu_blocks_override": blocks // groups, "swap_space": 2 * gib, "disk_cache_gib": 2**20}
    return make_engine_config(make_settings(**given | sizes)).for_rank("decode", 0)


def _prepare_each_source(engine: Engine, disk: str) -> Iterator[str]:
    """Each time, the prefix is in that place and in no faster one. The caller's run leaves it in all."""
    tier = engine.disk
    assert tier, "the engine has been given a folder"
    tier.close()
    engine.cache.forget()
    yield "computed"
    yield "pool"
    engine.cache.pool.forget()
    yield "swap space"

    engine.cache.forget()
    shutil.rmtree(own_folder(disk))
    check_folder(disk)
    tier.open(engine.fingerprint, lambda start, end: _HOUR)  # so that even a slow disk is read
    yield "computed, and written to the disk"
    for source in ("disk", "disk, in the page cache"):
        if not any(tier.flush() for _ in range(_FLUSHES)) or tier.failures:
            raise BatonError(f"The disk of {disk} is full, or too slow. Name another with --disk-cache-dir.")
        engine.cache.forget()
        if source == "disk":
            _drop_from_page_cache(own_folder(disk) / BLOCKS)
        yield source
    tier.flush()


def _drop_from_page_cache(folder: Path) -> None:
    for path in folder.iterdir():
        with path.open("rb") as file:
            os.fsync(file.fileno())  # only clean pages are dropped
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _time(engine: Engine, record: Record) -> _Run:
    started = time.perf_counter()
    later = engine.run([engine.prepare("tiers", record)])
    first = next(later)
    seconds = time.perf_counter() - started
    assert first.prompt_report, "the first token comes with the prompt's report"
    answer: list[object] = [(output.token, output.logprob, output.top) for output in (first, *later)]
    return _Run(seconds, first.prompt_report.cached_tokens, answer)
