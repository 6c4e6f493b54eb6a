"""Penalties, biases and bans, kept as the kernel's entries. A step changes only the few that its token touches."""

from __future__ import annotations

import copy
import itertools
from collections import Counter, defaultdict

import numpy as np

from batonserve.kernels.edits import ENTRY_WORDS, PENALTY, SHIFT, TOKEN
from batonserve.messages import Record

_BANNED = -1e20
"""Finite, so that a grammar which allows nothing but banned tokens still has its way."""


class Penalties:
    def __init__(self, record: Record) -> None:
        self._params = params = record.params
        self._prompt_length = self._length = record.prompt_length
        self._stop_tokens = record.stop_tokens
        self._penalised = bool(params.presence_penalty or params.frequency_penalty or params.repetition_penalty != 1)
        self._bias = params.logit_bias or {}
        self._counts: Counter[int] = Counter()  # of generated tokens
        self._banned: set[int] = set()
        self._bans: dict[tuple[int, ...], list[int]] = defaultdict(list)  # a run's start: the tokens that complete it
        for run in record.banned:
            self._bans[run[:-1]].append(run[-1])
        self._ban_lengths = {len(start) for start in self._bans}

        self._older, self._newer = self._halves(record.prompt_length)
        counted = record.tokens[self._older : record.prompt_length] if params.repetition_penalty != 1 else []
        self._last_places = dict(zip(counted, itertools.count(self._older), strict=False))
        self._slots = dict(zip(self._last_places, itertools.count(), strict=False))
        self._entries = np.zeros((len(self._slots) + 64, ENTRY_WORDS), np.int32)
        self.entries[:, TOKEN] = list(self._slots)
        self.entries.view(np.float32)[:, PENALTY] = list(map(self._repetition_penalty, self._last_places.values()))
        for token in self._bias:
            self._write(token)

    @property
    def entries(self) -> np.ndarray:
        return self._entries[: len(self._slots)]

    def fork(self) -> Penalties:
        twin = copy.copy(self)
        twin._counts = self._counts.copy()
        twin._last_places = self._last_places.copy()
        twin._slots = self._slots.copy()
        twin._entries = self._entries.copy()
        return twin

    def follow(self, tokens: list[int]) -> None:
        """Take in the tokens generated since the last call."""
        changed = self._count(tokens) if self._penalised else set()
        for token in changed | self._ban(tokens):
            self._write(token)

    def _count(self, tokens: list[int]) -> set[int]:
        """Gives the tokens whose penalty may have changed."""
        fresh = tokens[self._length :]
        self._counts.update(fresh)
        self._last_places.update(zip(fresh, itertools.count(self._length), strict=False))
        self._length = len(tokens)
        older, newer = self._halves(len(tokens))
        changed = {*fresh, *tokens[self._older : older], *tokens[self._newer : newer]}
        self._older, self._newer = older, newer
        return changed

    def _ban(self, tokens: list[int]) -> set[int]:
        """Gives the tokens whose ban has begun or ended."""
        generated = len(tokens) - self._prompt_length
        banned = set(self._stop_tokens if generated < self._params.min_tokens else ())
        for length in self._ban_lengths:
            if length <= generated:
                banned.update(self._bans.get(tuple(tokens[len(tokens) - length :]), ()))
        changed = banned ^ self._banned
        self._banned = banned
        return changed

    def _halves(self, length: int) -> tuple[int, int]:
        """Where the older and the newer half of the repetition penalty's range begin. Without a slope it is all new."""
        counted = min(self._params.repetition_penalty_range or length, length)
        sloped = self._params.repetition_penalty_slope < 1 < self._params.repetition_penalty
        return length - counted, length - (counted // 2 if sloped else counted)

    def _repetition_penalty(self, last_place: int) -> float:
        full = self._params.repetition_penalty
        if last_place >= self._newer:
            return full
        return 1 + (full - 1) * self._params.repetition_penalty_slope if last_place >= self._older else 1.0

    def _write(self, token: int) -> None:
        slot = self._slots.setdefault(token, len(self._slots))
        if slot == len(self._entries):
            self._entries = np.concatenate([self._entries, np.zeros_like(self._entries)])
        count = self._counts[token]
        penalty = self._params.frequency_penalty * count + self._params.presence_penalty if count else 0.0
        self._entries[slot, TOKEN] = token
        reals = self._entries.view(np.float32)
        reals[slot, PENALTY] = self._repetition_penalty(self._last_places.get(token, -1))
        reals[slot, SHIFT] = _BANNED if token in self._banned else self._bias.get(token, 0) - penalty
