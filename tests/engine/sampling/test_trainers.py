"""What trainers ask of `LLM`: a set of allowed tokens, a rescoring of their rollouts, and token ids without text."""

import math
import shutil

import numpy as np
import pytest
from msgspec.structs import replace
from sampling_cases import filtered_records, processed_records
from tiny import MARKERS, VOCABULARY, alone, engine_for, generate, prompt, record

from batonserve import LLM, BatonError, RequestError, SamplingParams, StructuredOutputsParams

END = MARKERS["<|end|>"]
SMALL = {"device": "cpu", "max_model_len": 64}


@pytest.fixture(scope="module")
def llm(checkpoints):
    return LLM(checkpoints.chatty(), logprobs_mode="processed_logprobs", reasoning_parser="qwen3", **SMALL)


def answer(llm, given=(97, 98), **options):
    params = SamplingParams(**{"seed": 1, "max_tokens": 12, "logprobs": 5} | options)
    return llm.generate([given], params, use_tqdm=False)[0].outputs[0]


def test_only_allowed_tokens_come_and_they_have_all_the_probability(llm):
    allowed = [3, 40, VOCABULARY - 20]
    found = answer(llm, allowed_token_ids=allowed, temperature=3, logit_bias={7: 100})
    assert set(found.token_ids) == set(allowed) and found.finish_reason == "length"
    for position in found.logprobs:
        probabilities = {token: math.exp(entry.logprob) for token, entry in position.items()}
        assert {token for token in position if probabilities[token]} == set(allowed)
        assert sum(probabilities.values()) == pytest.approx(1)
    assert answer(llm, allowed_token_ids=range(VOCABULARY)).token_ids == answer(llm).token_ids
    ending = answer(llm, allowed_token_ids=[5, END], min_tokens=4, logit_bias={END: 100})
    assert ending.token_ids == [5, 5, 5, 5, END]
    assert answer(llm, allowed_token_ids=[*b"bz", END], guided_regex="[a-f]{3}").text == "bbb"


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"allowed_token_ids": []}, "a list of 1 to"),
        ({"allowed_token_ids": range(2**19 + 1)}, "a list of 1 to"),
        ({"allowed_token_ids": [1, VOCABULARY]}, "ids run from 0"),
        ({"allowed_token_ids": [True]}, "ids run from 0"),
        ({"allowed_token_ids": [1, 2], "bad_words_token_ids": [2, 1]}, "bad_words_token_ids"),
        ({"allowed_token_ids": [97], "bad_words": ["aa"]}, "ends one of the bad_words"),
        ({"allowed_token_ids": [END, 4], "stop_token_ids": [4], "min_tokens": 1}, "min_tokens cannot be met"),
        ({"allowed_token_ids": [97], "guided_regex": "a[0-9]"}, "is among allowed_token_ids"),
        ({"trace_decode_token_ids": [-1]}, "ids run from 0"),
        ({"trace_decode_token_ids": [1] * 63}, "the context has 64"),
        ({"trace_decode_token_ids": [1], "n": 2}, "must be 1"),
        ({"trace_decode_token_ids": [1], "mirostat_mode": 2}, "Mirostat"),
        ({"trace_decode_token_ids": list(b"1a23"), "guided_regex": "[0-9]+"}, "grammar failed"),
        ({"detokenize": False, "stop": "a"}, "stop_token_ids"),
        ({"structured_outputs": StructuredOutputsParams(regex="a", choice=["b"])}, "only one"),
    ],
)
def test_what_cannot_be_met_is_refused_with_its_cause(llm, options, cause):
    with pytest.raises(RequestError, match=cause):
        answer(llm, **options)


def test_a_reasoning_budget_needs_its_marker_to_be_allowed(llm):
    chat = [{"role": "user", "content": "a"}]
    params = SamplingParams(allowed_token_ids=[97], reasoning_max_tokens=2, max_tokens=5)
    with pytest.raises(RequestError, match="tokens that end the reasoning"):
        llm.chat(chat, params, enable_thinking=True)
    params.allowed_token_ids = [97, MARKERS["</think>"]]
    assert MARKERS["</think>"] in llm.chat(chat, params, enable_thinking=True)[0].outputs[0].token_ids[:3]


@pytest.mark.parametrize("mode", ["raw_logprobs", "processed_logprobs", "raw_logits", "processed_logits"])
def test_a_trace_has_the_bits_of_its_rollout_with_any_seed_and_from_any_point(checkpoints, mode):
    folder = checkpoints.chatty()
    cases = [*processed_records(folder)[:4], filtered_records(folder)[2], record(prompt(20), seed=1)]
    cases = [replace(each, logprobs_mode=mode, params=replace(each.params, max_tokens=26)) for each in cases]
    engine = engine_for(folder, pipelined=True, max_num_batched_tokens=37, max_num_seqs=11)
    rollouts = alone(engine, cases)
    for known in (0, 25):
        traces = []
        for each, rollout in zip(cases, rollouts, strict=True):
            trace = tuple(token for token, *_ in rollout)
            params = replace(each.params, seed=99, max_tokens=len(trace))
            traces.append(replace(each, tokens=[*each.tokens, *trace[:known]], params=params, trace=trace))
        for found, rollout in zip(generate(engine, traces), rollouts, strict=True):
            assert [(*scored[:3], scored[4]) for scored in found] == [(*had[:3], had[4]) for had in rollout[known:]]


