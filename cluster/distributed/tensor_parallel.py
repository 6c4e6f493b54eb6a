"""Tensor parallelism. The first rank has the scheduler and the channel, and the others do as it says."""

import itertools
import queue
import threading
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import closing, contextmanager, suppress
from functools import partial
from typing import Any

import numpy as np

from batonserve.cluster.distributed.rendezvous import Rendezvous, Wire
from batonserve.cluster.weights.shared_weights import SharedWeights
from batonserve.engine.cache.disk.orders import Order, Outcome
from batonserve.engine.cache.disk.threads import DaemonThreads
from batonserve.engine.model_runner import StepSize
from batonserve.engine.open_weights import Origin
from batonserve.engine.rank import Rank
from batonserve.engine.rank_group import Input, RankGroup
from batonserve.engine.speculation.head_runner import Round
from batonserve.errors import BatonError
from batonserve.kernels.backend import Event
from batonserve.kernels.blocks import Pairs
from batonserve.kvtransfer import Endpoint, PoolDescriptor, Receipt, TransferError
from batonserve.kvtransfer.connection import Note
from batonserve.kvtransfer.sharded import Read
from batonserve.messages import SleepTag, WeightsSender


class _Step(Note):
    words: bytes
    rows: int
    mixed: bool
    count: int


class _Round(Note):
    words: bytes
    rows: int
    mixed: bool
    drafting: int
    depth: int


class _Input(Note):
    what: Input
    number: int


class _Call(Note):
    ticket: int


class _Read(_Call):
    peer: PoolDescriptor
    pairs: bytes
    layers: tuple[int, int]


class _Swap(_Call):
    saving: bool
    pairs: list[tuple[int, int]]


class _Check(_Call):
    origin: str | WeightsSender | None
    digest: str


class _Load(_Call):
    """What was last checked."""


class _Sleep(_Call):
    level: int


class _WakeUp(_Call):
    tags: list[SleepTag]


class _Disk(_Call):
    order: Order


class _Done(Note):
    ticket: int
    error: str | None = None
    receipt: Receipt | None = None
    outcome: Outcome | None = None


class _Ready(Note):
    pool: PoolDescriptor | None


_InTurn = _Step | _Round | _Input | _Disk | _Sleep | _WakeUp
"""These keep their order among the steps."""
_ToFollower = _InTurn | _Read | _Swap | _Check | _Load


class TensorParallelGroup(RankGroup):
    def __init__(self, rendezvous: Rendezvous, wake: Callable[[], None] = lambda: None) -> None:
        super().__init__(rendezvous.group, rendezvous.graphs, wake)
        self._wires = rendezvous.wires
        self._transfer = rendezvous.transfer
        self._pools: list[Future[PoolDescriptor | None]] = [Future() for _ in self._wires]
        self._calls: dict[int, Future[Any]] = {}
        self._tickets = itertools.count()
        self._loss: str | None = None
        self._losing = threading.Lock()
        for rank, wire in enumerate(self._wires, 1):
            wire.listen(_Done | _Ready, partial(self._hear, rank), partial(self._lose, rank))

    def readers(self) -> list[tuple[PoolDescriptor, Read]]:
        """Waits until the others have their pools."""
        pools = zip(self._wires, self._pools, strict=True)
        return [(pool, partial(self._read, wire)) for wire, ready in pools if (pool := ready.result())]

    def announce(self, words: np.ndarray, rows: int, mixed: bool, count: int) -> None:
        self._tell(_Step(words.tobytes(), rows, mixed, count))

    def announce_round(self, words: np.ndarray, rows: int, mixed: bool, drafting: int, depth: int) -> None:
        self._tell(_Round(words.tobytes(), rows, mixed, drafting, depth))

    def announce_input(self, kind: Input, number: int) -> None:
        self._tell(_Input(kind, number))

    @contextmanager
    def swapping(self, saving: bool, pairs: Pairs) -> Iterator[None]:
        yield from self._beside(lambda ticket: _Swap(ticket, saving, list(pairs)))

    @contextmanager
    def checking(self, origin: Origin, digest: str) -> Iterator[None]:
        if origin is None or isinstance(origin, str):
            yield from self._beside(lambda ticket: _Check(ticket, origin, digest))
        else:
            assert isinstance(origin, SharedWeights), "other processes can read only these"
            with closing(self._transfer.offer(origin)) as server:
                yield from self._beside(lambda ticket: _Check(ticket, server.sender, digest))

    @contextmanager
    def loading(self) -> Iterator[None]:
        yield from self._beside(_Load)

    @contextmanager
    def sleeping(self, level: int) -> Iterator[None]:
        yield from self._beside(lambda ticket: _Sleep(ticket, level))

    @contextmanager
    def waking(self, tags: Collection[SleepTag]) -> Iterator[None]:
        yield from self._beside(lambda ticket: _WakeUp(ticket, list(tags)))

    def order_disk(self, order: Order) -> list[Future[Outcome]]:
        return [self._call(wire, lambda ticket: _Disk(ticket, order)) for wire in self._wires]

    def check(self) -> None:
        if self._loss:
            raise BatonError(self._loss)

    def close(self) -> None:
        for wire in self._wires:
            wire.close()

    def _tell(self, note: _Step | _Round | _Input) -> None:
        self.check()
        for wire in self._wires:
            wire.send(note)

    def _beside(self, make: Callable[[int], _Call]) -> Iterator[None]:
        calls = [self._call(wire, make) for wire in self._wires]
        try:
            yield
        finally:
            wait(calls)
        for call in calls:
            call.result()

    def _read(self, wire: Wire, peer: PoolDescriptor, pairs: np.ndarray, layers: range) -> Future[Receipt]:
        return self._call(wire, lambda ticket: _Read(ticket, peer, pairs.tobytes(), (layers.start, layers.stop)))

    def _call(self, wire: Wire, make: Callable[[int], _Call]) -> Future[Any]:
        call: Future[Any] = Future()
        with self._losing:
            if self._loss:
                call.set_exception(TransferError(self._loss))
                return call
            self._calls[ticket := next(self._tickets)] = call
        with suppress(OSError):  # the connection's listener will fail the call
            wire.send(make(ticket))
        return call

    def _hear(self, rank: int, note: _Done | _Ready) -> None:
        with self._losing:
            if isinstance(note, _Ready):
                return None if self._loss else self._pools[rank - 1].set_result(note.pool)
            call = self._calls.pop(note.ticket, None)
        if call and note.error:
            call.set_exception(TransferError(f"Rank {rank}: {note.error}"))
        elif call:
            call.set_result(note.receipt or note.outcome)

    def _lose(self, rank: int, cause: str) -> None:
        with self._losing:
            self._loss = self._loss or f"Rank {rank} of the parallel group was lost: {cause}."
            waiters: list[Future[Any]] = [*self._calls.values(), *self._pools]
            for waiter in waiters:
                if not waiter.done():
                    waiter.set_exception(TransferError(self._loss))
            self._calls.clear()
        self.close()  # which ends the other ranks, and with them any exchange that this one waits in
        self._wake()


