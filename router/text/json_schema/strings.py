"""Sets of strings: their terminals, and what llguidance says of them."""

import json
from dataclasses import replace

from batonserve.engine.sampling.grammars import GrammarProbe
from batonserve.errors import RequestError
from batonserve.router.text.json_schema.limits import Budget, Unenforceable
from batonserve.router.text.json_schema.patterns import PatternError, any_character, literal, translate
from batonserve.router.text.json_schema.shapes import Pattern, Strings

_PROBE_STEPS = 500
_MAX_PROBED = 2**16
_CHARACTERS_A_STEP = 16


def string_terminal(strings: Strings, quoted: bool = True) -> str:
    """`quoted` spells them as between JSON's quotes."""
    wanted = [_translate(pattern, quoted) for pattern in strings.patterns if not pattern.negated]
    unwanted = [_translate(pattern, quoted) for pattern in strings.patterns if pattern.negated]
    if strings.excluded:
        spellings = (json.dumps(text, ensure_ascii=False)[1:-1] if quoted else text for text in strings.excluded)
        unwanted.append(" | ".join(map(literal, spellings)))
    if strings.min_length or strings.max_length is not None:
        most = "" if strings.max_length is None else strings.max_length
        wanted.append(f"/{any_character(quoted)}{{{strings.min_length},{most}}}/")
    return " & ".join((wanted or [f"/{any_character(quoted)}*/"]) + [f"~({each})" for each in unwanted])


def _translate(pattern: Pattern, quoted: bool) -> str:
    try:
        return translate(pattern.source, quoted, wide=pattern.negated)
    except PatternError as error:
        raise Unenforceable(pattern.keyword, pattern.place, str(error)) from None


def without_formats(strings: Strings) -> Strings:
    return replace(strings, patterns=tuple(pattern for pattern in strings.patterns if not pattern.is_format))


class StringTests:
    """A client's pattern never reaches Python's `re`, which may backtrack for ever while it holds the GIL."""

    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self._probes: dict[Strings, GrammarProbe | str] = {}

    def is_empty(self, strings: Strings) -> bool:
        """Raises Unenforceable for a pattern that llguidance cannot follow."""
        if strings.max_length is not None and strings.min_length > strings.max_length:
            return True
        if not strings.patterns:
            return strings.max_length == 0 and "" in strings.excluded
        return self._probe(strings).is_empty

    def contains(self, strings: Strings, text: str) -> bool:
        """A value that the schema itself spells out is taken to fit its format."""
        self._budget.spend(1 + len(strings.excluded) // _CHARACTERS_A_STEP)
        too_long = strings.max_length is not None and len(text) > strings.max_length
        if len(text) < strings.min_length or too_long or text in strings.excluded:
            return False
        patterns = without_formats(strings).patterns if strings.patterns else ()
        if not patterns:
            return True
        self._budget.spend(20 + len(text))
        probe = self._probe(Strings(patterns=patterns))
        try:
            return probe.accepts(json.dumps(text, ensure_ascii=False))
        except RequestError as error:
            raise Unenforceable(patterns[0].keyword, patterns[0].place, f"cannot be enforced: {error}") from None

    def compile(self, grammar: str) -> GrammarProbe | str:
        """Or what llguidance has against it."""
        large_classes = grammar.count(r"\p{") - grammar.count(r"\p{Zs}")  # each has hundreds of ranges
        self._budget.spend(_PROBE_STEPS * (1 + large_classes) + len(grammar) // _CHARACTERS_A_STEP)
        if len(grammar) > _MAX_PROBED:
            return "it is too long"
        try:
            return GrammarProbe(grammar)
        except RequestError as error:
            self._budget.spend(20 * _PROBE_STEPS)  # it may have run to llguidance's limits
            return str(error)

    def _probe(self, strings: Strings) -> GrammarProbe:
        if strings not in self._probes:
            self._budget.spend(sum(4 * len(pattern.source) for pattern in strings.patterns))
            # The brackets stand for those around it in a whole grammar, since llguidance limits their depth.
            terminal = rf'"\"" ((((({string_terminal(strings)}))))) "\""'
            self._probes[strings] = self.compile(f"start: STRING\nSTRING: {terminal}")
        probe = self._probes[strings]
        if isinstance(probe, str):
            blamed = strings.patterns[0]
            raise Unenforceable(blamed.keyword, blamed.place, f"cannot be enforced: {probe}")
        return probe
