import asyncio
import contextlib
import gc
import weakref

from http_ingress import stalled_reply

from batonserve.cluster.serve.garbage_collection import GarbageCollection
from batonserve.router.api.event_stream import EventStream
from batonserve.router.call import Call, serving
from batonserve.router.tenant import Tenant

MIB = 2**20


def test_all_objects_are_collected_only_after_minutes_or_growth():
    collection = GarbageCollection(0, 500 * MIB)
    moments = [(1, 600), (2, 630), (3, 700), (4, 400), (5, 530), (304, 530), (305, 530)]
    assert [collection.generation(now, size * MIB) for now, size in moments] == [1, 2, 1, 1, 2, 1, 2]


def test_a_stream_that_its_client_leaves_is_freed_without_the_collector():
    async def serve():
        scope = {"type": "http", "path": "/v1/completions", "headers": []}
        has_begun = asyncio.Event()

        async def send(message):
            assert scope  # a server's `send` leads to it too
            has_begun.set()

        async def receive():
            await has_begun.wait()
            return {"type": "http.disconnect"}

        with serving(Call(Tenant())):
            await stalled_reply(True, [{"type": "ping"}], contextlib.nullcontext)(scope, receive, send)
        return weakref.ref(EventStream.of(scope))

    gc.disable()
    try:
        assert asyncio.run(serve())() is None
    finally:
        gc.enable()
