"""What `baton batch` makes of its lines."""

import codecs
import contextlib
import itertools
import json
import os
import tracemalloc

import httpx
import pytest
from batches import CHAT, DATE, chat, chats, line
from http_ingress import KEY
from openai.types import Completion, CreateEmbeddingResponse
from openai.types.chat import ChatCompletion
from openai.types.responses import Response
from pooling_models import embedder
from typer.testing import CliRunner

from batonserve import BatonError
from batonserve.cluster.batch.index import Index
from batonserve.cluster.batch.input_file import MAX_LINE_BYTES, read_lines
from batonserve.cluster.cli.main import app

QUESTION = "A question that is longer than a few blocks of the cache?"
MESSAGES = [{"role": "user", "content": QUESTION}]
SCHEMA = {"type": "object", "properties": {}, "additionalProperties": False}
FUNCTION = {"name": "f", "parameters": SCHEMA}
ONE_CALL = {"tool_choice": "required", "parallel_tool_calls": False}
ANTHROPICS_CALL = {"tools": [{"name": "f", "input_schema": SCHEMA}], "tool_choice": {"type": "tool", "name": "f"}}


def ask(url, path, body):
    return httpx.post(url + path, json=body, headers={"authorization": f"Bearer {KEY}"}, trust_env=False).json()


def test_every_route_gives_the_same_bytes_in_each_run(batch):
    batch.write(
        [
            chat("chat", QUESTION, max_tokens=200, tools=[{"type": "function", "function": FUNCTION}], **ONE_CALL),
            line("completion", "/v1/completions", prompt=QUESTION, n=2, logprobs=1),
            line("response", "/v1/responses", input=QUESTION, tools=[{"type": "function"} | FUNCTION], **ONE_CALL),
            line("message", "/v1/messages", messages=MESSAGES, max_tokens=200, **ANTHROPICS_CALL),
            line("tokens", "/tokenize", prompt="ab"),
        ]
    )
    cold = batch.anew()
    assert batch.anew("--no-reorder", "--max-concurrency", 1) == cold
    results = batch.results()
    assert [result["custom_id"] for result in results] == ["chat", "completion", "response", "message", "tokens"]
    assert all(result["error"] is None and result["response"]["status_code"] == 200 for result in results)
    assert len({result["id"] for result in results}) == len({r["response"]["request_id"] for r in results}) == 5
    chatted, completed, responded, message, tokens = batch.bodies()
    assert ChatCompletion.model_validate(chatted).choices[0].message.tool_calls[0].id.startswith("call_")
    assert Completion.model_validate(completed).created == 1769817600
    assert Response.model_validate(responded).output[-1].call_id.startswith("call_")
    assert message["content"][-1]["id"].startswith("toolu_") and tokens["tokens"] == [97, 98]
    assert sorted(os.listdir(batch.output.parent)) == ["in.jsonl", "out.jsonl"]


def test_embeddings_are_those_of_the_route(batch, start_ingress, checkpoints):
    url = start_ingress(embedder(checkpoints))
    batch.write([line("a", "/v1/embeddings", input=[QUESTION, "b"])])
    assert batch.anew("--url", url) == batch.anew("--url", url)
    (body,) = batch.bodies()
    assert len(CreateEmbeddingResponse.model_validate(body).data) == 2
    assert body["data"] == ask(url, "/v1/embeddings", {"input": [QUESTION, "b"]})["data"]


def test_lines_without_a_seed_are_independent_samples_that_can_be_repeated(batch, ingress_url):
    batch.write([*chats(2), chat("own", seed=7), chat("older client", metadata={"seed": 7})])
    batch.run()
    first, second, own, older = batch.bodies()
    assert first["choices"][0]["message"] != second["choices"][0]["message"] and own["seed"] == older["seed"] == 7
    online = ask(ingress_url, CHAT, json.loads(chat("", seed=first["seed"]))["body"])
    assert online["choices"] == first["choices"]
    batch.anew("--seed", 1)
    assert [body["seed"] in (first["seed"], 7) for body in batch.bodies()] == [False, False, True, True]


def test_requests_have_a_low_priority(batch, proxy):
    batch.write([chat("a"), chat("b", priority=-5), chat("c", priority=2000), chat("d", priority="high")])
    batch.run("--no-reorder", "--max-concurrency", 1)
    assert [body["priority"] for body in proxy.sent] == [1000, 1000, 2000, "high"]
    assert "priority" in batch.results()[3]["error"]["message"]


def test_only_a_response_that_asks_for_it_is_stored(batch, ingress_url):
    asked = {"input": "a", "max_output_tokens": 2}
    batch.write([line("a", "/v1/responses", **asked), line("b", "/v1/responses", store=True, **asked)])
    batch.run()
    plain, stored = batch.bodies()
    assert not plain["store"]
    assert "output" in ask(ingress_url, "/v1/responses", asked | {"previous_response_id": stored["id"]})
    assert "2 from earlier runs" in batch.run()


@pytest.mark.parametrize(
    ("printed", "expected"),
    [("strftime_now('%Y-%m-%d')", DATE), ("date_string | default('26 Jul 2024')", "26 Jul 2024")],
)
def test_a_template_that_reads_the_clock_gets_the_batchs_date(batch, start_ingress, checkpoints, printed, expected):
    batch.write([chat("a", return_token_ids=True)])
    batch.run("--url", start_ingress(checkpoints.chatty(), chat_template=f"{{{{ {printed} }}}}"))
    assert bytes(batch.bodies()[0]["choices"][0]["prompt_token_ids"]).decode() == expected


