"""Which of a folder's or a repository's files hold the model."""

import json

import numpy as np
import pytest
from codes import publish
from tiny import engine_for, generate, prompt, record, rewritten

from batonserve import BatonError
from batonserve.models.loading import checkpoint
from batonserve.models.loading.checkpoint import open_checkpoint, write_safetensors

SHARDS = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]
GPTQ = "gptq_model-4bit-32g.safetensors"
INDEX = "model.safetensors.index.json"


@pytest.mark.parametrize(
    ("others", "indexes", "chosen"),
    [
        (["pytorch_model.bin", "onnx/model.safetensors", f"._{GPTQ}"], {}, [GPTQ]),
        ([], {INDEX: SHARDS}, [GPTQ]),
        (["spare.safetensors"], {f"{GPTQ}.index.json": ["a.safetensors"]}, ["a.safetensors"]),
        (["consolidated.safetensors"], {INDEX: SHARDS}, SHARDS),
        (["consolidated.safetensors"], {}, SHARDS),
        (["c.safetensors"], {INDEX: SHARDS, "consolidated.safetensors.index.json": ["c.safetensors"]}, SHARDS),
        (["model.fp16.safetensors", *SHARDS], {INDEX: SHARDS}, ["model.safetensors"]),
        ([], {INDEX: ["model.safetensors", "mtp.safetensors"]}, ["model.safetensors", "mtp.safetensors"]),
        (["adapter_model.safetensors"], {}, ["weights.safetensors"]),
        ([], {}, ["consolidated.safetensors"]),
        (["model_state.pdparams"], {}, SHARDS),
        (["optimizer.pdopt"], {}, ["model_state.pdparams"]),
    ],
)
def test_the_choice_needs_only_names_and_indexes(tmp_path, others, indexes, chosen):
    for name, files in indexes.items():
        (tmp_path / name).write_text(json.dumps({"weight_map": dict(enumerate(files))}))
    for names in ([*others, *indexes, *chosen], [*indexes, *chosen]):  # on the hub, and once downloaded
        assert checkpoint.weight_files(["config.json", *names], tmp_path) == chosen


@pytest.mark.parametrize(
    ("config", "file", "beside"),
    [
        ({"quant_method": "gptq", "desc_act": True}, "quantize_config.json", {"bits": 4, "group_size": 32}),
        ({"quant_method": "awq"}, "quant_config.json", {"w_bit": 4, "q_group_size": 32, "version": "GEMM"}),
    ],
)
def test_a_folder_as_autogptq_or_autoawq_saved_it(checkpoints, tmp_path, config, file, beside):
    packed, _ = publish(checkpoints.get(), tmp_path, config | {"bits": 4, "group_size": 32})
    folder = rewritten(packed, tmp_path / "model", quantization_config=None)
    (folder / "model.safetensors").rename(folder / GPTQ)
    (folder / file).write_text(json.dumps(beside))
    (folder / "consolidated.safetensors").write_text("Not to be read.")
    ours, expected = (generate(engine_for(each), [record(prompt(9))]) for each in (folder, packed))
    assert ours == expected


def test_a_repository_s_files_are_chosen_at_its_commit_or_from_the_disk(tmp_path, monkeypatch):
    listings = {("team/mine", tmp_path.name): ["consolidated.safetensors", "gptq[4].safetensors"]}
    monkeypatch.setattr("huggingface_hub.list_repo_files", lambda name, revision: listings[name, revision])
    assert checkpoint.hub_weight_patterns("team/mine", tmp_path) == ["gptq[[]4].safetensors"]
    listings.clear()  # the hub no longer answers
    (tmp_path / GPTQ).touch()
    assert checkpoint.hub_weight_patterns("team/mine", tmp_path) == [GPTQ]


def test_an_order_of_inputs_in_another_type_is_not_ignored(checkpoints, tmp_path):
    config = {"quant_method": "gptq", "bits": 4, "group_size": 32, "desc_act": True}
    packed, _ = publish(checkpoints.get(), tmp_path, config)
    arrays = {name: x.astype(np.int64) if name.endswith("g_idx") else x for name, x in open_checkpoint(packed).items()}
    with pytest.raises(BatonError, match="g_idx must be of int32"):
        engine_for(rewritten(packed, tmp_path / "model", arrays))


def test_two_checkpoints_in_one_folder_are_not_mixed(checkpoints, tmp_path):
    for seed in (0, 1):
        write_safetensors(tmp_path / f"step-{seed}.safetensors", open_checkpoint(checkpoints.get(seed=seed)))
    with pytest.raises(BatonError, match=r"step-0\.safetensors and step-1\.safetensors have different values"):
        open_checkpoint(tmp_path)
