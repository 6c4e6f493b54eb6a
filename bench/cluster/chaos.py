"""`baton bench chaos`: streams while a cluster's parts are killed, frozen and drained, and checks their bits."""

import asyncio
import itertools
import random
import re
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import aiohttp
import msgspec
import numpy as np
from rich.table import Table

from batonserve.bench.cluster.faults import CUTTING_FAULTS, FAULTS, Victim, victim
from batonserve.bench.cluster.load import Piece, Timing, post_stream
from batonserve.bench.workloads.synthetic import Workload, draw_prompts
from batonserve.errors import BatonError
from batonserve.router.dispatch.request_state import PROBATION_TOKENS
from batonserve.router.registry.ingress_report import AUDIT_OUTCOMES
from batonserve.settings import Settings

_VOCABULARY = 500
_CALM_SECONDS = 3
_SETTLING_SECONDS = 60
_RETRY_SECONDS = 0.25
_MOST_RETRIES = 3600
_PASSING = None, 200, 500, 502, 503
"""How a try may end that a fault has cut. Serve's own proxy gives 500 for an ingress that dies under a request."""
Bits = list[tuple[int, float]]


@dataclass
class _Window:
    """From a fault until the next."""

    fault: str
    start: float
    noticed: float | None = None
    continued: int = 0
    """Streams that it has cut."""
    memory: dict[str, float] = field(default_factory=dict)


class _Run:
    def __init__(self, cluster: Victim, session: aiohttp.ClientSession, bodies: list[dict[str, Any]]) -> None:
        self.cluster = cluster
        self.timings: list[Timing] = []
        self.windows: list[_Window] = []
        self.changed = 0
        self.statuses = Counter[str]()
        """Of the tries that were repeated."""
        self._session = session
        self._bodies = bodies
        self._expected: list[Bits] = []
        self._open: dict[int, Timing] = {}  # by the request's number
        self._numbers = itertools.count()
        self._audits: dict[str, dict[str, int]] = {}  # by the ingress, since each takes its counts with it

    async def learn(self, clients: int) -> None:
        """The answers of the cluster before anything has happened to it."""
        for first in range(0, len(self._bodies), clients):
            bodies = self._bodies[first : first + clients]
            timings = [Timing(0) for _ in bodies]
            self._expected += await asyncio.gather(*map(self._ask, bodies, timings))
            for timing in timings:
                if timing.error:
                    raise BatonError(f"A request failed before any fault: {timing.error}")

    async def stream(self, enough: Callable[[], bool]) -> None:
        """Three requests in four have a cache of their own, so that prefills and transfers go on."""
        while not enough():
            index = (number := next(self._numbers)) % len(self._bodies)
            timing = self._open[number] = Timing(time.perf_counter())
            bits = await self._ask(self._bodies[index] | {"cache_salt": str(number) if number % 4 else None}, timing)
            self.timings.append(self._open.pop(number))
            self.changed += bits != (self._expected[index][: len(bits)] if timing.error else self._expected[index])

    async def upset(self, faults: list[str], say: Callable[[str], None]) -> None:
        self.windows.append(_Window("none", time.perf_counter()))
        await asyncio.sleep(_CALM_SECONDS)
        for count, fault in enumerate(faults, 1):
            self.windows.append(window := _Window(fault, time.perf_counter()))
            window.noticed = await asyncio.to_thread(self.cluster.inflict, fault)
            await self._await_flow()
            self._audits |= await asyncio.to_thread(self.cluster.audits)
            window.memory = await asyncio.to_thread(self.cluster.memory)
            say(f"{count} of {len(faults)}: {fault}, whole again in {time.perf_counter() - window.start:.1f} s")

    def audits(self) -> dict[str, int]:
        return {outcome: sum(counts[outcome] for counts in self._audits.values()) for outcome in AUDIT_OUTCOMES}

    async def _await_flow(self) -> None:
        """Until each stream has gone on, far enough that the next death makes no suspect of it."""
        goals = {number: len(timing.chunks) + PROBATION_TOKENS for number, timing in self._open.items()}
        while any(len(timing.chunks) < goals.get(number, 0) for number, timing in self._open.items()):
            await asyncio.sleep(0.05)

    async def _ask(self, body: dict[str, Any], timing: Timing) -> Bits:
        """It continues a stream that a fault has cut."""
        pieces: list[Piece] = []
        encoded = msgspec.json.encode(body)
        for _ in range(_MOST_RETRIES):
            fault_before = len(self.windows) - 1
            await post_stream(self._session, self.cluster.client.url, encoded, timing, 0.0, pieces)
            cutting = [window for window in self.windows[fault_before:] if window.fault in CUTTING_FAULTS]
            if not (timing.error and cutting and timing.status in _PASSING):
                break
            cutting[-1].continued += timing.status == 200
            self.statuses[str(timing.status or "no reply")] += 1
            await asyncio.sleep(_RETRY_SECONDS)
        pairs = (zip(piece.token_ids or [], piece.logprobs["token_logprobs"], strict=True) for piece in pieces)
        return list(itertools.chain.from_iterable(pairs))


