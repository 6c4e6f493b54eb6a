"""The ingress's CPU time for a streamed chunk, through each chat API.

The APIs take turns, so that a change in the host's load falls on all alike. Each chunk has one token.
"""

import json
import statistics
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import psutil
from rich.table import Table

from batonserve.bench.cluster.ingress import Json, connect, light_cluster
from batonserve.errors import BatonError

_STREAMS = 8
_USER = [{"role": "user", "content": "Hello"}]
_LETTERS = {str(token): 100 for token in range(ord("a"), ord("z") + 1)}
"""So that every token is text by itself."""
_SHARED = {"model": "default", "stream": True, "logit_bias": _LETTERS}
_CHAT = "/v1/chat/completions"
_BODIES: dict[str, Callable[[int], Json]] = {
    _CHAT: lambda tokens: {"messages": _USER, "max_tokens": tokens},
    "/v1/responses": lambda tokens: {"input": _USER, "max_output_tokens": tokens},
    "/v1/messages": lambda tokens: {"messages": _USER, "max_tokens": tokens},
}


def run(tokens: int, rounds: int) -> Json:
    microseconds: dict[str, list[float]] = {path: [] for path in _BODIES}
    with light_cluster() as cluster:
        ingress = cluster.ingress()
        for path in _BODIES:
            _chunk_seconds(cluster.client.url, ingress, path, 16)  # a warm-up
        for _ in range(rounds):
            for path, times in microseconds.items():
                times.append(1e6 * _chunk_seconds(cluster.client.url, ingress, path, tokens))
    rows = []
    for path, times in microseconds.items():
        ratios = [own / chats for own, chats in zip(times, microseconds[_CHAT], strict=True)]
        rows.append({"route": path, "chunk_us": statistics.median(times), "ratio": statistics.median(ratios)})
    return {"streams": _STREAMS, "tokens": tokens, "rounds": rounds, "routes": rows}


def table(report: Json) -> Table:
    title = f"{report['streams']} streams of {report['tokens']} tokens, medians of {report['rounds']} rounds"
    shown = Table("Route", "Ingress's CPU for a chunk, µs", "Against a chat", title=title)
    for row in report["routes"]:
        shown.add_row(row["route"], f"{row['chunk_us']:.1f}", f"{row['ratio']:.2f}")
    return shown


def _chunk_seconds(url: str, ingress: psutil.Process, path: str, tokens: int) -> float:
    payload = json.dumps(_SHARED | _BODIES[path](tokens))

    def stream(_: int) -> None:
        with connect(url) as connection:
            connection.request("POST", path, payload, {"content-type": "application/json"})
            body = connection.getresponse().read()
        if body.count(b"data: ") < tokens:
            raise BatonError(f"{path} did not stream a chunk for each token. It ended with: {body[-300:]!r}")

    before = _cpu_seconds(ingress)
    with ThreadPoolExecutor(_STREAMS) as pool:
        list(pool.map(stream, range(_STREAMS)))
    return (_cpu_seconds(ingress) - before) / (_STREAMS * tokens)


def _cpu_seconds(process: psutil.Process) -> float:
    times = process.cpu_times()
    return times.user + times.system
