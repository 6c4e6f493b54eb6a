import json
import shutil
from itertools import chain, repeat

import pytest
from tiny import config_for, engine_for, generate, prompt, record

from batonserve import BatonError
from batonserve.models.loading.checkpoint import open_checkpoint, write_safetensors
from batonserve.models.loading.source import find_model


@pytest.fixture
def folder(checkpoints, tmp_path):
    return shutil.copytree(checkpoints.get(), tmp_path / "model")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"architectures": ["GPT2LMHeadModel"]}, "GPT2LMHeadModel.*LlamaForCausalLM, Mistral.*Qwen2.*Qwen3.*Ernie4_5"),
        ({"rope_parameters": {"rope_type": "dynamic"}}, "dynamic.*llama3, yarn"),
        ({"rope_parameters": {"rope_type": "longrope"}}, "lacks 'short_factor'"),
        ({"rope_parameters": {"rope_type": "llama3"}}, "lacks 'low_freq_factor'"),
        ({"rope_parameters": {"rope_type": "linear", "factor": 0}}, "factor must be positive"),
        ({"rms_norm_eps": float("nan")}, "epsilon cannot be nan"),
        ({"hidden_size": "96"}, "hidden_size must be a positive integer"),
        ({"num_key_value_heads": 3}, "3 KV heads"),
        ({"hidden_act": "gelu"}, "gelu"),
        ({"intermediate_size": 100}, r"gate_proj.weight has the shape \(160, 96\)"),
        ({"num_hidden_layers": 3}, "layer_types has 2 entries for 3 layers"),
        ({"num_hidden_layers": 3, "layer_types": None}, "no floating-point tensor model.layers.2"),
    ],
)
def test_a_config_that_we_cannot_run_is_refused_with_the_cause(folder, changes, message):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))
    with pytest.raises(BatonError, match=message):
        engine_for(folder)


@pytest.mark.parametrize("keep", [0, 5, 50, -100])
def test_a_cut_weights_file_is_named(folder, keep):
    shard = min(folder.glob("*.safetensors"))
    shard.write_bytes(shard.read_bytes()[:keep])
    with pytest.raises(BatonError, match=f"{shard.name} is not a whole safetensors file"):
        engine_for(folder)


def test_one_changed_byte_changes_the_fingerprint(checkpoints, folder):
    assert engine_for(folder).fingerprint == engine_for(checkpoints.get()).fingerprint
    shard = max(folder.glob("*.safetensors"))
    data = bytearray(shard.read_bytes())
    data[-4] ^= 1
    shard.write_bytes(data)
    assert engine_for(folder).fingerprint["weights"] != engine_for(checkpoints.get()).fingerprint["weights"]


def test_dummy_weights_need_only_a_config_and_follow_the_seed(folder):
    for path in folder.glob("model*"):
        path.unlink()
    with pytest.raises(BatonError, match="--load-format dummy"):
        engine_for(folder)
    engines = (engine_for(folder, load_format="dummy", seed=seed) for seed in (1, 1, 2))
    first, again, other = (generate(engine, [record(prompt(9))]) for engine in engines)
    assert first == again != other


@pytest.mark.parametrize(
    ("model", "message"), [("./nowhere", "not a folder"), ("qwen3-8b", "--load-format dummy"), ("a/b/c", "hub")]
)
def test_a_model_that_is_not_there(model, message):
    with pytest.raises(BatonError, match=message):
        config_for(model)


def test_the_weights_are_of_the_config_s_commit_though_the_branch_moves(folder, tmp_path, monkeypatch):
    old, new = (shutil.copytree(folder, tmp_path / commit) for commit in ("c0", "c1"))
    branch = chain([old], repeat(new))
    monkeypatch.setattr("huggingface_hub.file_exists", lambda *_, **__: True)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda _, file, **__: next(branch) / file)
    monkeypatch.setattr(
        "huggingface_hub.snapshot_download", lambda _, revision, **__: tmp_path / revision if revision else next(branch)
    )
    assert find_model("team/mine", dummy=False).folder == old


def test_another_package_adds_an_architecture(checkpoints, folder, tmp_path, monkeypatch):
    (package := tmp_path / "acme-1.dist-info").mkdir()
    (package / "METADATA").write_text("Name: acme\nVersion: 1\n")
    (package / "entry_points.txt").write_text("[batonserve.architectures]\nAcme = acme:ACME\nBroken = acme:MISSING\n")
    (tmp_path / "acme.py").write_text(
        "from batonserve.models.architectures import Architecture\n"
        "ACME = Architecture(lambda raw: {'qk_norm': raw['normed']}, {'normed': True}, {'.ffn.': '.mlp.'})"
    )
    monkeypatch.syspath_prepend(tmp_path)
    for file in folder.glob("model*"):
        file.unlink()
    arrays = open_checkpoint(checkpoints.get())
    write_safetensors(folder / "model.safetensors", {name.replace(".mlp.", ".ffn."): x for name, x in arrays.items()})

    def answer(architecture):
        config = json.loads((folder / "config.json").read_text()) | {"architectures": [architecture]}
        (folder / "config.json").write_text(json.dumps(config))
        return generate(engine_for(folder), [record(prompt(9))])

    assert answer("Acme") == generate(engine_for(checkpoints.get()), [record(prompt(9))])
    for name, cause in (("Broken", "from acme:MISSING"), ("Other", "Known ones.*Acme")):
        with pytest.raises(BatonError, match=cause):
            answer(name)
