"""A worker's KV pool and its endpoint, as the settings ask for them."""

from batonserve.engine.config import EngineConfig
from batonserve.errors import BatonError
from batonserve.kernels.backend import Backend
from batonserve.kernels.releasable import Releasable
from batonserve.kvtransfer import CudaPool, Endpoint, Options, Pool, PoolLayout, SharedPool
from batonserve.kvtransfer.releasable_pool import ReleasablePool
from batonserve.kvtransfer.sharded import in_pieces

_MAPPING = {"cpu": SharedPool.transport, "cuda": CudaPool.transport}


def make_pool(layout: PoolLayout, backend: Backend, releasable: Releasable | None = None) -> Pool:
    if releasable:
        return ReleasablePool(layout, releasable, backend)
    return CudaPool(layout, backend) if backend.device == "cuda" else SharedPool(layout)


def open_endpoint(
    engine_config: EngineConfig,
    layout: PoolLayout,
    releasable: Releasable | None,
    backend: Backend,
    host: str,
    label: str,
) -> Endpoint:
    pool = make_pool(in_pieces(layout, engine_config.grain, engine_config.shard.size), backend, releasable)
    return Endpoint(pool, engine_config.settings.secret, transfer_options(engine_config, host), label)


def transfer_options(engine_config: EngineConfig, host: str) -> Options:
    settings = engine_config.settings
    return Options(
        transport=settings.kv_transport,
        host=host,
        timeout=settings.worker_timeout_seconds,
        max_rate=settings.kv_max_rate and settings.kv_max_rate * 1e9,
        tcp_encryption=settings.kv_encryption,
        rdma_device=settings.rdma_device,
        rdma_gid_index=settings.rdma_gid_index,
        rdma_direct=settings.rdma_direct,
    )


def transport_on_one_host(engine_config: EngineConfig) -> str:
    chosen, mapping = engine_config.settings.kv_transport, _MAPPING[engine_config.device]
    if engine_config.settings.enable_sleep_mode:
        if chosen in _MAPPING.values():
            raise BatonError(f"With --enable-sleep-mode, KV cannot move by {chosen}. Use auto, rdma or tcp.")
        return "rdma or tcp" if chosen == "auto" else chosen
    if chosen in _MAPPING.values() and chosen != mapping:
        message = f"--kv-transport {chosen} cannot move KV on the device {engine_config.device}. Use auto or {mapping}."
        raise BatonError(message)
    return mapping if chosen == "auto" else chosen
