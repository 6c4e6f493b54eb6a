"""Writes blocks to the disk as soon as they enter the prefix cache, so that even a killed worker leaves them there.

No block is held for that. One that is evicted before it has been copied is only lost to the disk.
"""

import logging
import threading
import time
from collections import OrderedDict
from collections.abc import Callable
from typing import NamedTuple

from batonserve.engine.cache.allocation import Use
from batonserve.engine.cache.block_pool import BlockPool
from batonserve.engine.cache.disk.orders import Commit, Entry, Erase, Order, Outcome, Stage
from batonserve.engine.cache.disk.threads import DaemonThreads
from batonserve.errors import BatonError

_NS_A_BLOCK = 1000
"""Each block of a prefix counts as so much older than the one before, since a prefix is useless without its start."""
_STILL_SECONDS = 5
_FLUSH_SECONDS = 30
_log = logging.getLogger(__name__)


class _Pending(NamedTuple):
    namespace: bytes
    entry: Entry
    evictions: int
    """Its block's, when it was queued."""


class DiskWriter:
    def __init__(self, pool: BlockPool, carry_out: Callable[[Order], Outcome], buffers: int, capacity: int) -> None:
        """Each buffer has a thread, and holds `capacity` blocks."""
        self.bytes_written = 0
        self.failures = 0
        self._pool = pool
        self._carry_out = carry_out
        self._buffers = buffers
        self._capacity = capacity
        self._threads = DaemonThreads(buffers, "disk-write")
        self._progress = threading.Condition()
        self._idle_buffers = list(range(buffers))
        self._pending: OrderedDict[bytes, _Pending] = OrderedDict()  # by key, since many requests share a prefix

    def add(self, namespace: bytes, uses: list[Use]) -> None:
        """Those that have a file already are only marked as used."""
        pool = self._pool
        added = {}
        for allocation, key, depth in uses:
            block = pool.find(key)
            if block is not None:
                allocation.used_ns = allocation.used_ns or time.time_ns()
                entry = Entry(key, pool.members(block), allocation.used_ns - depth * _NS_A_BLOCK)
                added[key] = _Pending(namespace, entry, pool.evictions(block))
        with self._progress:
            self._pending.update(added)
            while len(self._pending) > 2 * pool.total:  # of which at least half have been evicted
                self._pending.popitem(last=False)
            for _ in range(min(len(added), len(self._idle_buffers))):
                self._threads.submit(self._work, self._idle_buffers.pop())

    def flush(self) -> bool:
        """Wait until all is written. False if the disk stands still, or takes too long."""
        deadline = time.monotonic() + _FLUSH_SECONDS
        with self._progress:
            while len(self._idle_buffers) < self._buffers:
                patience = min(_STILL_SECONDS, deadline - time.monotonic())
                if patience <= 0 or not self._progress.wait(patience):
                    return False
        return True

    def erase(self) -> None:
        """Drop what is still to be written, and delete every file once the writes under way have ended."""

        def delete() -> None:
            self.flush()
            self._carry_out(Erase())

        with self._progress:
            self._pending.clear()
        DaemonThreads(1, "disk-erase").submit(delete)

    def _work(self, buffer: int) -> None:
        outcome = Outcome()
        while batch := self._next_batch(buffer, outcome):
            try:
                outcome = self._write(buffer, batch)
            except Exception as error:  # noqa: BLE001 - the engine will meet a lost rank or device itself
                if not isinstance(error, BatonError):
                    _log.exception("Blocks could not be copied for the disk cache")
                outcome = Outcome([pending.entry.key for pending in batch])

    def _next_batch(self, buffer: int, last: Outcome) -> list[_Pending]:
        """Without one, the buffer is idle."""
        batch: list[_Pending] = []
        room = self._capacity
        with self._progress:
            self.bytes_written += last.nbytes
            self.failures += len(last.failed)
            for pending in self._pending.values():
                room -= len(pending.entry.blocks)
                if room < 0 or (batch and pending.namespace != batch[0].namespace):
                    break
                batch.append(pending)
            for pending in batch:
                del self._pending[pending.entry.key]
            if not batch:
                self._idle_buffers.append(buffer)
            self._progress.notify_all()
        return batch

    def _write(self, buffer: int, batch: list[_Pending]) -> Outcome:
        entries = [each.entry._replace(blocks=[]) if self._is_evicted(each) else each.entry for each in batch]
        self._carry_out(Stage(buffer, batch[0].namespace, entries))
        return self._carry_out(Commit(buffer, [each.entry.key for each in batch if self._is_evicted(each)]))

    def _is_evicted(self, pending: _Pending) -> bool:
        """The pool counts an eviction before anything can write to the block, so any thread may ask."""
        return self._pool.evictions(pending.entry.blocks[0]) != pending.evictions
