"""A workload's physical limit: the bytes and operations that it needs, over the ceilings measured on this GPU."""

import heapq
import math
import statistics
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from batonserve.kernels.backend import Backend
from batonserve.kernels.interface import Dimensions, Kernels
from batonserve.kernels.tensor import nbytes
from batonserve.models.config import ModelConfig
from batonserve.models.layers.attention import Attention
from batonserve.models.layers.interface import Part
from batonserve.models.layers.latent_attention import LatentAttention
from batonserve.models.layers.moe import MixtureOfExperts
from batonserve.models.layers.sparse_attention import SparseAttention
from batonserve.models.shard import Shard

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
    linears = [linear for part in config.parts(Part) for linear in part.linears(config.hidden, Shard())]
    products = sum(linear.inputs * sum(linear.parts.values()) for linear in linears)
    absorbed = sum(math.prod(attention.absorbed_shape) for attention in config.parts(LatentAttention))
    routers = sum(mixture.experts.count * config.hidden for mixture in config.parts(MixtureOfExperts))
    return products + absorbed + routers, config.vocabulary * config.hidden


class KeyCost(NamedTuple):
    """Of one key that one token sees, in one layer."""

    window: int
    operations: int
    cached_values: int


def key_costs(config: ModelConfig) -> list[KeyCost]:
    """Of each layer that attends. Latent attention is counted in the absorbed form, which exactness asks for.

    Sparse attention sees as many keys as a window of its `index_topk` does. Its indexer is not counted.
    """
    if config.latent:
        chosen = max((each.indexer.index_topk for each in config.parts(SparseAttention) if each.indexer), default=0)
        operations = 2 * config.heads * (config.head_size + config.latent)
        return [KeyCost(chosen, operations, config.head_size)] * config.layers
    return [
        KeyCost(each.window, 4 * each.heads.query * each.heads.size, 2 * each.heads.kv * each.heads.size)
        for each in config.parts(Attention)
    ]


def expert_size(config: ModelConfig) -> int:
    return config.experts.size(config.hidden) if config.experts else 0


def _keys_seen(tokens: int, window: int) -> int:
    """By a sequence's first `tokens` tokens together, in one layer. A `window` of 0 is none."""
    growing = min(tokens, window or tokens)
    return growing * (growing + 1) // 2 + (tokens - growing) * window


def least_seconds(
    config: ModelConfig, dimensions: Dimensions, lengths: list[tuple[int, int]], ceilings: Ceilings
) -> float:
    """The products take the longer of their arithmetic and one read of the weights a step. Attention is added to that:
    its arithmetic for prompts, and one read of the KV cache and the recurrent states for each generated token.
    """
    (body, head), item = sizes_but_experts(config), nbytes((1,), dimensions.dtype)
    if experts := config.experts:  # a step reads at least one row's, and more in a batch
        body += len(experts.layers) * experts.routing.slots * expert_size(config)
    slots = [0] * dimensions.max_seqs
    for _, output in lengths:  # the steps that the longest chain of requests needs
        heapq.heapreplace(slots, slots[0] + output)
    prompts, outputs = (sum(column) for column in zip(*lengths, strict=True))

    prefill = 2 * body * (prompts - len(lengths))
    cache = 0.0
    for cost, layers in Counter(key_costs(config)).items():
        in_prompts = sum(_keys_seen(p, cost.window) for p, _ in lengths)
        in_all = sum(_keys_seen(p + o - 1, cost.window) for p, o in lengths)
        prefill += layers * cost.operations * in_prompts
        cache += layers * cost.cached_values * (in_all - in_prompts)
    decode = 2 * (body + head) * outputs / ceilings.operations_per_second
    weights = (body + head) * item * max(slots) / ceilings.bytes_per_second
    cache *= nbytes(dimensions.block_shape[2:3], dimensions.kv_dtype) / dimensions.block_size
    shapes = [spec.state for spec in config.cache_specs if spec.state]
    states = sum(shape.heads * shape.key_size * shape.value_size for shape in shapes)
    cache += nbytes((outputs - len(lengths), states), "float32")
    return max(prefill / ceilings.operations_per_second + decode, weights) + cache / ceilings.bytes_per_second
