"""What operators and trainers ask of the weights. Each call returns when every worker has done it.

After a failure, the cluster goes back to how it was.
"""

import asyncio
import time
from collections.abc import Callable

from msgspec.structs import replace

from batonserve.engine.sleep import NO_SLEEP_MODE
from batonserve.errors import RequestError
from batonserve.messages import PauseMode, Purge, Reload, WeightsSender
from batonserve.router.control import weight_checks
from batonserve.router.control.controller import Controller
from batonserve.router.control.weight_rollout import WeightsChange, await_loaded

_RESET_SECONDS = 30


class WeightUpdates:
    def __init__(self, controller: Controller) -> None:
        self._controller = controller
        self._dispatcher = controller.dispatcher
        self._fleet = controller.dispatcher.fleet

    async def load_folder(self, folder: str | None, version: str, mode: PauseMode, seconds: float) -> Reload:
        """None stands for the weights of the start."""
        if version and not folder:
            raise RequestError("The weights of the start have the weight_version 'original'.", "weight_version")
        checked = await weight_checks.check_folder(self._dispatcher, folder, seconds)
        return await self._take(checked, version, mode, seconds, "An operator changed the weights")

    async def push(
        self, trainer: WeightsSender, secret: bytes, version: str, mode: PauseMode, seconds: float
    ) -> Reload:
        await self._controller.sync()
        wanted = self._controller.weights
        checked = await weight_checks.spread_push(self._dispatcher, trainer, secret, wanted, seconds)
        return await self._take(checked, version, mode, seconds, "A trainer pushed weights")

    async def set_sleep(self, level: int, mode: PauseMode, seconds: float) -> None:
        """Level 0 is awake."""
        await self._controller.sync()
        await self._fleet.refresh()
        if level and not self._fleet.reports:
            raise RequestError("There is no worker to put to sleep.", status=503)
        if level and not all(worker.can_sleep for worker in self._fleet.reports):
            raise RequestError(NO_SLEEP_MODE, status=409)
        now = self._controller.weights
        if now.sleep == level:  # perhaps another call is still under way
            await await_loaded(self._fleet, now.serial, seconds)
            return
        cause = "The cluster was put to sleep" if level else "The cluster was woken"
        await self._change(lambda old: replace(old, sleep=level, mode=mode), seconds, cause)

    async def reset_prefix_cache(self) -> None:
        """Running requests lose their KV too, and resume by computing it."""
        await self._fleet.refresh()
        epoch = self._fleet.cache_epoch + 1
        deadline = time.monotonic() + _RESET_SECONDS
        while behind := [worker for worker in self._fleet.reports if worker.cache_epoch < epoch]:
            if time.monotonic() > deadline:
                raise RequestError(f"{behind[0].id} has not answered in {_RESET_SECONDS} s.", status=503)
            for worker in behind:
                self._dispatcher.workers.tell(worker, Purge(epoch))
            await asyncio.sleep(weight_checks.POLL_SECONDS)
            await self._fleet.refresh()

    async def _take(self, checked: Reload, version: str, mode: PauseMode, seconds: float, cause: str) -> Reload:
        new = replace(checked, version=version, mode=mode)
        return await self._change(lambda old: replace(new, sleep=old.sleep), seconds, cause)

    async def _change(self, revise: Callable[[Reload], Reload], seconds: float, cause: str) -> Reload:
        change = WeightsChange(self._controller.model, revise, cause)
        await self._controller.ask(change.apply)
        try:
            await await_loaded(self._fleet, change.new.serial, seconds)
        except RequestError:
            await self._controller.ask(change.revert)
            raise
        return change.new
