"""Penalties, biases, bans, grammars and prompt logprobs: right by the formula, and the same bits in any setting."""

import functools
from collections import Counter

import msgspec
import numpy as np
import pytest
import torch
import transformers
from sampling_cases import preprocessor_for, processed_records
from tiny import DEVICES, MARKERS, VOCABULARY, alone, config_for, engine_for, generate, prompt, record

from batonserve import RequestError, SamplingParams
from batonserve.engine.sampling.logprobs import unpack_prompt
from batonserve.engine.sampling.penalties import Penalties
from batonserve.kernels.edits import PENALTY, TOKEN
from batonserve.router.text.conversation import Conversation
from batonserve.router.text.preprocessor import Preprocessor

END = MARKERS["<|end|>"]


@pytest.fixture(scope="module", params=DEVICES)
def build(request, checkpoints):
    return functools.partial(engine_for, checkpoints.chatty(), **request.param)


@pytest.fixture(scope="module")
def records(checkpoints):
    return processed_records(checkpoints.chatty())


@pytest.fixture(scope="module")
def expected(build, records):
    return alone(build(pipelined=False), records)


@pytest.fixture(scope="module")
def engine(checkpoints):
    return engine_for(checkpoints.chatty())


@pytest.fixture(scope="module")
def logits(checkpoints):
    model = transformers.AutoModelForCausalLM.from_pretrained(checkpoints.chatty(), dtype=torch.float32)
    return lambda tokens: model(torch.tensor([tokens])).logits[0].detach().double().numpy()


@pytest.fixture
def request_for(checkpoints):
    preprocessor = preprocessor_for(checkpoints.chatty())
    return lambda tokens, **options: preprocessor.prompts([tokens], SamplingParams(**options))[0].record


@pytest.mark.parametrize("sizes", [{}, {"max_num_batched_tokens": 7}, {"max_num_seqs": 3}], ids=str)
def test_in_a_crowd_and_from_the_cache(build, records, expected, sizes):
    engine = build(pipelined=True, **sizes)
    assert generate(engine, records * 2) == expected * 2
    assert generate(engine, records[::-1]) == expected[::-1]


def test_after_preemption(build, records, expected):
    engine = build(pipelined=True, block_size=64, max_model_len=512, num_gpu_blocks_override=8)
    assert generate(engine, records * 2) == expected * 2
    assert engine.scheduler.preemptions


@pytest.mark.parametrize("cut", [1, 9, 10, 22])
def test_resumed_from_its_record(build, records, expected, cut):
    known = [[token for token, *_ in answer[:-1][:cut]] for answer in expected]
    resumed = [msgspec.structs.replace(r, tokens=r.tokens + more) for r, more in zip(records, known, strict=True)]
    assert generate(build(), resumed) == [answer[len(more) :] for answer, more in zip(expected, known, strict=True)]


def test_long_prompts_outgrow_the_buffer_of_penalties(build):
    engine = build(max_num_seqs=2, pipelined=True)
    engine.runner._editor._allocate(128)
    requests = [record(prompt(300, seed), 5, seed, repetition_penalty=1.5) for seed in (0, 1)]
    assert generate(engine, requests) == alone(build(), requests)


def test_penalties_bias_and_bans_follow_the_formula(engine, logits, request_for):
    options = {"presence_penalty": -1.5, "frequency_penalty": 0.3, "repetition_penalty": 1.2, "min_tokens": 50}
    bias, tokens = {97: 5.0, 98: 5.0, END: 100.0}, prompt(30)
    each = request_for(tokens, temperature=0, logprobs=0, logit_bias=bias, bad_words=["ab", "bba"], **options)
    answer, generated = generate(engine, [each])[0], []
    for raw, (token, logprob, *_) in zip(logits(tokens + [t for t, *_ in answer])[29:], answer, strict=False):
        x, seen = raw.copy(), list({*tokens, *generated})
        x[seen] = np.where(x[seen] > 0, x[seen] / 1.2, x[seen] * 1.2)
        for earlier, count in Counter(generated).items():
            x[earlier] -= 0.3 * count - 1.5
        x[list(bias)] += list(bias.values())
        x[[END] * (len(generated) < 50) + [98] * (generated[-1:] == [97]) + [97] * (generated[-2:] == [98, 98])] = -99
        assert token == x.argmax()
        assert logprob == pytest.approx(raw[token] - np.log(np.exp(raw).sum()), abs=1e-4)
        generated.append(token)
    assert (len(generated), answer[-1][3]) == (51, "stop") and {97, 98} < set(generated)


