"""Sends requests to workers and brings tokens back. They resume elsewhere if theirs dies, leaves or is too busy."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncGenerator, Callable, Iterator

from msgspec.structs import replace

from batonserve.errors import RequestError
from batonserve.messages import Cancel, Donor, Drain, Output, PauseMode, Record, Resume, WorkerReport
from batonserve.router.background_tasks import BackgroundTasks
from batonserve.router.dispatch.attempt import Attempt, Ending
from batonserve.router.dispatch.audit.auditor import Auditor
from batonserve.router.dispatch.connections import Dial
from batonserve.router.dispatch.fleet import Fleet
from batonserve.router.dispatch.ingress_state import IngressState
from batonserve.router.dispatch.migration import Migrator
from batonserve.router.dispatch.request_state import RequestState
from batonserve.router.dispatch.weights_binding import WeightsBinding
from batonserve.router.dispatch.worker_client import TICK_SECONDS
from batonserve.router.dispatch.worker_manager import WorkerManager
from batonserve.router.dispatch.worker_selector import WorkerSelector

WORKER_WAIT_SECONDS = 300.0
"""How long a request waits while no worker could take it, unless told otherwise. A large model loads in less."""
_log = logging.getLogger(__name__)


class Dispatcher:
    def __init__(
        self,
        fleet: Fleet,
        dial: Dial,
        max_waiting_time: float | None = None,
        tasks: BackgroundTasks | None = None,
        audit_share: float = 0.0,
    ) -> None:
        """Needs a running event loop. `tasks` are the whole ingress's."""
        self.fleet = fleet
        self.tasks = tasks or BackgroundTasks()
        self.state = IngressState()
        self.migrator = Migrator(fleet, self.state, self.tasks)
        self.workers = WorkerManager(fleet, dial, self.migrator, self.tasks)
        self._selector = WorkerSelector(fleet, max_waiting_time or WORKER_WAIT_SECONDS)
        self._auditor = Auditor(fleet, self.workers, self.state, self.tasks, audit_share)
        self._bindings = set[WeightsBinding]()

    def close(self) -> None:
        self.tasks.cancel()
        self.workers.close()

    @contextlib.contextmanager
    def bind_weights(self, binding: WeightsBinding | None = None) -> Iterator[WeightsBinding]:
        """For the answers of one reply. A change of the cluster's weights waits until the context has ended."""
        binding = binding or WeightsBinding()
        self._bindings.add(binding)
        try:
            yield binding
        finally:
            self._bindings.remove(binding)

    def older_answers(self) -> int:
        """The replies that are under way on other weights than new requests get."""
        return sum(
            binding.worker.weights_serial != self.fleet.weights_serial for binding in self._bindings if binding.worker
        )

    def interrupt_older_answers(self, mode: PauseMode) -> None:
        """Take those from their workers, unless they are waited for. One that slips through is caught next time."""
        interrupted = {binding for binding in self._bindings if binding.interrupt(self.fleet.weights_serial, mode)}
        if not interrupted:
            return
        for client in self.workers.clients.values():
            for attempt in list(client.attempts.values()):
                if attempt.request_state.binding in interrupted:
                    client.end(attempt, Ending.DROPPED)

    async def generate(
        self,
        record: Record,
        on_attempt: Callable[[Attempt], None] = lambda _: None,
        binding: WeightsBinding | None = None,
        sibling: WorkerReport | None = None,
    ) -> AsyncGenerator[list[Output], None]:
        """Yield tokens up to the one that finishes the request, adding them to `record`. Closing cancels the work.

        `sibling` is a worker that has just computed the prompt, for another of its answers.
        """
        with contextlib.ExitStack() as ending:
            binding = binding or ending.enter_context(self.bind_weights())
            request_state = RequestState(record, binding, self.state, sibling=sibling)
            sample = ending.enter_context(self._auditor.sampling(request_state))
            attempt = await self._selector.wait_for_worker(request_state)
            while True:
                with self._running(attempt):
                    on_attempt(attempt)
                    while outputs := await attempt.take():
                        self._release_predecessor(attempt)
                        if sample:
                            sample.add(attempt.worker, outputs)
                        failure = outputs[-1].error
                        tokens = outputs[:-1] if failure else outputs
                        if tokens:
                            binding.token_came(attempt.worker)
                            request_state.append(tokens)
                            yield tokens
                        if failure:
                            raise failure.as_error()
                if attempt.ending is Ending.FINISHED:
                    return
                attempt = await self._next_attempt(attempt)

    async def drain(self, worker: str, draining: bool) -> WorkerReport:
        """Have a worker give up its requests and take no more, or take some again. Returns once it has heard."""
        client = self.workers.connect(await self.workers.find(worker))
        if draining and not self.fleet.ready_workers() - {worker}:
            raise RequestError(f"{worker} is the last worker that takes requests.", status=409)
        for _ in range(int(client.report.patience_seconds / TICK_SECONDS)):
            client.send(Drain(draining))
            client.probe()
            await asyncio.sleep(TICK_SECONDS)
            takes_requests = client.report.state == "ready"
            if takes_requests != draining:
                return client.report
        raise RequestError(f"{worker} is still {client.report.state}: it is silent, or is being stopped.", status=503)

    @contextlib.contextmanager
    def _running(self, attempt: Attempt) -> Iterator[None]:
        """Start an attempt on its worker. If its reader fails or leaves, no worker goes on with the request."""
        binding = attempt.request_state.binding
        client = self.workers.connect(attempt.worker)
        client.start(attempt, _resume_message(attempt))
        binding.attempt_began(attempt.worker)
        try:
            yield
        except BaseException:
            client.end(attempt, Ending.DROPPED)
            if attempt.ending is Ending.MIGRATED:  # its successor will never start
                self._cancel_migrated(attempt)
            raise
        finally:
            self._release_predecessor(attempt)
            binding.attempt_ended()

    async def _next_attempt(self, ended: Attempt) -> Attempt:
        """Where an unfinished request resumes. Raises if it is given up."""
        request_state = ended.request_state
        match ended.ending:
            case Ending.MIGRATED:
                assert ended.successor, "an attempt migrates only once its successor has a place"
                return ended.successor
            case Ending.RECALLED:
                request_state.moves += 1
                return await self._selector.wait_for_worker(request_state, leaving=ended.recalled_from)
            case Ending.MISPREDICTED:
                request_state.record.prediction = ()
            case Ending.DIED:
                request_state.record_death(ended.on_trial)
            case Ending.REFUSED:
                _log.warning("%s refused a request", ended.worker.id)  # its reason may quote the request
                request_state.record_refusal(ended.worker.id, ended.refusal)
        return await self._selector.wait_for_worker(request_state)

    def _release_predecessor(self, attempt: Attempt) -> None:
        """Once an attempt has a token or has ended, it needs no KV from the one that it took over from."""
        if attempt.predecessor:
            self._cancel_migrated(attempt.predecessor)
            attempt.predecessor = None

    def _cancel_migrated(self, attempt: Attempt) -> None:
        """Its worker keeps it until someone comes for its KV, and perhaps nobody has."""
        client = self.workers.clients.get(attempt.worker.id)
        if client:
            client.send(Cancel(attempt.id))


def _resume_message(attempt: Attempt) -> Resume:
    record = attempt.request_state.record
    placement = attempt.placement
    prefill_address = placement.prefill.member.report.address if placement.prefill else None
    donor = placement.donor
    if attempt.predecessor:
        donor = Donor(attempt.predecessor.worker.address, len(record.tokens) - 1, attempt.predecessor.id)
    objectives = placement.objectives and replace(placement.objectives, used=attempt.request_state.seconds_waited())
    weights = attempt.worker.model_fingerprint
    return Resume(attempt.id, record, prefill_address, donor, weights, placement.shared, objectives)
