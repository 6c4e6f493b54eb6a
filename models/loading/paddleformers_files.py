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
_FAMILIES = {"ernie4_5": ("Ernie4_5", _KEYS), "ernie4_5_moe": ("Ernie4_5_Moe", (*_KEYS, "moe_num_experts", "moe_k"))}


def complete_config(raw: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Fill in what an ERNIE config that is not transformers' leaves to paddleformers' defaults."""
    if (kind := str(raw.get("model_type"))) not in _FAMILIES or "transformers_version" in raw:
        return raw
    family, keys = _FAMILIES[kind]
    raw = raw | {"architectures": raw.get("architectures") or [f"{family}ForCausalLM"]}
    if missing := [key for key in keys if key not in raw and key not in (raw.get("rope_parameters") or ())]:
        need = f"{folder / 'config.json'} leaves {', '.join(missing)} to paddleformers' defaults"
        config = _load(f"{kind}.configuration", f"{family}Config", need).from_pretrained(str(folder))
        raw |= {key: getattr(config, key) for key in missing}
    return raw


def load_ernie_tokenizer(folder: Path) -> Any:
    need = f"{folder} has ERNIE's SentencePiece tokenizer and no tokenizer.json"
    return _load("ernie4_5.tokenizer", "Ernie4_5Tokenizer", need).from_pretrained(str(folder))


def _load(module: str, name: str, need: str) -> Any:
    try:
        return getattr(importlib.import_module(f"paddleformers.transformers.{module}"), name)
    except ImportError as error:
        raise BatonError(f"{need}, which needs Baton's extras 'paddle' and 'paddleformers' ({error}).") from None
