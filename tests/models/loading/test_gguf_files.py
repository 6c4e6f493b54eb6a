"""Finding GGUF files, the cache that describes them, their tokenizers, and the errors for bad ones."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import gguf
import huggingface_hub
import numpy as np
import pytest
from gguf_files import Type, convert, quantized, tokenizer_keys, write
from tiny import SMOL, config_for

from batonserve import BatonError
from batonserve.models.loading.checkpoint import open_checkpoint
from batonserve.models.loading.digest import digest
from batonserve.models.loading.gguf import folder as described
from batonserve.models.loading.gguf.vocabulary import Vocabulary
from batonserve.models.loading.source import find_model
from batonserve.router.text.tokenizer import Tokenizer

FAMILY = "Llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(folder := tmp_path_factory.mktemp("cache")))
    return folder


@pytest.fixture(scope="module")
def model(checkpoints):
    keys, tensors = convert(checkpoints.get(FAMILY[0], **FAMILY[1]))
    return keys, quantized(tensors, {"": "Q8_0"})


def weights_of(name):
    return digest(open_checkpoint(find_model(str(name), dummy=False).folder))


def test_a_file_any_shard_and_a_folder_name_one_model(model, tmp_path):
    (file,) = write(tmp_path / "one/model.gguf", *model)
    shards = write(tmp_path / "many/model.gguf", *model, split_max_tensors=20, small_first_shard=True)
    (tmp_path / "many/mmproj-f16.gguf").touch()
    (tmp_path / "many/config.json").write_text("{}")
    bare = shutil.copy(file, tmp_path / "sha256-0123")
    assert len(shards) == 3 and len({*map(weights_of, [file, file.parent, *shards, tmp_path / "many", bare])}) == 1


def test_a_folder_of_several_is_refused_and_one_with_safetensors_is_a_checkpoint(model, checkpoints, tmp_path):
    for name in ("a-Q8_0.gguf", "a-Q4_0.gguf"):
        write(tmp_path / name, *model)
    with pytest.raises(BatonError, match=r"2 GGUF models.*a-Q4_0.gguf, a-Q8_0.gguf"):
        config_for(tmp_path)
    shutil.copytree(checkpoints.get(), tmp_path, dirs_exist_ok=True)
    assert config_for(tmp_path).source.folder == tmp_path


def test_names_on_the_hub_fetch_one_model_s_files(model, tmp_path, monkeypatch):
    def download(repository, name, revision):
        fetched.append(name)
        return tmp_path / name

    write(tmp_path / "m-BF16.gguf", *model)
    write(tmp_path / "m-F16.gguf", *model)
    write(tmp_path / "Q4_K_M/m-Q4_K_M.gguf", *model, split_max_tensors=20)
    names = [str(file.relative_to(tmp_path)) for file in sorted(tmp_path.rglob("*.gguf"))]
    monkeypatch.setattr(
        huggingface_hub, "list_repo_files", lambda _, revision: [*names, "mmproj-F16.gguf", "README.md"]
    )
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    for spelling, wanted in {":q4_k_m": names[:2], f"/{names[1]}": names[:2], ":F16": ["m-F16.gguf"]}.items():
        fetched = []
        assert config_for(f"owner/m{spelling}").source.config.layers == 2 and fetched == wanted
    with pytest.raises(BatonError, match=r"no GGUF file of the type Q4_K\. It has: Q4_K_M/"):
        config_for("owner/m:Q4_K")
    with pytest.raises(BatonError, match=r"3 GGUF models\. Name one, as owner/m-GGUF:TYPE"):
        config_for("owner/m-GGUF")
    del names[:3]
    assert config_for("owner/m-GGUF").source.config.layers == 2


def test_workers_that_start_together_read_the_header_once_and_a_plan_needs_no_weights(model, tmp_path, monkeypatch):
    (file,) = write(tmp_path / "model.gguf", *model)
    read, reads = described.read_header, []
    monkeypatch.setattr(described, "read_header", lambda files: reads.append(files) or read(files))
    with ThreadPoolExecutor(4) as pool:
        (folder,) = set(pool.map(lambda _: find_model(str(file), False, weights=False).folder, range(4)))
        assert len(reads) == 1 and {path.suffix for path in folder.iterdir()} == {".json"}
        assert len(set(pool.map(weights_of, [file] * 4))) == 1


def test_a_changed_file_is_described_anew_and_the_old_description_refuses_it(model, tmp_path, cache):
    keys, tensors = model
    (file,) = write(tmp_path / "model.gguf", keys, tensors)
    old, weights = find_model(str(file), dummy=False), weights_of(file)
    queries, kind = tensors["blk.0.attn_q.weight"]
    write(file, keys | {"llama.context_length": 999}, tensors | {"blk.0.attn_q.weight": (queries[::-1], kind)})
    os.utime(file, (1, 1))
    assert find_model(str(file), dummy=False).config.max_length == 999 and weights_of(file) != weights
    assert len(list(cache.rglob("*.bin"))) == 1
    with pytest.raises(BatonError, match="has changed since the model was opened"):
        open_checkpoint(old.folder)


def test_a_cache_that_cannot_be_written_is_named(model, tmp_path, monkeypatch):
    (file,) = write(tmp_path / "model.gguf", *model)
    monkeypatch.setenv("XDG_CACHE_HOME", str(file))
    with pytest.raises(BatonError, match=r"Cannot write.*XDG_CACHE_HOME"):
        config_for(file)


@pytest.mark.parametrize("keep", [0, 3, 30, 2000, 9000, -100])
def test_a_cut_file_is_named(model, tmp_path, keep):
    (file,) = write(tmp_path / "model.gguf", *model)
    file.write_bytes(file.read_bytes()[:keep])
    with pytest.raises(BatonError, match=r"model.gguf cannot be read as a GGUF file: .*(cut short|empty)"):
        config_for(file)


def test_files_that_are_missing_misnamed_or_of_another_kind(model, tmp_path):
    def refused(name, message):
        with pytest.raises(BatonError, match=message):
            config_for(name)

    refused(tmp_path / "nowhere.gguf", "There is no file")
    (tmp_path / "page.gguf").write_text("<html>Not found</html>")
    refused(tmp_path / "page.gguf", "magic")
    refused(*write(tmp_path / "big.gguf", model[0], {}, endianess=gguf.GGUFEndian.BIG), "big-endian")
    first, second = write(tmp_path / "a.gguf", *model, split_max_tensors=20)
    refused(shutil.copy(first, tmp_path / "renamed.gguf"), "says that it is shard 1 of 2")
    write(tmp_path / "b.gguf", *model, split_max_tensors=19)[1].replace(second)
    refused(first, "not of one model")
    second.unlink()
    refused(first, "lacks 1 of the model's 2 shards, such as a-00002-of-00002.gguf")


@pytest.mark.parametrize(
    ("keys", "tensors", "message"),
    [
        ({"general.architecture": "mamba"}, {}, "'mamba' is not supported. Known ones: llama, qwen2"),
        ({"general.type": "adapter"}, {}, "not a model"),
        ({"llama.block_count": None}, {}, "lacks 'llama.block_count'"),
        ({"llama.embedding_length": "wide"}, {}, "hidden_size must be a positive integer"),
        ({"llama.rope.dimension_count": 32}, {}, "rotated part"),
        ({"llama.rope.scaling.type": "longrope"}, {}, "longrope"),
        ({"llama.rope.scaling.attn_factor": 1.2}, {}, "attn_factor is not supported"),
        ({"tokenizer.ggml.pre": "viking"}, {}, "pre is 'viking'.*Known ones: llama-bpe"),
        ({"tokenizer.ggml.pre": None}, {}, "pre is None"),
        ({"tokenizer.ggml.model": "bert"}, {}, "tokenizer 'bert' is not supported"),
        ({"tokenizer.ggml.merges": ["a c"]}, {}, "merge 'a c'"),
        ({"tokenizer.ggml.token_type": [1]}, {}, "515 tokens and 1 token types"),
        ({}, {"rope_freqs.weight": np.arange(32, 0, -1, dtype=np.float32)}, "Llama 3's rule"),
        ({}, {"blk.0.attn_sinks.weight": np.ones(4, np.float32)}, "attn_sinks.weight has no place in a Llama"),
        ({}, {"output.weight": (np.ones((2, 292), np.uint8), Type.Q8_K)}, "output.weight.*unsupported type Q8_K"),
    ],
)
def test_a_model_that_we_cannot_run_is_refused_with_the_cause(model, tmp_path, cache, keys, tensors, message):
    with pytest.raises(BatonError, match=message):
        config_for(*write(tmp_path / "model.gguf", model[0] | keys, model[1] | tensors))
    assert not list(cache.rglob("*.json"))


def test_added_tokens_ends_templates_and_sampling_defaults(checkpoints, tmp_path):
    keys, tensors = convert(checkpoints.chatty())
    keys |= {"tokenizer.chat_template": (checkpoints.chatty() / "chat_template.jinja").read_text()}
    keys |= {"tokenizer.chat_template.tool_use": "{{ tools | length }} for {{ eos_token }}"}
    keys |= {"tokenizer.ggml.eot_token_id": 7, "tokenizer.ggml.add_bos_token": True, "general.sampling.temp": 0.7}
    source = config_for(*write(tmp_path / "model.gguf", keys | {"tokenizer.ggml.bos_token_id": 514}, tensors)).source
    assert source.config.eos_tokens == (7, 514) and source.config.generation["temperature"] == 0.7
    ours, theirs = (Tokenizer(folder, 515, dummy=False) for folder in (source.folder, checkpoints.chatty()))
    text, chat = "é<think> x<|end|>", [{"role": "user", "content": "Hi"}]
    assert ours.encode(text) == [514, *theirs.encode(text)] and ours.encode(text, False) == theirs.encode(text)
    assert ours.decode(ours.encode(text, False), skip_special_tokens=True) == "é<think> x"
    assert (ours.markers, ours.eos_token) == (theirs.markers, 514)
    assert ours.render(chat, None, {}) == theirs.render(chat, None, {})
    assert ours.render(chat, [{"type": "function"}], {}) == "1 for <|end|>"


def test_smollm2_s_tokenizer_is_rebuilt():
    folder = find_model(SMOL, dummy=True).folder
    ours = Vocabulary(tokenizer_keys(folder, 49152 + 8, "smollm")).tokenizer()
    theirs = type(ours).from_file(str(folder / "tokenizer.json"))
    text = "<|im_start|>It's  12345 o'clock,\n\n\t 今日は 🙂 naïve   7<|im_end|> " + __doc__
    assert ours.encode(text).ids == theirs.encode(text).ids and ours.get_vocab() == theirs.get_vocab()


@pytest.mark.parametrize(
    ("pre", "words"),
    [
        ("llama-bpe", "He|'LL| pay| |123|4|.\n\n|(camelCase|)/"),
        ("qwen2", "He|'LL| pay| |1|2|3|4|.\n\n|(camelCase|)/"),
        ("tekken", "He|'LL| pay| |1|2|3|4|.\n\n|(camel|Case|)/"),
        ("command-r", "He|'|LL| pay| |1|2|3|4|.|\n|\n|(|camelCase|)/"),
        ("gpt-2", "He|'|LL| pay| 1234|.|\n|\n|(|camelCase|)/"),
    ],
)
def test_each_family_cuts_text_in_its_own_way(model, pre, words):
    core, text = Vocabulary(model[0] | {"tokenizer.ggml.pre": pre}).tokenizer(), words.replace("|", "")
    assert "|".join(text[start:stop] for _, (start, stop) in core.pre_tokenizer.pre_tokenize_str(text)) == words


@pytest.mark.parametrize("spaced", [True, False])
def test_sentencepiece_merges_by_score_and_falls_back_to_bytes(spaced):
    scored = {"▁": -9, "a": -9, "b": -9, "c": -9, "ab": -2, "bc": -1, "▁a": -3, "▁▁": -99, "▁▁▁": -99}
    tokens = ["<unk>", "<s>", "</s>", "<end_of_turn>", *(f"<0x{byte:02X}>" for byte in range(256)), *scored]
    keys = {"model": "llama", "tokens": tokens, "token_type": [2, 3, 3, 3] + [6] * 256 + [1] * len(scored)}
    keys |= {"scores": [0] * 260 + [*scored.values()], "add_space_prefix": spaced}
    vocabulary = Vocabulary({f"tokenizer.ggml.{key}": value for key, value in keys.items()})
    encoded = (core := vocabulary.tokenizer()).encode("abc    é</s>ab")
    first, last = (["▁a"], ["▁", "ab"]) if spaced else (["a"], ["ab"])
    assert encoded.tokens == ["<s>", *first, "bc", "▁▁▁", "▁", "<0xC3>", "<0xA9>", "</s>", *last]
    assert core.decode(core.encode(" abc é").ids) == " abc é" and vocabulary.generation()["eos_token_id"] == [2, 3]