def follow(rank: Rank, endpoint: Endpoint | None, rendezvous: Rendezvous) -> None:
    """A later rank's life, until the first has gone. Copies and loads run beside the steps."""
    (wire,) = rendezvous.wires
    steps: queue.SimpleQueue[_InTurn | None] = queue.SimpleQueue()
    disk_threads = DaemonThreads(rank.disk.writers + 1 if rank.disk else 0, "rank-disk")  # as many as give orders

    def answer(ticket: int, work: Future[Any]) -> None:
        if error := work.exception():
            done = _Done(ticket, str(error) or type(error).__name__)
        elif isinstance(work.result(), Outcome):
            done = _Done(ticket, outcome=work.result())
        else:
            done = _Done(ticket, receipt=work.result())
        with suppress(OSError):
            wire.send(done)

    def use_disk(order: Order, earlier_steps: Event) -> Outcome:
        """The first rank has seen the end of its own part of the steps that wrote these blocks, but not of ours."""
        earlier_steps.synchronize()
        return rank.use_disk(order)

    def check(note: _Check) -> None:
        origin = note.origin
        rank.check(rendezvous.transfer.receive(origin) if isinstance(origin, WeightsSender) else origin, note.digest)

    def hear(note: _ToFollower) -> None:
        work: Future[Receipt] | Future[None]
        match note:
            case _Step() | _Round() | _Input() | _Disk() | _Sleep() | _WakeUp():
                return steps.put(note)
            case _Read():
                assert endpoint, "only a rank that has told of a pool is asked to read"
                work = endpoint.read(note.peer, np.frombuffer(note.pairs, np.int64), range(*note.layers))
            case _Swap():
                work = threads.submit(rank.swap, note.saving, note.pairs)
            case _Check():
                work = threads.submit(check, note)
            case _Load():
                work = threads.submit(rank.load_checked)
        work.add_done_callback(partial(answer, note.ticket))

    with ThreadPoolExecutor(3, "rank") as threads:
        wire.listen(_ToFollower, hear, lambda _: steps.put(None))
        wire.send(_Ready(endpoint.descriptor if endpoint else None))
        try:
            while step := steps.get():
                if isinstance(step, _Input):
                    rank.share(step.what, step.number)
                    continue
                if isinstance(step, _Sleep):
                    answer(step.ticket, threads.submit(rank.sleep, step.level))
                    continue
                if isinstance(step, _WakeUp):
                    answer(step.ticket, threads.submit(rank.wake_up, step.tags))
                    continue
                if isinstance(step, _Disk):
                    work = disk_threads.submit(use_disk, step.order, rank.record())
                    work.add_done_callback(partial(answer, step.ticket))
                    continue
                words = np.frombuffer(step.words, np.int32)
                size = StepSize(step.rows, step.mixed)
                if isinstance(step, _Round):
                    assert rank.head_runner, "every rank has the head"
                    rank.head_runner.follow(words, Round(size, step.drafting, step.depth))
                else:
                    rank.runner.follow(words, size, step.count)
        finally:
            wire.close()
