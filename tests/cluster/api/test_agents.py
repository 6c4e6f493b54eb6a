"""The same conversation through the chat, Responses and Messages APIs."""

import itertools

import pytest
from agent_loops import AGENTS
from sampling_cases import TOOLS
from tiny import MARKERS

BLOCK = 16


def conversation(served, kind):
    """Each has a salt of its own, so that it finds only its own earlier turns in the cache."""
    extras = {"seed": 3, "cache_salt": kind.__name__, "logit_bias": {MARKERS["<|end|>"]: 100}, "min_tokens": 12}
    extras["enable_thinking"] = False
    agent = kind(served, "Be brief.", "How warm is it?", [tool["function"] for tool in TOOLS], **extras)
    turns = [agent.turn(200, must_call=True)]
    agent.give("9 degrees")
    turns.append(agent.turn(200))
    agent.ask("And tomorrow?")
    turns.append(agent.turn(200, must_call=True))
    return turns


@pytest.mark.usefixtures("one_decoder")
def test_each_api_gives_the_same_tokens_and_finds_its_earlier_turns_cached(featured):
    chat, responses, messages = (conversation(featured, kind) for kind in AGENTS)
    assert chat == responses == messages
    assert chat[0].calls and chat[1].text and chat[2].calls
    for turns in (chat, responses, messages):
        assert turns[0].cached == 0
        for earlier, later in itertools.pairwise(turns):
            assert later.cached >= len(earlier.prompt) - 2 * BLOCK > 0
