"""Top-a, tail-free, typical-p, smoothing and Mirostat: right by the formula, and the same bits anywhere."""

import functools
from collections import Counter

import msgspec
import numpy as np
import pytest
import torch
import transformers
from sampling_cases import filtered, filtered_records
from tiny import DEVICES, engine_for, essence, prompt, record
from wire import Wire

from batonserve import RequestError, SamplingParams
from batonserve.engine.speculation.drafter import Drafter


def answers(engine, records):
    """Each token's essence, and then its mu."""
    found = [[] for _ in records]
    for output in engine.run([engine.prepare(str(index), each) for index, each in enumerate(records)]):
        found[int(output.attempt)].append((*essence(output), output.mu))
    return found


def resumed(each, known):
    return msgspec.structs.replace(each, tokens=each.tokens + [token for token, *_ in known], mu=known[-1][-1])


@pytest.fixture(scope="module", params=[DEVICES[0], DEVICES[2]])
def build(request, checkpoints):
    return functools.partial(engine_for, checkpoints.chatty(), **request.param)


@pytest.fixture(scope="module")
def records(checkpoints):
    return filtered_records(checkpoints.chatty())


@pytest.fixture(scope="module")
def expected(build, records):
    engine = build(pipelined=False, enable_prefix_caching=False)
    return [answers(engine, [each])[0] for each in records]


@pytest.fixture(scope="module")
def engine(checkpoints):
    return engine_for(checkpoints.chatty())


def test_in_a_crowd_with_overlapped_steps_and_preemption(build, records, expected):
    engine = build(pipelined=True, block_size=64, max_model_len=512, num_gpu_blocks_override=8)
    assert answers(engine, records) == expected and engine.scheduler.preemptions
    assert [answer[-1][-1] is not None for answer in expected] == [bool(r.params.mirostat_mode) for r in records]
    assert expected[0][-1][-1] != expected[-1][-1][-1]  # each choice has a mu of its own


def test_resumed_from_its_record_which_needs_mu(build, records, expected):
    engine, later = build(), [resumed(each, answer[:11]) for each, answer in zip(records, expected, strict=True)]
    assert answers(engine, later) == [answer[11:] for answer in expected]
    assert answers(engine, [msgspec.structs.replace(later[0], mu=None)])[0] != expected[0][11:]


def test_all_but_mirostat_are_drafted_for(build, records, expected):
    class Knowing(Drafter):
        def ready(self, sequence):
            return True

        def propose(self, wanted):
            asked.update(int(sequence.id) for sequence in wanted)
            rest = {s: expected[int(s.id)][len(s.tokens) - records[int(s.id)].prompt_length :] for s in wanted}
            return {s: [token for token, *_ in rest[s][: count - 1]] + [0] for s, count in wanted.items()}

    config, asked = {"method": "ngram", "num_speculative_tokens": 3, "adaptive": False}, set()
    engine = build(pipelined=True, max_num_seqs=32, speculative_config=config)
    engine.speculator.drafter = Knowing()
    assert answers(engine, records) == expected and engine.scheduler.accepted_tokens
    assert asked == {index for index, each in enumerate(records) if not each.params.mirostat_mode}


def test_through_the_split_new_and_resumed(checkpoints, engine, records):
    wire, whole = Wire(checkpoints.chatty()), answers(engine, records)
    for index, (each, answer) in enumerate(zip(records, whole, strict=True)):
        wire.send(f"new {index}", each)
        wire.send(f"resumed {index}", resumed(each, answer[:20]))
    wire.settle()
    for index, answer in enumerate(whole):
        assert wire.answers[f"new {index}"] == [step[:-1] for step in answer]
        assert wire.answers[f"resumed {index}"] == [step[:-1] for step in answer[20:]]
    assert wire.decode.report().kv_bytes_received and wire.clean()


def test_mu_follows_the_formula_after_penalties_and_logprobs_are_the_models(checkpoints, engine):
    options = {"temperature": 0.8, "top_k": 150, "frequency_penalty": 0.6, "smoothing_factor": 0.3, "tfs": 0.999}
    each = record(prompt(20), 60, mirostat_mode=2, mirostat_tau=2.5, mirostat_eta=0.3, **options)
    (answer,), mu, counts = answers(engine, [each]), 5.0, Counter()
    model = transformers.AutoModelForCausalLM.from_pretrained(checkpoints.chatty(), dtype=torch.float32)
    logits = model(torch.tensor([each.tokens + [token for token, *_ in answer]])).logits[0, 19:-1].detach().double()
    for raw, (token, logprob, *_, found) in zip(logits.numpy(), answer, strict=True):
        left = filtered(raw - [0.6 * counts[other] for other in range(len(raw))], each.params, mu)
        assert found == pytest.approx(mu - 0.3 * (-np.log2(left[token]) - 2.5), abs=1e-3)
        assert logprob == pytest.approx(raw[token] - np.log(np.exp(raw).sum()), abs=1e-4)
        mu, counts[token] = found, counts[token] + 1


def test_neutral_values_and_greedy_requests_stay_off_the_processed_path(engine):
    neutral = {"typical_p": 1, "top_a": 0, "tfs": 1, "smoothing_factor": 0, "smoothing_curve": 2, "mirostat_tau": 1}
    greedy = {"typical_p": 0.2, "mirostat_mode": 2}
    for each in record([1], seed=1, **neutral), record([1], **greedy), record([1], seed=1, top_p=0, **greedy):
        assert engine.prepare("0", each).sampling.processors is None
    assert engine.prepare("0", record([1], seed=1, presence_penalty=1)).sampling.filters is None


@pytest.mark.parametrize(
    ("name", "value"),
    [("typical_p", 1.1), ("top_a", -1), ("tfs", np.nan), ("smoothing_curve", 0.5), ("mirostat_mode", 1)],
)
def test_bad_values_are_refused_by_name(name, value):
    with pytest.raises(RequestError, match=name):
        SamplingParams(**{name: value})
