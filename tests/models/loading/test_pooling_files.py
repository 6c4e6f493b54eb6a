"""What a checkpoint declares about pooling is honoured or refused, comes from the hub, and is in the fingerprint."""

import json
import shutil

import huggingface_hub
import pytest
from hub import running_hub
from pooling_models import (
    CHAT_TEMPLATE,
    VLLM_OVERRIDES,
    causal_reranker,
    classifier,
    embedder,
    llm_for,
    modules,
    reranker,
    write_files,
)
from tiny import config_for

from batonserve import BatonError
from batonserve.engine.builder import load_kernels
from batonserve.engine.calibration import quantize_model
from batonserve.engine.open_weights import open_weights

POOLING, MODEL, TRANSFORMER = "1_Pooling/config.json", "config_sentence_transformers.json", "sentence_bert_config.json"


def changed(source, folder, files):
    """Objects are merged into those that are there."""
    shutil.copytree(source, folder)
    for name, document in files.items():
        if isinstance(document, dict) and (folder / name).exists():
            document = json.loads((folder / name).read_text()) | document
        write_files(folder, {name: document})
    return folder


@pytest.mark.parametrize(
    ("model", "files", "cause"),
    [
        (embedder, {"modules.json": modules("Pooling", "Dense", "Normalize")}, "Transformer, Pooling, Dense, Norm"),
        (embedder, {"modules.json": [*modules("Pooling"), {"type": "mine.Normalize"}]}, "mine.Normalize"),
        (embedder, {"modules.json": modules("Pooling")[1:]}, "must begin with a Transformer"),
        (embedder, {"modules.json": [*modules(), {"type": "Pooling", "path": "../x"}]}, "leads out"),
        (embedder, {"modules.json": [1]}, "modules.json is not as"),
        (embedder, {"modules.json": modules("Dropout", "Pooling")}, "Cannot read .*2_Pooling"),
        (embedder, {POOLING: {"pooling_mode_cls_token": True}}, "first token"),
        (embedder, {POOLING: {"pooling_mode": "median"}}, "'median'. Known ones"),
        (embedder, {POOLING: {"include_prompt": "no"}}, "include_prompt"),
        (embedder, {POOLING: {"pooling_mode_lasttoken": "false"}}, "pooling_mode_lasttoken"),
        (embedder, {MODEL: {"default_prompt_name": "other"}}, "default_prompt_name"),
        (embedder, {MODEL: {"truncate_dim": 0}}, "truncate_dim"),
        (embedder, {TRANSFORMER: {"do_lower_case": True}}, "do_lower_case"),
        (embedder, {TRANSFORMER: {"config_args": {"is_causal": False}}}, "config_args"),
        (embedder, {TRANSFORMER: {"processing_kwargs": {"text": {"max_length": 5}}}}, "processing_kwargs has text"),
        (embedder, {"config.json": {"is_causal": False}}, "bidirectional"),
        (embedder, {"config.json": {"use_bidirectional_attention": True}}, "bidirectional"),
        (embedder, {"config.json": {"auto_map": {"AutoModel": "modeling.Mine"}}}, "code of its own"),
        (reranker, {"1_LogitScore/config.json": {"true_token_id": 515}}, "token 515"),
        (reranker, {MODEL: {"activation_fn": "torch.nn.Tanh"}}, "torch.nn.Tanh"),
        (classifier, {"config.json": {"id2label": {"0": "a", "1": "b", "2": "c"}}}, "3 labels"),
        (causal_reranker, {"config.json": {"architectures": ["Qwen3Model"]}}, "--runner pooling"),
        (causal_reranker, {"config.json": {"classifier_from_token": ["no", "perhaps"]}}, "'perhaps'"),
        (causal_reranker, {"config.json": {"classifier_from_token": "yes"}}, "must be like"),
        (causal_reranker, {"config.json": VLLM_OVERRIDES | {"method": "no_post_processing"}}, "one score"),
    ],
)
def test_what_cannot_be_honoured_is_refused_at_the_start(checkpoints, tmp_path, model, files, cause):
    folder = changed(model(checkpoints), tmp_path / "model", files)
    with pytest.raises(BatonError, match=cause):
        config_for(folder)
    assert config_for(folder, runner="generate").source.config.pooling is None


def test_settings_that_do_not_fit_a_pooling_model(checkpoints):
    with pytest.raises(BatonError, match="--speculative-config"):
        config_for(embedder(checkpoints), speculative_config={"method": "ngram"})
    with pytest.raises(BatonError, match="roles 'query' and 'document'"):
        llm_for(reranker(checkpoints), chat_template=CHAT_TEMPLATE)
    with pytest.raises(BatonError, match="needs room for 48"):
        config_for(embedder(checkpoints), max_model_len=33, num_gpu_blocks_override=2)


def test_all_that_decides_a_result_is_in_the_fingerprint(checkpoints, tmp_path):
    changes = [
        (embedder, {}),
        (embedder, {POOLING: {"pooling_mode": "mean"}}),
        (embedder, {POOLING: {"include_prompt": False}}),
        (embedder, {"modules.json": modules("Pooling")}),
        (embedder, {MODEL: {"default_prompt_name": "query"}}),
        (embedder, {MODEL: {"truncate_dim": 8}}),
        (reranker, {}),
        (reranker, {"1_LogitScore/config.json": {"false_token_id": 3}}),
        (reranker, {MODEL: {"activation_fn": "torch.nn.Identity"}}),
    ]
    folders = [changed(model(checkpoints), tmp_path / str(i), files) for i, (model, files) in enumerate(changes)]
    configs = list(map(config_for, folders))
    assert len({config.source.identity["pooling"] for config in configs}) == len(changes)
    respelled = changed(embedder(checkpoints), tmp_path / "new", {POOLING: {"pooling_mode": ["lasttoken"]}})
    assert config_for(respelled).source.identity == configs[0].source.identity
    assert "pooling" not in config_for(checkpoints.get()).source.identity
    with pytest.raises(BatonError, match=r"differs .* in pooling"):
        open_weights(configs[0], load_kernels(configs[0]), str(folders[1]), None)


@pytest.mark.parametrize("model", [embedder, reranker])
def test_the_side_files_come_from_the_hub(checkpoints, tmp_path, monkeypatch, model):
    with running_hub() as hub:
        hub.push(model(checkpoints))
        template = hub.url + "/{repo_id}/resolve/{revision}/{filename}"
        constants = {"ENDPOINT": hub.url, "HUGGINGFACE_CO_URL_TEMPLATE": template, "HF_HUB_OFFLINE": False}
        for name, value in (constants | {"HF_HUB_CACHE": str(tmp_path)}).items():
            monkeypatch.setattr(huggingface_hub.constants, name, value)
        monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", hub.url)
        assert config_for("team/mine").source.identity == config_for(model(checkpoints)).source.identity


def test_a_quantised_copy_pools_as_the_original(checkpoints, tmp_path):
    folder = embedder(checkpoints, "mean_tokens")
    settings = config_for(folder, quantization="wint8").settings
    quantize_model(settings, None, 0, tmp_path / "small", lambda _: None)
    stored, rounded = llm_for(tmp_path / "small"), llm_for(folder, quantization="wint8")
    assert stored.embed("Some text", use_tqdm=False) == rounded.embed("Some text", use_tqdm=False)
