"""Streams that go on in another cluster, with real workers."""

import asyncio
import dataclasses
import re
from pathlib import Path

import httpx
from http_ingress import serve, sse
from in_process_cluster import until
from tiny import prompt

BODY = {"prompt": prompt(70), "max_tokens": 30, "ignore_eos": True, "logprobs": 1, "stream": True}
BODY |= {"stream_options": {"include_usage": True}}


async def started(cluster, *roles, **settings):
    for role in roles:
        await cluster.start(role, **settings)
    controller, http = await serve(cluster)
    await until(lambda: len(controller.workers) == len(roles))
    return http


def test_a_stream_goes_on_after_a_restart_but_not_on_other_weights_or_numerics(run):
    whole = []

    async def ask(http, place):
        return await http.post("/v1/completions", json=BODY, headers={"last-event-id": whole[place][0]})

    async def first(cluster):
        http = await started(cluster, "prefill", "decode")
        whole.extend(sse((await http.post("/v1/completions", json=BODY)).text))
        assert '"cached_tokens":0' in whole[-2][1] and sse((await ask(http, 9)).text) == whole[10:]

    async def restarted(cluster):
        _, http = await serve(cluster)
        waiting = asyncio.create_task(ask(http, 20))
        await asyncio.sleep(0.1)
        worker = await cluster.start("decode", max_num_batched_tokens=16, max_num_seqs=4)
        assert sse((await waiting).text) == whole[21:]
        worker.probe = dataclasses.replace(worker.probe, numerics="of another card")
        await until(lambda: cluster.dispatcher.fleet.reports[0].numerics_fingerprint == "of another card")
        reply = await ask(http, 20)
        assert reply.status_code == 409 and "other numerics" in reply.text

    async def other_weights(cluster):
        reply = await ask(await started(cluster, "decode", load_format="dummy"), 20)
        assert reply.status_code == 409 and "other weights" in reply.text

    for scenario in (first, restarted, other_weights):
        run(scenario)


def test_the_documented_client_outlives_connections_that_break_anywhere(featured, monkeypatch):
    page = Path(__file__).parents[3].joinpath("docs/failures.md").read_text()
    client = {}
    exec(re.search(r"```python\n(import json.*?)```", page, re.DOTALL)[1], client)
    lengths, read_lines = iter([7, 2, 30, 12]), httpx.Response.iter_lines

    def breaking(reply):
        lines = read_lines(reply)
        yield from (line for _, line in zip(range(next(lengths, 10**6)), lines, strict=False))
        raise httpx.ReadError("reset")

    monkeypatch.setattr(httpx.Response, "iter_lines", breaking)
    body = BODY | {"return_token_ids": True, "stream_options": None, "n": 2}
    chunks = list(client["events"](f"{featured.url}/v1/completions", body, featured.http.headers))
    assert next(lengths, None) is None and len({chunk["id"] for chunk in chunks}) == 1
    again = featured.http.post("/v1/completions", json=body | {"stream": False, "seed": chunks[0]["seed"]}).json()
    for choice in again["choices"]:
        own = [chunk["choices"][0] for chunk in chunks if chunk["choices"][0]["index"] == choice["index"]]
        assert [each["token_ids"] for each in own] == [[token] for token in choice["token_ids"]]
