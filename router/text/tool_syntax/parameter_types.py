"""The JSON types that a function's schema allows for each argument. Some formats write `1` and `"1"` alike."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from batonserve.router.text.request_body import Json

_NAMES = {str: "string", bool: "boolean", int: "number", float: "number", list: "array", dict: "object"}


def type_name(value: Any) -> str:
    return _NAMES.get(type(value), "null")


@dataclass(frozen=True)
class Types:
    names: frozenset[str] = frozenset()
    """JSON's, with integers among the numbers. Empty if the schema does not tell."""
    words: frozenset[str] = frozenset()
    """The strings that it lists."""

    def allows(self, name: str) -> bool:
        return name in self.names or not self.names


class ParameterTypes:
    """The schema is a client's and has not been checked. What makes no sense in it says nothing."""

    def __init__(self, schema: Json | None) -> None:
        self._root = schema or {}
        self._known: dict[str, Types] = {}

    def of(self, key: str) -> Types:
        if key not in self._known:
            objects = self._objects
            listed = [each["properties"] for each in objects if isinstance(each.get("properties"), dict)]
            schemas = [properties[key] for properties in listed if key in properties]
            self._known[key] = self._types(schemas or [each.get("additionalProperties") for each in objects])
        return self._known[key]

    @functools.cached_property
    def _objects(self) -> list[Json]:
        return list(self._branches([self._root]))

    def _types(self, schemas: list[Any]) -> Types:
        names: set[str] = set()
        values: list[Any] = []
        for schema in self._branches(schemas):
            names.update(name for name in _listed(schema.get("type")) if isinstance(name, str))
            values += _listed(schema.get("enum"))
            if "const" in schema:
                values.append(schema["const"])
            if schema.get("nullable") is True:  # OpenAPI's spelling
                names.add("null")
        names = {"number" if name == "integer" else name for name in names} | set(map(type_name, values))
        words = frozenset(value for value in values if isinstance(value, str))
        return Types(frozenset(names), words)

    def _branches(self, schemas: list[Any]) -> Iterator[Json]:
        """These, and all that they refer to or combine, once each."""
        waiting = list(schemas)
        seen: set[int] = set()
        while waiting:
            schema = waiting.pop()
            if isinstance(schema, dict) and id(schema) not in seen:
                seen.add(id(schema))
                yield schema
                waiting.append(self._resolve(schema.get("$ref")))
                for keyword in ("anyOf", "oneOf", "allOf"):
                    waiting += _listed(schema.get(keyword))

    def _resolve(self, reference: Any) -> Any:
        if not (isinstance(reference, str) and reference.startswith("#")):
            return None
        target: Any = self._root
        for step in reference.split("/")[1:]:
            if isinstance(target, dict):
                target = target.get(step.replace("~1", "/").replace("~0", "~"))
            elif isinstance(target, list) and step.isdecimal() and len(step) < 9 and int(step) < len(target):
                target = target[int(step)]
            else:
                return None
        return target


def _listed(value: Any) -> list[Any]:
    if value is None:
        return []
    return value if isinstance(value, list) else [value]
