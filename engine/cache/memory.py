"""One rank's memory for the KV cache: how many blocks fit, the pool on the device, and the swap space on the host."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

from batonserve.engine.config import EngineConfig
from batonserve.errors import BatonError
from batonserve.kernels.backend import Backend
from batonserve.kernels.batch import LayerCache
from batonserve.kernels.blocks import Pairs
from batonserve.kernels.releasable import Releasable
from batonserve.kernels.tensor import Tensor, nbytes
from batonserve.messages import PoolLayout

GIB = 2**30
_UNTRACKED_GPU_BYTES = 3 * GIB // 2
"""Left aside for the CUDA context, compiled kernels and graphs, which the framework does not count."""
AllocatePool = Callable[[PoolLayout, Releasable | None], Tensor]
"""Provides the pool's memory, where peers must be able to read it. For a rank that can sleep, it is told from where."""


class CacheMemory:
    def __init__(
        self,
        engine_config: EngineConfig,
        backend: Backend,
        blocks: int,
        allocate: AllocatePool | None,
        releasable: Releasable | None,
    ) -> None:
        self._backend = backend
        self._releasable = releasable
        layout = engine_config.cache_layout
        dtype = engine_config.dimensions.kv_dtype
        self.blocks = blocks
        pool = PoolLayout(layout.depth, blocks, nbytes(engine_config.block_shape, dtype))
        memory = allocate(pool, releasable) if allocate else (releasable or backend).empty((pool.nbytes,), "uint8")
        self.pool = memory.view((layout.depth, blocks, *engine_config.block_shape), dtype)
        self.layers = [LayerCache(self.pool[place.level], place.group) for place in layout.places]
        swap_bytes = int(engine_config.settings.swap_space * GIB) if engine_config.settings.enable_prefix_caching else 0
        self.swap_slots = swap_bytes // block_bytes(engine_config)
        if self.swap_slots:
            shape = layout.depth, self.swap_slots, *engine_config.block_shape
            self._swap_space = backend.host_memory(nbytes(shape, dtype)).view(shape, dtype)

    def held(self) -> AbstractContextManager[bool]:
        """Whether the pool is there. A copy that was ordered before a sleep may begin during it, and is of no use."""
        return self._releasable.held() if self._releasable else nullcontext(True)

    def swap(self, saving: bool, pairs: Pairs) -> None:
        """Copy blocks to the swap space or back, and wait."""
        target, source = (self._swap_space, self.pool) if saving else (self.pool, self._swap_space)
        with self.held() as is_there:
            if is_there:
                self._backend.copy_blocks_aside(target, source, pairs)


def block_bytes(engine_config: EngineConfig) -> int:
    """Through the pool's whole depth."""
    return engine_config.cache_layout.depth * nbytes(engine_config.block_shape, engine_config.dimensions.kv_dtype)


def count_blocks(engine_config: EngineConfig, backend: Backend, card_share: float) -> int:
    return _count_on_gpu(engine_config, backend, card_share) if engine_config.gpus else _count_on_cpu(engine_config)


def _count_on_cpu(engine_config: EngineConfig) -> int:
    if engine_config.blocks_override:
        return engine_config.blocks_override
    if engine_config.settings.cpu_cache_gib is None:
        return max(2 * GIB // block_bytes(engine_config), engine_config.context_blocks)
    blocks = int(engine_config.settings.cpu_cache_gib * GIB) // block_bytes(engine_config)
    engine_config.check_pool(blocks, "--cpu-cache-gib")
    return blocks


def _count_on_gpu(engine_config: EngineConfig, backend: Backend, card_share: float) -> int:
    """Workers that share a card start together, so each counts its own memory and not what is free."""
    allowed = int(backend.card().memory * engine_config.settings.gpu_memory_utilization * card_share)
    used = backend.memory_in_use() + backend.releasable_bytes
    if engine_config.settings.enable_sleep_mode:  # then a trainer may be in this process, and has a share of its own
        used -= backend.earlier_bytes
    left = allowed - used - _UNTRACKED_GPU_BYTES
    blocks = engine_config.blocks_override or left // block_bytes(engine_config)
    engine_config.check_pool(blocks, "--gpu-memory-utilization")
    needed = blocks * block_bytes(engine_config)
    free = backend.memory_free()
    if needed > free:
        raise BatonError(
            f"The KV cache needs {needed / GIB:.1f} GiB, and the GPU has {free / GIB:.1f} free. "
            "Lower --gpu-memory-utilization, or stop what else is using the card."
        )
    return blocks