def run(
    settings: Settings,
    workload: Workload,
    requests: int,
    clients: int,
    kinds: list[str] | None,
    count: int,
    haproxy: bool,
    say: Callable[[str], None],
) -> dict[str, Any]:
    """It goes on until there have been both that many requests and that many faults."""
    replicas = settings.replicas
    if haproxy and replicas["ingress"] < 2:
        raise BatonError("--haproxy needs at least two ingresses.")
    absent = {"prefill": not replicas["prefill"], "proxy": replicas["ingress"] < 2}
    possible = [fault for fault in FAULTS if not absent.get(fault.partition("-")[2])]
    if replicas["prefill"] + replicas["decode"] < 2:
        raise BatonError("Faults need at least two workers.")
    faults = draw_faults(kinds or possible, possible, count)
    prompts = draw_prompts(workload.arrivals, _VOCABULARY, np.random.default_rng(0))
    common = {"stream": True, "ignore_eos": True, "return_token_ids": True, "logprobs": 0}
    sampled = {"temperature": 0.9, "top_p": 0.95}
    styles: list[dict[str, Any]] = [{"temperature": 0}, sampled, sampled | {"presence_penalty": 1}]
    bodies = [
        common | styles[seed % 3] | {"prompt": prompt, "max_tokens": arrival.output, "seed": seed}
        for seed, (prompt, arrival) in enumerate(zip(prompts, workload.arrivals, strict=True))
    ]

    async def drive(cluster: Victim) -> _Run:
        headers = {"authorization": f"Bearer {cluster.api_key}"} if cluster.api_key else {}
        timeout, connector = aiohttp.ClientTimeout(sock_read=600), aiohttp.TCPConnector(limit=0)
        async with aiohttp.ClientSession(headers=headers, timeout=timeout, connector=connector) as session:
            await (done := _Run(cluster, session, bodies)).learn(clients)
            upsetting = asyncio.create_task(done.upset(faults, say))
            streams = (done.stream(lambda: upsetting.done() and len(done.timings) >= requests) for _ in range(clients))
            await asyncio.gather(upsetting, *streams)
            return done

    with victim(settings, haproxy) as cluster:
        done = asyncio.run(drive(cluster))
        deadline = time.monotonic() + _SETTLING_SECONDS
        while (leaked := sum(w["blocks_held"] for w in cluster.workers())) and time.monotonic() < deadline:
            time.sleep(0.1)
        return _summarise(done) | {"leaked_blocks": leaked, "audits": done.audits()}


def draw_faults(kinds: list[str], possible: list[str], count: int) -> list[str]:
    """Each kind is a fault's name, and perhaps a colon and its weight."""
    weighted: list[str] = []
    for kind in kinds:
        parts = re.fullmatch(r"([a-z-]+)(?::([1-9][0-9]{0,3}))?", kind)
        if not parts or parts[1] not in possible:
            raise BatonError(f"There is no fault {kind!r} for this cluster. Use {', '.join(possible)}, or NAME:N.")
        weighted += [parts[1]] * int(parts[2] or 1)
    order = random.Random(0)
    order.shuffle(weighted)
    faults = list(itertools.islice(itertools.cycle(weighted), count))
    order.shuffle(faults)
    return faults


def passed(report: dict[str, Any]) -> bool:
    accusations = report["audits"]["faulty"] + report["audits"]["undecided"]
    return not (report["errors"] or report["changed_answers"] or report["leaked_blocks"] or accusations)


def table(report: dict[str, Any]) -> Table:
    columns = "fault", "times", "continued", "noticed, ms", "longest pause, ms", "longest first token, ms"
    shown = Table(*columns, box=None, min_width=96, caption_justify="left")
    for fault, row in report["faults"].items():
        figures = (row[name] for name in ("noticed_ms", "pause_ms", "first_token_ms"))
        counts = str(row["times"]), str(row["continued"])
        shown.add_row(fault, *counts, *(f"{figure:,.0f}" if figure else "-" for figure in figures))
    lines = [
        f"{report['requests']:,} requests in {report['seconds']:.0f} s: {sum(report['errors'].values())} failed, "
        f"{report['changed_answers']} changed, {report['leaked_blocks']} blocks leaked",
        "Audits: {agreed} agreed, {faulty} found a fault, {undecided} undecided".format_map(report["audits"]),
        *(f"{count:,} tries were repeated after {status}" for status, count in report["repeated_after"].items()),
        *(f"{count} failed with {error!r}" for error, count in Counter(report["errors"]).most_common(3)),
        *(
            f"Private memory of the {name} after each quarter: {', '.join(f'{mib:,.0f}' for mib in quarters)} MiB"
            for name, quarters in report["memory_mib"].items()
        ),
    ]
    shown.caption = "\n".join(lines)
    return shown


def _summarise(done: _Run) -> dict[str, Any]:
    """A wait is put down to the fault that came last before its end. Each figure is the worst for its fault."""
    starts, windows = [window.start for window in done.windows], done.windows
    rows: dict[str, dict[str, float]] = defaultdict(
        lambda: dict.fromkeys(("continued", "noticed_ms", "pause_ms", "first_token_ms"), 0)
    )
    for window in windows:
        rows[window.fault]["continued"] += window.continued
        rows[window.fault]["noticed_ms"] = max(rows[window.fault]["noticed_ms"], 1e3 * (window.noticed or 0))
    for timing in done.timings:
        waits, causes = np.diff([timing.sent, *timing.chunks]), np.searchsorted(starts, timing.chunks) - 1
        for place, (wait, cause) in enumerate(zip(waits.tolist(), causes.tolist(), strict=True)):
            row, name = rows[windows[cause].fault], "pause_ms" if place else "first_token_ms"
            row[name] = max(row[name], 1e3 * wait)
    times = Counter(window.fault for window in windows)
    quarters = [windows[-(-(len(windows) - 1) * quarter // 4)].memory for quarter in range(1, 5)]
    return {
        "requests": len(done.timings),
        "seconds": time.perf_counter() - starts[0],
        "errors": dict(Counter(timing.error for timing in done.timings if timing.error)),
        "changed_answers": done.changed,
        "repeated_after": dict(done.statuses),
        "faults": {fault: {"times": times[fault]} | rows[fault] for fault in ("none", *FAULTS) if fault in times},
        "memory_mib": {name: [memory[name] for memory in quarters] for name in quarters[0]},
    }
