"""The decoders of the models that see, with their images, against transformers."""

import json
import os
import re
import shutil

import numpy as np
import pytest
import torch
import transformers
import vision_models
from input_cases import PICTURES, case_of
from rig import BACKEND, HAS_GPU
from served import Served, eventually
from tiny import alone, config_for, engine_for, generate, rewritten

from batonserve import LLM, BatonError
from batonserve.engine.builder import build_engine
from batonserve.kernels.backend import backend_class
from batonserve.kernels.gpu.kernel_set import TritonKernels
from batonserve.kernels.tensor import NUMPY_TYPES, convert
from batonserve.models.loading.checkpoint import open_checkpoint
from batonserve.models.loading.config_reader import parse_config, read_raw_config
from batonserve.models.loading.source import find_model


def their_inputs(folder, tokens, pictures):
    config, ids = transformers.AutoConfig.from_pretrained(folder), torch.tensor([tokens])
    inputs = vision_models.their_pixels(folder, pictures) | {"input_ids": ids}
    is_image = (ids == config.image_token_id).int()
    if config.model_type != "idefics3":
        inputs["token_type_ids" if config.model_type == "gemma3" else "mm_token_type_ids"] = is_image
    if "ernie" in config.model_type:
        marked = torch.tensor([config.image_token_id, config.image_start_token_id, config.image_end_token_id])
        inputs["moe_mm_token_type_ids"] = torch.isin(ids, marked).int()
    return inputs


def oracle(folder):
    return transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)


def error_against_transformers(case, folder, engine, pictures, **options):
    """The relative error of the logits of a prompt, and of the steps after it."""
    request = case.chat(pictures, temperature=0, bad_words_token_ids=list(range(500, 515)), **options)
    sequence = engine.prepare("0", request)
    ours = [engine.kernels.backend.download(engine.runner.model.logits[0]) for _ in engine.run([sequence])]
    with torch.no_grad():
        theirs = oracle(folder)(**their_inputs(folder, sequence.tokens[:-1], pictures)).logits[0, -len(ours) :].numpy()
    return np.linalg.norm(convert(np.stack(ours), "float32") - theirs) / np.linalg.norm(theirs)


@pytest.mark.parametrize("kind", vision_models.kinds())
def test_logits_of_a_prompt_with_two_images_and_of_the_steps_after(checkpoints, kind):
    case = case_of(checkpoints, kind)
    engine = engine_for(case.folder, max_num_batched_tokens=13)
    assert error_against_transformers(case, case.folder, engine, PICTURES[::-2]) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("kind", [kind for kind in vision_models.MODELS if kind.startswith(("qwen", "gemma"))])
def test_logits_on_the_triton_kernels(checkpoints, kind, monkeypatch):
    monkeypatch.setattr("batonserve.models.vision.transformer.Transformer.warm_up", lambda _: None)
    case, device = case_of(checkpoints, kind), "cuda" if HAS_GPU else "cpu"
    engine_config = config_for(case.folder, device=device, dtype="float32")
    kernels = TritonKernels(backend_class(BACKEND)(device), engine_config.dimensions)
    engine = build_engine(engine_config, kernels, pipelined=False)
    picture = vision_models.picture(0, 24, 16)
    options = {"max_tokens": 1, "truncate_prompt_tokens": len(case.chat([picture]).tokens) - 24}
    assert error_against_transformers(case, case.folder, engine, [picture], **options) < 1e-4


@pytest.mark.gpu
@pytest.mark.parametrize("kind", vision_models.MODELS)
def test_logits_on_a_gpu(checkpoints, kind):
    case = case_of(checkpoints, kind)
    engine = engine_for(case.folder, False, device="cuda", dtype="float32", max_num_batched_tokens=13)
    assert error_against_transformers(case, case.folder, engine, PICTURES[::-2]) < 1e-3


def test_gemmas_window_counts_back_from_each_token_of_an_image(checkpoints):
    folder = vision_models.gemma3(checkpoints.root, window=7)
    assert error_against_transformers(case_of(checkpoints, "gemma3"), folder, engine_for(folder), PICTURES[:1]) < 1e-4


