"""Intersection and difference of shapes. Where a result cannot be exact it is a subset, so an answer stays valid."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from fractions import Fraction

from batonserve.router.text.grammar.json_schema import numbers
from batonserve.router.text.grammar.json_schema.limits import Budget
from batonserve.router.text.grammar.json_schema.shapes import (
    ANY_OBJECT,
    ANYTHING,
    NOTHING,
    Arrays,
    Bound,
    Node,
    Numbers,
    Objects,
    Scalar,
    Shape,
    Strings,
    Values,
    distinct,
    exact,
    least,
)
from batonserve.router.text.grammar.json_schema.strings import StringTests
from batonserve.router.text.grammar.json_schema.subschema import is_number

_NUMBER_STEPS = 20
"""Fractions are slow."""


def intersect_strings(first: Strings, second: Strings) -> Strings:
    return Strings(
        max(first.min_length, second.min_length),
        least(first.max_length, second.max_length),
        distinct(first.patterns + second.patterns),
        distinct(first.excluded + second.excluded),
    )


def intersect_numbers(first: Numbers, second: Numbers) -> Numbers:
    low = max(filter(None, (first.low, second.low)), key=lambda bound: (bound.value, bound.exclusive), default=None)
    high = max(filter(None, (first.high, second.high)), key=lambda bound: (-bound.value, bound.exclusive), default=None)
    step = first.step or second.step
    if first.step and second.step:
        common = math.lcm(first.step.numerator, second.step.numerator)
        step = Fraction(common, math.gcd(first.step.denominator, second.step.denominator))
    return Numbers(low, high, step, first.place if second.step in (None, 1) else second.place)


class SetOperations:
    def __init__(self, budget: Budget, tests: StringTests, is_empty: Callable[[Node], bool]) -> None:
        """`is_empty` may say no when it cannot tell. It only keeps impossible objects from multiplying."""
        self._budget = budget
        self._tests = tests
        self._is_empty = is_empty

    def intersect(self, firsts: list[Shape], seconds: list[Shape]) -> list[Shape]:
        self._budget.spend(len(firsts) * len(seconds))
        both = (self._intersect(first, second) for first in firsts for second in seconds)
        return list(dict.fromkeys(filter(None, both)))

    def subtract(self, shape: Shape, other: Shape) -> list[Shape]:
        self._budget.spend()
        match shape, other:
            case Values(), _:
                self._budget.spend(len(shape))
                kept = Values(value for value in shape if self._lacks(other, value))
                return [shape] if len(kept) == len(shape) else [kept] if kept else []
            case Strings(), Values():
                self._budget.spend(len(other) + len(shape.excluded))
                excluded = tuple(value for value in other if isinstance(value, str))
                return [intersect_strings(shape, Strings(excluded=excluded))]
            case Numbers(), Values():
                return self.intersect([shape], list(self._gaps(other)))
            case Strings(), Strings():
                return self.intersect([shape], list(_other_strings(other)))
            case Numbers(), Numbers():
                return self._subtract_numbers(shape, other)
            case Arrays(), Arrays():
                return self.intersect([shape], list(_other_arrays(other)))
            case Objects(), Objects():
                return self.intersect([shape], list(self._other_objects(shape, other)))
        return [shape]

    def value_of(self, objects: Objects, name: str) -> Node:
        if name in objects.properties:
            return objects.properties[name]
        return next((node for keys, node in objects.others if self._tests.contains(keys, name)), NOTHING)

    def _intersect(self, first: Shape, second: Shape) -> Shape | None:
        match first, second:
            case Values(), Values() if len(second) < len(first):
                return self._among(second, first)
            case Values(), _:
                return self._among(first, second)
            case _, Values():
                return self._among(second, first)
            case Strings(), Strings():
                self._budget.spend(sum(len(each.patterns) + len(each.excluded) for each in (first, second)))
                strings = intersect_strings(first, second)
                return strings if least(strings.min_length, strings.max_length) == strings.min_length else None
            case Numbers(), Numbers():
                self._budget.spend(_NUMBER_STEPS)
                both = intersect_numbers(first, second)
                return None if both.low and both.high and both.low.value > both.high.value else both
            case Arrays(), Arrays():
                return self._intersect_arrays(first, second)
            case Objects(), Objects():
                return self._intersect_objects(first, second)
        return None

    def _among(self, values: Values, shape: Shape) -> Values | None:
        if isinstance(shape, Arrays | Objects):
            return None
        self._budget.spend(len(values) * (_NUMBER_STEPS // 4 if isinstance(shape, Numbers) else 1))
        if isinstance(shape, Strings):
            texts = (value for value in values if isinstance(value, str))
            are_free = shape == Strings()
            kept = Values(text for text in texts if are_free or self._tests.contains(shape, text))
        else:
            kept = Values(value for value in values if value in shape)
        return values if len(kept) == len(values) else kept

    def _lacks(self, shape: Shape, value: Scalar) -> bool:
        if isinstance(shape, Strings) and isinstance(value, str):
            return any(self._tests.contains(strings, value) for strings in _other_strings(shape))
        return not (isinstance(shape, Values | Numbers) and value in shape)

    def _gaps(self, values: Values) -> Iterator[Numbers]:
        self._budget.spend(len(values))
        low = None
        for value in sorted(value for value in values if isinstance(value, int | float) and is_number(value)):
            self._budget.spend(_NUMBER_STEPS)
            bound = Bound(exact(value), exclusive=True)
            yield Numbers(low, bound)
            low = bound
        yield Numbers(low)

    def _subtract_numbers(self, shape: Numbers, other: Numbers) -> list[Shape]:
        outside: list[Shape] = []
        if other.low:
            outside.append(Numbers(high=Bound(other.low.value, not other.low.exclusive)))
        if other.high:
            outside.append(Numbers(low=Bound(other.high.value, not other.high.exclusive)))
        inside = intersect_numbers(shape, replace(other, step=None))
        if other.step is None or (shape.step and shape.step % other.step == 0) or numbers.is_empty(inside):
            return self.intersect([shape], outside)
        values = numbers.listed(inside)
        if values is None:
            raise NoComplement("would need the numbers that are not integers, or not multiples")
        self._budget.spend(len(values) * _NUMBER_STEPS)
        return self.intersect([shape], outside) + self.subtract(values, other)

    def _intersect_arrays(self, first: Arrays, second: Arrays) -> Arrays | None:
        length = max(len(first.prefix), len(second.prefix))
        self._budget.spend(3 * length + 3)
        arrays = Arrays(
            tuple(self._both(first.item(index), second.item(index)) for index in range(length)),
            self._both(first.rest, second.rest),
            max(first.min_items, second.min_items),
            least(first.max_items, second.max_items),
            first.unique_at or second.unique_at,
        )
        return arrays if least(arrays.min_items, arrays.max_items) == arrays.min_items else None

    def _intersect_objects(self, first: Objects, second: Objects) -> Objects | None:
        if ANY_OBJECT in (first, second):
            return second if first is ANY_OBJECT else first
        names = first.properties | second.properties
        self._budget.spend(3 + len(first.required) + len(second.required))
        objects = Objects(
            {name: self._both(self.value_of(first, name), self.value_of(second, name)) for name in names},
            distinct(first.required + second.required),
            tuple(self._other_keys(first, second)),
            max(first.min_properties, second.min_properties),
            least(first.max_properties, second.max_properties),
            second.place if second.min_properties or second.max_properties is not None else first.place,
        )
        required = (self.value_of(objects, name) for name in objects.required)
        return None if any(map(self._is_empty, required)) else objects

    def _other_keys(self, first: Objects, second: Objects) -> Iterator[tuple[Strings, Node]]:
        for first_keys, first_value in first.others:
            for second_keys, second_value in second.others:
                keys = self._intersect(first_keys, second_keys)
                if isinstance(keys, Strings):
                    yield keys, self._both(first_value, second_value)

    def _both(self, first: Node, second: Node) -> Node:
        self._budget.spend(1 + len(first.all_of) + len(first.none_of) + len(second.all_of) + len(second.none_of))
        return first if second is ANYTHING else second if first is ANYTHING else first & second

    def _other_objects(self, shape: Objects, other: Objects) -> Iterator[Objects]:
        """The ways in which an object of the shape may fail to be one of the other."""
        for name in other.required:
            yield Objects({name: NOTHING})
        for name in distinct([*shape.properties, *shape.required, *other.properties]):
            self._budget.spend()
            value = self.value_of(other, name)
            if value != ANYTHING:
                yield Objects({name: ANYTHING - value}, required=(name,))
        if other.min_properties:
            yield Objects(max_properties=other.min_properties - 1, place=other.place)
        if other.max_properties is not None:
            yield Objects(min_properties=other.max_properties + 1, place=other.place)
        if not (shape.properties or other.properties):  # two maps
            value = other.others[0][1] if other.others else NOTHING
            if value != ANYTHING:
                yield Objects(others=((Strings(), ANYTHING - value),), min_properties=1)


class NoComplement(Exception):
    """What is left of a shape cannot be written. The message goes on from the keyword that asks for it."""


def _other_strings(strings: Strings) -> Iterator[Strings]:
    if strings.min_length:
        yield Strings(max_length=strings.min_length - 1)
    if strings.max_length is not None:
        yield Strings(min_length=strings.max_length + 1)
    for pattern in strings.patterns:
        yield Strings(patterns=(replace(pattern, negated=True),))


def _other_arrays(arrays: Arrays) -> Iterator[Arrays]:
    """Of the items after the prefix, it is the first that differs."""
    if arrays.min_items:
        yield Arrays(max_items=arrays.min_items - 1)
    if arrays.max_items is not None:
        yield Arrays(min_items=arrays.max_items + 1)
    for index, item in enumerate([*arrays.prefix, arrays.rest][:64]):
        if item != ANYTHING:
            yield Arrays((*[ANYTHING] * index, ANYTHING - item), min_items=index + 1)
