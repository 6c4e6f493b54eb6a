"""Which model a name means: its revision on the hub, and its fingerprint."""

import json
import shutil

import huggingface_hub
import pytest
from gguf_files import convert, write
from hub import running_hub
from tiny import config_for

from batonserve import LLM, BatonError
from batonserve.engine.builder import open_model
from batonserve.models.identity import config_identity
from batonserve.models.loading.checkpoint import open_checkpoint
from batonserve.models.loading.config_reader import parse_config
from batonserve.models.loading.digest import digest
from batonserve.models.loading.source import find_model

YARN = {"rope_type": "yarn", "factor": 4.0, "beta_fast": 16, "original_max_position_embeddings": 512}


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with running_hub() as hub:
        constants = huggingface_hub.constants
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", hub.url + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", hub.url)
        yield hub


def digest_of(engine_config):
    return open_model(engine_config).weights.digest


def test_a_model_that_an_older_hub_client_downloaded_loads_offline(hub, checkpoints, tmp_path, monkeypatch):
    hub.push(checkpoints.get())
    online = digest_of(config_for("team/mine"))
    for listings in (tmp_path / "cache").glob("*/trees"):
        shutil.rmtree(listings)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert digest_of(config_for("team/mine")) == online


def test_a_revision_is_a_branch_a_tag_or_a_commit(hub, checkpoints):
    old, new = checkpoints.get(), checkpoints.get(seed=1)
    commit = hub.push(old, "v1")
    hub.push(new)
    for revision, folder in {None: new, "main": new, "v1": old, commit: old}.items():
        assert digest_of(config_for("team/mine", revision=revision)) == digest_of(config_for(folder))
    offline = LLM("team/mine", revision="v1", device="cpu", cpu_threads=1, num_gpu_blocks_override=256)
    assert offline._engine.fingerprint["weights"] == digest_of(config_for(old)) != digest_of(config_for(new))
    with pytest.raises(BatonError, match="revision v2"):
        config_for("team/mine", revision="v2")


def test_a_model_and_its_draft_stay_at_their_commits_on_a_node_that_has_neither(hub, checkpoints, tmp_path):
    old, new = checkpoints.get(), checkpoints.get(seed=1)
    hub.push(old)
    hub.push(new, "small")
    engine_config = config_for("team/mine", speculative_config={"method": "draft", "model": "team/draft@small"})
    hub.push(new)
    hub.push(old, "small")
    shutil.rmtree(tmp_path / "cache")
    model = open_model(engine_config)
    assert (model.weights.digest, model.draft.weights.digest) == (
        digest_of(config_for(old)),
        digest_of(config_for(new)),
    )


def test_everything_is_downloaded_to_the_download_dir_and_found_there_offline(hub, checkpoints, tmp_path, monkeypatch):
    hub.push(checkpoints.get())
    write(tmp_path / "gguf/m-F32.gguf", *convert(checkpoints.get("Llama")))
    hub.push(tmp_path / "gguf", "gguf")
    settings = {"download_dir": tmp_path / "mine", "tokenizer": "team/words", "generation_config": "team/defaults"}
    engine_config = config_for("team/mine", speculative_config={"model": "team/draft"}, **settings)
    shutil.rmtree(tmp_path / "mine/models--team--mine")
    online = digest_of(engine_config)
    digest_of(config_for("team/one:F32", revision="gguf", download_dir=tmp_path / "mine"))
    kept = {folder.name.removeprefix("models--team--") for folder in (tmp_path / "mine").glob("models--*")}
    assert kept == {"mine", "draft", "words", "defaults", "one"} and not list(tmp_path.glob("cache/models--*"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert digest_of(engine_config) == online


def test_a_tokenizer_has_a_revision_of_its_own_and_brings_no_weights(hub, checkpoints, tmp_path):
    old, new = hub.push(checkpoints.get(), "v1"), hub.push(checkpoints.chatty())

    def commit(**settings):
        return config_for("team/mine", **settings).source.tokenizer_folder.name

    assert commit(tokenizer="team/words", revision="v1") == commit(revision="v1", tokenizer_revision="main") == new
    assert (
        commit(tokenizer="team/mine", revision="v1") == commit(tokenizer="team/words", tokenizer_revision="v1") == old
    )
    assert not list(tmp_path.glob("cache/models--team--words/**/*.safetensors"))


def test_a_mistake_in_the_settings_is_found_before_the_weights_are_downloaded(hub, checkpoints, tmp_path):
    hub.push(checkpoints.get())
    with pytest.raises(BatonError, match="--quantization awq is for a checkpoint in that format"):
        config_for("team/mine", quantization="awq_marlin")
    assert not list(tmp_path.glob("cache/**/*.safetensors"))
    config_for("team/mine")
    assert list(tmp_path.glob("cache/**/*.safetensors"))


@pytest.mark.parametrize("name", ["team/mine", "team/mine-GGUF", "team/mine:F32"])
def test_a_gguf_model_has_revisions_too(hub, checkpoints, tmp_path, name):
    digests = {}
    for seed, ref in enumerate(("v1", "main")):
        model = convert(checkpoints.get("Llama", seed=seed))
        first, *_ = write(tmp_path / ref / "F32/m-F32.gguf", *model, split_max_tensors=15)
        digests[ref] = digest(open_checkpoint(find_model(str(first), dummy=False).folder))
        hub.push(tmp_path / ref, ref)
    source = find_model(name, dummy=False, revision="v1")
    assert source.commit == hub.refs["v1"]
    hub.refs["v1"] = hub.refs["main"]
    shutil.rmtree(tmp_path / "cache")
    assert digest(open_checkpoint(source.fetch_weights())) == digests["v1"] != digests["main"]


def test_a_revision_of_what_is_not_on_the_hub_is_refused(checkpoints):
    for model in (checkpoints.get(), "toy"):
        with pytest.raises(BatonError, match="--revision is for a model on the Hugging Face hub"):
            config_for(model, revision="main", load_format="dummy")


@pytest.fixture
def identity(checkpoints):
    raw = json.loads((checkpoints.get() / "config.json").read_text())
    return lambda rope, **changes: config_identity(parse_config(raw | {"rope_scaling": rope} | changes, {}))


@pytest.mark.parametrize(
    "rope",
    [dict(reversed(YARN.items())), YARN | {"factor": 4}, YARN | {"finetuned": True}, YARN | {"beta_slow": 1.0}],
)
def test_other_ways_to_write_a_config_have_the_same_fingerprint(identity, rope):
    assert identity(rope, transformers_version="1.0", use_cache=False) == identity(YARN)


@pytest.mark.parametrize("change", [{"factor": 4.001}, {"beta_fast": 4}, {"attention_factor": 1}, {"truncate": False}])
def test_a_key_that_changes_the_logits_changes_the_fingerprint(identity, change):
    assert identity(YARN | change)["rope"] != identity(YARN)["rope"]
