"""A later rank of a tensor-parallel group, and the means to start one as a child process, where there is no Ray."""

import functools
import os
import subprocess
import sys
from collections.abc import Callable

import msgspec

from batonserve.children import start_module
from batonserve.cluster.distributed.rendezvous import Invitation, attend, gather
from batonserve.cluster.distributed.tensor_parallel import TensorParallelGroup, follow
from batonserve.cluster.worker.kv_pool import open_endpoint
from batonserve.engine.builder import OpenModel, build_engine, open_disk_cache, open_model
from batonserve.engine.config import EngineConfig, make_engine_config
from batonserve.engine.core import Engine
from batonserve.engine.rank import Rank
from batonserve.engine.rank_group import RankGroup
from batonserve.errors import BatonError
from batonserve.kernels.interface import Kernels
from batonserve.kernels.releasable import Releasable
from batonserve.kernels.tensor import Tensor
from batonserve.kvtransfer import Endpoint, PoolLayout
from batonserve.settings import EngineSettings, make_settings


def run_follower(
    engine_config: EngineConfig,
    invitation: Invitation,
    host: str,
    card_share: float,
    pipelined: bool | None = None,
    opened: OpenModel | None = None,
) -> None:
    """Returns when the first rank has gone. In a cluster, its pool is open to peers."""
    opened = opened or open_model(engine_config)
    kernels = opened.kernels
    endpoints: list[Endpoint] = []
    rendezvous = attend(engine_config, kernels.backend, host, invitation)

    def allocate(layout: PoolLayout, releasable: Releasable | None) -> Tensor:
        label = f"rank{engine_config.rank}"
        endpoints.append(open_endpoint(engine_config, layout, releasable, kernels.backend, host, label))
        return endpoints[0].pool.blocks

    try:
        rank_group = RankGroup(rendezvous.group, rendezvous.graphs)
        shared = allocate if engine_config.settings.cluster_secret else None
        pipelined = bool(engine_config.gpus) if pipelined is None else pipelined
        rank = Rank(
            engine_config,
            kernels,
            rank_group,
            shared,
            card_share,
            pipelined,
            lambda _: None,
            opened.weights,
            opened.head,
        )
        follow(rank, next(iter(endpoints), None), rendezvous)
    finally:
        rendezvous.wires[0].close()
        for endpoint in endpoints:
            endpoint.close()


def start_engine(engine_config: EngineConfig, kernels: Kernels) -> Engine:
    """Outside a cluster. Later ranks are child processes, which end with this one, or when their group is closed."""
    engine = _build_with_children(engine_config, kernels)
    open_disk_cache(engine)
    return engine


def _build_with_children(engine_config: EngineConfig, kernels: Kernels) -> Engine:
    if engine_config.ranks == 1:
        return build_engine(engine_config, kernels)
    if engine_config.settings.data_parallel_size > 1:
        raise BatonError("data_parallel_size is for a cluster. Without one, use tensor_parallel_size.")
    opened = open_model(engine_config, kernels)
    rank_group = TensorParallelGroup(
        gather(engine_config, kernels.backend, "127.0.0.1", functools.partial(_start_child, engine_config))
    )
    return build_engine(engine_config, card_share=_card_share(engine_config), rank_group=rank_group, opened=opened)


def _card_share(engine_config: EngineConfig) -> float:
    """For ranks on this machine, which take its cards in turn."""
    return 1 / -(-engine_config.ranks // engine_config.gpus) if engine_config.gpus else 1.0


def _start_child(engine_config: EngineConfig, invitation: Invitation) -> Callable[[], str | None]:
    cards = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(engine_config.gpus)))).split(",")
    card = {"CUDA_VISIBLE_DEVICES": cards[invitation.rank % engine_config.gpus]} if engine_config.gpus else {}
    child = start_module(__name__, env=card, stdin=subprocess.PIPE)
    assert child.stdin
    with child.stdin:
        settings = engine_config.settings.model_dump(include=set(EngineSettings.model_fields))
        settings |= {"model": engine_config.source.origin, "revision": engine_config.source.commit}
        child.stdin.write(msgspec.json.encode((settings, engine_config.gpus, invitation)))
    return lambda: None if child.poll() is None else f"its process ended with status {child.returncode}."


if __name__ == "__main__":
    values, gpus, invited = msgspec.json.decode(sys.stdin.buffer.read(), type=tuple[dict, int, Invitation])
    ours = make_engine_config(make_settings(**values), gpus).for_rank("decode", invited.rank)
    run_follower(ours, invited, invited.host, _card_share(ours))
