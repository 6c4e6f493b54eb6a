"""A worker's side of a change of weights, and of a sleep. The work is on a thread, so its loop goes on answering."""

import logging
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

from msgspec.structs import replace

from batonserve.cluster.weights.copies import WeightCopies
from batonserve.engine.core import Engine
from batonserve.engine.open_weights import Origin
from batonserve.engine.sleep import NO_SLEEP_MODE
from batonserve.errors import BatonError
from batonserve.messages import (
    SLEEP_TAGS,
    Adapter,
    CheckWeights,
    Inspect,
    Inspected,
    Message,
    ReceiveWeights,
    Reload,
    WeightsCheck,
    WorkerState,
)

_RETRY_SECONDS = 10
_CHECKS_KEPT = 4
"""A push cannot be read twice, so its result must outlast those of calls that overlap it."""
_NOT_YET = Reload(serial=-1)
"""Stands for an order that a worker has not been able to follow. It serves nothing until it has been told again."""
_log = logging.getLogger(__name__)


class WeightReloader:
    def __init__(
        self,
        engine: Engine,
        post: Callable[[str, Message], None],
        wake: Callable[[], None],
        copies: WeightCopies,
        chosen: Reload,
        start_digest: str | None,
    ) -> None:
        """Without a `start_digest`, the engine has the weights of the start."""
        self.start_digest = start_digest or engine.fingerprint["weights"]
        chosen = chosen.for_start(self.start_digest)
        self.followed = _NOT_YET if chosen.pushed or chosen.sleep else chosen
        """The last order that it has carried out."""
        self.order: Reload | None = None
        """The one that it is carrying out."""
        self.copies = copies
        self.checks: dict[str, WeightsCheck] = {}
        self.error: tuple[int, str] | None = None
        self._engine = engine
        self._post = post
        self._wake = wake
        self._thread = ThreadPoolExecutor(1, "weights")
        self._inspections: dict[tuple[str, str], Future[None]] = {}
        self._checking: tuple[str, Future[WeightsCheck]] | None = None
        self._work: Future[dict[str, str] | str | None] | None = None
        self._resting_until = 0.0

    @property
    def state(self) -> WorkerState:
        if self.order or self.followed is _NOT_YET:
            return "loading"
        return "sleeping" if self.followed.sleep else "ready"

    def inspect(self, sender: str, message: Inspect) -> None:
        if (sender, message.folder) not in self._inspections:
            self._inspections[sender, message.folder] = check = self._thread.submit(self._inspect, message)
            check.add_done_callback(lambda _: self._wake())

    def check(self, message: CheckWeights | ReceiveWeights) -> None:
        """One at a time. The sender repeats its message until it has seen the result."""
        if not (self._checking or message.ticket in self.checks):
            check = self._thread.submit(self._check, message)
            check.add_done_callback(lambda _: self._wake())
            self._checking = message.ticket, check

    def reload(self, message: Reload, now: float) -> None:
        resting = self.error and self.error[0] == message.serial and now < self._resting_until
        if not (self._work or resting):
            self.order = None if message.serial == self.followed.serial else message.for_start(self.start_digest)

    def advance(self, now: float, idle: bool) -> bool:
        """True if an order has just ended. A load that fails midway leaves no weights, so that is raised."""
        for sender, folder in [key for key, check in self._inspections.items() if check.done()]:
            error = self._inspections.pop((sender, folder)).exception()
            self._post(sender, Inspected(folder, str(error) if error else None))
        self._end_check()
        if self.order and idle and not self._work:
            if self.order.sleep:
                self._engine.forget()
            self._work = self._thread.submit(self._carry_out, self.order)
            self._work.add_done_callback(lambda _: self._wake())
        if not (self.order and self._work and self._work.done()):
            return False
        self._end_order(self.order, self._work.result(), now)
        self.order = None
        self._work = None
        return True

    def reject(self, cause: str, now: float) -> None:
        """The weights that it has just loaded do not run. It serves nothing until it has others."""
        self._end_order(self.followed, cause, now)
        self.followed = _NOT_YET

    def _end_check(self) -> None:
        if not self._checking:
            return
        ticket, check = self._checking
        if check.done():
            earlier = list(self.checks.items())[1 - _CHECKS_KEPT :]
            self.checks = dict(earlier) | {ticket: check.result()}
            self._checking = None

    def _end_order(self, order: Reload, result: dict[str, str] | str | None, now: float) -> None:
        if isinstance(result, str):
            _log.error("The worker cannot do as it was told. %s", result)
            self.error = order.serial, result
            self._resting_until = now + _RETRY_SECONDS
            return
        if result:
            self._engine.adopt(result)
        self.followed = replace(order, peers=())
        self.error = None

    def _inspect(self, message: Inspect) -> None:
        if not self._engine.input_manager:
            raise BatonError("It was started without --enable-lora.")
        self._engine.input_manager.read(Adapter(message.folder, message.digest or ""))

    def _check(self, message: CheckWeights | ReceiveWeights) -> WeightsCheck:
        try:
            if isinstance(message, ReceiveWeights):
                self.copies.keep_only({self.followed.digest, message.wanted, message.digest})
                digest = self.copies.receive(message)
            else:
                digest = self._engine.rank.check(message.folder, None if message.folder else self.start_digest)
        except Exception as error:  # noqa: BLE001 - whatever a folder or a push holds, it must not end the worker
            return WeightsCheck(error=str(error) or type(error).__name__)
        return WeightsCheck(digest)

    def _carry_out(self, order: Reload) -> dict[str, str] | str | None:
        """Gives the new fingerprint if it has loaded weights, or else why nothing was done."""
        rank = self._engine.rank
        digest = self._engine.fingerprint["weights"]
        stays_on_them = bool(order.sleep or self.followed.sleep) and order.digest == digest
        reads = not (stays_on_them and (order.sleep or rank.has_weights))
        refusal = ""
        try:
            if order.sleep and not rank.can_sleep:  # the order may be an earlier cluster's
                raise BatonError(NO_SLEEP_MODE)
            if reads:
                digest = rank.check(self._origin(order), order.digest)
            if not order.sleep:
                rank.wake_up(SLEEP_TAGS)
        except BatonError as error:
            refusal = str(error)
        if not rank.rank_group.consent(None if refusal else f"{order.serial} {digest}"):
            if self.followed.sleep:
                rank.sleep(self.followed.sleep)
            return refusal or "Another rank of its parallel group cannot do so, or has other files."
        if order.sleep:
            rank.sleep(order.sleep)
        elif reads:
            rank.load_checked()
            return rank.fingerprint()
        return None

    def _origin(self, order: Reload) -> Origin:
        if not order.pushed:
            return order.folder
        assert order.digest, "a push is ordered only once it has been hashed"
        if order.digest not in self.copies.senders:
            self.copies.keep_only({self.followed.digest})
        return self.copies.find(order.digest, order.peers)
