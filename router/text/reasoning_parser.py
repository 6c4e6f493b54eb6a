"""Parts an answer's reasoning from the rest of it, a token at a time."""

from batonserve.router.text.tokenizer import Tokenizer
from batonserve.router.text.tool_syntax.cursor import tag_search
from batonserve.thinking import Marker, Section, Thinking

NO_TOKEN = -1
"""For text that comes without one."""


class ReasoningParser:
    def __init__(self, tokenizer: Tokenizer, thinking: Thinking, continues: bool, is_exact: bool) -> None:
        """Line breaks after a marker are dropped, unless the text `continues` a client's, or a grammar `is_exact`."""
        self.section: Section = thinking.first
        self.length = 0
        """Tokens of reasoning, with its markers."""
        self._special_ids = tokenizer.special_ids
        self._start = Marker(thinking.start, tokenizer.spell)
        self._end = Marker(thinking.end, tokenizer.spell)
        self._start_text = self._start.spelling.decode(errors="replace")
        self._end_text = self._end.spelling.decode(errors="replace")
        self._is_exact = is_exact
        self._is_new = self.section == "reasoning" and not continues
        self._space: list[str] = []  # that an undecided answer begins with
        self._held = ""  # may turn out to begin a marker
        self._undecided = 0  # tokens

    def awaits(self, token: int) -> bool:
        """Whether it would be part of a marker, if it came next."""
        if self.section == "answer":
            return False
        return token in self._start.tokens or (self.section == "reasoning" and token in self._end.tokens)

    def feed(self, token: int, text: str) -> tuple[str, str]:
        """Gives the reasoning and the answer that are certain by now. `text` is what the token completes."""
        if self.section == "answer":
            return "", self._trim(text)
        if self.section == "undecided":
            return self._decide(token, text)
        self.length += token != NO_TOKEN
        return self._reason(token, text)

    def flush(self, is_cut: bool) -> tuple[str, str]:
        """What was held back. The start of a tag is dropped if the answer `is_cut` within it."""
        held = "" if is_cut and not self._held[:1].isalpha() else self._held
        return (self._trim(held), "") if self.section == "reasoning" else ("", "".join(self._space) + held)

    def _decide(self, token: int, text: str) -> tuple[str, str]:
        self._undecided += 1
        if not self._held:
            self._space.append(text[: len(text) - len(text.lstrip())])
        begun = self._held + text if self._held else text.lstrip()
        is_text = self._start.token is None
        if begun.startswith(self._start_text) and (is_text or token == self._start.token):
            self.length = self._undecided
            self._enter("reasoning")
            return self._reason(NO_TOKEN, begun.removeprefix(self._start_text))
        may_begin = self._start_text.startswith(begun) if is_text else not begun
        if may_begin and (text or token not in self._special_ids):
            self._held = begun
            return "", ""
        answer = "".join(self._space) + begun
        self._enter("answer")
        self._is_new = False
        return "", answer

    def _reason(self, token: int, text: str) -> tuple[str, str]:
        if token == self._start.token:  # a model may repeat the one that its prompt ends with
            thought = self._trim(text.removesuffix(self._start_text))
            self._is_new = True
            return thought, ""
        if self._end.token is not None:
            if token != self._end.token:
                return self._trim(text), ""
            thought = self._trim(text.removesuffix(self._end_text))
            self._enter("answer")
            return thought, ""
        text = self._held + text
        thought, found, answer = text.partition(self._end_text)
        if found:
            thought = self._trim(thought)
            self._enter("answer")
            return thought, self._trim(answer.lstrip())
        safe = tag_search((self._end_text,)).partial_start(text)
        self._held = text[safe:]
        return self._trim(text[:safe]), ""

    def _enter(self, section: Section) -> None:
        self.section = section
        self._space.clear()
        self._held = ""
        self._is_new = not (section == "answer" and self._is_exact)

    def _trim(self, text: str) -> str:
        if self._is_new:
            text = text.lstrip("\n" if self._end.token is not None else None)
            self._is_new = not text
        return text
