"""Compiles grammars against a model's vocabulary, with llguidance."""

import threading

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from batonserve.errors import RequestError
from batonserve.models.loading.source import ModelSource
from batonserve.models.loading.tokenizer_files import tokenizer_json

# With llguidance's own limits, an answer fails midway on 1,000 optional properties, or on the usual pattern for a
# password. The sandbox keeps out the grammars that would come near these at every step.
PARSER_LIMITS = LLParserLimits(
    max_items_in_row=20_000, step_max_items=100_000, step_lexer_fuel=2_000_000, verbose_errors=False
)
UNSATISFIABLE = "no text can satisfy it"
# Sets of tokens that a mask can take whole. llguidance's own are too coarse for a string that nears its maxLength.
# They leave out JavaScript's two further line ends, which a pattern's dot does not match.
_IN_STRING = r'[^"\\\x00-\x1F\x7F\u2028\u2029]'
_SLICES = [
    r"[\x20\x0A\x0D\x09]+",
    *(f"{_IN_STRING}{{1,{most}}}" for most in (2, 4, 6, 8, 10, 14, 30)),
    f"{_IN_STRING}+",
]


def end_token(source: ModelSource) -> int:
    """The token that ends an answer which its grammar accepts."""
    config = source.config
    return next((token for token in config.eos_tokens if 0 <= token < config.vocabulary), config.vocabulary - 1)


def matcher_error(matcher: LLMatcher) -> str | None:
    """Without the lines that quote the grammar."""
    if not matcher.is_error():
        return None
    lines = [line.strip() for line in matcher.get_error().splitlines() if " | " not in line[:8] and "^" not in line]
    return " ".join(line[:200] for line in lines[:3] if line != "<non-verbose/>").replace(
        "NoExtensionBias", UNSATISFIABLE
    )


class Grammars:
    def __init__(self, source: ModelSource) -> None:
        self.vocabulary = source.config.vocabulary
        self.end_token = end_token(source)
        self._source = source
        self._tokenizer: LLTokenizer | None = None
        self._loading = threading.Lock()

    def load(self) -> LLTokenizer:
        """The first call holds the GIL for about a second, so a worker makes it before it serves."""
        with self._loading:
            if self._tokenizer is None:
                try:
                    self._tokenizer = LLTokenizer(
                        tokenizer_json(self._source), self.vocabulary, self.end_token, _SLICES
                    )
                except ValueError as error:
                    raise RequestError(f"this model's tokenizer cannot be used with grammars: {error}") from None
            return self._tokenizer

    def compile(self, grammar: str) -> LLMatcher:
        """Releases the GIL."""
        matcher = LLMatcher(self.load(), grammar, log_level=0, limits=PARSER_LIMITS)
        if error := matcher_error(matcher):
            raise RequestError(error)
        return matcher
