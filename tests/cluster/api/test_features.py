"""OpenAI's, vLLM's and FastDeploy's request fields, through the split and the `openai` client."""

import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import openai
import pydantic
import pytest
from rig import BACKEND
from sampling_cases import SCHEMA, TOOLS
from served import eventually
from tiny import MARKERS, VOCABULARY, prompt

from batonserve import LLM, SamplingParams

TEXT = "A prompt that is longer than two blocks, so that it goes to the prefill pool."
USER = [{"role": "user", "content": TEXT}]
END = MARKERS["<|end|>"]
DEFAULTS = {"temperature": 0.7, "top_k": 300}
FORMAT = {"type": "json_schema", "json_schema": {"name": "pupil", "schema": SCHEMA}}


@pytest.fixture(scope="module")
def undivided(checkpoints):
    llm = LLM(
        checkpoints.chatty(),
        device="cpu",
        backend=BACKEND,
        cpu_threads=1,
        enable_prefix_caching=False,
    )
    return lambda given, chat=(), **options: (llm.chat if given == USER else llm.generate)(
        given, SamplingParams(**DEFAULTS | options), use_tqdm=False, **dict(chat)
    )[0]


def ids(reply):
    return [choice.token_ids for choice in reply.choices]


def test_each_option_gives_the_undivided_bits_in_a_crowd(featured, undivided):
    cases = [
        {"presence_penalty": 1.0, "frequency_penalty": 0.5, "n": 3},
        {"repetition_penalty": 1.3, "top_p": 0},
        {"logit_bias": {97: 8, 98: 8, END: 8}, "bad_words": ["ab"], "bad_words_token_ids": [5], "min_tokens": 9},
        {"logit_bias": {300: 6}, "stop_token_ids": [300]},
        {"logit_bias": {300: 6}, "stop": ["30"], "include_stop_str_in_output": True},
        {"guided_json": SCHEMA, "n": 2},
        {"guided_regex": "[a-z]{9}"},
        {"truncate_prompt_tokens": 40, "priority": -5, "n": 2, "best_of": 5},
    ]

    def both(options):
        options = options | {"seed": 3, "max_tokens": 70, "logprobs": 0}
        choices = featured.complete(TEXT, return_token_ids=True, **options).choices
        served = [(c.text, c.token_ids, c.logprobs.token_logprobs, c.finish_reason, c.stop_reason) for c in choices]
        return served, [
            (
                o.text,
                o.token_ids,
                [at[t].logprob for t, at in zip(o.token_ids, o.logprobs, strict=True)],
                o.finish_reason,
                o.stop_reason,
            )
            for o in undivided(TEXT, **options).outputs
        ]

    with ThreadPoolExecutor(len(cases)) as pool:
        served, expected = zip(*pool.map(both, cases), strict=True)
    assert served == expected
    assert (served[3][0][4], served[4][0][4], served[4][0][0][-3:]) == (300, "30", "<30")
    assert featured.total("kv_bytes_received") and eventually(featured.clean)


def test_several_prompts_and_choices_streamed_or_not(featured):
    options = {"n": 3, "seed": 1, "max_tokens": 9, "return_token_ids": True, "ignore_eos": True}
    whole = featured.complete([TEXT, prompt(50)], **options)
    assert [choice.index for choice in whole.choices] == list(range(6)) and len(set(map(tuple, ids(whole)))) == 6
    assert ids(whole) == ids(featured.complete(TEXT, **options)) + ids(featured.complete(prompt(50), **options))
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (len(TEXT) + 50, 54)

    usage = {"include_usage": True, "continuous_usage_stats": True}
    *chunks, last = featured.complete(
        [TEXT, prompt(50)], True, stream_options=usage, max_streaming_response_tokens=1, **options
    )
    parts = [chunk.choices[0] for chunk in chunks]
    assert ["".join(part.text for part in parts if part.index == i) for i in range(6)] == [
        c.text for c in whole.choices
    ]
    assert (
        {len(part.token_ids) for part in parts} == {1}
        and chunks[0].usage
        and last.usage.total_tokens == whole.usage.total_tokens
    )


