"""`logprobs_mode` changes what is reported of a token, and nothing else."""

import numpy as np
import pytest
import torch
import transformers
from msgspec.structs import replace
from sampling_cases import filtered, filtered_records, processed_records
from tiny import DEVICES, alone, engine_for, generate, prompt, record

from batonserve import LLM, SamplingParams

MODES = "processed_logprobs", "raw_logits", "processed_logits"


@pytest.fixture(scope="module")
def oracle(checkpoints):
    model = transformers.AutoModelForCausalLM.from_pretrained(checkpoints.get(), dtype=torch.float32)
    return lambda tokens: model(torch.tensor([tokens])).logits[0].detach().double().numpy()


def in_mode(mode, records, max_tokens=10):
    return [replace(each, logprobs_mode=mode, params=shortened(each.params, max_tokens)) for each in records]


def shortened(params, most):
    return replace(params, max_tokens=most, min_tokens=min(params.min_tokens, most))


def log_softmax(x):
    return torch.tensor(x).log_softmax(-1).numpy()


@pytest.mark.parametrize("mode", MODES)
def test_the_values_follow_transformers(checkpoints, oracle, mode):
    llm = LLM(checkpoints.get(), device="cpu", max_model_len=64, logprobs_mode=mode)
    edits = {"logit_bias": {5: 3.0}, "bad_words_token_ids": list(range(100, 300))}
    cases = [{"temperature": 0.7, "top_k": 9, "top_p": 0.8}, {"temperature": 1.4, "min_p": 0.2} | edits, {}]
    cases += [{"temperature": 0, "top_k": 1} | edits]
    for options in cases:
        params = SamplingParams(seed=1, max_tokens=4, logprobs=20, prompt_logprobs=2, ignore_eos=True, **options)
        (result,) = llm.generate(prompt(6), params, use_tqdm=False)
        logits = oracle(result.prompt_token_ids + result.outputs[0].token_ids)[:-1]
        for x in logits[5:] if mode.startswith("processed") else ():
            if params.logit_bias:
                x[5] += 3
                x[100:300] = -np.inf
            if params.temperature:
                x[:] = np.where(filtered(x, params, None), x / params.temperature, -np.inf)
        expected = log_softmax(logits) if mode.endswith("logprobs") else logits
        for position, values in zip(result.prompt_logprobs[1:] + result.outputs[0].logprobs, expected, strict=True):
            found = [entry.logprob for entry in position.values()]
            np.testing.assert_allclose(found, values[list(position)], atol=2e-4)
            token, own = next(iter(position.items()))
            assert own.rank == 1 + (values > values[token]).sum()


@pytest.mark.parametrize("device", DEVICES)
def test_they_are_exact_in_any_batch_and_change_no_token(checkpoints, device):
    folder = checkpoints.chatty()
    repeating = record([7, 9] * 9, seed=1, logit_bias={7: 9, 9: 9})
    cases = [*[repeating] * 3, *processed_records(folder), *filtered_records(folder), record(prompt(20), seed=1)]
    records = [each for place, case in enumerate(cases) for each in in_mode(MODES[place % 3], [case])]
    plain = engine_for(folder, **device)
    expected = alone(plain, records)
    raw = generate(plain, in_mode("raw_logprobs", cases))
    assert [[token for token, *_ in answer] for answer in expected] == [[token for token, *_ in each] for each in raw]
    assert all(np.isfinite(logprob) for answer in expected for _, logprob, *_ in answer)

    ngram = {"method": "ngram", "prompt_lookup_min": 1, "adaptive": False}
    sizes = {"max_num_batched_tokens": 37, "max_num_seqs": 6}
    busy = engine_for(folder, pipelined=True, logprobs_mode=MODES[0], speculative_config=ngram, **sizes | device)
    predicted = [
        replace(each, prediction=tuple(token for token, *_ in answer[:6]))
        for each, answer in zip(records, expected, strict=True)
    ]
    assert generate(busy, records + predicted + in_mode("raw_logprobs", cases[:2])) == expected * 2 + raw[:2]
    assert busy.scheduler.accepted_tokens


def test_best_of_and_the_early_stop_go_by_the_models_own_logprobs(checkpoints):
    def answers(mode):
        early_stop = {"enable_early_stop": True, "window_size": 3, "threshold": 0.9}
        llm = LLM(checkpoints.get(), device="cpu", max_model_len=64, logprobs_mode=mode, early_stop_config=early_stop)
        common = {"seed": 0, "max_tokens": 8, "logprobs": 0, "ignore_eos": True}
        params = [SamplingParams(top_k=1, **common), SamplingParams(n=3, best_of=8, top_k=2, **common)]
        return [output.token_ids for result in llm.generate(["a", "b"], params, False) for output in result.outputs]

    expected = answers("raw_logprobs")
    assert len(expected[0]) == 8
    assert answers("processed_logprobs") == answers("raw_logits") == expected
