"""Builds a tokenizer, its settings and its chat templates from a GGUF model's keys."""

from dataclasses import dataclass
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from batonserve.errors import BatonError

Json = dict[str, Any]
_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED = range(1, 6)
_SPACE = "\u2581"
_ROLES = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
_TURN_ENDS = {"<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>", "<end_of_turn>"}
_TURN_ENDS |= {"<|END_OF_TURN_TOKEN|>"}
"""Most files name one end where generation_config.json had several, so the others are known by their text."""
_SAMPLING = {"temperature": "temp", "repetition_penalty": "penalty_repeat"}
_SAMPLING |= {name: name for name in ("top_k", "top_p", "min_p")}


@dataclass(frozen=True)
class _Splitting:
    """How text is cut before merging. The file gives only a name for it."""

    pattern: str | None = None
    """None is GPT-2's."""
    lone_digits: bool = False
    composed: bool = False
    """Text is brought to NFC first."""
    whole_words: bool = False
    """A word that is a token is taken as it is, whatever the merges would make of it."""
    bos: bool = False
    """Where the file is silent."""


_LEAD, _SUFFIX, _BLANKS = r"[^\r\n\p{L}\p{N}]?", r"(?i:'s|'t|'re|'ve|'m|'ll|'d)", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER, _SIGNS = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]", r" ?[^\s\p{L}\p{N}]+"
_QWEN = rf"{_SUFFIX}|{_LEAD}\p{{L}}+|\p{{N}}|{_SIGNS}[\r\n]*|{_BLANKS}"
_LLAMA3 = rf"{_SUFFIX}|{_LEAD}\p{{L}}+|\p{{N}}{{1,3}}|{_SIGNS}[\r\n]*|{_BLANKS}"
_TEKKEN = rf"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*|\p{{N}}|{_SIGNS}[\r\n/]*|{_BLANKS}"
SPLITTINGS = {
    **dict.fromkeys(("llama-bpe", "llama3", "llama-v3"), _Splitting(_LLAMA3, whole_words=True, bos=True)),
    **dict.fromkeys(("smaug-bpe", "dbrx"), _Splitting(_LLAMA3)),
    "tekken": _Splitting(_TEKKEN, whole_words=True, bos=True),
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen"), _Splitting(_QWEN, composed=True)),
    "command-r": _Splitting(lone_digits=True, composed=True),
    **dict.fromkeys(("smollm", "refact", "starcoder"), _Splitting(lone_digits=True)),
    "gpt-2": _Splitting(),
}


