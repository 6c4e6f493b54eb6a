"""Keeps a folder under its size limit, however many processes and hosts write to it.

Under the lock of the file `usage`, a writer adds a new file's size to the count there, and makes the file at its full
length. Nothing is ever subtracted, so the count can only be too high. At the limit, the writer counts the folder
afresh, and deletes the files that were used longest ago.
"""

import contextlib
import fcntl
import os
import secrets
from array import array
from collections.abc import Iterator

import numpy as np

from batonserve.engine.cache.disk.folder import BLOCKS, PARTIAL, Folder

_PAGE_BYTES = 4096
_KEPT = 0.9
"""Of the limit, after files have been deleted. So the folder is counted once for each tenth that is written."""
_DIGITS = 20


def in_whole_pages(size: int) -> int:
    return -(-size // _PAGE_BYTES) * _PAGE_BYTES


class Quota:
    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._has_counted = False
        """A count from before this process may have lost its last additions in a crash."""

    def reserve(self, folder: Folder, size: int) -> str:
        """Gives the path of a new file of this size."""
        needed = in_whole_pages(size)
        with _locked(folder) as usage:
            text = os.pread(usage, _DIGITS, 0)
            used = int(text) if self._has_counted and len(text) == _DIGITS and text.isdigit() else self._limit
            if used + needed > self._limit:
                files = _Listing(folder)
                files.delete_oldest(min(int(self._limit * _KEPT), self._limit - needed))
                used = files.used
                self._has_counted = True
            os.pwrite(usage, b"%0*d" % (_DIGITS, used + needed), 0)
            path = f"{PARTIAL}/{secrets.token_hex(16)}"
            file = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=folder.descriptor)
            try:
                os.ftruncate(file, size)
            finally:
                os.close(file)
        return path

    def shrink(self, folder: Folder) -> None:
        """For a disk that is full before the limit is reached. New prefixes must still be able to replace old ones."""
        with _locked(folder):
            files = _Listing(folder)
            files.delete_oldest(int(files.used * _KEPT))

    def erase(self, folder: Folder) -> None:
        with _locked(folder):
            _Listing(folder).delete_oldest(0)


@contextlib.contextmanager
def _locked(folder: Folder) -> Iterator[int]:
    usage = os.open("usage", os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600, dir_fd=folder.descriptor)
    try:
        fcntl.flock(usage, fcntl.LOCK_EX)
        yield usage
    finally:
        os.close(usage)


class _Listing:
    """In arrays, since sorting a million objects would hold the GIL for longer than a step."""

    def __init__(self, folder: Folder) -> None:
        self.used = 0
        self._folder = folder
        self._paths: list[str] = []
        self._sizes = array("q")
        self._times = array("d")
        for part in (PARTIAL, BLOCKS):  # in the order in which a file moves, so that none is missed
            self._add(part)

    def delete_oldest(self, most: int) -> None:
        """Until no more than this is used. What a dead writer has left in `partial/` goes in its turn."""
        for index in np.argsort(self._times):
            if self.used <= most:
                return
            path = self._paths[index]
            # A partial file that has gone may have been given its name, and still take its room.
            if self._folder.delete(path, missing_ok=path.startswith(BLOCKS)):
                self.used -= self._sizes[index]

    def _add(self, part: str) -> None:
        descriptor = os.open(part, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=self._folder.descriptor)
        try:
            with os.scandir(descriptor) as entries:
                for entry in entries:
                    with contextlib.suppress(FileNotFoundError):
                        status = entry.stat(follow_symlinks=False)
                        self._paths.append(f"{part}/{entry.name}")
                        self._sizes.append(in_whole_pages(status.st_size))
                        self._times.append(status.st_mtime)
                        self.used += self._sizes[-1]
        finally:
            os.close(descriptor)
