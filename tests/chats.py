"""Real chat templates, small tokenizers of every kind to go with them, and Baton's and transformers' view of a chat."""

import functools
import importlib.metadata
import json
import re
from pathlib import Path

import tokenizers
import transformers
from tokenizers import AddedToken, decoders, models, normalizers, pre_tokenizers, processors

from batonserve.models.loading.gguf.vocabulary import Vocabulary
from batonserve.models.loading.tokenizer_files import stand_in_core
from batonserve.router.text.conversation import Conversation
from batonserve.router.text.images import Images
from batonserve.router.text.output_formats import TOOL_FORMATS
from batonserve.router.text.prompt_encoder import PromptEncoder
from batonserve.router.text.tokenizer import Tokenizer
from batonserve.settings import make_settings

_FOLDER = Path(importlib.metadata.distribution("trl").locate_file("trl/chat_templates"))
TEMPLATES = {path.stem: path for path in sorted(_FOLDER.glob("*.jinja")) if not path.stem.endswith("_training")}
ORDINARY = ["    ", "<table>", "</table>", "hello"]
"""Added tokens that are text."""
_USUAL = ["<s>", "</s>", "<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"]
_ROLES = ["<|system|>", "<|user|>", "<|assistant|>", "<|tool|>"]
_MARKUP = re.compile(r"<[|｜][\w▁\"]+[|｜]?>|<\w+\|>|</?(?!table)[a-z_]{4,}>|\[/?[A-Z_]{4,}\]")
# Their merges arrive at <s> and </s>.
_PIECES = ["▁", *map(chr, range(33, 127)), "▁▁", "▁a", "he", "▁t", "▁the", "<s", "</", "</s"]
_MERGES = [("▁", "▁"), ("▁", "a"), ("h", "e"), ("▁", "t"), ("▁t", "he"), ("<", "s"), ("<", "/"), ("</", "s")]
_VOCABULARY = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *_PIECES]


def _sentence_piece(scheme=None, normalizer=None, unigram=False):
    if unigram:
        model = models.Unigram([(piece, -1.0) for piece in _VOCABULARY], unk_id=0, byte_fallback=True)
    else:
        ids = {piece: index for index, piece in enumerate(_VOCABULARY)}
        model = models.BPE(ids, [*_MERGES, ("<s", ">"), ("</s", ">")], unk_token="<unk>", byte_fallback=True)
    core = tokenizers.Tokenizer(model)
    core.normalizer = normalizer
    core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False) if scheme else None
    core.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    core.post_processor = processors.TemplateProcessing("<s> $A </s>", special_tokens=[("<s>", 1), ("</s>", 2)])
    core.add_special_tokens(["<unk>"])
    return core


def _byte_level(normalizer=None):
    core = stand_in_core(256)
    core.normalizer = normalizer
    return core


def _gguf():
    keys = {"model": "llama", "tokens": _VOCABULARY, "token_type": [2, 3, 3] + [6] * 256 + [1] * len(_PIECES)}
    return Vocabulary({f"tokenizer.ggml.{key}": value for key, value in keys.items()}).tokenizer()


_PREPEND = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
_FOLD = normalizers.Sequence([normalizers.NFKC(), normalizers.Lowercase(), normalizers.Replace("\u200b", "")])
KINDS = {
    "byte-level": (_byte_level, {}),
    "nfc": (functools.partial(_byte_level, normalizers.NFC()), {}),
    "folding": (functools.partial(_byte_level, _FOLD), {"normalized": True}),
    "stripping": (functools.partial(_sentence_piece, "first"), {"lstrip": True, "rstrip": True}),
    "first": (functools.partial(_sentence_piece, "first"), {}),
    "always": (functools.partial(_sentence_piece, "always"), {}),
    "never": (functools.partial(_sentence_piece, "never"), {}),
    "legacy": (functools.partial(_sentence_piece, None, _PREPEND), {}),
    "legacy-normalized": (functools.partial(_sentence_piece, None, _PREPEND), {"normalized": True}),
    "unigram": (functools.partial(_sentence_piece, "first", normalizers.NFKC(), unigram=True), {}),
    "gguf": (_gguf, {}),
}
"""How each is made, and the flags of its control tokens."""


class Chats:
    """A model's text side, from its folder."""

    def __init__(self, folder, max_length=2**17):
        self.tokenizer = Tokenizer(folder, 0, dummy=False)
        self.theirs = transformers.AutoTokenizer.from_pretrained(folder)
        images = Images(None, self.tokenizer, make_settings(model=str(folder)))
        self.encoder = PromptEncoder(self.tokenizer, images, TOOL_FORMATS["hermes"], max_length)
        added = self.tokenizer.core.get_added_tokens_decoder()
        self.markup = {index: token.content for index, token in added.items() if token.content not in ORDINARY}

    @classmethod
    def make(cls, folder, template, kind="byte-level", **options):
        """`template` is a real one's name, or source. Its markup becomes added tokens, many of them not special."""
        source = TEMPLATES[template].read_text() if template in TEMPLATES else template
        make_core, flags = KINDS[kind]
        core = make_core()
        spellings = dict.fromkeys([*_USUAL, *_ROLES, *_MARKUP.findall(source)])
        special = {spelling: "|" in spelling or spelling in ("<s>", "</s>") for spelling in spellings}
        core.add_tokens([AddedToken(s, special=special[s], **{"normalized": False} | flags) for s in spellings])
        core.add_tokens([AddedToken(text, normalized=False) for text in ORDINARY])
        folder.mkdir(parents=True, exist_ok=True)
        core.save(str(folder / "tokenizer.json"))
        settings = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}
        (folder / "tokenizer_config.json").write_text(json.dumps(settings | {"chat_template": source}))
        return cls(folder, **options)

    def tokens(self, messages, **fields):
        return self.encoder.chat(Conversation.check({"messages": messages} | fields))[0]

    def text(self, messages, **fields):
        return self.tokenizer.decode(self.tokens(messages, **fields))

    def their_tokens(self, messages, chat_template_kwargs=(), add_special_tokens=False, **fields):
        fields = {"add_generation_prompt": not fields.get("continue_final_message")} | fields
        text = self.theirs.apply_chat_template(messages, tokenize=False, **fields, **dict(chat_template_kwargs))
        return self.theirs(text, add_special_tokens=add_special_tokens)["input_ids"]

    def markup_in(self, tokens):
        return [self.markup[token] for token in tokens if token in self.markup]


def message(role, content, **fields):
    return {"role": role, "content": content, **fields}
