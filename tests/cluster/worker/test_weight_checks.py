"""Workers and ranks load only the weights that were meant, whatever has happened to their folders."""

import asyncio
import dataclasses
import json
import shutil

import psutil
import pytest
import redis
from controllers import ingress
from in_process_cluster import follower_thread, in_thread, until
from tiny import alone, config_for, engine_for, essence, prompt, record

from batonserve import LLM, BatonError, SamplingParams
from batonserve.cluster.distributed.data_parallel import DataParallelGroup
from batonserve.cluster.distributed.rendezvous import attend, gather
from batonserve.cluster.distributed.tensor_parallel import TensorParallelGroup
from batonserve.engine import rank as rank_module
from batonserve.engine.builder import build_engine, load_kernels, open_model
from batonserve.errors import RequestError
from batonserve.messages import Reload, StartFailure
from batonserve.models.decoder import Decoder
from batonserve.router.control.desired_state import read_chosen_weights
from batonserve.router.dispatch import fleet as fleet_module
from batonserve.router.registry.memory_registry import MemoryRegistry
from batonserve.router.registry.redis_registry import RedisRegistry

REQUEST = record(prompt(20), 5, 1)


@pytest.fixture(scope="module")
def models(checkpoints):
    return checkpoints.mixture(), checkpoints.mixture(seed=1)


@pytest.fixture(scope="module")
def expected(models):
    return [alone(engine_for(folder), [REQUEST])[0] for folder in models]


@pytest.fixture
def folder(models, tmp_path):
    return shutil.copytree(models[0], tmp_path / "served")


def overwrite(folder, model):
    shutil.copytree(model, folder, dirs_exist_ok=True)


def digest_of(folder):
    return open_model(config_for(folder)).weights.digest


async def answer(cluster):
    return list(map(essence, await cluster.answer(REQUEST)))


def test_a_worker_refuses_other_weights_or_another_config_and_takes_a_fresh_copy(folder, models):
    engine_config = dataclasses.replace(config_for(folder), start_digest=digest_of(folder))
    overwrite(folder, models[1])
    with pytest.raises(BatonError, match="not those that the cluster started with"):
        open_model(engine_config)
    overwrite(folder, models[0])
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"rms_norm_eps": 0.1}))
    with pytest.raises(BatonError, match=r"differs .* in epsilon"):
        open_model(engine_config)
    (folder / "config.json").write_text(json.dumps(dict(reversed(config.items()))))
    assert open_model(engine_config).weights.digest == engine_config.start_digest


def test_a_worker_starts_on_an_operator_s_weights_without_the_original(folder, models, expected):
    start = digest_of(folder)
    chosen = Reload(3, str(models[1]), digest_of(models[1]), (start,))
    engine_config = dataclasses.replace(config_for(folder), start_digest=start, chosen_weights=chosen)
    shutil.rmtree(folder)
    assert alone(build_engine(engine_config), [REQUEST]) == [expected[1]]


def test_files_that_change_while_they_load_are_refused(folder, models):
    engine_config = config_for(folder)
    opened = open_model(engine_config)
    engine = engine_for(models[0])
    engine.rank.check(str(folder))
    overwrite(folder, models[1])
    for load in (lambda: build_engine(engine_config, opened=opened), lambda: engine.rank.load(str(folder))):
        with pytest.raises(BatonError, match="changed while it was being loaded"):
            load()


def test_an_update_that_stops_part_of_the_way_must_be_repeated(folder, models, monkeypatch):
    def overwrite_and_load(self, weights):
        overwrite(folder, models[0])
        load(self, weights)

    greedy = SamplingParams(temperature=0, max_tokens=4)
    llm = LLM(models[1], max_model_len=256)
    before = llm.generate([prompt(20)], greedy, use_tqdm=False)
    load = Decoder.load
    with monkeypatch.context() as patched, pytest.raises(BatonError, match="changed while it was being loaded"):
        patched.setattr(Decoder, "load", overwrite_and_load)
        llm.update_weights(folder)
    with pytest.raises(BatonError, match="stopped part of the way"):
        llm.generate([prompt(20)], greedy, use_tqdm=False)
    llm.update_weights(models[1])
    assert llm.generate([prompt(20)], greedy, use_tqdm=False)[0].outputs == before[0].outputs


