import numpy as np
import pytest

from batonserve import LLM, BatonError, RequestError, SamplingParams

SEEDED = SamplingParams(seed=3, max_tokens=12, logprobs=2, ignore_eos=True)


@pytest.fixture(scope="module")
def llm(checkpoints):
    return LLM(checkpoints.get(), device="cpu", max_model_len=64)


def test_text_ids_and_lists_of_either(llm):
    (single,) = llm.generate("ab", SEEDED, use_tqdm=False)
    assert (single.prompt, single.prompt_token_ids) == ("ab", [97, 98])
    several = llm.generate([[97, 98], "other", np.array([97, 98])], SEEDED) + llm.generate([97, 98], [SEEDED])
    assert [result.outputs == single.outputs for result in several] == [True, False, True, True]
    assert llm.generate([]) == []
    answer = single.outputs[0]
    assert [next(iter(position)) for position in answer.logprobs] == answer.token_ids
    for position in answer.logprobs:
        by_rank = sorted(position.values(), key=lambda entry: entry.rank)
        assert [entry.rank for entry in by_rank[:2]] == [1, 2] and by_rank[-1].logprob <= by_rank[1].logprob


def test_prompts_as_vllm_takes_them(llm):
    text, ids = {"prompt": "ab"}, {"prompt_token_ids": [97, 98]}
    results = llm.generate(text, SEEDED) + llm.generate(ids, SEEDED) + llm.generate(iter([text, ids, "ab"]), SEEDED)
    assert [(result.prompt, result.prompt_token_ids) for result in results] == [
        (prompt, [97, 98]) for prompt in ("ab", None, "ab", None, "ab")
    ]
    salted = [{"prompt": "a" * 40, "cache_salt": salt} for salt in "xyx"]
    assert [llm.generate(each, SEEDED)[0].num_cached_tokens for each in salted] == [0, 0, 32]
    for wrong in (text | {"multi_modal_data": {}}, {"input_ids": [1]}, {}, {"prompt": [1]}, b"ab", [{1, 2}], 5):
        with pytest.raises(RequestError, match="prompt"):
            llm.generate(wrong)


def test_an_llm_with_a_seed_gives_the_same_samples_in_every_run(checkpoints, llm):
    def samples(llm):
        results = [result for _ in range(2) for result in llm.generate(["a", "a"], SamplingParams(max_tokens=9))]
        return [tuple(result.outputs[0].token_ids) for result in results]

    first, again, other = (samples(LLM(checkpoints.get(), device="cpu", seed=seed)) for seed in (42, 42, 0))
    assert first == again and len({*first, *other, *samples(llm)}) == 12


def test_a_stop_string_and_the_end_of_the_context(llm):
    free = llm.generate("ab", SamplingParams(seed=3, ignore_eos=True))[0].outputs[0]
    stopped = llm.generate("ab", SamplingParams(seed=3, ignore_eos=True, stop=">"))[0].outputs[0]
    assert (len(free.token_ids), free.finish_reason) == (62, "length")
    assert (stopped.text, stopped.finish_reason) == (free.text.split(">")[0], "stop")


def test_bad_input_names_the_cause_and_leaves_the_engine_usable(llm):
    with pytest.raises(RequestError, match="64 tokens"):
        llm.generate(["fine", "x" * 64])
    with pytest.raises(RequestError, match="2 sampling_params for 1"):
        llm.generate("a", [SEEDED] * 2)
    with pytest.raises(RequestError, match=r"messages\.0\.role"):
        llm.chat([{"content": "a"}])
    with pytest.raises(ValueError, match="temperature"):
        SamplingParams(temperature=float("nan"))
    with pytest.raises(BatonError, match="max_model_len"):
        LLM("anything", max_len=3)
    assert len(llm.generate("a", SEEDED)[0].outputs[0].token_ids) == 12
