"""Real dispatchers, workers and registry on a clock and a network that a seed controls."""

import asyncio
import itertools
import random
import zlib
from types import SimpleNamespace

from sequences import random_layers
from sim_device import CONTEXT, Device, Reads, engine_over

from batonserve import messages
from batonserve.cluster.worker.worker import Worker
from batonserve.engine.cache.layout import CacheLayout
from batonserve.engine.probe import Probe
from batonserve.router.dispatch.dispatcher import Dispatcher
from batonserve.router.dispatch.fleet import Fleet
from batonserve.router.dispatch.placement import Policy
from batonserve.router.registry.interface import HEARTBEAT_SECONDS, RegistryError
from batonserve.router.registry.memory_registry import MemoryRegistry
from batonserve.router.registry.prefix_index import PrefixFeed
from batonserve.scaling import Scaling
from batonserve.settings import Settings

TIMEOUT = 2.0
SETTINGS = Settings(
    model="none", worker_timeout_seconds=TIMEOUT, drain_timeout_seconds=1, kv_lease_seconds=1, handoff_timeout_seconds=2
)


class VirtualLoop(asyncio.BaseEventLoop):
    """Where another loop would sleep, its clock jumps."""

    def __init__(self):
        super().__init__()
        self._now, self._selector = 0.0, self

    def time(self):
        return self._now

    def select(self, timeout):
        self._now += timeout
        assert self._now < 600, "something waits for ever"

    def _process_events(self, _):
        pass


class Connection:
    """Between one that has `hear(peer, message)` and `lose(peer)`, and the node at an address."""

    def __init__(self, world, address, hear, lose, owner):
        self.world, self.node, self.owner, self.open = world, world.nodes[address], owner, True
        self.name, self._hear, self._lose = f"peer-{next(world.serials)}", hear, lose
        self.node.inbound[self.name] = self
        world.connections[self] = None
        if self.node.dead:
            world.loop.call_later(0.001, self.cut)

    def send(self, message):
        self.world.carry(message, lambda copy: self.node.hear(self.name, copy))

    def reply(self, message):
        self.world.carry(message, lambda copy: self.open and self._hear(copy))

    def cut(self):
        if self.open:
            self.close()
            self._lose()

    def close(self):
        self.open = False
        self.world.connections.pop(self, None)
        if self.node.inbound.pop(self.name, None):
            self.node.lose(self.name)


PROBE = Probe("n", True, 1.0, {1: 0.001})


class Node:
    """What a worker loop does for its worker."""

    def __init__(self, world, role, weights, roomy=False, blocks=None):
        """A `roomy` one has a large pool, and caches prefixes. So does one of so many `blocks`, with ample steps."""
        pick, self.world = world.random, world
        self.name, self.role = f"{role}-{next(world.serials)}", role
        rows, seats = (world.context, 16) if blocks else (pick.choice([4, 16, 64]), pick.choice([2, 4]))
        layout = world.layout(2 * rows)
        contexts = 20 if roomy else pick.choice([1, 1, 2, 4])
        self.device = Device(weights, world.layers, layout, blocks or contexts * layout.most_blocks(world.context))
        caching = roomy or blocks or world.chance(0.8)
        engine = engine_over(self.device, rows, seats, caching, world.chance(0.7), world.context)
        engine_config = SimpleNamespace(settings=SETTINGS, dimensions=SimpleNamespace(max_rows=rows, max_seqs=seats))
        engine_config.min_remote_tokens, engine_config.ranks, engine_config.rank = 4, 1, 0
        engine_config.chosen_weights = messages.Reload()
        engine_config.start_digest = str(weights)
        reads = Reads(world, self.name, self.device)
        self.step_seconds, self.outbox = 0.0, []
        self.device.on_step = self._stepped
        self.worker = Worker(engine_config, role, engine, PROBE, reads, self.name, self.post, self.wake)
        self.inbound, self.outbound, self.mail, self.departed, self.feed = {}, {}, [], [], PrefixFeed()
        self.dead = self.stopping = False
        self.frozen_until, self.skew, self._timer, self._published = 0.0, pick.choice([0, 3600]), None, -1.0
        world.nodes[self.name] = self
        self.wake()

    def clock(self):
        return self.world.loop.time() + self.step_seconds + self.skew

    def _stepped(self, step):
        """The step is computed at once, but its time passes before anybody hears of it."""
        self.step_seconds += self.world.step_seconds(step)

    def post(self, peer, message):
        if self.step_seconds:
            self.outbox.append((peer, message))
        elif peer in self.world.nodes:
            if peer not in self.outbound:
                hear, lose = lambda reply: self.hear(peer, reply), lambda: self.lose(peer)
                self.outbound[peer] = Connection(self.world, peer, hear, lose, self)
            self.outbound[peer].send(message)
        elif peer in self.inbound:
            self.inbound[peer].reply(message)
        else:
            self.departed.append(peer)

    def hear(self, peer, message):
        self.mail.append((peer, message))
        self.wake()

    def lose(self, peer):
        self.outbound.pop(peer, None)
        self.departed.append(peer)
        self.wake()

    def wake(self, after=0.0):
        when = max(self.world.loop.time() + after, self.frozen_until)
        if not self.dead and not (self._timer and self._timer.when() <= when):
            if self._timer:
                self._timer.cancel()
            self._timer = self.world.loop.call_at(when, self._turn)

    def die(self):
        self.dead = True
        for connection in [*self.inbound.values(), *self.outbound.values()]:
            self.world.loop.call_later(self.world.random.uniform(0, 0.05), connection.cut)

    def _turn(self):
        world, worker, self._timer = self.world, self.worker, None
        if self.dead or world.loop.time() < self.frozen_until - 1e-6:
            return self.wake()
        outbox, self.outbox = self.outbox, []
        for peer, message in outbox:
            self.post(peer, message)
        if world.loop.time() - self._published > 0.05:
            self._publish()
        mail, self.mail = self.mail, []
        for peer, message in mail:
            worker.receive(peer, message, self.clock())
        if self.stopping:
            worker.drain(self.clock(), for_good=True)
        busy = worker.step(self.clock)
        while self.departed:
            worker.abandon(self.departed.pop())
            busy = True
        seconds, self.step_seconds = self.step_seconds, 0.0
        if not busy:
            self._publish()
        if world.poisoned(worker) or (self.stopping and worker.state == "drained"):
            return world.replace(self)
        if busy:  # nothing is heard during a step
            self.frozen_until = world.loop.time() + max(seconds, 1e-4)
        self.wake(0 if busy else min(max((worker.deadline or 1e9) - self.clock(), 1e-3), HEARTBEAT_SECONDS))

    def _publish(self):
        worker, registry, self._published = self.worker, self.world.registry, self.world.loop.time()
        self.feed.note(worker.engine.cache.take_changes())
        if not registry.publish_now(worker.report(), worker.take_arrivals(), self.feed.take()):
            self.feed.restart()