def test_best_of_keeps_the_likeliest(featured):
    options = {"seed": 1, "max_tokens": 9, "ignore_eos": True}
    ranked = sorted(
        featured.complete("a", n=6, logprobs=0, **options).choices, key=lambda c: -sum(c.logprobs.token_logprobs)
    )
    best = featured.complete("a", n=2, best_of=6, **options)
    assert [(c.text, c.logprobs) for c in best.choices] == [(c.text, None) for c in ranked[:2]]
    assert best.usage.completion_tokens == 54


def test_echo_and_prompt_logprobs(featured, undivided):
    options = {"echo": True, "logprobs": 20, "seed": 1, "n": 2}
    expected = undivided(TEXT, prompt_logprobs=1, max_tokens=1).prompt_logprobs
    scores = [None, *(next(iter(position.values())).logprob for position in expected[1:])]
    for choice in featured.complete(TEXT, max_tokens=3, ignore_eos=True, **options).choices:
        found = choice.logprobs
        assert choice.text.startswith(TEXT) and found.token_logprobs[:-3] == scores
        assert (found.tokens[:-3], found.text_offset[:-3]) == (list(TEXT), list(range(len(TEXT))))
        assert found.top_logprobs[0] is None and len(found.top_logprobs[1]) in (20, 21)
    only = featured.complete(list(TEXT.encode()), max_tokens=0, **options)
    assert [(c.text, c.logprobs.token_logprobs) for c in only.choices] == [
        (TEXT, scores)
    ] * 2 and not only.usage.completion_tokens
    first = next(iter(featured.complete(TEXT, True, max_tokens=3, **options))).choices[0]
    assert first.logprobs.token_logprobs[: len(TEXT)] == scores
    listed = featured.complete(TEXT, prompt_logprobs=1).choices[0].prompt_logprobs
    assert listed == [None, *({str(token): vars(entry) for token, entry in at.items()} for at in expected[1:])]


@pytest.mark.usefixtures("one_decoder")
def test_cached_tokens_count_reuse_and_not_transfer(featured):
    def cached(**options):
        return featured.complete(prompt(100, 7), max_tokens=1, **options).usage.prompt_tokens_details.cached_tokens

    assert [cached(), cached(), cached(), cached(cache_salt="mine"), cached(cache_salt="mine")] == [0, 96, 96, 0, 96]


def test_the_cluster_tells_how_kv_moves(featured):
    featured.complete(TEXT, cache_salt="a salt of its own")
    source = featured.workers("prefill")[0]["id"]
    assert eventually(
        lambda: {source: "tcp"}.items() <= {i for w in featured.workers() for i in w["kv_transports"].items()}
    )
    assert featured.total("kv_wait_seconds") > 0 and all(worker["swap_blocks"] for worker in featured.workers())


def test_a_reply_tells_how_to_reproduce_it(featured, undivided):
    first = featured.complete("a", return_token_ids=True)
    again = featured.http.post("/v1/completions", json={"prompt": "a", "seed": first.seed}).json()
    assert (again["choices"][0]["text"], again["system_fingerprint"]) == (
        first.choices[0].text,
        first.system_fingerprint,
    )
    assert first.seed < 2**53 and ids(first) == [undivided("a", seed=first.seed, max_tokens=16).outputs[0].token_ids]
    assert ids(first) != [undivided("a", seed=first.seed, max_tokens=16, temperature=1.5).outputs[0].token_ids]


def test_prompts_without_a_seed_are_independent_and_each_can_be_repeated(featured):
    options = {"n": 2, "temperature": 1, "ignore_eos": True, "return_token_ids": True}
    reply = featured.complete([TEXT] * 4, **options)
    assert len(set(map(tuple, ids(reply)))) == 8 and reply.seed is None
    for first in (0, 6):
        assert ids(featured.complete(TEXT, seed=reply.choices[first].seed, **options)) == ids(reply)[first : first + 2]
    chunks = list(featured.complete([TEXT] * 2, True, temperature=1))
    assert len({getattr(chunk.choices[0], "seed", None) for chunk in chunks} - {None}) == 2


