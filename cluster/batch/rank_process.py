"""One rank of a local batch's worker, in a process of its own. It reaches the registry through its parent."""

import asyncio
import logging
import os
import socket
import sys
from typing import Any, cast

import msgspec

from batonserve.cluster.batch.rank_messages import Failed, Invite, Link, Publish, RankStart
from batonserve.cluster.distributed.follower import run_follower
from batonserve.cluster.distributed.rendezvous import Invitation
from batonserve.cluster.worker.worker_loop import WorkerLoop
from batonserve.engine.config import make_engine_config
from batonserve.errors import BatonError
from batonserve.messages import WorkerReport
from batonserve.router.registry.interface import Registry
from batonserve.router.registry.prefix_index import Changes
from batonserve.settings import Settings

_HOST = "127.0.0.1"
_HEALTH_SECONDS = 0.5


class _ParentRegistry:
    """The part of a registry that a worker uses."""

    def __init__(self, link: Link) -> None:
        self._link = link

    async def publish(self, report: WorkerReport, arrivals: list[str], changes: Changes | None = None) -> bool:
        await self._link.send(Publish(report, arrivals, changes))
        return bool(await self._link.receive(bool))

    async def withdraw(self, worker: str) -> None:
        """The batch ends with the first worker that fails."""


async def _work(start: RankStart, link: Link) -> None:
    """Ends only by raising."""
    invitation = start.invitation and msgspec.convert(start.invitation, Invitation)
    engine_config = make_engine_config(Settings(**start.settings), start.gpus).for_rank(start.role, start.rank)
    if invitation and engine_config.settings.data_parallel_size == 1:
        await asyncio.to_thread(run_follower, engine_config, invitation, _HOST, start.card_share)
        raise BatonError("Its first rank has gone.")
    loop = asyncio.get_running_loop()

    def spawn(invited: Invitation) -> Any:
        asyncio.run_coroutine_threadsafe(link.send(Invite(invited.rank, msgspec.to_builtins(invited))), loop).result()
        return lambda: None  # the parent watches every rank

    other_ranks: Any = invitation or spawn
    worker_loop = await asyncio.to_thread(
        WorkerLoop, engine_config, start.role, _HOST, start.card_share, 0, other_ranks
    )
    await worker_loop.start(cast(Registry, _ParentRegistry(link)))
    while True:
        await asyncio.sleep(_HEALTH_SECONDS)
        worker_loop.check_health()


async def _main() -> None:
    link = await Link.over(socket.socket(fileno=sys.stdin.fileno()))
    try:
        await _work(await link.receive(RankStart), link)
    except Exception as error:
        if not isinstance(error, BatonError):
            logging.exception("A worker failed")
        await link.send(Failed(str(error)))
    os._exit(1)  # its threads may never end


if __name__ == "__main__":
    logging.getLogger("batonserve.engine.config").setLevel(logging.ERROR)  # the parent has given those warnings
    asyncio.run(_main())
