"""A worker's side of a change of weights. Checks and loads run on a thread, so that its loop goes on answering."""

import logging
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

from batonserve.engine.core import Engine
from batonserve.errors import BatonError
from batonserve.messages import Adapter, Inspect, Inspected, Message, Reload

_RETRY_SECONDS = 10
_log = logging.getLogger(__name__)


class Reloading:
    def __init__(self, engine: Engine, post: Callable[[str, Message], None], wake: Callable[[], None]) -> None:
        self.serial = 0
        """Of the weights that the worker has."""
        self.order: Reload | None = None
        """The one that it is carrying out."""
        self.error: tuple[int, str] | None = None
        self._engine, self._post, self._wake = engine, post, wake
        self._thread = ThreadPoolExecutor(1, "weights")
        self._inspections: dict[tuple[str, str], Future[None]] = {}
        self._load: Future[dict[str, str] | str] | None = None
        self._resting_until = 0.0

    def inspect(self, sender: str, message: Inspect) -> None:
        if (sender, message.folder) not in self._inspections:
            self._inspections[sender, message.folder] = check = self._thread.submit(self._check, message)
            check.add_done_callback(lambda _: self._wake())

    def reload(self, message: Reload, now: float) -> None:
        resting = self.error and self.error[0] == message.serial and now < self._resting_until
        if not (self._load or resting):
            self.order = None if message.serial == self.serial else message

    def advance(self, now: float, idle: bool) -> bool:
        """True if the worker has just taken other weights. A load that fails midway leaves none, so that is raised."""
        for sender, folder in [key for key, check in self._inspections.items() if check.done()]:
            error = self._inspections.pop((sender, folder)).exception()
            self._post(sender, Inspected(folder, str(error) if error else None))
        if self.order and idle and not self._load:
            self._load = self._thread.submit(self._read, self.order.folder)
            self._load.add_done_callback(lambda _: self._wake())
        if not (self.order and self._load and self._load.done()):
            return False
        order, result, self.order, self._load = self.order, self._load.result(), None, None
        if isinstance(result, str):
            _log.error("The weights stay as they are. %s", result)
            self.error, self._resting_until = (order.serial, result), now + _RETRY_SECONDS
            return False
        self._engine.adopt(result)
        self.serial, self.error = order.serial, None
        return True

    def _check(self, message: Inspect) -> None:
        if not message.digest:
            return self._engine.rank.check(message.folder)
        if not self._engine.supplier:
            raise BatonError("It was started without --enable-lora.")
        self._engine.supplier.read(Adapter(message.folder, message.digest))

    def _read(self, folder: str | None) -> dict[str, str] | str:
        """The new fingerprint, or why nothing was loaded."""
        rank = self._engine.rank
        try:
            rank.check(folder)
        except BatonError as error:
            rank.crew.consent(False)
            return str(error)
        if not rank.crew.consent(True):
            return "Another rank of its gang cannot load them."
        rank.load(folder)
        return rank.fingerprint()
