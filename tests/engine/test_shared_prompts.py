"""The samples of a prompt share its prefill, whether they come as `n` or as copies of the prompt."""

import pytest
from msgspec.structs import replace
from tiny import alone, engine_for, generate, prompt, record

from batonserve import LLM, SamplingParams


def samples(length, count, seed=0):
    return [replace(record(prompt(length, seed), 3, seed=1), choice=choice) for choice in range(count)]


@pytest.mark.parametrize("prompt_logprobs", [None, 1])
def test_an_llm_computes_each_prompt_once(checkpoints, prompt_logprobs):
    llm = LLM(checkpoints.get(), device="cpu", max_model_len=128)
    scheduler = llm._engine.scheduler
    params = SamplingParams(n=6, seed=0, max_tokens=3, prompt_logprobs=prompt_logprobs)
    llm.generate([prompt(65), prompt(81)], params, use_tqdm=False)
    assert scheduler.prefill_tokens == 64 + 80
    llm.generate([prompt(97)] * 6, SamplingParams(max_tokens=3), use_tqdm=False)
    assert scheduler.prefill_tokens == 64 + 80 + 96


@pytest.mark.parametrize("name", ["gemma3", "qwen3.5"])
def test_with_windows_and_states_the_bits_are_those_of_separate_requests(checkpoints, name):
    engine = engine_for(checkpoints.mixture(name), pipelined=True, max_num_batched_tokens=64)
    records = samples(105, 4)
    expected = alone(engine, records)
    engine.cache.forget()
    before = engine.scheduler.prefill_tokens
    assert generate(engine, records) == expected
    assert engine.scheduler.prefill_tokens - before == 104 + 3 * 8


def test_those_that_wait_hold_up_no_other_prompt_and_go_on_if_the_first_is_cancelled(checkpoints):
    engine = engine_for(checkpoints.get(), pipelined=False, max_num_batched_tokens=64)
    scheduler = engine.scheduler
    records = [*samples(33, 3), *samples(101, 3)]
    sequences = [engine.prepare(str(index), each) for index, each in enumerate(records)]
    for sequence in sequences:
        scheduler.add(sequence)
    engine.step()
    assert [sequence.computed for sequence in sequences] == [33, 0, 0, 31, 0, 0]
    scheduler.remove(sequences[3])
    while scheduler.running or scheduler.waiting:
        engine.step()
    assert [len(sequence.tokens) for sequence in sequences] == [36, 36, 36, 101, 104, 104]
    assert scheduler.prefill_tokens == 32 + 31 + (100 - 16) + 4


def test_an_urgent_request_does_not_wait_for_one_behind_it(checkpoints):
    engine = engine_for(checkpoints.get(), pipelined=False, max_num_batched_tokens=32)
    slow, urgent = (engine.prepare(str(level), record(prompt(200), priority=level)) for level in (5, 0))
    for sequence in (slow, urgent):
        engine.scheduler.add(sequence)
        engine.step()
    assert (slow.computed, urgent.computed) == (32, 64)
