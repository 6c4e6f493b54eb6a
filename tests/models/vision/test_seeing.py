"""The decoders of the models that see, with their images, against transformers."""

import json
import os
import shutil

import numpy as np
import pytest
import torch
import transformers
import vision_models
from input_cases import PICTURES, case_of
from rig import BACKEND
from served import Served, eventually
from tiny import alone, engine_for

from batonserve import LLM
from batonserve.models.loading.source import find_model


def their_inputs(folder, tokens, pictures):
    config, ids = transformers.AutoConfig.from_pretrained(folder), torch.tensor([tokens])
    inputs = vision_models.their_pixels(folder, pictures) | {"input_ids": ids}
    if "ernie" in config.model_type:
        marked = torch.tensor([config.image_token_id, config.image_start_token_id, config.image_end_token_id])
        inputs["mm_token_type_ids"] = (ids == config.image_token_id).int()
        inputs["moe_mm_token_type_ids"] = torch.isin(ids, marked).int()
    return {name: value for name, value in inputs.items() if name not in ("rows", "cols")}


def oracle(folder):
    return transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)


@pytest.mark.parametrize("kind", ["smolvlm", "ernie-vl"])
def test_logits_of_a_prompt_with_two_images_and_of_the_steps_after(checkpoints, kind):
    case, pictures = case_of(checkpoints, kind), PICTURES[::-2]
    request = case.chat(pictures, temperature=0, bad_words_token_ids=list(range(500, 515)))
    engine = engine_for(case.folder, max_num_batched_tokens=13)
    sequence = engine.prepare("0", request)
    ours = [engine.kernels.backend.download(engine.runner.model.logits[0]) for _ in engine.run([sequence])]
    with torch.no_grad():
        theirs = (
            oracle(case.folder)(**their_inputs(case.folder, sequence.tokens[:-1], pictures)).logits[0, -16:].numpy()
        )
    assert np.linalg.norm(np.stack(ours) - theirs) < 1e-4 * np.linalg.norm(theirs)


def test_ernie_under_transformers_own_names_is_the_same_model(checkpoints, tmp_path):
    case = case_of(checkpoints, "ernie-vl")
    folder = shutil.copytree(case.folder, tmp_path / "model", ignore=shutil.ignore_patterns("model*"))
    oracle(case.folder).save_pretrained(folder, save_original_format=False)
    assert b"vision_moe" in (folder / "model.safetensors").read_bytes()
    assert b"weight_1" in (case.folder / "model.safetensors").read_bytes()
    assert alone(engine_for(folder), case.records[:1]) == case.expected[:1]


def test_llm_takes_images_in_a_chat(checkpoints):
    case, parts = (
        case_of(checkpoints, "smolvlm"),
        [vision_models.image_part(PICTURES[0]), {"type": "text", "text": "And?"}],
    )
    messages = [{"role": "user", "content": [{"type": "text", "text": "Look at all of these."}, *parts]}]
    llm = LLM(case.folder, device="cpu", backend=BACKEND, num_gpu_blocks_override=128)
    (result,) = llm.chat(messages, case.records[0].params, use_tqdm=False)
    assert result.outputs[0].token_ids == [token for token, *_ in case.expected[0]]


@pytest.mark.slow
def test_smolvlm_gives_transformers_greedy_tokens_through_the_split(tmp_path):
    """On two tiles and the whole, since a full image has seventeen."""
    folder = shutil.copytree(
        find_model("HuggingFaceTB/SmolVLM-256M-Instruct", False).folder, tmp_path / "model", copy_function=os.symlink
    )
    options = json.loads((file := folder / "preprocessor_config.json").read_text()) | {"size": {"longest_edge": 1024}}
    file.unlink()
    file.write_text(json.dumps(options))
    picture = vision_models.picture(0, 640, 300)
    messages = [
        {
            "role": "user",
            "content": [vision_models.image_part(picture), {"type": "text", "text": "Describe the colours."}],
        }
    ]
    with Served(folder, "--device", "cpu", "--cpu-threads", 1, "--max-model-len", 512) as served:
        reply = served.chat(messages, temperature=0, max_tokens=20, return_token_ids=True).choices[0]
        assert eventually(lambda: served.total("kv_bytes_received", "decode"))
    asked = reply.prompt_token_ids
    theirs = oracle(folder).generate(**their_inputs(folder, asked, [picture]), max_new_tokens=20, do_sample=False)
    assert reply.token_ids == theirs[0, len(asked) :].tolist() and len(reply.token_ids) > 5
