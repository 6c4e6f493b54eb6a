"""The HTTP API of one shared cluster over a tiny model."""

import json
import os
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import pytest
from served import Served, baton, eventually
from tiny import VOCABULARY, alone, engine_for, prompt, record

from batonserve import LLM, SamplingParams

CONTEXT = 2048
USER = [{"role": "user", "content": "hello"}]


@pytest.fixture(scope="module")
def served(checkpoints, undivided):
    """`undivided` compiles the kernels first, or in a new checkout each worker would."""
    flags = "--device", "cpu", "--cpu-threads", 1, "--decode", 2, "--num-gpu-blocks-override", 160
    with Served(checkpoints.get(), *flags, "--max-concurrency", 220) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def undivided(checkpoints):
    engine = engine_for(checkpoints.get())
    return lambda each: [(token, logprob) for token, logprob, *_ in alone(engine, [each])[0]]


def open_request(served, body):
    """A connection that has sent its request and reads nothing."""
    data = json.dumps(body).encode()
    head = b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n" % len(data)
    connection = socket.create_connection(("127.0.0.1", served.port))
    connection.sendall(head + data)
    return connection


def test_models_and_cluster(served):
    assert [model.id for model in served.client.models.list()] == [served.model]
    assert served.client.models.retrieve(served.model).max_model_len == CONTEXT
    fields = "id role home state host pid load_score running waiting queued_tokens blocks_total blocks_held"
    fields += " prefill_tokens generated_tokens kv_bytes_received kv_wait_seconds kv_transports swap_blocks"
    fields += " swap_restored_tokens migrated_requests preemptions ranks rank drafted_tokens accepted_tokens"
    fields += " disk_restored_tokens disk_bytes_read disk_bytes_written disk_failures fault"
    assert list(served.workers()[0]) == fields.split()
    assert sorted(worker["role"] for worker in served.workers()) == ["decode", "decode", "prefill"]


def test_only_the_workers_load_a_tensor_framework(served):
    workers = {worker["pid"] for worker in served.workers()}
    maps = {process.pid: Path(f"/proc/{process.pid}/maps").read_text() for process in served.processes()}
    assert {pid for pid, text in maps.items() if "libtorch" in text or "libpaddle" in text} == workers


def test_a_crowd_through_the_split_gets_the_undivided_bits(served, undivided):
    records = [record(prompt(1 + 37 * seed), 30, seed) for seed in range(24)]
    with ThreadPoolExecutor(24) as pool:
        answers = list(pool.map(lambda each: list(served.answer(each, stream=each.params.seed % 3 == 0)), records))
    assert answers == [undivided(each) for each in records]
    assert served.total("kv_bytes_received") and eventually(served.clean)


def test_a_streamed_chat_joins_to_the_unstreamed_one_and_to_the_offline_one(served):
    options = {"seed": 5, "max_tokens": 60, "logprobs": True, "top_logprobs": 2, "return_token_ids": True}
    whole = served.chat("hello", **options)
    *chunks, last = served.chat("hello", stream=True, stream_options={"include_usage": True}, **options)
    choice, parts = whole.choices[0], [chunk.choices[0] for chunk in chunks]
    assert parts[0].delta.role == choice.message.role == "assistant"
    assert "".join(part.delta.content for part in parts) == choice.message.content
    assert [entry for part in parts for entry in part.logprobs.content] == choice.logprobs.content
    assert [part.finish_reason for part in parts] == [None] * (len(parts) - 1) + [choice.finish_reason]
    assert (last.choices, last.usage.total_tokens) == ([], whole.usage.total_tokens)
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (
        len(choice.prompt_token_ids),
        len(choice.token_ids),
    )
    assert all(len(entry.top_logprobs) == 2 for entry in choice.logprobs.content)

    offline = LLM(served.model, device="cpu").chat(USER, SamplingParams(seed=5, max_tokens=60), use_tqdm=False)
    assert (offline[0].outputs[0].text, offline[0].outputs[0].token_ids) == (choice.message.content, choice.token_ids)


