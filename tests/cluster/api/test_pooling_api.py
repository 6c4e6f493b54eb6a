"""The routes for embeddings and reranking, with real clients, over real workers."""

import asyncio
import json
import os
import re
import signal

import openai
import pytest
from http_ingress import KEY, serve
from in_process_cluster import until
from langchain_openai import OpenAIEmbeddings
from pooling_models import TEXTS, embedder, llm_for, reranker
from served import Served, eventually
from tiny import prompt

from batonserve import PoolingParams
from batonserve.router.api.pooling.batch import MAX_IN_FLIGHT

QUERY = "Is it so?"


def offline(llm, inputs, **options):
    results = llm.embed(inputs, pooling_params=PoolingParams(**options), use_tqdm=False)
    return [result.outputs.embedding for result in results]


def vectors(reply):
    assert reply.status_code == 200, reply.text
    return [item["embedding"] for item in reply.json()["data"]]


def halt_after(worker, steps):
    """Until the function that this gives is called, the worker takes only so many more steps."""
    engine, schedule = worker.engine, worker.engine.scheduler.schedule
    last = engine.steps + steps
    engine.scheduler.schedule = lambda *given: schedule(*given) if engine.steps < last else None
    return lambda: setattr(engine.scheduler, "schedule", schedule)


async def assert_refused(http, path, base, cases):
    for changes, param, cause in cases:
        reply = await http.post(path, json=base | changes)
        error = reply.json().get("error", {})
        assert (reply.status_code, error.get("param")) == (400, param), (str(changes)[:80], error)
        assert cause in error["message"], error


def test_clients_get_the_offline_bits_from_the_prefill_pool(run, checkpoints):
    folder = embedder(checkpoints)
    llm = llm_for(folder)
    many = [prompt(3, seed) for seed in range(MAX_IN_FLIGHT + 20)]

    async def scenario(cluster):
        prefill, decode = [await cluster.start(role) for role in ("prefill", "decode")]
        controller, http = await serve(cluster)
        url = f"{http.base_url}/v1"
        client = openai.AsyncOpenAI(base_url=url, api_key=KEY, max_retries=0)
        reply = await client.embeddings.create(model="m", input=TEXTS)  # which asks for base64
        assert [item.embedding for item in reply.data] == offline(llm, TEXTS)
        assert [item.index for item in reply.data] == [0, 1, 2, 3]
        assert reply.usage.prompt_tokens == reply.usage.total_tokens == prefill.engine.scheduler.prefill_tokens

        options = {"dimensions": 7, "encoding_format": "float", "extra_body": {"input_type": "query"}}
        raw = await client.embeddings.with_raw_response.create(model="m", input=TEXTS[2], **options)
        reply = openai.types.CreateEmbeddingResponse.model_validate_json(raw.text, strict=True)
        assert [reply.data[0].embedding] == offline(llm, TEXTS[2], dimensions=7, prompt_name="query")
        reply = await client.embeddings.create(model="m", input=many)
        assert [item.embedding for item in reply.data] == offline(llm, many)

        chain = OpenAIEmbeddings(model="m", base_url=url, api_key=KEY, check_embedding_ctx_length=False, dimensions=32)
        assert await chain.aembed_documents(TEXTS) == offline(llm, TEXTS, dimensions=32)
        assert [await chain.aembed_query(QUERY)] == offline(llm, QUERY, dimensions=32)

        for salt, cached in ((None, 128), ("mine", 0)):
            again = await http.post("/v1/embeddings", json={"input": TEXTS[2], "cache_salt": salt, "normalize": False})
            assert again.json()["usage"]["prompt_tokens_details"] == {"cached_tokens": cached}
            assert vectors(again) == offline(llm, TEXTS[2], use_activation=False)
        ranked = (await http.post("/v1/rerank", json={"query": QUERY, "documents": TEXTS})).json()["results"]
        cosines = [result.outputs.score for result in llm.score(QUERY, TEXTS, use_tqdm=False)]
        assert {result["index"]: result["relevance_score"] for result in ranked} == dict(enumerate(cosines))

        report = controller.latency.report
        assert report.outcomes == {"stop": 4 + 1 + len(many) + 5 + 2 + 5} and report.streams == 0
        assert decode.engine.scheduler.prefill_tokens == 0 and not report.resumes
        assert (await http.post("/v1/embeddings", json={}, headers={"authorization": "no"})).status_code == 401
        assert (await http.post("/v1/embeddings", json={"input": "a", "model": "other"})).status_code == 404
        await assert_refused(http, "/v1/embeddings", {"input": "a"}, BAD_EMBEDDINGS)
        generating = {"prompt": "a", "messages": [{"role": "user", "content": "a"}], "input": "a", "max_tokens": 1}
        for path in ("/v1/completions", "/v1/chat/completions", "/v1/messages", "/api/v1/generate"):
            refusal = await http.post(path, json=generating | {"model": "m"})
            assert refusal.status_code == 400 and "generates nothing" in refusal.text, path

    run(scenario, folder)


