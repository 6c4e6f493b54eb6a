"""What the costliest requests take from an ingress: its longest stall, its growth in memory, and their own time.

It starts a cluster on a model with a million tokens of context and next to no arithmetic, and caps its memory.
"""

import contextlib
import http.client
import json
import resource
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import psutil
from rich.table import Table

from batonserve.bench.cluster.faults import Victim, victim
from batonserve.errors import BatonError
from batonserve.router.api.http import MAX_BODY_BYTES
from batonserve.router.text.conversation import MAX_MESSAGES
from batonserve.router.text.request_body import MAX_TOKEN_IDS, MAX_VALUES
from batonserve.settings import make_settings

_CONTEXT = 2**20
_MODEL = {
    "architectures": ["MistralForCausalLM"],
    "model_type": "mistral",
    "num_hidden_layers": 1,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
    "head_dim": 32,
    "sliding_window": 16,
    "vocab_size": 1024,
    "max_position_embeddings": _CONTEXT,
}
_PING_SECONDS = 0.002
_TEXT_BYTES = MAX_BODY_BYTES - 2**18
_COMPLETE, _CHAT = "/v1/completions", "/v1/chat/completions"
Json = dict[str, Any]


def _ids(count: int) -> list[int]:
    return [300 + place % 700 for place in range(count)]


