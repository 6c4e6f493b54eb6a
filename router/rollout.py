"""An operator's change of a cluster's weights: check, pause, let answers end, load, and go on.

The goal names the weights that are wanted. While no worker has them, new requests wait. The leading ingress has workers
load them once no ingress has an answer on others. A worker that starts later reads the goal itself. Either way it loads
only weights with the hash that was found at the check.
"""

import asyncio
import secrets
import time
from collections.abc import Iterable

from batonserve.errors import RequestError
from batonserve.messages import CheckWeights, Reload, WeightsCheck, WorkerReport
from batonserve.router.dispatch import Dispatcher
from batonserve.router.readings import IngressReport

_POLL_SECONDS = 0.1
_LEAST_CHECK_SECONDS = 60


def lead(
    dispatcher: Dispatcher, wanted: Reload, workers: Iterable[WorkerReport], ingresses: list[IngressReport]
) -> None:
    if all(ingress.weights_serial == wanted.serial and not ingress.older_answers for ingress in ingresses):
        for worker in workers:
            if worker.weights_serial != wanted.serial or worker.state == "loading":
                dispatcher.tell(worker, wanted)


async def inspect(dispatcher: Dispatcher, folder: str, digest: str) -> None:
    """Raise unless every worker could load this adapter. It holds up no request."""
    await dispatcher.fleet.refresh()
    if not (workers := [member.report for member in dispatcher.fleet.members]):
        raise RequestError("There is no worker to check the folder.", status=503)
    verdicts = await asyncio.gather(*(dispatcher.inspect(worker, folder, digest) for worker in workers))
    for worker, error in zip(workers, verdicts, strict=True):
        if error:
            raise RequestError(f"{worker.id} cannot load it, so nothing has changed. {error}", "lora_path")


async def check_weights(dispatcher: Dispatcher, folder: str | None, seconds: float) -> Reload:
    """Raise unless every worker could load this folder, and finds the same weights there. It holds up no request.

    Gives the order that names them, but for its serial.
    """
    await dispatcher.fleet.refresh()
    workers = [member.report for member in dispatcher.fleet.members]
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
    return Reload(folder=folder, digest=digest, starts=tuple(sorted({worker.start_digest for worker in workers})))


async def _gather_checks(
    dispatcher: Dispatcher, workers: list[WorkerReport], folder: str | None, seconds: float
) -> dict[str, WeightsCheck]:
    """Raises at the first objection."""
    question = CheckWeights(secrets.token_hex(8), folder)
    deadline = time.monotonic() + seconds
    checks: dict[str, WeightsCheck] = {}
    while waiting := [worker for worker in workers if worker.id not in checks]:
        for worker in waiting:
            dispatcher.tell(worker, question)  # type: ignore[arg-type]
        await asyncio.sleep(_POLL_SECONDS)
        await dispatcher.fleet.refresh()
        latest = {member.report.id: member.report.weights_check for member in dispatcher.fleet.members}
        for worker in waiting:
            check = latest.get(worker.id)
            if check and check.ticket == question.ticket:
                if check.error:
                    raise RequestError(f"{worker.id} cannot load it, so nothing has changed. {check.error}", "folder")
                checks[worker.id] = check
            elif worker.id not in latest or time.monotonic() > deadline:
                raise RequestError(f"{worker.id} did not finish checking it, so nothing has changed.", "folder", 503)
    return checks


async def await_loaded(dispatcher: Dispatcher, serial: int, seconds: float) -> None:
    fleet, deadline = dispatcher.fleet, time.monotonic() + seconds
    while fleet.weights_serial == serial:
        await fleet.refresh()
        workers = [member.report for member in fleet.members]
        for worker in workers:
            if worker.weights_error and worker.weights_error[0] == serial:
                raise RequestError(f"{worker.id} could not load it. {worker.weights_error[1]}", "folder", 503)
        for failure in fleet.start_failures if not workers else ():
            if failure.weights_serial == serial:
                raise RequestError(f"{failure.replica} could not load it. {failure.cause}", "folder", 503)
        if workers and all(worker.weights_serial == serial and worker.state != "loading" for worker in workers):
            return
        if time.monotonic() > deadline:
            raise RequestError(f"The answers under way and the load took over {seconds:g} s.", status=503)
        await asyncio.sleep(_POLL_SECONDS)
    raise RequestError("Other weights were asked for meanwhile.", status=409)
