"""`baton verify`, and the predictions that it sends."""

import codecs
import json

import pytest
from sampling_cases import TOOLS
from served import eventually
from tiny import VOCABULARY, prompt
from typer.testing import CliRunner

from batonserve.cluster.cli.main import app

COMPLETION = {"prompt": prompt(50), "max_tokens": 30, "ignore_eos": True}
WITH_IDS = COMPLETION | {"return_token_ids": True, "logprobs": 1}
CHAT = {"messages": [{"role": "user", "content": "Grade this."}], "max_tokens": 60}
REQUESTS = {
    "ids": WITH_IDS,
    "text alone": COMPLETION | {"guided_regex": "[a-z ]{40}", "stop": ["zz"]},
    "several answers, streamed": WITH_IDS | {"prompt": [prompt(9), prompt(20)], "n": 2, "stream": True},
    "a trace without text": COMPLETION | {"trace_decode_token_ids": prompt(9), "detokenize": False, "logprobs": 0},
    "an echo": COMPLETION | {"echo": True, "logprobs": 0},
    "an adapter": WITH_IDS | {"model": "First"},
    "reasoning": CHAT | {"enable_thinking": True, "reasoning_max_tokens": 9, "logprobs": True},
    "a tool call": CHAT | {"tools": TOOLS[:1], "tool_choice": "required", "stream": True, "return_token_ids": True},
}


def ask(featured, body):
    return featured.http.post("/v1/chat/completions" if "messages" in body else "/v1/completions", json=body)


@pytest.fixture
def verify(featured, tmp_path):
    """Gives the exit status, and what it has said."""

    def run(request, reply):
        files = tmp_path / "request.json", tmp_path / "reply.json"
        for file, saved in zip(files, (request, reply), strict=True):
            file.write_bytes(saved if isinstance(saved, bytes) else json.dumps(saved).encode())
        flags = "--url", featured.url, "--api-key", featured.client.api_key
        result = CliRunner().invoke(app, ["verify", *map(str, files), *flags])
        return result.exit_code, result.output or str(result.exception)

    return run


@pytest.mark.parametrize("name", REQUESTS)
def test_what_the_cluster_gave_passes(featured, verify, name):
    status, said = verify(REQUESTS[name], ask(featured, REQUESTS[name]).content)
    assert status == 0 and "The reply is what the model gives" in said, said


def test_it_costs_one_prefill(featured, verify):
    def work():
        return featured.total("prefill_tokens"), featured.total("generated_tokens")

    reply = ask(featured, WITH_IDS).json()
    eventually(featured.clean)
    prefilled, generated = work()
    assert verify(WITH_IDS, reply) == (0, "The reply is what the model gives, in all 30 tokens.\n")
    assert eventually(lambda: work() == (prefilled + 50 + 28, generated + 1))


def change_a_token(choice):
    choice["token_ids"][12] = (choice["token_ids"][12] + 1) % VOCABULARY


def change_a_logprob(choice):
    choice["logprobs"]["token_logprobs"][7] += 1e-6


def keep_only_a_changed_text(choice):
    choice.update(token_ids=None, logprobs=None, text=choice["text"][:10] + "!" + choice["text"][11:])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (change_a_token, "token 12, counted from 0, in its token ids"),
        (change_a_logprob, "token 7, counted from 0, in its logprobs"),
        (keep_only_a_changed_text, "token 10, counted from 0, in its text: the reply has '!"),
        (lambda choice: choice["token_ids"].append(5), "token 29, counted from 0, in its token ids"),
        (lambda choice: choice["token_ids"].pop(), "token 29, counted from 0, in its token ids: the reply has no more"),
        (lambda choice: choice.update(finish_reason="stop"), "the reply has 'stop', and the model gives 'length'"),
    ],
)
def test_the_first_difference_is_named(featured, verify, change, message):
    request = WITH_IDS | {"guided_regex": "[a-z]{40}", "n": 2}
    reply = ask(featured, request).json()
    change(reply["choices"][1])
    status, said = verify(request, reply | {"system_fingerprint": "fp_other"})
    assert status == 3 and said.startswith("Choice 1 differs") and message in said and "numerics differ" in said


def test_a_stream_as_clients_save_it(featured, verify):
    request = WITH_IDS | {"stream": True}
    events = ask(featured, request).content
    chunks = [json.loads(line[6:]) for line in events.splitlines() if line.startswith(b"data: {")]
    on_windows = codecs.BOM_UTF8 + json.dumps(request | {"seed": None}, indent=2).replace("\n", "\r\n").encode()
    for saved in (events.replace(b"\n", b"\r\n"), chunks, "\n\n".join(map(json.dumps, chunks)).encode()):
        assert verify(on_windows, saved) == (0, "The reply is what the model gives, in all 30 tokens.\n")
    cut_short = [*chunks[:9], {"error": {"message": "The server is shutting down."}}]
    assert verify(request, cut_short) == (0, "The reply is what the model gives, in all 9 tokens.\n")


@pytest.mark.parametrize(
    ("body", "reply", "message"),
    [
        ({"input": "a"}, {"choices": [{"text": "a"}]}, "not the body of one request"),
        (COMPLETION, {"content": [{"text": "a"}]}, "is not a reply of"),
        (COMPLETION, b"", "has no answer"),
        (COMPLETION, b"\xff\xfe{\0}\0", "JSON in UTF-8"),
        (COMPLETION, {"choices": [{"text": "a"}]}, "has the seed"),
        (COMPLETION | {"n": 2}, {"choices": [{"text": "a"}]}, "has 1 answers, and the request asks for 2"),
        (COMPLETION | {"best_of": 2}, {"choices": [{"text": "a"}]}, "only the best"),
        (COMPLETION | {"model": "other", "seed": 1}, {"choices": [{"text": "a"}]}, "not served here"),
    ],
)
def test_what_cannot_be_checked_says_why(verify, body, reply, message):
    status, said = verify(body, reply)
    assert status == 1 and message in said


def test_a_prediction_changes_no_reply_and_a_bad_one_is_refused(featured):
    body = WITH_IDS | {"seed": 3, "n": 2}
    expected = ask(featured, body).json()["choices"]
    for predictions in ([expected[0]["token_ids"], "something else"], [[], [1] * 5000]):
        assert ask(featured, body | {"predictions": predictions}).json()["choices"] == expected
    for predictions in ("a", ["a"], ["a", 1], ["a", [VOCABULARY]], ["a", [[1]]]):
        refusal = ask(featured, body | {"predictions": predictions})
        assert (refusal.status_code, refusal.json()["error"]["param"]) == (400, "predictions")
