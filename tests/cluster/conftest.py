import asyncio
import contextlib
import gc

import pytest

KEY = "a key"


@pytest.fixture(scope="session")
def featured(checkpoints):
    """A cluster on IPv6 with KV over TCP and every option turned on, over a model that reasons and calls tools."""
    from served import Served

    flags = {
        "--device": "cpu",
        "--cpu-threads": 1,
        "--decode": 2,
        "--max-num-seqs": 8,
        "--num-gpu-blocks-override": 600,
        "--kv-transport": "tcp",
        "--swap-space": 0.05,
        "--scheduler-ttl": 8,
        "--host": "::1",
        "--api-key": KEY,
        "--allowed-origins": "https://a.example, https://b.example/",
        "--reasoning-parser": "qwen3",
        "--early-stop-config": '{"enable_early_stop": true, "window_size": 1000, "threshold": 1e-30}',
    }
    with Served(
        checkpoints.chatty(), *(part for flag in flags.items() for part in flag), host="[::1]", key=KEY
    ) as served:
        yield served


@pytest.fixture
def run(checkpoints, tmp_path):
    """Runs a scenario against a `stations.Cluster`."""
    from served import redis_server
    from stations import Cluster

    async def within(scenario, url, folder):
        async with contextlib.AsyncExitStack() as ending:
            await scenario(Cluster(folder or checkpoints.get(), url, ending))

    with redis_server(tmp_path) as url:
        yield lambda scenario, folder=None: asyncio.run(within(scenario, url, folder))
    gc.unfreeze()  # which a worker froze
