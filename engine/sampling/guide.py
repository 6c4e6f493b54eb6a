"""Which tokens may come next: reasoning is free until its budget is spent, and the answer follows the grammar.

`allowed_token_ids` holds throughout.
"""

from __future__ import annotations

import copy
import json

import numpy as np
from llguidance import LLMatcher

from batonserve.engine.sampling.grammars import Grammars, matcher_error
from batonserve.messages import Record
from batonserve.thinking import Marker, Section, Thinking


class ThinkingTracker:
    """Follows the markers in an answer's bytes. The ingress finds them at the same tokens, in its text."""

    def __init__(self, thinking: Thinking, grammars: Grammars) -> None:
        self.section: Section = thinking.first
        self._tokenizer = grammars.load()
        self.start = Marker(thinking.start, self._spell)
        self.end = Marker(thinking.end, self._spell)
        self.begun = b""
        """So much of the next marker has come."""

    def take(self, token: int) -> None:
        if self.section == "undecided":
            self._decide(token)
        elif self.section == "reasoning":
            self._reason(token)

    def _decide(self, token: int) -> None:
        spelled = (self.begun + self._spell(token)).lstrip()
        is_text = self.start.token is None
        self.begun = b""
        if token == self.start.token or (is_text and spelled.startswith(self.start.spelling)):
            self.section = "reasoning"
        elif not spelled or (is_text and self.start.spelling.startswith(spelled)):
            self.begun = spelled
        else:
            self.section = "answer"

    def _reason(self, token: int) -> None:
        if self.end.token is not None:
            self.section = "answer" if token == self.end.token else "reasoning"
            return
        end = self.end.spelling
        spelled = self.begun + self._spell(token)
        if end in spelled:
            self.section = "answer"
        self.begun = next((end[:size] for size in range(len(end) - 1, 0, -1) if spelled.endswith(end[:size])), b"")

    def _spell(self, token: int) -> bytes:
        return bytes(self._tokenizer.decode_bytes([token]))


class Guide:
    def __init__(self, record: Record, grammars: Grammars) -> None:
        self.error: str | None = None
        self._end_token = grammars.end_token
        self._stop_tokens = record.stop_tokens
        self._allowed = np.frombuffer(record.allowed, np.uint32) if record.allowed else None
        self._budget = record.params.reasoning_max_tokens
        self._tracker = None
        if record.thinking and (record.grammar is not None or self._budget is not None):
            self._tracker = ThinkingTracker(record.thinking, grammars)
        self._owed: tuple[int, ...] = ()  # the rest of a marker, which must come next

        # Each section's matcher as it is at the section's start. Forks share these, so only copies take tokens.
        self._answer_matcher = None if record.grammar is None else grammars.compile(record.grammar)
        self._reasoning_matcher = None
        if self._tracker and self._answer_matcher and self._tracker.end.token is None:
            self._reasoning_matcher = grammars.compile(_up_to(self._tracker.end.spelling))
        self._matcher: LLMatcher | None = None
        self._begin_section()

    @property
    def restricts(self) -> bool:
        return self._answer_matcher is not None or bool(self._owed) or self._allowed is not None

    @property
    def active_matcher(self) -> LLMatcher | None:
        return None if self._owed else self._matcher

    @property
    def may_end(self) -> bool:
        """Within a marker, or a grammar that is unfinished, a stop token is a token like any other."""
        if self._owed or (self._answer_matcher and self._section == "reasoning"):
            return False
        return self._matcher is None or self._matcher.is_accepting()

    @property
    def _section(self) -> Section:
        return self._tracker.section if self._tracker else "answer"

    def fork(self) -> Guide:
        twin = copy.copy(self)
        twin._tracker = copy.copy(self._tracker)
        twin._matcher = self._matcher and self._matcher.deep_copy()
        return twin

    def take(self, token: int) -> None:
        tracker = self._tracker
        before = self._section
        if tracker:
            tracker.take(token)
        if (before == "reasoning") != (self._section == "reasoning"):
            self._begin_section()
        elif self._owed:
            self._owed = self._owed[1:]
        elif tracker and self._section == "undecided" and self._matcher and not self._matcher.validate_tokens([token]):
            self._owed = tracker.start.rest_after(tracker.begun)  # only the marker goes on from here
        elif self._matcher:
            self._matcher.consume_token(token)
        if tracker and before == "reasoning" and self._budget and token != tracker.start.token:
            self._budget -= 1
            self._check_budget()

    def complete(self, mask: np.ndarray) -> None:
        """`mask` has the active matcher's bits, if there is one."""
        self._follow_grammar(mask)
        if self._allowed is None:
            return
        if (mask & self._allowed).any():
            mask &= self._allowed
        else:
            self.error = self.error or "none of the tokens that it allows next is among allowed_token_ids"

    def _follow_grammar(self, mask: np.ndarray) -> None:
        if matcher := self.active_matcher:
            self.error = matcher_error(matcher)
            if mask[self._end_token >> 5] >> (self._end_token & 31) & 1:
                _allow(mask, *self._stop_tokens)
            if self._tracker and self._section == "undecided":
                _allow(mask, *self._tracker.start.rest_after(self._tracker.begun)[:1])
            return
        mask[:] = 0
        if self._owed:
            _allow(mask, self._owed[0])
            return
        if self._answer_matcher is not None:  # the grammar's answer is still to come
            _allow(mask, *self._stop_tokens)
        np.invert(mask, out=mask)

    def _begin_section(self) -> None:
        fresh = self._reasoning_matcher if self._section == "reasoning" else self._answer_matcher
        self._matcher = fresh and fresh.deep_copy()
        self._owed = ()
        self._check_budget()

    def _check_budget(self) -> None:
        if self._tracker and self._section == "reasoning" and self._budget == 0:
            end = self._tracker.end
            self._owed = end.rest_after(self._tracker.begun) or end.tokens


def _up_to(marker: bytes) -> str:
    """Reasoning that ends in text. No token may reach from that into the answer, which has a grammar of its own."""
    quoted = json.dumps(marker.decode(errors="replace"), ensure_ascii=False)
    return f"start: thought /[ \\n]*/\nthought[lazy]: /(?s:.*)/ {quoted}"


def _allow(mask: np.ndarray, *tokens: int) -> None:
    for token in tokens:
        mask[token >> 5] |= np.uint32(1 << (token & 31))
