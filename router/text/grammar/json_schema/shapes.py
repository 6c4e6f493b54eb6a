"""What a schema comes to: a list of *shapes*, each of them a set of values of one type, without any applicator."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any

from batonserve.router.text.grammar.json_schema.subschema import Subschema

Scalar = str | int | float | bool | None


@dataclass(frozen=True)
class Node:
    """The values that fit each of `all_of` and none of `none_of`. It is read only when needed, so it may recur."""

    all_of: tuple[Subschema, ...] = ()
    none_of: tuple[Node, ...] = ()

    def __and__(self, other: Node) -> Node:
        if NOTHING in (self, other):
            return NOTHING
        return Node(distinct(self.all_of + other.all_of), distinct(self.none_of + other.none_of))

    def __sub__(self, other: Node) -> Node:
        return self if other == NOTHING else self & Node(none_of=(other,))

    @property
    def place(self) -> str:
        return self.all_of[0].place if self.all_of else "#"


ANYTHING = Node()
NOTHING = Node(none_of=(ANYTHING,))


class Values:
    def __init__(self, values: Iterable[Scalar]) -> None:
        self._values = {_identity(value): value for value in values}

    def __contains__(self, value: Any) -> bool:
        return _identity(value) in self._values

    def __iter__(self) -> Iterator[Scalar]:
        return iter(self._values.values())

    def __len__(self) -> int:
        return len(self._values)


def _identity(value: Scalar) -> tuple[bool, Scalar]:
    """In JSON 1 is 1.0, but unlike in Python it is not true."""
    return isinstance(value, bool), value


@dataclass(frozen=True)
class Pattern:
    source: str
    keyword: str
    place: str = field(compare=False)
    negated: bool = False

    @property
    def is_format(self) -> bool:
        """Then it is Baton's own, and narrower than what a validator takes."""
        return self.keyword == "format"


@dataclass(frozen=True)
class Strings:
    min_length: int = 0
    max_length: int | None = None
    patterns: tuple[Pattern, ...] = ()
    excluded: tuple[str, ...] = ()


@dataclass(frozen=True)
class Bound:
    value: Fraction
    exclusive: bool = False


@dataclass(frozen=True)
class Numbers:
    low: Bound | None = None
    high: Bound | None = None
    step: Fraction | None = None
    """They are multiples of it. It is 1 for integers."""
    place: str = field(default="#", compare=False)
    """Of the step."""

    def __contains__(self, value: Scalar) -> bool:
        if isinstance(value, bool) or not isinstance(value, int | float):
            return False
        number = exact(value)
        low, high = self.low, self.high
        if low and (number <= low.value if low.exclusive else number < low.value):
            return False
        if high and (number >= high.value if high.exclusive else number > high.value):
            return False
        return self.step is None or number % self.step == 0


@dataclass(frozen=True)
class Arrays:
    prefix: tuple[Node, ...] = ()
    rest: Node = ANYTHING
    min_items: int = 0
    max_items: int | None = None
    unique_at: str | None = None
    """The place of `uniqueItems`."""

    def item(self, index: int) -> Node:
        return self.prefix[index] if index < len(self.prefix) else self.rest


@dataclass(frozen=True)
class Sets:
    """Arrays of distinct values from a short list."""

    values: Values
    min_items: int
    max_items: int


@dataclass(frozen=True, eq=False)
class Objects:
    properties: dict[str, Node] = field(default_factory=dict)
    required: tuple[str, ...] = ()
    others: tuple[tuple[Strings, Node], ...] = ((Strings(), ANYTHING),)
    """The keys that may come besides those in `properties`, and their values."""
    min_properties: int = 0
    max_properties: int | None = None
    place: str = "#"


Shape = Values | Strings | Numbers | Arrays | Objects

NULL = Values([None])
BOOLEANS = Values([True, False])
ANY_OBJECT = Objects()
EVERYTHING: list[Shape] = [NULL, BOOLEANS, Numbers(), Strings(), Arrays(), ANY_OBJECT]


def exact(number: int | float) -> Fraction:
    """The number as it was written, so that 0.3 is a multiple of 0.1."""
    return Fraction(number) if number == math.floor(number) else Fraction(repr(number))


def least(first: int | None, second: int | None) -> int | None:
    """Of two upper bounds, where None is no bound."""
    return second if first is None else first if second is None else min(first, second)


def distinct(items: Iterable[Any]) -> tuple[Any, ...]:
    return tuple(dict.fromkeys(items))
