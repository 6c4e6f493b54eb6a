"""What proposes tokens, and the drafter that needs no model."""

from abc import ABC, abstractmethod

from batonserve.engine.sequence import GeneratingSequence

Lengths = dict[GeneratingSequence, int]
Drafts = dict[GeneratingSequence, list[int]]


class Drafter(ABC):
    @abstractmethod
    def ready(self, sequence: GeneratingSequence) -> bool:
        """Whether it expects to have a draft. The sequence's last token may not be known yet."""

    def prepare(self, sequences: list[GeneratingSequence], adopting: bool) -> bool:
        """Work towards being ready for these, but begin on one only if `adopting`. True if there was work."""
        return False

    @abstractmethod
    def propose(self, wanted: Lengths) -> Drafts:
        """Up to so many tokens for each. No step is in flight."""

    def would_have_guessed(self, sequence: GeneratingSequence) -> bool | None:
        """The last known token, from those before it. None if it had no guess, or if only the device could tell."""
        return None


class Ngrams(Drafter):
    """Finds where a sequence's last tokens came before, and proposes what followed there."""

    def __init__(self, shortest: int, longest: int) -> None:
        self._shortest, self._longest = shortest, longest

    def ready(self, sequence: GeneratingSequence) -> bool:
        return _after_last(_spell(sequence), self._shortest) > 0

    def propose(self, wanted: Lengths) -> Drafts:
        return {sequence: self._continue(sequence, count) for sequence, count in wanted.items()}

    def would_have_guessed(self, sequence: GeneratingSequence) -> bool | None:
        """Only the longest matches count: a short phrase that recurs is over before drafts can gain from it."""
        start = _after_last(_spell(sequence)[:-1], self._longest)
        return sequence.tokens[start] == sequence.tokens[-1] if start else None

    def _continue(self, sequence: GeneratingSequence, count: int) -> list[int]:
        text, start = _spell(sequence), 0
        for length in range(self._shortest, self._longest + 1):
            if not (found := _after_last(text, length)):
                break
            start = found
        following = sequence.tokens[start : start + count] if start else []
        return (following * count)[:count]  # a match near the end is a loop


def _spell(sequence: GeneratingSequence) -> str:
    """A character for each token, because strings have a fast search."""
    sequence.drafts.spelled += "".join(map(chr, sequence.tokens[len(sequence.drafts.spelled) :]))
    return sequence.drafts.spelled


def _after_last(text: str, length: int) -> int:
    """Where the latest earlier copy of the text's last `length` characters ends, or 0."""
    at = text.rfind(text[-length:], 0, len(text) - 1)
    return at + length if text and at >= 0 else 0
