"""A make-believe device under a real engine. A token depends on all of the KV before it, so any stray write shows."""

import zlib
from concurrent.futures import Future
from types import SimpleNamespace

import numpy as np

from batonserve.engine.blocks import BlockPool, root_key
from batonserve.engine.core import Engine, fingerprint_digest
from batonserve.engine.runner import Flight
from batonserve.engine.scheduler import Scheduler
from batonserve.engine.sequence import Sequence
from batonserve.kernels import draws
from batonserve.kvtransfer import Options, PoolDescriptor, PoolLayout, Receipt, TransferError

LAYERS, VOCABULARY, CONTEXT = 2, 50, 64


def kv(weights, layer, position, token):
    return hash((weights, layer, position, token))


def next_token(sequence, layers):
    return hash((zlib.crc32(sequence.draw), *map(tuple, layers))) % VOCABULARY


def right_answer(record, weights):
    sequence = Sequence.generating("", record, None)
    tokens = sequence.tokens
    while len(tokens) == record.prompt_length or (
        len(tokens) < sequence.limit and tokens[-1] not in record.stop_tokens
    ):
        layers = [[kv(weights, layer, *pair) for pair in enumerate(tokens)] for layer in range(LAYERS)]
        tokens.append(next_token(sequence, layers))
    return tokens[record.prompt_length :]


class Device:
    """The engine's runner. A step touches memory at the last moment that it could."""

    def __init__(self, weights, blocks, size):
        self.weights, self.size, self.drawn = weights, size, []
        self.memory = [[[0] * size for _ in range(blocks)] for _ in range(LAYERS)]

    def launch(self, step, _stored):
        tables = [list(sequence.blocks) for sequence in step.sequences]
        results = SimpleNamespace(array=np.zeros((len(step.drawing), draws.RESULT_WORDS), np.int32))

        def store(layer):
            tokens = iter(step.tokens)
            for table, start, count in zip(tables, step.starts, step.counts, strict=True):
                for position, token in zip(range(start, start + count), tokens, strict=False):
                    value = kv(self.weights, layer, position, token if token >= 0 else self.drawn[-1 - token])
                    self.memory[layer][table[position // self.size]][position % self.size] = value

        def draw(index):
            length = step.starts[index] + step.counts[index]
            layers = [[value for block in tables[index] for value in layer[block]][:length] for layer in self.memory]
            return next_token(step.sequences[index], layers)

        def finish():
            store(1)
            self.drawn = results.array[:, draws.TOKEN] = list(map(draw, step.drawing))

        first = SimpleNamespace(synchronize=lambda: store(0))
        return Flight(step, results, [], [(1, first)], SimpleNamespace(synchronize=finish))

    def steer(self, _flight):
        pass


def engine_over(device, rows, seats, caching, overlap):
    fingerprint = {"weights": str(device.weights)}
    root = root_key(fingerprint_digest(fingerprint)) if caching else None
    scheduler = Scheduler(BlockPool(len(device.memory[0])), device.size, rows, seats, root)
    kernels = SimpleNamespace(dimensions=SimpleNamespace(max_length=CONTEXT, vocabulary=VOCABULARY))
    rank = SimpleNamespace(runner=device, cache=device.memory, routes=None)
    return Engine(scheduler, rank, kernels, fingerprint, None, overlap)


class Reads:
    """A worker's endpoint. A read lands when it ends, and one that fails leaves rubbish."""

    def __init__(self, world, name, device):
        self.world, self.device = world, device
        self.layout = PoolLayout(LAYERS, len(device.memory[0]), device.size)
        self.descriptor = PoolDescriptor(name, "", 0, self.layout)
        self.transports, self.options, self.routes = {"shm": None}, Options(), {}

    def read(self, peer, pairs, layers):
        world, future, pairs = self.world, Future(), list(pairs)
        source = world.nodes[peer.name].device
        assert source.weights == self.device.weights, "workers of different weights shared KV"

        def land():
            failed = world.chance(world.loss / 2)
            for layer in layers:
                for ours, theirs in pairs:
                    self.device.memory[layer][ours][:] = [-1] * source.size if failed else source.memory[layer][theirs]
            future.set_exception(TransferError()) if failed else future.set_result(Receipt(len(pairs), 1e-6, "shm"))

        world.loop.call_later(world.delay(), land)
        return future
