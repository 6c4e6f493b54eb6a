"""One rank's part of the disk cache: it moves blocks between its pool and their files."""

import contextlib
import errno
import functools
import hashlib
import importlib.metadata
import logging
import math
import queue
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import wait
from dataclasses import dataclass, field, replace
from pathlib import Path

from batonserve.engine.cache.disk.folder import HEADER_BYTES, Folder, open_folder, own_folder
from batonserve.engine.cache.disk.orders import Commit, Entry, Erase, Load, Order, Outcome, Stage, blocks_of
from batonserve.engine.cache.disk.quota import Quota, in_whole_pages
from batonserve.engine.cache.disk.staging import GpuStaging, HostStaging
from batonserve.engine.cache.disk.threads import DaemonThreads
from batonserve.engine.cache.memory import GIB, CacheMemory, block_bytes
from batonserve.engine.config import EngineConfig
from batonserve.errors import BatonError
from batonserve.kernels.backend import Backend
from batonserve.kernels.tensor import Tensor

_BUFFER_BYTES = 2**25
"""Unless a block or a snapshot is larger."""
_BLOCKS_A_BUFFER = 16
_MOST_READERS = 16
_READERS_BYTES = 2**29
"""Where buffers are large, there are fewer threads."""
_SECONDS_BETWEEN_WARNINGS = 60
_log = logging.getLogger(__name__)


@dataclass
class _Reading:
    """What the threads of one `Load` share."""

    order: Load
    lock: threading.Lock = field(default_factory=threading.Lock)
    over: bool = False
    """From then on the blocks may be another sequence's."""
    done: list[Entry] = field(default_factory=list)


