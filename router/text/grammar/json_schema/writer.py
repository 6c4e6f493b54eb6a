"""Writes shapes as the rules of a Lark grammar."""

import itertools
from dataclasses import dataclass

from batonserve.router.text.grammar.json_schema import numbers
from batonserve.router.text.grammar.json_schema.graph import Graph, Writable
from batonserve.router.text.grammar.json_schema.limits import MAX_CHARACTERS, Budget, SchemaError, Unenforceable
from batonserve.router.text.grammar.json_schema.notations import JsonNotation
from batonserve.router.text.grammar.json_schema.shapes import Arrays, Node, Numbers, Objects, Sets, Strings, Values

MAX_NESTING = 128
"""Of objects and arrays that are first used within one another, since the writer recurses."""
MAX_WIDTH = 1024
"""Of the properties that may come next at one point. The work for each token grows faster than their number."""


@dataclass(frozen=True)
class _Member:
    rule: str
    required: bool


class RuleWriter:
    """Writes one rule, with all that it refers to."""

    def __init__(self, graph: Graph, notation: JsonNotation, budget: Budget, room: int) -> None:
        """`room` is in characters."""
        self._graph = graph
        self._notation = notation
        self._comma = notation.comma
        self._budget = budget
        self._room = room
        self._lines: list[str] = []
        self._names: dict[str, str] = {}
        self._written: dict[Writable, str] = {}
        self._numbers = itertools.count()
        self._nesting = 0

    def write(self, shapes: list[Writable]) -> str:
        self._define("start", self._any_of(shapes))
        return "\n".join(["%lark {", *reversed(self._lines), "}"])

    def _define(self, name: str, body: str) -> None:
        self._lines.append(f"{name}: {body}")
        self._take_room(len(self._lines[-1]) + 1)

    def _take_room(self, characters: int) -> None:
        self._budget.spend(1 + characters // 64)
        self._check_room(characters)
        self._room -= characters

    def _check_room(self, characters: int) -> None:
        if characters > self._room:
            raise SchemaError(f"The schema makes a grammar of over {MAX_CHARACTERS} characters.")

    def _name(self, body: str, prefix: str = "r") -> str:
        """A name in capitals makes it a terminal."""
        if body.isalnum():
            return body
        if body not in self._names:
            self._names[body] = f"{prefix}{next(self._numbers)}"
            self._define(self._names[body], body)
        return self._names[body]

    def _value(self, node: Node) -> str:
        return self._any_of(self._graph.shapes(node))

    def _any_of(self, shapes: list[Writable]) -> str:
        """All the scalars become one terminal, which is the least work for the parser."""
        self._check_width([shape for shape in shapes if isinstance(shape, Objects)])
        values = [shape for shape in shapes if isinstance(shape, Values)]
        if len(values) > 1:
            self._budget.spend(sum(map(len, values)))
            shapes = [Values(itertools.chain(*values)), *(shape for shape in shapes if not isinstance(shape, Values))]
        names = list(dict.fromkeys(map(self._shape, shapes)))
        rules = [name for name in names if name.islower()]
        if terminals := [name for name in names if name.isupper()]:
            rules.append(self._name(" | ".join(terminals), "T"))
        return self._name(" | ".join(rules))

    def _check_width(self, kinds: list[Objects]) -> None:
        openings = 0
        for objects in kinds:
            self._budget.spend(1 + len(objects.properties) // 8)
            required = set(objects.required)
            optional = [name not in required for name in objects.properties]
            openings += 1 + sum(itertools.takewhile(bool, optional))
            if openings > MAX_WIDTH or sum(optional) > MAX_WIDTH:
                reason = f"are too many: over {MAX_WIDTH} could come at one point. Make more of them required"
                raise Unenforceable("properties", objects.place, reason)

    def _shape(self, shape: Writable) -> str:
        if shape in self._written:
            return self._written[shape]
        match shape:
            case Values():
                self._budget.spend(len(shape))
                texts = [value for value in shape if isinstance(value, str)]
                self._check_room(sum(len(text) + 3 for text in texts))
                self._written[shape] = self._scalars(self._notation.values(shape), has_strings=bool(texts))
            case Strings():
                self._check_room(sum(map(len, shape.excluded)))
                self._written[shape] = self._strings(shape)
            case Numbers() if numbers.has_terminal(shape):
                self._budget.spend(100)
                self._written[shape] = self._name(numbers.number_terminal(shape), "T")
            case Numbers():
                self._written[shape] = self._name(numbers.multiples_rule(shape))
            case Sets():
                self._written[shape] = self._name(self._set(shape))
            case Arrays() | Objects():
                self._written[shape] = f"r{next(self._numbers)}"  # before its body, which may refer to it
                self._descend(1)
                body = self._array(shape) if isinstance(shape, Arrays) else self._object(shape)
                self._descend(-1)
                self._define(self._written[shape], body)
        return self._written[shape]

    def _descend(self, levels: int) -> None:
        self._nesting += levels
        if self._nesting > MAX_NESTING:
            raise SchemaError(f"The schema is nested too deeply: over {MAX_NESTING} objects and arrays.")

    def _scalars(self, expression: str, has_strings: bool) -> str:
        return self._name(expression, "r" if has_strings and self._notation.has_tokens else "T")

    def _strings(self, strings: Strings) -> str:
        inside = self._name(self._notation.inside(strings), "T")
        return self._scalars(self._notation.quoted(inside), has_strings=True)

    def _keys(self, keys: Strings) -> str:
        bare = self._notation.bare_keys(keys)
        return f"({self._name(bare, 'T')} | {self._shape(keys)})" if bare else self._shape(keys)

    def _array(self, arrays: Arrays) -> str:
        prefix = list(itertools.takewhile(self._graph.is_possible, arrays.prefix))
        items = [self._value(node) for node in prefix]
        needed = arrays.min_items
        if len(prefix) == len(arrays.prefix) and self._graph.is_possible(arrays.rest):
            most = None if arrays.max_items is None else arrays.max_items - len(prefix)
            items.append(self._list(self._value(arrays.rest), needed - len(prefix), most))
        optional = items[needed:]
        self._descend(len(optional) // 2)
        tail = ""
        for item in reversed(optional):
            tail = self._name(f"{item} ({self._comma} {tail})?" if tail else item)
        self._descend(-(len(optional) // 2))
        body = f" {self._comma} ".join(items[:needed])
        if tail:
            body = f"{body} ({self._comma} {tail})?" if body else f"{tail}?"
        return f'"[" {body} "]"'

    def _set(self, sets: Sets) -> str:
        """A rule's parameter has a bit for each value that has come."""
        if sets.max_items == 0:
            return '"[" "]"'
        item = f"r{next(self._numbers)}"
        more = f"r{next(self._numbers)}"
        options = [
            f"({self._notation.values([v])}) {more}::set_bit({bit}) %if bit_clear({bit})"
            for bit, v in enumerate(sets.values)
        ]
        self._define(f"{item}::_", " | ".join(options))
        end = f'"" %if not(bit_count_le(_, {max(sets.min_items - 1, 0)}))'  # a count of 64 cannot be written
        self._define(f"{more}::_", f"{end} | {self._comma} {item}::_ %if bit_count_le(_, {sets.max_items - 1})")
        return f'"[" {item}::0x0 "]"' + ("" if sets.min_items else ' | "[" "]"')

    def _object(self, objects: Objects) -> str:
        required = set(objects.required)
        self._check_room(sum(map(len, objects.properties)))
        members = []
        for name in self._notation.in_order(objects.properties):
            node = objects.properties[name]
            if self._graph.is_possible(node):
                members.append(
                    _Member(f"{self._notation.key(name)} {self._notation.colon} {self._value(node)}", name in required)
                )
        pairs = []
        for keys, node in objects.others:
            if self._graph.is_possible(node):
                pairs.append(f"{self._keys(keys)} {self._notation.colon} {self._value(node)}")
        other = self._name(" | ".join(pairs)) if pairs else None
        most = objects.max_properties
        if objects.min_properties > len(required) or (most is not None and (other or most < len(members))):
            return f'"{{" {self._counted(objects, members, other)} "}}"'
        if other:
            members.append(_Member(self._list(other, 1, None), required=False))
        return f'"{{" {self._members(members)} "}}"'

    def _members(self, members: list[_Member]) -> str:
        first = next((index for index, member in enumerate(members) if member.required), None)
        if first is None:
            return f"({self._some_of(members)})?" if members else ""
        parts = [f"({self._some_of(members[:first])} {self._comma})?"] if first else []
        parts.append(members[first].rule)
        for member in members[first + 1 :]:
            parts.append(f"{self._comma} {member.rule}" if member.required else f"({self._comma} {member.rule})?")
        return " ".join(parts)

    def _some_of(self, members: list[_Member]) -> str:
        """One or more of them, in their order. Halving keeps the rules shallow."""
        if len(members) == 1:
            return members[0].rule
        half = len(members) // 2
        later = self._name(self._some_of(members[half:]))
        return self._name(f"{self._some_of(members[:half])} ({self._comma} {later})? | {later}")

    def _counted(self, objects: Objects, members: list[_Member], other: str | None) -> str:
        """For bounds on the number of properties: a rule for each member, and each number that came before it."""
        fewest = objects.min_properties
        most = objects.max_properties
        enough = max(fewest, 1) if most is None else most
        self._descend(len(members) // 2)
        self._descend(-(len(members) // 2))
        following: dict[int, str] = {}
        for count in range(min(enough, len(members)) + 1):
            options = ['""'] if count >= fewest else []
            if other and count + 1 >= fewest and count != most:  # other keys may repeat, so they count as one
                options.append(
                    f"{self._comma if count else ''} {self._list(other, 1, None if most is None else most - count)}"
                )
            if options:
                following[count] = self._name(" | ".join(options))
        for index, member in reversed(list(enumerate(members))):
            later, following = following, {}
            for count in range(min(enough, index) + 1):
                self._budget.spend()
                after = min(count + 1, enough) if most is None else count + 1
                options = [f"{self._comma if count else ''} {member.rule} {later[after]}"] if after in later else []
                if not member.required and count in later:
                    options.append(later[count])
                if options:
                    following[count] = self._name(" | ".join(options))
        return following[0]

    def _list(self, item: str, fewest: int, most: int | None) -> str:
        """Of at least one item."""
        if most == 1:
            return item
        if fewest <= 1 and most is None:
            return f"{item} ({self._comma} {item})*"
        return f"{item} ({self._comma} {item}){{{max(fewest - 1, 0)},{'' if most is None else most - 1}}}"
