"""Builds an engine from a plan: loads the weights, sizes the KV cache from what is left, and captures the graphs."""

from collections.abc import Callable
from dataclasses import fields

from batonserve.engine.blocks import BlockPool, root_key
from batonserve.engine.core import Engine, fingerprint_digest
from batonserve.engine.grammars import Grammars
from batonserve.engine.plan import Plan
from batonserve.engine.runner import Runner
from batonserve.engine.scheduler import Scheduler
from batonserve.errors import BatonError
from batonserve.kernels.backend import Backend, backend_class
from batonserve.kernels.interface import Kernels
from batonserve.kernels.tensor import Tensor, nbytes
from batonserve.messages import PoolLayout
from batonserve.models.decoder import Decoder
from batonserve.models.weights import CheckpointWeights, DummyWeights, Weights

GIB = 2**30
_UNTRACKED_GPU_BYTES = 3 * GIB // 2
"""Left aside for the CUDA context, compiled kernels and graphs, which the framework does not count."""


def load_kernels(plan: Plan) -> Kernels:
    backend = backend_class(plan.settings.backend)(plan.device)
    if plan.gpus:
        from batonserve.kernels.gpu.kernel_set import TritonKernels

        return TritonKernels(backend, plan.dimensions)
    from batonserve.kernels.cpu.kernel_set import CpuKernels

    return CpuKernels(backend, plan.dimensions, plan.settings.cpu_threads)


def build_engine(
    plan: Plan,
    kernels: Kernels | None = None,
    allocate: Callable[[PoolLayout], Tensor] | None = None,
    card_share: float = 1.0,
    pipelined: bool | None = None,
    report: Callable[[str], None] = lambda _: None,
) -> Engine:
    """`allocate` provides the KV pool's memory, where peers must be able to read it.

    A `pipelined` engine pads its steps and overlaps them, which pays on a GPU only.
    """
    settings, dimensions, config = plan.settings, plan.dimensions, plan.source.config
    kernels = kernels or load_kernels(plan)
    pipelined = bool(plan.gpus) if pipelined is None else pipelined

    report("loading weights")
    folder = None if settings.load_format == "dummy" else plan.source.folder
    weights: Weights = DummyWeights(kernels, settings.seed)
    if folder:
        weights = CheckpointWeights(kernels, folder, config, settings.checkpoint_layout)
    runner = Runner(Decoder(config, kernels, weights), kernels, padded=pipelined)
    report("compiling kernels")
    runner.warm_up(plan.block_shape)

    block_bytes = nbytes(plan.block_shape, dimensions.dtype)
    blocks = _count_blocks(plan, kernels.backend, config.layers * block_bytes, card_share)
    layout = PoolLayout(config.layers, blocks, block_bytes)
    memory = allocate(layout) if allocate else kernels.backend.empty((layout.nbytes,), "uint8")
    cache = memory.view((config.layers, blocks, *plan.block_shape), dimensions.dtype)
    if capture := pipelined and not settings.enforce_eager:
        report("capturing graphs")
    runner.attach(cache, capture)

    fingerprint = {part.name: str(getattr(config, part.name)) for part in fields(config) if part.compare}
    fingerprint |= {"weights": weights.fingerprint, "dtype": dimensions.dtype, "block_size": str(dimensions.block_size)}
    root = root_key(fingerprint_digest(fingerprint)) if settings.enable_prefix_caching else None
    slots = int(settings.swap_space * GIB) // (config.layers * block_bytes) if root else 0
    sizes = dimensions.block_size, dimensions.max_rows, dimensions.max_seqs
    scheduler = Scheduler(BlockPool(blocks), *sizes, root, BlockPool(slots) if slots else None)
    return Engine(scheduler, runner, kernels, cache, fingerprint, Grammars(plan.source), overlap=pipelined)


def _count_blocks(plan: Plan, backend: Backend, block_bytes: int, card_share: float) -> int:
    settings = plan.settings
    if not plan.gpus:
        if settings.num_gpu_blocks_override or settings.cpu_cache_gib is None:
            return settings.num_gpu_blocks_override or max(2 * GIB // block_bytes, plan.context_blocks)
        blocks = int(settings.cpu_cache_gib * GIB) // block_bytes
        plan.check_pool(blocks, "--cpu-cache-gib")
        return blocks
    # Workers that share a card start together, so each counts its own memory and not what is free.
    allowed = int(backend.card().memory * settings.gpu_memory_utilization * card_share)
    left = allowed - backend.memory_in_use() - _UNTRACKED_GPU_BYTES
    blocks = settings.num_gpu_blocks_override or left // block_bytes
    plan.check_pool(blocks, "--gpu-memory-utilization")
    if blocks * block_bytes > (free := backend.memory_free()):
        raise BatonError(
            f"The KV cache needs {blocks * block_bytes / GIB:.1f} GiB, and the GPU has {free / GIB:.1f} free. "
            "Lower --gpu-memory-utilization, or stop what else is using the card."
        )
    return blocks
