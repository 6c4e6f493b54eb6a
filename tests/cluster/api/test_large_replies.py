"""Replies of many answers or of long prompts, from an ingress and real workers in one process."""

import asyncio
import base64
import io
import json

import httpx
import numpy as np
import pytest
from controllers import ingress
from in_process_cluster import until
from tiny import config_for, prompt

from batonserve import LLM, SamplingParams, sockets
from batonserve.engine.sampling import logprobs
from batonserve.messages import Ahead
from batonserve.router.api import reply_limits
from batonserve.router.api.app import build_app
from batonserve.router.text.preprocessor import Preprocessor

ROUTED = {"enable_return_routed_experts": True}


def serve(cluster, **settings):
    engine_config = config_for(cluster.folder, **settings)
    controller = ingress(cluster, cluster.dispatcher, prefill=0, decode=1)
    transport = httpx.ASGITransport(build_app(engine_config.settings, Preprocessor(engine_config), controller))
    client = httpx.AsyncClient(transport=transport, base_url="http://localhost")
    return controller, lambda **body: client.post("/v1/completions", json=body)


def test_a_prompts_reports_outgrow_a_message_and_survive_a_lost_piece(run, checkpoints, monkeypatch):
    options = {"prompt_logprobs": 20, "return_routed_experts": True, "max_tokens": 3, "seed": 1}
    llm = LLM(checkpoints.mixture(), device="cpu", cpu_threads=1, **ROUTED)
    (expected,) = llm.generate(prompt(500), SamplingParams(**options), use_tqdm=False)
    monkeypatch.setattr(logprobs, "PIECE_TOKENS", 64)
    monkeypatch.setattr(sockets, "MAX_MESSAGE_BYTES", 2**14)

    async def scenario(cluster):
        link = (await cluster.start("decode", **ROUTED))._decode._link
        post, lost = link.post, []

        def lose_one(peer, message):
            lose = isinstance(message, Ahead) and message.index == 3 and not lost
            lost.append(message) if lose else post(peer, message)

        object.__setattr__(link, "post", lose_one)
        controller, complete = serve(cluster, **ROUTED)
        whole = await complete(prompt=prompt(500), **options)
        streamed = await complete(prompt=prompt(500), stream=True, **options)
        (choice,) = whole.json()["choices"]
        scores = [at and {str(token): vars(entry) for token, entry in at.items()} for at in expected.prompt_logprobs]
        assert choice["prompt_logprobs"] == scores and "content-length" not in whole.headers
        assert json.loads(streamed.text.split("\n")[1][6:])["choices"][0]["prompt_logprobs"] == scores
        experts = np.load(io.BytesIO(base64.b64decode(choice["routed_experts"])))
        assert np.array_equal(experts, expected.outputs[0].routed_experts) and len(experts) == 502
        assert lost and controller.latency.report.resumes == {"dropped": 1}

    run(scenario, checkpoints.mixture())


def test_a_reply_past_a_limit_is_refused_by_field(run, checkpoints, monkeypatch):
    monkeypatch.setattr(reply_limits, "MAX_PROMPT_EXPERTS", 10**6)
    monkeypatch.setattr(reply_limits, "MAX_HELD_BYTES", 1000)

    async def scenario(cluster):
        worker = await cluster.start("decode", max_model_len=64, **ROUTED)
        _, complete = serve(cluster, num_gpu_blocks_override=None, **ROUTED)
        for field, length, body in (
            ("prompt_logprobs", 4000, {"prompt_logprobs": 20}),
            ("prompt_logprobs", 4000, {"echo": True, "logprobs": 20}),
            ("return_routed_experts", 4000, {"return_routed_experts": True}),
            ("n", 40000, {}),
        ):
            error = (await complete(prompt=[1] * length, n=128, **body)).json()["error"]
            assert (error["param"], error["code"], worker.report().prefill_tokens) == (field, "reply_too_large", 0)
        body = {"prompt": [1], "logprobs": 20, "max_tokens": 9, "ignore_eos": True}
        assert (await complete(**body)).json()["error"]["param"] == "stream"
        assert (await complete(stream=True, **body)).text.endswith("[DONE]\n\n")

    run(scenario, checkpoints.mixture(max_position_embeddings=2**16))


def test_a_reply_of_many_answers_has_one_set_of_weights(run, checkpoints):
    body = {"prompt": prompt(40), "n": 12, "seed": 1, "max_tokens": 4, "logprobs": 0}

    async def scenario(cluster):
        worker = await cluster.start("decode")
        controller, complete = serve(cluster)
        await controller.sync()
        old = (await complete(**body)).json()
        step, going = worker.engine.step, asyncio.Event()
        worker.engine.step = lambda *context: step(*context) if going.is_set() else []
        straddling = asyncio.create_task(complete(**body))
        await until(lambda: worker.report().waiting)  # the other answers start only once this one has a token
        change = asyncio.create_task(controller.http.put("/weights", json={"folder": str(checkpoints.get(seed=1))}))
        await until(lambda: controller.dispatcher.fleet.weights_serial)
        going.set()
        found, changed = (await straddling).json(), (await change).json()
        new = (await complete(**body)).json()
        assert (found["choices"], found["system_fingerprint"]) == (old["choices"], old["system_fingerprint"])
        assert new["choices"] != old["choices"]
        assert new["system_fingerprint"] == changed["system_fingerprint"] != old["system_fingerprint"]

    run(scenario)


def test_the_tokens_before_a_failure_arrive_and_then_the_error(run, checkpoints):
    async def scenario(cluster):
        worker = await cluster.start("decode")
        deliver, held = worker._decode.deliver, []

        def all_at_once(outputs, now):
            held.extend(outputs)
            deliver(held if outputs and outputs[-1].finish else [], now)

        worker._decode.deliver = all_at_once
        _, complete = serve(cluster)
        reply = await complete(prompt="a", stream=True, guided_grammar='start: "ab" stuck\nstuck: stuck')
        *chunks, last = (json.loads(line[6:]) for line in reply.text.split("\n") if line.startswith("data: "))
        assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == "ab"
        assert last["error"]["code"] == "invalid_grammar"

    run(scenario, checkpoints.chatty())


@pytest.mark.parametrize("loop", ["beat", "lead", "listen"])
def test_a_background_loop_that_raises_is_logged_and_fails_the_health_check(run, caplog, loop):
    async def scenario(cluster):
        await cluster.start("decode")
        controller = ingress(cluster, cluster.dispatcher)
        controller.dispatcher.tasks.check_health()
        owner, name = {
            "beat": (controller.dispatcher.fleet, "age"),
            "lead": (controller, "_reconcile"),
            "listen": (controller.dispatcher.fleet, "hear"),
        }[loop]
        setattr(owner, name, None)
        await until(lambda: f"_{loop} failed" in caplog.text)
        with pytest.raises(RuntimeError, match="not callable"):
            controller.dispatcher.tasks.check_health()

    run(scenario)
