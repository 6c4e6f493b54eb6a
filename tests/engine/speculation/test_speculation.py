"""Speculation gives the bits of plain decoding, whether its drafts are right or wrong."""

import functools
import json
import shutil

import msgspec
import numpy as np
import pytest
from rig import BACKEND
from sampling_cases import processed_records
from sequences import generating
from tiny import DEVICES, VOCABULARY, alone, config_for, engine_for, generate, prompt, record
from wire import Wire

from batonserve import LLM, BatonError, SamplingParams
from batonserve.engine.speculation.drafter import Drafter, Ngrams
from batonserve.messages import Record

RECORDS = [record(prompt(length) * 2, 30, seed) for length in (1, 8, 31, 70) for seed in (0, 1)]


def always(method, count=3, **more):
    return {"speculative_config": {"method": method, "num_speculative_tokens": count, "adaptive": False, **more}}


class Oracle(Drafter):
    """Knows the answers, and gets one token in five wrong."""

    def __init__(self, records, answers):
        self.tokens = [r.tokens + [step[0] for step in answer] for r, answer in zip(records, answers, strict=True)]
        self.random = np.random.default_rng(0)

    def ready(self, sequence):
        return self.random.random() < 0.9

    def propose(self, wanted):
        right = {s: (self.tokens[int(s.id)] + [0] * count)[len(s.tokens) :][:count] for s, count in wanted.items()}
        return {s: [(t + (self.random.random() < 0.2)) % VOCABULARY for t in tokens] for s, tokens in right.items()}


def with_oracle(engine, records, expected):
    engine.speculator.drafter = Oracle(records, expected)
    found, scheduler = generate(engine, records), engine.scheduler
    assert 0.3 * scheduler.drafted_tokens < scheduler.accepted_tokens < scheduler.drafted_tokens
    return found


@pytest.fixture(scope="module")
def methods(checkpoints):
    folder = checkpoints.mixture()
    return folder, {"ngram": always("ngram"), "draft": always("draft", model=str(folder))}


@pytest.fixture(scope="module")
def expected(checkpoints):
    return functools.cache(lambda **device: alone(engine_for(checkpoints.mixture(), **device), RECORDS))


@pytest.mark.parametrize("device", [DEVICES[0], DEVICES[2]])
@pytest.mark.parametrize("pipelined", [False, True])
@pytest.mark.parametrize("method", ["ngram", "draft"])
def test_each_method_in_a_crowd_that_is_preempted(methods, expected, device, pipelined, method):
    sizes = {"max_num_batched_tokens": 40, "max_model_len": 192, "num_gpu_blocks_override": 12, "block_size": 16}
    engine = engine_for(methods[0], pipelined, **methods[1][method] | sizes | device)
    assert generate(engine, RECORDS) == generate(engine, RECORDS) == expected(block_size=16, **device)
    assert engine.scheduler.drafted_tokens and engine.scheduler.preemptions


@pytest.mark.parametrize("method", ["ngram", "draft"])
def test_through_the_split_new_and_resumed(methods, expected, method):
    wire, expected = Wire(methods[0], **methods[1][method]), expected(block_size=16, **DEVICES[0].values[0])
    for index, (each, answer) in enumerate(zip(RECORDS, expected, strict=True)):
        tokens = each.tokens + [step[0] for step in answer[: index % 3 * 4]]
        wire.send(str(index), Record(tokens, each.prompt_length, each.params))
    wire.settle()
    assert [wire.answers[str(index)] for index in range(8)] == [a[i % 3 * 4 :] for i, a in enumerate(expected)]
    assert wire.decode.report().drafted_tokens and not wire.decode.report().prefill_tokens and wire.clean()


@pytest.mark.parametrize("device", [DEVICES[0], DEVICES[2]])
@pytest.mark.parametrize("pipelined", [False, True])
def test_penalties_grammars_budgets_and_scores(checkpoints, device, pipelined):
    folder, records = checkpoints.chatty(), processed_records(checkpoints.chatty())
    expected = alone(engine_for(folder, **device), records)
    engine = engine_for(folder, pipelined, max_num_seqs=64, **always("ngram", 5) | device)
    assert with_oracle(engine, records, expected) == expected