def test_processed_frequencies_pass_a_chi_square_test(engine, logits, request_for):
    tokens, letters, count = list(b"abc"), list(b"abcdefgh"), 3000
    options = {"guided_regex": "[a-h]", "logit_bias": {100: 1.0}, "repetition_penalty": 2.0, "temperature": 2.0}
    first = request_for(tokens, seed=1, max_tokens=1, **options)
    answers = generate(engine, [msgspec.structs.replace(first, choice=choice) for choice in range(count)])
    seen = np.bincount([answer[0][0] for answer in answers], minlength=VOCABULARY)[letters]
    x = logits(tokens)[-1, letters]
    x[:3] = np.where(x[:3] > 0, x[:3] / 2, x[:3] * 2)
    weights = np.exp((x + (np.array(letters) == 100)) / 2)
    expected = count * weights / weights.sum()
    assert seen.sum() == count and ((seen - expected) ** 2 / expected).sum() < 24.3  # 7 df, p = 0.001


def test_prompt_logprobs_are_transformers_and_those_that_generating_gave(engine, logits, request_for):
    tokens = prompt(100)
    generated = generate(engine, [request_for(tokens, seed=1, max_tokens=20, logprobs=2, ignore_eos=True)])[0]
    tokens += [token for token, *_ in generated]
    (output,) = engine.run([engine.prepare("0", request_for(tokens, max_tokens=1, prompt_logprobs=2))])
    scores, x = list(unpack_prompt(output.prompt_report.prompt, 2)), logits(tokens)[:-1]
    assert [(s.token, s.logprob, s.top) for s in scores[-20:]] == [each[:3] for each in generated]
    chosen = x[range(119), tokens[1:]]
    np.testing.assert_allclose([s.logprob for s in scores], chosen - np.log(np.exp(x).sum(1)), atol=1e-4)
    assert [s.rank for s in scores] == (x >= chosen[:, None]).sum(1).tolist()


def test_a_grammar_has_its_way_over_bans(engine, request_for):
    each = request_for([1], guided_choice=["ab"], bad_words=["b"], min_tokens=9, ignore_eos=True)
    assert [token for token, *_ in generate(engine, [each])[0]] == [97, 98, END]


@pytest.mark.parametrize("drafting", [None, {"method": "ngram", "prompt_lookup_min": 1, "adaptive": False}])
def test_a_stop_token_ends_only_a_finished_grammar(build, request_for, drafting):
    engine, comma = build(pipelined=True, speculative_config=drafting), ord(",")
    options = {"stop_token_ids": [comma], "logit_bias": {comma: 100}, "seed": 1, "max_tokens": 30}
    each = request_for(list(b"a,a,a,"), guided_regex="(a,){5}b.*", **options)
    (answer,) = generate(engine, [each])
    assert (bytes(token for token, *_ in answer), answer[-1][3]) == (b"a,a,a,a,a,b,", "stop")
    assert generate(engine, [msgspec.structs.replace(each, tokens=[*each.tokens, *b"a,a,"])]) == [answer[4:]]


