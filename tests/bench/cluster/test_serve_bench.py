"""The load generator against a small server of the test's own, and the arithmetic of its report."""

import asyncio

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as Server

from batonserve.bench.cluster import serve
from batonserve.bench.cluster.load import Target, Timing, send_load
from batonserve.bench.workloads.traces import Arrival

CHUNK = b'data: {"choices": [{"text": "x"}]}\n\n'
ENDINGS = {1: b"data: [DONE]\n\n", 2: b'data: {"error": {"message": "gone"}}\n\n', 3: b""}


def send(arrivals, concurrency, together):
    """The server answers only once `together` requests are open. It gives the most that ever were."""
    barrier, open_now, most = asyncio.Barrier(together), 0, 0

    async def models(_):
        return web.json_response({"data": [{"id": "m"}]})

    async def complete(request):
        nonlocal open_now, most
        body = await request.json()
        open_now += 1
        most = max(most, open_now)
        await barrier.wait()
        open_now -= 1
        if (body["model"], request.headers["authorization"]) != ("m", "Bearer key") or body[
            "max_tokens"
        ] not in ENDINGS:
            return web.Response(status=400, text="no")
        return web.Response(body=CHUNK * 2 + ENDINGS[body["max_tokens"]])

    async def scenario():
        app = web.Application()
        app.add_routes([web.get("/v1/models", models), web.post("/v1/completions", complete)])
        async with Server(app) as server:
            target = Target(str(server.make_url("/v1/")), api_key="key")
            return await send_load(target, arrivals, ["a"] * len(arrivals), concurrency)

    return asyncio.run(scenario()), most


def test_a_closed_loop_holds_its_concurrency_and_an_open_one_does_not_wait():
    arrivals = serve.pace([Arrival(1, 1)] * 6, rate=1000, speed=1)
    assert send(arrivals, 2, together=2)[1] == 2
    timings, most = send(arrivals, None, together=6)
    assert most == 6 and [timing.sent for timing in timings] == [arrival.seconds for arrival in arrivals]
    assert {(timing.tokens, timing.error) for timing in timings} == {(2, None)}


def test_each_way_to_fail_is_counted():
    timings, _ = send([Arrival(1, output) for output in (2, 3, 4)], None, together=1)
    assert [timing.error for timing in timings] == [
        "{'message': 'gone'}",
        "the stream ended without [DONE]",
        "HTTP 400: no",
    ]


def test_the_report(tmp_path):
    timings = [
        Timing(0.0, [0.1, 0.12, 0.14], 3),
        Timing(1.0, [1.7, 1.72], 4),  # a late first token
        Timing(1.0, [1.3, 2.0], 3),  # a long gap
        Timing(1.0, error="HTTP 503"),
    ]
    objective = serve.Objective(500, 50)
    report = serve.summarise(timings, objective, {"server": 7e-6})
    assert report["first_token_ms"]["p50"] == pytest.approx(300) and report["gap_ms"]["p100"] == pytest.approx(700)
    assert (report["output_tokens_per_second"], report["goodput_requests_per_second"]) == (5, 0.5)
    assert (report["share_meeting_objective"], report["errors"]) == (0.25, {"HTTP 503": 1})
    assert report["cpu_us_per_chunk"] == {"server": pytest.approx(1)}
    assert "1 failed with 'HTTP 503'" in serve.table(report).caption
    serve.plot(timings, objective, tmp_path / "plot.png")
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
