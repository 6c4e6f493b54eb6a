"""Keeps a worker running: its loop on a thread of its own, and its reports flowing to the registry."""

import asyncio
import contextlib
import gc
import logging
import threading
import time
from collections.abc import Callable
from functools import partial

import psutil

from batonserve.cluster.distributed.data_parallel import DataParallelGroup
from batonserve.cluster.distributed.rendezvous import Invitation, Spawn, attend, gather
from batonserve.cluster.distributed.tensor_parallel import TensorParallelGroup
from batonserve.cluster.worker.channel import Channel, Doorbell
from batonserve.cluster.worker.kv_pool import open_endpoint
from batonserve.cluster.worker.worker import Worker
from batonserve.engine.builder import OpenModel, build_engine, open_model
from batonserve.engine.config import EngineConfig
from batonserve.engine.core import Activity
from batonserve.engine.probe import probe
from batonserve.engine.rank_group import RankGroup
from batonserve.errors import RequestError
from batonserve.kernels.backend import Backend
from batonserve.kernels.releasable import Releasable
from batonserve.kernels.tensor import Tensor
from batonserve.kvtransfer import Endpoint, PoolLayout
from batonserve.kvtransfer.sharded import ShardedEndpoint
from batonserve.messages import Assign, Grain, Role, WorkerReport
from batonserve.router.registry.interface import HEARTBEAT_SECONDS, Registry, RegistryError
from batonserve.router.registry.prefix_index import PrefixFeed

_REPORT_SECONDS = 0.05
_log = logging.getLogger(__name__)


