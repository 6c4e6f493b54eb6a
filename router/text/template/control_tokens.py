"""Keeps a client's text from becoming control tokens, such as `<|im_start|>`.

Cleaning that text would not do: a template cuts, joins and rewrites it, and may put `<` and `>` around a key. So it
is left as it is, and the tokens that are meant are *sealed* instead, in the template's source. A seal replaces a
token's first character with a lone surrogate, which no Unicode text has. In a rendered chat, all else is text.
"""

import itertools
import re
import secrets
from collections.abc import Callable, Collection, Iterable, Mapping

from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, pre_tokenizers

_FIRST_SURROGATE = 0xD800
_WINDOW = 2**15
"""Characters that one call searches. The call holds the GIL, and so every stream."""

_BRACKETED = re.compile(r"<.+>|\[.*\w.*\]|◁.+▷|｜.+｜")
_HTML_TAG = re.compile(
    r"</?(a|b|blockquote|body|br|caption|code|div|em|footer|h[1-6]|head|header|hr|html|i|iframe|img|li|ol|p|pre|s|span"
    r"|strong|sub|sup|table|tbody|td|tfoot|th|thead|title|tr|u|ul)>"
)


def is_control(token: AddedToken, template: str) -> bool:
    """Much markup is not flagged as special, as Qwen's `<tool_call>`. Other added tokens are words, spaces or HTML."""
    text = token.content.strip()
    if not text:
        return False
    if token.special or (_BRACKETED.fullmatch(text) and not _HTML_TAG.fullmatch(text)):
        return True
    return bool(re.match(r"[^\w\s▁]+[^\W\d]", text)) and text in template


class Spellings:
    """Finds any of many strings in a text, the longest first."""

    def __init__(self, spellings: Collection[str]) -> None:
        self._pattern = re.compile(_trie_pattern(sorted(spellings)) if spellings else "(?!)")
        self._longest = max(map(len, spellings), default=0)

    def find_all(self, text: str) -> list[str]:
        return self._pattern.findall(text)

    def replace(self, text: str, replacement: Callable[[str], str]) -> str:
        """As `re.sub`, a window at a time."""
        windows = []
        done = 0
        while done < len(text):
            stop = done + _WINDOW
            pieces = []
            for match in self._pattern.finditer(text, done, stop + self._longest):
                if match.start() >= stop:
                    break
                pieces += [text[done : match.start()], replacement(match[0])]
                done = match.end()
            pieces.append(text[done:stop])
            windows.append("".join(pieces))
            done = max(done, stop)
        return "".join(windows)


class ControlTokens:
    def __init__(self, core: Tokenizer, template: str) -> None:
        added = core.get_added_tokens_decoder()
        control = {index: token for index, token in added.items() if is_control(token, template)}
        self.tokens: dict[str, AddedToken] = {token.content: token for token in control.values()}
        self.spellings = Spellings(self.tokens)
        first_characters = sorted({spelling[0] for spelling in self.tokens})
        self._seals = {first: chr(_FIRST_SURROGATE + index) for index, first in enumerate(first_characters)}
        self._unsealed = {self.seal_start(text): text for text in (*self.tokens, *first_characters)}
        self._sealed = Spellings(self._unsealed)
        self._detectors = [_detector(self.tokens, None)]
        if core.normalizer:
            self._detectors.append(_detector(self.tokens, core.normalizer))
        self.strict = StrictTokenizer(core, control)

    def seal(self, text: str) -> str:
        """Make the control tokens that it spells count as such. Not for a client's text."""
        return self.spellings.replace(text, self.seal_start)

    def seal_start(self, text: str) -> str:
        """Of a control token, or of its first characters."""
        return self._seals[text[0]] + text[1:]

    def unseal(self, text: str) -> str:
        return self._sealed.replace(text, self._unsealed.__getitem__)

    def is_forged(self, text: str) -> bool:
        """Whether it spells a control token that is not sealed, as it stands or once it is normalised."""

        def blank(sealed: str) -> str:
            return "\ufffd" if self._unsealed[sealed] in self.tokens else self._unsealed[sealed]

        rest = "\ufffd" + self._sealed.replace(text, blank)
        return any(len(detector.encode_batch_fast([rest])[0]) > 1 for detector in self._detectors)

    def for_strict(self, text: str) -> str:
        """Write the sealed tokens as `strict` reads them."""

        def alias(sealed: str) -> str:
            spelling = self._unsealed[sealed]
            return self.strict.aliases.get(spelling, spelling)

        return self._sealed.replace(text, alias)


