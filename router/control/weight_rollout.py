"""An operator's change of a cluster's weights: check, pause, let answers end, load, and go on.

The desired state names the weights that are wanted. While no worker has them, new requests wait. The leading ingress
has workers load them once no ingress has an answer on others. A worker that starts later reads the desired state
itself. Either way it loads only weights with the hash that was found at the check.
"""

import asyncio
import secrets
import time
from collections.abc import Iterable

import msgspec

from batonserve.errors import RequestError
from batonserve.messages import CheckWeights, Reload, WeightsCheck, WorkerReport
from batonserve.router.control.desired_state import DesiredState
from batonserve.router.dispatch.dispatcher import Dispatcher
from batonserve.router.dispatch.fleet import Fleet
from batonserve.router.dispatch.worker_manager import WorkerManager
from batonserve.router.registry.ingress_report import IngressReport

_POLL_SECONDS = 0.1
_LEAST_CHECK_SECONDS = 60


class WeightsChange:
    """One change as two revisions of the desired state: the one that makes it, and the one that takes it back."""

    def __init__(self, model: str, checked: Reload) -> None:
        self._model = model
        self._new = checked
        self._old = Reload()

    @property
    def serial(self) -> int:
        """The revision that made the change."""
        return self._new.serial

    def apply(self, desired: DesiredState) -> DesiredState:
        self._old = desired.weights_of(self._model)
        self._new = msgspec.structs.replace(self._new, serial=desired.revision + 1)
        return desired.with_weights(self._model, self._new, "An operator changed the weights")

    def revert(self, desired: DesiredState) -> DesiredState:
        if desired.weights_of(self._model) != self._new:  # a later change stands
            return desired
        return desired.with_weights(self._model, self._old, "A change of weights failed")


def reload_workers(
    manager: WorkerManager, wanted: Reload, workers: Iterable[WorkerReport], ingresses: list[IngressReport]
) -> None:
    """The leader's part. It does nothing while any ingress still uses other weights."""
    if any(ingress.weights_serial != wanted.serial or ingress.older_answers for ingress in ingresses):
        return
    for worker in workers:
        if not _has_loaded(worker, wanted.serial):
            manager.tell(worker, wanted)


async def inspect(dispatcher: Dispatcher, folder: str, digest: str) -> None:
    """Raise unless every worker could load this adapter. It holds up no request."""
    await dispatcher.fleet.refresh()
    workers = dispatcher.fleet.reports
    if not workers:
        raise RequestError("There is no worker to check the folder.", status=503)
    errors = await asyncio.gather(*(dispatcher.workers.inspect(worker, folder, digest) for worker in workers))
    for worker, error in zip(workers, errors, strict=True):
        if error:
            raise RequestError(f"{worker.id} cannot load it, so nothing has changed. {error}", "lora_path")


async def check_weights(dispatcher: Dispatcher, folder: str | None, seconds: float) -> Reload:
    """Raise unless every worker could load this folder, and finds the same weights there. It holds up no request.

    Gives the order that names them, but for its serial.
    """
    await dispatcher.fleet.refresh()
    workers = dispatcher.fleet.reports
    if folder and not workers:
        raise RequestError("There is no worker to check the folder.", status=503)
    checks = await _gather_checks(dispatcher, workers, folder, max(seconds, _LEAST_CHECK_SECONDS))
    if not folder:
        return Reload()
    first = workers[0].id
    digest = checks[first].digest
    for worker, check in checks.items():
        if check.digest != digest:
            message = f"{worker} and {first} find different weights in {folder}, so nothing has changed."
            raise RequestError(f"{message} Give every node the same files, and let any writer finish.", "folder")
    starts = {worker.start_digest for worker in workers}
    return Reload(folder=folder, digest=digest, starts=tuple(sorted(starts)))


async def _gather_checks(
    dispatcher: Dispatcher, workers: list[WorkerReport], folder: str | None, seconds: float
) -> dict[str, WeightsCheck]:
    """Raises at the first objection."""
    question = CheckWeights(secrets.token_hex(8), folder)
    deadline = time.monotonic() + seconds
    checks: dict[str, WeightsCheck] = {}
    while waiting := [worker for worker in workers if worker.id not in checks]:
        for worker in waiting:
            dispatcher.workers.tell(worker, question)
        await asyncio.sleep(_POLL_SECONDS)
        await dispatcher.fleet.refresh()
        latest = {report.id: report.weights_check for report in dispatcher.fleet.reports}
        for worker in waiting:
            check = latest.get(worker.id)
            if check and check.ticket == question.ticket:
                if check.error:
                    raise RequestError(f"{worker.id} cannot load it, so nothing has changed. {check.error}", "folder")
                checks[worker.id] = check
            elif worker.id not in latest or time.monotonic() > deadline:
                raise RequestError(f"{worker.id} did not finish checking it, so nothing has changed.", "folder", 503)
    return checks


async def await_loaded(fleet: Fleet, serial: int, seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while fleet.weights_serial == serial:
        await fleet.refresh()
        _raise_load_failure(fleet, serial)
        if fleet.members and all(_has_loaded(worker, serial) for worker in fleet.reports):
            return
        if time.monotonic() > deadline:
            raise RequestError(f"The answers under way and the load took over {seconds:g} s.", status=503)
        await asyncio.sleep(_POLL_SECONDS)
    raise RequestError("Other weights were asked for meanwhile.", status=409)


def _has_loaded(worker: WorkerReport, serial: int) -> bool:
    return worker.weights_serial == serial and worker.state != "loading"


def _raise_load_failure(fleet: Fleet, serial: int) -> None:
    """A replica that fails to start counts only if there is no worker to try the weights."""
    for worker in fleet.reports:
        if worker.weights_error:
            failed_serial, cause = worker.weights_error
            if failed_serial == serial:
                raise RequestError(f"{worker.id} could not load it. {cause}", "folder", 503)
    if not fleet.members:
        for failure in fleet.start_failures:
            if failure.weights_serial == serial:
                raise RequestError(f"{failure.replica} could not load it. {failure.cause}", "folder", 503)
