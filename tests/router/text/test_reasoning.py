"""Each family's reasoning, as the ingress parts it from the answer and as a worker follows it."""

import json

import pytest
from chats import Chats, cached_chats, message
from tiny import SMOL

from batonserve.engine.sampling.guide import Guide
from batonserve.messages import Output
from batonserve.models.loading.source import find_model
from batonserve.router.text.postprocessor import Answer
from batonserve.router.text.tokenizer import Tokenizer

QUESTION = [message("user", "Is <think> a tag?")]
FINAL = "<|start|>assistant<|channel|>final<|message|>"
# A template, how its markup is tokenised, and what the model writes before and after its thought.
FAMILIES = [
    ("qwen3", "mixed", "<think>\n", "</think>"),
    ("qwen3", "text", "<think>\n", "</think>"),
    ("qwen3_5_think", "special", "", "</think>"),
    ("olmo3_think", "text", "", "</think>"),
    ("deepseekv3_v5", "mixed", "", "</think>"),
    ("mistral_medium_3_5", "special", "[THINK]", "[/THINK]"),
    ("gemma4_v5", "special", "<|channel>thought\n", "<channel|>"),
    ("gptoss", "special", "<|channel|>analysis<|message|>", f"<|end|>{FINAL}"),
    ("granite3_2", "mixed", "Here is my thought process: ", "Here is my response:"),
    ("granite3_3", "text", "<think>", "</think>"),
]
families = pytest.mark.parametrize(
    ("name", "markup", "start", "end"), FAMILIES, ids=[f"{f[0]}-{f[1]}" for f in FAMILIES]
)


@pytest.fixture(scope="module")
def chats_for(tmp_path_factory):
    return cached_chats(tmp_path_factory)


@families
def test_thoughts_are_set_apart_without_a_flag(chats_for, name, markup, start, end):
    chats = chats_for(name, markup=markup)
    job = chats.job(QUESTION, {"stop": "Stop"}, enable_thinking=True)
    gap = "" if name == "gptoss" else "\n\n"
    reply = chats.read(job, f"{start}Stop, a < b.{end}{gap}So. Stop it")
    assert (reply.reasoning, reply.text, reply.stop_reason) == ("Stop, a < b.", "So. ", "Stop")
    tokens = chats.tokenizer.encode(f"{start}1 + 2{end}3", False)
    for cut in range(1, len(tokens)):
        reply = chats.read(job, tokens[:cut], "length")
        assert name == "granite3_2" or (reply.text == "" and "1 + 2".startswith(reply.reasoning))  # its tags are words


@families
def test_an_aborted_answer_reads_as_one_that_was_cut_at_that_length(chats_for, name, markup, start, end):
    chats = chats_for(name, markup=markup)
    job = chats.job(QUESTION, {"stop": "Stopped"}, enable_thinking=True)
    tokens = chats.tokenizer.encode(f"{start}1 < 鱻{end} Stop 鱻 <tool", False)
    for cut in range(1, len(tokens) + 1):
        expected, answer = chats.read(job, tokens[:cut], "length"), Answer(chats.tokenizer, job.record, job.markup)
        found = answer.extend([Output("", token) for token in tokens[:cut]])
        found.absorb(answer.abort())
        assert (found.reasoning, found.text, found.finish) == (expected.reasoning, expected.text, "abort")


@families
def test_a_grammar_holds_from_the_end_of_the_thought(chats_for, name, markup, start, end):
    chats = chats_for(name, markup=markup)
    job = chats.job(QUESTION, {"guided_regex": "yes|no"}, enable_thinking=True)
    assert chats.allows(job, f"{start}Maybe.{end}yes")
    assert not any(chats.allows(job, text) for text in (f"{start}Maybe.{end}maybe", f"{start}yes", start[:3]))
    assert chats.allows(job, "<|channel|>final<|message|>no" if name == "gptoss" else "no") == bool(start)


@pytest.mark.parametrize("budget", [0, 6])
@families
def test_a_budget_ends_the_thought_and_a_fork_leaves_its_guide_alone(chats_for, name, markup, start, end, budget):
    chats = chats_for(name, markup=markup)
    job = chats.job(QUESTION, {"reasoning_max_tokens": budget, "guided_json": {"const": [1]}}, enable_thinking=True)
    thoughts = set()
    for seed in range(6):
        tokens, finish = chats.sample(job, seed, favoured=start)
        reply = chats.read(job, tokens, finish)
        assert json.loads(reply.text) == [1] and len(tokens) <= len(start + end) + budget + 12
        thoughts.add(reply.reasoning)
        guide = Guide(job.record, chats.grammars)
        for token in tokens:
            allowed = chats.allowed(guide).tolist()
            guide.fork().take(allowed[-1])  # a drafted token that is then rejected
            assert chats.allowed(guide).tolist() == allowed
            guide.take(token)
    assert any(thoughts) == bool(budget)