class StrictTokenizer:
    """The model's tokenizer, except that it knows control tokens by secret aliases, and their spellings are text.

    A prompt is still encoded whole. Encoding the text between the tokens piece by piece would lose what depends on a
    piece's place: SentencePiece's leading space, and the spaces that a token strips.
    """

    def __init__(self, core: Tokenizer, control: Mapping[int, AddedToken]) -> None:
        secret = secrets.token_urlsafe(9)
        self.aliases = {token.content: f"\1{secret}{index}\1" for index, token in control.items()}
        # A character that the vocabulary lacks still becomes the unknown token.
        unknown = {token.id for token in core.model.tokenize("\U0010ffff")} & control.keys()
        steps = [core.pre_tokenizer] if core.pre_tokenizer else []
        steps += [_cut_apart(control[index].content) for index in unknown]
        self._core = Tokenizer(core.model)  # which shares the vocabulary's memory
        self._core.normalizer = core.normalizer
        self._core.pre_tokenizer = pre_tokenizers.Sequence(steps)

        added = core.get_added_tokens_decoder()
        for index, token in control.items():
            alias = self.aliases[token.content]
            added[index] = AddedToken(alias, lstrip=token.lstrip, rstrip=token.rstrip, normalized=False)
        self._core.add_tokens(list(added.values()))
        self._model_ids = {self._core.token_to_id(token.content): [index] for index, token in added.items()}
        for index in control.keys() - unknown:
            if piece := core.model.id_to_token(index):  # merges may arrive at it, too
                self._model_ids[index] = [token.id for character in piece for token in core.model.tokenize(character)]

        sample = core.encode("a")
        start = next((place for place, sequence in enumerate(sample.sequence_ids) if sequence is not None), 0)
        self._before = sample.ids[:start]
        self._after = sample.ids[start + sample.sequence_ids.count(0) :]

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        tokens = list(self._before) if add_special_tokens else []
        for token in self._core.encode_batch_fast([text])[0].ids:
            tokens += self._model_ids.get(token, (token,))
        tokens += self._after if add_special_tokens else ()
        return tokens


def _detector(spellings: Iterable[str], normalizer: normalizers.Normalizer | None) -> Tokenizer:
    """Gives one token for a text without these. Unlike a regular expression, it releases the GIL."""
    detector = Tokenizer(models.WordLevel({"": 0}, unk_token=""))
    if normalizer:
        # The spellings are normalised too, and must be found without the space that SentencePiece puts first.
        detector.normalizer = normalizers.Sequence([normalizer, normalizers.Replace(Regex(r"\A▁"), "")])
    detector.add_tokens([AddedToken(spelling, normalized=bool(normalizer)) for spelling in spellings])
    return detector


def _cut_apart(spelling: str) -> pre_tokenizers.PreTokenizer:
    return pre_tokenizers.Split(Regex(f"{re.escape(spelling[0])}(?={re.escape(spelling[1:])})"), "isolated")


def _trie_pattern(ordered: list[str]) -> str:
    """A plain list of alternatives would be tried one by one, and a tokenizer may have thousands."""
    if len(ordered) == 1:
        return re.escape(ordered[0])
    groups = itertools.groupby(filter(None, ordered), key=lambda spelling: spelling[0])
    branches = [re.escape(first) + _trie_pattern([spelling[1:] for spelling in group]) for first, group in groups]
    return f"(?:{'|'.join(branches)}){'' if ordered[0] else '?'}"