class DiskStore:
    def __init__(self, engine_config: EngineConfig, backend: Backend, memory: CacheMemory) -> None:
        settings = engine_config.settings
        assert settings.disk_cache_dir, "a rank has a store only with a folder"
        self.path = own_folder(settings.disk_cache_dir)
        self._block_bytes = block_bytes(engine_config)
        largest = max(engine_config.cache_layout.blocks_a_state, 1)
        limit = int(settings.disk_cache_gib * GIB)
        needed = in_whole_pages(HEADER_BYTES + largest * self._block_bytes)
        if needed > limit:
            raise BatonError(f"--disk-cache-gib is {settings.disk_cache_gib:g}, and one file takes {needed / GIB:.2g}.")
        self._quota = Quota(limit)
        self._form = _form_of_blocks(engine_config, backend)

        self.capacity = max(largest, min(_BUFFER_BYTES // self._block_bytes, _BLOCKS_A_BUFFER))
        """The blocks that a buffer holds."""
        self.readers = min(max(_READERS_BYTES // (self.capacity * self._block_bytes), 2), _MOST_READERS)
        self.writers = -(-self.readers // 4)
        self._memory = memory
        self._staging = (GpuStaging if backend.device == "cuda" else HostStaging)(backend, memory.pool, self.capacity)
        self._threads = DaemonThreads(self.readers, "disk-read")
        self._read_buffers: queue.SimpleQueue[Tensor] = queue.SimpleQueue()
        for _ in range(self.readers):
            self._read_buffers.put(self._staging.new_buffer())
        self._write_buffers = [self._staging.new_buffer() for _ in range(self.writers)]
        self._staged: dict[int, tuple[bytes, list[Entry]]] = {}  # buffer: (namespace, entries)
        self._next_warning = 0.0

    @contextlib.contextmanager
    def searching(self, namespace: bytes) -> Iterator[Callable[[bytes], bool]]:
        """Gives what tells whether a key has a file."""
        with open_folder(self.path) as folder:
            yield lambda key: folder.has(self._name(namespace, key))

    def carry_out(self, order: Order) -> Outcome:
        match order:
            case Load():
                return self._load(order)
            case Stage():
                return self._stage(order)
            case Commit():
                return self._commit(order)
            case Erase():
                with self._warning_of_faults(), open_folder(self.path) as folder:
                    self._quota.erase(folder)
                return Outcome()

    def warn(self, cause: OSError | str) -> None:
        if time.monotonic() >= self._next_warning:
            self._next_warning = time.monotonic() + _SECONDS_BETWEEN_WARNINGS
            said = cause if isinstance(cause, str) else cause.strerror
            _log.warning("The disk cache in %s: %s. What it lacks is computed.", self.path, said)

    # Reading

    def _load(self, order: Load) -> Outcome:
        """This thread does not touch the disk itself, so it can keep the time. Each round of reads has its share."""
        started = time.monotonic()
        reading = _Reading(order)
        batches = self._batches(order.entries)
        reads = [self._threads.submit(self._read, reading, batch) for batch in batches]
        rounds = math.ceil(len(reads) / self.readers)
        late = False
        for turn in range(rounds):
            deadline = started + order.grace + order.seconds * (turn + 1) / rounds
            at_once = reads[turn * self.readers : (turn + 1) * self.readers]
            late = bool(wait(at_once, deadline - time.monotonic()).not_done)
            if late:
                self.warn("it is slower than computing")
                break
        with reading.lock:
            reading.over = True
        for read in reads:
            if not read.cancel() and read.done():
                read.result()  # a fault of the device is the engine's
        read_keys = {entry.key for entry in reading.done}
        failed = [entry.key for entry in order.entries if entry.key not in read_keys]
        return Outcome(failed, len(blocks_of(reading.done)) * self._block_bytes, late)

    def _batches(self, entries: list[Entry]) -> list[list[Entry]]:
        """Small enough to give every thread one."""
        most = min(math.ceil(len(blocks_of(entries)) / self.readers), self.capacity)
        batches: list[list[Entry]] = []
        room = 0
        for entry in entries:
            if len(entry.blocks) > room:
                batches.append([])
                room = most
            batches[-1].append(entry)
            room -= len(entry.blocks)
        return batches

    def _read(self, reading: _Reading, batch: list[Entry]) -> None:
        """Only bytes that have passed their check reach the pool."""
        buffer = self._read_buffers.get()
        try:
            sound = self._read_files(reading.order.namespace, batch, buffer)
            with reading.lock, self._memory.held() as is_there:
                if reading.over or not (sound and is_there):
                    return
                if not reading.order.is_trial:
                    self._staging.to_pool(buffer, blocks_of(sound))
                reading.done += sound
        finally:
            self._read_buffers.put(buffer)

    def _read_files(self, namespace: bytes, batch: list[Entry], buffer: Tensor) -> list[Entry]:
        """Gives those that now lie in the buffer. It goes on after a bad file, so that all bad ones are deleted."""
        sound: list[Entry] = []
        with self._warning_of_faults(), open_folder(self.path) as folder:
            for entry in batch:
                with self._warning_of_faults():
                    folder.read(self._name(namespace, entry.key), _part(buffer, len(blocks_of(sound)), entry))
                    sound.append(entry)
        return sound

    # Writing

    def _stage(self, order: Stage) -> Outcome:
        entries = order.entries
        with self._warning_of_faults(), open_folder(self.path) as folder:
            entries = [e for e in entries if not folder.touch(self._name(order.namespace, e.key), e.used_ns)]
        with self._memory.held() as is_there:
            entries = [entry for entry in entries if entry.blocks and is_there]
            if entries:
                self._staging.from_pool(self._write_buffers[order.buffer], blocks_of(entries))
        self._staged[order.buffer] = order.namespace, entries
        return Outcome()

    def _commit(self, order: Commit) -> Outcome:
        namespace, entries = self._staged.pop(order.buffer)
        outcome = Outcome([entry.key for entry in entries if entry.key not in order.spoiled])
        if not outcome.failed:
            return outcome
        with self._warning_of_faults(quiet=()), open_folder(self.path, create=True) as folder:
            first = 0
            for entry in entries:
                data = _part(self._write_buffers[order.buffer], first, entry)
                first += len(entry.blocks)
                if entry.key not in order.spoiled:
                    self._write(folder, self._name(namespace, entry.key), data, entry.used_ns)
                    outcome.failed.remove(entry.key)
                    outcome.nbytes += len(data)
        return outcome

    def _write(self, folder: Folder, name: bytes, data: memoryview, used_ns: int) -> None:
        def attempt() -> None:
            folder.write(self._quota.reserve(folder, HEADER_BYTES + len(data)), name, data, used_ns)

        try:
            attempt()
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
            self.warn(error)
            self._quota.shrink(folder)
            attempt()

    def _name(self, namespace: bytes, key: bytes) -> bytes:
        return hashlib.sha256(self._form + namespace + key).digest()

    @contextlib.contextmanager
    def _warning_of_faults(self, quiet: tuple[type[OSError], ...] = (FileNotFoundError,)) -> Iterator[None]:
        """Other workers delete files all the time, so one that is missing is no fault."""
        try:
            yield
        except OSError as error:
            if not isinstance(error, quiet):
                self.warn(error)


def _part(buffer: Tensor, first: int, entry: Entry) -> memoryview:
    return buffer.array[first : first + len(entry.blocks)].reshape(-1).data


def _form_of_blocks(engine_config: EngineConfig, backend: Backend) -> bytes:
    """What decides a rank's bytes, and need not show in the fingerprints. Ranks with the same KV heads share files."""
    heads = engine_config.shard.heads(engine_config.source.config.kv_heads)
    layout = replace(engine_config.cache_layout, lookahead=0)
    compiler = (backend.card().capability, _version_of("triton")) if engine_config.gpus else _version_of("numba")
    form = heads, engine_config.block_shape, layout, engine_config.settings.max_lora_rank, compiler, _source_digest()
    return hashlib.sha256(repr(form).encode()).digest()


def _version_of(package: str) -> str | None:
    """Some builds of torch bring Triton under another name."""
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


@functools.cache
def _source_digest() -> bytes:
    """Files outlive an upgrade, which may change a block's bytes in a way that no start-up probe would show."""
    digest = hashlib.sha256()
    for folder in ("kernels", "models", "engine"):
        for path in sorted((Path(__file__).parents[3] / folder).rglob("*.py")):
            digest.update(path.read_bytes())
    return digest.digest()
