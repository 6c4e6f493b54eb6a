import json

import numpy as np
import pytest
import torch
import transformers
from tiny import OTHERS, config_for, engine_for, prompt, record

from batonserve import LLM, BatonError, SamplingParams
from batonserve.bench.workloads.adapters import write_adapter
from batonserve.messages import Adapter
from batonserve.models.loading.checkpoint import open_checkpoint, write_safetensors
from batonserve.models.loading.peft import CONFIG, WEIGHTS, identify, read_adapter

ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
PATTERNS = {"rank_pattern": {"v_proj": 20}, "alpha_pattern": {"layers.1.self_attn.q_proj": 3}}
CASES = {
    "every-matrix": (("Qwen3", {}), {"r": 16, "lora_alpha": 32, "target_modules": "all-linear"}),
    "patterns": (("Ernie4_5", {}), {"r": 4, "target_modules": ["q_proj", "v_proj"], **PATTERNS}),
    "one-layer": (OTHERS["gemma2"], {"use_rslora": True, "target_modules": ["up_proj"], "layers_to_transform": [1]}),
    "olmo": (OTHERS["olmo3"], {"target_modules": "all-linear"}),
    "experts": (OTHERS["mixtral"], {"target_modules": ATTENTION}),
}
UP = "base_model.model.model.layers.0.mlp.up_proj.lora_B.weight"
HEAD = "base_model.model.lm_head.weight"
TOKENS = "base_model.model.model.embed_tokens.token_adapter.trainable_tokens_delta"
TABLE = np.ones((515, 96), np.float32)


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_logits_match_peft(checkpoints, tmp_path, name):
    import peft

    (family, changes), options = CASES[name]
    folder = checkpoints.get(family, **changes)
    base = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    (model := peft.get_peft_model(base, peft.LoraConfig(init_lora_weights=False, **options))).save_pretrained(tmp_path)
    engine, request = engine_for(folder, enable_lora=True, max_lora_rank=20), record(prompt(40), 3)
    request.adapter = identify(str(tmp_path), config_for(folder).source.config, 20)
    sequence = engine.prepare("0", request)
    ours = np.stack([engine.kernels.backend.download(engine.runner.model.logits[0]) for _ in engine.run([sequence])])

    def error():
        theirs = model(torch.tensor([sequence.tokens[:-1]])).logits[0, -3:].detach().numpy()
        return np.linalg.norm(ours - theirs) / np.linalg.norm(theirs)

    assert error() < 1e-4
    with model.disable_adapter():
        assert error() > 0.02


@pytest.mark.parametrize(
    ("options", "tensors", "cause"),
    [
        ({"peft_type": "IA3"}, {}, "IA3"),
        ({"use_dora": True}, {}, "use_dora"),
        ({"init_lora_weights": "pissa_niter_4"}, {}, "other base weights"),
        ({"lora_alpha": "much"}, {}, "lora_alpha"),
        ({"alpha_pattern": {"(": 1}}, {}, "alpha_pattern"),
        ({"init_lora_weights": "astra"}, {}, "other base weights"),
        ({}, {HEAD: np.ones(1, np.float32)}, "lm_head has the shape"),
        ({}, {HEAD: np.ones((520, 96), np.float32)}, "resized to 520 tokens"),
        ({}, {HEAD: np.full((515, 96), np.nan, np.float32)}, "lm_head has a NaN"),
        ({}, {HEAD: np.ones((515, 96), np.int8)}, "floating-point"),
        ({}, {HEAD: TABLE, HEAD.replace("weight", "base_layer.weight"): -TABLE}, "two different tables"),
        ({}, {HEAD.replace("weight", "bias"): np.ones(515, np.float32)}, "lm_head.bias"),
        ({}, {HEAD.replace("weight", "lora_embedding_A"): np.ones((4, 96), np.float32)}, "lm_head.lora_embedding_A"),
        ({"modules_to_save": ["norm"]}, {"base_model.model.model.norm.weight": TABLE[0]}, "model.norm.weight"),
        ({"modules_to_save": "lm_head"}, {HEAD: TABLE}, "not a list"),
        ({}, {TOKENS: TABLE[:2]}, "no list in trainable_token_indices"),
        ({"trainable_token_indices": [3, 515]}, {TOKENS: TABLE[:2]}, "have 515"),
        ({"trainable_token_indices": [3, 3]}, {TOKENS: TABLE[:2]}, "repeated"),
        ({"trainable_token_indices": [3]}, {TOKENS: TABLE[:2]}, "one row"),
        ({}, {UP.replace("layers.0", "layers.2"): np.ones((160, 4), np.float32)}, "layers.2"),
        ({}, {UP: np.ones((161, 4), np.float32)}, "160 by 96"),
        ({}, {UP: np.full((160, 4), np.nan, np.float32)}, "not a number"),
        ({}, {UP: np.full((160, 4), -np.inf, np.float16)}, "layers.0.mlp.up_proj has a value"),
        ({}, {UP: np.full((160, 4), 1e5, np.float64)}, "beyond 65504"),
        ({}, {UP: np.ones((160, 9), np.float32), UP.replace("_B", "_A"): np.ones((9, 96), np.float32)}, "rank is 8"),
    ],
)
def test_an_adapter_that_we_cannot_run_is_refused_with_the_cause(checkpoints, tmp_path, options, tensors, cause):
    config = config_for(checkpoints.get()).source.config
    write_adapter(tmp_path, config, 4, 0)
    write_safetensors(tmp_path / WEIGHTS, {name: x.copy() for name, x in open_checkpoint(tmp_path).items()} | tensors)
    (tmp_path / CONFIG).write_text(json.dumps(options))
    with pytest.raises(BatonError, match=cause):
        identify(str(tmp_path), config, 8)


def test_llm_takes_an_adapter_by_folder_or_by_name(checkpoints, tmp_path):
    write_adapter(tmp_path, config_for(checkpoints.get()).source.config, 4, 0, strength=1)
    llm = LLM(checkpoints.get(), device="cpu", num_gpu_blocks_override=128, lora_modules=f"Mine={tmp_path}")
    params = SamplingParams(temperature=0, max_tokens=8)
    plain, by_folder, by_name = (
        llm.generate("Hi", params, False, lora)[0].outputs for lora in (None, tmp_path, "Mine")
    )
    assert plain != by_folder == by_name
    with pytest.raises(BatonError, match=f"has no {CONFIG}"):
        llm.generate("Hi", lora=checkpoints.get())


def test_a_name_on_the_hub_is_pinned_to_its_commit(checkpoints, tmp_path, monkeypatch):
    config, branches = config_for(checkpoints.get()).source.config, {None: "c0", "next": "c1"}
    old, new = (write_adapter(tmp_path / f"c{seed}", config, 4, seed) for seed in range(2))
    monkeypatch.setattr(
        "huggingface_hub.snapshot_download", lambda _, revision, **__: tmp_path / branches.get(revision, revision)
    )
    adapter = identify("team/mine", config, 4)
    assert adapter == Adapter("team/mine@c0", old.digest)
    assert identify("team/mine@next", config, 4) == Adapter("team/mine@c1", new.digest)
    branches[None] = "c1"
    assert read_adapter(adapter.folder, config, 4)[1] == old.digest
