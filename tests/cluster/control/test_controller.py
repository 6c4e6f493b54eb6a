"""Live settings and relabelling, with real workers and Redis under two controllers."""

import asyncio
import json
import time

import pytest
import redis
from controllers import ingress
from in_process_cluster import until
from tiny import alone, engine_for, essence, prompt, record

from batonserve.router.control.role_assignment import Capacity
from batonserve.settings import make_settings


async def settings_at(controller):
    return (await controller.http.get("/config")).json()["settings"]


def test_a_busy_worker_changes_sides_and_its_answers_move_with_their_kv(run, checkpoints):
    requests = [record(prompt(40, seed), 600, seed) for seed in range(4)]
    expected = alone(engine_for(checkpoints.get()), requests)

    async def scenario(cluster):
        prefill, busy = await cluster.start("prefill"), await cluster.start("decode")
        leader = ingress(cluster, cluster.dispatcher, {"strict_pools": True})
        await leader.sync()
        follower = ingress(cluster, user_config={"strict_pools": True})
        step, busy.engine.step = busy.engine.step, lambda context: time.sleep(0.02) or step(context)
        answers = asyncio.gather(*map(cluster.answer, requests))
        await until(lambda: len(busy.engine.scheduler.running) == 4)
        spare = await cluster.start("decode")
        reply = await follower.http.put(f"/workers/{busy.id}/role", json={"role": "prefill"})
        assert (reply.json()["role"], reply.json()["home"], busy.role) == ("prefill", "decode", "prefill")
        assert [list(map(essence, answer)) for answer in await answers] == expected
        assert (spare.report().migrated_requests, spare.report().prefill_tokens) == (4, 0)
        assert leader.targets.wanted == {"prefill": 2, "decode": 1, "ingress": 1} and prefill.role == "prefill"
        assert cluster.counts == {"prefill": 1, "decode": 2, "ingress": 1}
        assert leader.targets.decisions[-1].reason == f"An operator moved {busy.id} to prefill"

        last = await follower.http.put(f"/workers/{spare.id}/role", json={"role": "prefill"})
        assert last.status_code == 400 and "decode.min_replicas" in last.text
        assert (await follower.http.put(f"/workers/{spare.id}/role", json={"role": "boss"})).status_code == 400
        assert (await follower.http.put("/workers/nobody/role", json={"role": "decode"})).status_code == 404

    run(scenario)


BAD = {
    "above decode.max_replicas": {"decode.min_replicas": 9, "prefill.first_token_ms": 1},
    "Try 'decode.max_replicas'": {"decode": {"max_replica": 4}},
    "decode.kv_pressure": {"decode.kv_pressure": "nan"},
    "must be a number": {"prefill.max_replicas": True},
    "'someday' is not a day": {"decode.schedule": "someday 08:00-09:00 1"},
    "gpu_budget is 2": {"gpu_budget": 2},
    "at most 5 workers": {"decode.max_replicas": 5},
    "one ingress": {"ingress.max_replicas": 2},
    "not what this route takes": [1],
    "larger than": {"x" * 2**14: 1},
}


def test_a_bad_edit_changes_nothing(run):
    async def scenario(cluster):
        controller = ingress(cluster, capacity=Capacity(5, 1))
        before = (await controller.http.get("/config")).json()
        for message, body in BAD.items():
            reply = await controller.http.patch("/config", json=body)
            assert reply.status_code in (400, 413) and message in reply.json()["error"]["message"]
        assert (await controller.http.patch("/config", content="[" * 9000)).status_code == 400
        assert (await controller.http.get("/config")).json() == before
        controller.declare({"decode": {"min_replicas": "many"}})
        after = (await controller.http.get("/config")).json()
        assert after["settings"] == before["settings"] and "decode.min_replicas" in after["refusal"]

    run(scenario)


def test_edits_from_two_ingresses_all_land_and_outlive_redis_and_the_ingresses(run):
    async def scenario(cluster):
        first, second = ingress(cluster), ingress(cluster)
        edits = {"Decode.Max-Replicas": "6", "decode.min_replicas": 1, "prefill.first_token_ms": 80, "gpu_budget": 7}
        senders = zip([first, second] * 2, edits.items(), strict=True)
        await asyncio.gather(*(controller.http.patch("/config", json=dict([edit])) for controller, edit in senders))
        settings = await settings_at(first)
        assert [settings[key.lower().replace("-", "_")] for key in edits] == [6, 1, 80, 7]

        store = redis.from_url(cluster.url)
        store.flushall()
        await until(lambda: store.keys("*doc:goal"))
        assert await settings_at(first) == settings
        first.close()
        second.close()
        third = ingress(cluster)
        assert await settings_at(third) == settings

        third.declare({"decode": {"inter_token_ms": 20, "min_replicas": 2}})  # the second is as it was declared
        assert await settings_at(third) == settings | {"decode.inter_token_ms": 20}
        await third.edit({"decode.min_replicas": 5})
        await until(lambda: cluster.counts["decode"] == 5)  # so it has come to lead

    run(scenario)


@pytest.mark.slow
def test_a_schedule_is_followed_and_the_next_leader_knows_the_first_size(run):
    async def scenario(cluster):
        first = ingress(cluster)
        await first.edit({"decode.max_replicas": 5, "decode.upscale_delay_s": 0})
        await until(lambda: first.targets.history.pools)
        began = first.targets.history.pools["workers"].began
        await first.http.patch("/config", json={"decode.schedule": "daily 00:00-24:00 4"})
        await until(lambda: cluster.counts["decode"] == 4)
        assert first.targets.decisions[-1].reason == "Growing to 5 workers, because the schedule asks for that many"
        first.close()

        second = ingress(cluster)
        await second.edit({"decode.schedule": "daily 00:00-24:00 5"})
        await until(lambda: cluster.counts["decode"] == 5)
        history = second.targets.history.pools["workers"]
        assert (history.began, history.first_size) == (began, 3)

    run(scenario)


@pytest.mark.parametrize("version", [1, 2, 3])
def test_a_stored_desired_state_is_read_by_its_version(run, version):
    async def scenario(cluster):
        declared = make_settings(model="m", decode=2).live().flat()
        desired = {"version": version, "revision": 7, "settings": {"decode.max_replicas": 3}, "declared": declared}
        redis.from_url(cluster.url).hset(
            "baton:1:{topic}:doc:goal", mapping={"revision": 7, "document": json.dumps(desired)}
        )
        reply = await ingress(cluster).http.patch("/config", json={"decode.min_replicas": 3})
        if version < 3:
            assert (reply.json()["revision"], reply.json()["settings"]["decode.max_replicas"]) == (8, 3)
        else:
            assert reply.status_code == 503 and "has version 3" in reply.text

    run(scenario)
