"""The registry behind real sentinels, and servers that it cannot use."""

import asyncio
import contextlib
import os
import signal
import subprocess

import pytest
import redis
from reports import report
from served import eventually, redis_server

from batonserve.cluster.local.processes import free_port
from batonserve.errors import BatonError
from batonserve.router.registry.interface import RegistryError
from batonserve.router.registry.redis_registry import RedisRegistry
from batonserve.settings import make_settings

SECURED = "--requirepass", "p@ss", "--masterauth", "p@ss", "--repl-diskless-sync-delay", "0"


@contextlib.contextmanager
def sentinel(folder, primary_port):
    port = free_port()
    lines = [f"port {port}", "bind 127.0.0.1", "requirepass own", f"sentinel monitor main 127.0.0.1 {primary_port} 1"]
    lines += ["sentinel auth-pass main p@ss", "sentinel down-after-milliseconds main 1000"]
    lines += ["sentinel failover-timeout main 3000"]
    (config := folder / "sentinel.conf").write_text("\n".join(lines) + "\n")
    with subprocess.Popen(["redis-server", config, "--sentinel"], stdout=subprocess.PIPE, cwd=folder) as process:
        try:
            assert any(b"+slave" in line for line in process.stdout)
            yield port
        finally:
            process.kill()


def cause(url):
    async def ask():
        async with contextlib.aclosing(RedisRegistry(url, "topic", 600)) as registry:
            await registry.snapshot()

    with pytest.raises((RegistryError, ValueError)) as caught:
        asyncio.run(ask())
    return str(caught.value)


@pytest.mark.slow
@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
def test_the_registry_follows_a_failover(tmp_path, fault):
    async def scenario(url):
        async with contextlib.aclosing(RedisRegistry(url, "topic", 600)) as registry:
            await registry.publish(report("decode-a"), [])
            assert await registry.agree("goal", 7, b"kept") == b"kept"
            await asyncio.to_thread(eventually, lambda: replica.keys("*goal*"))
            os.kill(primary.info()["process_id"], fault)
            async with asyncio.timeout(120):
                while True:
                    with contextlib.suppress(RegistryError):
                        await registry.publish(report("decode-b"), [])
                        break
                    await asyncio.sleep(0.1)
            assert {member.report.id for member in await registry.snapshot()} == {"decode-a", "decode-b"}
            assert await registry.read("goal") == b"kept" and replica.info()["role"] == "master"

    ports = free_port(), free_port()
    primary, replica = (redis.Redis(port=port, password="p@ss", db=3) for port in ports)
    with contextlib.ExitStack() as running:
        running.enter_context(redis_server(tmp_path, *SECURED, port=ports[0]))
        running.enter_context(
            redis_server(tmp_path, *SECURED, "--replicaof", "127.0.0.1", str(ports[0]), port=ports[1])
        )
        eventually(lambda: replica.info()["master_link_status"] == "up")
        port = running.enter_context(sentinel(tmp_path, ports[0]))
        url = f"redis+sentinel://:p%40ss@127.0.0.1:{free_port()},127.0.0.1:{port}/main/3?sentinel_password=own"
        assert make_settings(model="m", redis=url).redis == url
        assert cause(url.replace("/main", "/other")) == "no sentinel answers with a working primary named 'other'"
        assert "it is a sentinel" in cause(f"redis://:own@127.0.0.1:{port}")
        asyncio.run(scenario(url))


def test_redis_cluster_and_a_url_without_a_name_are_refused(tmp_path):
    with redis_server(tmp_path, "--cluster-enabled", "yes", "--cluster-port", str(free_port())) as url:
        assert "Redis Cluster, which Baton does not support" in cause(url)
    with pytest.raises(BatonError, match="Redis Cluster is not supported"):
        make_settings(model="m", redis="redis+cluster://a:1,b:2")
    assert "/NAME" in cause("redis+sentinel://127.0.0.1:1")
