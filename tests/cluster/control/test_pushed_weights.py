"""A trainer's client against real workers, a real ingress and Redis."""

import asyncio
import json

import pytest
import redis
from http_ingress import ADMIN, serve
from in_process_cluster import until
from tiny import alone, engine_for, prompt, record, trainer_model

from batonserve import BatonError, TrainerClient
from batonserve.cluster.weights import transfer
from batonserve.messages import LOST_WEIGHTS, Reload

PROMPT = prompt(70)
BODY = {"prompt": PROMPT, "seed": 1, "temperature": 0.9, "logprobs": 0, "ignore_eos": True, "return_token_ids": True}


class Model:
    def __init__(self, folder):
        self.folder, self.state, self._engine = folder, trainer_model(folder).state_dict(), engine_for(folder)

    def bits(self, count, after=(), choice=0):
        """Of the tokens that follow some which are given."""
        request = record(PROMPT, len(after) + count, 1, top_k=0, top_p=1, min_p=0)
        request.tokens += after
        request.choice = choice
        return [(token, logprob) for token, logprob, *_ in alone(self._engine, [request])[0]]


@pytest.fixture(scope="module")
def old(checkpoints):
    return Model(checkpoints.mixture())


@pytest.fixture(scope="module")
def new(checkpoints):
    return Model(checkpoints.mixture(seed=1))


class Trainer:
    """Its calls block, so each is made on a thread."""

    def __init__(self, http, key=ADMIN, timeout=100):
        self._client = TrainerClient(str(http.base_url), key, timeout=timeout, bucket_bytes=2**17)

    def __getattr__(self, name):
        return lambda *given, **named: asyncio.to_thread(getattr(self._client, name), *given, **named)


def bits(choice):
    return list(zip(choice["token_ids"], choice["logprobs"]["token_logprobs"], strict=True))


async def complete(http, count=8, **fields):
    reply = await http.post("/v1/completions", json=BODY | {"max_tokens": count} | fields)
    assert reply.status_code == 200, reply.text
    return reply.json()["choices"]


def stall(worker, tokens):
    """Its old weights make so many tokens and no more, so an update that waited for an answer would never end."""
    scheduler, weights = worker.engine.scheduler, worker.engine.fingerprint
    schedule, limit = scheduler.schedule, scheduler.generated_tokens + tokens

    def is_stalled():
        return scheduler.generated_tokens >= limit and not worker.report().weights_serial

    scheduler.schedule = lambda *given: None if is_stalled() else schedule(*given)
    return until(lambda: is_stalled() and worker.engine.fingerprint is weights)


def test_the_trainer_sends_once_and_workers_pass_the_weights_on(run, old, new, monkeypatch):
    sent = []
    send_buckets = transfer.WeightTransfer._send_buckets
    monkeypatch.setattr(
        transfer.WeightTransfer, "_send_buckets", lambda *given: (sent.append(given[-1]), send_buckets(*given))
    )

    def cut_off():
        yield from list(old.state.items())[:-2]
        raise MemoryError("the trainer's own")

    async def scenario(cluster):
        prefill, decode = await cluster.start("prefill"), await cluster.start("decode")
        remote = await cluster.start("decode", kv_transport="tcp")
        remote._host = "another"
        controller, http = await serve(cluster)
        await until(lambda: len({worker.host for worker in controller.workers}) == 2)
        trainer = Trainer(http)
        with pytest.raises(BatonError, match="admin key"):
            await Trainer(http, "a key").update_weights(new.state)
        assert await trainer.update_weights(iter(new.state.items()), weight_version=7) == "7"
        assert sent == [2**17, transfer.BUCKET_BYTES]  # the trainer's, and one to the other host
        (choice,) = await complete(http)
        assert bits(choice) == new.bits(8) and choice["weight_versions"] == [{"version": "7", "start": 0, "end": 8}]
        assert prefill.report().prefill_tokens and remote.engine.fingerprint == new._engine.fingerprint

        with pytest.raises(MemoryError, match="trainer's own"):
            await trainer.update_weights(cut_off())
        with pytest.raises(BatonError, match=r"nothing has changed.*no floating-point tensor"):
            await trainer.update_weights(list(old.state.items())[:-2])
        with pytest.raises(BatonError, match="failed on a trial prompt"):  # only once it has been loaded
            await trainer.update_weights({name: x * 1e30 if "mlp" in name else x for name, x in old.state.items()})
        assert bits((await complete(http))[0]) == new.bits(8)

        late = await cluster.start("decode")
        await until(lambda: late.report().weights_order.version == "7")
        for worker in (prefill, decode, remote):
            await cluster.worker_loops[worker].stop()
        assert bits((await complete(http))[0]) == new.bits(8)

        controller.close()  # so that only the worker remembers the push
        redis.from_url(cluster.url).flushall()
        controller, http = await serve(cluster, cluster.another_dispatcher())
        await until(lambda: controller.weights.version == "7")
        assert bits((await complete(http))[0]) == new.bits(8)

        await cluster.worker_loops[late].stop()
        await cluster.start("decode")
        refusal = await http.post("/v1/completions", json=BODY)
        assert refusal.status_code == 503 and LOST_WEIGHTS in refusal.text
        await Trainer(http).update_weights(new.state)
        assert bits((await complete(http))[0]) == new.bits(8)

    run(scenario, old.folder)


