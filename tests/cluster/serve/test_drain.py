"""An ingress's side of a graceful shutdown, and the limit on open files, without a cluster."""

import asyncio
import contextlib
import json
import resource
import socket
import subprocess
import sys
import time

import httpx
import pytest
from http_ingress import stalled_reply
from served import ENVIRONMENT, baton, eventually

from batonserve.cluster.local.processes import free_port, has_unsent_bytes
from batonserve.cluster.serve.drain import Drain
from batonserve.cluster.serve.stop_order import StopOrder, all_drained, write_stop_order


@pytest.mark.parametrize(
    ("path", "streamed", "status", "ending"),
    [
        ("/v1/completions", True, 200, "\ndata: "),
        ("/api/extra/generate/stream", True, 200, "\nevent: error\ndata: "),
        ("/v1/completions", False, 503, ""),
    ],
)
def test_a_request_holds_the_drain_until_the_deadline_and_then_gets_an_error(tmp_path, path, streamed, status, ending):
    async def scenario():
        begun = asyncio.Event()
        closed = asyncio.Event()

        @contextlib.contextmanager
        def stall():
            try:
                yield begun.set()
            finally:
                closed.set()

        app = stalled_reply(streamed, [{"text": "a"}], stall)
        transport = httpx.ASGITransport(Drain(tmp_path).middleware(app))
        async with httpx.AsyncClient(transport=transport, base_url="http://ingress") as client:
            request = asyncio.create_task(client.post(path))
            await begun.wait()
            write_stop_order(tmp_path, StopOrder("Later.", time.monotonic() + 600))
            await asyncio.sleep(0.2)
            assert (await client.get("/health")).status_code == 503
            assert not request.done() and not all_drained(tmp_path)
            write_stop_order(tmp_path, StopOrder("Now.", time.monotonic()))
            reply = await request
        await closed.wait()
        await asyncio.to_thread(eventually, lambda: all_drained(tmp_path))
        return reply

    reply = asyncio.run(scenario())
    ids = [line for line in reply.text.splitlines() if line.startswith("id: ")]
    assert ids == ids[:1] * 2 * streamed  # so that its client can go on from the last token
    error = reply.text.rpartition(ending)[2] if ending else reply.text
    assert (reply.status_code, json.loads(error)["error"]["message"]) == (status, "Now.")


def test_a_reply_is_unsent_until_its_client_has_taken_it():
    with socket.create_server(("127.0.0.1", 0)) as listener, socket.create_connection(listener.getsockname()) as client:
        port = listener.getsockname()[1]
        with listener.accept()[0] as server:
            assert not has_unsent_bytes(port)
            size = server.send(bytes(2**25), socket.MSG_DONTWAIT)
            assert has_unsent_bytes(port)
            client.recv(size, socket.MSG_WAITALL)
            eventually(lambda: not has_unsent_bytes(port))


def limited_to(soft, hard):
    return lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


@pytest.mark.parametrize(("hard", "concurrency"), [(8192, 4096), (2048, 1536)])
def test_the_soft_limit_is_raised_and_the_default_concurrency_fits_the_hard_one(hard, concurrency):
    script = """import socket
from batonserve.cluster.local.open_files import fit_concurrency
from batonserve.settings import make_settings
print(len([socket.socket() for _ in range(fit_concurrency(make_settings(model="toy")).max_concurrency)]))"""
    command = [sys.executable, "-c", script]
    result = subprocess.run(command, env=ENVIRONMENT, capture_output=True, text=True, preexec_fn=limited_to(1024, hard))
    assert result.stdout == f"{concurrency}\n" and ("LimitNOFILE" in result.stderr) == (concurrency < 4096)


def test_a_concurrency_beyond_the_hard_limit_is_refused_with_the_cure():
    result = baton("serve", "toy", "--port", free_port(), "--max-concurrency", 2000, preexec_fn=limited_to(1024, 2048))
    assert result.returncode == 1 and "needs 2512 open files, and the hard limit is 2048. Raise" in result.stderr
