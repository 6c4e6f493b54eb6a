"""A worker's side of a change of weights. Checks and loads run on a thread, so that its loop goes on answering."""

import logging
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

from batonserve.engine.core import Engine
from batonserve.errors import BatonError
from batonserve.messages import Adapter, CheckWeights, Inspect, Inspected, Message, Reload, WeightsCheck

_RETRY_SECONDS = 10
_log = logging.getLogger(__name__)


class WeightReloader:
    def __init__(
        self,
        engine: Engine,
        post: Callable[[str, Message], None],
        wake: Callable[[], None],
        serial: int,
        start_digest: str | None,
    ) -> None:
        """Without a `start_digest`, the engine has the weights of the start."""
        self.serial = serial
        """Of the weights that the worker has."""
        self.start_digest = start_digest or engine.fingerprint["weights"]
        self.last_check: WeightsCheck | None = None
        self.order: Reload | None = None
        """The one that it is carrying out."""
        self.error: tuple[int, str] | None = None
        self._engine, self._post, self._wake = engine, post, wake
        self._thread = ThreadPoolExecutor(1, "weights")
        self._inspections: dict[tuple[str, str], Future[None]] = {}
        self._checking: Future[WeightsCheck] | None = None
        self._load: Future[dict[str, str] | str] | None = None
        self._resting_until = 0.0

    def inspect(self, sender: str, message: Inspect) -> None:
        if (sender, message.folder) not in self._inspections:
            self._inspections[sender, message.folder] = check = self._thread.submit(self._inspect, message)
            check.add_done_callback(lambda _: self._wake())

    def check(self, message: CheckWeights) -> None:
        """One at a time. The sender repeats its message until it has seen the result."""
        if not (self._checking or (self.last_check and self.last_check.ticket == message.ticket)):
            self._checking = self._thread.submit(self._check, message)
            self._checking.add_done_callback(lambda _: self._wake())

    def reload(self, message: Reload, now: float) -> None:
        resting = self.error and self.error[0] == message.serial and now < self._resting_until
        if not (self._load or resting):
            self.order = None if message.serial == self.serial else message

    def advance(self, now: float, idle: bool) -> bool:
        """True if the worker has just taken other weights. A load that fails midway leaves none, so that is raised."""
        for sender, folder in [key for key, check in self._inspections.items() if check.done()]:
            error = self._inspections.pop((sender, folder)).exception()
            self._post(sender, Inspected(folder, str(error) if error else None))
        if self._checking and self._checking.done():
            self.last_check = self._checking.result()
            self._checking = None
        if self.order and idle and not self._load:
            self._load = self._thread.submit(self._read, self.order.for_start(self.start_digest))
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

    def _inspect(self, message: Inspect) -> None:
        if not self._engine.input_manager:
            raise BatonError("It was started without --enable-lora.")
        self._engine.input_manager.read(Adapter(message.folder, message.digest or ""))

    def _check(self, message: CheckWeights) -> WeightsCheck:
        try:
            digest = self._engine.rank.check(message.folder, None if message.folder else self.start_digest)
        except Exception as error:  # noqa: BLE001 - whatever an operator's folder holds, it must not end the worker
            return WeightsCheck(message.ticket, error=str(error) or type(error).__name__)
        return WeightsCheck(message.ticket, digest)

    def _read(self, order: Reload) -> dict[str, str] | str:
        """The new fingerprint, or why nothing was loaded."""
        rank = self._engine.rank
        try:
            digest = rank.check(order.folder, order.digest)
        except BatonError as error:
            rank.rank_group.consent(None)
            return str(error)
        if not rank.rank_group.consent(digest):
            return "Another rank of its parallel group cannot load them, or has other files."
        rank.load(order.folder)
        return rank.fingerprint()
