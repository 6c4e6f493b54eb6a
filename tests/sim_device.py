"""A make-believe device under a real engine. A token depends on all the KV that it sees, so any stray write shows.

A recurrent state is a hash of all the tokens so far, so a stale or misplaced one shows too.
"""

import functools
import itertools
import zlib
from array import array
from concurrent.futures import Future
from types import SimpleNamespace

import numpy as np

from batonserve.engine.cache.keys import root_key
from batonserve.engine.cache.manager import KVCacheManager
from batonserve.engine.core import Engine, fingerprint_digest
from batonserve.engine.model_runner import Flight
from batonserve.engine.sampling.sampler_state import Sampling
from batonserve.engine.scheduler import Scheduler
from batonserve.kernels import draws
from batonserve.kernels.state_table import OWN_AT, SNAPSHOT_POSITION
from batonserve.kvtransfer import Options, PoolDescriptor, PoolLayout, Receipt, TransferError

VOCABULARY, CONTEXT = 50, 64


def kv(weights, layer, position, token):
    return hash((weights, layer, position, token))


def recur(state, entry):
    return hash((state, entry))


def next_token(sampling, specs, length, read):
    """`read` gives a layer's entry at a position, or its state after it."""
    firsts = [length - 1 if spec.state else spec.oldest_needed(length - 1) for spec in specs]
    seen = [read(layer, at) for layer, first in enumerate(firsts) for at in range(first, length)]
    return hash((zlib.crc32(sampling.draw), *seen)) % VOCABULARY


def right_answer(record, weights, specs):
    sampling, tokens = Sampling.of(record, None), list(record.tokens)

    def read(layer, position):
        if specs[layer].state:
            return functools.reduce(recur, (kv(weights, layer, at, tokens[at]) for at in range(position + 1)), 0)
        return kv(weights, layer, position, tokens[position])

    while len(tokens) == record.prompt_length or (
        len(tokens) < record.prompt_length + record.params.max_tokens and tokens[-1] not in record.stop_tokens
    ):
        tokens.append(next_token(sampling, specs, len(tokens), read))
    return tokens[record.prompt_length :]


class Device:
    """The engine's runner. A step touches memory at the last moment that it could."""

    def __init__(self, weights, specs, layout, blocks):
        self.weights, self.specs, self.layout, self.size, self.drawn = weights, specs, layout, layout.block_size, []
        self.memory = [[[0] * self.size for _ in range(blocks)] for _ in range(layout.depth)]
        self.on_step = lambda step: None

    def launch(self, step, *_):
        tables = [[list(table.blocks) for table in sequence.allocation.tables] for sequence in step.sequences]
        results = SimpleNamespace(array=np.zeros((len(step.drawing), draws.RESULT_WORDS), np.int32))
        half = len(self.specs) // 2
        packed = step.tables()
        groups = len(packed) // len(step.sequences)
        states = {}  # by chunk and layer, after the chunk

        def block(chunk, layer, position):
            group, level = self.layout.places[layer]
            assert tables[chunk][group][position // self.size] >= 0, "a block that has left its window is used"
            return self.memory[level][tables[chunk][group][position // self.size]]

        def store(layers):
            tokens = iter(step.tokens)
            for chunk, (start, count) in enumerate(zip(step.starts, step.counts, strict=True)):
                known = [token if token >= 0 else self.drawn[-1 - token] for token in itertools.islice(tokens, count)]
                for layer in layers:
                    entries = [kv(self.weights, layer, at, token) for at, token in enumerate(known, start)]
                    if self.specs[layer].state:
                        group, level = self.layout.places[layer]
                        states[chunk, layer] = self._recur(packed[chunk * groups + group], level, start, entries)
                        continue
                    for position, entry in enumerate(entries, start):
                        block(chunk, layer, position)[position % self.size] = entry

        def draw(row):
            def read(layer, position):
                if self.specs[layer].state:
                    return states[row.chunk, layer]
                return block(row.chunk, layer, position)[position % self.size]

            return next_token(row.sequence.sampling, self.specs, row.position + 1, read)

        def finish():
            self.on_step(step)
            store(range(half, len(self.specs)))
            self.drawn = results.array[:, draws.TOKEN] = list(map(draw, step.drawing))

        progress = [(self.layout.levels_stored(half), SimpleNamespace(synchronize=lambda: store(range(half))))]
        return Flight(step, None, results, progress=progress, done=SimpleNamespace(synchronize=finish))

    mixed_sizes = ()

    def process_logits(self, _flight):
        pass

    def _recur(self, table, level, start, entries):
        """A state is spread over its blocks, so that each of them counts, and their order too."""
        words, size, memory = array("i", table), self.layout.state_blocks, self.memory[level]
        own, source, snapshot = (words[at : at + size] for at in range(OWN_AT, len(words), size))

        def write(blocks, state):
            for index, block in enumerate(blocks):
                memory[block][:] = [state + index] * self.size

        found = {value - index for index, block in enumerate(source) for value in memory[block]}
        before = found.pop() if len(found) == 1 else -1
        states = list(itertools.accumulate(entries, recur, initial=before if start else 0))
        if position := words[SNAPSHOT_POSITION]:
            write(snapshot, states[position - start])
        write(own, states[-1])
        return states[-1]


def engine_over(device, rows, seats, caching, overlap, context=CONTEXT):
    fingerprint = {"weights": str(device.weights)}
    root = root_key(fingerprint_digest(fingerprint)) if caching else None
    scheduler = Scheduler(KVCacheManager(device.layout, len(device.memory[0]), root), rows, seats)
    kernels = SimpleNamespace(dimensions=SimpleNamespace(max_length=context, vocabulary=VOCABULARY))
    return Engine(scheduler, SimpleNamespace(runner=device, routes=None), kernels, fingerprint, None, overlap)


class Reads:
    """A worker's endpoint. A read lands when it ends, and one that fails leaves rubbish."""

    def __init__(self, world, name, device):
        self.world, self.device = world, device
        self.layout = PoolLayout(device.layout.depth, len(device.memory[0]), device.size)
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
            nbytes = len(pairs) * len(layers) * source.size
            receipt = Receipt(nbytes, nbytes * world.seconds_a_byte, "shm")
            future.set_exception(TransferError()) if failed else future.set_result(receipt)

        world.loop.call_later(world.delay(), land)
        return future