def test_stop_tokens_limits_experts_and_what_is_cached(checkpoints):
    settings = {"enable_return_routed_experts": True, "kv_cache_dtype": "int8", "block_size": 4, "max_model_len": 64}
    plain = engine_for(checkpoints.mixture(), **settings)
    records = [record(prompt(9, seed), 1 + 5 * seed, seed, return_routed_experts=True) for seed in range(8)]
    stops = [(answer[len(answer) * 3 // 4][0],) for answer in alone(plain, records)]
    records += [msgspec.structs.replace(r, stop_tokens=stop) for r, stop in zip(records, stops, strict=True)]
    expected, engine = (
        alone(plain, records),
        engine_for(checkpoints.mixture(), max_num_seqs=64, **always("ngram", 6) | settings),
    )
    assert with_oracle(engine, records, expected) == expected
    follow_ups = [record([*tokens, 3], 2) for tokens in engine.speculator.drafter.tokens]
    engine.speculator, engine.scheduler.prefill_tokens = None, 0
    assert generate(engine, follow_ups) == alone(plain, follow_ups)
    assert engine.scheduler.prefill_tokens <= 4 * len(records)


def test_a_grammar_that_fails_under_a_draft_fails_at_the_same_token(checkpoints):
    request = msgspec.structs.replace(record(prompt(9), 30), grammar='start: "abcde" <[100]>{3} /[a&&b]/')
    expected = alone(engine_for(checkpoints.get()), [request])
    engine = engine_for(checkpoints.get(), **always("ngram", 12))
    engine.speculator.drafter = Oracle([request], expected)
    assert generate(engine, [request]) == expected and engine.scheduler.accepted_tokens


def test_a_stop_string_inside_a_draft(checkpoints):
    settings = {"device": "cpu", "backend": BACKEND, "cpu_threads": 1, "num_gpu_blocks_override": 256}
    plain = LLM(checkpoints.get(), **settings)
    drafting = LLM(checkpoints.get(), **settings | always("draft", 8, model=str(checkpoints.get())))
    tokens = plain.generate("hello", SamplingParams(seed=1, max_tokens=30), False)[0].outputs[0].token_ids
    params = SamplingParams(seed=1, max_tokens=30, stop=f"<{next(t for t in tokens[3:] if t > 255)}>")
    found, expected = (llm.generate("hello", params, False)[0].outputs for llm in (drafting, plain))
    assert found == expected and found[0].finish_reason == "stop"


def test_a_draft_model_shares_the_noise_so_the_model_itself_is_always_right(checkpoints):
    engine = engine_for(
        checkpoints.get(), True, max_num_batched_tokens=32, **always("draft", model=str(checkpoints.get()))
    )
    generate(engine, RECORDS[4:])
    assert engine.scheduler.accepted_tokens == engine.scheduler.drafted_tokens > 30
    generate(engine, RECORDS[:1])
    assert len(engine.speculator.drafter._shadows) == 1


def test_a_draft_model_of_another_shape_vocabulary_and_context(checkpoints, expected):
    small = shutil.copytree(
        checkpoints.get("Llama", vocab_size=400, max_position_embeddings=40), checkpoints.root / "s"
    )
    engine = engine_for(checkpoints.mixture(), **always("draft", model=str(small)))
    assert generate(engine, RECORDS) == expected(block_size=16, **DEVICES[0].values[0])
    assert engine.scheduler.drafted_tokens > engine.scheduler.accepted_tokens


@pytest.mark.parametrize(
    ("tokens", "draft"),
    [([1, 2, 3, 4, 5, 9, 2, 3, 7, 8, 1, 2, 3], [4, 5, 9]), ([5, 6, 7, 6, 7], [6, 7, 6]), ([1, 2, 3, 2], []), ([1], [])],
)
def test_ngrams_follow_the_latest_of_the_longest_matches(tokens, draft):
    drafter, sequence = Ngrams(2, 4), generating("", tokens, 99)
    assert (drafter.ready(sequence), drafter.propose({sequence: 3})[sequence]) == (bool(draft), draft)


@pytest.mark.parametrize(
    ("text", "right"), [("abcd abcd", True), ("abcd abce", False), ("xbcd abcd", None), ("a", None)]
)
def test_ngrams_look_back_on_the_longest_matches_only(text, right):
    assert Ngrams(2, 3).would_have_guessed(generating("", list(text.encode()), 99)) is right


def test_what_cannot_be_used_is_refused_with_the_reason(checkpoints, tmp_path):
    other = shutil.copytree(checkpoints.get(), tmp_path / "other")
    tokenizer = json.loads((other / "tokenizer.json").read_text())
    tokenizer["model"]["vocab"] |= {"a": 98, "b": 97}
    (other / "tokenizer.json").write_text(json.dumps(tokenizer))
    for folder, settings, message in [
        (checkpoints.get(), always("draft"), 'needs a "model"'),
        (checkpoints.get(), always("draft", model=str(other)), "another tokenizer: 'a' is not the same token"),
        (checkpoints.get(), always("eagle"), "Input should be 'ngram', 'draft', 'mtp' or 'eagle3'"),
        (checkpoints.get(), always("ngram", 0), "num_speculative_tokens"),
        (checkpoints.get(), always("ngram") | {"max_num_seqs": 1}, "--max-num-seqs of 2"),
        (checkpoints.get(), {"speculative_config": "{method: ngram}"}, "Setting speculative_config"),
    ]:
        with pytest.raises(BatonError, match=message):
            config_for(folder, **settings)
