"""The items and events that an answer becomes."""

import asyncio
import itertools
import json
import random

import openai
import pytest
from responses_api import flat, read_events, result, without_ids
from sampling_cases import TOOLS

from batonserve.cluster.serve.drain import Drain
from batonserve.cluster.serve.stop_order import StopOrder, write_stop_order
from batonserve.errors import RequestError
from batonserve.messages import Output

USER = {"role": "user", "content": "Hi"}
OFFERED = [
    flat(TOOLS[0]),
    {"type": "custom", "name": "patch"},
    {"type": "namespace", "name": "sky", "description": "Above.", "tools": [flat(TOOLS[0])]},
]
THOUGHT = "<think>\nHm, é\n</think>\n\n"


def call(name, arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


WEATHER = call("weather", {"unit": "c"})
CALLED = ("function_call", '{"unit": "c"}')
ANSWERS = {
    "": [("message", "")],
    "Héllo\u2028 世界": [("message", "Héllo\u2028 世界")],
    THOUGHT: [("reasoning", "Hm, é\n"), ("message", "")],
    f"{THOUGHT}So\n{WEATHER}\n{WEATHER}": [("reasoning", "Hm, é\n"), ("message", "So"), CALLED, CALLED],
    f"A\n{WEATHER}\nB": [("message", "A"), CALLED, ("message", "B")],
    call("patch", {"input": 'a\n"b"'}): [("custom_tool_call", 'a\n"b"')],
    call("patch", {"text": 1}): [("custom_tool_call", '{"text": 1}')],
    call("sky__weather", {"unit": "c"}): [CALLED],
}


def gist(response):
    return [
        (item["type"], item["content"][0]["text"] if "content" in item else item.get("arguments", item.get("input")))
        for item in response["output"]
    ]


def test_the_items_do_not_depend_on_the_cut_or_on_streaming(scripted):
    async def scenario(ingress):
        draw = random.Random(0)
        for (answer, expected), top_logprobs in itertools.product(ANSWERS.items(), (0, 2)):
            body = {"input": "Hi", "tools": OFFERED, "top_logprobs": top_logprobs}
            ingress.cuts = itertools.repeat(1000)
            whole = await ingress.respond(answer, **body)
            assert (gist(whole), whole["status"]) == (expected, "completed")
            for cuts in (itertools.repeat(1), iter(lambda: draw.randint(1, 30), None)):
                ingress.cuts = cuts
                streamed = await ingress.respond(answer, stream=True, **body)
                assert (without_ids(streamed), streamed["usage"]) == (without_ids(whole), whole["usage"])
        assert (whole["output"][0]["name"], whole["output"][0]["namespace"]) == ("weather", "sky")

    scripted(scenario)


def test_an_answer_may_be_cut_short_anywhere_and_be_sent_back(scripted):
    answer = f"{THOUGHT}So\n{call('patch', {'input': 'abcdef'})}\n{WEATHER}"

    async def scenario(ingress):
        last_kinds = set()
        for limit in range(1, len(ingress.tokenizer.encode(answer, False)), 4):
            response = await ingress.respond(answer, input="Hi", tools=OFFERED, max_output_tokens=limit, stream=True)
            *earlier, last = response["output"]
            assert (response["status"], last["status"]) == ("incomplete", "incomplete")
            assert response["incomplete_details"] == {"reason": "max_output_tokens"}
            assert response["usage"]["output_tokens"] == limit and all(i["status"] == "completed" for i in earlier)
            last_kinds.add(last["type"])
            await ingress.respond(input=[USER, *response["output"], USER])
        assert last_kinds == {"reasoning", "message", "custom_tool_call", "function_call"}

    scripted(scenario)


@pytest.mark.parametrize("left_out", [(), ("content",), ("encrypted_content",)], ids=str)
def test_an_answer_that_is_sent_back_extends_its_own_tokens(scripted, left_out):
    answer = f"{THOUGHT}So\n{WEATHER}\n{call('patch', {'input': 'a'})}\n{call('sky__weather', {'unit': 'f'})}"

    async def scenario(ingress):
        thought, *rest = (await ingress.respond(answer, input="Hi", tools=OFFERED))["output"]
        first = ingress.prompt
        outputs = [{"type": f"{item['type']}_output", "call_id": item["call_id"], "output": "9"} for item in rest[1:]]
        thought = {name: value for name, value in thought.items() if name not in left_out}
        await ingress.respond(input=[USER, thought, *rest, *outputs], tools=OFFERED)
        assert ingress.prompt.startswith(first + answer)

    scripted(scenario)


def test_logprobs_are_those_of_the_messages_tokens(scripted):
    async def scenario(ingress):
        answer = f"<think>ab</think>é!{WEATHER}"
        body = {"input": "Hi", "tools": OFFERED[:1], "stream": True}
        for text in (answer, "<think>ab</think>é!"):
            message = (await ingress.respond(text, top_logprobs=2, **body))["output"][1]
            entries = message["content"][0]["logprobs"]
            assert [(entry["bytes"], entry["logprob"], len(entry["top_logprobs"])) for entry in entries] == [
                ([byte], -place / 8, 2) for place, byte in enumerate("é!".encode(), 4)
            ]
        assert (await ingress.respond(answer, **body))["output"][1]["content"][0]["logprobs"] == []

    scripted(scenario)


def test_a_reply_tells_its_options_counts_and_seed(scripted):
    async def scenario(ingress):
        given = {"instructions": "Be brief.", "metadata": {"a": "b"}, "top_p": 0.5, "max_output_tokens": 99}
        response = await ingress.respond("<think>ab</think>c", input="Hi", store=True, return_token_ids=True, **given)
        (record,) = ingress.records
        defaults = {"temperature": 0.7, "model": "tiny", "store": False, "seed": record.params.seed}
        assert (given | defaults | {"prompt_token_ids": record.tokens}).items() <= response.items()
        assert ingress.tokenizer.decode(response["token_ids"]) == "<think>ab</think>c<|end|>"
        usage = response["usage"]
        counts = usage["input_tokens"], usage["output_tokens"], usage["output_tokens_details"]["reasoning_tokens"]
        assert counts == (len(record.tokens), 6, 4) and usage["total_tokens"] == len(record.tokens) + 6
        assert gist(await ingress.respond(THOUGHT + "c", input="Hi", include_reasoning=False)) == [("message", "c")]

    scripted(scenario)


def test_a_large_field_comes_back_whole_and_breaks_no_line(scripted):
    async def scenario(ingress):
        form = {"type": "json_schema", "name": "a", "schema": {"const": 1}, "description": "\u2028" * 100_000}
        reply = await ingress.post("1", input="Hi", text={"format": form}, stream=True)
        assert result(reply)["text"]["format"] == form and "\u2028" not in reply.text

    scripted(scenario)


def test_a_failure_is_an_http_error_until_a_stream_has_begun(scripted):
    failure = RequestError("No worker is left.", status=503)

    async def scenario(ingress):
        for text, stream in (("", True), ("abcd", False)):
            error = await ingress.refusal(503, answer=(text, failure), input="Hi", stream=stream)
            assert error["message"] == str(failure)
        *_, error, last = read_events((await ingress.post(("abcd", failure), input="Hi", stream=True)).text)
        assert (error["type"], error["message"], last["type"]) == ("error", str(failure), "response.failed")
        assert last["response"]["error"] == {"code": "server_error", "message": str(failure)}
        assert gist(last["response"]) == [("message", "abcd")]

        ingress.script = [("abcd", failure)]
        with pytest.raises(openai.APIError, match="No worker is left"):
            async for _ in await ingress.client.responses.create(model="tiny", input="Hi", stream=True):
                pass

    scripted(scenario)


@pytest.mark.parametrize("stream", [False, True])
def test_a_waiting_request_holds_a_place_until_its_client_leaves(scripted, stream):
    async def scenario(ingress):
        began, ended = asyncio.Event(), asyncio.Event()

        async def silent(*_):
            began.set()
            try:
                yield await asyncio.Future()
            finally:
                ended.set()

        ingress.dispatcher.generate = silent
        waiting = asyncio.create_task(ingress.post(input="Hi", stream=stream))
        await began.wait()
        await ingress.refusal(429, input="Hi")
        waiting.cancel()
        await ended.wait()
        assert (await ingress.post(path="/v1/responses/input_tokens", input="Hi")).status_code == 200

    scripted(scenario, {"max_concurrency": 1})


def test_the_error_with_which_a_drain_ends_a_stream_is_numbered_too(scripted, tmp_path):
    async def scenario(ingress):
        async def stalling(*_):
            yield [Output("", token) for token in ingress.tokenizer.encode("ab", False)]
            write_stop_order(tmp_path, StopOrder("Stopping.", deadline=0))
            await asyncio.Future()

        ingress.dispatcher.generate = stalling
        transport = ingress.http._transport
        transport.app = Drain(tmp_path).middleware(transport.app)
        *_, delta, error = read_events((await ingress.post(input="Hi", stream=True)).text)
        assert (delta["delta"], error["code"]) == ("b", "shutting_down")

    scripted(scenario)
