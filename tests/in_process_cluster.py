"""Real workers, channels and Redis under a real dispatcher, in one process so that a test can reach into a worker."""

import asyncio
import contextlib
import copy
import dataclasses
import threading
from concurrent.futures import Future

from sequences import fix_costs
from served import SECRET
from tiny import config_for, record

from batonserve.cluster.distributed.follower import run_follower
from batonserve.cluster.distributed.rendezvous import gather
from batonserve.cluster.distributed.tensor_parallel import TensorParallelGroup
from batonserve.cluster.worker.worker_loop import WorkerLoop
from batonserve.engine.builder import build_engine, load_kernels
from batonserve.engine.cache.layout import CacheLayout
from batonserve.router.background_tasks import BackgroundTasks
from batonserve.router.dispatch.connections import ZeroMqDialer
from batonserve.router.dispatch.dispatcher import Dispatcher
from batonserve.router.dispatch.fleet import Fleet
from batonserve.router.dispatch.placement import Policy
from batonserve.router.registry.redis_registry import RedisRegistry
from batonserve.scaling import Scaling
from batonserve.step_costs import StepCosts

QUICK = StepCosts((1, 1001), (0.001, 0.011), 0, 0)


def in_thread(work, *arguments):
    def run():
        try:
            result.set_result(work(*arguments))
        except Exception as error:  # noqa: BLE001
            result.set_exception(error)

    result = Future()
    threading.Thread(target=run, daemon=True).start()
    return result


def follower_thread(engine_config, invitation, pipelined=None):
    """A rank's lines and its Gloo group are real, and only its process is shared."""
    life = in_thread(run_follower, engine_config, invitation, "127.0.0.1", 0, pipelined)
    return lambda: repr(life.exception()) if life.done() else None


@contextlib.contextmanager
def tensor_parallel_engine(folder, **settings):
    """The first of two ranks. The other is a thread."""
    engine_config = config_for(folder, backend="torch", tensor_parallel_size=2, **settings)
    first = engine_config.for_rank("decode", 0)
    kernels = load_kernels(first)

    def spawn(invitation):
        return follower_thread(engine_config.for_rank("decode", invitation.rank), invitation, False)

    rank_group = TensorParallelGroup(gather(first, kernels.backend, "127.0.0.1", spawn))
    with contextlib.closing(rank_group):
        yield build_engine(first, kernels, pipelined=False, rank_group=rank_group)


class Cluster:
    def __init__(self, folder, url, ending):
        self.folder, self.url, self.ending, self.worker_loops = folder, url, ending, {}
        self.dispatcher = self.another_dispatcher()

    def another_dispatcher(self, audit_share=0):
        fleet = Fleet(RedisRegistry(self.url, "topic", 600), Policy(CacheLayout(16), 16, 0))
        tasks = BackgroundTasks()
        dispatcher = Dispatcher(fleet, ZeroMqDialer(SECRET.encode(), 60, tasks), tasks=tasks, audit_share=audit_share)
        dispatcher.state.scaling = Scaling(strict_pools=True)
        self.ending.callback(dispatcher.close)
        return dispatcher

    async def start(self, role, **settings):
        engine_config = config_for(self.folder, **{"cluster_secret": SECRET, "worker_timeout_seconds": 60} | settings)
        # Under Paddle a process can be in only one parallel group.
        if max(map(engine_config.settings.ranks, ("prefill", "decode"))) > 1:
            engine_config = dataclasses.replace(
                engine_config, settings=engine_config.settings.model_copy(update={"backend": "torch"})
            )
        if engine_config.dimensions.state_blocks:
            fleet = self.dispatcher.fleet
            fleet.policy = dataclasses.replace(fleet.policy, cache=engine_config.cache_layout)
        later = []

        def spawn(invitation):
            ours = engine_config.for_rank(role, invitation.rank)
            if engine_config.settings.data_parallel_size == 1:
                return follower_thread(ours, invitation)
            later.append(in_thread(WorkerLoop, ours, role, "127.0.0.1", 0, 0, invitation))
            return lambda: None

        first = await asyncio.to_thread(WorkerLoop, engine_config.for_rank(role, 0), role, "127.0.0.1", 0, 0, spawn)
        for worker_loop in [await asyncio.wrap_future(other) for other in later]:
            await self._enter(worker_loop)
        return await self._enter(first)

    async def _enter(self, worker_loop):
        fix_costs(worker_loop._worker._planner, QUICK)  # so that a busy host changes no placement and no step
        worker_loop._report = worker_loop._worker.report()
        await worker_loop.start(RedisRegistry(self.url, "topic", 600))
        self.ending.push_async_callback(worker_loop.stop)
        worker_loop._worker._imports._prompt_seconds = lambda start, end: 1e3  # so that borrowing pays on any machine
        self.worker_loops[worker_loop._worker] = worker_loop
        return worker_loop._worker

    async def answer(self, request):
        return [output async for batch in self.dispatcher.generate(copy.deepcopy(request)) for output in batch]

    async def interrupted(self, requests, lengths, **settings):
        """Answers that migrate at the first length and lose their worker at the second, and their last worker."""

        async def halting(length):
            worker = await self.start("decode", **settings)
            scheduler = worker.engine.scheduler
            schedule, most = scheduler.schedule, requests[0].params.max_tokens

            def halted():
                return any(len(s.tokens) + most - s.limit >= length for s in list(scheduler.running))

            scheduler.schedule = lambda *given: None if halted() else schedule(*given)
            return worker

        async def read(request, found):
            async for outputs in self.dispatcher.generate(request):
                found += outputs

        self.dispatcher.migrator.rebalance = lambda _: None  # or they would move while they are halted
        first, answers = await halting(lengths[0]), [[] for _ in requests]
        readers = asyncio.gather(*map(read, requests, answers))
        await until(lambda: max(map(len, answers)) == lengths[0])
        second = await halting(lengths[1])
        await self.dispatcher.drain(first.id, True)
        await until(lambda: max(map(len, answers)) == lengths[1])
        last = await self.start("decode", **settings)
        await self.dispatcher.fleet.refresh()
        second.engine.step = None  # which fails its loop: merely declared lost, it would answer pings and come back
        await readers
        assert second.report().migrated_requests and self.worker_loops[second]._failure
        return answers, last

    async def indexed(self, tokens, blocks):
        fleet = self.dispatcher.fleet
        await fleet.refresh()
        keys = await fleet._keys(record(tokens), fleet._weights)
        while max((m.cached_blocks for m in await fleet._shortlist(keys, 1)), default=0) < blocks:
            await asyncio.sleep(0.02)


async def until(condition):
    async with asyncio.timeout(120):
        while not (result := condition()):
            await asyncio.sleep(0.005)
    return result