def test_the_load_generator(served):
    flags = "--workload", "6x40/5", "--concurrency", 2, "--vocabulary", 0, "--server-pid", served.process.pid
    flags += "--json-schema", Path(__file__).parents[3] / "bench/people.schema.json"
    report = json.loads(baton("bench", "serve", "--url", served.url, *flags, "--json").stdout)
    assert not report["errors"] and round(report["output_tokens_per_second"] * report["seconds"]) == 30


def test_the_load_generators_conversations_carry_their_answers(served):
    flags = "--workload", "3x20/28", "--turns", 3, "--concurrency", 2, "--vocabulary", 500
    report = json.loads(baton("bench", "serve", "--url", served.url, *flags, "--json").stdout)
    assert report["prompt_tokens"] == 3 * (20 + 68 + 116) and 0 < report["cached_tokens"] <= 3 * (32 + 80)


def test_requests_without_a_seed_differ(served):
    assert len({served.complete("a", ignore_eos=True).choices[0].text for _ in range(3)}) == 3


def test_a_stop_string_ends_the_answer_and_its_work(served):
    options = {"seed": 1, "ignore_eos": True, "return_token_ids": True}
    free = served.complete("a", max_tokens=40, **options).choices[0]
    index, token = next(
        (i, t) for i, t in enumerate(free.token_ids) if i > 3 and t > 255 and t not in free.token_ids[:i]
    )
    stopped = served.complete("a", max_tokens=2000, stop=[f"{token}>"], **options)
    assert stopped.choices[0].text == free.text[: free.text.index(f"{token}>")]
    assert (stopped.choices[0].finish_reason, stopped.usage.completion_tokens) == ("stop", index + 1)
    assert eventually(served.clean)


def test_end_of_sequence_stops_unless_ignored(served):
    options = {"seed": 2, "temperature": 50, "max_tokens": 65535, "return_token_ids": True}
    ignored, heeded = (served.complete("a", ignore_eos=flag, **options).choices[0] for flag in (True, False))
    assert (ignored.finish_reason, len(ignored.token_ids)) == ("length", CONTEXT - 1)
    assert (heeded.finish_reason, heeded.token_ids) == ("stop", ignored.token_ids[: ignored.token_ids.index(2) + 1])


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"max_tokens": 1, "logit_bias": {97: 100}}, ("a", "length")),
        ({"logit_bias": {2: 100}}, ("", "stop")),
        ({"logit_bias": {97: 100}, "stop": "a"}, ("", "stop")),
    ],
    ids=["max_tokens", "end-of-sequence", "stop string"],
)
def test_an_answer_that_ends_with_its_first_token(served, options, expected):
    whole = served.complete(prompt(50), **options)
    chunk, last = served.complete(prompt(50), True, stream_options={"include_usage": True}, **options)
    assert [(reply.choices[0].text, reply.choices[0].finish_reason) for reply in (whole, chunk)] == [expected] * 2
    assert [(reply.usage.completion_tokens, reply.usage.total_tokens) for reply in (whole, last)] == [(1, 51)] * 2
    assert eventually(served.clean)


