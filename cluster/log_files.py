"""A file in `--log-dir` for each of a cluster's processes, which is still there when the process is not."""

import contextlib
import faulthandler
import fcntl
import logging
import os
import re
import time
from io import TextIOWrapper
from logging.handlers import RotatingFileHandler
from pathlib import Path

FILE_BYTES = 2**24
"""A full file is renamed to NAME.1, in place of the one before."""
KEPT_FILES = 100
"""Of processes that have ended."""
_OURS = re.compile(r"\d{8}T\d{6}Z-[a-z]+-\d+\.log(\.1)?")


class LogFile(RotatingFileHandler):
    """It also gets the stacks of a process that crashes."""

    def __init__(self, folder: str, process: str) -> None:
        """Raises OSError."""
        Path(folder).mkdir(0o700, parents=True, exist_ok=True)
        _delete_oldest(Path(folder))
        name = f"{time.strftime('%Y%m%dT%H%M%SZ', time.gmtime())}-{process}-{os.getpid()}.log"
        super().__init__(Path(folder, name), maxBytes=FILE_BYTES, backupCount=1, encoding="utf-8")
        formatter = logging.Formatter("%(asctime)s.%(msecs)03dZ %(levelname)s %(message)s", "%Y-%m-%dT%H:%M:%S")
        formatter.converter = time.gmtime
        self.setFormatter(formatter)

    def handleError(self, record: logging.LogRecord) -> None:
        """A full disk costs the file its lines. The terminal still has them."""

    def _open(self) -> TextIOWrapper:
        descriptor = os.open(self.baseFilename, os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        fcntl.flock(descriptor, fcntl.LOCK_SH)
        faulthandler.enable(descriptor)
        return open(descriptor, "a", encoding="utf-8", errors="backslashreplace")


def _delete_oldest(folder: Path) -> None:
    """A process that runs holds a lock on its file."""
    unused = []
    for path in sorted(path for path in folder.iterdir() if _OURS.fullmatch(path.name)):
        with contextlib.suppress(OSError), path.open("a") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            unused.append(path)
    for path in unused[:-KEPT_FILES]:
        with contextlib.suppress(OSError):
            path.unlink()