def test_a_marker_counts_however_a_real_vocabulary_spells_it(tmp_path):
    core = Tokenizer(find_model(SMOL, dummy=True).folder, 0, dummy=False).core
    chats = Chats.make(tmp_path, "granite3_3", markup="text")
    core.add_special_tokens(["<s>", "</s>"])
    core.save(str(tmp_path / "tokenizer.json"))
    chats = Chats(tmp_path)
    text = "<think>It is (so).</think><response>Yes.</response>"
    assert b"><" in map(chats.tokenizer.spell, chats.tokenizer.encode(text))
    reply = chats.read(chats.job(QUESTION, enable_thinking=True), text)
    assert (reply.reasoning, reply.text) == ("It is (so).", "Yes.")
    assert chats.read(chats.job([message("user", "Hi")]), text).text == text

    guided = chats.job(QUESTION, {"guided_choice": ["<a>", "b"]}, enable_thinking=True)
    assert chats.allows(guided, "<think>It is (so).</think>b") and chats.allows(guided, "<a>")
    assert not chats.allows(guided, "<think>So.</think><a>")  # one token would reach from the thought into the answer


@pytest.mark.parametrize(
    ("name", "options", "text", "expected"),
    [
        ("mistral_medium_3_5", {"markup": "special"}, "[THINK]Hm.[/THINK]So.[/THINK]", ("Hm.", "So.")),
        ("glm4moe", {}, "\n<think>Hm.</think>\nSo.", ("Hm.", "So.")),
        ("qwen3", {}, "\n So.", ("", "\n So.")),
        ("qwen3", {"markup": "text"}, "<thin ice", ("", "<thin ice")),
        ("qwen3", {"reasoning_parser": "none"}, "<think>Hm.</think>So.", ("", "<think>Hm.</think>So.")),
        ("smollm2", {}, "<think>Hm.</think>So.", ("", "<think>Hm.</think>So.")),
        ("smollm2", {"reasoning_parser": "kimi"}, "◁think▷Hm.◁/think▷So.", ("Hm.", "So.")),
        ("ernie", {}, "Hm.</think>\n<response>\nSo.\n</response>\n", ("Hm.", "So.")),
        ("minimax_m2", {}, "Hm.</think><response>So.", ("Hm.", "<response>So.")),
        (
            "gptoss",
            {"reasoning_parser": "none"},
            f"<|channel|>analysis<|message|>Hm.<|end|>{FINAL}So.",
            ("", "Hm.\n\nSo."),
        ),
    ],
)
def test_what_is_reasoning_and_what_is_not(chats_for, name, options, text, expected):
    chats = chats_for(name, **options)
    reply = chats.read(chats.job(QUESTION), text)
    assert (reply.reasoning, reply.text) == expected


@pytest.mark.parametrize(
    ("name", "markup", "fields", "first"),
    [
        ("qwen3", "text", {"enable_thinking": False}, None),
        ("qwen3", "mixed", {"reasoning_effort": "none"}, None),
        ("deepseekv3_v5", "mixed", {}, None),
        ("gemma4_v7", "special", {}, None),
        ("gemma4_v7", "special", {"enable_thinking": True}, "undecided"),
        ("olmo3_think", "text", {}, "reasoning"),
    ],
)
def test_a_template_may_open_or_close_the_thought(chats_for, name, markup, fields, first):
    thinking = chats_for(name, markup=markup).job(QUESTION, **fields).record.thinking
    assert (thinking and thinking.first) == first


def test_gemma_goes_on_thinking_after_a_result_and_harmony_continues_a_message(chats_for):
    call = {"function": {"name": "f"}}
    history = [*QUESTION, message("assistant", "", tool_calls=[call]), message("tool", "1")]
    assert (
        chats_for("gemma4_v5", markup="special").job(history, enable_thinking=True).record.thinking.first == "reasoning"
    )
    harmony = chats_for("gptoss", markup="special")
    job = harmony.job([*QUESTION, message("assistant", "It")], {"guided_choice": [" is"]}, continue_final_message=True)
    assert harmony.allows(job, " is") and harmony.read(job, " is").text == " is"
