"""All that an answer can reach from a schema's root, cut down to the shapes that it can also finish.

A grammar with a branch that cannot be finished would fail in mid-answer.
"""

from collections.abc import Iterator
from dataclasses import replace
from fractions import Fraction

from batonserve.router.text.grammar.json_schema import numbers
from batonserve.router.text.grammar.json_schema.keywords import CONSTRAINTS, node_of
from batonserve.router.text.grammar.json_schema.limits import SchemaError, Unenforceable
from batonserve.router.text.grammar.json_schema.reader import Reader
from batonserve.router.text.grammar.json_schema.set_operations import intersect_numbers, intersect_strings
from batonserve.router.text.grammar.json_schema.shapes import (
    NOTHING,
    Arrays,
    Node,
    Numbers,
    Objects,
    Scalar,
    Sets,
    Shape,
    Strings,
    Values,
)
from batonserve.router.text.grammar.json_schema.strings import StringTests, without_formats
from batonserve.router.text.grammar.json_schema.subschema import Document

MAX_SET_VALUES = 64
"""llguidance's rules remember 64 bits."""
_MAX_REMAINDERS = 4096
"""llguidance has a state for each remainder and digit, and runs out of them in mid-answer."""

Writable = Shape | Sets


class Graph:
    def __init__(self, document: Document, tests: StringTests) -> None:
        self.root = node_of(document.root)
        self._lenient = document.lenient
        self._budget = document.budget
        self._tests = tests
        self._reader = Reader(document, self._tests)
        self._settled: dict[Shape, Writable | None] = {}
        self._shapes: dict[Node, list[Writable]] = {}
        self._possible: set[Node] = set()
        self._explore()
        self._find_possible()
        if self.root not in self._possible:
            raise SchemaError(self._why_impossible())

    def is_possible(self, node: Node) -> bool:
        return node in self._possible

    def shapes(self, node: Node) -> list[Writable]:
        return [shape for shape in self._shapes[node] if self._can_finish(shape)]

    def _explore(self) -> None:
        pending = [self.root]
        while pending:
            node = pending.pop()
            self._budget.spend(2)
            if node in self._shapes:
                continue
            shapes = self._reader.shapes(node)
            self._budget.spend(len(shapes))
            for shape in shapes:
                if shape not in self._settled:
                    self._settled[shape] = self._settle(shape)
                    pending += _children(self._settled[shape])
            self._shapes[node] = list(filter(None, map(self._settled.get, shapes)))

    def _find_possible(self) -> None:
        """A node is possible once one of its shapes needs only possible nodes. Children mostly come later."""
        unknown = list(reversed(self._shapes))
        while True:
            for node in unknown:
                if any(map(self._can_finish, self._shapes[node])):
                    self._possible.add(node)
            left = [node for node in unknown if node not in self._possible]
            if len(left) == len(unknown):
                return
            unknown = left

    def _can_finish(self, shape: Writable) -> bool:
        needed = _needed(shape)
        self._budget.spend(1 + len(needed))
        if not self._possible.issuperset(needed):
            return False
        if isinstance(shape, Objects) and shape.min_properties:
            self._budget.spend(len(shape.properties))
            listed = sum(node in self._possible for node in shape.properties.values())
            return listed + any(node in self._possible for _, node in shape.others) >= shape.min_properties
        return True

    def _why_impossible(self) -> str:
        node = self.root
        seen = set()
        while node not in seen:
            seen.add(node)
            needed = (child for shape in self._shapes[node] for child in _needed(shape))
            cause = next((child for child in needed if child not in self._possible and child.all_of), None)
            if cause is None:
                keywords = dict.fromkeys(name for part in node.all_of for name in part.keywords if name in CONSTRAINTS)
                return f"No value can satisfy the schema at {node.place}, with its {', '.join(keywords) or 'not'}."
            node = cause
        return f"No value can satisfy the schema at {node.place}: through a $ref, it requires itself without end."

    def _settle(self, shape: Shape) -> Writable | None:
        """In the form that is written, or None if it has no value."""
        match shape:
            case Strings():
                return self._settle_strings(shape)
            case Numbers():
                return self._settle_numbers(shape)
            case Arrays():
                return self._settle_arrays(shape)
            case Objects():
                return self._settle_objects(shape)
        return shape

    def _settle_strings(self, strings: Strings) -> Strings | None:
        # zod writes a format's name beside its own pattern for it, and only the pattern binds.
        attempts = [strings]
        if without_formats(strings).patterns not in ((), strings.patterns):
            attempts.append(without_formats(strings))
        if self._lenient:
            attempts.append(replace(strings, patterns=()))
        for attempt in attempts[:-1]:
            try:
                if not self._tests.is_empty(attempt):
                    return attempt
            except Unenforceable:
                continue
        return None if self._tests.is_empty(attempts[-1]) else attempts[-1]

    def _settle_numbers(self, shape: Numbers) -> Numbers | Values | None:
        self._budget.spend(100)
        if numbers.is_empty(shape):
            return None
        exact = intersect_numbers(shape, numbers.exact_as_doubles(shape.step))
        shape = shape if numbers.is_empty(exact) else exact
        if numbers.has_terminal(shape):
            return shape
        if values := numbers.listed(shape):
            self._budget.spend(5 * len(values))
            return values
        assert shape.step is not None
        is_small = shape.step.numerator <= _MAX_REMAINDERS
        if is_small and self._tests.ask(f"start: {numbers.multiples_rule(shape)}") is False:
            return shape
        self._refuse("multipleOf", shape.place, f"needs bounds that leave at most {numbers.MAX_LISTED} values")
        return replace(shape, step=None if shape.step.denominator > 1 else Fraction(1))

    def _settle_arrays(self, arrays: Arrays) -> Arrays | Sets | None:
        most = arrays.max_items
        if most is not None and most < arrays.min_items:
            return None
        if most is not None and most <= len(arrays.prefix):  # the rest is out of reach, whatever it holds
            arrays = replace(arrays, prefix=arrays.prefix[:most], rest=NOTHING)
        if arrays.unique_at is None or most in (0, 1):
            return arrays
        values = None if arrays.prefix else self._few_values(arrays.rest)
        if values is None:
            reason = f"can be enforced only for items from an enum or a range of up to {MAX_SET_VALUES} values"
            self._refuse("uniqueItems", arrays.unique_at, f"{reason}. Use a list, and drop its duplicates afterwards")
            return arrays
        if arrays.min_items > len(values):
            return None
        return Sets(values, arrays.min_items, min(len(values), len(values) if most is None else most))

    def _few_values(self, node: Node) -> Values | None:
        found: list[Scalar] = []
        for shape in self._reader.shapes(node):
            self._budget.spend(4 * MAX_SET_VALUES)
            values = numbers.listed(shape, MAX_SET_VALUES) if isinstance(shape, Numbers) else shape
            if not isinstance(values, Values) or len(values) > MAX_SET_VALUES:
                return None
            found += values
        values = Values(found)
        return values if len(values) <= MAX_SET_VALUES else None

    def _settle_objects(self, objects: Objects) -> Objects | None:
        fewest = max(len(objects.required), objects.min_properties)
        if objects.max_properties is not None and objects.max_properties < fewest:
            return None
        properties = objects.properties | {name: self._reader.sets.value_of(objects, name) for name in objects.required}
        others = []
        for keys, node in objects.others:
            self._budget.spend(len(properties))
            unlisted = intersect_strings(keys, Strings(excluded=tuple(properties)))
            if node != NOTHING and not self._tests.is_empty(unlisted):
                others.append((unlisted, node))
        objects = replace(objects, properties=properties, others=tuple(others))
        if others and objects.min_properties > len(properties) + 1:
            reason = "needs several keys that are not in properties, and a grammar cannot keep them from repeating"
            self._refuse("minProperties", objects.place, reason)
            return replace(objects, min_properties=1)
        return objects

    def _refuse(self, keyword: str, place: str, reason: str) -> None:
        if not self._lenient:
            raise Unenforceable(keyword, place, reason)


def _children(shape: Writable | None) -> Iterator[Node]:
    if isinstance(shape, Arrays):
        yield from (*shape.prefix, shape.rest)
    elif isinstance(shape, Objects):
        yield from shape.properties.values()
        yield from (node for _, node in shape.others)


def _needed(shape: Writable) -> list[Node]:
    """The nodes without which it has no value."""
    if isinstance(shape, Arrays):
        return [*shape.prefix, shape.rest][: shape.min_items]
    if isinstance(shape, Objects):
        return [shape.properties[name] for name in shape.required]
    return []
