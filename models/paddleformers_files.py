"""The ERNIE files that only paddleformers reads. It is imported when one is met, and never by a worker."""

import importlib
from pathlib import Path
from typing import Any

from batonserve.errors import BatonError

# paddleformers' defaults for these are not transformers'.
_KEYS = (
    *("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"),
    *("max_position_embeddings", "rms_norm_eps", "rope_theta"),
)


def complete_config(raw: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Fill in what an ERNIE config that is not transformers' leaves to paddleformers' defaults."""
    if raw.get("model_type") != "ernie4_5" or "transformers_version" in raw:
        return raw
    raw = raw | {"architectures": raw.get("architectures") or ["Ernie4_5ForCausalLM"]}
    if missing := [key for key in _KEYS if key not in raw and key not in (raw.get("rope_parameters") or ())]:
        need = f"{folder / 'config.json'} leaves {', '.join(missing)} to paddleformers' defaults"
        config = _load("configuration", "Ernie4_5Config", need).from_pretrained(str(folder))
        raw |= {key: getattr(config, key) for key in missing}
    return raw


def load_ernie_tokenizer(folder: Path) -> Any:
    need = f"{folder} has ERNIE's SentencePiece tokenizer and no tokenizer.json"
    return _load("tokenizer", "Ernie4_5Tokenizer", need).from_pretrained(str(folder))


def _load(module: str, name: str, need: str) -> Any:
    try:
        return getattr(importlib.import_module(f"paddleformers.transformers.ernie4_5.{module}"), name)
    except ImportError as error:
        raise BatonError(f"{need}, which needs Baton's extras 'paddle' and 'paddleformers' ({error}).") from None