@pytest.mark.parametrize("kind", ["tensor_parallel_size", "data_parallel_size"])
def test_a_parallel_group_whose_later_rank_has_other_files_does_not_start(models, kind):
    settings = {kind: 2, "enable_expert_parallel": True, "backend": "torch"}
    first, later = (config_for(folder, **settings).for_rank("decode", rank) for rank, folder in enumerate(models))

    def peer(invitation):
        kernels = load_kernels(later)
        build_engine(
            later,
            kernels,
            rank_group=DataParallelGroup(attend(later, kernels.backend, "127.0.0.1", invitation), 1, lambda: None),
        )

    def spawn(invitation):
        if kind == "tensor_parallel_size":
            return follower_thread(later, invitation)
        in_thread(peer, invitation)
        return lambda: None

    kernels = load_kernels(first)
    rendezvous = gather(first, kernels.backend, "127.0.0.1", spawn)
    rank_group = (
        TensorParallelGroup(rendezvous)
        if kind == "tensor_parallel_size"
        else DataParallelGroup(rendezvous, 0, lambda: None)
    )
    with pytest.raises(BatonError, match="Rank 1 has other weights or another config than rank 0"):
        build_engine(first, kernels, rank_group=rank_group)
    rank_group.close()


@pytest.mark.parametrize("kind", ["tensor_parallel_size", "data_parallel_size"])
def test_a_parallel_group_whose_later_rank_has_other_files_keeps_its_weights(run, models, expected, monkeypatch, kind):
    def on_its_node(engine_config, kernels, folder, digest):
        return open_weights(engine_config, kernels, str(models[0]) if engine_config.rank else folder, digest)

    open_weights = rank_module.open_weights
    monkeypatch.setattr(rank_module, "open_weights", on_its_node)

    async def scenario(cluster):
        worker = await cluster.start("decode", **{kind: 2}, enable_expert_parallel=True)
        controller = ingress(cluster, cluster.dispatcher, prefill=0, decode=1)
        refusal = await controller.http.put("/weights", json={"folder": str(models[1])})
        assert refusal.status_code == 400 and "nothing has changed" in refusal.text
        for each in cluster.worker_loops:  # as from a desired state that has no hash
            cluster.dispatcher.workers.tell(each.report(), Reload(9, str(models[1])))
        controller.close()
        await until(lambda: all(each._reloader.error for each in cluster.worker_loops))
        await until(lambda: all(member.report.weights_error for member in cluster.dispatcher.fleet.members))
        assert worker.report().weights_serial == 0 and await answer(cluster) == expected[0]

    run(scenario, models[0])


def test_a_folder_that_changes_after_its_check_is_not_loaded(run, folder, models, expected, tmp_path):
    chosen = shutil.copytree(models[1], tmp_path / "chosen")

    async def scenario(cluster):
        await cluster.start("decode")
        controller = ingress(cluster, cluster.dispatcher, prefill=0, decode=1)

        async def put(path):
            return await controller.http.put("/weights", json={"folder": path and str(path)})

        async def overwriting(revise):
            overwrite(chosen, models[0])
            await ask(revise)

        ask = controller.ask
        controller.ask = overwriting
        assert "not those that were checked" in (await put(chosen)).text and controller.weights == Reload()
        controller.ask = ask

        overwrite(folder, models[1])  # a trainer that saves over the served folder
        assert (await put(folder)).is_success and await answer(cluster) == expected[1]
        refusal = await put(None)
        assert refusal.status_code == 400 and "not those that the cluster started with" in refusal.text
        assert await answer(cluster) == expected[1]

    run(scenario, folder)


