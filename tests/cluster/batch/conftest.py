import asyncio
import contextlib
import threading
from unittest import mock

import pytest


@pytest.fixture(scope="package")
def start_ingress(tmp_path_factory):
    """Gives the URL of an ingress before a prefill and a decode worker, which run on another thread."""
    from http_ingress import serve
    from in_process_cluster import Cluster
    from served import redis_server

    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    ending = contextlib.AsyncExitStack()
    clusters = {}

    async def start(folder, settings):
        if folder not in clusters:
            redis = ending.enter_context(redis_server(tmp_path_factory.mktemp("redis")))
            clusters[folder] = Cluster(folder, redis, ending)
            with mock.patch("gc.freeze"):
                await clusters[folder].start("prefill")
                await clusters[folder].start("decode")
        _, http = await serve(clusters[folder], clusters[folder].another_dispatcher(), **settings)
        return str(http.base_url)

    yield lambda folder, **settings: asyncio.run_coroutine_threadsafe(start(folder, settings), loop).result()
    asyncio.run_coroutine_threadsafe(ending.aclose(), loop).result()
    loop.call_soon_threadsafe(loop.stop)


@pytest.fixture(scope="package")
def ingress_url(start_ingress, checkpoints):
    return start_ingress(checkpoints.chatty(), enable_responses_store=True)


@pytest.fixture
def proxy(ingress_url):
    from batches import proxy_to

    with proxy_to(ingress_url) as proxy:
        yield proxy


@pytest.fixture
def batch(proxy, tmp_path, monkeypatch):
    from batches import Batch
    from http_ingress import KEY

    monkeypatch.setattr("batonserve.cluster.batch.retries._FIRST_PAUSE_SECONDS", 0.001)
    return Batch(tmp_path, "--url", proxy.url, "--api-key", KEY)