def test_spellings_of_one_request_agree(served):
    parts = [{"role": "developer", "content": [{"type": "text", "text": "be brief"}]}, *USER]
    nulls = dict.fromkeys(["stop", "top_p", "logprobs", "stream_options", "n"]) | {"tools": [], "user": "someone"}
    silent = {"role": "assistant", "content": None, "tool_calls": None}
    plain = served.chat([{"role": "system", "content": "be brief"}, *USER, {"role": "assistant"}], seed=1, max_tokens=9)
    assert served.chat([*parts, silent], seed=1, max_completion_tokens=9, **nulls).choices == plain.choices


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("body", "param", "words"),
    [
        ({"prompt": ""}, "prompt", "empty"),
        ({"prompt": 5}, "prompt", "string"),
        ({"prompt": [-1]}, "prompt", "-1"),
        ({"prompt": [VOCABULARY]}, "prompt", str(VOCABULARY)),
        ({"prompt": [2**63]}, "prompt", "ids run from"),
        ({"prompt": [1] * (CONTEXT + 5)}, "prompt", f"{CONTEXT + 5} tokens.*{CONTEXT}"),
        ({"prompt": "a" * 10**6}, "prompt", "1000000 characters"),
        ({"prompt": "a", "temperature": -1}, "temperature", "from 0"),
        ({"prompt": "a", "temperature": 10**400}, "temperature", "temperature"),
        ({"prompt": "a", "top_p": 1.5}, "top_p", "to 1"),
        ({"prompt": "a", "max_tokens": 0}, "max_tokens", "from 1"),
        ({"prompt": "a", "seed": 2**64}, "seed", "integer"),
        ({"prompt": "a", "logprobs": 21}, "logprobs", "20"),
        ({"prompt": "a", "stop": ["x"] * 33}, "stop", "32"),
        ({"prompt": "a", "suffix": "b"}, "suffix", "not supported"),
        ({"messages": 5}, "messages", "list"),
        ({"messages": []}, "messages", "at least 1"),
        ({"messages": [{"role": "robot", "content": "a"}]}, "messages", "messages.0.role"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "messages", "0.image_url"),
        ({"messages": USER, "top_logprobs": 3}, "top_logprobs", "logprobs"),
    ],
)
def test_an_invalid_request_gets_400_naming_the_field(served, body, param, words, stream):
    with pytest.raises(openai.BadRequestError, match=words) as caught:
        served.complete(**body, stream=stream) if "prompt" in body else served.chat("a", stream, **body)
    assert (caught.value.param, caught.value.type) == (param, "invalid_request_error")


@pytest.mark.parametrize(
    ("path", "body", "status"),
    [
        ("/v1/completions", b"{", 400),
        ("/v1/completions", b"[]", 400),
        ("/v1/completions", b"\xff", 400),
        ("/v1/completions", b'{"prompt": "\\ud800"}', 400),
        ("/v1/completions", b'{"prompt": "a", "top_p": NaN}', 400),
        ("/v1/completions", b"[" * 10**5, 400),
        ("/v1/completions", b" " * (2**23 + 1), 413),
        ("/v1/completions", b'{"prompt": "a", "model": "other", "stream": true}', 404),
        ("/v1/moderations", b"{}", 404),
    ],
    ids=range(9),
)
def test_other_refusals_have_openais_shape(served, path, body, status):
    response = served.http.post(path, content=body)
    assert response.status_code == status
    assert set(response.json()["error"]) == {"message", "type", "param", "code"}


def test_closed_connections_free_their_work_and_too_many_get_429(served, undivided):
    before = served.total("generated_tokens")
    bodies = (
        {"prompt": prompt(300, i), "max_tokens": 1700, "ignore_eos": True, "stream": i % 2 == 0} for i in range(240)
    )
    connections = [open_request(served, body) for body in bodies]
    eventually(lambda: served.total("running", "decode") + served.total("waiting", "decode") > 200)
    eventually(lambda: served.http.post("/v1/completions", json={"prompt": "a"}).status_code == 429)
    for connection in connections:
        connection.close()
    eventually(served.clean)
    assert served.total("generated_tokens") - before < 100 * 1700
    assert list(served.answer(request := record(prompt(99), seed=1))) == undivided(request)


def test_a_stream_goes_on_with_the_same_tokens_when_its_worker_is_killed(served, undivided):
    request = record(prompt(40), 2000, seed=1)
    stream = served.answer(request, stream=True)
    first = next(stream)
    victim = eventually(lambda: [worker for worker in served.workers("decode") if worker["running"]])[0]
    os.kill(victim["pid"], signal.SIGKILL)
    assert [first, *stream] == undivided(request)
    assert eventually(lambda: len({worker["id"] for worker in served.workers()} - {victim["id"]}) == 3)
