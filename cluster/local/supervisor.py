"""The process that the user starts with `baton serve`. It takes the signals, and outlives the cluster to clean up.

Ray ends its driver without warning when Ray's own processes die, so the driver is a child of the supervisor. Whichever
of the two outlives the other removes what the cluster leaves.

The cluster must go on serving while it drains. So it has a session of its own, which Ctrl-C does not reach, and it
blocks SIGTERM, which systemd sends to every process of a unit.
"""

import contextlib
import multiprocessing
import os
import signal
import threading
import time
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path

from batonserve.cluster.local.processes import (
    adopt_orphans,
    describe_exit,
    has_unsent_bytes,
    kill_terminated_descendants,
    stop_signals,
)
from batonserve.cluster.serve.stop_order import StopOrder, all_drained, write_stop_order
from batonserve.errors import BatonError
from batonserve.settings import Settings

_POLL_SECONDS = 0.02
_SWEEP_SECONDS = 1
_ECHO_SECONDS = 0.1
"""A wrapper such as `timeout` passes on a signal that its group got too. So soon after the first, it is the same."""
_GRACE_SECONDS = 2
"""After the deadline, for the errors to reach their clients."""
Driver = Callable[[Callable[[str], None]], None]
"""Runs the cluster. It is given a function through which any thread can report that the cluster has failed."""


class Supervisor:
    def __init__(self, settings: Settings, folder: Path, say: Callable[[str], None]) -> None:
        self._settings = settings
        self._folder = folder
        self._say = say
        self._signal_times: list[float] = []

    def run(self, drive: Driver, clean_up: Callable[[], None]) -> None:
        """Returns once a signal has come and the ingresses have drained. The caller then calls `clean_up`."""
        for number in stop_signals():
            signal.signal(number, lambda *_: self._signal_times.append(time.monotonic()))
        forking = multiprocessing.get_context("fork")
        failures, reporting = forking.Pipe(duplex=False)
        driver = forking.Process(target=_run_driver, args=(drive, reporting, clean_up), name="driver")
        driver.start()

        def failure() -> str | None:
            if failures.poll(_POLL_SECONDS):
                return failures.recv_bytes().decode()
            return None if driver.exitcode is None else f"The process that drives Ray {describe_exit(driver.exitcode)}."

        try:
            cause = self._await_signal(failure) or self._drain(failure)
            self._end_requests(f"The server has failed. {cause}" if cause else None)
        finally:
            for number in stop_signals():  # Python drops its handlers as it exits, but what is ignored stays so
                signal.signal(number, signal.SIG_IGN)
            driver.kill()
            driver.join()
        if cause:
            raise BatonError(cause)

    def _await_signal(self, failure: Callable[[], str | None]) -> str | None:
        """Gives the cause, if the cluster fails first."""
        swept = time.monotonic()
        while not self._signal_times:
            if cause := failure():
                return cause
            if time.monotonic() > swept + _SWEEP_SECONDS:
                kill_terminated_descendants(unless=lambda: bool(self._signal_times))
                swept = time.monotonic()
        return None

    def _drain(self, failure: Callable[[], str | None]) -> str | None:
        """Gives the cause, if the cluster fails meanwhile."""
        seconds = self._settings.drain_timeout_seconds
        deadline = time.monotonic() + seconds
        self._order(StopOrder("The server is shutting down.", deadline))
        self._say(f"Stopping. Open requests have {seconds:g} s to finish. Another Ctrl-C ends them now.")
        while time.monotonic() < deadline and not self._signalled_twice() and not self._is_quiet():
            if cause := failure():
                return cause
        return None

    def _end_requests(self, reason: str | None) -> None:
        now = time.monotonic()
        self._order(StopOrder(reason or "The server is shutting down.", now))
        while time.monotonic() < now + _GRACE_SECONDS and not self._is_quiet():
            time.sleep(_POLL_SECONDS)

    def _order(self, order: StopOrder) -> None:
        try:
            write_stop_order(self._folder, order)
        except OSError as error:
            raise BatonError(f"Stopped without a drain, because its order could not be written: {error}") from None

    def _signalled_twice(self) -> bool:
        return self._signal_times[-1] > self._signal_times[0] + _ECHO_SECONDS

    def _is_quiet(self) -> bool:
        return all_drained(self._folder) and not has_unsent_bytes(self._settings.port)


def _run_driver(drive: Driver, reporting: Connection, clean_up: Callable[[], None]) -> None:
    """Ray's processes inherit the blocked signals. It never returns, since the supervisor decides when they end."""
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT, signal.SIGTERM, signal.SIGHUP})
    os.setsid()
    adopt_orphans()
    heir = threading.Thread(target=_clean_up_after_supervisor, args=[clean_up], daemon=True)
    heir.start()

    def report(cause: str) -> None:
        with contextlib.suppress(OSError):
            reporting.send_bytes(cause.encode(errors="replace"))

    try:
        drive(report)
    except BatonError as error:
        report(str(error))
    except Exception as error:  # noqa: BLE001
        traceback.print_exc()
        report(f"The cluster has failed with the {type(error).__name__} above.")
    heir.join()


def _clean_up_after_supervisor(clean_up: Callable[[], None]) -> None:
    supervisor = multiprocessing.parent_process()
    assert supervisor
    supervisor.join()
    try:
        clean_up()
    finally:
        os._exit(1)