class Redis:
    """The in-memory registry, at a distance. It can be away, and come back empty."""

    kind = "memory"

    def __init__(self, world):
        self.world, self.away_until = world, 0.0
        self.restart()

    def restart(self):
        self.store = MemoryRegistry(4, self.world.loop.time)

    def publish_now(self, *arguments):
        try:
            return self.world.loop.time() >= self.away_until and self.store.publish(*arguments).send(None)
        except StopIteration as done:
            return done.value

    def __getattr__(self, operation):
        async def call(*arguments):
            await asyncio.sleep(0.001)
            if self.world.loop.time() < self.away_until:
                await asyncio.sleep(0.5)
                raise RegistryError("away")
            return await getattr(self.store, operation)(*arguments)

        return call


class World:
    def __init__(self, seed, recurrent=False, context=CONTEXT):
        self.context, self.seconds_a_byte = context, 0.0
        self.random, self.loop = (pick := random.Random(seed)), VirtualLoop()
        self.block_size = pick.choice([2, 4, 8])
        self.layers = random_layers(random.Random(f"layers {seed}"), context, recurrent)
        self.state_blocks = pick.randint(1, 3) if recurrent else 0
        self.loss, self.lateness, self.repetition = (pick.choice([0, 0.02, 0.15]) for _ in range(3))
        self.serials, self.nodes, self.connections, self.registry = itertools.count(), {}, {}, Redis(self)
        self.poisoned, self.deaths, self.trace = lambda _: False, 0, 0

    def run(self, scenario):
        """An exception in any callback or task ends it."""
        problems = []
        self.loop.set_exception_handler(lambda loop, context: problems.append(context) or loop.stop())
        try:
            return self.loop.run_until_complete(scenario)
        except RuntimeError:
            raise problems[0].get("exception") or AssertionError(problems[0]) from None
        finally:
            for task in (tasks := asyncio.all_tasks(self.loop)):
                task.cancel()
            if tasks:
                self.loop.run_until_complete(asyncio.wait(tasks))
            self.loop.close()

    def layout(self, lookahead):
        return CacheLayout.of(self.layers, self.block_size, self.context, lookahead, self.state_blocks)

    def step_seconds(self, _step):
        return self.random.uniform(0.005, 0.03)

    def chance(self, probability):
        return self.random.random() < probability

    def delay(self):
        return self.random.uniform(0, self.random.choice([0.05, 0.05, 3])) if self.chance(self.lateness) else 0.001

    def carry(self, message, deliver):
        data = messages.encode(message)
        self.trace = zlib.crc32(f"{self.loop.time()} {type(message).__name__}".encode(), self.trace)
        if not self.chance(self.loss):
            self.loop.call_later(self.delay() + 1e-9 * next(self.serials), deliver, messages.decode(data))
        if self.chance(self.repetition):
            self.loop.call_later(self.random.expovariate(self.random.choice([100, 1])), deliver, messages.decode(data))

    def ingress(self, **options):
        def dial(address, hear, lose):
            return Connection(self, address, hear, lose, dispatcher)

        dispatcher = Dispatcher(Fleet(self.registry, Policy(self.layout(0), 4, 20)), dial, **options)
        dispatcher.state.scaling = Scaling(strict_pools=True)
        return dispatcher

    def living(self):
        return [node for node in self.nodes.values() if not node.dead]

    def replace(self, node):
        node.die()
        self.deaths += not node.stopping
        self.loop.call_later(self.random.uniform(0.2, 2), Node, self, node.role, node.device.weights)

    def clean(self):
        reports = [node.worker.report() for node in self.living()]
        return not any(
            r.blocks_held or r.running or r.waiting or r.load_score or r.state == "draining" for r in reports
        )
