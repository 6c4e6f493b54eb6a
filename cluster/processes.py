"""The processes of a local cluster: a port for it, a private Redis, and the promise that none outlives the command."""

import contextlib
import ctypes
import random
import signal
import socket
import subprocess
from collections.abc import Collection, Iterator
from pathlib import Path

import psutil

from batonserve.errors import BatonError

_SET_PARENT_DEATH_SIGNAL, _SET_CHILD_SUBREAPER = 1, 36
_prctl = ctypes.CDLL(None).prctl


@contextlib.contextmanager
def no_survivors() -> Iterator[None]:
    """On the way out, kill all of this process's descendants, orphans included."""
    _prctl(_SET_CHILD_SUBREAPER, 1)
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
        preexec_fn=lambda: _prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL),
    )
    assert process.stdout
    last = b""
    for last in process.stdout:
        if b"ready to accept connections" in last.lower():
            process.stdout.close()  # Redis ignores SIGPIPE, so its later lines are dropped
            return process, f"unix://{path}"
    raise BatonError(f"{program} did not start: {last.decode(errors='replace').strip()}")
