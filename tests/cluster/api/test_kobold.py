"""KoboldAI's routes, through the split and held to what /v1/completions answers."""

import contextlib
import json

import msgspec
import pytest
import redis
from served import eventually
from tiny import MARKERS

from batonserve.router.registry.ingress_report import IngressReport

TEXT = "A kobold's prompt that is longer than two blocks, so that it goes to the prefill pool."
END = MARKERS["<|end|>"]
GENERATE, STREAM, ABORT = "/api/v1/generate", "/api/extra/generate/stream", "/api/extra/abort"
_BOTH = {"max_context_length": 4096, "rep_pen_range": 320, "rep_pen_slope": 0.7, "sampler_order": [6, 0, 1, 3, 4, 2, 5]}
_BOTH |= {"rep_pen": 1.1, "temperature": 0.8, "top_p": 0.9, "top_k": 0, "top_a": 0, "typical": 1, "tfs": 1, "min_p": 0}
LITE = _BOTH | {"n": 1, "memory": "", "genkey": "KCPP3615", "quiet": True, "trim_stop": True, "logprobs": False}
LITE |= {"dynatemp_range": 0, "dynatemp_exponent": 1, "smoothing_factor": 0, "presence_penalty": 0, "logit_bias": {}}
LITE |= {"banned_tokens": [], "render_special": False, "bypass_eos": False, "use_default_badwordsids": False}
TAVERN = _BOTH | dict.fromkeys(("use_story", "use_memory", "use_authors_note", "use_world_info", "singleline"), False)
TAVERN |= {"mirostat": 0, "mirostat_tau": 5, "mirostat_eta": 0.1, "grammar": "", "stop_sequence": ["\nYou:", ""]}
PRESET = {"repetition_penalty": 1.1, "temperature": 0.8, "top_p": 0.9, "top_k": 0, "temperature_last": True}
PRESET |= {"repetition_penalty_range": 320, "repetition_penalty_slope": 0.7}
_CUTS = {"top_a": 0.3, "tfs": 0.9, "min_p": 0.01, "smoothing_factor": 0.4, "smoothing_curve": 1.5}
_PACE = {"mirostat_tau": 3, "mirostat_eta": 0.3}
_GRAMMAR = 'root ::= ("yes" | "no") [0-9] [0-9]'


def generate(served, path=GENERATE, **body):
    reply = served.http.post(path, json={"prompt": TEXT, "max_length": 12, "sampler_seed": 5} | body)
    assert reply.status_code == 200, reply.text
    return reply.json()


def complete(served, prompt=TEXT, **options):
    reply = served.complete(prompt, **{"max_tokens": 12, "seed": 5} | options)
    return [(choice.text, choice.finish_reason) for choice in reply.choices]


def endings(reply):
    return [(result["text"], result["finish_reason"]) for result in reply["results"]]


@contextlib.contextmanager
def stream(served, **body):
    """Its events, read as strictly as KoboldAI Lite does."""

    def events(lines):
        for _id, name, data, blank in zip(lines, lines, lines, lines, strict=True):
            assert (name, data[:6], blank) == ("event: message", "data: ", "")
            yield json.loads(data[6:])

    with served.http.stream("POST", STREAM, json={"prompt": TEXT, "max_length": 12, "sampler_seed": 5} | body) as reply:
        assert reply.headers["content-type"].startswith("text/event-stream"), reply.read()
        yield events(reply.iter_lines())


def joined(events):
    assert not any(event["finish_reason"] for event in events[:-1])
    return "".join(event["token"] for event in events), events[-1]["finish_reason"]


def test_what_clients_ask_before_they_connect(featured):
    context = {"value": featured.client.models.list().data[0].max_model_len}
    for path in ("v1/config/max_length", "latest/config/max_context_length", "extra/true_max_context_length"):
        assert featured.http.get(f"/api/{path}").json() == context
    assert featured.http.get("/api/v1/model").json() == {"result": featured.model}
    assert featured.http.get("/api/v1/info/version").json() == {"result": "1.2.4"}
    assert featured.http.get("/api/extra/version").json()["result"] == "KoboldCpp"
    tokens = featured.http.post("/tokenize", json={"prompt": TEXT}).json()["tokens"]
    counted = featured.http.post("/api/extra/tokencount", json={"prompt": TEXT})
    assert counted.json() == {"value": len(tokens), "ids": tokens}
    for path in (GENERATE, STREAM, ABORT, "/api/extra/tokencount", "/api/v1/model"):
        refusal = featured.http.post(path, json={"prompt": "a"}, headers={"authorization": ""})
        assert refusal.status_code == 401 and "API key" in refusal.json()["detail"]["msg"]