def test_vllms_options_for_the_reply(featured):
    options = {"seed": 1, "max_tokens": 9, "return_token_ids": True, "return_tokens_as_token_ids": True}
    (choice,) = featured.complete("a", logprobs=1, **options).choices
    assert choice.logprobs.tokens == [f"token_id:{token}" for token in choice.token_ids]
    options |= {"enable_thinking": True, "logprobs": True, "thinking_token_budget": 2, "include_reasoning": False}
    (choice,) = featured.chat(USER, **options).choices
    assert [entry.token for entry in choice.logprobs.content][2] == f"token_id:{MARKERS['</think>']}"
    assert not hasattr(choice.message, "reasoning")


def test_fastdeploys_spellings(featured):
    def ask(messages=USER, model="null", metadata=None, **options):
        body = {"return_token_ids": True} | options
        reply = featured.client.chat.completions.create(
            model=model, messages=messages, seed=1, max_tokens=12, metadata=metadata, extra_body=body
        )
        return reply.choices[0].message.prompt_token_ids, reply.choices[0].message.completion_token_ids

    extensions = {"repetition_penalty": 9, "min_tokens": 5, "enable_thinking": True, "reasoning_max_tokens": 2}
    assert (
        ask(metadata=extensions)
        == ask(**extensions)
        != ask()
        == ask(model="default", metadata={"min_tokens": "a label"})
    )
    assert ask(disable_chat_template=True)[0] == list(TEXT.encode())
    assert ask(prompt_token_ids=ask()[0], messages=[{"role": "user", "content": ""}]) == ask()
    assert ask(top_p=0) == ask(temperature=0)
    assert ids(featured.complete("", prompt_token_ids=[[97]], seed=1, return_token_ids=True)) == ids(
        featured.complete("a", seed=1, return_token_ids=True)
    )


def test_reasoning_then_a_schema(featured):
    options = {
        "seed": 1,
        "response_format": FORMAT,
        "reasoning_max_tokens": 15,
        "chat_template_kwargs": {"enable_thinking": True},
    }
    whole, deltas = featured.chat(USER, **options), [c.choices[0].delta for c in featured.chat(USER, True, **options)]
    message = whole.choices[0].message
    jsonschema.validate(json.loads(message.content), SCHEMA)
    assert "".join(delta.content for delta in deltas) == message.content
    assert "".join(getattr(delta, "reasoning_content", None) or "" for delta in deltas) == message.reasoning_content
    assert whole.usage.completion_tokens_details.reasoning_tokens == 16


def test_the_clients_own_parsing_and_vllms_spelling(featured):
    class Verdict(pydantic.BaseModel):
        guilty: bool

    reply = featured.client.chat.completions.parse(
        model="default", messages=USER, response_format=Verdict, extra_body={"enable_thinking": False}
    )
    assert isinstance(reply.choices[0].message.parsed, Verdict)
    assert featured.complete("a", structured_outputs={"choice": ["x y"]}).choices[0].text == "x y"
    anything = featured.complete("a", response_format={"type": "json_object"}, logit_bias={125: 50})
    assert anything.choices[0].text == "{}"


def test_a_round_of_tool_calls(featured, undivided):
    chat = {"tools": TOOLS, "tool_choice": "required", "enable_thinking": False}
    options = {"seed": 1, "min_tokens": 90, "logit_bias": {END: 100}}
    choice = featured.chat(USER, **chat | options).choices[0]
    calls = [(call.function.name, call.function.arguments) for call in choice.message.tool_calls]
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", None) and len(calls) > 1
    assert calls == [(call.name, call.arguments) for call in undivided(USER, chat, **options).outputs[0].tool_calls]

    with featured.client.chat.completions.stream(model="default", messages=USER, extra_body=chat | options) as stream:
        streamed = stream.get_final_completion().choices[0].message.tool_calls
    assert [(call.function.name, call.function.arguments) for call in streamed] == calls
    assert len({call.id for call in streamed}) == len(calls)

    results = [{"role": "tool", "tool_call_id": call.id, "content": "sunny"} for call in choice.message.tool_calls]
    follow_up = featured.chat([*USER, choice.message, *results], max_tokens=1, tools=TOOLS, return_token_ids=True)
    rendered = featured.http.post("/detokenize", json={"tokens": follow_up.choices[0].prompt_token_ids}).json()[
        "prompt"
    ]
    assert '"arguments": {' in rendered and "tool: sunny" in rendered and "Grades a pupil." in rendered