def test_answers_go_on_under_the_new_weights_and_say_so(run, old, new):
    async def scenario(cluster):
        await cluster.start("prefill")
        stalled = stall(await cluster.start("decode"), 5)
        _, http = await serve(cluster, cluster.another_dispatcher(audit_share=1))
        running = asyncio.create_task(complete(http, 12))
        await stalled
        await Trainer(http).update_weights(new.state, "next", mode="keep")
        (choice,) = await running
        assert bits(choice) == old.bits(5) + new.bits(7, after=choice["token_ids"][:5])
        assert [tuple(span.values()) for span in choice["weight_versions"]] == [("original", 0, 5), ("next", 5, 12)]

    run(scenario, old.folder)


def test_a_reply_that_could_not_tell_of_it_is_waited_for(run, old, new):
    async def scenario(cluster):
        worker = await cluster.start("decode")
        _, http = await serve(cluster)
        await Trainer(http).update_weights(new.state, "first")
        scheduler = worker.engine.scheduler
        schedule = scheduler.schedule
        scheduler.schedule = lambda *given: None if scheduler.generated_tokens else schedule(*given)
        running = asyncio.create_task(http.post("/api/v1/generate", json={"prompt": "a", "max_length": 4}))
        await until(lambda: scheduler.generated_tokens)
        with pytest.raises(BatonError, match="took over"):
            await Trainer(http, timeout=0.5).update_weights(new.folder, "second", mode="abort")
        scheduler.schedule = schedule
        assert (await running).json()["results"][0]["finish_reason"] == "length"
        (choice,) = await complete(http)
        assert bits(choice) == new.bits(8) and choice["weight_versions"][0]["version"] == "first"

    run(scenario, old.folder)


def test_answers_end_with_what_they_have(run, old, new):
    async def scenario(cluster):
        stalled = stall(await cluster.start("decode", max_num_seqs=1), 5)
        _, http = await serve(cluster)
        body = BODY | {"max_tokens": 12, "n": 2, "stream": True, "stop": "never matched, but held back"}
        running = asyncio.create_task(http.post("/v1/completions", json=body))
        await stalled
        unbegun = asyncio.create_task(complete(http))
        await until(lambda: len(cluster.dispatcher._bindings) == 2)
        await Trainer(http).update_weights(new.folder, mode="abort")
        events = [line.removeprefix("data: ") for line in (await running).text.splitlines() if "data: {" in line]
        chunks = [json.loads(event)["choices"][0] for event in events]
        assert [pair for chunk in chunks for pair in bits(chunk)] == old.bits(5)
        assert {chunk["index"]: chunk["finish_reason"] for chunk in chunks} == {0: "abort", 1: "abort"}
        assert bits((await unbegun)[0]) == new.bits(8)

    run(scenario, old.folder)


