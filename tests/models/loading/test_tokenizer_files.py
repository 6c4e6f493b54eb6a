import base64
import json
import random

import pytest
import tiktoken
import tokenizers

from batonserve import BatonError
from batonserve.models.loading.kimi_tokenizer import PATTERN
from batonserve.models.loading.tokenizer_files import BYTES, load_tokenizer
from batonserve.router.text.tokenizer import Tokenizer

TEXT = "How are you,\n  dear café?"
BEGIN, END = "<|begin|>", "<|end|>"


@pytest.mark.parametrize("kind", ["LlamaTokenizerFast", "LlamaTokenizer", "GemmaTokenizer"])
def test_a_byte_level_tokenizer_under_a_sentencepiece_class_keeps_its_spaces(tmp_path, kind):
    """DeepSeek-R1-Distill-Llama has the first. The newest transformers sees through Llama's classes, and no others."""
    core = tokenizers.ByteLevelBPETokenizer()
    core.train_from_iterator([TEXT], vocab_size=280, min_frequency=1, special_tokens=[BEGIN, END], show_progress=False)
    core.post_processor = tokenizers.processors.TemplateProcessing(f"{BEGIN} $A", special_tokens=[(BEGIN, 0)])
    core.save(str(tmp_path / "tokenizer.json"))
    settings = {"tokenizer_class": kind, "bos_token": BEGIN, "eos_token": END, "add_bos_token": True, "legacy": True}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings | {"unk_token": None, "chat_template": "Hi"}))
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')

    loaded = load_tokenizer(tmp_path)
    tokens = loaded.backend_tokenizer.encode(TEXT).ids
    assert tokens == core.encode(TEXT).ids
    assert loaded.backend_tokenizer.decode(tokens) == TEXT
    assert (loaded.eos_token_id, loaded.chat_template) == (1, "Hi")


def test_kimis_tiktoken_file_gives_tiktokens_tokens(tmp_path):
    words = [
        "the",
        "There",
        "THEN",
        "'s",
        "'LL",
        " ",
        "   ",
        "\n",
        "\r\n",
        "月亮",
        "之暗",
        "12345",
        "é",
        "ß",
        "?!",
        "🌙",
        "aaa",
    ]
    pick = random.Random(0)
    texts = ["".join(pick.choices(words, k=30)) for _ in range(200)]
    trained = tokenizers.Tokenizer(tokenizers.models.BPE())
    trained.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=600, initial_alphabet=list(BYTES), show_progress=False)
    trained.train_from_iterator(texts, trainer)
    ranks = {bytes(map(BYTES.get, piece)): rank for piece, rank in trained.get_vocab().items()}
    lines = [b"%s %d\n" % (base64.b64encode(piece), rank) for piece, rank in ranks.items()]
    (tmp_path / "tiktoken.model").write_bytes(b"".join(lines))
    added = {"601": {"content": "[EOS]", "special": True}, "604": {"content": "<|call|>", "special": False}}
    settings = {"tokenizer_class": "TikTokenTokenizer", "added_tokens_decoder": added, "eos_token": "[EOS]"}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    (tmp_path / "chat_template.jinja").write_text("Hi")

    loaded = Tokenizer(tmp_path, 856, dummy=False)
    oracle = tiktoken.Encoding("kimi", pat_str=PATTERN, mergeable_ranks=ranks, special_tokens={})
    assert [loaded.core.encode(text).ids for text in texts] == [oracle.encode(text) for text in texts]
    assert loaded.core.decode([*oracle.encode(texts[0]), 601, 604, 855]) == f"{texts[0]}<|call|>"
    assert (loaded.eos_token, loaded.template, loaded.core.get_vocab_size()) == (601, "Hi", 856)

    (tmp_path / "tiktoken.model").write_bytes(b"".join(lines[:300]))
    with pytest.raises(BatonError, match="is not whole"):
        load_tokenizer(tmp_path)
    (tmp_path / "tokenizer_config.json").write_text("{}")
    with pytest.raises(BatonError, match="how it cuts text is unknown"):
        load_tokenizer(tmp_path)
