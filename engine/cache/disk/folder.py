"""The disk cache's folder, which must be its user's alone, and the format of the files in it.

    baton-kv-1/
        usage       the bytes in use, as `quota.py` counts them
        partial/    files that are being written
        blocks/     whole ones, each named by a SHA-256

A file is a header and then its blocks, each through all the pool's levels. Nothing is synced, so a crash may tear one.
"""

import contextlib
import errno
import logging
import os
import stat
import struct
import zlib
from collections.abc import Iterator
from pathlib import Path

from batonserve.engine.cache.disk.threads import DaemonThreads
from batonserve.errors import BatonError

VERSION = 1
PARTIAL = "partial"
BLOCKS = "blocks"
_MAGIC = b"BATONKV\n"
_HEADER = struct.Struct("<8sIIQ32s")
"""The magic, the version, the CRC-32 and the length of what follows, and the file's own name."""
HEADER_BYTES = _HEADER.size
_START_SECONDS = 10
_PASSING_FAULTS = (errno.ENOSPC, errno.EDQUOT, errno.EIO, errno.ESTALE)
_log = logging.getLogger(__name__)


def own_folder(given: str) -> Path:
    """Baton deletes files, so it keeps to a folder of its own inside the one that it is given."""
    return Path(given, f"baton-kv-{VERSION}")


def check_folder(given: str) -> None:
    """Refuse one that could never be used. A disk that is full or hangs keeps no worker from starting."""

    def enter() -> None:
        with open_folder(own_folder(given), create=True):
            pass

    try:
        DaemonThreads(1, "disk-check").submit(enter).result(_START_SECONDS)
    except TimeoutError:
        _log.warning("--disk-cache-dir %s has not answered in %g s.", given, _START_SECONDS)
    except OSError as error:
        if error.errno not in _PASSING_FAULTS:
            raise BatonError(f"--disk-cache-dir {given} cannot be used: {error.strerror}.") from None
        _log.warning("--disk-cache-dir %s cannot be written to now: %s.", given, error.strerror)


@contextlib.contextmanager
def open_folder(path: Path, create: bool = False) -> Iterator["Folder"]:
    """It is checked at each opening, and then reached by its descriptor, so nobody can put another in its place."""
    if create:
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        with contextlib.suppress(FileExistsError):
            path.mkdir(0o700)
    descriptor = _open_private(path)
    try:
        for name in (PARTIAL, BLOCKS) if create else ():
            with contextlib.suppress(FileExistsError):
                os.mkdir(name, 0o700, dir_fd=descriptor)
        yield Folder(descriptor)
    finally:
        os.close(descriptor)


def _open_private(path: Path) -> int:
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    except NotADirectoryError:
        raise PermissionError(errno.EPERM, f"{path} is a link or a file, and must be a folder") from None
    status = os.fstat(descriptor)
    if status.st_uid != os.geteuid():
        objection = f"{path} belongs to another user. Choose a folder of your own"
    elif status.st_mode & 0o077:
        objection = f"{path} is open to other users, who may have changed its files. Delete it, or `chmod 700` it"
    else:
        return descriptor
    os.close(descriptor)
    raise PermissionError(errno.EPERM, objection)


class Folder:
    """Any of its methods may raise `OSError`, or hang."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor

    def has(self, name: bytes) -> bool:
        return os.access(_path(name), os.F_OK, dir_fd=self.descriptor)

    def touch(self, name: bytes, used_ns: int) -> bool:
        """A file's time is that of its last use. False if it is not there."""
        try:
            os.utime(_path(name), ns=(used_ns, used_ns), dir_fd=self.descriptor, follow_symlinks=False)
        except FileNotFoundError:
            return False
        return True

    def read(self, name: bytes, into: memoryview) -> None:
        """A file that is not exactly what `write` made under this name is deleted, so that it can be written again."""
        try:
            self._read_checked(name, into)
        except FileNotFoundError:
            raise
        except OSError:
            self.delete(_path(name))
            raise

    def write(self, partial: str, name: bytes, data: memoryview, used_ns: int) -> None:
        """Fill a file that the quota has made, and give it its name."""
        try:
            file = os.open(partial, os.O_WRONLY, dir_fd=self.descriptor)
            try:
                if os.writev(file, [_header(name, data), data]) < HEADER_BYTES + len(data):
                    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            finally:
                os.close(file)
            os.utime(partial, ns=(used_ns, used_ns), dir_fd=self.descriptor)
            os.rename(partial, _path(name), src_dir_fd=self.descriptor, dst_dir_fd=self.descriptor)
        except OSError:
            self.delete(partial)
            raise

    def delete(self, path: str, missing_ok: bool = True) -> bool:
        """False if it could not be."""
        try:
            os.unlink(path, dir_fd=self.descriptor)
        except OSError as error:
            return missing_ok and isinstance(error, FileNotFoundError)
        return True

    def _read_checked(self, name: bytes, into: memoryview) -> None:
        file = os.open(_path(name), os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=self.descriptor)
        try:
            status = os.fstat(file)
            if not stat.S_ISREG(status.st_mode) or status.st_uid != os.geteuid():
                raise OSError(errno.EBADMSG, "a file is not one of this user's")
            header = bytearray(HEADER_BYTES)
            if not status.st_size == HEADER_BYTES + len(into) == os.readv(file, [header, into]):
                raise OSError(errno.EBADMSG, "a file has the wrong length")
        finally:
            os.close(file)
        if header != _header(name, into):
            raise OSError(errno.EBADMSG, "a file has the wrong header or checksum")


def _header(name: bytes, data: memoryview) -> bytes:
    return _HEADER.pack(_MAGIC, VERSION, zlib.crc32(data), len(data), name)


def _path(name: bytes) -> str:
    return f"{BLOCKS}/{name.hex()}"
