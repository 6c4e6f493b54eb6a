"""Several API keys before real workers, on two ingresses."""

import asyncio
import json

import pytest
from http_ingress import ADMIN, serve
from in_process_cluster import until
from tiny import prompt

from batonserve.router.control import tenants

ONE, TWO = "the-key-of-team-one", "the-key-of-team-two"
BODY = {"prompt": prompt(70), "max_tokens": 8, "ignore_eos": True, "seed": 1, "logprobs": 0}


def bearing(key):
    return {"authorization": f"Bearer {key}"}


async def ask(http, key, **changes):
    return await http.post("/v1/completions", json=BODY | changes, headers=bearing(key))


@pytest.fixture
def keys_file(tmp_path, monkeypatch):
    def write(**limits):
        keys = [{"name": "one", "key": ONE} | limits, {"name": "two", "key": TWO}]
        path.write_text(json.dumps({"keys": keys}))
        return str(path)

    monkeypatch.setattr(tenants, "POLL_SECONDS", 0.02)
    path = write.path = tmp_path / "keys.yaml"
    return write


def test_each_key_has_its_own_cache_and_usage_and_all_get_the_same_bits(run, keys_file):
    async def scenario(cluster):
        _, reader = [await cluster.start(role) for role in ("prefill", "decode")]
        _, http = await serve(cluster, api_key=["first", "second"], api_keys_file=keys_file())
        keys = [ONE, TWO, "first", "second"]
        replies = [(await ask(http, key)).json() for key in keys * 2]
        cached = [reply["usage"]["prompt_tokens_details"]["cached_tokens"] for reply in replies]
        assert cached == [0] * 4 + [64] * 4 and reader.report().kv_bytes_received
        assert all(reply["choices"] == replies[0]["choices"] for reply in replies)
        for salt in ("one", cluster.dispatcher.state.report.id):
            reply = await ask(http, TWO, cache_salt=salt)
            assert reply.json()["usage"]["prompt_tokens_details"]["cached_tokens"] == 0

        counts = {"open": 0, "requests": 2, "refused": 0, "prompt_tokens": 140, "cached_tokens": 64}
        seen = (await http.get("/v1/cluster", headers=bearing(ONE))).json()["api_keys"]
        assert seen == [{"name": "one", "generated_tokens": 16} | counts]
        own, every = [(await http.get("/metrics", headers=bearing(key))).text for key in ("second", ADMIN)]
        assert 'key="key-2",model_name="m"} 16.0' in own and 'key="one"' not in own
        assert every.count("baton_key_generated_tokens_total{") == 4

    run(scenario)


def test_limits_hold_across_ingresses_and_follow_the_file(run, keys_file):
    async def scenario(cluster):
        worker = await cluster.start("decode")
        path = keys_file(max_concurrency=1)
        here, http = await serve(cluster, api_keys_file=path)
        there, other = await serve(cluster, cluster.another_dispatcher(), api_keys_file=path)
        await until(lambda: len(here.ingresses) == len(there.ingresses) == 2)
        one = there.tenants.find(ONE.encode())

        scheduler = worker.engine.scheduler
        schedule, scheduler.schedule = scheduler.schedule, lambda *_: None
        held = asyncio.create_task(ask(http, ONE))
        await until(lambda: one.open_elsewhere)
        for ingress in (http, other):
            reply = await ask(ingress, ONE)
            assert (reply.status_code, reply.headers["retry-after"]) == (
                429,
                "1",
            ) and "1 requests at once" in reply.text
        keys_file(tokens_per_minute=60)
        await until(lambda: one.key.tokens_per_minute)
        scheduler.schedule = schedule
        assert (await held).status_code == 200

        assert (await ask(other, ONE, prompt=prompt(200))).status_code == 200
        reply = await ask(other, ONE)
        assert reply.status_code == 429 and 100 < int(reply.headers["retry-after"]) < 230
        assert (await ask(other, TWO)).status_code == 200

        for spoil in (keys_file.path.unlink, lambda: keys_file.path.write_text(f"keys: [{TWO}")):
            before = there.problems
            spoil()
            await until(lambda before=before: there.problems.get(there.ingresses[0].id) not in (None, *before.values()))
            problems = (await other.get("/v1/cluster", headers=bearing(TWO))).json()["problems"]
            assert "keys.yaml" in problems[0]["cause"] and TWO not in str(problems)
            assert (await ask(other, "none")).status_code == 401
        keys_file.path.write_text("keys: []")
        await until(lambda: not there.problems)
        assert (await ask(other, TWO)).status_code == 401

    run(scenario)
