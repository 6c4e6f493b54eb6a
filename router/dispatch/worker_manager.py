"""Keeps an ingress connected to every worker, and acts on what each says and on its silence."""

import asyncio
import logging

from batonserve.errors import RequestError
from batonserve.messages import Inspect, Message, Pong, Purge, WorkerReport
from batonserve.router.background_tasks import BackgroundTasks
from batonserve.router.dispatch.attempt import Attempt
from batonserve.router.dispatch.connections import Dial
from batonserve.router.dispatch.fleet import Fleet
from batonserve.router.dispatch.migration import Cause, Migrator
from batonserve.router.dispatch.worker_client import TICK_SECONDS, WorkerClient
from batonserve.router.registry.interface import HEARTBEAT_SECONDS

_INSPECTION_SECONDS = 60
_log = logging.getLogger(__name__)


class WorkerManager:
    def __init__(self, fleet: Fleet, dial: Dial, migrator: Migrator, tasks: BackgroundTasks) -> None:
        """Needs a running event loop."""
        self.clients: dict[str, WorkerClient] = {}
        self._fleet = fleet
        self._dial = dial
        self._migrator = migrator
        tasks.start(self._beat())
        tasks.start(self._tick())

    def close(self) -> None:
        while self.clients:
            _, client = self.clients.popitem()
            client.close()

    def connect(self, worker: WorkerReport) -> WorkerClient:
        """An ingress has one connection to each worker, which the first call makes."""
        if worker.id not in self.clients:
            self.clients[worker.id] = WorkerClient(worker, self._dial, self)
        return self.clients[worker.id]

    async def find(self, worker: str) -> WorkerReport:
        await self._fleet.refresh()
        if worker not in self._fleet.known or worker in self._fleet.lost:
            raise RequestError(f"There is no worker {worker!r:.80}.", status=404, code="worker_not_found")
        return self._fleet.known[worker].report

    def tell(self, worker: WorkerReport, message: Message) -> None:
        """Its report tells whether it has heard."""
        self.connect(worker).send(message)

    async def inspect(self, worker: WorkerReport, folder: str, digest: str | None = None) -> str | None:
        """Why it could not load the weights there, which with a `digest` are an adapter's."""
        client = self.connect(worker)
        client.inspections.pop(folder, None)
        for _ in range(int(_INSPECTION_SECONDS / TICK_SECONDS)):
            client.send(Inspect(folder, digest))
            await asyncio.sleep(TICK_SECONDS)
            if folder in client.inspections or worker.id in self._fleet.lost:
                break
        return client.inspections.pop(folder, "It did not answer.")

    # What a connection tells

    def on_pong(self, client: WorkerClient, pong: Pong) -> None:
        self._fleet.hear(pong.report, pong.fingerprint)
        self._migrator.evacuate(client)

    def on_shed(self, client: WorkerClient, attempt: Attempt) -> None:
        self._migrator.migrate(client, attempt, Cause.LOAD)

    def on_lost(self, client: WorkerClient, cause: str) -> None:
        worker = client.report.id
        if worker not in self._fleet.lost and client.report.state == "ready":
            resuming = len(client.attempts)
            _log.warning("Lost %s, because %s. Requests that resume elsewhere: %d", worker, cause, resuming)
        self.clients.pop(worker).close()
        self._fleet.lose(worker)

    # Background loops

    async def _beat(self) -> None:
        """Idle workers are connected too, so that a death is noticed before a request is sent after it."""
        while True:
            await self._fleet.refresh()
            self._fleet.age()
            self._disconnect_departed()
            for member in self._fleet.known.values():
                self.connect(member.report)
            self._spread_cache_epoch()
            self._migrator.rebalance(self.clients)
            await asyncio.sleep(HEARTBEAT_SECONDS)

    def _spread_cache_epoch(self) -> None:
        """To workers that have missed a purge, or have started since. Until then they share no KV with the rest."""
        epoch = self._fleet.cache_epoch
        for report in self._fleet.reports:
            if report.cache_epoch < epoch:
                self.tell(report, Purge(epoch))

    def _disconnect_departed(self) -> None:
        for worker, client in list(self.clients.items()):
            if worker not in self._fleet.known and not client.attempts:
                self.clients.pop(worker).close()

    async def _tick(self) -> None:
        while True:
            await asyncio.sleep(TICK_SECONDS)
            for worker, client in list(self.clients.items()):
                client.tick(needs_report=not self._fleet.is_listed(worker))
