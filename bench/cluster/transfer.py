"""`baton bench transfer`: scattered blocks from another process's pool, beside a plain copy of as many bytes."""

import contextlib
import functools
import secrets
import socket
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import msgspec
import numpy as np
from rich.table import Table

from batonserve.bench.cluster.copiers import COPIERS, Copier
from batonserve.children import start_module
from batonserve.cluster.worker.kv_pool import make_pool
from batonserve.errors import BatonError
from batonserve.kernels.backend import Backend, backend_class, count_gpus
from batonserve.kernels.tensor import Tensor
from batonserve.kvtransfer import Pool, PoolLayout

_ROUNDS = 9


class Setup(msgspec.Struct):
    copier: str
    layout: PoolLayout
    device: str
    backend: str
    secret: bytes

    def build(self, filled: bool) -> tuple[Backend, Pool, Copier]:
        backend = backend_class(self.backend)(self.device)
        pool = make_pool(self.layout, backend)
        zeros = np.zeros(pool.blocks.shape[1:], np.uint8)
        for layer in range(self.layout.layers):
            backend.copy(pool.blocks[layer], Tensor.over(_content(self.layout, layer) if filled else zeros))
        backend.record().synchronize()
        return backend, pool, COPIERS[self.copier](pool, self.copier, self.secret)


def run(names: list[str] | None, device: str, backend: str, layers: int, blocks: int, kib: int) -> dict[str, Any]:
    """Each pool has twice the `blocks` that move."""
    gpus = device != "cpu" and count_gpus(backend)
    if device == "cuda" and not gpus:
        raise BatonError(f"--device cuda was asked for, and {backend} finds no GPU.")
    if unknown := [name for name in names or () if name not in COPIERS]:
        raise BatonError(f"There is no transport {unknown[0]!r}. Use {', '.join(COPIERS)}.")
    layout, device = PoolLayout(layers, 2 * blocks, kib * 1024), "cuda" if gpus else "cpu"
    names = names or ["cuda-ipc" if gpus else "shm", "tcp", "tcp-plain"]
    rows = [_measure(Setup(name, layout, device, backend, secrets.token_bytes(16))) for name in names]
    return {"device": device, "block_bytes": layout.block_bytes, "bytes": layout.nbytes // 2, "transports": rows}


def table(report: dict[str, Any]) -> Table:
    title = f"{report['bytes'] / 2**20:.0f} MiB in blocks of {report['block_bytes'] // 1024} KiB, {report['device']}"
    shown = Table("transport", "GB/s", "plain copy, GB/s", "of that", title=title, box=None)
    for row in report["transports"]:
        rate, plain = row["bytes_per_second"], row["plain_copy_bytes_per_second"]
        shown.add_row(row["name"], f"{rate / 1e9:.2f}", f"{plain / 1e9:.2f}", f"{rate / plain:.0%}")
    return shown


def _measure(setup: Setup) -> dict[str, Any]:
    backend, pool, copier = setup.build(filled=False)
    layout, random = setup.layout, np.random.default_rng(0)
    ours, theirs = (random.permutation(layout.blocks)[: layout.blocks // 2].tolist() for _ in "ab")
    halves = pool.blocks.view((2, layout.nbytes // 2))

    def copy() -> None:
        backend.copy(halves[0], halves[1])
        backend.record().synchronize()

    plain = _seconds(copy)
    with _owner(setup) as greeting:
        taken = _seconds(copier.connect(greeting, list(zip(ours, theirs, strict=True))))
    for layer in range(layout.layers):
        if not np.array_equal(backend.download(pool.blocks[layer])[ours], _content(layout, layer)[theirs]):
            raise BatonError(f"{setup.copier} did not deliver the owner's bytes.")
    moved = layout.nbytes // 2
    return {"name": setup.copier, "bytes_per_second": moved / taken, "plain_copy_bytes_per_second": moved / plain}


def _seconds(work: Callable[[], object]) -> float:
    """The median, after a first round that connects and touches the pages."""
    times = []
    for _ in range(1 + _ROUNDS):
        started = time.perf_counter()
        work()
        times.append(time.perf_counter() - started)
    return statistics.median(times[1:])


def _content(layout: PoolLayout, layer: int) -> np.ndarray:
    """Each layer starts one byte further into the same noise."""
    size = layout.blocks * layout.block_bytes
    return _noise(size + layout.layers)[layer : layer + size].reshape(layout.blocks, -1)


@functools.lru_cache(1)
def _noise(size: int) -> np.ndarray:
    return np.random.SFC64(0).random_raw(size // 8 + 1).view(np.uint8)


@contextlib.contextmanager
def _owner(setup: Setup) -> Iterator[bytes]:
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with theirs:
        process = start_module(__name__, stdin=theirs, stdout=sys.__stderr__)
    with process, ours:
        ours.send(msgspec.msgpack.encode(setup))
        if not (greeting := ours.recv(2**17)):
            raise BatonError(f"The pool's owner did not start {setup.copier}.")
        yield greeting


def _own() -> None:
    reader = socket.socket(fileno=0)
    *_, copier = msgspec.msgpack.decode(reader.recv(2**17), type=Setup).build(filled=True)
    reader.send(copier.greeting)
    reader.recv(1)


if __name__ == "__main__":
    _own()
