"""Granite's published weights, a mixture of experts that was trained for tools, with default flags."""

import pytest
import torch
import transformers
from agent_loops import AGENTS
from served import Served, eventually

pytestmark = pytest.mark.slow
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
WEATHER = {
    "name": "get_weather",
    "description": "Get the current weather in a city.",
    "parameters": {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]},
}
SYSTEM = (
    "You are a helpful AI assistant with access to the following tools. When a tool is required to answer the user's "
    "query, respond with <|tool_call|> followed by a JSON list of tools used."
)


@pytest.fixture(scope="module")
def granite():
    with Served(GRANITE, "--device", "cpu", "--max-model-len", 512, "--num-gpu-blocks-override", 64) as served:
        yield served


def test_it_gives_transformers_greedy_tokens_through_the_split(granite):
    question = [{"role": "user", "content": "Why is the sky blue?"}]
    choice = granite.chat(question, temperature=0, max_tokens=24, return_token_ids=True).choices[0]
    assert eventually(lambda: granite.total("kv_bytes_received", "decode"))
    tokenizer = transformers.AutoTokenizer.from_pretrained(GRANITE)
    asked = tokenizer.apply_chat_template(question, add_generation_prompt=True)["input_ids"]
    oracle = transformers.AutoModelForCausalLM.from_pretrained(GRANITE, dtype=torch.float32)
    with torch.no_grad():
        greedy = oracle(torch.tensor([asked + choice.token_ids[:-1]])).logits[0, len(asked) - 1 :].argmax(-1)
    assert (choice.prompt_token_ids, choice.token_ids) == (asked, greedy.tolist()) and len(greedy) == 24


def test_it_completes_a_tool_loop_unforced_through_each_api(granite):
    assert "Tool calls: granite" in granite.log
    loops = []
    for kind in AGENTS:
        agent = kind(granite, SYSTEM, "What is the weather in Paris?", [WEATHER], temperature=0)
        call = agent.turn(60)
        assert call.calls == [("get_weather", {"city": "Paris"})] and not call.text
        agent.give('{"temperature": "21 C", "sky": "sunny"}')
        answer = agent.turn(60)
        assert "21" in answer.text and not answer.calls
        assert answer.cached >= len(call.prompt) - 16
        loops.append((call, answer))
    assert loops[0] == loops[1] == loops[2]