def test_a_choice_in_a_lasting_topic_is_void_for_a_start_on_other_weights(run, models, expected):
    async def scenario(cluster):
        controller = ingress(cluster, cluster.dispatcher, prefill=0, decode=1)
        earlier = Reload(7, "/gone", "its hash", ("the hash of an earlier start",))
        await controller.ask(lambda desired: desired.with_weights("m", earlier, ""))
        await cluster.start("decode")
        assert await answer(cluster) == expected[0]
        assert (await controller.http.get("http://ingress/v1/cluster")).json()["weights"] is None

    run(scenario, models[0])


def test_a_stored_choice_without_a_hash_still_holds_and_its_lost_folder_gives_503(
    run, models, expected, tmp_path, monkeypatch
):
    monkeypatch.setattr(fleet_module, "_OUTAGE_BEATS", 0)
    monkeypatch.setattr("batonserve.cluster.worker.weight_reloader._RETRY_SECONDS", 0)
    chosen = tmp_path / "chosen"
    weights = {"m": {"type": "Reload", "serial": 4, "folder": str(chosen)}}
    stored = {"version": 1, "revision": 4, "settings": {}, "declared": {}, "moves": {}, "cause": "", "weights": weights}

    async def scenario(cluster):
        redis.from_url(cluster.url).hset(
            "baton:1:{topic}:doc:goal", mapping={"revision": 4, "document": json.dumps(stored)}
        )
        assert await read_chosen_weights(cluster.dispatcher.fleet.registry, "m") == Reload(4, str(chosen))
        await cluster.start("decode")
        controller = ingress(cluster, cluster.dispatcher, prefill=0, decode=1)
        await controller.sync()
        with pytest.raises(RequestError, match=r"No worker can serve\. Cannot read") as refusal:
            await answer(cluster)
        assert refusal.value.status == (await controller.http.get("http://ingress/health")).status_code == 503
        (problem,) = (await controller.http.get("http://ingress/v1/cluster")).json()["problems"]
        assert str(chosen) in problem["cause"]
        chosen.symlink_to(models[1])
        await until(lambda: not cluster.dispatcher.fleet.problems)
        assert await answer(cluster) == expected[1]

    run(scenario, models[0])


def test_both_registries_keep_a_failure_until_it_lapses_or_is_taken_back(run):
    failure = StartFailure("decode on a", "decode", "why")

    async def scenario(cluster):
        for registry in (MemoryRegistry(600), RedisRegistry(cluster.url, "other", 600)):
            await registry.set_failure("a", failure, 600)
            await registry.set_failure("b", failure, 0)
            assert await registry.failures() == [failure]
            await registry.set_failure("a", None, 0)
            assert await registry.failures() == [] and await registry.read("goal") is None

    run(scenario)


def test_reads_and_requests_go_on_while_redis_is_frozen_and_a_worker_dies(run, models, expected, monkeypatch):
    async def scenario(cluster):
        dying, survivor = [await cluster.start("decode") for _ in range(2)]
        dispatcher = cluster.dispatcher
        controller = ingress(cluster, dispatcher, prefill=0)
        await until(lambda: len(dispatcher.workers.clients) == 2)
        server = psutil.Process(redis.from_url(cluster.url).info()["process_id"])
        with monkeypatch.context() as patch:
            patch.setattr(
                "batonserve.router.registry.redis_registry._TIMEOUT_SECONDS", 600
            )  # so a read that waits for it hangs
            server.suspend()
            try:
                dying.engine.step = None  # which fails its loop
                cluster.worker_loops[dying]._channel.wake()
                await until(lambda: dying.id in dispatcher.fleet.lost)
                paths = "/v1/cluster", "/v1/cluster/config", "/health", "/metrics"
                async with asyncio.timeout(60):
                    replies = await asyncio.gather(*(controller.http.get(f"http://ingress{path}") for path in paths))
                assert all(reply.is_success for reply in replies)
                assert [worker["id"] for worker in replies[0].json()["workers"]] == [survivor.id]
                patch.setattr("batonserve.router.registry.redis_registry._TIMEOUT_SECONDS", 0.1)
                assert await answer(cluster) == expected[0]
            finally:
                server.resume()

    run(scenario, models[0])
