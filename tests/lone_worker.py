"""A worker in a process of its own, outside Ray, that joins a running cluster through its Redis."""

import contextlib
import json
import subprocess
import sys
import time


@contextlib.contextmanager
def lone_worker(served, role, port=0, skew=0, **settings):
    """`skew` is how far its clocks are ahead. Gives its entry at /v1/cluster, once it has joined."""
    from served import ENVIRONMENT, eventually

    arguments = json.dumps([role, port, skew, served.settings | settings])
    with subprocess.Popen([sys.executable, __file__, arguments], env=ENVIRONMENT) as process:
        try:
            yield eventually(lambda: next((w for w in served.workers() if w["pid"] == process.pid), None))
        finally:
            process.kill()


def main(role, port, skew, values):
    for name in ("time", "monotonic"):
        setattr(time, name, lambda clock=getattr(time, name): clock() + skew)  # noqa: B008
    import asyncio

    from batonserve.cluster.worker.worker_loop import WorkerLoop
    from batonserve.engine.config import make_engine_config
    from batonserve.router.registry.redis_registry import RedisRegistry
    from batonserve.settings import make_settings

    async def serve():
        settings = make_settings(**values)
        worker_loop = WorkerLoop(make_engine_config(settings), role, "127.0.0.1", 0, port)
        await worker_loop.start(RedisRegistry(settings.redis, settings.scheduler_topic, settings.scheduler_ttl))
        await asyncio.Event().wait()

    asyncio.run(serve())


if __name__ == "__main__":
    main(*json.loads(sys.argv[1]))
