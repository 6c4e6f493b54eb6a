"""Before a change: every worker gets the new weights, or an adapter, and checks them. No request waits for this."""

import asyncio
import secrets
import time
from collections.abc import Callable
from typing import NamedTuple

from msgspec.structs import replace

from batonserve.errors import RequestError
from batonserve.messages import CheckWeights, ReceiveWeights, Reload, WeightsSender, WorkerReport
from batonserve.router.dispatch.dispatcher import Dispatcher

POLL_SECONDS = 0.05
_LEAST_CHECK_SECONDS = 60


class Passed(NamedTuple):
    worker: WorkerReport
    """As it reported itself then."""
    digest: str


Question = CheckWeights | ReceiveWeights
Ask = Callable[[WorkerReport, dict[str, Passed]], Question | None]
"""What to ask a worker, given those that have passed. None if its turn has not come."""


async def inspect(dispatcher: Dispatcher, folder: str, digest: str) -> None:
    """Raise unless every worker could load this adapter."""
    workers = await _workers(dispatcher, "the folder")
    errors = await asyncio.gather(*(dispatcher.workers.inspect(worker, folder, digest) for worker in workers))
    for worker, error in zip(workers, errors, strict=True):
        if error:
            raise RequestError(f"{worker.id} cannot load it, so nothing has changed. {error}", "lora_path")


async def check_folder(dispatcher: Dispatcher, folder: str | None, seconds: float) -> Reload:
    """Raise unless every worker could load this folder, and finds the same weights there.

    Gives the order that names them, but for its serial.
    """
    workers = await _workers(dispatcher, "the folder" if folder else None)
    question = CheckWeights(secrets.token_hex(8), folder)
    passed = await _gather(dispatcher, workers, lambda *_: question, max(seconds, _LEAST_CHECK_SECONDS), "folder")
    if not folder:
        return Reload()
    first, digest = passed[workers[0].id]
    for worker, found in passed.values():
        if found != digest:
            message = f"{worker.id} and {first.id} find different weights in {folder}, so nothing has changed."
            raise RequestError(f"{message} Give every node the same files, and let any writer finish.", "folder")
    return Reload(folder=folder, digest=digest, starts=_starts(workers))


async def spread_push(
    dispatcher: Dispatcher, trainer: WeightsSender, secret: bytes, wanted: Reload, seconds: float
) -> Reload:
    """The same for a trainer's weights, which are to replace those that are `wanted` now."""
    workers = await _workers(dispatcher, "the weights")
    first = min(workers, key=lambda worker: (worker.is_faulty, worker.state in ("draining", "drained")))
    relay = _Relay(first, ReceiveWeights(secrets.token_hex(8), trainer, seconds, wanted.digest, secret))
    passed = await _gather(dispatcher, workers, relay.ask, seconds, "weights")
    return Reload(digest=passed[first.id].digest, starts=_starts(workers), pushed=True)


class _Relay:
    """One worker reads from the trainer. Each that has the weights sends them to one more host at a time.

    So the hosts that have them double each round. The other workers of a host open its copy.
    """

    def __init__(self, first: WorkerReport, from_trainer: ReceiveWeights) -> None:
        self._from_trainer = from_trainer
        self._questions = {first.id: from_trainer}
        self._hosts = {first.host}  # that have the weights, or are getting them
        self._receivers: dict[str, str] = {}  # the latest of each sender

    def ask(self, worker: WorkerReport, passed: dict[str, Passed]) -> ReceiveWeights | None:
        if worker.id not in self._questions and (holder := self._choose_holder(worker, passed)):
            digest = passed[holder.id].digest
            if digest not in holder.weights_held:
                raise RequestError("Another push has taken the place of this one, so nothing has changed.", status=409)
            sender = holder.weights_held[digest]
            self._questions[worker.id] = replace(self._from_trainer, sender=sender, secret=None, digest=digest)
        return self._questions.get(worker.id)

    def _choose_holder(self, worker: WorkerReport, passed: dict[str, Passed]) -> WorkerReport | None:
        holders = [each.worker for each in passed.values()]
        if worker.host in self._hosts:
            return next((holder for holder in holders if holder.host == worker.host), None)
        for holder in holders:
            if self._receivers.get(holder.id, holder.id) in passed:
                self._receivers[holder.id] = worker.id
                self._hosts.add(worker.host)
                return holder
        return None


async def _workers(dispatcher: Dispatcher, needed_for: str | None) -> list[WorkerReport]:
    await dispatcher.fleet.refresh()
    if needed_for and not dispatcher.fleet.reports:
        raise RequestError(f"There is no worker to check {needed_for}.", status=503)
    return dispatcher.fleet.reports


async def _gather(
    dispatcher: Dispatcher, workers: list[WorkerReport], ask: Ask, seconds: float, param: str
) -> dict[str, Passed]:
    """Raises at the first objection."""
    deadline = time.monotonic() + seconds
    passed: dict[str, Passed] = {}
    while waiting := [worker for worker in workers if worker.id not in passed]:
        questions = {worker.id: ask(worker, passed) for worker in waiting}
        for worker in waiting:
            if question := questions[worker.id]:
                dispatcher.workers.tell(worker, question)
        await asyncio.sleep(POLL_SECONDS)
        await dispatcher.fleet.refresh()
        latest = {report.id: report for report in dispatcher.fleet.reports}
        for name, question in questions.items():
            check = latest[name].weights_checks.get(question.ticket) if question and name in latest else None
            if check:
                if not check.digest:
                    raise RequestError(f"{name} cannot load it, so nothing has changed. {check.error}", param)
                passed[name] = Passed(latest[name], check.digest)
            elif name not in latest or time.monotonic() > deadline:
                raise RequestError(f"{name} did not finish checking it, so nothing has changed.", param, 503)
    return passed


def _starts(workers: list[WorkerReport]) -> tuple[str, ...]:
    return tuple(sorted({worker.start_digest for worker in workers}))
