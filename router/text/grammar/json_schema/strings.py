"""Sets of strings: their terminals, and what llguidance says of them."""

import json
from dataclasses import replace

from batonserve.router.text.grammar.json_schema.limits import Budget, Unenforceable
from batonserve.router.text.grammar.json_schema.patterns import PatternError, any_character, literal, translate
from batonserve.router.text.grammar.json_schema.shapes import Pattern, Strings
from batonserve.router.text.grammar.pattern_sandbox import CPU_SECONDS, TOO_SLOW, PatternSandbox, Verdict

_QUESTION_STEPS = 50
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
    """Raises Unenforceable for a pattern that llguidance cannot follow."""

    def __init__(self, budget: Budget, sandbox: PatternSandbox) -> None:
        self._budget = budget
        self._sandbox = sandbox
        self._grammars: dict[Strings, str] = {}
        self._verdicts: dict[tuple[str, str | None], Verdict] = {}

    def is_empty(self, strings: Strings) -> bool:
        if strings.max_length is not None and strings.min_length > strings.max_length:
            return True
        if not strings.patterns:
            return strings.max_length == 0 and "" in strings.excluded
        if strings.patterns[0].is_format and strings == Strings(patterns=strings.patterns[:1]):
            return False
        return self._ask_about(strings, None)

    def contains(self, strings: Strings, text: str) -> bool:
        """A value that the schema itself spells out is taken to fit its format."""
        self._budget.spend(1 + len(strings.excluded) // _CHARACTERS_A_STEP)
        too_long = strings.max_length is not None and len(text) > strings.max_length
        if len(text) < strings.min_length or too_long or text in strings.excluded:
            return False
        patterns = without_formats(strings).patterns if strings.patterns else ()
        if not patterns:
            return True
        self._budget.spend(len(text) // _CHARACTERS_A_STEP)
        return self._ask_about(Strings(patterns=patterns), json.dumps(text, ensure_ascii=False))

    def ask(self, grammar: str, text: str | None = None) -> Verdict:
        """Whether it accepts the text, or without one, whether it is empty."""
        if (grammar, text) not in self._verdicts:
            self._budget.spend(_QUESTION_STEPS + len(grammar) // 256)
            if self._budget.pattern_seconds + self._sandbox.cpu_seconds >= CPU_SECONDS:
                return TOO_SLOW
            verdict = self._sandbox.is_empty(grammar) if text is None else self._sandbox.accepts(grammar, text)
            self._verdicts[grammar, text] = verdict
        return self._verdicts[grammar, text]

    def _ask_about(self, strings: Strings, text: str | None) -> bool:
        if strings not in self._grammars:
            self._budget.spend(sum(len(text) // _CHARACTERS_A_STEP for text in strings.excluded))
            self._budget.spend(sum(4 * len(pattern.source) for pattern in strings.patterns))
            terminal = string_terminal(strings)
            self._budget.spend(len(terminal) // _CHARACTERS_A_STEP)
            # The brackets stand for those around it in a whole grammar, since llguidance limits their depth.
            self._grammars[strings] = f'start: STRING\nSTRING: "\\"" ((((((({terminal}))))))) "\\""'
        verdict = self.ask(self._grammars[strings], text)
        if isinstance(verdict, str):
            blamed = strings.patterns[0]
            raise Unenforceable(blamed.keyword, blamed.place, f"cannot be enforced: {verdict}")
        return verdict
