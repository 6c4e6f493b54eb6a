"""The parts of a client's schema: where each stands, what its keywords hold, and where its `$ref` leads."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote, urljoin

from batonserve.router.text.grammar.json_schema.limits import Budget, Unenforceable

_MAX_COUNT = 10**9
_MAX_URI = 2048
_KINDS = {str: "a string", bool: "true or false", dict: "an object", list: "an array"}


class Document:
    def __init__(self, schema: Any, lenient: bool, budget: Budget) -> None:
        self.lenient = lenient
        self.budget = budget
        self._parts: dict[int, Subschema] = {}
        self.root = self.part(schema, "#", None)

    def part(self, schema: Any, place: str, parent: Subschema | None) -> Subschema:
        """One object for each part, however it is reached."""
        self.budget.spend()
        if not isinstance(schema, dict | bool):
            if not self.lenient:
                raise Unenforceable("subschema", place, "must be an object, true or false")
            schema = True
        if isinstance(schema, bool):
            schema = {} if schema else {"not": {}}
        if id(schema) not in self._parts:
            self._parts[id(schema)] = Subschema(self, schema, place, parent)
        return self._parts[id(schema)]

    @functools.cached_property
    def named(self) -> dict[str, Subschema]:
        """By the URI that an `$id` or an anchor gives them."""
        named = {self.root.resource.uri: self.root}
        pending = [self.root]
        seen = {self.root}
        while pending:
            part = pending.pop()
            named.setdefault(part.resource.uri, part.resource)
            for anchor in (part.keywords.get("$anchor"), part.keywords.get("$id")):
                if isinstance(anchor, str) and len(anchor) < _MAX_URI:
                    named.setdefault(f"{part.resource.uri}#{anchor.removeprefix('#')}", part)
            unseen = [child for child in part.objects_within() if child not in seen]
            seen.update(unseen)
            pending += unseen
        return named


class Subschema:
    """Where a keyword is malformed, a strict document raises, and a lenient one reads as if it were left out."""

    def __init__(self, document: Document, keywords: dict[str, Any], place: str, parent: Subschema | None) -> None:
        self.keywords = keywords
        self.place = place if len(place) < 300 else f"#/...{place[-200:]}"
        self._document = document
        name = keywords.get("$id")
        name = name if isinstance(name, str) and not name.startswith("#") else ""
        self.resource: Subschema = parent.resource if parent and not name else self
        """What "#" means here."""
        self.uri: str = _join(parent.resource.uri if parent else "", name).rstrip("#") if self.resource is self else ""

    def refuse(self, keyword: str, reason: str) -> None:
        if not self._document.lenient:
            raise Unenforceable(keyword, self.place, reason)

    def has(self, *keywords: str) -> bool:
        return any(self.keywords.get(keyword) is not None for keyword in keywords)

    def get(self, keyword: str, kind: type) -> Any:
        value = self.keywords.get(keyword)
        value = list(value) if isinstance(value, tuple) else value
        if value is None or isinstance(value, kind):
            self._document.budget.spend(len(value) if isinstance(value, list | dict) else 0)
            return value
        self.refuse(keyword, f"must be {_KINDS[kind]}")
        return None

    def number(self, keyword: str) -> int | float | None:
        value = self.keywords.get(keyword)
        if value is None or is_number(value):
            return value
        self.refuse(keyword, "must be a finite number")
        return None

    def count(self, keyword: str) -> int | None:
        value = self.number(keyword)
        if value is None:
            return None
        if value < 0 or value != int(value):
            self.refuse(keyword, "must be a whole number, 0 or more")
            return None
        if value > _MAX_COUNT and keyword.startswith("min"):
            self.refuse(keyword, f"must be at most {_MAX_COUNT}")
        return int(value) if value <= _MAX_COUNT else None  # no answer is so long

    def names(self, keyword: str, names: Any) -> tuple[str, ...]:
        if isinstance(names, list | tuple) and all(isinstance(name, str) for name in names):
            self._document.budget.spend(len(names))
            return tuple(dict.fromkeys(names))
        if names is not None:
            self.refuse(keyword, "must be an array of names")
        return ()

    def part(self, schema: Any, *path: str | int) -> Subschema:
        steps = (str(step)[:80].replace("~", "~0").replace("/", "~1") for step in path)
        return self._document.part(schema, "/".join([self.place, *steps]), self)

    def child(self, keyword: str) -> Subschema | None:
        return self.part(self.keywords[keyword], keyword) if self.has(keyword) else None

    def children(self, keyword: str) -> list[Subschema]:
        return [self.part(schema, keyword, index) for index, schema in enumerate(self.get(keyword, list) or ())]

    def members(self, keyword: str) -> dict[str, Subschema]:
        return {str(name): self.part(schema, keyword, name) for name, schema in (self.get(keyword, dict) or {}).items()}

    def objects_within(self) -> Iterator[Subschema]:
        for keyword, value in self.keywords.items():
            self._document.budget.spend()
            if keyword in ("const", "enum", "default", "examples"):
                continue
            if isinstance(value, dict):
                yield self.part(value, keyword)
            elif isinstance(value, list):
                yield from (self.part(item, keyword, i) for i, item in enumerate(value) if isinstance(item, dict))

    def referred(self) -> Subschema | None:
        """Nothing is ever fetched."""
        reference = self.get("$ref", str)
        if reference is None:
            return None
        target = self._find(reference) if len(reference) < _MAX_URI else None
        if target is None:
            self.refuse("$ref", f"leads to nothing within the schema: {reference!r:.200}")
        return target

    def _find(self, reference: str) -> Subschema | None:
        uri, _, fragment = reference.partition("#")
        resource = self._document.named.get(_join(self.resource.uri, uri)) if uri else self.resource
        if resource is None or not fragment:
            return resource
        if not fragment.startswith("/"):
            return self._document.named.get(f"{resource.uri}#{fragment}")
        part = resource
        value: Any = resource.keywords
        path: list[str] = []
        for step in unquote(fragment).split("/")[1:]:
            path.append(step.replace("~1", "/").replace("~0", "~"))
            if isinstance(value, list) and step.isdecimal() and int(step) < len(value):
                value = value[int(step)]
            elif isinstance(value, dict) and path[-1] in value:
                value = value[path[-1]]
            else:
                return None
            if isinstance(value, dict):  # it may have an $id, which holds for all below it
                part = part.part(value, *path)
                path = []
        return part.part(value, *path) if path else part


def is_number(value: Any) -> bool:
    if isinstance(value, bool):
        return False
    return (isinstance(value, int) and abs(value) < 10**308) or (isinstance(value, float) and math.isfinite(value))


def _join(base: str, reference: str) -> str:
    try:
        return urljoin(base, reference[:_MAX_URI])[:_MAX_URI]
    except ValueError:
        return reference