class WorkerLoop:
    def __init__(
        self,
        engine_config: EngineConfig,
        role: Role,
        host: str,
        card_share: float,
        port: int = 0,
        other_ranks: Spawn | Invitation | None = None,
        model: OpenModel | None = None,
    ) -> None:
        """It loads the model. Port 0 is any. `other_ranks` starts the later ranks, or invites it as one."""
        model = model or open_model(engine_config)
        kernels = model.kernels
        secret = engine_config.settings.secret
        opened: list[Endpoint] = []
        bell = Doorbell()
        self._rank_group = rank_group = _join_ranks(engine_config, kernels.backend, host, other_ranks, bell.ring)

        def allocate(layout: PoolLayout, releasable: Releasable | None) -> Tensor:
            opened.append(open_endpoint(engine_config, layout, releasable, kernels.backend, host, role))
            return opened[0].pool.blocks

        report = partial(_log.info, "%s: %s", role)
        engine = build_engine(engine_config, kernels, allocate, card_share, None, report, rank_group, model, bell.ring)
        others = rank_group.readers() if isinstance(rank_group, TensorParallelGroup) else []
        grain = engine_config.grain
        self._endpoint = opened[0] if grain == Grain() else ShardedEndpoint(opened[0], others, grain)
        if not engine_config.settings.skip_tokenizer_init:
            with contextlib.suppress(RequestError):  # the ingress says so to each request that has a grammar
                engine.grammars.load()
        found = probe(engine)
        self._channel = channel = Channel(host, secret, engine_config.settings.worker_timeout_seconds, port, bell)
        start_seconds = time.time() - psutil.Process().create_time()
        self._worker = Worker(
            engine_config,
            role,
            engine,
            found,
            self._endpoint,
            channel.address,
            channel.post,
            channel.wake,
            start_seconds,
        )
        if not found.exact:
            _log.warning("Prefill and decode give different bits on this device, so answers are not exact.")
        self._engine_config = engine_config
        self._report: WorkerReport = self._worker.report()
        self._arrivals: list[str] = []
        self._feed = PrefixFeed()
        self._changed = asyncio.Event()
        self._stopping = False
        self._failure: BaseException | None = None
        gc.collect()
        gc.freeze()  # a full collection that walked the libraries' objects would stall a step

    async def start(self, registry: Registry) -> None:
        self._registry = registry
        with contextlib.suppress(RegistryError):  # it joins when the registry is back
            await registry.publish(self._report, [])
        self._last_turn = time.monotonic()
        self._thread = threading.Thread(target=self._run, args=[asyncio.get_running_loop()], name="engine", daemon=True)
        self._thread.start()
        self._publisher = asyncio.create_task(self._publish())
        tokens = self._engine_config.tokens_in(self._report.blocks_total)
        graphs = self._worker.engine.rank.graphs
        kernels = self._worker.engine.kernels.name
        _log.info("%s: ready, %s kernels, %d graphs, KV cache of %d tokens", self._report.id, kernels, graphs, tokens)

    async def stop(self) -> None:
        """Drain, and then leave."""
        self._stopping = True
        self._channel.wake()
        await self.ended()

    async def ended(self) -> None:
        """Wait until its loop has stopped or failed, and then leave."""
        await asyncio.to_thread(self._thread.join)
        self._publisher.cancel()
        with contextlib.suppress(RegistryError):
            await self._registry.withdraw(self._report.id)
        self._endpoint.close()
        self._worker.close()

    def check_health(self) -> None:
        """Healthy means that the loop turns, not that the process exists."""
        if self._failure:
            raise RuntimeError("The engine failed.") from self._failure
        if self._publisher.done() and not self._publisher.cancelled():
            raise RuntimeError("The reports to the registry have stopped.") from self._publisher.exception()
        if time.monotonic() - self._last_turn > self._worker.patience + HEARTBEAT_SECONDS:
            raise RuntimeError(f"The engine has been in one step for over {self._worker.patience:.3g} s.")

    def _run(self, loop: asyncio.AbstractEventLoop) -> None:
        busy = False
        reported = 0.0
        try:
            while not self._may_leave():
                self._last_turn = now = time.monotonic()
                self._receive(0 if busy else self._rest(now))
                busy = self._step()
                if not busy or now - reported > _REPORT_SECONDS:
                    reported = now
                    news = self._worker.report(), self._worker.take_arrivals(), self._worker.engine.cache.take_changes()
                    loop.call_soon_threadsafe(self._take_report, *news)
        except Exception as error:  # noqa: BLE001 - `check_health` raises it, and Serve replaces the replica
            _log.exception("The engine failed")
            self._failure = error
        finally:
            self._channel.close()  # which tells the ingresses at once
            self._worker.engine.close()

    def _may_leave(self) -> bool:
        if not (self._stopping and self._worker.state == "drained"):
            return False
        return not isinstance(self._rank_group, DataParallelGroup) or self._rank_group.may_leave()

    def _rest(self, now: float) -> float:
        """How long the loop may wait for a message."""
        deadline = self._worker.deadline
        return HEARTBEAT_SECONDS if deadline is None else min(max(deadline - now, 0), HEARTBEAT_SECONDS)

    def _receive(self, timeout: float) -> None:
        worker = self._worker
        for sender, message in self._channel.receive(timeout):
            worker.receive(sender, message, time.monotonic())
        self._rank_group.check()
        if isinstance(self._rank_group, DataParallelGroup):  # whose ranks share one role, and stop together
            role, stopping = self._rank_group.heed(worker.role, self._stopping)
            self._stopping |= stopping
            if role != worker.role:
                worker.receive("", Assign(role), time.monotonic())
        if self._stopping:
            worker.drain(time.monotonic(), for_good=True)

    def _step(self) -> bool:
        """False if nothing more can happen before a message or a deadline."""
        worker = self._worker
        busy = worker.step(time.monotonic)
        awaited = isinstance(self._rank_group, DataParallelGroup) and self._rank_group.awaited
        if awaited and worker.engine.activity is not Activity.STEPPING:
            worker.engine.runner.idle()
        while self._channel.departed:
            worker.abandon(self._channel.departed.pop())
            busy = True
        return busy

    def _take_report(self, report: WorkerReport, arrivals: list[str], cache_changes: dict[bytes, bool]) -> None:
        self._feed.note(cache_changes)
        if arrivals or self._feed.behind or report != self._report:
            self._report = report
            self._arrivals += arrivals
            self._changed.set()

    async def _publish(self) -> None:
        while True:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(HEARTBEAT_SECONDS):
                    await self._changed.wait()
            self._changed.clear()
            arrivals, self._arrivals = self._arrivals, []
            try:
                if self._failure:
                    await self._registry.withdraw(self._report.id)
                    continue
                if not await self._registry.publish(self._report, arrivals, self._feed.take()):
                    self._feed.restart()
            except RegistryError:  # the ingresses log that, and the next report replaces this one
                self._feed.restart()
                await asyncio.sleep(HEARTBEAT_SECONDS / 4)
            if self._feed.behind:
                self._changed.set()


def _join_ranks(
    engine_config: EngineConfig,
    backend: Backend,
    host: str,
    other_ranks: Spawn | Invitation | None,
    wake: Callable[[], None],
) -> RankGroup:
    if other_ranks is None or engine_config.ranks == 1:
        return RankGroup()
    if isinstance(other_ranks, Invitation):
        rendezvous = attend(engine_config, backend, host, other_ranks)
    else:
        rendezvous = gather(engine_config, backend, host, other_ranks)
    if engine_config.settings.data_parallel_size > 1:
        return DataParallelGroup(rendezvous, engine_config.rank, wake)
    return TensorParallelGroup(rendezvous, wake)
