"""However the embedding and the head are stored, the model is the one that transformers loads."""

import numpy as np
import pytest
from codes import publish
from gguf_files import convert, write
from rig import BACKEND, HAS_GPU
from tiny import config_for, engine_for, error_against_transformers, generate, prompt, record, rewritten

from batonserve import BatonError
from batonserve.engine.builder import build_engine
from batonserve.engine.calibration import quantize_model
from batonserve.kernels.backend import backend_class
from batonserve.kernels.gpu.kernel_set import TritonKernels
from batonserve.models.loading.checkpoint import open_checkpoint

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
TIED_WAYS = ("only the embedding", "only the head", "both equal", "both equal in two types")
WAYS = (*TIED_WAYS, "both different")


def stored(way, source, folder, tied=True):
    """`source` has two different tables."""
    arrays = open_checkpoint(source)
    head = arrays.pop(HEAD)
    table = arrays.pop(EMBEDDING).astype(np.float16).astype(np.float32)
    tables = {
        "only the embedding": {EMBEDDING: table},
        "only the head": {HEAD: table},
        "both equal": {EMBEDDING: table, HEAD: table},
        "both equal in two types": {EMBEDDING: table, HEAD: table.astype(np.float16)},
        "both different": {EMBEDDING: table, HEAD: head},
    }
    return rewritten(source, folder, arrays | tables[way], tie_word_embeddings=tied)


def answer(engine):
    return generate(engine, [record(prompt(9), 3)])


@pytest.mark.parametrize("way", WAYS)
def test_logits_are_transformers(checkpoints, tmp_path, way):
    folder = stored(way, checkpoints.get(), tmp_path / "model")
    assert error_against_transformers(folder, engine_for(folder), 20) < 1e-4


def test_one_table_is_one_model_and_is_in_memory_once(checkpoints, tmp_path):
    engines = [engine_for(stored(way, checkpoints.get(), tmp_path / way)) for way in TIED_WAYS]
    for engine in engines:
        assert engine.fingerprint == engines[0].fingerprint
        assert engine.runner.model._parameters.unembedding is engine.runner.model._parameters.embedding


def test_an_untied_config_without_a_head_is_refused(checkpoints, tmp_path):
    """transformers would draw a random one."""
    with pytest.raises(BatonError, match=r"no lm_head\.weight.*tie_word_embeddings"):
        engine_for(stored("only the embedding", checkpoints.get(), tmp_path / "model", tied=False))


@pytest.mark.parametrize("way", WAYS[1:])
def test_quantised_while_loading_beforehand_or_by_others(checkpoints, tmp_path, way):
    def answers(folder, scratch):
        settings = config_for(folder).settings.model_copy(update={"quantization": "wint8"})
        quantize_model(settings, None, 0, scratch / "ours", print)
        theirs, _ = publish(folder, scratch, {"quant_method": "gptq", "bits": 4, "group_size": 32})
        engines = engine_for(folder, quantization="wint8"), engine_for(scratch / "ours"), engine_for(theirs)
        return [answer(engine) for engine in engines]

    plain_way = "only the embedding" if way in TIED_WAYS else way
    plain = stored(plain_way, checkpoints.get(), tmp_path / "plain", tied=way in TIED_WAYS)
    assert answers(stored(way, checkpoints.get(), tmp_path / "model"), tmp_path / "a") == answers(plain, tmp_path / "b")


@pytest.mark.parametrize("way", WAYS[1:])
def test_in_paddles_layout(checkpoints, tmp_path, way):
    folder = stored(way, checkpoints.get("Ernie4_5", tie_word_embeddings=False), tmp_path / "torch")
    turned = {
        name.replace("model.", "ernie."): array.T if name.endswith(("_proj.weight", HEAD)) else array
        for name, array in open_checkpoint(folder).items()
    }
    engine = engine_for(rewritten(folder, tmp_path / "paddle", turned))
    assert error_against_transformers(folder, engine, 20) < 1e-4


def test_a_gguf_file_s_own_head_is_used_in_a_family_that_is_usually_tied(checkpoints, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    folder = checkpoints.get("Ernie4_5", tie_word_embeddings=False)
    (file,) = write(tmp_path / "model.gguf", *convert(folder))
    assert error_against_transformers(folder, engine_for(file), 20) < 1e-4


@pytest.mark.parametrize(
    ("old", "new"),
    [*(("both different", way) for way in TIED_WAYS[:3]), *(("both equal", way) for way in TIED_WAYS[:2])],
)
def test_new_weights_that_are_stored_another_way(checkpoints, tmp_path, old, new):
    first = stored(old, checkpoints.get(), tmp_path / "old")
    second = stored(new, checkpoints.get(seed=1), tmp_path / "new")
    engine = engine_for(first, enable_prefix_caching=False)
    for folder in (second, first):
        engine.rank.check(str(folder))
        engine.rank.load(str(folder))
        fresh = engine_for(folder)
        assert answer(engine) == answer(fresh) and engine.rank.fingerprint() == fresh.fingerprint


def test_one_table_overwrites_two_in_place(checkpoints, tmp_path):
    device = "cuda" if HAS_GPU else "cpu"
    source = checkpoints.get(num_hidden_layers=1, num_attention_heads=4, head_dim=16)
    engine_config = config_for(
        stored("both different", source, tmp_path / "old"), device=device, dtype="float32", block_size=16
    )
    engine = build_engine(
        engine_config, TritonKernels(backend_class(BACKEND)(device), engine_config.dimensions), pipelined=False
    )
    head = engine.runner.model._parameters.unembedding.data
    engine.rank.load(str(stored("only the head", source, tmp_path / "new")))
    assert engine.runner.model._parameters.unembedding.data.address == head.address
    assert np.array_equal(engine.kernels.backend.download(head), open_checkpoint(tmp_path / "new")[HEAD])


@pytest.mark.parametrize(
    ("old", "new", "settings", "message"),
    [
        ("both equal", "both different", {}, "has one table for both"),
        ("both different", "both different", {"load_format": "dummy"}, "has one table for both"),
        ("both different", "both equal", {"quantization": "wint8"}, "a quantised one of its own"),
    ],
)
def test_new_weights_that_do_not_fit_the_served_tables_are_refused(checkpoints, tmp_path, old, new, settings, message):
    engine = engine_for(stored(old, checkpoints.get(), tmp_path / "old"), **settings)
    with pytest.raises(BatonError, match=message):
        engine.rank.check(str(stored(new, checkpoints.get(), tmp_path / "new")))
