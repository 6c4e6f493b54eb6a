"""Threads for calls that may never return. A `ThreadPoolExecutor` would keep the process from ending."""

import queue
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any, TypeVar

Result = TypeVar("Result")
_Task = tuple[Future[Any], Callable[[], Any]]


class DaemonThreads:
    """They end once this object has gone and its tasks are done."""

    def __init__(self, count: int, name: str) -> None:
        self._tasks: queue.SimpleQueue[_Task | None] = queue.SimpleQueue()
        for _ in range(count):
            threading.Thread(target=_serve, args=[self._tasks], name=name, daemon=True).start()
            weakref.finalize(self, self._tasks.put, None).atexit = False  # the last writes come at exit

    def submit(self, function: Callable[..., Result], *arguments: Any) -> Future[Result]:
        future: Future[Result] = Future()
        self._tasks.put((future, partial(function, *arguments)))
        return future


def _serve(tasks: "queue.SimpleQueue[_Task | None]") -> None:
    while _run(tasks.get()):  # no variable here keeps a finished task's engine alive
        pass


def _run(task: _Task | None) -> bool:
    if task is None:
        return False
    future, work = task
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(work())
        except Exception as error:  # noqa: BLE001 - whoever asks for the result gets it
            future.set_exception(error)
    return True
