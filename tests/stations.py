"""Real workers, channels and Redis under a real dispatcher, in one process so that a test can reach into a worker."""

import asyncio
import copy

from served import SECRET
from tiny import plan_for, record

from batonserve.cluster.station import Station
from batonserve.router.dispatch import Dispatcher
from batonserve.router.fleet import Fleet
from batonserve.router.lines import Exchange
from batonserve.router.placement import Policy
from batonserve.router.redis_registry import RedisRegistry


class Cluster:
    def __init__(self, folder, url, ending):
        self.folder, self.url, self.ending, self.stations = folder, url, ending, {}
        self.dispatcher = self.another_dispatcher()

    def another_dispatcher(self):
        fleet = Fleet(RedisRegistry(self.url, "topic", 600), Policy(16, 16, 0))
        dispatcher = Dispatcher(fleet, Exchange(SECRET.encode(), 60))
        self.ending.callback(dispatcher.close)
        return dispatcher

    async def start(self, role, **settings):
        plan = plan_for(self.folder, **{"cluster_secret": SECRET, "worker_timeout_seconds": 60} | settings)
        station = await asyncio.to_thread(Station, plan, role, "127.0.0.1", 0)
        await station.start(RedisRegistry(self.url, "topic", 600))
        self.ending.push_async_callback(station.stop)
        station._worker._imports._token_seconds = 10.0  # so that borrowing beats computing on any machine
        self.stations[station._worker] = station
        return station._worker

    async def answer(self, request):
        return [output async for batch in self.dispatcher.generate(copy.deepcopy(request)) for output in batch]

    async def indexed(self, tokens, blocks):
        fleet = self.dispatcher.fleet
        await fleet.refresh()
        keys = fleet._keys(record(tokens), fleet._weights)
        while max((m.cached_blocks for m in await fleet.registry.shortlist(keys, 1)), default=0) < blocks:
            await asyncio.sleep(0.02)


async def until(condition):
    async with asyncio.timeout(120):
        while not (result := condition()):
            await asyncio.sleep(0.005)
    return result
