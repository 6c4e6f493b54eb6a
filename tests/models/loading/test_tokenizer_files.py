import json

import pytest
import tokenizers

from batonserve.models.loading.tokenizer_files import load_tokenizer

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
