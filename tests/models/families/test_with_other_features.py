"""Families whose tensors are fused, stacked or absorbed, with the features that must know their names."""

import peft
import pytest
import torch
import transformers
from rig import BACKEND
from tiny import engine_for, generate, prompt, record, trainer_model

from batonserve import LLM, SamplingParams
from batonserve.engine.calibration import quantize_model
from batonserve.settings import make_settings

pytestmark = pytest.mark.slow
SETTINGS = {"device": "cpu", "backend": BACKEND, "cpu_threads": 1, "num_gpu_blocks_override": 256}
GREEDY = SamplingParams(max_tokens=3, temperature=0, logprobs=1)
ADAPTED = {
    "gpt-oss": ["q_proj", "k_proj", "v_proj", "o_proj"],
    "gemma4-moe": ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj"],
    "deepseek-v3": ["q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "o_proj"],
    "glm5": ["q_a_proj", "kv_a_proj_with_mqa", "wq_b"],
    "phi3": ["qkv_proj", "o_proj", "gate_up_proj", "down_proj"],
    "falcon-40b": ["query_key_value", "dense", "dense_h_to_4h"],
    "dbrx": ["Wqkv", "out_proj"],
    "qwen3.5": "all-linear",
    "qwen3-next": ["q_proj", "v_proj", "in_proj_qkvz", "in_proj_ba", "out_proj"],
    "nemotron-h": ["in_proj", "q_proj", "o_proj", "up_proj", "down_proj"],
    "nemotron3-latent": r".*\.(in_proj|k_proj|fc\d_latent_proj|shared_experts\.\w+_proj)",
    "granite4-moe": r".*\.(in_proj|out_proj|shared_mlp\.\w+_linear)",
}
every_family = pytest.mark.parametrize("name", ADAPTED)


def answer(llm, **options):
    return llm.generate(prompt(30), GREEDY, False, **options)[0].outputs[0]


@every_family
def test_quantised_beforehand_or_while_loading(checkpoints, tmp_path, name):
    folder, records = checkpoints.mixture(name), [record(prompt(30), 4)]
    quantize_model(make_settings(model=str(folder), quantization="wint8", **SETTINGS), None, 0, tmp_path / "q", print)
    assert generate(engine_for(tmp_path / "q"), records) == generate(engine_for(folder, quantization="wint8"), records)


@every_family
def test_a_change_of_weights(checkpoints, name):
    llm, other = LLM(checkpoints.mixture(name), **SETTINGS), checkpoints.mixture(name, seed=1)
    llm.update_weights(trainer_model(other).state_dict())
    assert answer(llm) == answer(LLM(other, **SETTINGS))


@every_family
def test_an_adapter_that_peft_saved(checkpoints, tmp_path, name):
    folder = checkpoints.mixture(name)
    base = transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
    oracle = peft.get_peft_model(base, peft.LoraConfig(r=4, target_modules=ADAPTED[name], init_lora_weights=False))
    oracle.save_pretrained(tmp_path)
    found = answer(LLM(folder, lora_modules={"a": str(tmp_path)}, **SETTINGS), lora="a")
    with torch.no_grad():
        expected = oracle.eval()(torch.tensor([prompt(30)])).logits[0, -1].log_softmax(-1)
    token = found.token_ids[0]
    assert found.logprobs[0][token].logprob == pytest.approx(expected.max().item(), abs=1e-3)
