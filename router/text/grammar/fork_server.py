"""A helper process that forks for each connection, so that work which may crash or never end costs only its fork."""

import os
import resource
import signal
import socket
import subprocess
import threading
from collections.abc import Callable

import psutil

from batonserve.children import start_module

WALL_SECONDS = 120
"""For an answer. A fork's own limit is on its CPU time, which does not depend on how busy the host is."""
_STACK_BYTES = 2**20
"""Less than a worker's threads have."""
_HEAP_BYTES = 2**29


class ForkServer:
    def __init__(self, module: str, *arguments: str) -> None:
        """The module must call `serve` when run. The helper ends when this object or its process does."""
        self._command = (module, *arguments)
        self._control: socket.socket | None = None
        self._helper: subprocess.Popen[bytes] | None = None
        self._starting = threading.Lock()

    def start(self) -> socket.socket:
        """Start the helper, unless it runs."""
        with self._starting:
            if not (self._control and self._helper and self._helper.poll() is None):
                self._control, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
                with theirs:
                    self._helper = start_module(*self._command, stdin=theirs, start_new_session=True)
            return self._control

    def connect(self) -> socket.socket:
        """To a new fork. Safe from any thread."""
        control = self.start()
        ours, theirs = socket.socketpair()
        with theirs:
            socket.send_fds(control, [b"?"], [theirs.fileno()])
        return ours


def serve(answer: Callable[[socket.socket], None], cpu_seconds: float) -> None:
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    threading.stack_size(_STACK_BYTES)
    control = socket.socket(fileno=0)
    while descriptors := socket.recv_fds(control, 1, 1)[1]:
        with socket.socket(fileno=descriptors[0]) as client:
            if os.fork() == 0:
                os.nice(10)
                resource.setrlimit(resource.RLIMIT_DATA, (psutil.Process().memory_info().data + _HEAP_BYTES,) * 2)
                signal.setitimer(signal.ITIMER_PROF, cpu_seconds)
                work = threading.Thread(target=answer, args=(client,))
                work.start()
                work.join()
                os._exit(0)