BAD_EMBEDDINGS = [
    ({"input": None}, "input", "required"),
    ({"input": []}, "input", "from 1 to 2048"),
    ({"input": ["a"] * 2049}, "input", "from 1 to 2048"),
    ({"input": [[]]}, "input", "empty"),
    ({"input": "", "add_special_tokens": False}, "input", "empty"),
    ({"input": 5}, "input", "must be a string"),
    ({"input": {"text": "a"}}, "input", "must be a string"),
    ({"input": ["a", None]}, "input", "must be a string"),
    ({"input": [1, "a"]}, "input", "token id 'a'"),
    ({"input": [[1, 515]]}, "input", "token id 515"),
    ({"input": "a" * 2048}, "input", "2049 tokens"),
    ({"input": "a" * 200_000}, "input", "200000 characters"),
    ({"input": ["a"] * 2048, "instruction": "b" * 20_000}, "input", "Send fewer"),
    ({"input": [1], "prompt_name": "query"}, "prompt_name", "not token ids"),
    ({"dimensions": 97}, "dimensions", "has 96"),
    ({"dimensions": 0}, "dimensions", "greater"),
    ({"encoding_format": "bytes"}, "encoding_format", "base64"),
    ({"embed_dtype": "float16"}, "embed_dtype", "not supported"),
    ({"truncation_side": "left"}, "truncation_side", "not supported"),
    ({"truncate_prompt_tokens": 0}, "truncate_prompt_tokens", "from 1"),
    ({"truncate_prompt_tokens": 1}, "truncate_prompt_tokens", "no room"),
    ({"truncate_prompt_tokens": 2049}, "truncate_prompt_tokens", "2048"),
    ({"input_type": "cluster"}, "prompt_name", "It has: query, document"),
    ({"input_type": "query", "prompt_name": "document"}, "input_type", "only one"),
    ({"chat_template_kwargs": {"a": 1}}, "chat_template_kwargs", "needs a template"),
    ({"max_tokens_per_doc": 5}, "max_tokens_per_doc", "for reranking"),
    ({"cache_salt": "a" * 5000}, "cache_salt", "up to"),
]
BAD_RERANKS = [
    ({"query": None}, "query", "required"),
    ({"query": ["a"]}, "query", "string"),
    ({"documents": []}, "documents", "from 1 to 2048"),
    ({"documents": [{"text": "a", "image": "b"}]}, "documents", "must be a string"),
    ({"documents": [[1, 2]]}, "documents", "must be a string"),
    ({"documents": ["a" * 2048]}, "documents", "truncate_prompt_tokens"),
    ({"query": "a" * 20_000, "documents": [""] * 2048}, "documents", "Send fewer"),
    ({"top_n": -1}, "top_n", "greater"),
    ({"dimensions": 5}, "dimensions", "for embedding models"),
    ({"rank_fields": ["title"]}, "rank_fields", "not supported"),
    ({"chat_template_kwargs": {"chat_template": "a"}}, "chat_template_kwargs", "may not set"),
]


def test_a_reranker_orders_documents_on_any_worker(run, checkpoints):
    folder = reranker(checkpoints)
    documents = [*TEXTS, TEXTS[0]]
    scores = [result.outputs.score for result in llm_for(folder).score(QUERY, documents, use_tqdm=False)]
    order = sorted(range(len(scores)), key=lambda index: -scores[index])

    async def scenario(cluster):
        await cluster.start("decode")
        _, http = await serve(cluster)
        body = {"model": "m", "query": QUERY, "documents": [{"text": documents[0]}, *documents[1:]]}
        results = [{"index": i, "relevance_score": scores[i], "document": {"text": documents[i]}} for i in order]
        for path in ("/v1/rerank", "/v2/rerank", "/rerank"):
            reply = (await http.post(path, json=body)).json()
            assert (reply["results"], reply["model"]) == (results, "m") and reply["usage"]["total_tokens"] > 200
        best = (await http.post("/rerank", json=body | {"top_n": 2, "return_documents": False})).json()["results"]
        assert best == [{"index": index, "relevance_score": scores[index]} for index in order[:2]]
        await assert_refused(http, "/v1/rerank", body, BAD_RERANKS)
        await assert_refused(http, "/v1/embeddings", {"input": "a"}, [({}, "model", "is a reranker")])

    run(scenario, folder)


