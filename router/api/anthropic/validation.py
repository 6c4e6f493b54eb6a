"""Validators whose errors say what was sent, and what would do."""

from typing import Any, get_args

from pydantic import GetCoreSchemaHandler
from pydantic_core import CoreSchema, PydanticCustomError, core_schema


def refusal(message: str) -> PydanticCustomError:
    """For a validator to raise. `Body.check` puts the field's path before it."""
    return PydanticCustomError("unsupported", "{message}", {"message": message})


class OneOf:
    """Marks a union of bodies that their `key` tells apart.

    pydantic's own discriminator puts the key's value into an error's path, where `text` would pass for a field.
    """

    def __init__(self, noun: str, key: str = "type") -> None:
        self._noun = noun
        self._key = key

    def __get_pydantic_core_schema__(self, union: Any, handler: GetCoreSchemaHandler) -> CoreSchema:
        key = self._key
        members = get_args(union) or (union,)
        names = {tag: kind.__name__ for kind in members for tag in get_args(kind.model_fields[key].annotation)}

        def check(given: Any) -> Any:
            tag = given.get(key) if isinstance(given, dict) else None
            if isinstance(tag, str) and tag in names:
                return given
            problem = f"of the {key} {tag!r:.60} is not supported" if tag else f"must be an object with a {key}"
            raise refusal(f"{self._noun} {problem}. The {key} may be: {', '.join(names)}")

        choices: dict[Any, CoreSchema] = {kind.__name__: handler.generate_schema(kind) for kind in members}
        chosen = core_schema.tagged_union_schema(choices, lambda given: names[given[key]])
        return core_schema.no_info_before_validator_function(check, chosen)
