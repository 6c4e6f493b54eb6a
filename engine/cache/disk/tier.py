"""Brings prefixes back from the disk, where that is faster than computing them.

    waiting ──▶ set aside, while a thread looks for its files ──▶ waiting ──▶ restoring ──▶ running

The cache manager counts what was found as cached, and gives the sequence blocks to read it into. If any is not read,
the sequence starts again with those that were, and computes the rest.
"""

import contextlib
import hashlib
import itertools
import json
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, NamedTuple

from batonserve.engine.cache.disk.orders import Entry, Load, Order, Outcome, blocks_of
from batonserve.engine.cache.disk.speed import STALE_SECONDS, ReadSpeed
from batonserve.engine.cache.disk.store import DiskStore
from batonserve.engine.cache.disk.threads import DaemonThreads
from batonserve.engine.cache.disk.writer import DiskWriter
from batonserve.engine.cache.hits import Has, longest_hit
from batonserve.engine.cache.keys import is_snapshot_key
from batonserve.engine.scheduler import Scheduler
from batonserve.engine.sequence import Sequence, State

PrefillSeconds = Callable[[int, int], float]
"""What computing the tokens between two positions takes."""

_GRACE_SECONDS = 0.5
"""By which the disk may fall behind computing, before it is given up."""
_MOST_SEARCH_SECONDS = 5
_SEARCHERS = 4
_QUEUE_HEAD = 256
"""The waiting sequences whose files are looked for. For later ones, the answer would be stale when they start."""


class _Found(NamedTuple):
    keys: frozenset[bytes]
    """Those in memory too. If they leave it before the sequence starts, they have most likely been written."""
    files: tuple[bytes, ...] = ()
    """Those that only the disk has."""


@dataclass
class _Search:
    found: Future[_Found]
    deadline: float


