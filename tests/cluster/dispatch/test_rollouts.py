"""Rollouts and their scoring over HTTP, on real workers."""

import asyncio
import functools
import itertools
import shutil

import pytest
from http_ingress import serve, sse
from in_process_cluster import until
from tiny import prompt

from batonserve import LLM, SamplingParams
from batonserve.scaling import Scaling

MODE = {"logprobs_mode": "processed_logprobs"}
SAMPLING = {"seed": 5, "temperature": 0.8, "top_k": 3, "max_tokens": 12, "logprobs": 4, "ignore_eos": True}


@pytest.fixture(scope="module")
def offline(checkpoints):
    llm = LLM(checkpoints.get(), device="cpu", enable_prefix_caching=False, max_model_len=256, **MODE)

    def answers(tokens, **options):
        (result,) = llm.generate([tokens], SamplingParams(**SAMPLING | options), use_tqdm=False)
        return [
            (
                each.token_ids,
                [scores[token].logprob for token, scores in zip(each.token_ids, each.logprobs, strict=True)],
            )
            for each in result.outputs
        ]

    return answers


async def complete(http, tokens, **options):
    reply = await http.post("/v1/completions", json=SAMPLING | {"prompt": tokens, "return_token_ids": True} | options)
    assert reply.status_code == 200, reply.text
    return reply.json()["choices"]


def bits(choices):
    return [(choice["token_ids"], choice["logprobs"]["token_logprobs"]) for choice in choices]


def prefilled(workers):
    return [worker.engine.scheduler.prefill_tokens for worker in workers]


def hold_after(worker, tokens):
    """It keeps its requests, and gives them no more steps."""
    scheduler = worker.engine.scheduler
    most = scheduler.generated_tokens + tokens
    schedule = functools.partial(type(scheduler).schedule, scheduler)
    scheduler.schedule = lambda *given: None if scheduler.generated_tokens >= most else schedule(*given)


def test_scoring_takes_the_prefill_worker_and_has_the_rollouts_bits(run, offline):
    async def scenario(cluster):
        source, decoder = workers = [await cluster.start(role, **MODE) for role in ("prefill", "decode")]
        _, http = await serve(cluster, **MODE)
        for seed, strict in enumerate((True, False)):
            cluster.dispatcher.state.scaling = Scaling(strict_pools=strict)
            tokens = prompt(49, seed)
            options = {"allowed_token_ids": list(range(50, 300)), "repetition_penalty": 1.2}
            rollout = await complete(http, tokens, **options)
            assert bits(rollout) == offline(tokens, **options)
            assert list(rollout[0]["logprobs"]["top_logprobs"][0].values())[3] == -9999

            steps = decoder.engine.steps
            trace = rollout[0]["token_ids"]
            assert bits(await complete(http, tokens, trace_decode_token_ids=trace, seed=0, **options)) == bits(rollout)
            await complete(http, tokens + trace, echo=True, max_tokens=0)
            await complete(http, tokens[:5], prompt_logprobs=1, max_tokens=1)
            assert decoder.engine.steps == steps

        for moved, stays_strict in enumerate((True, False), 1):
            cluster.dispatcher.state.scaling = Scaling(strict_pools=True)  # which would split it
            before = prefilled(workers)
            hold_after(source, 0)
            reply = asyncio.create_task(complete(http, prompt(70, moved), prompt_logprobs=0))
            await until(lambda: source.engine.scheduler.waiting)
            cluster.dispatcher.state.scaling = Scaling(strict_pools=stays_strict)
            hold_after(source, 2)
            scored = await reply
            assert bits(scored) == offline(prompt(70, moved)) and len(scored[0]["prompt_logprobs"]) == 70
            assert prefilled(workers) == [before[0] + 69, before[1]] and decoder.report().migrated_requests == moved

    run(scenario)


