"""A change of weights on real workers, under two controllers."""

import asyncio
import copy
import shutil

import pytest
import redis
from controllers import ingress
from in_process_cluster import until
from tiny import alone, engine_for, essence, prompt, record

SHORT, LONG = record(prompt(70), 10, 1), record(prompt(70), 300, 1)


@pytest.fixture(scope="module")
def models(checkpoints):
    """Two folders, each with its answers."""
    folders = checkpoints.mixture(), checkpoints.mixture(seed=1)
    return [(str(folder), *alone(engine_for(folder), [SHORT, LONG])) for folder in folders]


async def answer(controller, request):
    return [
        essence(output) async for batch in controller.dispatcher.generate(copy.deepcopy(request)) for output in batch
    ]


def hold(worker):
    """Let it step only while the event is set."""
    going, step = asyncio.Event(), worker.engine.step
    worker.engine.step = lambda context: (
        step(context) if going.is_set() or worker.engine.scheduler.generated_tokens < 5 else []
    )
    return going


def test_streams_end_on_their_weights_and_new_requests_wait_for_the_new(run, models):
    (old, _, old_long), (new, new_short, _) = models

    async def scenario(cluster):
        prefill, dying = await cluster.start("prefill"), await cluster.start("decode", swap_space=0.01)
        leader = ingress(cluster, cluster.dispatcher)
        await leader.sync()
        follower, going = ingress(cluster), hold(dying)
        running = asyncio.create_task(answer(follower, LONG))
        await until(lambda: dying.engine.scheduler.generated_tokens >= 5)
        heir, before = await cluster.start("decode"), leader.dispatcher.fleet.fingerprint()
        change = asyncio.create_task(leader.http.put("/weights", json={"folder": new}))
        await until(lambda: follower.dispatcher.fleet.weights_serial)
        waiting = asyncio.create_task(answer(follower, SHORT))
        await until(lambda: any(report.older_answers for report in leader.ingresses))
        assert not (change.done() or waiting.done() or heir.report().weights_serial or going.is_set())
        dying.engine.step = None  # which fails its loop
        assert await running == old_long and await waiting == new_short
        assert (await change).json()["system_fingerprint"] not in (before, None)
        assert not prefill.engine.cache.cached_tokens(prefill.engine.prepare("", LONG)) > len(SHORT.tokens)

        redis.from_url(cluster.url).flushall()
        late = await cluster.start("decode")
        await until(lambda: late.report().weights_serial)
        assert late.engine.fingerprint == heir.engine.fingerprint
        assert (await leader.http.get("http://ingress/v1/cluster")).json()["weights"] == new

    run(scenario, old)


def test_a_change_that_fails_leaves_the_cluster_as_it_was(run, models, checkpoints, tmp_path):
    (old, old_short, old_long), (new, _, _) = models
    vanishing = shutil.copytree(new, tmp_path / "vanishing")

    async def scenario(cluster):
        worker, controller = await cluster.start("decode"), ingress(cluster, cluster.dispatcher, prefill=0, decode=1)
        causes = {"/absent": "Cannot read", str(checkpoints.get()): "differs", "near": "regex", "/a\nb": "regex"}
        for folder, cause in causes.items():
            refusal = await controller.http.put("/weights", json={"folder": folder})
            assert refusal.status_code == 400 and cause in refusal.text and not controller.desired.weights

        going, running = hold(worker), asyncio.create_task(answer(controller, LONG))
        await until(lambda: worker.engine.scheduler.generated_tokens >= 5)
        assert (
            "took over 0.5 s"
            in (await controller.http.put("/weights", json={"folder": new, "timeout_seconds": 0.5})).text
        )
        change = asyncio.create_task(controller.http.put("/weights", json={"folder": str(vanishing)}))
        await until(lambda: controller.weights.folder)
        shutil.rmtree(vanishing)
        going.set()
        assert await running == old_long and "could not load it" in (await change).text
        assert await answer(controller, SHORT) == old_short

    run(scenario, old)


@pytest.mark.parametrize("parallelism", ["tensor_parallel_size", "data_parallel_size"])
def test_a_parallel_group_changes_its_weights_and_goes_back(run, models, parallelism):
    async def scenario(cluster):
        await cluster.start("decode", **{parallelism: 2}, enable_expert_parallel=True)
        controller = ingress(cluster, cluster.dispatcher, prefill=0, decode=1)
        for folder, expected in ((models[1][0], models[1][1]), (None, models[0][1])):
            assert (await controller.http.put("/weights", json={"folder": folder})).status_code == 200
            assert await answer(controller, SHORT) == expected

    run(scenario, models[0][0])
