"""A change of a cluster's weights, or a sleep: pause, let answers end, have the workers do it, and go on.

The desired state names the weights that are wanted. While no worker has them, new requests wait. The leading ingress
has workers load them once no ingress has an answer on others. A worker that starts later reads a folder itself, and is
sent to its peers for what a trainer has pushed. Either way it loads only weights with the hash that was checked.
"""

import asyncio
import random
import time
from collections.abc import Callable

from msgspec.structs import replace

from batonserve.errors import RequestError
from batonserve.messages import Reload, WeightsSender, WorkerReport
from batonserve.router.control.desired_state import DesiredState
from batonserve.router.control.weight_checks import POLL_SECONDS
from batonserve.router.dispatch.fleet import Fleet
from batonserve.router.dispatch.worker_manager import WorkerManager
from batonserve.router.registry.ingress_report import IngressReport

_PEERS_TRIED = 3


class WeightsChange:
    """One change as two revisions of the desired state: the one that makes it, and the one that takes it back."""

    def __init__(self, model: str, revise: Callable[[Reload], Reload], cause: str) -> None:
        self.new = Reload()
        """Once it is applied. Its serial is the revision that made the change."""
        self._old = Reload()
        self._model = model
        self._revise = revise
        self._cause = cause

    def apply(self, desired: DesiredState) -> DesiredState:
        self._old = desired.weights_of(self._model)
        self.new = replace(self._revise(self._old), serial=desired.revision + 1)
        return desired.with_weights(self._model, self.new, self._cause)

    def revert(self, desired: DesiredState) -> DesiredState:
        """Answers that have begun on the new weights are treated as the change treated those on the old."""
        if desired.weights_of(self._model) != self.new:  # a later change stands
            return desired
        return desired.with_weights(self._model, replace(self._old, mode=self.new.mode), "A change of weights failed")


def recall_order(desired: DesiredState, model: str, workers: list[WorkerReport]) -> DesiredState:
    """If the registry and every ingress have lost the order for a push or a sleep, the workers still have it."""
    orders = [worker.weights_order for worker in workers if worker.weights_order.pushed or worker.weights_order.sleep]
    if model in desired.weights or not orders:
        return desired
    latest = max(orders, key=lambda order: order.serial)
    beyond_its_serial = replace(desired, revision=max(desired.revision, latest.serial))
    return beyond_its_serial.with_weights(model, latest, "The workers told which weights they were given")


def reload_workers(
    manager: WorkerManager, wanted: Reload, workers: list[WorkerReport], ingresses: list[IngressReport]
) -> None:
    """The leader's part. It does nothing while any ingress still uses other weights."""
    if any(ingress.weights_serial != wanted.serial or ingress.older_answers for ingress in ingresses):
        return
    for worker in workers:
        if not _has_loaded(worker, wanted.serial):
            manager.tell(worker, replace(wanted, peers=_peers(worker, wanted, workers)))


def _peers(receiver: WorkerReport, wanted: Reload, workers: list[WorkerReport]) -> tuple[WeightsSender, ...]:
    """Those of its own host come first."""
    digest = wanted.digest or ""
    holders = [worker for worker in workers if digest in worker.weights_held]
    holders.sort(key=lambda holder: (holder.host != receiver.host, random.random()))
    return tuple(holder.weights_held[digest] for holder in holders[:_PEERS_TRIED])


async def await_loaded(fleet: Fleet, serial: int, seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while fleet.weights_serial == serial:
        await fleet.refresh()
        _raise_load_failure(fleet, serial)
        if fleet.members and all(_has_loaded(worker, serial) for worker in fleet.reports):
            return
        if time.monotonic() > deadline:
            raise RequestError(f"The answers under way and the load took over {seconds:g} s.", status=503)
        await asyncio.sleep(POLL_SECONDS)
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