class DiskTier:
    """It does nothing until it has been opened, since only a probe of the running engine tells its numerics."""

    def __init__(
        self, scheduler: Scheduler, store: DiskStore, carry_out: Callable[[Order], Outcome], wake: Callable[[], None]
    ) -> None:
        """`carry_out` gives an order to every rank. `wake` is called from any thread when a search or a read ends."""
        self.restored_tokens = 0
        self.bytes_read = 0
        self.searching: dict[Sequence, _Search] = {}
        """Waiting sequences that are out of the queue meanwhile, so that they hold up no other."""
        self.speed = ReadSpeed(store.readers)
        self.writer = DiskWriter(scheduler.cache.pool, carry_out, store.writers, store.capacity)
        self._scheduler = scheduler
        self._cache = scheduler.cache
        self._store = store
        self._carry_out = carry_out
        self._wake = wake
        self._news = threading.Event()
        self._namespace = b""
        self._prefill_seconds: PrefillSeconds = lambda start, end: 0.0
        self._read_failures = 0
        self._next_trial = 0.0
        self._first_readers: dict[bytes, Sequence] = {}  # by the first file that each has found
        self._loads: dict[Sequence, Future[Outcome | None]] = {}
        self._searchers = DaemonThreads(_SEARCHERS, "disk-search")
        self._loader = DaemonThreads(1, "disk-load")  # one load keeps all the store's readers busy

    @property
    def failures(self) -> int:
        """Files that could not be read or written."""
        return self._read_failures + self.writer.failures

    def open(self, fingerprint: dict[str, str], prefill_seconds: PrefillSeconds) -> None:
        """It shares files with the engines that have this `fingerprint`, of their model and their numerics."""
        self._cache.has_disk = True
        self._namespace = hashlib.sha256(json.dumps(fingerprint, sort_keys=True).encode()).digest()
        self._prefill_seconds = prefill_seconds

    def close(self) -> None:
        self.save()
        self._cache.has_disk = False

    def advance(self) -> bool:
        """Before and after a step is scheduled. True if a sequence can go on."""
        self._news.clear()
        self.save()
        for sequence in self._scheduler.restoring:
            if sequence.allocation.loads and sequence not in self._loads:
                self._start_load(sequence)
        loaded = [sequence for sequence, load in self._loads.items() if load.done()]
        for sequence in loaded:
            self._end_load(sequence)
        passed = self._start_searches()
        return self._end_searches() or passed or bool(loaded)

    def save(self) -> None:
        """Queue what has entered the prefix cache, or been found there, since the last call."""
        uses = self._cache.take_uses()
        if uses:
            self.writer.add(self._namespace, uses)

    def flush(self) -> bool:
        """Before the process ends, or the pool is emptied. False if the disk was too slow to take everything."""
        self.save()
        return self.writer.flush()

    def wait(self) -> bool:
        """Block until a search or a read ends. False if none is under way."""
        if not (self.searching or self._loads):
            return False
        self._news.wait(min((search.deadline - time.monotonic() for search in self.searching.values()), default=None))
        return True

    def _tell(self, _: Future[Any]) -> None:
        self._news.set()
        self._wake()

    # Searches

    def _start_searches(self) -> bool:
        """True if a sequence needs none after all."""
        under_way = sum(not search.found.done() for search in self.searching.values())
        head = itertools.islice(self._scheduler.waiting, _QUEUE_HEAD - under_way)
        fresh = [sequence for sequence in head if self._cache.awaits_search(sequence, sequence.offered)]
        for sequence in fresh:
            self._start_search(sequence)
        return any(sequence not in self.searching for sequence in fresh)

    def _start_search(self, sequence: Sequence) -> None:
        layout = self._cache.layout
        end = sequence.reusable - sequence.reusable % layout.block_size
        now = time.monotonic()
        keys = self._cache.reusable_keys(sequence)
        cached, in_memory = self._hit(keys, lambda key: False)
        sequence.allocation.on_disk = in_memory.keys
        start = max(cached, sequence.offered)
        if start >= end:
            return
        computing = self._prefill_seconds(start, end)
        if self.speed.seconds(layout.blocks_between(start, end)) < computing:
            found = self._searchers.submit(self._search, self._namespace, keys)
            found.add_done_callback(self._tell)
            self.searching[sequence] = _Search(found, now + _GRACE_SECONDS + min(computing, _MOST_SEARCH_SECONDS))
            self._scheduler.waiting.discard(sequence)
        elif self.speed.is_stale(now) and now >= self._next_trial:
            self._next_trial = now + STALE_SECONDS
            self._searchers.submit(self._try_again, self._namespace, keys, computing)

    def _search(self, namespace: bytes, keys: list[bytes]) -> _Found:
        """On another thread. The pool changes meanwhile, which can only make the answer less useful."""
        with contextlib.suppress(OSError), self._store.searching(namespace) as has_file:
            return self._hit(keys, has_file)[1]
        return _Found(frozenset())

    def _try_again(self, namespace: bytes, keys: list[bytes], computing: float) -> None:
        """On another thread. It times a disk that was too slow, on files of a sequence that does not wait for them."""
        files = self._search(namespace, keys).files[: self._store.readers * self._store.capacity]
        if not files:
            self._next_trial = 0.0
            return
        state_blocks = self._cache.layout.blocks_a_state
        entries = [Entry(key, [0] * (state_blocks if is_snapshot_key(key) else 1)) for key in files]
        self._loader.submit(self._timed_load, Load(namespace, entries, _GRACE_SECONDS, computing, is_trial=True))

    def _hit(self, keys: list[bytes], has_file: Has) -> tuple[int, _Found]:
        """Its tokens, and the keys that were met on the way. Each file is asked for once."""
        known: dict[bytes, bool] = {}
        files = []

        def has(key: bytes) -> bool:
            if key not in known:
                known[key] = self._cache.is_cached(key)
                if not known[key] and has_file(key):
                    known[key] = True
                    files.append(key)
            return known[key]

        tokens = longest_hit(self._cache.layout, keys, has)
        return tokens, _Found(frozenset(filter(known.get, known)), tuple(files))

    def _end_searches(self) -> bool:
        now = time.monotonic()
        starting = (State.WAITING, State.RESTORING)
        self._first_readers = {key: each for key, each in self._first_readers.items() if each.state in starting}
        ended = [sequence for sequence, search in self.searching.items() if self._is_over(sequence, search, now)]
        for sequence in ended:
            found = self.searching.pop(sequence).found
            if found.done():
                sequence.allocation.on_disk = found.result().keys
            elif sequence.state is not State.DONE:
                self._store.warn("it does not answer")
                self.speed.gave_up(0, 0.0, now)
            found.cancel()
            if sequence.state is not State.DONE:
                self._scheduler.waiting.put_back(sequence)
        return bool(ended)

    def _is_over(self, sequence: Sequence, search: _Search, now: float) -> bool:
        """Of sequences that have found the same files, one reads them, and the others then share its blocks."""
        if sequence.state is State.DONE or now >= search.deadline:
            return True
        if not search.found.done():
            return False
        files = search.found.result().files
        return not files or self._first_readers.setdefault(files[0], sequence) is sequence

    # Reads

    def _start_load(self, sequence: Sequence) -> None:
        allocation = sequence.allocation
        entries = [Entry(key, blocks) for key, blocks in allocation.loads.items()]
        computing = self._prefill_seconds(allocation.start_without_disk, allocation.start)
        blocks = sum(len(each) for reader in (*self._loads, sequence) for each in reader.allocation.loads.values())
        load: Future[Outcome | None]
        if self.speed.seconds(blocks) < computing:
            load = self._loader.submit(self._load, Load(self._namespace, entries, _GRACE_SECONDS, computing))
            load.add_done_callback(self._tell)
        else:
            load = Future()
            load.set_result(None)
        self._loads[sequence] = load

    def _load(self, order: Load) -> Outcome | None:
        """On the loader's thread. None if the loads ahead of it have shown that the disk is too slow."""
        pays = self.speed.seconds(len(blocks_of(order.entries))) < order.seconds
        return self._timed_load(order) if pays else None

    def _timed_load(self, order: Load) -> Outcome:
        started = time.monotonic()
        outcome = self._carry_out(order)
        now = time.monotonic()
        failed = set(outcome.failed)
        blocks = len(blocks_of(entry for entry in order.entries if entry.key not in failed))
        if outcome.late:
            self.speed.gave_up(blocks, now - started, now)
        elif not failed:
            self.speed.measured(blocks, now - started, now)
        return outcome

    def _end_load(self, sequence: Sequence) -> None:
        allocation = sequence.allocation
        outcome = self._loads.pop(sequence).result()
        unread = set(allocation.loads if outcome is None else outcome.failed)
        if outcome is not None:
            self.bytes_read += outcome.nbytes
            self._read_failures += len(unread)
        if unread:
            sequence.computed = 0  # so the scheduler puts it back
            if not sequence.preemptions:
                sequence.stats.cached_tokens = None
        else:
            self.restored_tokens += allocation.start - allocation.start_without_disk
        self._cache.loaded(sequence, unread)
        if not allocation.awaits_restore:  # or the swap space has its turn
            self._scheduler.restored(sequence)
