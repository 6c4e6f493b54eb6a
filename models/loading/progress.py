"""Shows how far a pass over a checkpoint has come: as a bar on a terminal, and otherwise as a few lines of the log."""

import logging
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

Advance = Callable[[int], None]
"""Takes the bytes that have been done since it was last called, from any thread."""
_LEAST_BYTES = 2**29
"""Less is done before anyone could read about it."""
_LINES = 5
_log = logging.getLogger(__name__)


def unseen(_: int) -> None:
    """The `Advance` of a pass that is not shown."""


@contextmanager
def show_progress(label: str, total: int, shown: bool = True) -> Iterator[Advance]:
    if not shown or total < _LEAST_BYTES:
        yield unseen
        return
    with (_bar if sys.stderr.isatty() else _log_lines)(label, total) as advance:
        yield advance


@contextmanager
def _bar(label: str, total: int) -> Iterator[Advance]:
    from rich.console import Console
    from rich.progress import BarColumn, DownloadColumn, Progress, TextColumn, TimeRemainingColumn

    columns = TextColumn(label), BarColumn(), DownloadColumn(), TimeRemainingColumn(elapsed_when_finished=True)
    with Progress(*columns, console=Console(stderr=True), redirect_stdout=False) as bar:
        task = bar.add_task("", total=total)
        yield lambda size: bar.advance(task, size)
        bar.update(task, completed=total)  # a model need not use every tensor


@contextmanager
def _log_lines(label: str, total: int) -> Iterator[Advance]:
    counting = threading.Lock()
    done = 0

    def advance(size: int) -> None:
        nonlocal done
        with counting:
            lines_before = _LINES * done // total
            done += size
            if _LINES * done // total > lines_before:
                _log.info("%s: %d%% of %.1f GB", label, 100 * done // total, total / 1e9)

    yield advance
    advance(total - done)
