"""The hash of a checkpoint's weights, and a host's memory of the hashes that it has worked out.

Hashing reads every byte. So one process of a host does it, and the other ranks, workers and later starts take its word
for as long as no file has been written to.
"""

import fcntl
import hashlib
import json
import os
import re
import time
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import TextIO

import numpy as np

from batonserve.models.loading.mapped import Arrays, Place, place_of, release
from batonserve.models.loading.progress import Advance, show_progress, unseen

_BAND_BYTES = 2**22
_MOST_THREADS = 32
_LEAST_REMEMBERED_BYTES = 2**26
_SETTLED_NS = 2 * 10**9
"""A file's clock may tick this slowly, so a write that soon after another may leave no trace."""
_KEPT_SECONDS = 30 * 24 * 3600
_WHOLE_DIGEST = re.compile(r"[0-9a-f]{64}")


def digest(arrays: Arrays, advance: Advance = unseen, begun: Mapping[int, Future[str]] | None = None) -> str:
    """A hash of every byte, however the tensors are spread over files. `begun` has some tensors' hashes, by `id`."""
    names = sorted(arrays, key=lambda name: -arrays[name].nbytes)  # each takes one thread, so the largest start first
    with _thread_pool() as pool:
        hashes = {
            name: (begun or {}).get(id(arrays[name])) or pool.submit(_hash_tensor, arrays[name], advance)
            for name in names
        }
        return _hash_json(sorted((name, future.result()) for name, future in hashes.items()))


class BackgroundDigest:
    """The `digest` of tensors that cannot change. It is worked out once, and can begin before all are there."""

    def __init__(self) -> None:
        self._pool = _thread_pool()
        self._begun: dict[int, Future[str]] = {}
        self._whole: Future[str] | None = None

    def begin(self, array: np.ndarray) -> None:
        """The array must last as long as this does."""
        self._begun[id(array)] = self._pool.submit(_hash_tensor, array, unseen)

    def of(self, arrays: Arrays) -> Future[str]:
        """Those that still wait are queued again, by their size. Some may have been cut into other arrays by now."""
        if not self._whole:
            begun = {key: future for key, future in self._begun.items() if not future.cancel()}
            self._whole = self._pool.submit(digest, arrays, unseen, begun)
            self._pool.shutdown(wait=False)
        return self._whole


def remembered_digest(arrays: Arrays, shows_progress: bool = True) -> str:
    """The same as `digest`. While one process works it out, the others on its host wait."""
    total = sum(array.nbytes for array in arrays.values())

    def work_out() -> str:
        with show_progress("Hashing weights", total, shows_progress) as advance:
            return digest(arrays, advance)

    places = {name: place for name, array in arrays.items() if (place := place_of(array))}
    if sum(arrays[name].nbytes for name in places) < _LEAST_REMEMBERED_BYTES:
        return work_out()
    entry = _locked_entry(_key(arrays, places))
    if entry is None:
        return work_out()
    with suppress(OSError), entry:
        if _WHOLE_DIGEST.fullmatch(found := entry.read()):
            return found
        last_change = max(place.stamp.changed_ns for place in places.values())
        settled = time.time_ns() - last_change > _SETTLED_NS
        found = work_out()
        if settled:
            entry.truncate(0)
            entry.write(found)
        return found
    return work_out()  # the entry could not be read or written


def _thread_pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), _MOST_THREADS))


def _hash_tensor(array: np.ndarray, advance: Advance) -> str:
    array = np.atleast_1d(array)
    hasher = hashlib.sha256()
    rows = max(_BAND_BYTES * len(array) // max(array.nbytes, 1), 1)
    for first in range(0, len(array), rows):
        band = array[first : first + rows]
        hasher.update(np.ascontiguousarray(band).data)
        release(band)
        advance(band.nbytes)
    return hasher.hexdigest()


def _hash_json(value: object) -> str:
    return hashlib.sha256(json.dumps(value, default=str).encode()).hexdigest()


def _key(arrays: Arrays, places: dict[str, Place]) -> str:
    """Says which bytes of which files each tensor is. The few that were made in memory are hashed."""
    views = [(name, places[name], arrays[name].shape, arrays[name].strides, arrays[name].dtype) for name in places]
    return _hash_json([sorted(views), digest({name: array for name, array in arrays.items() if name not in places})])


def _locked_entry(key: str) -> TextIO | None:
    """None where the cache cannot be used. Closing it ends the lock."""
    try:
        folder = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "baton" / "digests-1"
        folder.mkdir(parents=True, exist_ok=True)
        _forget_old_entries(folder)
        entry = (folder / key).open("a+", encoding="ascii", errors="replace")
        fcntl.flock(entry, fcntl.LOCK_EX)
        entry.seek(0)
    except (OSError, RuntimeError):  # the second is for a user without a home
        return None
    return entry


def _forget_old_entries(folder: Path) -> None:
    for path in folder.iterdir():
        with suppress(FileNotFoundError):  # another process was quicker
            if time.time() - path.stat().st_mtime > _KEPT_SECONDS:
                path.unlink()
