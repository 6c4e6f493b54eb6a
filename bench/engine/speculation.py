"""`baton bench speculation`: the same requests with and without drafts, and what a verification costs."""

import itertools
import statistics
import time
from pathlib import Path
from typing import Any

from rich.table import Table

from batonserve.bench.engine.throughput import device_name
from batonserve.cluster.distributed.follower import start_engine
from batonserve.engine.builder import load_kernels
from batonserve.engine.config import EngineConfig
from batonserve.engine.core import Engine
from batonserve.engine.sequence import Sequence
from batonserve.engine.speculation.drafter import Drafter, Drafts, Lengths
from batonserve.engine.speculation.pacing import Fixed
from batonserve.engine.speculation.speculator import Speculator
from batonserve.errors import BatonError
from batonserve.messages import Record
from batonserve.router.text.conversation import Conversation
from batonserve.router.text.preprocessor import Preprocessor
from batonserve.sampling_params import SamplingParams

_CONTEXT, _STEPS, _VERIFIED = 1024, 40, 4
_CODE = """def read_rows(path, limit):
    rows = []
    with open(path) as file:
        for number, line in enumerate(file):
            if number >= limit:
                break
            name, count, price = line.strip().split(",")
            rows.append({"name": name, "count": int(count), "price": float(price)})
    return rows


def total_price(rows):
    total = 0.0
    for row in rows:
        total += row["count"] * row["price"]
    return total
"""
PROMPTS = {
    "edit": f"Rename `rows` to `records` in this code, and give all of it back.\n\n```python\n{_CODE}```",
    "explain": "Explain how a lighthouse works, and why ships still need them.",
}


class _Blind(Drafter):
    def ready(self, sequence: Sequence) -> bool:
        return True

    def propose(self, wanted: Lengths) -> Drafts:
        return {sequence: [0] * count for sequence, count in wanted.items()}


def run(
    engine_config: EngineConfig, files: list[Path], params: SamplingParams, copies: int, rounds: int = 3
) -> dict[str, Any]:
    """Acceptance on dummy weights would mean nothing, so with those only the verification is timed."""
    real = engine_config.settings.load_format != "dummy"
    if real and not engine_config.settings.speculative_config:
        raise BatonError("Give --speculative-config, or --load-format dummy to time only a verification.")
    try:
        prompts = {file.name: file.read_text("utf-8-sig") for file in files} or PROMPTS
    except (OSError, UnicodeError) as error:
        raise BatonError(f"Cannot read a prompt as UTF-8 text: {error}") from None
    first = engine_config.for_rank("decode", 0)
    engine, results = start_engine(first, load_kernels(first)), []
    speculator, preprocessor = engine.speculator, Preprocessor(engine_config)
    for name, prompt in prompts.items() if real else ():
        chat = Conversation.check({"messages": [{"role": "user", "content": prompt}]})
        records = [*preprocessor.chat(chat, params).choices()] * copies
        results.append({"prompt": name} | _compare(engine, speculator, records, rounds))
    plain, verifying = (
        _step_seconds(engine, each) for each in (None, Speculator(engine.scheduler, _Blind(), Fixed(_VERIFIED - 1)))
    )
    report = {"model": engine_config.settings.model, "device": device_name(engine_config), "results": results}
    return report | {"step_seconds": plain, "verification_seconds": verifying}


def table(report: dict[str, Any]) -> Table:
    shown = Table("prompt", "tokens", "drafted", "accepted", "plain, tokens/s", "with drafts", "gain", box=None)
    shown.title = f"{report['model']} on {report['device']}"
    plain, cost = report["step_seconds"], report["verification_seconds"] / report["step_seconds"]
    shown.caption = f"Verifying {_VERIFIED} tokens takes {cost:.2f}× a plain step of {plain * 1e3:.2f} ms."
    for row in report["results"]:
        before, after = (row["tokens"] / row[name] for name in ("plain_seconds", "seconds"))
        accepted = f"{row['accepted'] / row['drafted']:.0%}" if row["drafted"] else "-"
        speeds = f"{before:.1f}", f"{after:.1f}", f"{row['gain']:.3f} ± {row['gain_error']:.3f}"
        shown.add_row(row["prompt"], str(row["tokens"]), f"{row['drafted']:.0f}", accepted, *speeds)
    return shown


def _compare(engine: Engine, speculator: Speculator | None, records: list[Record], rounds: int) -> dict[str, float]:
    """The two take turns. The gain is the mean of each round's, which a host's drifting speed leaves alone.

    A time runs from the first token on, so a draft model's work on the prompt counts, and the target's does not.
    """

    def answer(chosen: Speculator | None) -> tuple[list[tuple[str, int, int]], float]:
        engine.speculator = chosen
        outputs = engine.run([engine.prepare(str(index), record) for index, record in enumerate(records)])
        seen = [(time.perf_counter(), (output.attempt, output.position, output.token)) for output in outputs]
        return sorted(token for _, token in seen), seen[-1][0] - seen[0][0]

    scheduler = engine.scheduler
    scheduler.drafted_tokens = scheduler.accepted_tokens = 0
    list(engine.run([engine.prepare("", Record(records[0].tokens, records[0].prompt_length, _greedy(1)))]))
    answers, seconds = zip(*map(answer, [None, speculator] * rounds), strict=True)
    if any(found != answers[0] for found in answers):
        raise BatonError("Speculation changed an answer.")
    counts = {"drafted": scheduler.drafted_tokens / rounds, "accepted": scheduler.accepted_tokens / rounds}
    plain, drafting = seconds[::2], seconds[1::2]
    times = {"plain_seconds": statistics.mean(plain), "seconds": statistics.mean(drafting)}
    gains = [before / after for before, after in zip(plain, drafting, strict=True)]
    gain = {"gain": statistics.geometric_mean(gains), "gain_error": statistics.stdev(gains) / rounds**0.5}
    return {"tokens": len(answers[0])} | counts | times | gain


def _step_seconds(engine: Engine, speculator: Speculator | None) -> float:
    """The median, for one sequence, with all that the host does."""
    dimensions, engine.speculator = engine.kernels.dimensions, speculator
    prompt = [1 + 7919 * at % (dimensions.vocabulary - 1) for at in range(min(_CONTEXT, dimensions.max_length // 2))]
    record = Record(prompt, len(prompt), _greedy(min(_STEPS, len(prompt))))
    times = [(engine.steps, time.perf_counter()) for _ in engine.run([engine.prepare("", record)])]
    ends = dict(times).values()
    return statistics.median(later - earlier for earlier, later in itertools.pairwise(ends))


def _greedy(count: int) -> SamplingParams:
    return SamplingParams(temperature=0, seed=0, max_tokens=count)
