"""A batch's output. Results are appended as they come, and put in the input's order once they all have."""

import contextlib
import fcntl
import os
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

from batonserve.cluster.batch.index import Span
from batonserve.cluster.batch.results import START
from batonserve.errors import BatonError

_PARTIAL = "partial"
"""A file that is renamed once it is whole."""


class OutputFile:
    def __init__(self, path: Path, file: BinaryIO) -> None:
        self.path = path
        self._file = file
        self._folder = path.with_name(f"{path.name}.baton")
        self.index_path = self._folder / "index.sqlite"
        self.settings_path = self._folder / "settings.json"
        self._end = 0  # of the last whole line
        self._is_trimmed = False

    def lines(self) -> Iterator[tuple[Span, bytes]]:
        """What earlier runs have written, without a last line that a kill or a power cut has torn. Call this first."""
        self._file.seek(0)
        for text in self._file:
            written = text.rstrip(b"\0")
            if not text.endswith(b"\n") and START.startswith(written[: len(START)]):
                return
            span = Span(self._end, len(text))
            self._end += len(text)
            if text.strip():
                yield span, text

    def read(self, span: Span) -> bytes:
        self._file.seek(span.start)
        return self._file.read(span.size)

    def append(self, text: bytes) -> Span:
        """Until the first call, the file is as it was found."""
        if not self._is_trimmed:
            self._file.truncate(self._end)
            if self._end and self.read(Span(self._end - 1, 1)) != b"\n":
                self._write(b"\n")
            self._is_trimmed = True
        return self._write(text)

    def store_settings(self, text: bytes) -> None:
        partial = self._folder / _PARTIAL
        partial.write_bytes(text)
        partial.replace(self.settings_path)

    def finish(self, spans: Iterable[Span]) -> None:
        """Replace the file with these parts of it. A kill leaves either the old file or the new."""
        ordered = self._folder / _PARTIAL
        with ordered.open("wb") as copy:
            shutil.copymode(self.path, ordered)
            for span in spans:
                copy.write(self.read(span).rstrip() + b"\n")
            copy.flush()
            os.fsync(copy.fileno())
            self.index_path.unlink()  # now, since a run that opens the new file finds it unlocked
            self.settings_path.unlink(missing_ok=True)
        ordered.replace(self.path)

    def _write(self, text: bytes) -> Span:
        span = Span(self._end, len(text))
        self._file.write(text)
        self._file.flush()
        self._end += len(text)
        return span

    @contextlib.contextmanager
    def work_folder(self) -> Iterator[None]:
        """Only its owner may enter it, since the index has the prompts."""
        self._folder.mkdir(0o700, exist_ok=True)
        try:
            yield
        finally:
            if _is_at(self._file, self.path):  # else the batch is finished
                self.index_path.unlink(missing_ok=True)
                (self._folder / _PARTIAL).unlink(missing_ok=True)
                if not self.path.stat().st_size:
                    self.settings_path.unlink(missing_ok=True)
            with contextlib.suppress(OSError):
                self._folder.rmdir()


@contextlib.contextmanager
def open_output(given: Path, source: Path) -> Iterator[OutputFile]:
    """For this process alone. A file that it has made, and that has got no result, is removed again."""
    is_new = not given.exists()
    if not is_new and not given.is_file():
        raise BatonError(f"The output must be a file, from which a later run can resume. {given} is none.")
    if not is_new and given.samefile(source):
        raise BatonError(f"{given} is the input too. Name another output.")
    path = given.resolve()
    with _locked(path) as file:
        output = OutputFile(path, file)
        try:
            with output.work_folder():
                yield output
        except BaseException:
            if is_new and _is_at(file, path) and not path.stat().st_size:
                path.unlink()
            raise


@contextlib.contextmanager
def _locked(path: Path) -> Iterator[BinaryIO]:
    while True:
        with path.open("a+b") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise BatonError(f"Another `baton batch` is writing {path}.") from None
            if _is_at(file, path):  # else the run that held it has just replaced it
                yield file
                return


def _is_at(file: BinaryIO, path: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(file.fileno()), path.stat())
    except FileNotFoundError:
        return False
