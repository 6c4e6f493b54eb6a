"""Agents' frameworks, unchanged, against answers that a tiny model would never give."""

import json

import agents
import openai
import pydantic
import pytest
from langchain_core.messages import HumanMessage
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI

agents.set_tracing_disabled(True)
ON = {"enable_responses_store": True}
THOUGHT = "<think>\nHm\n</think>\n\n"


class Forecast(pydantic.BaseModel):
    degrees: int


def weather(city: str) -> str:
    """The temperature in a city."""
    return f"9 degrees in {city}"


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


ASKS = f"{THOUGHT}Wait.\n{call('weather', city='Oslo')}"


def assert_continues(ingress, answer):
    """The last prompt is the one before it, that one's answer, and the tool's result."""
    before = ingress.tokenizer.decode(ingress.records[-2].tokens)
    assert ingress.prompt.startswith(before + answer) and "9 degrees in Oslo" in ingress.prompt


@pytest.mark.parametrize("stored", [False, True], ids=["resent", "stored"])
@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
def test_an_agent_hands_off_calls_a_tool_and_gives_a_typed_output(scripted, stream, stored):
    async def scenario(ingress):
        expert = agents.Agent("expert", model="tiny", tools=[agents.function_tool(weather)], output_type=Forecast)
        desk = agents.Agent("desk", instructions="Pass it on.", model="tiny", handoffs=[expert])
        config = agents.RunConfig(model_provider=agents.OpenAIProvider(openai_client=ingress.client))
        options = {"run_config": config, "auto_previous_response_id": stored}
        ingress.script = [call("transfer_to_expert"), ASKS, f'{THOUGHT}{{"degrees": 9}}']
        if stream:
            run = agents.Runner.run_streamed(desk, "Oslo?", **options)
            assert "tool_called" in [getattr(event, "name", None) async for event in run.stream_events()]
        else:
            run = await agents.Runner.run(desk, "Oslo?", **options)
        assert (run.final_output, run.last_agent) == (Forecast(degrees=9), expert)
        assert run.context_wrapper.usage.input_tokens == sum(record.prompt_length for record in ingress.records)
        assert_continues(ingress, ASKS)

    scripted(scenario, ON if stored else {})


@pytest.mark.parametrize(
    "options",
    [{}, {"store": False}, {"use_previous_response_id": True}, {"output_version": "v1"}, {"output_version": "v0"}],
    ids=str,
)
@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
def test_langchain_runs_a_tool_loop(scripted, stream, options):
    async def scenario(ingress):
        model = ChatOpenAI(
            model="tiny",
            base_url="http://localhost/v1",
            api_key="none",
            http_async_client=ingress.http,
            use_responses_api=True,
            streaming=stream,
            **options,
        )
        ingress.script = [ASKS, "Cold."]
        function = tool(weather)
        messages = [HumanMessage("Oslo?")]
        messages.append(await model.bind_tools([function]).ainvoke(messages))
        messages += map(function.invoke, messages[-1].tool_calls)
        answer = await model.bind_tools([function]).ainvoke(messages)
        assert (answer.text, answer.usage_metadata["output_tokens"]) == ("Cold.", 6)
        assert_continues(ingress, ASKS)

        ingress.script = ['{"degrees": 9}']
        assert await model.with_structured_output(Forecast).ainvoke("Oslo?") == Forecast(degrees=9)

    scripted(scenario, ON if "use_previous_response_id" in options else {})


def test_the_sdks_helpers_parse_an_answer_and_its_parsed_items_go_back(scripted):
    async def scenario(ingress):
        responses = ingress.client.responses
        given = {"model": "tiny", "tools": [openai.pydantic_function_tool(Forecast)], "text_format": Forecast}
        asked = [{"role": "user", "content": "Oslo?"}]
        answer = THOUGHT + call("Forecast", degrees=8)
        ingress.script = [answer, '{"degrees": 9}']
        async with responses.stream(input=asked, **given) as stream:
            first = await stream.get_final_response()
        assert first.output[1].parsed_arguments == Forecast(degrees=8)
        output = {"type": "function_call_output", "call_id": first.output[1].call_id, "output": "9 degrees in Oslo"}
        second = await responses.parse(input=[*asked, *first.output, output], **given)
        assert second.output_parsed == Forecast(degrees=9)
        assert_continues(ingress, answer)

    scripted(scenario)
