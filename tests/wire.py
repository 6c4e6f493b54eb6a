"""Real workers and real shared memory in one process, with a network and a clock that the test controls."""

import functools
from collections import defaultdict, deque
from concurrent.futures import Future, wait

from tiny import essence, plan_for

from batonserve import messages
from batonserve.cluster.worker import Worker
from batonserve.engine.assembly import build_engine, load_kernels
from batonserve.kvtransfer.shm import SharedMemory


class SlowLink(SharedMemory):
    """While `stalled`, reads neither copy nor end."""

    stalled = False

    def __init__(self, kernels):
        super().__init__(kernels)
        self.reads = deque()

    def read(self, peer, pairs):
        self.reads.append((peer, pairs, future := Future()))
        self.flow()
        return future

    def flow(self):
        while self.reads and not self.stalled:
            peer, pairs, future = self.reads.popleft()
            read = super().read(peer, pairs)
            future.set_exception(read.exception()) if read.exception() else future.set_result(read.result())


class Wire:
    def __init__(self, folder, prefill=(), decode=(), **both):
        self.now, self.lose = 0.0, lambda message: False
        self.answers, self.refusals = defaultdict(list), {}
        self.workers, self.links, self._mail = {}, {}, deque()
        for role, changes in (("prefill", prefill), ("decode", decode)):
            plan = plan_for(folder, **{"min_remote_prefill_tokens": 1} | both | dict(changes))
            kernels = load_kernels(plan)
            link = self.links[role] = SlowLink(kernels)
            engine = build_engine(plan, kernels, link.allocate, pipelined=True)
            self.workers[role] = Worker(
                plan, role, engine, link, role, functools.partial(self.post, role), lambda: None
            )
        self.prefill, self.decode, self.link = self.workers["prefill"], self.workers["decode"], self.links["decode"]

    def post(self, sender, receiver, message):
        if not self.lose(message):
            self._mail.append((sender, receiver, messages.encode(message)))

    def send(self, attempt, record, to="decode", prefill="prefill"):
        self.post("ingress", to, messages.Resume(attempt, record, prefill))

    def cancel(self, attempt):
        self.post("ingress", "decode", messages.Cancel(attempt))

    def turn(self):
        """Deliver the mail, and let each worker take one step. False once nothing moves."""
        self.link.flow()
        wait(future for *_, future in self.decode._decode._compiling.values())
        while self._mail:
            sender, receiver, data = self._mail.popleft()
            message = messages.decode(data)
            if receiver in self.workers:
                self.workers[receiver].receive(sender, message, self.now)
            elif isinstance(message, messages.Refused):
                self.refusals[message.attempt] = message.reason
            else:
                for output in message.outputs:
                    self.answers[output.attempt].append(essence(output))
        busy = [worker.step(lambda: self.now) for worker in self.workers.values()]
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