def test_an_answer_in_a_loop_stops_early(featured):
    reply = featured.complete("a", max_tokens=2000, ignore_eos=True)
    assert (reply.usage.completion_tokens, reply.choices[0].stop_reason, reply.choices[0].logprobs) == (
        1000,
        "repetition",
        None,
    )


def test_tokenize_and_detokenize(featured):
    counted = featured.http.post("/tokenize", json={"prompt": "é<think>", "return_token_strs": True}).json()
    assert counted == {
        "count": 3,
        "max_model_len": 2048,
        "tokens": [195, 169, 510],
        "token_strs": ["Ã", "©", "<think>"],
    }
    assert featured.http.post("/detokenize", json=counted).json() == {"prompt": "é<think>"}
    chat = featured.chat(USER, max_tokens=1, return_token_ids=True).choices[0]
    assert featured.http.post("/tokenize", json={"messages": USER}).json()["tokens"] == chat.prompt_token_ids


@pytest.mark.parametrize("token", [-1, VOCABULARY, 2**63])
def test_an_id_outside_the_vocabulary_is_refused_by_field(featured, token):
    for field, value in (("logit_bias", {token: 1}), ("stop_token_ids", [token]), ("bad_words_token_ids", [token])):
        with pytest.raises(openai.BadRequestError, match=str(token)) as caught:
            featured.complete("a", **{field: value})
        assert caught.value.param == field
    assert featured.http.post("/detokenize", json={"tokens": [token]}).json()["error"]["param"] == "tokens"


