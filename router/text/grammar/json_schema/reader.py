"""Reads a node into shapes, working out `$ref`, `allOf`, `anyOf`, `oneOf`, `not`, `if` and dependencies."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator
from dataclasses import replace

from batonserve.router.text.grammar.json_schema.keywords import KeywordReader, node_of
from batonserve.router.text.grammar.json_schema.limits import MAX_DEPTH, SchemaError, Unenforceable
from batonserve.router.text.grammar.json_schema.set_operations import NoComplement, SetOperations
from batonserve.router.text.grammar.json_schema.shapes import (
    ANYTHING,
    EVERYTHING,
    NOTHING,
    NULL,
    Node,
    Objects,
    Shape,
    Strings,
    Values,
    distinct,
)
from batonserve.router.text.grammar.json_schema.strings import StringTests
from batonserve.router.text.grammar.json_schema.subschema import Document, Subschema

_NOT_OBJECTS = [shape for shape in EVERYTHING if not isinstance(shape, Objects)]
_PART_STEPS = 8


class _Cycle(SchemaError):
    pass


class SupersetReader:
    """Its shapes have every valid value, and maybe more. They are what a `not` must keep out."""

    _SUPERSET = True

    def __init__(self, document: Document, tests: StringTests) -> None:
        self.sets = SetOperations(document.budget, tests, self._is_surely_empty)
        self._document = document
        self._keywords = KeywordReader(tests, document.lenient, self._SUPERSET)
        self._parts: dict[Subschema, list[Shape]] = {}
        self._nodes: dict[Node, list[Shape]] = {ANYTHING: EVERYTHING, NOTHING: []}
        self._reading: list[Subschema] = []
        self._peeking = False

    def shapes(self, node: Node) -> list[Shape]:
        if node not in self._nodes:
            self._nodes[node] = self._read_node(node)
        return self._nodes[node]

    def _read_node(self, node: Node) -> list[Shape]:
        shapes = EVERYTHING
        for part in node.all_of:
            shapes = self._narrow(shapes, self._part(part))
        return shapes

    def _part(self, part: Subschema) -> list[Shape]:
        if part in self._parts:
            return self._parts[part]
        if part in self._reading:
            raise _Cycle(f"The schema's $ref at {self._reading[-1].place} leads back to itself.")
        if len(self._reading) >= MAX_DEPTH:
            raise SchemaError(
                f"The schema is nested too deeply at {part.place}: over {MAX_DEPTH} $ref, allOf or anyOf."
            )
        self._document.budget.spend(_PART_STEPS)
        self._reading.append(part)
        try:
            shapes = [] if node_of(part) == NOTHING else self._read_part(part)
        finally:
            self._reading.pop()
        if part.keywords.get("nullable") is True:  # OpenAPI 3.0
            shapes = [*shapes, NULL]
        self._parts[part] = shapes
        return shapes

    def _read_part(self, part: Subschema) -> list[Shape]:
        # An answer has its properties in the order in which they come here: inherited ones first.
        shapes = EVERYTHING
        for base in filter(None, [part.referred(), *part.children("allOf")]):
            shapes = self._narrow(shapes, self._part(base))
        shapes = self._narrow(shapes, self._keywords.typed(part))
        if "const" in part.keywords:
            shapes = self._narrow(shapes, self._keywords.constants(part, "const", [part.keywords["const"]]))
        if (values := part.get("enum", list)) is not None:
            shapes = self._narrow(shapes, self._keywords.constants(part, "enum", values))
        if branches := part.children("anyOf"):
            shapes = self._narrow(shapes, self._any_of(branches))
        if branches := part.children("oneOf"):
            shapes = self._one_of(part, shapes, branches)
        return shapes

    def _any_of(self, branches: list[Subschema]) -> list[Shape]:
        shapes: list[Shape] = []
        for branch in branches:
            self._document.budget.spend(len(self._part(branch)))
            shapes += self._part(branch)
        return list(distinct(shapes))

    def _one_of(self, part: Subschema, shapes: list[Shape], branches: list[Subschema]) -> list[Shape]:
        return self._narrow(shapes, self._any_of(branches))

    def _narrow(self, shapes: list[Shape], others: list[Shape]) -> list[Shape]:
        if shapes == EVERYTHING or others == EVERYTHING:
            return others if shapes == EVERYTHING else shapes
        return self.sets.intersect(shapes, others)

    def _is_surely_empty(self, node: Node) -> bool:
        """Looks one level down, and only where subschemas meet."""
        if node == NOTHING or self._peeking or len(node.all_of) + len(node.none_of) < 2:
            return node == NOTHING
        self._peeking = True
        try:
            return not self.shapes(node)
        except (_Cycle, Unenforceable):  # it is read again if an answer can reach it
            return False
        finally:
            self._peeking = False


class Reader(SupersetReader):
    """Its shapes have only valid values, unless the document is lenient."""

    _SUPERSET = False

    def __init__(self, document: Document, tests: StringTests) -> None:
        super().__init__(document, tests)
        self._supersets = SupersetReader(document, tests)

    def _read_node(self, node: Node) -> list[Shape]:
        shapes = super()._read_node(node)
        for other in node.none_of:
            with self._blaming("not, oneOf or if", other.place):
                shapes = self._without(shapes, self._supersets.shapes(other))
        return shapes

    def _read_part(self, part: Subschema) -> list[Shape]:
        shapes = self._with_tag(part, super()._read_part(part))
        if names := part.child("propertyNames"):
            shapes = self._with_names(shapes, self._part(names))
        for keyword in ("dependentRequired", "dependentSchemas", "dependencies"):
            for name, needs in (part.get(keyword, dict) or {}).items():
                shapes = self._with_dependency(shapes, part, keyword, name, needs)
        if part.has("if") and part.has("then", "else"):
            with self._blaming("if", part.place):
                shapes = self._with_condition(shapes, part)
        if unwanted := part.child("not"):
            with self._blaming("not", part.place):
                shapes = self._with_not(shapes, unwanted)
        return shapes if shapes or not self._document.lenient else self._keywords.typed(part)

    @contextlib.contextmanager
    def _blaming(self, keyword: str, place: str) -> Iterator[None]:
        """A lenient reader goes on after the block."""
        try:
            yield
        except NoComplement as error:
            if not self._document.lenient:
                raise Unenforceable(keyword, place, f"cannot be enforced: it {error}") from None
        except Unenforceable:
            if not self._document.lenient:
                raise

    def _with_tag(self, part: Subschema, shapes: list[Shape]) -> list[Shape]:
        """pydantic needs a discriminated union's tag, even if it has a default and so is not `required`."""
        discriminator = part.keywords.get("discriminator")
        name = discriminator.get("propertyName") if isinstance(discriminator, dict) else None
        if not isinstance(name, str):
            return shapes
        return [_requiring(shape, name) if isinstance(shape, Objects) else shape for shape in shapes]

    def _with_names(self, shapes: list[Shape], names: list[Shape]) -> list[Shape]:
        listed = [name for shape in names if isinstance(shape, Values) for name in shape if isinstance(name, str)]
        others = tuple((shape, ANYTHING) for shape in names if isinstance(shape, Strings))
        return self._narrow(shapes, [*_NOT_OBJECTS, Objects(dict.fromkeys(listed, ANYTHING), others=others)])

    def _with_dependency(
        self, shapes: list[Shape], part: Subschema, keyword: str, name: str, needs: object
    ) -> list[Shape]:
        present: list[Shape] = [Objects(required=(name,))]
        if isinstance(needs, list | tuple):
            present = self._narrow(present, [Objects(required=part.names(keyword, needs))])
        else:
            present = self._narrow(present, self._part(part.part(needs, keyword, name)))
        return self._narrow(shapes, [*_NOT_OBJECTS, Objects({name: NOTHING}), *present])

    def _with_condition(self, shapes: list[Shape], part: Subschema) -> list[Shape]:
        condition = node_of(part.child("if"))
        met = self._narrow(shapes, self.shapes(condition))
        unmet = self._without(shapes, self._supersets.shapes(condition))
        then = self.shapes(node_of(part.child("then")))
        otherwise = self.shapes(node_of(part.child("else")))
        return self._narrow(met, then) + self._narrow(unmet, otherwise)

    def _with_not(self, shapes: list[Shape], unwanted: Subschema) -> list[Shape]:
        left = self._without(shapes, self._supersets.shapes(node_of(unwanted)))
        if shapes and not left:
            raise NoComplement("leaves no value that Baton can write")
        return left

    def _without(self, shapes: list[Shape], others: list[Shape], as_rivals: bool = False) -> list[Shape]:
        for other in others:
            left: list[Shape] = []
            for shape in shapes:
                apart = self._apart(shape, other, as_rivals)
                left += [apart] if apart else self.sets.subtract(shape, other)
            shapes = left
        return shapes

    def _one_of(self, part: Subschema, shapes: list[Shape], branches: list[Subschema]) -> list[Shape]:
        with self._blaming("oneOf", part.place):
            rivals = [self._supersets.shapes(node_of(branch)) for branch in branches]
            # Most unions are told apart by constants, and then those need not be compared in pairs.
            tag = self._tag(rivals)
            untagged = [[shape for shape in rival if not (tag and isinstance(shape, Objects))] for rival in rivals]
            for_others = _by_branch(untagged)
            for_values = for_others
            if self._are_distinct(rivals):
                for_values = [(owner, shape) for owner, shape in for_others if not isinstance(shape, Values)]
            alone: list[Shape] = []
            for index, branch in enumerate(branches):
                own = self._narrow(shapes, self._part(branch))
                left: list[Shape] = []
                for shape in own:
                    compared = for_values if isinstance(shape, Values) else for_others
                    self._document.budget.spend(len(compared) // 8)
                    others = [other for owner, other in compared if owner != index]
                    tagged = _requiring(shape, tag) if tag and isinstance(shape, Objects) else shape
                    left += self._without([tagged], others, as_rivals=True)
                if own and not left:
                    raise NoComplement(f"has a branch, number {index}, that others overlap. Use anyOf")
                alone += left
            return alone
        return super()._one_of(part, shapes, branches)

    def _tag(self, rivals: list[list[Shape]]) -> str | None:
        """A property that all the objects list, with constants that no two branches share."""
        objects = [[shape for shape in rival if isinstance(shape, Objects)] for rival in rivals]
        objects = list(filter(None, objects))
        every = [shape for branch in objects for shape in branch]
        for name in objects[0][0].properties if len(objects) > 1 else ():
            if all(name in shape.properties and self._is_listed(shape.properties[name]) for shape in every):
                nodes = [[shape.properties[name] for shape in branch] for branch in objects]
                if self._are_distinct([[s for node in each for s in self._supersets.shapes(node)] for each in nodes]):
                    return name
        return None

    def _are_distinct(self, branches: list[list[Shape]]) -> bool:
        """Whether each constant is in one branch only."""
        listed = [[shape for shape in branch if isinstance(shape, Values)] for branch in branches]
        self._document.budget.spend(sum(len(values) for branch in listed for values in branch))
        merged = [Values(itertools.chain(*branch)) for branch in listed]
        return len(Values(itertools.chain(*merged))) == sum(map(len, merged))

    def _apart(self, shape: Shape, other: Shape, as_rivals: bool) -> Shape | None:
        """The shape, if one thing tells it from the other. Otherwise each union would multiply its ways to differ."""
        if not (isinstance(shape, Objects) and isinstance(other, Objects)):
            return None
        if any(self._differ(shape, other, name) for name in distinct(shape.required + other.required)):
            return shape
        if not as_rivals:
            return None
        for name in other.required:
            if name not in shape.properties and name not in shape.required:
                self._document.budget.spend(len(shape.properties) // 8)
                return replace(shape, properties=shape.properties | {name: NOTHING})
        for name, node in shape.properties.items():
            is_tag = name in other.properties and self._is_listed(node)
            if is_tag and self._differ(shape, other, name):
                return _requiring(shape, name)
        return None

    def _differ(self, shape: Objects, other: Objects, name: str) -> bool:
        """Whether no value under this name fits both."""
        self._document.budget.spend(2)
        own = self._supersets.shapes(self.sets.value_of(shape, name))
        others = self._supersets.shapes(self.sets.value_of(other, name))
        return not self._supersets.sets.intersect(own, others)

    def _is_listed(self, node: Node) -> bool:
        self._document.budget.spend()
        shapes = self._supersets.shapes(node)
        return bool(shapes) and all(isinstance(shape, Values) for shape in shapes)


def _by_branch(branches: list[list[Shape]]) -> list[tuple[int, Shape]]:
    return [(index, shape) for index, branch in enumerate(branches) for shape in branch]


def _requiring(objects: Objects, name: str) -> Objects:
    if name in objects.required or name not in objects.properties:
        return objects
    return replace(objects, required=(*objects.required, name))
