"""Real chat templates, small tokenizers of every kind to go with them, and Baton's and transformers' view of a chat."""

import functools
import importlib.metadata
import json
import re
import types
from pathlib import Path

import numpy as np
import tokenizers
import transformers
from llguidance import LLMatcher, LLTokenizer
from own_templates import OWN_TEMPLATES
from tokenizers import AddedToken, decoders, models, normalizers, pre_tokenizers, processors

from batonserve.engine.sampling.guide import Guide
from batonserve.messages import Output, Record
from batonserve.models.loading.gguf.vocabulary import Vocabulary
from batonserve.models.loading.tokenizer_files import stand_in_core
from batonserve.router.text.conversation import Conversation
from batonserve.router.text.grammar.writer import GrammarWriter
from batonserve.router.text.images import Images
from batonserve.router.text.output_formats import OutputFormats
from batonserve.router.text.postprocessor import Answer
from batonserve.router.text.preprocessor import Job
from batonserve.router.text.prompt_encoder import PromptEncoder
from batonserve.router.text.reasoning import initial_thinking
from batonserve.router.text.tokenizer import Tokenizer
from batonserve.sampling_params import SamplingParams
from batonserve.settings import make_settings

_FOLDER = Path(importlib.metadata.distribution("trl").locate_file("trl/chat_templates"))
TEMPLATES = {path.stem: path for path in sorted(_FOLDER.glob("*.jinja")) if not path.stem.endswith("_training")}
ORDINARY = ["    ", "<table>", "</table>", "hello"]
"""Added tokens that are text."""
_USUAL = ["<s>", "</s>", "<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"]
_ROLES = ["<|system|>", "<|user|>", "<|assistant|>", "<|tool|>"]
_MARKUP = re.compile(r"<[|｜][\w▁\"]+[|｜]?>|<\w+\|>|</?(?!table)[a-z_:]{4,}>|\[/?[A-Z_]{4,}\]")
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

    def __init__(self, folder, max_length=2**17, **settings):
        settings = make_settings(model=str(folder), **settings)
        self.folder = folder
        self.tokenizer = Tokenizer(folder, 0, dummy=False)
        self.formats = OutputFormats.choose(self.tokenizer, settings)
        images = Images(None, self.tokenizer, settings)
        self.encoder = PromptEncoder(self.tokenizer, images, self.formats, max_length)
        added = self.tokenizer.core.get_added_tokens_decoder()
        self.markup = {index: token.content for index, token in added.items() if token.content not in ORDINARY}

    @functools.cached_property
    def theirs(self):
        return transformers.AutoTokenizer.from_pretrained(self.folder)

    @functools.cached_property
    def grammars(self):
        """As a worker has them."""
        vocabulary = self.tokenizer.core.get_vocab_size()
        tokenizer = LLTokenizer(self.tokenizer.core.to_str(), vocabulary, self.tokenizer.eos_token)
        return types.SimpleNamespace(
            vocabulary=vocabulary,
            end_token=self.tokenizer.eos_token,
            load=lambda: tokenizer,
            compile=lambda grammar: LLMatcher(tokenizer, grammar, log_level=0),
        )

    @classmethod
    def make(cls, folder, template, kind="byte-level", markup="mixed", **options):
        """`template` is a name, or source. Its `markup` becomes `special` tokens, `mixed` ones, or stays `text`."""
        source = TEMPLATES[template].read_text() if template in TEMPLATES else OWN_TEMPLATES.get(template, template)
        make_core, flags = KINDS[kind]
        core = make_core()
        spellings = dict.fromkeys([*_USUAL, *_ROLES, *_MARKUP.findall(source)])
        special = {s: markup == "special" or "|" in s or s in ("<s>", "</s>") for s in spellings}
        if markup == "text":
            spellings = ["<s>", "</s>"]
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

    def job(self, messages, params=(), **fields):
        """As the preprocessor makes it, without the process that tries its grammar."""
        chat = Conversation.check({"messages": messages} | fields)
        params = SamplingParams(**dict(params))
        writer = GrammarWriter(self.tokenizer.markers, self.formats, lambda text, *_: text)
        tokens = self.encoder.chat(chat)[0]
        record = Record(tokens, len(tokens), params, (self.tokenizer.eos_token,), grammar=writer.write(params, chat))
        if self.formats.reasoning:
            record.thinking = initial_thinking(self.tokenizer, self.formats.reasoning, tokens, chat.begun_answer)
        return Job(record, self.formats.markup(chat, record))

    def read(self, job, answer, finish="stop"):
        """The whole reply, if the model writes this text or these tokens."""
        tokens = self.tokenizer.encode(answer, False) if isinstance(answer, str) else answer
        outputs = [Output("", token) for token in tokens + [self.tokenizer.eos_token] * (finish == "stop")]
        outputs[-1].finish = finish
        return Answer(self.tokenizer, job.record, job.markup).extend(outputs)

    def allowed(self, guide):
        """The tokens that may come next."""
        mask = np.full(-(-self.grammars.vocabulary // 32), 2**32 - 1, np.uint32)
        if guide.restricts:
            if matcher := guide.active_matcher:
                mask = np.frombuffer(matcher.compute_bitmask(), np.uint32)[: len(mask)].copy()
            guide.complete(mask)
            assert not guide.error
        return np.flatnonzero(np.unpackbits(mask.view(np.uint8), bitorder="little")[: self.grammars.vocabulary])

    def allows(self, job, text):
        """Whether a worker lets the model write this, and then stop."""
        guide = Guide(job.record, self.grammars)
        for token in self.tokenizer.encode(text, False):
            if token not in self.allowed(guide):
                return False
            guide.take(token)
        return guide.may_end

    def sample(self, job, seed, favoured="", most=600):
        """The tokens and the finish of a model that draws at random, but likes some characters and the markup."""
        rng = np.random.default_rng(seed)
        weights = np.ones(self.grammars.vocabulary)
        weights[128:256] = 0.05
        weights[[*self.markup, *self.tokenizer.encode(favoured, False)]] = 20
        guide = Guide(job.record, self.grammars)
        tokens = []
        while len(tokens) < most:
            allowed = self.allowed(guide)
            token = int(rng.choice(allowed, p=weights[allowed] / weights[allowed].sum()))
            if token == self.tokenizer.eos_token and guide.may_end:
                return tokens, "stop"
            guide.take(token)
            tokens.append(token)
        return tokens, "length"

    def markup_in(self, tokens):
        return [self.markup[token] for token in tokens if token in self.markup]


def cached_chats(tmp_path_factory):
    """`Chats.make` without the folder. Each is made once."""

    @functools.cache
    def make(template, markup, **options):
        return Chats.make(tmp_path_factory.mktemp("chats"), template, markup=markup, **options)

    return lambda template, markup="mixed", **options: make(template, markup, **options)


def message(role, content, **fields):
    return {"role": role, "content": content, **fields}
