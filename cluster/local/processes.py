"""The processes of a local cluster: its port and folder, a private Redis, and the promise that none outlives it."""

import contextlib
import ctypes
import random
import re
import signal
import socket
import subprocess
import tempfile
from collections.abc import Callable, Collection, Iterator
from pathlib import Path

import psutil

from batonserve.errors import BatonError

_SET_PARENT_DEATH_SIGNAL, _SET_CHILD_SUBREAPER = 1, 36
_prctl = ctypes.CDLL(None).prctl
_LONGEST_FOLDER = 21
"""Ray and HAProxy put socket files deep under it, and a socket's path has at most 107 bytes."""
_ESTABLISHED = "01"


@contextlib.contextmanager
def cluster_folder() -> Iterator[Path]:
    """A temporary folder that only this user can enter. On the way out, all descendants are killed before it goes."""
    is_short = len(tempfile.gettempdir()) + len("/baton-12345678") <= _LONGEST_FOLDER
    with tempfile.TemporaryDirectory(prefix="baton-", dir=None if is_short else "/tmp") as name, no_survivors():
        yield Path(name)


def stop_signals() -> list[signal.Signals]:
    under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    return [signal.SIGINT, signal.SIGTERM] if under_nohup else [signal.SIGINT, signal.SIGTERM, signal.SIGHUP]


def die_with_parent() -> None:
    """As a child's `preexec_fn`."""
    _prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)


def adopt_orphans() -> None:
    _prctl(_SET_CHILD_SUBREAPER, 1)


@contextlib.contextmanager
def no_survivors() -> Iterator[None]:
    """On the way out, kill all of this process's descendants, orphans included."""
    adopt_orphans()
    try:
        yield
    finally:
        kill_descendants()


def kill_descendants(but: Collection[psutil.Process] = ()) -> None:
    for _ in range(5):  # a dying process may just have started another
        descendants = [process for process in psutil.Process().children(recursive=True) if process not in but]
        for process in descendants:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        psutil.wait_procs(descendants, timeout=10)


def kill_terminated_descendants(unless: Callable[[], bool]) -> None:
    """Kill those that were sent SIGTERM and block it. `unless` is asked last, so that it knows of the same signal."""
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(OSError, psutil.NoSuchProcess):
            pending = re.search(rb"^ShdPnd:\s*(\w+)", Path(f"/proc/{process.pid}/status").read_bytes(), re.MULTILINE)
            if pending and int(pending[1], 16) & 1 << (signal.SIGTERM - 1) and not unless():
                process.kill()


def describe_exit(code: int) -> str:
    if code == -signal.SIGKILL:
        return "was killed, by a user or for lack of memory"
    return f"ended with signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"exited with status {code}"


def has_unsent_bytes(port: int) -> bool:
    """Whether a client of `port` has yet to take some of its reply, more of which may wait in the server's memory."""
    for table in Path("/proc/net").glob("tcp*"):
        for line in table.read_text().splitlines()[1:]:
            _, local, _, state, queues, *_ = line.split()
            if local.endswith(f":{port:04X}") and state == _ESTABLISHED and int(queues.partition(":")[0], 16):
                return True
    return False


def free_port() -> int:
    """It must stay free while a cluster starts, so it is above Ray's worker ports and below the ephemeral ones."""
    for port in random.SystemRandom().sample(range(20000, 30000), 100):
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise BatonError("Found no free port between 20000 and 29999.")


def start_redis(program: str, folder: Path) -> tuple[subprocess.Popen[bytes], str]:
    """A Redis that saves nothing, and listens only on a socket file in `folder`. Gives its URL too."""
    path = folder / "redis.sock"
    process = subprocess.Popen(
        [program, "--port", "0", "--unixsocket", path, "--unixsocketperm", "600", "--save", "", "--dir", folder],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        start_new_session=True,
        preexec_fn=die_with_parent,
    )
    assert process.stdout
    last = b""
    for last in process.stdout:
        if b"ready to accept connections" in last.lower():
            process.stdout.close()  # Redis ignores SIGPIPE, so its later lines are dropped
            return process, f"unix://{path}"
    raise BatonError(f"{program} did not start: {last.decode(errors='replace').strip()}")