def test_the_samples_of_a_prompt_share_one_prefill_and_outlive_its_worker(run, offline):
    async def scenario(cluster):
        source, *decoders = workers = [await cluster.start(role) for role in ("prefill", "decode", "decode")]
        for worker in workers:  # as when the prefix index lags
            worker.engine.cache.take_changes = dict
        _, http = await serve(cluster, **MODE)
        cases = itertools.product(("strict", "flexible", "undivided"), ({}, {"prompt_logprobs": 0}))
        for seed, (fleet, options) in enumerate(cases):
            cluster.dispatcher.state.scaling = Scaling(strict_pools=fleet == "strict")
            if fleet == "undivided" and not options:
                await cluster.dispatcher.drain(source.id, True)
            before = sum(prefilled(workers))
            assert bits(await complete(http, prompt(97, seed), n=8, **options)) == offline(prompt(97, seed), n=8)
            assert sum(prefilled(workers)) - before < 2 * 96  # an answer that migrates may compute its own tokens again
        assert all(worker.engine.scheduler.generated_tokens for worker in decoders)

        cluster.dispatcher.state.scaling = Scaling(strict_pools=True)
        await cluster.dispatcher.drain(source.id, False)
        await cluster.dispatcher.drain(decoders[1].id, True)
        generated = decoders[0].engine.scheduler.generated_tokens
        hold_after(decoders[0], 30)
        reply = asyncio.create_task(complete(http, prompt(129), n=8))
        await until(lambda: decoders[0].engine.scheduler.generated_tokens >= generated + 30)
        await cluster.dispatcher.drain(decoders[1].id, False)
        before = sum(prefilled([source, decoders[1]]))
        decoders[0].engine.step = None  # which fails its loop
        assert bits(await reply) == offline(prompt(129), n=8)
        assert sum(prefilled([source, decoders[1]])) - before < 2 * 128

    run(scenario)


def test_a_server_without_a_tokenizer(run, offline, checkpoints, tmp_path):
    folder = shutil.copytree(checkpoints.get(), tmp_path / "model", ignore=shutil.ignore_patterns("tok*", "*.jinja"))
    settings = MODE | {"skip_tokenizer_init": True}

    async def scenario(cluster):
        for role in ("prefill", "decode"):
            await cluster.start(role, **settings)
        _, http = await serve(cluster, **settings)
        (choice,) = await complete(http, prompt(40), return_token_ids=False, prompt_logprobs=0)
        assert bits([choice]) == offline(prompt(40)) and choice["text"] == ""
        assert choice["logprobs"]["tokens"] == [f"token_id:{token}" for token in choice["token_ids"]]
        (echoed,) = await complete(http, [1, 2], echo=True, max_tokens=0)
        assert (echoed["text"], echoed["logprobs"]["tokens"]) == ("", ["token_id:1", "token_id:2"])

        streamed = SAMPLING | {"prompt": prompt(40), "stream": True}
        events = sse((await http.post("/v1/completions", json=streamed)).text)
        rest = await http.post("/v1/completions", json=streamed, headers={"Last-Event-ID": events[4][0]})
        assert sse(rest.text) == events[5:]

        chat = {"model": "m", "messages": [{"role": "user", "content": "a"}], "max_tokens": 1}
        for path, body in [
            ("/v1/completions", {"prompt": "a"}),
            ("/v1/completions", {"prompt": [1], "stop": "a"}),
            ("/v1/completions", {"prompt": [1], "response_format": {"type": "json_object"}}),
            ("/v1/chat/completions", chat),
            ("/v1/messages", chat),
            ("/v1/responses", {"input": "a"}),
            ("/api/v1/generate", {"prompt": "a"}),
            ("/tokenize", {"prompt": "a"}),
            ("/detokenize", {"tokens": [1]}),
        ]:
            refusal = await http.post(path, json=body)
            assert refusal.status_code == 400 and "needs a tokenizer" in refusal.text, path

    run(scenario, folder)