@pytest.mark.parametrize("parallelism", [{}, {"tensor_parallel_size": 2}, {"data_parallel_size": 2}], ids=str)
def test_a_cluster_sleeps_takes_weights_and_wakes(run, old, new, parallelism):
    async def scenario(cluster):
        settings = parallelism | {"enable_sleep_mode": True, "enable_expert_parallel": bool(parallelism)}
        worker = await cluster.start("decode", **settings)
        if not parallelism:
            await cluster.start("prefill", **settings)
        _, http = await serve(cluster)
        trainer = Trainer(http)
        for level, model in ((1, old), (2, old), (2, new)):
            await trainer.sleep(level)
            assert await trainer.is_sleeping() and not worker.engine.kernels.backend.releasable_bytes
            refusal = await http.post("/v1/completions", json=BODY)
            assert (refusal.status_code, refusal.json()["error"]["code"]) == (503, "sleeping")
            assert parallelism or (await http.get("/health")).status_code == 200
            if model is new:
                await trainer.wake_up(["weights"])
                await trainer.update_weights(new.state)
                assert worker.engine.rank.is_asleep
            await trainer.wake_up()
            assert bits((await complete(http))[0]) == model.bits(8)
        assert parallelism or worker.report().kv_bytes_received

    run(scenario, old.folder)


def test_an_answer_outlasts_a_sleep_and_a_wake_without_room(run, old, monkeypatch):
    async def scenario(cluster):
        worker = await cluster.start("decode", enable_sleep_mode=True)
        stalled = stall(worker, 5)
        _, http = await serve(cluster)
        trainer, running = Trainer(http), asyncio.create_task(complete(http, 12))
        await stalled
        await trainer.sleep(mode="keep")

        def no_room():
            raise BatonError("the trainer has the card")

        with monkeypatch.context() as patched, pytest.raises(BatonError, match="trainer has the card"):
            patched.setattr(worker.engine.rank._sleep_memory.kv_cache, "restore", no_room)
            await trainer.wake_up()
        assert await trainer.is_sleeping() and not running.done()
        await trainer.wake_up()
        assert bits((await running)[0]) == old.bits(12)

    run(scenario, old.folder)


def test_ranks_that_are_told_to_sleep_and_to_wake_at_once_do_not_do_one_each(run, old):
    async def scenario(cluster):
        worker = await cluster.start(
            "decode", enable_sleep_mode=True, enable_expert_parallel=True, data_parallel_size=2
        )
        reloader, other = worker._reloader, next(each._reloader for each in cluster.worker_loops if each is not worker)
        advance = reloader.advance
        reloader.advance = lambda now, idle: advance(now, idle and not (reloader.order and reloader.order.sleep))
        controller, http = await serve(cluster)
        await until(lambda: len(controller.workers) == 2)
        sleeping = asyncio.create_task(Trainer(http).sleep())
        await until(lambda: reloader.order and other._work)
        await asyncio.gather(sleeping, Trainer(http).wake_up(), return_exceptions=True)
        reloader.advance = advance
        other._resting_until = reloader._resting_until = 0
        await until(lambda: all(each.weights_serial == controller.weights.serial for each in controller.workers))
        await Trainer(http).wake_up()
        assert bits((await complete(http))[0]) == old.bits(8)

    run(scenario, old.folder)


def test_the_small_routes(run, old):
    async def cached(http):
        reply = await http.post("/v1/completions", json=BODY | {"max_tokens": 1})
        return reply.json()["usage"]["prompt_tokens_details"]["cached_tokens"]

    async def scenario(cluster):
        await cluster.start("decode")
        controller, http = await serve(cluster)
        assert [await cached(http), await cached(http)] == [0, 64]
        assert await Trainer(http).reset_prefix_cache() and not await cached(http)
        admin = {"authorization": f"Bearer {ADMIN}"}
        causes = {"/sleep": "enable-sleep-mode", "/sleep?level=3": "level", "/wake_up?tags=all": "tags"}
        for path, cause in (causes | {"/sleep?levels=2": "levels"}).items():
            assert (await http.post(path)).status_code == 401
            assert cause in (await http.post(path, headers=admin)).json()["error"]["message"]
        assert controller.weights == Reload()

    run(scenario, old.folder)