def _chat(messages: int, characters: int) -> list[Json]:
    return [{"role": "user", "content": "word " * (characters // messages // 5)}] * messages


def _tool(values: int) -> list[Json]:
    return [{"type": "function", "function": {"name": "f", "parameters": {"enum": list(range(values))}}}]


_ONE = {"max_tokens": 1}
_SCORED = _ONE | {"prompt_logprobs": 20}
_LONG = {"prompt": "a", "ignore_eos": True, "logprobs": 20}
CASES: dict[str, Callable[[], tuple[str, Json]]] = {
    "usual: 4,000 tokens scored": lambda: (_COMPLETE, _SCORED | {"prompt": _ids(4000)}),
    "ten times: 40,000 scored": lambda: (_COMPLETE, _SCORED | {"prompt": _ids(40_000)}),
    "250,000 scored": lambda: (_COMPLETE, _SCORED | {"prompt": _ids(250_000)}),
    "limit: 399,000 scored": lambda: (_COMPLETE, _SCORED | {"prompt": _ids(399_000), "stream": True}),
    "limit: 3,000 scored, n 128": lambda: (_COMPLETE, _SCORED | {"prompt": _ids(3000), "n": 128}),
    "beyond: 4,000 scored, n 128": lambda: (_COMPLETE, _SCORED | {"prompt": _ids(4000), "n": 128}),
    "250,000 echoed": lambda: (_COMPLETE, _ONE | {"prompt": "word " * 50_000, "echo": True, "logprobs": 20}),
    "usual: 8 x 256 with logprobs": lambda: (_COMPLETE, _LONG | {"n": 8, "max_tokens": 256}),
    "ten times: 80 x 2,560": lambda: (_COMPLETE, _LONG | {"n": 80, "max_tokens": 2560}),
    "limit: 32,768 tokens, n 128": lambda: (_COMPLETE, _ONE | {"prompt": _ids(2**15), "n": 128}),
    "limit: 256 prompts": lambda: (_COMPLETE, _ONE | {"prompt": [_ids(4096)] * 256, "return_token_ids": True}),
    "limit: a whole context": lambda: (_COMPLETE, _ONE | {"prompt": _ids(_CONTEXT - 1), "return_token_ids": True}),
    "limit: ids to detokenise": lambda: ("/detokenize", {"tokens": _ids(MAX_TOKEN_IDS)}),
    "limit: text to tokenise": lambda: ("/tokenize", {"prompt": "word " * 400_000, "return_token_strs": True}),
    "beyond: 8 MB of text": lambda: (_COMPLETE, _ONE | {"prompt": "word " * (_TEXT_BYTES // 5)}),
    "beyond: 8 MB of messages": lambda: (_CHAT, _ONE | {"messages": _chat(MAX_MESSAGES, _TEXT_BYTES)}),
    "limit: a tool's enum": lambda: (_CHAT, _ONE | {"messages": _chat(1, 5), "tools": _tool(MAX_VALUES - 99)}),
    "beyond: an enum of 8 MB": lambda: (_COMPLETE, {"prompt": "a", "guided_json": {"enum": list(range(10**6))}}),
}


@contextlib.contextmanager
def light_cluster() -> Iterator[Victim]:
    """One worker on the CPU, whose model costs next to nothing."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(_MODEL))
        sizes = {"max_num_batched_tokens": 4096, "cpu_cache_gib": 2, "cpu_threads": 1, "worker_timeout_seconds": 60}
        with victim(make_settings(model=folder, load_format="dummy", device="cpu", prefill=0, **sizes)) as cluster:
            yield cluster


def run(chosen: list[str] | None, memory_cap_mib: int, say: Callable[[str], None]) -> Json:
    """`chosen` has parts of the cases' names."""
    names = [name for name in CASES if not chosen or any(part in name for part in chosen)]
    if not names:
        raise BatonError(f"No case has that in its name. They are: {'; '.join(CASES)}.")
    with light_cluster() as cluster:
        ingress = cluster.ingress()
        cap = ingress.memory_info().data + memory_cap_mib * 2**20
        ingress.rlimit(resource.RLIMIT_DATA, (cap, cap))
        rows = []
        for name in names:
            say(name)
            rows.append({"case": name} | _measure(cluster.client.url, ingress, *CASES[name]()))
    return {"memory_cap_mib": memory_cap_mib, "cases": rows}


def table(report: Json) -> Table:
    title = f"One ingress, which may grow by {report['memory_cap_mib']} MiB"
    shown = Table("Request", "Status", "Reply, MB", "Seconds", "Longest stall, ms", "Growth, MiB", title=title)
    for row in report["cases"]:
        figures = f"{row['reply_bytes'] / 1e6:.1f}", f"{row['seconds']:.1f}", f"{row['stall_ms']:.0f}"
        shown.add_row(row["case"], str(row["status"]), *figures, f"{row['growth_mib']:.0f}")
    return shown


def _measure(url: str, ingress: psutil.Process, path: str, body: Json) -> Json:
    payload = json.dumps(body, separators=(",", ":")).encode()
    with connect(url) as connection, _watching(url, ingress) as worst:
        started = time.monotonic()
        connection.request("POST", path, payload, {"content-type": "application/json"})
        reply = connection.getresponse()
        size = sum(map(len, iter(lambda: reply.read(2**20), b"")))
        seconds = time.monotonic() - started
    return {"status": reply.status, "reply_bytes": size, "seconds": seconds} | worst


@contextlib.contextmanager
def _watching(url: str, ingress: psutil.Process) -> Iterator[Json]:
    """A stall is the time that a ping takes, so it includes any wait for a core."""
    worst = {"stall_ms": 0.0, "growth_mib": 0.0}
    before = ingress.memory_info().rss
    done = threading.Event()

    def watch() -> None:
        with connect(url) as connection:
            while not done.wait(_PING_SECONDS):
                started = time.monotonic()
                connection.request("GET", "/ping")
                connection.getresponse().read()
                worst["stall_ms"] = max(worst["stall_ms"], 1e3 * (time.monotonic() - started))
                worst["growth_mib"] = max(worst["growth_mib"], (ingress.memory_info().rss - before) / 2**20)

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield worst
        time.sleep(0.3)  # for what the ingress frees
    finally:
        done.set()
        watcher.join()


def connect(url: str) -> contextlib.closing[http.client.HTTPConnection]:
    return contextlib.closing(http.client.HTTPConnection(urlsplit(url).netloc))
