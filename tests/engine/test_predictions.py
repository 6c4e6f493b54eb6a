"""A record's prediction is checked as a prompt is computed, and changes no bit, whether it is right or wrong."""

import pytest
from heads import headed
from msgspec.structs import replace
from sampling_cases import filtered_records, processed_records
from tiny import DEVICES, VOCABULARY, alone, engine_for, generate, prompt, record

from batonserve.messages import MISPREDICTED

RECORDS = [record(prompt(length), 40, seed) for length in (1, 30, 70) for seed in (0, 1)]


def predicted(records, answers, length=None):
    return [
        replace(each, prediction=tuple(token for token, *_ in answer[:length]))
        for each, answer in zip(records, answers, strict=True)
    ]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("cases", [processed_records, filtered_records])
def test_every_sampler_and_logits_processor(checkpoints, cases, device):
    folder = checkpoints.chatty()
    records = cases(folder)
    expected = alone(engine_for(folder, **device), records)
    for sizes, length in (({}, None), ({"max_num_batched_tokens": 7, "max_num_seqs": 3}, 11)):
        engine = engine_for(folder, pipelined=True, **sizes | device)
        assert generate(engine, predicted(records, expected, length) + records) == expected * 2


@pytest.mark.parametrize("name", ["gemma3", "deepseek-v3", "qwen3.5"])
def test_windows_latents_states_and_the_experts_routes(checkpoints, name):
    routes = name == "deepseek-v3"
    engine = engine_for(checkpoints.mixture(name), pipelined=True, enable_return_routed_experts=routes)
    records = [replace(each, params=replace(each.params, return_routed_experts=routes)) for each in RECORDS]
    expected = alone(engine, records)
    assert generate(engine, predicted(records, expected, 30)) == expected
    wrong = [replace(each, prediction=(*each.prediction, 0, 1, 2)) for each in predicted(records, expected, 20)]
    assert [answer[:20] for answer in generate(engine, wrong)] == [answer[:20] for answer in expected]
    assert generate(engine, records) == expected  # from a cache that the wrong tokens have not spoilt


@pytest.mark.parametrize("method", ["ngram", "specforge"])
def test_beside_speculation(checkpoints, method):
    folder, config = checkpoints.get(), {"method": "ngram", "prompt_lookup_min": 1}
    if method != "ngram":
        model = headed(checkpoints, method)
        folder, config = model.folder, model.config
    expected = alone(engine_for(folder), RECORDS)
    engine = engine_for(folder, speculative_config=config | {"adaptive": False})
    assert generate(engine, predicted(RECORDS, expected, 25) + RECORDS) == expected * 2


def test_a_right_one_takes_the_steps_of_a_prompt_and_survives_preemption(checkpoints):
    records = [record(prompt(30 + seed), 200, seed) for seed in range(5)]
    engine = engine_for(checkpoints.get(), pipelined=False, max_num_seqs=256)
    expected = alone(engine, records)
    before = engine.steps
    assert generate(engine, predicted(records, expected)[:1]) == expected[:1] and engine.steps - before == 1
    sizes = {"block_size": 64, "max_model_len": 256, "num_gpu_blocks_override": 7, "max_num_batched_tokens": 32}
    small = engine_for(checkpoints.get(), pipelined=True, **sizes)
    assert generate(small, records[:2] + predicted(records, expected, 120)[2:]) == expected
    assert small.scheduler.preemptions


@pytest.mark.parametrize("place", [0, 17, 38])
def test_a_wrong_one_ends_the_attempt_at_its_first_wrong_token(checkpoints, place):
    engine = engine_for(checkpoints.get(), pipelined=True)
    request = RECORDS[3]
    tokens = [token for token, *_ in generate(engine, [request])[0]]
    wrong = [*tokens[:place], (tokens[place] + 1) % VOCABULARY, *tokens[place + 1 :]]
    *right, last = engine.run([engine.prepare("0", replace(request, prediction=tuple(wrong)))])
    assert [output.token for output in right] == tokens[:place] and not engine.cache.pool.held
    assert (last.error, last.position) == (MISPREDICTED, request.prompt_length + place)


def test_a_record_that_uses_no_cache_neither_reads_nor_fills_it(checkpoints):
    engine = engine_for(checkpoints.get())
    computed = []
    for uses_cache in (False, True, False, True):
        before = engine.scheduler.prefill_tokens
        generate(engine, [replace(record(prompt(65)), uses_cache=uses_cache)])
        computed.append(engine.scheduler.prefill_tokens - before)
    assert computed == [64, 64, 64, 0]