def test_a_thought_whose_markers_are_text_is_the_same_when_drafted_or_resumed(checkpoints):
    template = "{{ messages[0].content }}<think>{% if not open %}</think>.{% endif %}"
    preprocessor = Preprocessor(config_for(checkpoints.get(), chat_template=template))
    records = []
    for is_open, guide in ((True, {"guided_regex": "(ab){4}"}), (False, {"guided_regex": "(ab){4}"}), (True, {})):
        chat = {"messages": [{"role": "user", "content": "abab</think>"}], "chat_template_kwargs": {"open": is_open}}
        params = SamplingParams(seed=1, max_tokens=40, reasoning_max_tokens=5, logit_bias={ord("<"): 100}, **guide)
        records.append(preprocessor.chat(Conversation.check(chat), params).record)
    engine = engine_for(checkpoints.get())
    expected = generate(engine, records)
    texts = [bytes(token for token, *_ in answer) for answer in expected]
    assert texts[:2] == [b"<<<<</think>abababab\2", b"<think><<<<</think>abababab\2"]
    assert texts[2].startswith(b"<<<<</think><")

    drafting = {"method": "ngram", "prompt_lookup_min": 1, "adaptive": False}
    assert generate(engine_for(checkpoints.get(), pipelined=True, speculative_config=drafting), records) == expected
    cuts = [(each, text, cut) for each, text in zip(records, texts, strict=True) for cut in range(1, 21, 3)]
    resumed = [msgspec.structs.replace(each, tokens=[*each.tokens, *text[:cut]]) for each, text, cut in cuts]
    assert generate(engine, resumed) == [answer[cut:] for answer in expected for cut in range(1, 21, 3)]


@pytest.mark.parametrize(("reach", "slope"), [(9, 1.0), (9, 0.3), (0, 0.5), (40, 0.0)])
def test_the_repetition_penalty_has_a_range_and_a_slope(request_for, reach, slope):
    options = {"repetition_penalty": 2.0, "repetition_penalty_range": reach, "repetition_penalty_slope": slope}
    tokens = np.random.default_rng(0).integers(20, size=80).tolist()
    penalties = Penalties(request_for(tokens[:20], **options))
    for length in (20, 21, 22, 23, 29, 30, 70, 71):
        penalties.follow(tokens[:length])
        counted = tokens[:length][-reach:]
        expected = {token: 2 if 2 * at >= len(counted) else 1 + slope for at, token in enumerate(counted)}
        found = dict(zip(penalties.entries[:, TOKEN], penalties.entries.view(np.float32)[:, PENALTY], strict=True))
        assert [found.get(t, 1) for t in range(20)] == [np.float32(expected.get(t, 1)) for t in range(20)]


def test_the_temperature_can_come_after_the_filters(engine, logits, request_for):
    tokens, count, x = list(b"abc"), 2000, logits(list(b"abc"))[-1]
    first = request_for(tokens, seed=0, max_tokens=1, min_p=0.3, temperature=3.0, temperature_last=True)
    answers = generate(engine, [msgspec.structs.replace(first, choice=choice) for choice in range(count)])
    seen, kept = np.bincount([answer[0][0] for answer in answers], minlength=VOCABULARY), x >= x.max() + np.log(0.3)
    expected = count * np.exp(x[kept] / 3) / np.exp(x[kept] / 3).sum()
    assert seen[kept].sum() == count and ((seen[kept] - expected) ** 2 / expected).sum() < 3 * kept.sum() + 10


def test_a_grammar_that_fails_later_ends_its_answer_alone(engine, request_for):
    doomed, fine = request_for([1], guided_grammar="start: /[ab]{2}/ stuck\nstuck: stuck"), record(prompt(9))
    outputs = list(engine.run([engine.prepare("doomed", doomed), engine.prepare("fine", fine)]))
    assert "no text can satisfy it" in [output for output in outputs if output.attempt == "doomed"][-1].error.message
    assert [output.token for output in outputs if output.attempt == "fine"] == [t for t, *_ in alone(engine, [fine])[0]]
    assert engine.cache.pool.held == 0


def test_a_worker_refuses_ids_outside_its_vocabulary(engine):
    with pytest.raises(RequestError, match="outside the vocabulary"):
        engine.prepare("0", record([1], logit_bias={VOCABULARY: 1.0}))