def test_a_bad_line_gets_an_error_line_and_stops_nothing(batch):
    nested = '{"custom_id": "deep", "url": "/v1/completions", "body": {"a": %s}}'
    bad = [
        ("[1]", None, "invalid_json_line"),
        (chat("cut")[:-9], None, "invalid_json_line"),
        (chat("latin").encode("latin-1"), None, "invalid_json_line"),
        (nested % ("[" * 10**5 + "]" * 10**5), None, "invalid_json_line"),
        (nested % ("[" * 300 + "]" * 300), "deep", "invalid_body"),
        (nested % "NaN", None, "invalid_json_line"),
        (chat("large", "a" * MAX_LINE_BYTES), None, "line_too_large"),
        (chat(7), None, "invalid_custom_id"),
        (chat("get").replace("POST", "GET"), "get", "invalid_method"),
        (line("admin", "/v1/load_lora_adapter"), "admin", "invalid_url"),
        (json.dumps({"custom_id": "empty", "url": CHAT}), "empty", "invalid_body"),
        (chat("stream", stream=True), "stream", "unsupported_parameter"),
        (chat("other", model="gpt-4o"), "other", "model_not_found"),
        (chat("long", "a" * 3000), "long", "context_length_exceeded"),
        (line("anthropic", "/v1/messages"), "anthropic", "invalid_request_error"),
    ]
    batch.write([*(text for text, _, _ in bad), chat("good"), chat("good"), "[2]"])
    assert "1 answered, 17 failed" in batch.run()
    *errors, good, twice, _ = batch.results()
    assert [(each["custom_id"], each["error"]["code"]) for each in errors] == [tuple(case[1:]) for case in bad]
    assert errors[2]["error"]["message"] == "Line 3: It is not UTF-8."
    assert errors[0]["response"] is None and errors[12]["response"]["status_code"] == 404
    assert good["error"] is None and twice["error"]["message"] == "Line 17: Line 16 has the same custom_id."
    written = batch.output.read_bytes()
    assert batch.run() and batch.output.read_bytes() == written


def test_a_file_as_people_save_it_gives_the_same_output(batch):
    lines = [chat("a", "one\u2028two"), chat("b\u2028")]
    batch.write(lines)
    clean = batch.anew()
    assert len(batch.results()) == 2
    spaced = json.dumps(json.loads(lines[1]), separators=(" , ", " : "))
    batch.source.write_bytes(codecs.BOM_UTF8 + f"\r\n{lines[0]} \r\n\t\r\n".encode() + spaced.encode("utf-8-sig"))
    assert batch.anew() == clean


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (f"[{chat('a')}, {chat('b')}]".encode(), "is a JSON array"),
        (f"[\n{chat('a')},\n{chat('b')}\n]\n".encode(), "is a JSON array"),
        (chat("a").encode("utf-16"), "Line 1: It is not UTF-8"),
        (b'{"prompt": "a"}', "Line 1: It needs a custom_id"),
        ("\r".join(chats(2)).encode(), "a CR alone"),
        (b"\n", "is empty"),
    ],
)
def test_a_file_that_is_no_batch_is_refused_whole(batch, content, cause):
    batch.source.write_bytes(content)
    with pytest.raises(BatonError, match=cause):
        batch.run()
    assert os.listdir(batch.output.parent) == ["in.jsonl"]


def test_lines_that_share_a_prefix_run_together(batch, proxy):
    topics = [f"{topic} " * 100 for topic in "xyz"]
    batch.write([chat(str(n), topics[n % 3] + f"{n // 3 % 2} " * 100 + str(n), max_tokens=1) for n in range(12)])
    assert "from the prefix cache" in batch.run("--max-concurrency", 1, "--enable-prompt-tokens-details")
    for length, groups in (200, 3), (400, 6):
        assert len(list(itertools.groupby(body["messages"][0]["content"][:length] for body in proxy.sent))) == groups
    assert [result["custom_id"] for result in batch.results()] == list(map(str, range(12)))
    cached = [body["usage"]["prompt_tokens_details"]["cached_tokens"] for body in batch.bodies()]
    assert sum(count >= 400 for count in cached) == 6


def test_the_index_keeps_nothing_of_a_line_in_memory(tmp_path):
    source = tmp_path / "in.jsonl"
    source.write_text("\n".join(chat(f"{number:0500}") for number in range(1000)))
    tracemalloc.start()
    with contextlib.closing(Index(tmp_path / "index", reorder=True)) as index:
        for number, each in read_lines(source, 0):
            index.add(number, each)
        pending = index.pending()
        next(pending)
        held = tracemalloc.take_snapshot().filter_traces([tracemalloc.Filter(True, "*/cluster/batch/*")])
        tracemalloc.stop()
        assert sum(1 for _ in pending) == 999
    assert 0 < sum(trace.size for trace in held.traces) < source.stat().st_size / 4


def test_it_takes_the_words_of_vllms_run_batch(batch):
    batch.write(chats(1))
    words = ["batch", "-i", batch.source, "-o", batch.output, "--model", "m", *batch.flags]
    assert CliRunner().invoke(app, list(map(str, words))).exit_code == 0
    assert batch.output.read_bytes() == batch.anew()


@pytest.mark.parametrize(
    ("model", "flags", "cause"),
    [
        ("other", (), "does not serve 'other'. It serves m"),
        ("m", ("--api-key", "wrong"), "needs its API key"),
        ("m", ("--dtype", "bfloat16"), "Leave out --dtype"),
        ("m", ("--dtipe", "bfloat16"), "no setting 'dtipe'"),
    ],
)
def test_a_wrong_command_is_refused_at_once(batch, model, flags, cause):
    batch.write(chats(1))
    with pytest.raises(BatonError, match=cause):
        batch.run(*flags, model=model)
    assert os.listdir(batch.output.parent) == ["in.jsonl"]
