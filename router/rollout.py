"""An operator's change of a cluster's weights: check, pause, let answers end, load, and go on.

The goal names the weights that are wanted. While no worker has them, new requests wait. The leading ingress has workers
load them once no ingress has an answer on others, and does the same for any worker that starts later.
"""

import asyncio
import time
from collections.abc import Iterable

from batonserve.errors import RequestError
from batonserve.messages import Reload, WorkerReport
from batonserve.router.dispatch import Dispatcher
from batonserve.router.readings import IngressReport

_POLL_SECONDS = 0.1


def lead(
    dispatcher: Dispatcher, wanted: Reload, workers: Iterable[WorkerReport], ingresses: list[IngressReport]
) -> None:
    if all(ingress.weights_serial == wanted.serial and not ingress.older_answers for ingress in ingresses):
        for worker in workers:
            if worker.weights_serial != wanted.serial or worker.state == "loading":
                dispatcher.tell(worker, wanted)


async def inspect(dispatcher: Dispatcher, folder: str, digest: str | None = None) -> None:
    """Raise unless every worker could load this folder. It holds up no request."""
    await dispatcher.fleet.refresh()
    if not (workers := [member.report for member in dispatcher.fleet.members]):
        raise RequestError("There is no worker to check the folder.", status=503)
    verdicts = await asyncio.gather(*(dispatcher.inspect(worker, folder, digest) for worker in workers))
    for worker, error in zip(workers, verdicts, strict=True):
        if error:
            raise RequestError(
                f"{worker.id} cannot load it, so nothing has changed. {error}", "lora_path" if digest else "folder"
            )


async def await_loaded(dispatcher: Dispatcher, serial: int, seconds: float) -> None:
    fleet, deadline = dispatcher.fleet, time.monotonic() + seconds
    while fleet.weights_serial == serial:
        await fleet.refresh()
        workers = [member.report for member in fleet.members]
        for worker in workers:
            if worker.weights_error and worker.weights_error[0] == serial:
                raise RequestError(f"{worker.id} could not load it. {worker.weights_error[1]}", "folder", 503)
        if workers and all(worker.weights_serial == serial and worker.state != "loading" for worker in workers):
            return
        if time.monotonic() > deadline:
            raise RequestError(f"The answers under way and the load took over {seconds:g} s.", status=503)
        await asyncio.sleep(_POLL_SECONDS)
    raise RequestError("Other weights were asked for meanwhile.", status=409)
