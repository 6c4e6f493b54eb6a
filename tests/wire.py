"""Real workers and real transports in one process, with a network and a clock that the test controls."""

import functools
import weakref
from collections import defaultdict, deque
from concurrent.futures import Future, wait

from tiny import config_for, essence

from batonserve import messages
from batonserve.cluster.worker.kv_pool import make_pool, transfer_options
from batonserve.cluster.worker.worker import Worker
from batonserve.engine.builder import build_engine, load_kernels
from batonserve.engine.probe import probe
from batonserve.kvtransfer import Endpoint


class SlowLink(Endpoint):
    """While `stalled`, reads neither copy nor end."""

    stalled = False

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.reads, self.asked = deque(), []

    def read(self, peer, pairs, layers):
        self.reads.append((peer, list(pairs), layers, future := Future()))
        self.asked.append((len(self.reads[-1][1]), layers))
        self.flow()
        return future

    def flow(self):
        while self.reads and not self.stalled:
            peer, pairs, layers, future = self.reads.popleft()
            read = super().read(peer, pairs, layers)
            future.set_exception(read.exception()) if read.exception() else future.set_result(read.result())


class Wire:
    def __init__(self, folder, prefill=(), decode=(), pipelined=True, **both):
        self.now, self.lose = 0.0, lambda message: False
        self.answers, self.refusals, self.recalled = defaultdict(list), {}, []
        self.workers, self.links, self._mail = {}, {}, deque()
        for role, changes in (("prefill", prefill), ("decode", decode)):
            engine_config = config_for(
                folder, **{"min_remote_prefill_tokens": 1, "worker_timeout_seconds": 3600} | both | dict(changes)
            )
            kernels = load_kernels(engine_config)
            allocate = functools.partial(self._allocate, role, engine_config, kernels.backend)
            engine = build_engine(engine_config, kernels, allocate, pipelined=pipelined)
            post = functools.partial(self.post, role)
            self.workers[role] = Worker(
                engine_config, role, engine, probe(engine), self.links[role], role, post, lambda: None
            )
            weakref.finalize(self, self.links[role].close)
        self.prefill, self.decode, self.link = self.workers["prefill"], self.workers["decode"], self.links["decode"]

    def _allocate(self, role, engine_config, backend, layout, releasable):
        options = transfer_options(engine_config, "127.0.0.1")
        self.links[role] = SlowLink(make_pool(layout, backend, releasable), b"s" * 16, options, role)
        return self.links[role].pool.blocks

    def post(self, sender, receiver, message):
        if not self.lose(message):
            self._mail.append((sender, receiver, messages.encode(message)))

    def send(self, attempt, record, to="decode", prefill="prefill", donor=None, objectives=None):
        self.post("ingress", to, messages.Resume(attempt, record, prefill, donor, objectives=objectives))

    def cancel(self, attempt):
        self.post("ingress", "decode", messages.Cancel(attempt))

    def turn(self):
        """Deliver the mail, and let each worker take one step. False once nothing moves."""
        for link in self.links.values():
            link.flow()
        wait(future for *_, future in self.decode._decode._compiling.values())
        while self._mail:
            sender, receiver, data = self._mail.popleft()
            message = messages.decode(data)
            if receiver in self.workers:
                self.workers[receiver].receive(sender, message, self.now)
            elif isinstance(message, messages.Refused):
                self.refusals[message.attempt] = message.reason
            elif isinstance(message, messages.Recalled):
                self.recalled.append(message.attempt)
            elif isinstance(message, messages.Shed):
                self.post("ingress", sender, messages.Stay(message.attempt))
            else:
                for output in message.outputs:
                    self.answers[output.attempt].append(essence(output))
        busy = [worker.step(lambda: self.now) for worker in self.workers.values()]
        busy += [worker.engine.swap and worker.engine.swap.wait() for worker in self.workers.values()]
        busy += [worker.engine.disk and worker.engine.disk.wait() for worker in self.workers.values()]
        busy += [worker.engine.input_manager and worker.engine.input_manager.wait() for worker in self.workers.values()]
        return any(busy) or bool(self._mail) or bool(self.decode._decode._compiling)

    def settle(self):
        while self.turn():
            pass

    def until(self, condition):
        while not condition():
            assert self.turn() or condition(), "the workers came to rest first"

    def clean(self):
        reports = [worker.report() for worker in self.workers.values()]
        return not any(r.blocks_held or r.running or r.waiting or r.load_score for r in reports)