@pytest.mark.parametrize(
    ("kind", "tower", "others"),
    [
        ("gemma3", "vision_tower.vision_model.", {}),
        ("gemma3", "model.vision_tower.vision_model.", {"multi_modal": "model.multi_modal"}),
        ("gemma3", "model.vision_tower.", {"multi_modal": "model.multi_modal"}),
        ("qwen3-vl", "visual.", {"model.language_model.": "model."}),
    ],
)
def test_a_tower_loads_under_each_of_its_names(checkpoints, tmp_path, kind, tower, others):
    case = case_of(checkpoints, kind)
    arrays = open_checkpoint(case.folder)
    for old, new in ({r"(model\.)?(visual|vision_tower)\.(vision_model\.)?": tower} | others).items():
        arrays = {re.sub(f"^{old}", new, name): array for name, array in arrays.items()}
    assert (
        alone(engine_for(rewritten(case.folder, tmp_path / "renamed", arrays)), case.records[:1]) == case.expected[:1]
    )


def test_qwens_stacked_experts_load_either_way_round(checkpoints, tmp_path):
    case = case_of(checkpoints, "qwen3-vl-moe")
    usual = {name: tensor.numpy() for name, tensor in oracle(case.folder).state_dict().items()}
    published = {name: array.swapaxes(1, 2) if ".experts." in name else array for name, array in usual.items()}
    assert published["model.language_model.layers.0.mlp.experts.down_proj"].shape == (5, 48, 96)
    for name, arrays in {"usual": usual, "published": published}.items():
        assert alone(engine_for(rewritten(case.folder, tmp_path / name, arrays)), case.records[:1]) == case.expected[:1]


def test_gemma_has_the_end_tokens_of_both_its_configs(tmp_path_factory):
    raw = read_raw_config(vision_models.gemma3(tmp_path_factory.getbasetemp()))
    raw |= {"eos_token_id": [1, 106], "text_config": raw["text_config"] | {"eos_token_id": 2}}
    assert parse_config(raw, {}).eos_tokens == (1, 2, 106)
    assert parse_config(raw | {"vision_config": None}, {}).vision is None


def test_qwens_fp8_stacks_are_turned_with_their_scales_beside_a_plain_tower(checkpoints, tmp_path):
    """With two bands of rows in gate and up, and one in down."""
    experts = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
    source = vision_models.qwen("Qwen3VLMoe", experts, {}, tmp_path)
    arrays = {name: tensor.numpy() for name, tensor in oracle(source).state_dict().items()}
    random, stacks = np.random.default_rng(0), {}
    for name in [name for name in arrays if ".experts." in name]:
        count, outputs, _ = arrays[name].shape
        scales = 2.0 ** random.integers(-9, -6, (count, -(-outputs // 128), 1))
        steps = scales.repeat(128, 1)[:, :outputs]
        codes = torch.tensor(arrays[name] / steps).to(torch.float8_e4m3fn)
        arrays[name] = (codes.float().numpy() * steps).astype(np.float32)
        stacks[name] = codes.view(torch.uint8).numpy().view(NUMPY_TYPES["float8"]).swapaxes(1, 2)
        stacks[f"{name}_scale_inv"] = scales.astype(np.float32).swapaxes(1, 2)
    fp8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    engine = engine_for(rewritten(source, tmp_path / "fp8", arrays | stacks, quantization_config=fp8))
    plain = rewritten(source, tmp_path / "plain", arrays)
    error = error_against_transformers(case_of(checkpoints, "qwen3-vl-moe"), plain, engine, PICTURES[:1])
    assert error < 0.05  # activations are rounded to FP8 too


@pytest.mark.parametrize("kind", vision_models.kinds(quick=["qwen3-vl", "gemma3"]))
def test_language_model_only_needs_no_tower_and_changes_no_text(checkpoints, tmp_path, kind):
    case = case_of(checkpoints, kind)
    of_tower = re.compile("visual|vision_(model|tower)|multi_modal|connector|resampler")
    arrays = {name: array for name, array in open_checkpoint(case.folder).items() if not of_tower.search(name)}
    folder = rewritten(case.folder, tmp_path / "blind", arrays)
    engine = engine_for(folder, max_images=0)
    assert not case.records[3].images and generate(engine, case.records[3:4]) == case.expected[3:4]
    assert engine.input_manager is None and engine.kernels.dimensions.max_rows == 256
    with pytest.raises(BatonError, match="has no floating-point tensor"):
        engine_for(folder)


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
