"""One ERNIE model, rewritten by hand in each layout, loads as the same model."""

import json
import os
import pickle
import shutil

import numpy as np
import pytest
import safetensors.numpy
import transformers
from tiny import MIXTURES, config_for, engine_for, generate, prompt, record

from batonserve import BatonError
from batonserve.models.loading.checkpoint import open_checkpoint
from batonserve.router.text.preprocessor import Preprocessor

PUBLISHED = {"architectures": ["Ernie4_5_ForCausalLM"]}
NATIVE = {"paddleformers_version": "1.2.0"}
SQUARE = {"hidden_size": 256, "intermediate_size": 256, "num_key_value_heads": 4, "vocab_size": 256}


@pytest.fixture
def rewrite(checkpoints, tmp_path):
    def write(config, groups=None, prefix="model.", turn_head=True, pickled=False, original=None, **sizes):
        """With `groups`, QKV and the MLP's inputs are fused, QKV in that many runs."""
        original = original or checkpoints.get("Ernie4_5", use_bias=True, tie_word_embeddings=False, **sizes)
        arrays = open_checkpoint(original)
        for name in list(arrays) if groups else ():
            if "q_proj" in name:
                runs = [np.split(arrays.pop(name.replace("q_proj", f"{part}_proj")), groups) for part in "qkv"]
                arrays[name.replace("q_", "qkv_")] = np.concatenate([x for run in zip(*runs, strict=True) for x in run])
            elif "gate_proj" in name:
                halves = [arrays.pop(name.replace("gate", part)) for part in ("gate", "up")]
                arrays[name.replace("gate", "up_gate")] = np.concatenate(halves)
        turning = ("_proj.weight", "gate.weight", *["lm_head.weight"] * turn_head)
        arrays = {
            name.replace("model.", prefix): (x.T if name.endswith(turning) else x).copy() for name, x in arrays.items()
        }
        if pickled:
            (tmp_path / "model_state.pdparams").write_bytes(pickle.dumps(arrays | {"names": {}}, protocol=4))
        else:
            safetensors.numpy.save_file(arrays, tmp_path / "model.safetensors")
        raw = json.loads((original / "config.json").read_text())
        del raw["transformers_version"]
        (tmp_path / "config.json").write_text(json.dumps(raw | config))
        return original, tmp_path

    return write


def assert_same(original, rewritten, **settings):
    engines = engine_for(original), engine_for(rewritten, **settings)
    assert engines[0].fingerprint == engines[1].fingerprint
    first, second = (generate(engine, [record([token % 256 for token in prompt(30)], seed=1)]) for engine in engines)
    assert first == second


@pytest.mark.parametrize(
    "layout",
    [
        {"config": PUBLISHED},
        {"config": PUBLISHED, "groups": 1},
        {"config": {}, "groups": 1, "prefix": "ernie."},
        {"config": {}, "prefix": "ernie.", **SQUARE},
        {"config": NATIVE, "groups": 2, "turn_head": False},
        {"config": NATIVE, "groups": 4, "turn_head": False, "pickled": True, **SQUARE},
        {"config": {}, "groups": 1, "num_key_value_heads": 1},
    ],
    ids=["paddle apart", "paddle fused", "ernie prefix", "square", "native", "native square pdparams", "one KV head"],
)
def test_a_layout_that_can_be_told(rewrite, layout):
    assert_same(*rewrite(**layout))


@pytest.mark.parametrize(
    ("layout", "setting"),
    [
        ({"config": {}, "groups": 2}, "paddleformers"),
        ({"config": PUBLISHED | NATIVE, "groups": 1}, "paddle"),
        ({"config": PUBLISHED, **SQUARE}, "paddle"),
    ],
)
def test_a_layout_that_cannot_be_told_needs_the_setting(rewrite, layout, setting):
    original, rewritten = rewrite(**layout)
    with pytest.raises(BatonError, match="Set --checkpoint-layout"):
        engine_for(rewritten)
    assert_same(original, rewritten, checkpoint_layout=setting)


@pytest.mark.parametrize(
    ("config", "groups", "prefix"), [({}, None, "model."), ({}, 1, "ernie."), ({}, 1, "model."), (NATIVE, 2, "model.")]
)
def test_ernies_experts_in_paddles_layouts(rewrite, checkpoints, config, groups, prefix):
    assert_same(*rewrite(config, groups, prefix, original=checkpoints.mixture(moe_intermediate_size=48)))


@pytest.mark.parametrize("name", MIXTURES)
def test_experts_that_are_stored_as_one_tensor(checkpoints, tmp_path, name):
    model = transformers.AutoModelForCausalLM.from_pretrained(checkpoints.mixture(name))
    model.save_pretrained(tmp_path, save_original_format=False)
    assert_same(checkpoints.mixture(name), tmp_path)


def test_a_pickle_that_names_a_function_is_refused(rewrite):
    _, folder = rewrite(NATIVE, pickled=True)
    (folder / "model_state.pdparams").write_bytes(pickle.dumps({"weight": os.getcwd}))
    with pytest.raises(BatonError, match="getcwd, which is not an array"):
        engine_for(folder)


def test_files_that_need_paddleformers_say_so(checkpoints, tmp_path):
    folder = shutil.copytree(checkpoints.get("Ernie4_5"), tmp_path / "model")
    (folder / "tokenizer.json").rename(folder / "tokenizer.model")
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "Ernie4_5_Tokenizer"}')
    with pytest.raises(BatonError, match=r"SentencePiece.*'paddleformers'"):
        Preprocessor(config_for(folder))
    (folder / "config.json").write_text('{"model_type": "ernie4_5", "vocab_size": 5}')
    with pytest.raises(BatonError, match=r"leaves hidden_size.*'paddleformers'"):
        config_for(folder)
