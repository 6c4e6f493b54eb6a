"""Mixture-of-experts engines: exactness, the experts that are reported, and a change of weights."""

import functools
import shutil

import numpy as np
import pytest
import torch
import transformers
from rig import BACKEND, HAS_GPU
from tiny import DEVICES, alone, config_for, engine_for, generate, prompt, record

from batonserve import LLM, BatonError, SamplingParams
from batonserve.engine.builder import build_engine
from batonserve.kernels.backend import backend_class
from batonserve.kernels.gpu.kernel_set import TritonKernels
from batonserve.messages import Record

RECORDS = [record(prompt(n, seed), 12, seed, return_routed_experts=True) for n in (1, 12, 60, 150) for seed in (0, 1)]
LLM_SETTINGS = {"device": "cpu", "backend": BACKEND, "cpu_threads": 1, "num_gpu_blocks_override": 256}


@pytest.mark.parametrize("device", DEVICES)
def test_tokens_and_experts_are_the_same_whatever_the_engine_does(checkpoints, device):
    build = functools.partial(
        engine_for, checkpoints.mixture(), enable_return_routed_experts=True, block_size=16, **device
    )
    expected = alone(build(pipelined=False), RECORDS)
    crowded = build(pipelined=True, max_num_batched_tokens=23, max_model_len=170, num_gpu_blocks_override=12)
    assert generate(crowded, RECORDS) == expected and crowded.scheduler.preemptions
    warm = build()
    assert generate(warm, RECORDS) == generate(warm, RECORDS) == expected
    pairs = zip(RECORDS, expected, strict=True)
    cut = [Record(r.tokens + [step[0] for step in answer[:5]], r.prompt_length, r.params) for r, answer in pairs]
    assert generate(build(), cut) == [answer[5:] for answer in expected]
    plain = generate(build(enable_return_routed_experts=False, pipelined=True), RECORDS)
    assert plain == [[(*step[:-1], None) for step in answer] for answer in expected]


def test_the_experts_are_those_that_transformers_uses(checkpoints):
    folder = checkpoints.mixture(
        "qwen3-moe", num_hidden_layers=7, head_dim=4, num_experts_per_tok=7
    )  # two extra layers
    llm = LLM(folder, enable_return_routed_experts=True, **LLM_SETTINGS)
    (answer,) = llm.generate(prompt(40), SamplingParams(max_tokens=6, return_routed_experts=True), False)[0].outputs
    oracle = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    logits = oracle(torch.tensor([prompt(40) + answer.token_ids[:-1]]), output_router_logits=True).router_logits
    assert np.array_equal(answer.routed_experts, torch.stack(logits, 1).topk(7).indices)


def test_more_than_256_experts_are_reported_in_16_bits(checkpoints):
    sizes = {"n_routed_experts": 300, "moe_intermediate_size": 4, "n_group": 1, "topk_group": 1}
    folder = checkpoints.mixture("deepseek-v3", **sizes)
    llm = LLM(folder, enable_return_routed_experts=True, **LLM_SETTINGS)
    (answer,) = llm.generate(prompt(40), SamplingParams(max_tokens=6, return_routed_experts=True), False)[0].outputs
    oracle = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    chosen = []
    oracle.model.layers[1].mlp.gate.register_forward_hook(lambda _, __, out: chosen.append(out[2]))
    oracle(torch.tensor([prompt(40) + answer.token_ids[:-1]]))
    assert answer.routed_experts.dtype == np.uint16 and answer.routed_experts.max() > 255
    assert np.array_equal(np.sort(answer.routed_experts), torch.stack(chosen, 1).sort().values)


def test_asking_for_experts_needs_the_setting_and_a_model_that_has_some(checkpoints):
    with pytest.raises(BatonError, match="needs a server with --enable-return-routed-experts"):
        LLM(checkpoints.mixture(), **LLM_SETTINGS).generate([1], SamplingParams(return_routed_experts=True))
    with pytest.raises(BatonError, match="needs a mixture-of-experts model"):
        engine_for(checkpoints.get(), enable_return_routed_experts=True)


def test_the_triton_set_takes_new_weights_at_the_same_addresses(checkpoints):
    def engine_on(folder):
        engine_config = config_for(folder, device=device, dtype="float32", block_size=16)
        return build_engine(engine_config, TritonKernels(backend_class(BACKEND)(device), engine_config.dimensions))

    device, request = "cuda" if HAS_GPU else "cpu", record([7], 1)
    old, new = (checkpoints.mixture("granite-moe", num_hidden_layers=1, head_dim=16, seed=seed) for seed in (0, 1))
    engine = engine_on(old)
    before = [tensor.address for tensor in engine.rank._weights.tensors]
    engine.rank.load(str(new))
    assert before and [tensor.address for tensor in engine.rank._weights.tensors] == before
    assert generate(engine, [request]) == generate(engine_on(new), [request])


def test_new_weights_replace_the_old_and_their_cache(checkpoints, tmp_path):
    def answer(llm):
        result = llm.generate(prompt(50), SamplingParams(seed=1, max_tokens=9, logprobs=1), False)[0]
        return result.outputs, result.num_cached_tokens

    llm, other = LLM(checkpoints.mixture(), **LLM_SETTINGS), checkpoints.mixture(seed=1)
    before = answer(llm)
    broken = shutil.copytree(other, tmp_path / "broken")
    (broken / "model.safetensors.index.json").unlink()
    max(broken.glob("*.safetensors")).unlink()
    for folder, cause in {
        broken: "has no floating-point",
        checkpoints.get(): "differs .* experts",
        tmp_path: "Cannot read",
    }.items():
        with pytest.raises(BatonError, match=cause):
            llm.update_weights(folder)
    assert answer(llm) == (before[0], 48)
    llm.update_weights(other)
    assert answer(llm) == answer(LLM(other, **LLM_SETTINGS)) != before