@pytest.mark.parametrize(
    ("body", "param", "words"),
    [
        ({"n": 129}, "n", "to 128"),
        ({"n": True}, "n", "integer"),
        ({"n": 3, "best_of": 2}, "best_of", "less than n"),
        ({"best_of": 2}, "best_of", "streamed"),
        ({"prompt": ["a"] * 129, "n": 2}, "prompt", "258 answers"),
        ({"prompt": ["a", 5]}, "prompt", "string, token ids"),
        ({"min_tokens": 9, "max_tokens": 8}, "min_tokens", "more than max_tokens"),
        ({"logit_bias": {"1": 101}}, "logit_bias", "to 100"),
        ({"bad_words": ["x"] * 1025}, "bad_words", "1024"),
        (
            {"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "x"}}}},
            "response_format",
            "type at # is not one of JSON's",
        ),
        ({"response_format": {"type": "yaml"}}, "response_format", "response_format.type"),
        ({"response_format": FORMAT, "guided_regex": "a"}, "response_format", "only one"),
        ({"guided_regex": "(a"}, "guided_regex", "unclosed group"),
        ({"tool_choice": "required"}, "tool_choice", "no tools"),
        (
            {"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "x"}}},
            "tool_choice",
            "not in tools",
        ),
        ({"tools": TOOLS, "guided_regex": "a"}, "guided_regex", "combined with tools"),
        ({"tools": [{"function": {"name": 'a"b'}}]}, "tools", "tools.0.function.name"),
        ({"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "chat_template_kwargs", "may not set"),
        ({"chat_template": "{{ 1 }}"}, "chat_template", "not supported"),
        ({"dry_multiplier": 0.8, "xtc_probability": 0}, "dry_multiplier", "not supported"),
        ({"xtc_probability": 0.5, "dry_multiplier": 0}, "xtc_probability", "not supported"),
        ({"dynatemp_max": 1.5}, "dynatemp_max", "not supported"),
        ({"truncation_side": "right"}, "truncation_side", "not supported"),
        ({"metadata": {"temp_scaled_logprobs": True}}, "temp_scaled_logprobs", "not supported"),
        ({"structured_outputs": {"json_object": True, "whitespace_pattern": " "}}, "whitespace_pattern", "not supp"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_option_gets_400_before_any_stream(featured, body, param, words):
    with pytest.raises(openai.BadRequestError, match=words) as caught:
        featured.complete(**body, stream=True) if "prompt" in body else featured.chat("a", True, **body)
    assert caught.value.param == param


def test_a_stream_is_the_same_while_oversized_requests_are_refused(featured, undivided):
    chain = "".join(f"r{i}: r{i + 1}\n" for i in range(15000))
    refusals = [
        ({"prompt": "a" * 2**23}, "larger than"),
        ({"prompt": [[]] * 2**16}, "objects, arrays and keys"),
        ({"prompt": '\\"{[:' * 2**16 + "\\", "stop": "\\"}, "room for an answer"),  # in a string they are only text
        ({"prompt": "a", "guided_json": {"enum": list(range(2**16))}}, "grammar of over"),
        ({"prompt": "a", "guided_json": {"enum": list(range(2**18))}}, "131072 values"),
        ({"prompt": ["a"] * 2**18}, "131072 values"),
        ({"prompt": [1] * 2**21}, "1048576 token ids"),
        ({"prompt": [[1] * 2**17] * 4}, "room for an answer"),
        ({"prompt": "a", "guided_grammar": f'start: r0\n{chain}r15000: "a"'}, "nested too deeply"),
    ]
    options, workers = {"seed": 2, "max_tokens": 900, "ignore_eos": True}, {w["id"] for w in featured.workers()}
    stream = iter(featured.complete(TEXT, True, **options))
    text = next(stream).choices[0].text
    for body, words in refusals:
        assert words in featured.http.post("/v1/completions", json=body).json()["error"]["message"]
    assert text + "".join(chunk.choices[0].text for chunk in stream) == undivided(TEXT, **options).outputs[0].text
    assert workers == {worker["id"] for worker in featured.workers()}


def test_only_listed_origins_may_call(featured):
    asking = {
        "access-control-request-method": "POST",
        "access-control-request-headers": "authorization",
        "authorization": "",
    }
    for origin, allowed in (("https://b.example", "https://b.example"), ("https://c.example", None)):
        preflight = featured.http.options("/v1/completions", headers=asking | {"origin": origin})
        reply = featured.http.post("/v1/completions", headers={"origin": origin}, json={})
        assert [r.headers.get("access-control-allow-origin") for r in (preflight, reply)] == [allowed] * 2


def test_a_schema_stream_is_the_same_when_its_worker_is_killed(featured, undivided):
    options = {
        "seed": 1,
        "max_tokens": 900,
        "frequency_penalty": 0.2,
        "guided_json": {"type": "array", "items": SCHEMA, "minItems": 99},
    }
    stream = (
        chunk.choices[0].text for chunk in featured.complete(TEXT, True, max_streaming_response_tokens=1, **options)
    )
    begun = [next(stream) for _ in range(10)]
    victim = eventually(lambda: [worker for worker in featured.workers("decode") if worker["running"]])[0]
    os.kill(victim["pid"], signal.SIGKILL)
    assert "".join([*begun, *stream]) == undivided(TEXT, **options).outputs[0].text
    assert eventually(lambda: f"Lost {victim['id']}" in featured.log)
    assert eventually(lambda: featured.total("accepted_tokens"))


@pytest.mark.slow
def test_a_thought_and_its_call_are_the_same_when_their_worker_is_killed(featured, undivided):
    chat = {"tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False, "enable_thinking": True}
    options = {"seed": 1, "max_tokens": 900, "reasoning_max_tokens": 700, "logit_bias": {MARKERS["</think>"]: -100}}
    chunks = featured.chat(USER, True, max_streaming_response_tokens=1, **chat | options)
    stream = (chunk.choices[0].delta for chunk in chunks)
    deltas = [next(stream) for _ in range(10)]
    victim = eventually(lambda: [worker for worker in featured.workers("decode") if worker["running"]])[0]
    os.kill(victim["pid"], signal.SIGKILL)
    deltas += stream
    (expected,) = undivided(USER, chat, **options).outputs
    assert "".join(getattr(delta, "reasoning", None) or "" for delta in deltas) == expected.reasoning_content
    arguments = "".join(call.function.arguments for delta in deltas for call in delta.tool_calls or ())
    assert arguments == expected.tool_calls[0].arguments
    assert eventually(lambda: f"Lost {victim['id']}" in featured.log)
