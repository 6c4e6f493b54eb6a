"""Kimi's `tiktoken.model`, which its repositories read with code of their own, as a byte-level BPE."""

import base64
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import pre_tokenizers

from batonserve.errors import BatonError
from batonserve.models.config_json import Json

FILE = "tiktoken.model"
_CLASS = "TikTokenTokenizer"
_RESERVED_TOKENS = 256
_CAPITAL = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_SMALL = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_BEFORE_A_WORD = r"[^\r\n\p{L}\p{N}]?"
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
PATTERN = "|".join(
    [
        r"[\p{Han}]+",
        f"{_BEFORE_A_WORD}{_CAPITAL}*{_SMALL}+{_CONTRACTION}",
        f"{_BEFORE_A_WORD}{_CAPITAL}+{_SMALL}*{_CONTRACTION}",
        r"\p{N}{1,3}",
        r" ?[^\s\p{L}\p{N}]+[\r\n]*",
        r"\s*[\r\n]+",
        r"\s+(?!\S)",
        r"\s+",
    ]
)
"""How text is cut before merging. The file does not say."""


def load_kimi_tokenizer(folder: Path, settings: Json, spellings: dict[int, str]) -> Any:
    """`settings` is tokenizer_config.json, and `spellings` has the character for each byte."""
    from transformers import PreTrainedTokenizerFast

    if settings.get("tokenizer_class") != _CLASS:
        raise BatonError(f"{folder / FILE} is not Kimi's {_CLASS}, so how it cuts text is unknown. Give --tokenizer.")
    ranks = _read_ranks(folder / FILE, spellings)
    core = tokenizers.Tokenizer(tokenizers.models.BPE(ranks, _merges(ranks), ignore_merges=True))
    core.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(tokenizers.Regex(PATTERN), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    core.decoder = tokenizers.decoders.ByteLevel()
    core.add_tokens(_reserved_tokens(len(ranks), settings.get("added_tokens_decoder") or {}))
    template = folder / "chat_template.jinja"
    return PreTrainedTokenizerFast(
        tokenizer_object=core,
        chat_template=template.read_text("utf-8-sig") if template.exists() else settings.get("chat_template"),
        **{name: settings[name] for name in ("bos_token", "eos_token", "unk_token", "pad_token") if name in settings},
    )


def _read_ranks(path: Path, spellings: dict[int, str]) -> dict[str, int]:
    """Each line has a token's bytes in base64, and its rank, which is its id."""
    words = path.read_bytes().split()
    pieces = (base64.b64decode(word, validate=True).decode("latin-1").translate(spellings) for word in words[::2])
    ranks = dict(zip(pieces, map(int, words[1::2]), strict=True))
    if sorted(ranks.values()) != list(range(len(ranks))) or not ranks.keys() >= set(spellings.values()):
        raise BatonError(f"{path} is not whole: it must rank every byte, and have each rank from 0 once.")
    return ranks


def _merges(ranks: dict[str, int]) -> list[tuple[str, str]]:
    """tiktoken joins the neighbours whose union ranks lowest. So every way to make a token is a merge, at its rank."""
    return [
        (piece[:cut], piece[cut:])
        for piece in sorted(ranks, key=ranks.__getitem__)
        for cut in range(1, len(piece))
        if piece[:cut] in ranks and piece[cut:] in ranks
    ]


def _reserved_tokens(first: int, named: Json) -> list[tokenizers.AddedToken]:
    """They follow the ranks, whether the settings name them or not."""
    tokens = []
    for token in range(first, first + _RESERVED_TOKENS):
        entry = named.get(str(token), {"content": f"<|reserved_token_{token}|>"})
        tokens.append(tokenizers.AddedToken(entry["content"], special=entry.get("special", True), normalized=False))
    return tokens
