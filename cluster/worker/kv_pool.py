"""A worker's KV pool and its endpoint, as the settings ask for them."""

from batonserve.engine.config import EngineConfig
from batonserve.errors import BatonError
from batonserve.kernels.backend import Backend
from batonserve.kvtransfer import CudaPool, Endpoint, Options, Pool, PoolLayout, SharedPool
from batonserve.kvtransfer.sharded import in_pieces

_MAPPING = {"cpu": SharedPool.transport, "cuda": CudaPool.transport}


def make_pool(layout: PoolLayout, backend: Backend) -> Pool:
    return CudaPool(layout, backend) if backend.device == "cuda" else SharedPool(layout)


def open_endpoint(engine_config: EngineConfig, layout: PoolLayout, backend: Backend, host: str, label: str) -> Endpoint:
    pool = make_pool(in_pieces(layout, engine_config.grain, engine_config.shard.size), backend)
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
    if chosen in _MAPPING.values() and chosen != mapping:
        message = f"--kv-transport {chosen} cannot move KV on the device {engine_config.device}. Use auto or {mapping}."
        raise BatonError(message)
    return mapping if chosen == "auto" else chosen