def test_a_generating_model_refuses_to_pool(run):
    async def scenario(cluster):
        _, http = await serve(cluster)
        for path in ("/v1/embeddings", "/v1/rerank"):
            await assert_refused(http, path, {}, [({}, "model", "declares no pooling")])

    run(scenario)


@pytest.mark.parametrize("mode", ["lasttoken", "mean_tokens"])
def test_vectors_keep_their_bits_through_a_drain_and_then_a_death(run, checkpoints, mode):
    folder, inputs = embedder(checkpoints, mode), [prompt(150), prompt(90), prompt(5)]
    expected = offline(llm_for(folder), inputs)

    async def scenario(cluster):
        async def start(role, steps):
            worker = await cluster.start(role, max_num_batched_tokens=20)
            halt_after(worker, steps)
            await cluster.dispatcher.fleet.refresh()
            return worker

        cluster.dispatcher.migrator.rebalance = lambda _: None  # or they would move while they are halted
        first = await start("prefill", 2)
        controller, http = await serve(cluster)
        moved = asyncio.create_task(http.post("/v1/embeddings", json={"input": inputs[0]}))
        await until(lambda: first.engine.scheduler.prefill_tokens == 40)
        second = await start("prefill", 1)
        await cluster.dispatcher.drain(first.id, True)
        await until(lambda: second.engine.scheduler.prefill_tokens)
        queued = asyncio.create_task(http.post("/v1/embeddings", json={"input": inputs[1:]}))
        await until(lambda: second._decode.requests == 3)
        last = await start("decode", 100)
        second.engine.step = None  # which fails its loop
        assert vectors(await moved) + vectors(await queued) == expected
        assert last.engine.scheduler.prefill_tokens and {"migrated", "died"} <= controller.latency.report.resumes.keys()
        assert bool(second.report().migrated_requests) == (mode == "lasttoken")  # a mean needs its rows again
        await until(lambda: first.state == "drained" and not first.engine.cache.pool.held)

    run(scenario, folder)


def test_a_client_that_leaves_or_waits_too_long_frees_the_worker(run, checkpoints):
    async def scenario(cluster):
        worker = await cluster.start("prefill")
        go_on = halt_after(worker, 0)
        controller, http = await serve(cluster)
        body = {"input": [prompt(40)] * (MAX_IN_FLIGHT + 1)}
        leaving = asyncio.create_task(http.post("/v1/embeddings", json=body))
        await until(lambda: worker._decode.requests == MAX_IN_FLIGHT)
        leaving.cancel()
        await until(lambda: not worker._decode.requests)
        assert controller.latency.report.outcomes == {"cancelled": MAX_IN_FLIGHT}

        _, impatient = await serve(cluster, max_waiting_time=0.2)
        assert (await impatient.post("/v1/embeddings", json={"input": "a"})).status_code == 503
        await until(lambda: not worker._decode.requests)
        go_on()
        assert len(vectors(await http.post("/v1/embeddings", json={"input": "a"}))) == 1
        assert worker.engine.scheduler.prefill_tokens == 2

    run(scenario, embedder(checkpoints))


@pytest.mark.slow
def test_baton_serve_with_an_embedding_model(checkpoints, tmp_path):
    folder, log = embedder(checkpoints, "mean_tokens"), tmp_path / "requests.jsonl"
    expected = offline(llm_for(folder), TEXTS)
    with Served(folder, "--device", "cpu", "--cpu-threads", 1, "--request-log", log) as served:

        def embed():
            return [item.embedding for item in served.client.embeddings.create(model=served.model, input=TEXTS).data]

        assert embed() == expected
        eventually(lambda: served.total("prefill_tokens", "prefill"))
        assert served.total("prefill_tokens", "decode") == 0 and served.cluster()["exact"]
        eventually(lambda: re.search(r'finished_reason="stop".*} 4.0', served.http.get("/metrics").text))
        lines = eventually(lambda: log.read_text().splitlines()[3:] and log.read_text().splitlines())
        assert sorted(json.loads(line)["input_length"] for line in lines)[:2] == [1, 2]
        os.kill(served.workers("prefill")[0]["pid"], signal.SIGKILL)
        assert embed() == expected
