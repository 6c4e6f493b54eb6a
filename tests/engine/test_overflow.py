"""A request whose logits are not finite gets an error, and the others get the bits that they would without it."""

import pytest
from tiny import DEVICES, alone, engine_for, essence, generate, prompt, record, rewritten

from batonserve import BatonError
from batonserve.engine.probe import probe
from batonserve.engine.speculation.drafter import Drafter
from batonserve.models.loading.checkpoint import open_checkpoint

BAD = 13  # the probe's first token
CLEAN = [token for token in prompt(150) if token != BAD]
NEIGHBOURS = [record(CLEAN[:length], 6, seed) for seed, length in enumerate([3, 40, 66, 130])]
FLOAT16 = pytest.param({"device": "cuda", "dtype": "float16"}, id="cuda-float16", marks=pytest.mark.gpu)


def overflowing(source, folder, dtype):
    """All weights are finite. Only one token has the feature that makes the first layer's values overflow."""
    arrays = {name: array.copy() for name, array in open_checkpoint(source).items()}
    arrays["model.embed_tokens.weight"][:, 0] = 0
    arrays["model.embed_tokens.weight"][BAD, 0] = 1
    arrays["model.layers.0.input_layernorm.weight"][0] = 1
    arrays["model.layers.0.self_attn.v_proj.weight"][5, 0] = 6e4 if dtype == "float16" else 3e38
    return rewritten(source, folder, arrays)


@pytest.fixture(scope="module", params=[DEVICES[0], DEVICES[2], FLOAT16])
def build(request, checkpoints, tmp_path_factory):
    def build(source=None, **settings):
        folder = overflowing(source or checkpoints.get(), tmp_path_factory.mktemp("bad") / "m", request.param["dtype"])
        return engine_for(folder, **{"max_num_seqs": 8, "max_num_batched_tokens": 32} | request.param | settings)

    return build


def outputs_of(engine, records):
    answers = [[] for _ in records]
    for output in engine.run([engine.prepare(str(index), each) for index, each in enumerate(records)]):
        answers[int(output.attempt)].append(output)
    assert engine.cache.pool.held == 0
    return answers


def assert_fails(answer, after=()):
    *good, last = answer
    assert [(output.token, output.error) for output in good] == [(token, None) for token in after]
    assert last.finish and last.error and (last.error.status, last.error.code) == (500, "non_finite_logits")


@pytest.mark.parametrize("pipelined", [False, True])
def test_only_the_request_that_overflows_fails(build, pipelined):
    engine = build(pipelined=pipelined)
    expected = alone(engine, NEIGHBOURS)
    engine.cache.forget()
    spoiled = [*CLEAN[:65], BAD, *CLEAN[:20]]
    failing = [
        record(spoiled),
        record(spoiled, seed=1),
        record(spoiled, repetition_penalty=1.2),
        record(spoiled, seed=1, mirostat_mode=2, top_k=0, top_p=1.0, min_p=0.0),
        record(spoiled, prompt_logprobs=1),
        record([5, BAD, 6], prompt_logprobs=1),
    ]
    midway = record(CLEAN[:9], logit_bias={BAD: 100})
    answers = outputs_of(engine, [midway, *failing, *NEIGHBOURS])
    assert_fails(answers[0], after=[BAD])
    for answer, each in zip(answers[1:], failing, strict=False):
        assert_fails(answer)
        assert answer[0].position == len(each.tokens)
    assert [list(map(essence, answer)) for answer in answers[-len(NEIGHBOURS) :]] == expected


def test_the_prefix_before_the_overflow_is_cached_unharmed(build):
    """The first request shifts the second's tiles of queries, so that one has the end of a block and the bad token."""
    engine = build(max_num_batched_tokens=128)
    expected = alone(engine, NEIGHBOURS)
    engine.cache.forget()
    assert_fails(outputs_of(engine, [record(CLEAN[10:129], 1), record([*CLEAN[:65], BAD, 5])])[1])
    assert engine.cache.cached_tokens(engine.prepare("", NEIGHBOURS[-1])) == 64
    assert generate(engine, NEIGHBOURS) == expected


@pytest.mark.parametrize("cache", ["auto", "int8", "fp8"])
def test_neither_a_cap_nor_rounding_hides_an_overflow(build, checkpoints, cache):
    engine = build(checkpoints.mixture("gemma2"), kv_cache_dtype=cache)
    assert_fails(outputs_of(engine, [record([5, BAD, 6, 7])])[0])


class Bad(Drafter):
    def ready(self, sequence):
        return True

    def propose(self, wanted):
        return {sequence: [BAD] * count for sequence, count in wanted.items()}


def test_a_drafted_token_that_overflows_counts_only_if_it_is_accepted(build):
    expected = alone(build(), NEIGHBOURS)
    engine = build(speculative_config={"method": "ngram", "num_speculative_tokens": 3, "adaptive": False})
    engine.speculator.drafter = Bad()
    assert generate(engine, NEIGHBOURS) == expected
    assert engine.scheduler.drafted_tokens and not engine.scheduler.accepted_tokens
    tiring_of_sevens = record(CLEAN[:9], 40, logit_bias={7: 100, BAD: 80}, frequency_penalty=2.0)
    answer = outputs_of(engine, [tiring_of_sevens])[0]
    assert_fails(answer, after=[7] * (len(answer) - 2) + [BAD])
    assert engine.scheduler.accepted_tokens


def test_the_probe_refuses_a_model_that_overflows(build):
    with pytest.raises(BatonError, match=r"not finite.*--dtype"):
        probe(build())
