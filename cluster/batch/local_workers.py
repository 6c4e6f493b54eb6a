"""Starts and watches a local batch's workers. Each rank is a process, so that no tokenizer holds up a step."""

import asyncio
import contextlib
import os
import socket
from collections.abc import Iterator

from batonserve.children import start_module
from batonserve.cluster.batch.rank_messages import Failed, Invite, Link, Publish, RankStart
from batonserve.cluster.local.processes import describe_exit, die_with_parent
from batonserve.cluster.serve.cards import Slot, assign_cards
from batonserve.engine.config import EngineConfig
from batonserve.errors import BatonError
from batonserve.messages import ROLES, Role
from batonserve.router.registry.memory_registry import MemoryRegistry
from batonserve.router.text.request_body import Json

_MODULE = "batonserve.cluster.batch.rank_process"
_EXIT_SECONDS = 10


class LocalWorkers:
    def __init__(self, engine_config: EngineConfig, registry: MemoryRegistry, tasks: asyncio.TaskGroup) -> None:
        """If a rank ends, one of the `tasks` raises the cause. Cancelling them kills the ranks."""
        settings = engine_config.settings
        self._engine_config = engine_config
        self._registry = registry
        self._tasks = tasks
        self._roles = [role for role in ROLES for _ in range(settings.replicas[role])]
        self.count = len(self._roles) * settings.data_parallel_size
        """Those that report, and take requests."""
        self._watchers: list[asyncio.Task[None]] = []

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        for role, slot in zip(self._roles, self._slots(), strict=True):
            self._start(role, slot, 0, None)
        try:
            yield
        finally:
            for watcher in self._watchers:
                watcher.cancel()

    def _slots(self) -> tuple[Slot, ...]:
        """On the CPU, each is empty."""
        gpus = self._engine_config.gpus
        if not gpus:
            return ((),) * len(self._roles)
        cards = (os.environ.get("CUDA_VISIBLE_DEVICES") or ",".join(map(str, range(gpus)))).split(",")[:gpus]
        return assign_cards([self._engine_config.settings.ranks(role) for role in self._roles], cards)

    def _start(self, role: Role, slot: Slot, rank: int, invitation: Json | None) -> None:
        share = slot[rank].fraction if slot else 1.0
        start = RankStart(self._settings(), self._engine_config.gpus, role, rank, share, invitation)
        self._watchers.append(self._tasks.create_task(self._watch(start, slot)))

    def _settings(self) -> Json:
        """With the commit that this process has found, and no secret but the cluster's."""
        settings, source = self._engine_config.settings, self._engine_config.source
        given = settings.model_dump(exclude_unset=True, exclude={"api_key", "admin_key"})
        return given | {"model": source.origin, "revision": source.commit, "cluster_secret": settings.secret.decode()}

    async def _watch(self, start: RankStart, slot: Slot) -> None:
        environment = {"GOMP_SPINCOUNT": os.environ.get("GOMP_SPINCOUNT", "10000")}  # idle threads must soon sleep
        if slot:
            environment["CUDA_VISIBLE_DEVICES"] = slot[start.rank].card.strip()
        ours, theirs = socket.socketpair()
        with theirs:  # in a session of its own, it gets no Ctrl-C
            process = start_module(
                _MODULE, env=environment, stdin=theirs, start_new_session=True, preexec_fn=die_with_parent
            )
        try:
            with contextlib.suppress(EOFError, ConnectionError), contextlib.closing(await Link.over(ours)) as link:
                await self._serve(link, start, slot)
            status = await asyncio.to_thread(process.wait, _EXIT_SECONDS)
            raise BatonError(f"A worker {describe_exit(status)}. The same command resumes.")
        finally:
            process.kill()
            process.wait()

    async def _serve(self, link: Link, start: RankStart, slot: Slot) -> None:
        await link.send(start)
        while True:
            match await link.receive(Publish | Invite | Failed):
                case Publish(report, arrivals, changes):
                    await link.send(await self._registry.publish(report, arrivals, changes))
                case Invite(rank, invitation):
                    self._start(start.role, slot, rank, invitation)
                case Failed(cause):
                    raise BatonError(cause)