@pytest.mark.parametrize(
    ("kobold", "openai"),
    [
        (LITE, PRESET),
        (TAVERN, PRESET),
        (_CUTS | {"typical": 0.8, "typical_p": 0.1}, _CUTS | {"typical_p": 0.8}),
        (_PACE | {"mirostat": 2}, _PACE | {"mirostat_mode": 2}),
        ({"grammar": _GRAMMAR, "use_default_badwordsids": True}, {"guided_grammar": _GRAMMAR}),
        ({"max_context_length": 52}, {"truncate_prompt_tokens": 40}),
        ({"max_context_length": 12}, {"truncate_prompt_tokens": 6, "max_tokens": 6}),
        ({"memory": "Lore. "}, {"prompt": f"Lore. {TEXT}"}),
        ({"memory": "Lore. ", "max_context_length": 22}, {"prompt": "Lore. ool."}),
        ({"logit_bias": {END: 100}, "use_default_badwordsids": True}, {"bad_words_token_ids": [END]}),
        ({"logit_bias": {END: 100}, "bypass_eos": True, "render_special": True}, ("<|end|>" * 12, "length")),
        ({"logit_bias": {97: 100}, "stop_sequence": ["aaa"], "trim_stop": False}, ("aaa", "stop")),
        ({"logit_bias": {97: 100, 98: 50}, "banned_tokens": ["a"]}, ("b" * 12, "length")),
        ({"logit_bias": {10: 100}, "singleline": True}, ("", "stop")),
    ],
)
def test_a_generation_and_its_stream_equal_the_completion(featured, kobold, openai):
    expected = complete(featured, **openai) if isinstance(openai, dict) else [openai]
    with stream(featured, **kobold) as events:
        assert [joined(list(events))] == endings(generate(featured, **kobold)) == expected


def test_several_answers_and_a_drawn_seed_through_the_prefill_pool(featured):
    prompt, before = f"Nobody has sent this. {TEXT}", featured.total("kv_bytes_received", "decode")
    reply = generate(featured, "/api/latest/generate", prompt=prompt, n=3, sampler_seed=-1)
    assert eventually(lambda: featured.total("kv_bytes_received", "decode") > before)
    assert reply["sampler_seed"] >= 0 and reply["results"][0]["prompt_tokens"] == len(prompt)
    assert endings(reply) == complete(featured, prompt, n=3, seed=reply["sampler_seed"])


def test_a_refusal_names_the_field_as_it_was_sent(featured):
    wrong = {"max_length": 0, "rep_pen": -1, "repetition_penalty": -1, "typical": 2, "mirostat": 1, "sampler_seed": "a"}
    wrong |= {"stop_sequence": [5], "banned_tokens": 5, "grammar": "root ::= (", "max_context_length": 0, "genkey": 5}
    wrong |= {"prompt": ["a"], "n": 2, "images": ["a"], "rep_pen_range": -1, "sampler_order": [0, 0]}
    wrong |= {"dry_multiplier": 0.8, "xtc_probability": 0.5, "dynatemp_range": 0.2, "frmttriminc": True, "best_of": 3}
    together = [
        {"max_length": 9, "max_context_length": 8},
        {"sampler_order": [6, 0, 1, 3, 4, 2, 5], "tfs": 0.9, "top_p": 0.9},
        {"sampler_order": [6, 2, 5, 3, 0, 1, 4], "tfs": 0.9, "top_p": 0.9},
    ]
    for body in [*({name: value} for name, value in wrong.items()), *together]:
        reply, name = featured.http.post(STREAM, json={"prompt": "a"} | body), next(iter(body))
        assert (reply.status_code, reply.json()["error"]["param"]) == (400, name)
        assert name in reply.json()["detail"]["msg"] and "guided" not in reply.text


def test_an_aborted_stream_ends_with_the_start_of_its_answer(featured):
    with stream(featured, max_length=1000, use_default_badwordsids=True, genkey="zanzibar") as events:
        first = next(events)
        assert featured.http.post(ABORT).json() == {"success": False}
        assert featured.http.post(ABORT, json={"genkey": "zanzibar"}).json() == {"success": True}
        text, finish = joined([first, *events])
    assert finish == "abort" and eventually(featured.clean)
    line = json.loads(featured.request_log.read_text().splitlines()[-1])
    ((whole, _),) = complete(featured, max_tokens=line["output_length"], bad_words_token_ids=[END])
    assert line["outcome"] == "cancelled" and text.rstrip("\ufffd") == whole.rstrip("\ufffd")
    assert "zanzibar" not in featured.log + featured.request_log.read_text()


@pytest.mark.slow
def test_a_stream_goes_on_unchanged_when_its_worker_is_drained(featured):
    def generated():
        return {worker["id"]: worker["generated_tokens"] for worker in featured.workers("decode")}

    eventually(lambda: featured.states("decode") == ["ready"] * 2 and featured.clean())
    before = generated()
    with stream(featured, max_length=600, use_default_badwordsids=True, mirostat=2, rep_pen=1.1) as events:
        first = next(events)
        (worker,) = eventually(lambda: [name for name, count in generated().items() if count > before[name]])
        with featured.drained(worker):
            answer = joined([first, *events])
    assert eventually(lambda: all(count > before[name] for name, count in generated().items()))
    options = {"bad_words_token_ids": [END], "mirostat_mode": 2, "repetition_penalty": 1.1}
    assert [answer] == complete(featured, max_tokens=600, **options)


@pytest.mark.slow
def test_an_abort_sent_to_the_other_ingress(two_of_each):
    served, registry = two_of_each, redis.from_url(two_of_each.redis)
    eventually(lambda: len(served.cluster()["ingresses"]) == 2)
    (key,) = registry.keys("baton:1:*ingresses")

    def crosses():
        """Serve's proxy chooses the ingress, and mostly the idle one."""
        with stream(served, max_length=4000, use_default_badwordsids=True, genkey="a") as events:
            first = next(events)
            assert served.http.post(ABORT, json={"genkey": "b"}).json() == {"success": False}
            assert served.http.post(ABORT, json={"genkey": "a"}).json() == {"success": True}
            reports = [msgspec.msgpack.decode(report, type=IngressReport) for report in registry.hvals(key)]
            assert joined([first, *events])[1] == "abort"
        return any(True in report.aborted.values() for report in reports)

    assert eventually(crosses) and eventually(served.clean)
