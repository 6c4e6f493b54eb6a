"""A later rank of a tensor-parallel gang, and the means to start one as a child process, where there is no Ray."""

import functools
import os
import subprocess
import sys
from collections.abc import Callable

import msgspec

from batonserve.children import start_module
from batonserve.cluster.distributed.rendezvous import Invitation, attend, gather
from batonserve.cluster.distributed.tensor_parallel import Gang, follow
from batonserve.cluster.worker.kv_pool import open_endpoint
from batonserve.engine.builder import OpenModel, build_engine, open_model
from batonserve.engine.config import Plan, make_plan
from batonserve.engine.core import Engine
from batonserve.engine.rank import Rank
from batonserve.engine.rank_group import Crew
from batonserve.errors import BatonError
from batonserve.kernels.interface import Kernels
from batonserve.kernels.tensor import Tensor
from batonserve.kvtransfer import Endpoint, PoolLayout
from batonserve.settings import EngineSettings, make_settings


def run_follower(
    plan: Plan,
    invitation: Invitation,
    host: str,
    card_share: float,
    pipelined: bool | None = None,
    opened: OpenModel | None = None,
) -> None:
    """Returns when the first rank has gone. In a cluster, its pool is open to peers."""
    opened = opened or open_model(plan)
    kernels = opened.kernels
    endpoints: list[Endpoint] = []
    muster = attend(plan, kernels.backend, host, invitation)

    def allocate(layout: PoolLayout) -> Tensor:
        endpoints.append(open_endpoint(plan, layout, kernels.backend, host, f"rank{plan.rank}"))
        return endpoints[0].pool.blocks

    try:
        crew, shared = Crew(muster.group, muster.graphs), allocate if plan.settings.cluster_secret else None
        pipelined = bool(plan.gpus) if pipelined is None else pipelined
        rank = Rank(plan, kernels, crew, shared, card_share, pipelined, lambda _: None, opened.weights)
        follow(rank, next(iter(endpoints), None), muster.wires[0])
    finally:
        muster.wires[0].close()
        for endpoint in endpoints:
            endpoint.close()


def start_engine(plan: Plan, kernels: Kernels) -> Engine:
    """Outside a cluster. Later ranks are child processes, which end when this one does, or when its crew is closed."""
    if plan.ranks == 1:
        return build_engine(plan, kernels)
    if plan.settings.data_parallel_size > 1:
        raise BatonError("data_parallel_size is for a cluster. Without one, use tensor_parallel_size.")
    opened = open_model(plan, kernels)
    gang = Gang(gather(plan, kernels.backend, "127.0.0.1", functools.partial(_start_child, plan)))
    return build_engine(plan, card_share=_card_share(plan), crew=gang, opened=opened)


def _card_share(plan: Plan) -> float:
    """For ranks on this machine, which take its cards in turn."""
    return 1 / -(-plan.ranks // plan.gpus) if plan.gpus else 1.0


def _start_child(plan: Plan, invitation: Invitation) -> Callable[[], str | None]:
    cards = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(plan.gpus)))).split(",")
    card = {"CUDA_VISIBLE_DEVICES": cards[invitation.rank % plan.gpus]} if plan.gpus else {}
    child = start_module(__name__, env=card, stdin=subprocess.PIPE)
    assert child.stdin
    with child.stdin:
        settings = plan.settings.model_dump(include=set(EngineSettings.model_fields))
        settings |= {"model": plan.source.origin, "revision": plan.source.commit}
        child.stdin.write(msgspec.json.encode((settings, plan.gpus, invitation)))
    return lambda: None if child.poll() is None else f"its process ended with status {child.returncode}."


if __name__ == "__main__":
    values, gpus, invited = msgspec.json.decode(sys.stdin.buffer.read(), type=tuple[dict, int, Invitation])
    ours = make_plan(make_settings(**values), gpus).for_rank("decode", invited.rank)
    run_follower(ours, invited, invited.host, _card_share(ours))
