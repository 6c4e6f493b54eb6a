"""Run in the paddleformers environment: saves a small ERNIE-4.5 in each way that it can, with its logits.

python save_with_paddleformers.py FOLDER
"""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import paddle
import sentencepiece
from paddleformers.transformers import (
    Ernie4_5_MoeConfig,
    Ernie4_5_MoeForCausalLM,
    Ernie4_5Config,
    Ernie4_5ForCausalLM,
    Ernie4_5Tokenizer,
)

SAVES = {
    "default": {},
    "native": {"save_checkpoint_format": "", "safe_serialization": True, "save_to_hf": False},
    "exported": {"save_checkpoint_format": "", "safe_serialization": True, "save_to_hf": True},
    "pdparams": {"save_checkpoint_format": "", "save_to_hf": False},
}
TEXT = "The answer never depends on what the cluster is doing, 你好."


def randomise(model, random):
    for name, weight in model.named_parameters():
        values = random.normal(1.0 if "norm" in name else 0.0, 0.1, list(weight.shape))
        weight.set_value(values.astype(np.float32))


def save_model(folder, **options):
    sizes = {"vocab_size": 400, "hidden_size": 128, "intermediate_size": 160, "num_hidden_layers": 2, "head_dim": 32}
    config = Ernie4_5Config(**sizes, num_attention_heads=4, num_key_value_heads=2, fuse_rms_norm=False, **options)
    model, random = Ernie4_5ForCausalLM(config), np.random.default_rng(0)
    model.eval()
    randomise(model, random)
    tokens = random.integers(3, 400, 70)
    logits = model(paddle.to_tensor(tokens[None]))[0].numpy()[0]
    for name, how in SAVES.items():
        model.save_pretrained(str(folder / name), **how)
    np.savez(folder / "logits.npz", tokens=tokens, logits=logits)


def save_mixture(folder):
    """It cannot run on the CPU, so there are no logits. Its default save is in transformers' layout, as a reference."""
    sizes = {"vocab_size": 400, "hidden_size": 128, "intermediate_size": 160, "num_hidden_layers": 2, "head_dim": 32}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "moe_num_experts": 4, "moe_intermediate_size": 64}
    model = Ernie4_5_MoeForCausalLM(Ernie4_5_MoeConfig(**sizes, moe_group="dummy", num_nextn_predict_layers=0))
    randomise(model, np.random.default_rng(0))
    for name, how in SAVES.items():
        model.save_pretrained(str(folder / name), **how)


def save_published_style(folder, model):
    """A SentencePiece model without tokenizer.json, and a config that leaves values to paddleformers' defaults."""
    shutil.copytree(model, folder)
    lines = (Path(__file__).parents[3] / "LICENSE").read_text().splitlines()
    options = {"vocab_size": 400, "model_type": "bpe", "byte_fallback": True, "normalization_rule_name": "identity"}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(lines), model_prefix=folder / "tokenizer", **options
    )
    template = "{% for message in messages %}{{ message['content'] }}{% endfor %}"
    settings = {"tokenizer_class": "Ernie4_5_Tokenizer", "eos_token": "</s>", "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    config = json.loads((folder / "config.json").read_text())
    for key in ("architectures", "rms_norm_eps", "rope_theta", "rope_parameters"):
        del config[key]
    (folder / "config.json").write_text(json.dumps(config))
    tokens = Ernie4_5Tokenizer.from_pretrained(str(folder))(TEXT, add_special_tokens=False)["input_ids"]
    (folder / "expected.json").write_text(json.dumps({"text": TEXT, "tokens": tokens}))


if __name__ == "__main__":
    root = Path(sys.argv[1])
    save_model(root / "tied")
    save_model(root / "biased", tie_word_embeddings=False, use_bias=True)
    save_mixture(root / "mixture")
    save_published_style(root / "published", root / "tied/native")