class Vocabulary:
    def __init__(self, keys: Json) -> None:
        self._keys = keys
        self._pieces: list[str] = keys.get("tokenizer.ggml.tokens") or []
        self._types: list[int] = self._get("token_type") or [_NORMAL] * len(self._pieces)
        self._kind, self._pre = self._get("model"), self._get("pre")
        if self._kind not in ("gpt2", "llama") or not self._pieces:
            raise BatonError(f"The tokenizer {self._kind!r} is not supported. Known ones: gpt2 and llama, with tokens.")
        if self._kind == "gpt2" and self._pre not in SPLITTINGS:
            raise BatonError(
                f"Its tokenizer.ggml.pre is {self._pre!r}, so the way to cut text into words is not known. "
                f"Known ones: {', '.join(SPLITTINGS)}."
            )
        if len(self._types) != len(self._pieces):
            raise BatonError(f"It has {len(self._pieces)} tokens and {len(self._types)} token types.")

    def tokenizer(self) -> Tokenizer:
        """Tokens that only pad the embedding are left out, and a repeated one is given a name that no text has."""
        count = 1 + max(token for token, kind in enumerate(self._types) if kind != _UNUSED)
        tokens: dict[str, int] = {}
        for token, piece in enumerate(self._pieces[:count]):
            tokens[f"[PAD{token}]" if piece in tokens or not piece else piece] = token
        core = self._byte_level(tokens) if self._kind == "gpt2" else self._sentence_piece(tokens)
        whole = {piece: kind for piece, t in tokens.items() if _UNKNOWN <= (kind := self._types[t]) <= _USER_DEFINED}
        core.add_tokens([AddedToken(p, special=kind != _USER_DEFINED, normalized=False) for p, kind in whole.items()])
        usual = {"bos": self._kind == "llama" or SPLITTINGS[self._pre].bos, "eos": False}
        ids = {role: self._id(role) for role in usual if self._get(f"add_{role}_token", usual[role])}
        ends = {role: {"id": role, "ids": [t], "tokens": [self._pieces[t]]} for role, t in ids.items() if t is not None}
        if ends:
            order = [part for part in ("bos", "$A", "eos") if part in ends or part == "$A"]
            core.post_processor = processors.TemplateProcessing(order, special_tokens=list(ends.values()))
        return core

    def settings(self) -> Json:
        """What tokenizer_config.json holds."""
        roles = {name: self._pieces[token] for name, role in _ROLES.items() if (token := self._id(role)) is not None}
        key = "tokenizer.chat_template"
        named = {name[len(key) + 1 :]: text for name, text in self._keys.items() if name.startswith(f"{key}.")}
        named |= {"default": self._keys[key]} if key in self._keys else {}
        templates = [{"name": name, "template": text} for name, text in named.items()]
        template = {"chat_template": self._keys.get(key) if named.keys() <= {"default"} else templates}
        return {"tokenizer_class": "PreTrainedTokenizerFast", "converted_from": "gguf"} | roles | template

    def generation(self) -> Json:
        """What generation_config.json holds."""
        ends = {self._id(role) for role in ("eos", "eot", "eom")}
        ends |= {token for token, piece in enumerate(self._pieces) if piece in _TURN_ENDS}
        given = {ours: self._keys.get(f"general.sampling.{theirs}") for ours, theirs in _SAMPLING.items()}
        defaults = {name: value for name, value in given.items() if value is not None}
        return defaults | {"eos_token_id": sorted(token for token in ends if token is not None)}

    def _get(self, key: str, default: Any = None) -> Any:
        return self._keys.get(f"tokenizer.ggml.{key}", default)

    def _id(self, role: str) -> int | None:
        """Some converters wrote -1 for a token that the model lacks."""
        usual = {"unknown": 0, "bos": 1, "eos": 2} if self._kind == "llama" else {}
        token = self._get(f"{role}_token_id", usual.get(role))
        return token if token is not None and 0 <= token < len(self._pieces) else None

    def _byte_level(self, tokens: dict[str, int]) -> Tokenizer:
        way = SPLITTINGS[self._pre]
        merges = [tuple(merge.split(" ")) for merge in self._keys["tokenizer.ggml.merges"]]
        core = Tokenizer(_bpe(tokens, merges, ignore_merges=way.whole_words))
        steps: list[Any] = [pre_tokenizers.Digits(individual_digits=True)] if way.lone_digits else []
        steps += [pre_tokenizers.Split(Regex(way.pattern), "isolated")] if way.pattern else []
        steps += [pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=not way.pattern)]
        core.pre_tokenizer, core.decoder = pre_tokenizers.Sequence(steps), decoders.ByteLevel()
        if way.composed:
            core.normalizer = normalizers.NFC()
        return core

    def _sentence_piece(self, tokens: dict[str, int]) -> Tokenizer:
        """SentencePiece joins the neighbours that make the piece of the best score, so each cut of a piece is a merge.

        Runs of spaces share a score, and the leftmost pair wins, which is to say that the longest run grows.
        """
        scores = self._get("scores") or [0.0] * len(self._pieces)
        if len(scores) != len(self._pieces):
            raise BatonError(f"It has {len(self._pieces)} tokens and {len(scores)} scores.")
        plain = {piece for piece, token in tokens.items() if self._types[token] == _NORMAL}
        cuts = ((piece[:at], piece[at:]) for piece in plain for at in range(1, len(piece)))
        merges = [(left, right) for left, right in cuts if left in tokens and right in tokens]
        merges.sort(key=lambda pair: (-scores[tokens["".join(pair)]], -len(pair[0]), pair))
        unknown = self._id("unknown")
        options = {"unk_token": self._pieces[unknown]} if unknown is not None else {}
        core = Tokenizer(_bpe(tokens, merges, byte_fallback=True, fuse_unk=True, **options))
        spaced = self._get("add_space_prefix", True)
        prefix = [normalizers.Prepend(_SPACE)] * spaced
        core.normalizer = normalizers.Sequence([*prefix, normalizers.Replace(" ", _SPACE)])
        steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
        core.decoder = decoders.Sequence(steps + [decoders.Strip(" ", 1, 0)] * spaced)
        return core


def _bpe(tokens: dict[str, int], merges: list[Any], **options: Any) -> Any:
    """The library panics at some merges that its vocabulary cannot make."""
    for pair in merges:
        if len(pair) != 2 or not (pair[0] in tokens and pair[1] in tokens and "".join(pair) in tokens):
            raise BatonError(f"The merge {' '.join(pair)!r} is not of two tokens that make a third.")
    return models.BPE(tokens, merges, **options)
