"""Shares a worker among API keys by their weights, and among one key's requests equally, however many answers each has.

- Of the keys that have prompts to compute, the one that has been served least goes first.
- A request's answers take *turns*: one at a time ranks as a request that has just come, and the rest get what is left.
- Whoever has little takes a seat or blocks from whoever has much more.
- Work in the background, such as an audit, goes last and gives way to any other.

With one key, and requests of one answer each, none of this changes anything.
"""

from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable

from batonserve.engine.sequence import Sequence, State
from batonserve.engine.step import Step
from batonserve.engine.waiting_queue import WaitingQueue, by_order

_MOST_CREDIT = 2**15
"""Tokens by which a key may fall behind while it cannot be served, and which it later gets ahead of the others."""
_MUCH_MORE = 2
"""A preemption pauses an answer, so a smaller imbalance is left to the ends of answers."""
_MOST_CLAIMS = 4
"""Of each API key's waiting sequences, those that may take another's place."""


class FairShare:
    def __init__(self, waiting: WaitingQueue) -> None:
        self._waiting = waiting
        self._lines: dict[str, deque[Sequence]] = {}  # by request. The first of each has the turn

    @property
    def has_turns(self) -> bool:
        return bool(self._lines)

    def add(self, sequence: Sequence) -> None:
        """Before it joins the queue."""
        if request := sequence.owner.request:
            line = self._lines.setdefault(request, deque())
            if line:
                sequence.lose_turn()
            line.append(sequence)

    def preempted(self, sequence: Sequence) -> None:
        """It takes its request's turn. Call this before it goes back into the queue."""
        if request := sequence.owner.request:
            line = self._lines.setdefault(request, deque())
            if sequence in line:
                return
            if line:
                line[0].lose_turn()
                self._waiting.reorder(line[0])
            line.appendleft(sequence)
            sequence.has_turn = True
            self._waiting.reorder(sequence)

    def pass_turns(self, now: float) -> None:
        for request, line in list(self._lines.items()):
            while line and not _is_prompt(line[0]):
                line.popleft()
            if not line:
                del self._lines[request]
            elif not line[0].has_turn:
                line[0].take_turn(now)
                self._waiting.reorder(line[0])

    def find_claim(self, holders: list[Sequence], for_seat: bool) -> tuple[Sequence, Sequence] | None:
        """One that waits for a seat or for blocks, and the holder that should give way to it."""
        claimants = [sequence for sequence in self._waiting.heads(_MOST_CLAIMS) if sequence.has_turn]
        if len({(sequence.owner.key, sequence.owner.request) for sequence in holders + claimants}) < 2:
            return None
        if for_seat:
            holdings = Holdings((sequence for sequence in holders if sequence.state is State.RUNNING), lambda _: 1)
        else:
            holdings = Holdings(holders, lambda sequence: len(sequence.tokens))
        for claimant in sorted(claimants, key=self._waiting.place):
            if victim := holdings.victim_for(claimant):
                return claimant, victim
        return None

    def charge(self, step: Step, prompts: Iterable[Sequence]) -> None:
        """Count a step's tokens, while several keys have prompts. `prompts` are those that are running."""
        served = self._waiting.served
        owners = (each.owner for each in (*self._waiting.heads(1), *prompts) if not each.is_background)
        weights = {owner.key: owner.weight for owner in owners}
        if len(weights) < 2:
            served.clear()
            return
        for key in served.keys() - weights.keys():
            del served[key]
        for sequence, count in zip(step.sequences, step.counts, strict=True):
            key = sequence.owner.key
            if key in weights:
                served[key] = served.get(key, 0.0) + count / weights[key]
        most = max(served.values(), default=0.0)
        lifted = {key: max(served.get(key, 0.0), most - _MOST_CREDIT / weight) for key, weight in weights.items()}
        least = min(lifted.values())
        served.update({key: tokens - least for key, tokens in lifted.items()})  # so a key that comes starts level


def _is_prompt(sequence: Sequence) -> bool:
    if sequence.state is State.RUNNING:
        return sequence.computed + 1 < len(sequence.tokens)
    return sequence.state not in (State.PINNED, State.DONE)


class Holdings:
    """What each key and each request has of something that has run out, such as seats."""

    def __init__(self, holders: Iterable[Sequence], size: Callable[[Sequence], int]) -> None:
        self._size = size
        self._of_key = Counter[str]()
        self._of_request = Counter[str]()
        by_key = defaultdict[str, list[Sequence]](list)
        self._in_background: Sequence | None = None
        for sequence in holders:
            if sequence.is_background:
                self._in_background = sequence
                continue
            owner = sequence.owner
            self._of_key[owner.key] += size(sequence)
            self._of_request[owner.request] += size(sequence) if owner.request else 0
            by_key[owner.key].append(sequence)
        self._last = {key: max(sequences, key=self._dispensability) for key, sequences in by_key.items()}
        self._of_richest = max(self._last.values(), key=self._left_to_key, default=None)

    def victim_for(self, claimant: Sequence) -> Sequence | None:
        """One whose key, or else whose request, would still have much more without it."""
        if claimant.is_background:
            return None
        if self._in_background:
            return self._in_background
        owner = claimant.owner
        wanted = self._size(claimant)
        victim = self._of_richest
        if victim and self._left_to_key(victim) >= _MUCH_MORE * (self._of_key[owner.key] + wanted) / owner.weight:
            return victim
        victim = self._last.get(owner.key)
        if not victim or victim.priority < claimant.priority:
            return None
        left = self._of_request[victim.owner.request] - self._size(victim)
        return victim if left >= _MUCH_MORE * (self._of_request[owner.request] + wanted) else None

    def _left_to_key(self, victim: Sequence) -> float:
        return (self._of_key[victim.owner.key] - self._size(victim)) / victim.owner.weight

    def _dispensability(self, sequence: Sequence) -> tuple[int, object]:
        return self._of_request[sequence.owner.request], by_order(sequence)