def test_a_trace_that_the_model_would_not_draw_is_scored_whole_as_a_prompt(llm):
    trace = [*prompt(20), END, *b"stop", 0]
    before = llm._engine.steps
    traced = answer(llm, trace_decode_token_ids=trace, stop="stop")
    assert llm._engine.steps - before == 1
    assert (traced.token_ids, traced.finish_reason) == (trace, "length")
    (scored,) = llm.generate([97, 98, *trace], SamplingParams(max_tokens=1, prompt_logprobs=5), use_tqdm=False)
    assert traced.logprobs == scored.prompt_logprobs[2:]
    assert answer(llm, trace_decode_token_ids=trace, top_k=1).cumulative_logprob == -math.inf


def test_token_ids_in_and_out_of_a_folder_without_a_tokenizer(checkpoints, llm, tmp_path):
    folder = shutil.copytree(checkpoints.chatty(), tmp_path / "model", ignore=shutil.ignore_patterns("tok*", "*.jinja"))
    with pytest.raises(BatonError, match="--skip-tokenizer-init"):
        LLM(folder, **SMALL)
    bare = LLM(folder, skip_tokenizer_init=True, logprobs_mode="processed_logprobs", **SMALL)
    options = {"temperature": 0.8, "min_tokens": 3, "logit_bias": {END: 8}}
    found = answer(bare, **options)
    assert found == answer(llm, detokenize=False, **options)
    assert found.token_ids == answer(llm, **options).token_ids and found.token_ids[-1] == END
    assert (found.text, found.finish_reason) == ("", "stop")
    assert {entry.decoded_token for position in found.logprobs for entry in position.values()} == {None}

    regex = StructuredOutputsParams(regex="a")
    needing = {"given": "text", "stop": "a", "bad_words": ["a"], "guided_json": {}, "structured_outputs": regex}
    for name, value in needing.items():
        with pytest.raises(RequestError, match=f"{name.replace('given', 'prompt')} needs a tokenizer"):
            answer(bare, **{name: value})
    with pytest.raises(RequestError, match="messages needs a tokenizer"):
        bare.chat([{"role": "user", "content": "a"}])
    with pytest.raises(BatonError, match="--reasoning-parser is for chats"):
        LLM(folder, skip_tokenizer_init=True, reasoning_parser="qwen3")


def test_the_calls_of_trl_verl_and_openrlhf(checkpoints):
    theirs = {
        "distributed_executor_backend": "external_launcher",
        "model_impl": "vllm",
        "logprobs_mode": "processed_logprobs",
        "trust_remote_code": True,
        "enable_extensible_kv_cache": False,
        "disable_custom_all_reduce": True,
        "disable_mm_preprocessor_cache": True,
        "skip_tokenizer_init": False,
        "disable_log_stats": True,
        "enable_chunked_prefill": True,
        "enable_prefix_caching": True,
        "enforce_eager": True,
        "gpu_memory_utilization": 0.3,
        "max_num_batched_tokens": 4096,
    }
    llm = LLM(model=checkpoints.chatty(), tensor_parallel_size=1, seed=0, **theirs | SMALL)
    prompts = [{"prompt_token_ids": np.array([97, 98])}]
    verl = SamplingParams(n=1, logprobs=0, max_tokens=4, detokenize=False, top_k=-1, ignore_eos=True)
    verl.best_of, verl.temperature = 1, 0
    (result,) = llm.generate(prompts=prompts, sampling_params=verl, lora_request=None, use_tqdm=False)
    assert [list(position) for position in result.outputs[0].logprobs] == [[id] for id in result.outputs[0].token_ids]
    trl = SamplingParams(top_k=0, min_p=0.0, logprobs=0, structured_outputs=StructuredOutputsParams(regex="ab?c"))
    assert llm.generate(prompts, sampling_params=trl, use_tqdm=False)[0].outputs[0].text in ("ac", "abc")

    with pytest.raises(RequestError, match="lora_request"):
        llm.generate(prompts, lora_request=object())
    with pytest.raises(BatonError, match="external_launcher"):
        LLM(checkpoints.chatty(), tensor_parallel_size=2, **theirs)
    with pytest.raises(BatonError, match="--worker-extension-cls"):
        LLM(checkpoints.chatty(), worker_extension_cls="openrlhf.trainer.ray.vllm_worker_wrap.WorkerWrap")
