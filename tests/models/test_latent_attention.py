"""The products of latent attention's input run as one wherever the checkpoint allows that."""

import numpy as np
import peft
import pytest
import torch
import transformers
from published import by_compressed_tensors
from rig import BACKEND
from tiny import engine_for, error_against_transformers, prompt

from batonserve import LLM, SamplingParams

SETTINGS = {"device": "cpu", "backend": BACKEND, "cpu_threads": 1, "num_gpu_blocks_override": 256}
SIZES = {"hidden_size": 128, "num_hidden_layers": 1}


def test_a_bias_that_the_queries_lack(checkpoints):
    folder = checkpoints.mixture("deepseek-v2", attention_bias=True)
    assert error_against_transformers(folder, engine_for(folder), 20) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize(("name", "queries"), [("deepseek-v2", "q_proj"), ("deepseek-v3", "q_a_proj")])
def test_only_the_queries_are_quantised_and_both_are_adapted(checkpoints, tmp_path, name, queries):
    groups = {f"re:.*{queries}": ("W8A16", {"group_size": 32})}
    packed, plain = by_compressed_tensors(checkpoints.mixture(name, **SIZES), tmp_path, groups)
    adapter = peft.LoraConfig(r=4, target_modules=[queries, "kv_a_proj_with_mqa"], init_lora_weights=False)
    oracle = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(plain), adapter)
    oracle.save_pretrained(tmp_path / "adapter")
    with torch.no_grad():
        expected = oracle.eval()(torch.tensor([prompt(30)])).logits[0, -1].log_softmax(-1).numpy()
    for folder in packed, plain:
        llm = LLM(folder, lora_modules={"a": str(tmp_path / "adapter")}, **SETTINGS)
        (answer,) = llm.generate(prompt(30), SamplingParams(max_tokens=1, logprobs=5), False, lora="a")
        found = answer.outputs[0].logprobs[0]
        assert np.allclose([each.logprob for each in found.values()], expected[list(found)], atol=1e-3)
