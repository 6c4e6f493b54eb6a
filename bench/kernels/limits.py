"""A workload's physical limit: the bytes and operations that it needs, over the ceilings measured on this GPU."""

import heapq
import math
import statistics
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

from batonserve.kernels.backend import Backend
from batonserve.kernels.interface import Dimensions, Kernels
from batonserve.kernels.tensor import nbytes
from batonserve.models.config import ModelConfig
from batonserve.models.layers.attention import Attention

_COPY_TRIES = 30


@dataclass(frozen=True)
class Ceilings:
    bytes_per_second: float
    operations_per_second: float

    def __str__(self) -> str:
        return f"{self.bytes_per_second / 1e12:.2f} TB/s and {self.operations_per_second / 1e12:.0f} TFLOP/s"


def seconds(backend: Backend, work: Callable[[], object], repeats: int = 5, rounds: int = 5) -> float:
    """The median time of `work`, queued `repeats` times in a row."""
    times = []
    for _ in range(rounds + 1):
        backend.record().synchronize()
        started = time.perf_counter()
        for _ in range(repeats):
            work()
        backend.record().synchronize()
        times.append((time.perf_counter() - started) / repeats)
    return statistics.median(times[1:])


def graph_seconds(backend: Backend, work: Callable[[], None]) -> float:
    """The median time of `work` replayed as a graph, in bursts of about 2 ms."""
    work()
    replay = backend.capture(work)
    once = seconds(backend, replay, 1, 1)
    return seconds(backend, replay, math.ceil(2e-3 / once), 3)


def measure_ceilings(kernels: Kernels) -> Ceilings:
    """A large copy, counting bytes read and written, and the vendor's product on random data in a short burst."""
    backend, side = kernels.backend, 8192
    source = kernels.normal((8 * side, side), 0, 1.0)
    target = backend.empty(source.shape, source.dtype)
    # For a while after much memory was freed, copies are slower by a seventh.
    copy = min(seconds(backend, lambda: backend.copy(target, source)) for _ in range(_COPY_TRIES))
    product = seconds(backend, lambda: backend.matmul(source[:side], source[side : 2 * side], target[:side]), 3, 3)
    return Ceilings(2 * source.nbytes / copy, 2 * side**3 / product)


def sizes_but_experts(config: ModelConfig) -> tuple[int, int]:
    """The values in the layers' matrices, and in the unembedding."""
    sizes = {name: outputs * inputs for name, (outputs, inputs) in config.products.items()}
    sparse, router = (len(config.experts.layers), config.experts.count * config.hidden) if config.experts else (0, 0)
    mlps = (config.layers - sparse) * (sizes["gate_up"] + sizes["down"]) + sparse * router
    return config.layers * (sizes["qkv"] + sizes["output"]) + mlps, sizes["logits"]


def expert_size(config: ModelConfig) -> int:
    return 3 * config.hidden * config.experts.intermediate if config.experts else 0


def _keys_seen(tokens: int, window: int) -> int:
    """By a sequence's first `tokens` tokens together, in one layer. A `window` of 0 is none."""
    growing = min(tokens, window or tokens)
    return growing * (growing + 1) // 2 + (tokens - growing) * window


def least_seconds(
    config: ModelConfig, dimensions: Dimensions, lengths: list[tuple[int, int]], ceilings: Ceilings
) -> float:
    """The products take the longer of their arithmetic and one read of the weights a step. Attention is added to that:
    its arithmetic for prompts, and one read of the KV cache for each generated token.
    """
    queries, keys = config.heads * config.head_size, config.kv_heads * config.head_size
    (body, head), item = sizes_but_experts(config), nbytes((1,), dimensions.dtype)
    if experts := config.experts:  # a step reads at least one row's, and more in a batch
        body += len(experts.layers) * experts.routing.slots * expert_size(config)
    slots = [0] * dimensions.max_seqs
    for _, output in lengths:  # the steps that the longest chain of requests needs
        heapq.heapreplace(slots, slots[0] + output)
    prompts, outputs = (sum(column) for column in zip(*lengths, strict=True))

    windows = Counter(attention.window for attention in config.parts(Attention))

    def keys_seen(tokens: int) -> int:
        return sum(layers * _keys_seen(tokens, window) for window, layers in windows.items())

    prefill = 2 * body * (prompts - len(lengths)) + sum(4 * queries * keys_seen(p) for p, _ in lengths)
    decode = 2 * (body + head) * outputs / ceilings.operations_per_second
    weights = (body + head) * item * max(slots) / ceilings.bytes_per_second
    cache = 2.0 * keys * sum(keys_seen(p + o - 1) - keys_seen(p) for p, o in lengths)
    cache *= nbytes(dimensions.block_shape[2:3], dimensions.kv_dtype) / dimensions.block_size
    return max(prefill / ceilings.operations_per_second + decode, weights) + cache / ceilings.bytes_per_second
