"""Shows how far a batch has got: as a bar on a terminal, and as a line now and then in a log."""

import contextlib
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

_LOG_SECONDS = 10
_LOG_BAR_WIDTH = 20


@dataclass
class Tally:
    lines: int
    resumed: int
    """The lines that earlier runs have finished. The other counts are of this run."""
    answered: int = 0
    failed: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0

    @property
    def done(self) -> int:
        return self.resumed + self.answered + self.failed


def say(line: str) -> None:
    """A batch outlives its terminal, or the reader of its pipe."""
    with contextlib.suppress(OSError):
        print(line, file=sys.stderr, flush=True)


class ProgressBar:
    def __init__(self, tally: Tally) -> None:
        self._tally = tally
        self._began = time.monotonic()
        self._logged = self._began
        console = Console(stderr=True)
        columns = BarColumn(), MofNCompleteColumn(), TimeRemainingColumn(), TextColumn("{task.description}")
        self._bar = Progress(*columns, console=console, refresh_per_second=2, speed_estimate_period=300)
        self._task = self._bar.add_task("", total=tally.lines, completed=tally.done)
        self._is_live = console.is_interactive

    @contextlib.contextmanager
    def shown(self) -> Iterator[None]:
        with self._bar if self._is_live else contextlib.nullcontext():
            yield
        if not self._is_live:
            self._log()

    def update(self) -> None:
        if self._is_live:
            self._bar.update(self._task, completed=self._tally.done, description=self._rates())
        elif time.monotonic() - self._logged >= _LOG_SECONDS:
            self._log()

    def _log(self) -> None:
        tally = self._tally
        self._logged = time.monotonic()
        filled = "#" * (_LOG_BAR_WIDTH * tally.done // tally.lines)
        share = 100 * tally.done // tally.lines
        say(f"[{filled:{_LOG_BAR_WIDTH}}] {share}% {tally.done}/{tally.lines}, {self._rates()}")

    def _rates(self) -> str:
        tally = self._tally
        seconds = time.monotonic() - self._began
        lines = (tally.done - tally.resumed) / seconds
        return f"{lines:,.1f} lines/s, {tally.generated_tokens / seconds:,.0f} tokens/s, {tally.failed:,} failed"
